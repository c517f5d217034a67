"""`@`, `.sum()` and `.mean()` on variables, with NumPy's arguments."""

from typing import Any

from fluidc.graph.variable import Variable
from fluidc.layers.dense import matmul
from fluidc.layers.reductions import Dims, reduce_mean, reduce_sum


def product(x: Variable, other: Any) -> Any:
    """`x @ other`, which is `layers.matmul`."""
    return matmul(x, other) if isinstance(other, Variable) else NotImplemented


def total(x: Variable, axis: Dims = None, keepdims: bool = False) -> Variable:
    """The sum along `axis`; by default that of all elements, as a `[1]` tensor."""
    return reduce_sum(x, axis, keepdims)


def mean(x: Variable, axis: Dims = None, keepdims: bool = False) -> Variable:
    """The mean along `axis`; by default that of all elements, as a `[1]` tensor."""
    return reduce_mean(x, axis, keepdims)
