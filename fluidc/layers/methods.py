"""`@`, `.sum()` and `.mean()` on variables, with NumPy's arguments."""

from typing import Any

from fluidc.graph.variable import Variable
from fluidc.layers.dense import matmul
from fluidc.layers.reductions import Dims, reduce_mean, reduce_sum


def product(x: Variable, other: Any) -> Any:
    """`x @ other`, which is `layers.matmul`.

    Args:
        other: A variable `[..., K, N]`, for an `x` of `[..., M, K]`. An array is refused.

    Returns:
        `[..., M, N]`, with the LoD of `x`.
    """
    return matmul(x, other) if isinstance(other, Variable) else NotImplemented


def total(x: Variable, axis: Dims = None, keepdims: bool = False) -> Variable:
    """The sum along `axis`, which is `layers.reduce_sum` with NumPy's arguments.

    Args:
        axis: An axis or a list of axes; by default all.
        keepdims: Whether those axes stay, with size 1.

    Returns:
        A tensor without those axes; `[1]` if none is left.
    """
    return reduce_sum(x, axis, keepdims)


def mean(x: Variable, axis: Dims = None, keepdims: bool = False) -> Variable:
    """The mean along `axis`, which is `layers.reduce_mean` with NumPy's arguments.

    Args:
        axis: An axis or a list of axes; by default all.
        keepdims: Whether those axes stay, with size 1.

    Returns:
        A tensor without those axes; `[1]` if none is left.
    """
    return reduce_mean(x, axis, keepdims)
