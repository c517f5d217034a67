from typing import Any

import numpy as np

_Array = np.ndarray[Any, Any]

def update(
    name: str,
    states: tuple[list[_Array], ...],
    gradients: list[Any],
    rates: list[_Array],
    settings: tuple[float, ...] = (),
    lazy: bool = True,
    powers: tuple[list[_Array], ...] = (),
) -> None: ...
def merge_rows(rows: _Array, values: _Array, height: int) -> tuple[_Array, _Array]: ...
def norm(arrays: list[_Array]) -> float: ...
