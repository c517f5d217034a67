from typing import Any

import numpy as np

_Array = np.ndarray[Any, Any]

def copy_runs(
    target: _Array,
    target_starts: _Array,
    source: _Array,
    source_starts: _Array,
    lengths: _Array,
    steps: _Array | int = 1,
) -> _Array: ...
def unfold(x: _Array, offsets: _Array, start: int, length: int) -> _Array: ...
