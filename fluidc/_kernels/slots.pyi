from typing import Any

import numpy as np

_Array = np.ndarray[Any, Any]

PROBLEMS: tuple[str, ...]

class BadRecord(Exception): ...

def parse(
    text: bytes, is_real: _Array, widths: _Array, labels: int, spare_slots: int
) -> tuple[list[_Array], _Array, int, int]: ...
