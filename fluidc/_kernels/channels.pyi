from typing import Any

import numpy as np

_Array = np.ndarray[Any, Any]

def centred_sums(x: _Array, centre: _Array, d: _Array | None = None) -> _Array: ...
def affine(
    x: _Array,
    centre: _Array,
    slope: _Array,
    shift: _Array,
    channels_last: bool,
    d: _Array | None = None,
    d_slope: _Array | None = None,
) -> _Array: ...
