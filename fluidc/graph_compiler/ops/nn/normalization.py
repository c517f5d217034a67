"""Standardizing rows, channels or groups of channels."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from fluidc.graph_compiler.ops.algebra.axes import normalize
from fluidc.graph_compiler.ops.algebra.formulas import formula
from fluidc.graph_compiler.ops.algebra.primitives import Tensor
from fluidc.graph_compiler.ops.axis_rules import AxisLink, Use, all_but
from fluidc.graph_compiler.ops.registry import Spec, operator
from fluidc.graph_compiler.ops.sizes import check_floats, check_shape
from fluidc.graph_compiler.ops.tensor.shaping import flattened
from fluidc.graph_compiler.ops.values import Array, Shape, describe
from fluidc.runtime import arrays
from fluidc.runtime import channels as channel_kernels

# Each channel's mean, and in float64, `1 / deviation`.
Statistics = tuple[Array, Array]
Gradients = tuple[Array | None, ...]


def _affine(unit: Tensor, scale: Tensor, bias: Tensor, shape: Shape) -> Tensor:
    """`unit * scale + bias`, where each of the two is absent or a vector to be seen as `shape`."""
    for factor in (scale, bias):
        if factor is not None:
            check_shape("the scale and the bias", factor.shape, shape[:1])
    out = unit if scale is None else unit * scale.reshape(shape)
    return out if bias is None else out + bias.reshape(shape)


@formula("layer_norm", "X Scale? Bias?", "Y", differentiable="X Scale Bias", spare="Mean Variance")
def layer_norm(
    x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5, begin_norm_axis: int = 1
) -> Tensor:
    _, width = flattened(x.shape, begin_norm_axis)
    unit = normalize(x.reshape((*x.shape[:begin_norm_axis], width)), epsilon)
    return _affine(unit, scale, bias, (width,)).reshape(x.shape)


def channel_axis(rank: int, data_layout: str) -> int:
    if rank < 2 or data_layout not in ("NCHW", "NHWC"):
        raise ValueError(
            f"expected at least 2 axes in the layout NCHW or NHWC, but got {rank} in {data_layout}"
        )
    return 1 if data_layout == "NCHW" else rank - 1


def _by_channel(x: Tensor, data_layout: str) -> Tensor:
    """`x` as `[N, channels, positions]`."""
    x = x.swapaxes(1, channel_axis(x.ndim, data_layout))
    return x.reshape((*x.shape[:2], math.prod(x.shape[2:])))


def _in_layout(by_channel: Tensor, shape: Shape, data_layout: str) -> Tensor:
    """The inverse of `_by_channel`."""
    axis, swapped = channel_axis(len(shape), data_layout), list(shape)
    swapped[1], swapped[axis] = shape[axis], shape[1]
    return by_channel.reshape(swapped).swapaxes(1, axis)


@formula("group_norm", "X Scale? Bias?", "Y", differentiable="X Scale Bias", spare="Mean Variance")
def group_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    groups: int,
    epsilon: float = 1e-5,
    data_layout: str = "NCHW",
) -> Tensor:
    values = _by_channel(x, data_layout)
    batch, channels, positions = values.shape
    if groups < 1 or channels % groups:
        raise ValueError(f"cannot split {channels} channels into {groups} equal groups")
    unit = normalize(values.reshape((batch, groups, channels // groups * positions)), epsilon)
    y = _affine(unit.reshape(values.shape), scale, bias, (channels, 1))
    return _in_layout(y, x.shape, data_layout)


def _batch_norm_specs(x: Spec, mean: Spec) -> tuple[Spec, Spec, Spec]:
    return Spec(x.shape), Spec(mean.shape), Spec(mean.shape)


def _batch_norm_axes(use: Use) -> Iterator[AxisLink]:
    if use.attrs["is_test"] or use.attrs["use_global_stats"]:
        yield from all_but(use.only("Y"), "X", [channel_axis(use.rank(), use.attrs["data_layout"])])


def _by_position(x: Array, data_layout: str) -> Array:
    """`x` as the kernels take it: `[N, positions, channels]`, and not of float16."""
    x = x.astype(np.float32) if x.dtype.char == "e" else x
    if channel_axis(x.ndim, data_layout) == x.ndim - 1:
        return x.reshape((x.shape[0], math.prod(x.shape[1:-1]), x.shape[-1]))
    return x.reshape(*x.shape[:2], math.prod(x.shape[2:])).swapaxes(1, 2)


def _shaped_like(by_position: Array, x: Array, data_layout: str) -> Array:
    """The inverse of `_by_position`."""
    values = by_position.swapaxes(1, 2) if data_layout == "NCHW" else by_position
    return values.reshape(x.shape).astype(x.dtype, copy=False)


def _one_number(momentum: Array, dtype: np.dtype[Any]) -> Array:
    if momentum.size != 1:
        raise ValueError(f"momentum must hold one number, but is {describe(momentum)}")
    return arrays.converted(momentum.ravel(), dtype)


def _moments(values: Array) -> tuple[Array, Array]:
    """Each channel's mean and variance. A second pass keeps a large mean out of the squares."""
    count, zeros = values.shape[0] * values.shape[1], arrays.zeros(values.shape[2:], values.dtype)
    centre = (channel_kernels.centred_sums(values, zeros)[0] / count).astype(values.dtype)
    return centre, channel_kernels.centred_sums(values, centre)[1] / count


