"""Results of one element that convert to numbers, as they did under the NumPy of Fluid's day.

Fluid's losses have shape `[1]`, and its programs write `float(loss)` and `"%f" % loss`, which
NumPy 2.4 refuses. `install_as_paddle` turns this on.
"""

from typing import Any

import numpy as np


class NumberArray(np.ndarray[Any, Any]):
    """An ordinary array, except that `float` and `int` accept it if it has one element."""

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        if not array.ndim:
            return array[()]
        return array.view(NumberArray if array.size == 1 else np.ndarray)

    def __repr__(self) -> str:
        return repr(np.asarray(self))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.asarray(self).__reduce_ex__(protocol)
