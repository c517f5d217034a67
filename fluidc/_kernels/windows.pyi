from typing import Any

import numpy as np

_Array = np.ndarray[Any, Any]
_Slide = tuple[int, int, int, int, int, int]

def patches(x: _Array, down: _Slide, across: _Slide, groups: int = 1) -> _Array: ...
def patches_grad(d_patches: _Array, down: _Slide, across: _Slide, groups: int = 1) -> _Array: ...
