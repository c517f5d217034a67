from typing import Any

import numpy as np

_Array = np.ndarray[Any, Any]

MOST_SHARED: int

class Prepared:
    def __init__(self, matrix: _Array): ...

def use_packed() -> None: ...
def product(
    a: _Array, b: _Array | Prepared, addend: _Array | None = None, out: _Array | None = None
) -> _Array: ...
def shared_products(factors: list[tuple[_Array, _Array | None, _Array]], b: _Array) -> None: ...
def batched_product(a: _Array, b: _Array, alpha: float) -> _Array: ...
