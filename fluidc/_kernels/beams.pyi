from typing import Any

import numpy as np

_Array = np.ndarray[Any, Any]

IMPOSSIBLE: float

def step(
    log_probs: _Array, totals: _Array, finished: _Array, lengths: _Array, end_token: int
) -> tuple[_Array, _Array, _Array, _Array, _Array]: ...
def select(scores: _Array, offsets: _Array, ended: _Array, beams: int) -> _Array: ...
def trace_back(ids: _Array, parents: _Array) -> _Array: ...
