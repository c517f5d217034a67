from typing import Any

import numpy as np

def uniform(keys: np.ndarray[Any, Any], count: int) -> np.ndarray[Any, Any]: ...
