from typing import Any

import numpy as np

_Array = np.ndarray[Any, Any]

def elementwise(
    name: str,
    inputs: tuple[_Array, ...],
    scalars: tuple[float, ...] = (),
    outputs: tuple[_Array, ...] | None = None,
) -> _Array: ...
def apply(name: str, operands: tuple[_Array, ...], scalars: tuple[float, ...] = ()) -> None: ...
