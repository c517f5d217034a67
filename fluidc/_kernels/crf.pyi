from typing import Any

import numpy as np

_Array = np.ndarray[Any, Any]

def viterbi(emission: _Array, weights: _Array, offsets: _Array) -> _Array: ...

class Likelihood:
    costs: _Array
    def __init__(
        self, emission: _Array, weights: _Array, labels: _Array, offsets: _Array
    ) -> None: ...
    def gradients(self, d_costs: _Array, product: Any) -> tuple[_Array, _Array]: ...
