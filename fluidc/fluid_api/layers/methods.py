"""`@`, `.sum()` and `.mean()` on variables, with NumPy's arguments."""

from typing import Any

import numpy as np

from fluidc.fluid_api.layers.dense import matmul
from fluidc.fluid_api.layers.reductions import Dims, reduce_mean, reduce_sum
from fluidc.fluid_api.programs.variable import Variable
from fluidc.graph_compiler.dtypes import FLOATS, VarType


def product(x: Variable, other: Any) -> Any:
    """`x @ other`, which is `layers.matmul`.

    Args:
        other: A variable `[..., K, N]`, for an `x` of `[..., M, K]`. An array is refused.

    Returns:
        `[..., M, N]`, with the LoD of `x`.
    """
    if isinstance(other, np.ndarray):
        raise TypeError(f"'{x.name}' @ an array: make the array a variable with layers.assign")
    return matmul(x, other) if isinstance(other, Variable) else NotImplemented


def _axes(axis: Dims) -> Dims:
    # To Fluid no axes mean all, and to NumPy none.
    if isinstance(axis, list | tuple) and not axis:
        raise ValueError("axis is empty; leave it out to reduce over all axes")
    return axis


def sum(x: Variable, axis: Dims = None, keepdims: bool = False) -> Variable:
    """The sum along `axis`, which is `layers.reduce_sum` with NumPy's arguments.

    Args:
        axis: An axis or a list of axes; by default all.
        keepdims: Whether those axes stay, with size 1.

    Returns:
        A tensor without those axes; `[1]` if none is left. Bools are counted, in int64. A `/`
        of or by a sum of integers or bools gives float32.
    """
    total = reduce_sum(x.astype("int64") if x.dtype == VarType.BOOL else x, _axes(axis), keepdims)
    total.is_count = total.dtype not in FLOATS
    return total


def mean(x: Variable, axis: Dims = None, keepdims: bool = False) -> Variable:
    """The mean along `axis`, which is `layers.reduce_mean` with NumPy's arguments.

    Args:
        axis: An axis or a list of axes; by default all.
        keepdims: Whether those axes stay, with size 1.

    Returns:
        A tensor without those axes; `[1]` if none is left. The mean of integers or bools is
        float32.
    """
    if x.dtype in FLOATS:
        return reduce_mean(x, _axes(axis), keepdims)
    return reduce_mean(x.astype("float64"), _axes(axis), keepdims).astype("float32")
