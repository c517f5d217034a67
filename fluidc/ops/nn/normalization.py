"""Standardizing rows, channels or groups of channels."""

import math

import numpy as np

from fluidc.ops.algebra.axes import normalize, total
from fluidc.ops.algebra.formulas import formula
from fluidc.ops.algebra.primitives import Tensor
from fluidc.ops.registry import Spec, operator
from fluidc.ops.sizes import check_floats, check_shape
from fluidc.ops.tensor.shaping import flattened
from fluidc.ops.values import Array, Shape

# `(x - mean) / deviation`, and `1 / deviation`.
Standardized = tuple[Array, Array]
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


def _channel_sums(values: Array) -> Array:
    return total(values, (0, 2)).ravel()


def _channel_means(values: Array) -> Array:
    return values.mean((0, 2), np.float64).astype(values.dtype)


@operator(
    "batch_norm",
    "X Scale Bias Mean Variance MomentumTensor?",
    "Y MeanOut VarianceOut saved",
    infer=_batch_norm_specs,
    lod={"Y": "X"},
    spare="SavedMean SavedVariance",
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
) -> tuple[Array, Array, Array, Standardized | None]:
    check_floats(x, scale, bias, mean, variance)
    values = _by_channel(x, data_layout)
    for statistic in (mean, variance):
        check_shape("the moving statistics", statistic.shape, values.shape[1:2])
    if is_test or use_global_stats or not x.size:
        centred, spread = values - mean[:, None], variance
    elif x.size == len(mean):
        # One value has no spread to divide by, so Fluid leaves it and the statistics alone.
        return x, mean, variance, None
    else:
        centre = _channel_means(values)
        centred = values - centre[:, None]
        spread = _channel_means(centred * centred)
        momentum = momentum if momentum_tensor is None else float(momentum_tensor.item())
        mean = mean * momentum + centre * (1 - momentum)
        variance = variance * momentum + spread * (1 - momentum)
    inverse = 1 / np.sqrt(spread[:, None] + epsilon)
    centred *= inverse
    y = centred * scale[:, None] + bias[:, None]
    return _in_layout(y, x.shape, data_layout), mean, variance, (centred, inverse)


@batch_norm.gradient("X Scale Bias")
def batch_norm_grad(
    scale: Array,
    saved: Standardized | None,
    d_y: Array,
    *,
    is_test: bool,
    use_global_stats: bool,
    data_layout: str,
) -> Gradients:
    if saved is None:
        return d_y, np.zeros_like(scale), np.zeros_like(scale)
    (unit, inverse), d = saved, _by_channel(d_y, data_layout)
    d_scale, d_bias = _channel_sums(d * unit), _channel_sums(d)
    if d.size and not (is_test or use_global_stats):
        d = d - (d_bias[:, None] + unit * d_scale[:, None]) * (len(scale) / d.size)
    return _in_layout(d * (scale[:, None] * inverse), d_y.shape, data_layout), d_scale, d_bias
