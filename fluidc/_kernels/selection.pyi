from typing import Any

import numpy as np

_Array = np.ndarray[Any, Any]

def top_k(x: _Array, k: int) -> tuple[_Array, _Array]: ...
