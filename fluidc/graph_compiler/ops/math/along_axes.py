"""Softmax, running sums and the like, along one axis."""

from fluidc.graph_compiler.ops.algebra import axes
from fluidc.graph_compiler.ops.algebra.axes import along, best_so_far, largest, total
from fluidc.graph_compiler.ops.algebra.formulas import formula
from fluidc.graph_compiler.ops.algebra.pointwise import both, equal, sqrt, where
from fluidc.graph_compiler.ops.algebra.primitives import Tensor
from fluidc.graph_compiler.ops.operands import checked_axis, same_spec_along_axis
from fluidc.graph_compiler.ops.registry import Spec
from fluidc.graph_compiler.ops.values import Shape


@formula("softmax", infer=same_spec_along_axis)
def softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    return along(checked_axis(axis, x.ndim), axes.softmax, x)


@formula("log_softmax", infer=same_spec_along_axis)
def log_softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    return along(checked_axis(axis, x.ndim), axes.log_softmax, x)


@formula("cumsum", infer=same_spec_along_axis, integers=True)
def cumsum(x: Tensor, *, axis: int = -1, exclusive: bool = False, reverse: bool = False) -> Tensor:
    return along(checked_axis(axis, x.ndim), axes.cumsum, x, exclusive, reverse)


@formula("norm", lod="", spare="Norm")
def l2_normalize(x: Tensor, *, axis: int, epsilon: float = 1e-10) -> Tensor:
    return x / sqrt(total(x * x, (checked_axis(axis, x.ndim),)) + epsilon)


def _grouped_shape(shape: Shape, groups: int, axis: int) -> tuple[Shape, int]:
    """`shape` with its channels split in groups, and the axis that runs through a group."""
    axis = checked_axis(axis, len(shape))
    if groups < 1 or shape[axis] % groups:
        raise ValueError(f"cannot split {shape[axis]} channels into groups of {groups}")
    return (*shape[:axis], shape[axis] // groups, groups, *shape[axis + 1 :]), axis + 1


def _maxout_spec(x: Spec, *, groups: int, axis: int) -> Spec:
    shape, inner = _grouped_shape(x.shape, groups, axis)
    return Spec(shape[:inner] + shape[inner + 1 :])


@formula("maxout", infer=_maxout_spec, lod="", integers=True)
def maxout(x: Tensor, *, groups: int, axis: int = 1) -> Tensor:
    """Of several equal elements, the first gets the gradient."""
    shape, inner = _grouped_shape(x.shape, groups, axis)
    grouped = x.reshape(shape)
    is_best, count = best_so_far(grouped, inner, largest)
    winners = where(both(is_best, equal(count, 1)), grouped, 0)
    return total(winners, (inner,)).reshape(shape[:inner] + shape[inner + 1 :])
