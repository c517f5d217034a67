from typing import Any

import numpy as np

_Array = np.ndarray[Any, Any]

class Prepared:
    def __init__(self, matrix: _Array) -> None: ...

def use_packed() -> None: ...
def product(
    a: _Array, b: _Array | Prepared, addend: _Array | None = None, out: _Array | None = None
) -> _Array: ...
