"""Results of one element that convert to numbers, as they did under the NumPy of Fluid's day.

Fluid's losses have shape `[1]`, and its programs write `float(loss)` and `"%f" % loss`, which
NumPy 2.4 refuses. They do the same with each row of a `[n, 1]`.
`install_as_paddle` turns this on.
"""

from typing import Any

import numpy as np


class NumberArray(np.ndarray[Any, Any]):
    """An ordinary array, except that `float` and `int` accept it if it has one element."""

    def __float__(self) -> float:
        return float(self.item() if self.size == 1 else np.asarray(self))

    def __int__(self) -> int:
        return int(self.item() if self.size == 1 else np.asarray(self))

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        if not array.ndim:
            return array[()]
        return with_number_rows(np.asarray(array))

    def __repr__(self) -> str:
        return repr(np.asarray(self))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.asarray(self).__reduce_ex__(protocol)


def with_number_rows(array: Any) -> Any:
    """`array`, as a NumberArray if its innermost rows have one element."""
    return array.view(NumberArray) if array.size == 1 or array.shape[-1] == 1 else array
