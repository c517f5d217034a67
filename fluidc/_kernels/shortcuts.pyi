from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

class Pattern:
    def __init__(self, dtype: np.dtype[Any], shape: Sequence[int]) -> None: ...

def collect(
    entries: list[Any], feed: Mapping[str, Any], names: list[str], tensors: dict[str, Any]
) -> tuple[list[Any], list[Any]] | None: ...

class SameShapes:
    def __init__(self, inputs: list[Any], outputs: list[Any]) -> None: ...
    def new_outputs(self, arrays: list[Any]) -> list[Any] | None: ...
