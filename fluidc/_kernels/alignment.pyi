from typing import Any

import numpy as np

_Array = np.ndarray[Any, Any]

def ctc(
    log_probs: _Array,
    frame_offsets: _Array,
    labels: _Array,
    label_offsets: _Array,
    blank: int,
    with_gradient: bool,
) -> tuple[_Array, _Array | None]: ...
def edit_distances(
    guesses: _Array, guess_offsets: _Array, references: _Array, reference_offsets: _Array
) -> _Array: ...
