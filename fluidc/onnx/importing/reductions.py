"""Operators that work along axes: sums, extremes, softmax and normalizations."""

import math
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np

from fluidc.graph_compiler.ops.operands import checked_axis
from fluidc.onnx.importing import views
from fluidc.onnx.importing.arithmetic import Flag
from fluidc.onnx.importing.building import Build, Tensor, dtype_of, rank
from fluidc.onnx.importing.layers import folded
from fluidc.onnx.importing.model import Node
from fluidc.onnx.importing.shapes import flatten
from fluidc.onnx.importing.sizes import (
    are_equal,
    as_tensor,
    axes_of,
    cast,
    entries,
    integers,
    only_entry,
    product,
    size,
    sizes,
)
from fluidc.onnx.importing.table import converter
from fluidc.onnx.importing.views import along, moved_axis, reshaped

# (x, axes) -> the result, which keeps the axes
Reduce = Callable[[Tensor, Sequence[int]], Tensor]
# Statistics are taken in at least float32.
Stash = Literal[0, 1]


def reduced(type: str, x: Tensor, axes: Sequence[int]) -> Tensor:
    """It keeps the axes."""
    build = x.builder
    source, order = build.untransposed(x)
    own = sorted(order[axis] for axis in axes if not are_equal(x.shape[axis], 1))
    return build.transposed(build(type, source, dim=own, keep_dim=True), order) if own else x


def total(x: Tensor, axes: Sequence[int]) -> Tensor:
    return reduced("reduce_sum", x, axes)


def average(x: Tensor, axes: Sequence[int]) -> Tensor:
    return reduced("reduce_mean", x, axes)


def _product(x: Tensor, axes: Sequence[int]) -> Tensor:
    if x.sizes is not None and rank(x) == len(axes) == 1:
        return cast(as_tensor(x.builder, product(entries(x))), dtype_of(x))
    return reduced("reduce_prod", x, axes)


def extreme(x: Tensor, axes: Sequence[int], is_largest: bool = True) -> Tensor:
    dtype = dtype_of(x)
    if dtype.kind == "b":
        return reduced("reduce_any" if is_largest else "reduce_all", x, axes)
    if any(are_equal(x.shape[axis], 0) for axis in axes):
        ends = (-math.inf, math.inf) if x.is_real else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        kept = [1 if axis in axes else size(x, axis) for axis in range(rank(x))]
        return views.filled(x.builder, kept, ends[not is_largest], dtype)
    return reduced("reduce_max" if is_largest else "reduce_min", x, axes)


def _log_sum_exp(x: Tensor, axes: Sequence[int]) -> Tensor:
    build, bound = x.builder, float(np.finfo(dtype_of(x)).max)
    peak = build("clip", extreme(x, axes), min=-bound, max=bound)
    return build("log", total(build("exp", x - peak), axes)) + peak


def _norm(x: Tensor, axes: Sequence[int]) -> Tensor:
    return x.builder("sqrt", total(x * x, axes))


def _reduction(type: str, reduce: Reduce, needs_floats: bool = False) -> None:
    @converter(type)
    def convert(
        build: Build,
        x: Tensor,
        axes_: Tensor = None,
        *,
        axes: Sequence[int] = (),
        keepdims: Flag = 1,
        noop_with_empty_axes: Flag = 0,
    ) -> Tensor:
        axes = axes_of(integers(axes_, axes), rank(x))
        if not axes and not noop_with_empty_axes:
            axes = list(range(rank(x)))
        operand = cast(x, np.float64) if needs_floats and not x.is_real else widened(x)
        result = cast(reduce(operand, axes), dtype_of(x))
        return result if keepdims else views.squeezed(result, axes)


_reduction("ReduceSum", total)
_reduction("ReduceMean", average)
_reduction("ReduceProd", _product)
_reduction("ReduceMax", extreme)
_reduction("ReduceMin", lambda x, axes: extreme(x, axes, is_largest=False))
_reduction("ReduceSumSquare", lambda x, axes: total(x * x, axes))
_reduction("ReduceL1", lambda x, axes: total(x.builder("abs", x), axes))
_reduction("ReduceL2", _norm, needs_floats=True)
_reduction("ReduceLogSum", lambda x, axes: x.builder("log", total(x, axes)), needs_floats=True)
_reduction("ReduceLogSumExp", _log_sum_exp, needs_floats=True)


def _position(type: str, name: str) -> None:
    @converter(type)
    def convert(
        build: Build, x: Tensor, *, axis: int = 0, keepdims: Flag = 1, select_last_index: Flag = 0
    ) -> Tensor:
        axis = checked_axis(axis, rank(x))
        found = build(
            name, views.flipped(x, axis) if select_last_index else x, axis=axis, keepdims=True
        )
        if select_last_index:
            found = -found + (size(x, axis) - 1)
        return found if keepdims else views.squeezed(found, [axis])


_position("ArgMax", "arg_max")
_position("ArgMin", "arg_min")


@converter("TopK")
def top_k(
    build: Build,
    x: Tensor,
    k_: Tensor = None,
    *,
    k: int = 0,
    axis: int = -1,
    largest: Flag = 1,
    sorted: Flag = 1,
) -> list[Tensor]:
    def mirrored(x: Tensor) -> Tensor:
        """In the opposite order. No integer overflows."""
        if largest:
            return x
        return -x if x.is_real else (255 if dtype_of(x) == np.uint8 else -1) - x

    count, lines = k if k_ is None else only_entry(k_), moved_axis(x, axis, -1)
    if isinstance(count, int) and count == 0:
        empty = views.sliced(x, checked_axis(axis, rank(x)), 0, 0)
        return [empty, cast(empty, np.int64)]
    if isinstance(count, int):
        values, places = build("top_k", mirrored(lines), k=count)
    else:
        values, places = build("top_k", mirrored(lines), count)
    return [moved_axis(mirrored(values), -1, axis), moved_axis(places, -1, axis)]