@operator(
    "batch_norm",
    "X Scale Bias Mean Variance MomentumTensor?",
    "Y MeanOut VarianceOut saved",
    infer=_batch_norm_specs,
    lod={"Y": "X"},
    axes=_batch_norm_axes,
    spare="SavedMean SavedVariance",
    native=True,
)
def batch_norm(
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    momentum_tensor: Array | None,
    *,
    momentum: float = 0.9,
    epsilon: float = 1e-5,
    is_test: bool = False,
    use_global_stats: bool = False,
    data_layout: str = "NCHW",
) -> tuple[Array, Array, Array, Statistics | None]:
    check_floats(x, scale, bias, mean, variance)
    values = _by_position(x, data_layout)
    for statistic in (mean, variance):
        check_shape("the moving statistics", statistic.shape, values.shape[2:])
    for factor in (scale, bias):
        check_shape("the scale and the bias", factor.shape, values.shape[2:])
    if is_test or use_global_stats or not x.size:
        centre, spread = mean.astype(values.dtype), variance.astype(np.float64)
    elif x.size == mean.size:
        # One value has no spread to divide by, so Fluid leaves it and the statistics alone.
        return x, mean, variance, None
    else:
        centre, spread = _moments(values)
        kept = momentum if momentum_tensor is None else _one_number(momentum_tensor, x.dtype)
        mean = mean * kept + centre.astype(x.dtype, copy=False) * (1 - kept)
        variance = variance * kept + spread.astype(x.dtype, copy=False) * (1 - kept)
    inverse = 1 / np.sqrt(spread + epsilon)
    slope, shift = (scale * inverse).astype(values.dtype), bias.astype(values.dtype, copy=False)
    # The result is contiguous whatever the input was, or an activation would copy it on one thread.
    y = channel_kernels.affine(values, centre, slope, shift, data_layout == "NHWC")
    return _shaped_like(y, x, data_layout), mean, variance, (centre, inverse)


@batch_norm.gradient("X Scale Bias")
def batch_norm_grad(
    x: Array,
    scale: Array,
    saved: Statistics | None,
    d_y: Array,
    *,
    is_test: bool,
    use_global_stats: bool,
    data_layout: str,
) -> Gradients:
    if saved is None:
        return d_y, arrays.zeros(scale.shape, x.dtype), arrays.zeros(scale.shape, x.dtype)
    centre, inverse = saved
    values, d = _by_position(x, data_layout), _by_position(d_y, data_layout)
    sums = channel_kernels.centred_sums(values, centre, d)
    d_bias, d_scale, gain = sums[0], sums[1] * inverse, scale * inverse
    # The gradient lies in memory as `x` does, which is how a convolution reads it best.
    channels_last = values.strides[2] == values.itemsize
    if is_test or use_global_stats or not x.size:
        zeros = arrays.zeros(centre.shape, centre.dtype)
        d_x = channel_kernels.affine(d, zeros, gain.astype(d.dtype), zeros, channels_last)
    else:
        share = -gain / (values.shape[0] * values.shape[1])
        factors = share * inverse * d_scale, share * d_bias, gain
        slope, shift, d_slope = (arrays.converted(factor, d.dtype) for factor in factors)
        d_x = channel_kernels.affine(values, centre, slope, shift, channels_last, d, d_slope)
    return _shaped_like(d_x, x, data_layout), d_scale.astype(x.dtype), d_bias.astype(x.dtype)