@converter("CumSum")
def running_sum(
    build: Build, x: Tensor, axis: Tensor, *, exclusive: Flag = 0, reverse: Flag = 0
) -> Tensor:
    (own,) = integers(axis)
    return build("cumsum", x, axis=own, exclusive=bool(exclusive), reverse=bool(reverse))


def softmax(x: Tensor, axis: int) -> Tensor:
    """The engine's own keeps each probability above 0, as Fluid's does."""
    weights = x.builder("exp", widened(x) - extreme(widened(x), [axis]))
    return cast(weights / total(weights, [axis]), dtype_of(x))


def _log_softmax(x: Tensor, axis: int) -> Tensor:
    build, shifted = x.builder, widened(x) - extreme(widened(x), [axis])
    return cast(shifted - build("log", total(build("exp", shifted), [axis])), dtype_of(x))


def _hardmax(x: Tensor, axis: int) -> Tensor:
    build = x.builder
    places = along(views.positions(build, size(x, axis)), axis, rank(x))
    return cast(build("equal", build("arg_max", x, axis=axis, keepdims=True), places), dtype_of(x))


def _along_an_axis(type: str, function: Callable[[Tensor, int], Tensor]) -> None:
    @converter(type)
    def convert(build: Build, x: Tensor, *, axis: int | None = None) -> Tensor:
        is_old = build.opset < 13
        axis = checked_axis((1 if is_old else -1) if axis is None else axis, rank(x))
        if is_old and axis != rank(x) - 1:
            return reshaped(function(flatten(build, x, axis=axis), 1), sizes(x))
        return function(x, axis)


_along_an_axis("Softmax", softmax)
_along_an_axis("LogSoftmax", _log_softmax)
_along_an_axis("Hardmax", _hardmax)


def widened(x: Tensor) -> Tensor:
    return cast(x, np.float32) if dtype_of(x) == np.float16 else x


def _standardized(x: Tensor, axis: int, epsilon: float) -> Tensor:
    """Over the axes from `axis` on."""
    unit = x.builder("layer_norm", widened(x), epsilon=epsilon, begin_norm_axis=axis)
    return cast(unit, dtype_of(x))


@converter("LayerNormalization")
def layer_norm(
    build: Build,
    x: Tensor,
    scale: Tensor,
    bias: Tensor = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: Stash = 1,
) -> list[Tensor]:
    axes = range(checked_axis(axis, rank(x)), rank(x))
    y = _standardized(x, axes[0], epsilon) * scale
    y = y if bias is None else y + bias
    if len(build.node.outputs) == 1:
        return [y]
    mean = average(widened(x), axes)
    inverse = build("rsqrt", average(build("square", widened(x) - mean), axes) + epsilon)
    return [y, cast(mean, np.float32), cast(inverse, np.float32)]


@converter("RMSNormalization SimplifiedLayerNormalization")
def rms_norm(
    build: Build,
    x: Tensor,
    scale: Tensor,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: Stash = 1,
) -> Tensor:
    axes, wide = range(checked_axis(axis, rank(x)), rank(x)), widened(x)
    unit = wide * build("rsqrt", average(build("square", wide), axes) + epsilon)
    return cast(unit, dtype_of(scale)) * scale


@converter("InstanceNormalization")
def instance_norm(
    build: Build, x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5
) -> Tensor:
    return _standardized(x, 2, epsilon) * along(scale, 1, rank(x)) + along(bias, 1, rank(x))


@converter("GroupNormalization")
def group_norm(
    build: Build,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: Stash = 1,
) -> Tensor:
    unit = _standardized(reshaped(x, [size(x, 0), num_groups, -1]), 2, epsilon)
    # Before opset 21, the scale and the bias have an entry for each group.
    unit = unit if build.opset < 21 else reshaped(unit, sizes(x))
    return reshaped(unit * along(scale, 1, rank(unit)) + along(bias, 1, rank(unit)), sizes(x))


def _in_training(node: Node, opset: int) -> str:
    return "in training mode" if len(node.outputs) > 1 else ""


@converter("BatchNormalization", _in_training)
def batch_norm(
    build: Build,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: Literal[0] = 0,
    spatial: Literal[1] = 1,
) -> Tensor:
    scale, bias, mean, variance = (cast(v, np.float64) for v in (scale, bias, mean, variance))
    slope = scale * build("rsqrt", variance + epsilon)
    factor, term = (
        along(cast(v, dtype_of(x)), min(1, rank(x) - 1), rank(x))
        for v in (slope, bias - mean * slope)
    )
    return folded(x, factor, term) or x * factor + term


@converter("LpNormalization")
def lp_norm(build: Build, x: Tensor, *, axis: int = -1, p: Literal[1, 2] = 2) -> Tensor:
    axes = [checked_axis(axis, rank(x))]
    norm = _norm(x, axes) if p == 2 else total(build("abs", x), axes)
    return build("select", build("equal", norm, build.like(0, x)), build.like(0, x), x / norm)


@converter("MeanVarianceNormalization")
def mean_variance_norm(
    build: Build, x: Tensor, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> Tensor:
    axes = axes_of(axes or range(rank(x)), rank(x))
    centred = widened(x) - average(widened(x), axes)
    deviation = build("sqrt", average(build("square", centred), axes))
    return cast(centred / (deviation + epsilon), dtype_of(x))
