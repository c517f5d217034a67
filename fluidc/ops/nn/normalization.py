"""Standardizing rows, channels or groups of channels, and scaling to unit length."""

import math

import numpy as np

from fluidc._kernels import dense, rowwise
from fluidc.ops.operands import checked_axis
from fluidc.ops.registry import Spec, Wanted, operator
from fluidc.ops.sizes import check_floats, check_shape
from fluidc.ops.tensor.shaping import flattened
from fluidc.ops.values import Array, Shape

# `(x - mean) / deviation`, and `1 / deviation`.
Standardized = tuple[Array, Array]
Gradients = tuple[Array | None, ...]


def _standardized(rows: Array, epsilon: float) -> Standardized:
    unit, inverse = np.empty(rows.shape, rows.dtype), np.empty((len(rows), 1), rows.dtype)
    if rows.size:
        rowwise.apply("normalize", (unit, inverse, rows), (epsilon,))
    return unit, inverse


def _standardized_grad(saved: Standardized, d_unit: Array) -> Array:
    d_rows = np.empty(saved[0].shape, saved[0].dtype)
    if d_rows.size:
        rowwise.apply("normalize_grad", (d_rows, *saved, d_unit.reshape(d_rows.shape)))
    return d_rows


def _affine(unit: Array, scale: Array | None, bias: Array | None) -> Array:
    """`unit * scale + bias` for `[rows, channels]` or `[rows, channels, positions]`."""
    factors = [p for p in (scale, bias) if p is not None]
    for factor in factors:
        check_shape("the scale and the bias", factor.shape, unit.shape[1:2])
    if not factors or not unit.size:
        return unit
    kernel = "add" if scale is None else "mul" if bias is None else "mul_add"
    out, shape = np.empty(unit.shape, unit.dtype), (1, -1, 1)[: unit.ndim]
    rowwise.apply(kernel, (out, unit, *(factor.reshape(shape) for factor in factors)))
    return out


def _channel_sums(x: Array) -> Array:
    return dense.sum_middle(x[None])[0] if x.ndim == 2 else x.sum((0, 2))


def _affine_grad(
    unit: Array, scale: Array | None, d_y: Array, wanted: Wanted
) -> tuple[Array, Array | None, Array | None]:
    d_y = d_y.reshape(unit.shape)
    d_scale = _channel_sums(rowwise.elementwise("mul", (unit, d_y))) if wanted[1] else None
    return _affine(d_y, scale, None), d_scale, _channel_sums(d_y) if wanted[2] else None


@operator("layer_norm", "X Scale? Bias?", "Y saved", lod="X", spare="Mean Variance")
def layer_norm(
    x: Array,
    scale: Array | None,
    bias: Array | None,
    *,
    epsilon: float = 1e-5,
    begin_norm_axis: int = 1,
) -> tuple[Array, Standardized]:
    saved = _standardized(x.reshape(flattened(x.shape, begin_norm_axis)), epsilon)
    return _affine(saved[0], scale, bias).reshape(x.shape), saved


@layer_norm.gradient("X Scale Bias")
def layer_norm_grad(
    scale: Array | None, saved: Standardized, d_y: Array, wanted: Wanted
) -> Gradients:
    d_unit, d_scale, d_bias = _affine_grad(saved[0], scale, d_y, wanted)
    d_x = _standardized_grad(saved, d_unit).reshape(d_y.shape) if wanted[0] else None
    return d_x, d_scale, d_bias


def channel_axis(rank: int, data_layout: str) -> int:
    if rank < 2 or data_layout not in ("NCHW", "NHWC"):
        raise ValueError(
            f"expected at least 2 axes in the layout NCHW or NHWC, but got {rank} in {data_layout}"
        )
    return 1 if data_layout == "NCHW" else rank - 1


def _by_channel(x: Array, data_layout: str) -> Array:
    """`x` as `[N, channels, positions]`."""
    x = x.swapaxes(1, channel_axis(x.ndim, data_layout))
    return x.reshape(*x.shape[:2], math.prod(x.shape[2:]))


def _in_layout(by_channel: Array, shape: Shape, data_layout: str) -> Array:
    """The inverse of `_by_channel`."""
    axis, swapped = channel_axis(len(shape), data_layout), list(shape)
    swapped[1], swapped[axis] = shape[axis], shape[1]
    return by_channel.reshape(swapped).swapaxes(1, axis)


@operator("group_norm", "X Scale? Bias?", "Y saved", lod="X", spare="Mean Variance")
def group_norm(
    x: Array,
    scale: Array | None,
    bias: Array | None,
    *,
    groups: int,
    epsilon: float = 1e-5,
    data_layout: str = "NCHW",
) -> tuple[Array, Standardized]:
    values = _by_channel(x, data_layout)
    batch, channels, positions = values.shape
    if groups < 1 or channels % groups:
        raise ValueError(f"cannot split {channels} channels into {groups} equal groups")
    saved = _standardized(values.reshape(batch * groups, channels // groups * positions), epsilon)
    y = _affine(saved[0].reshape(values.shape), scale, bias)
    return _in_layout(y, x.shape, data_layout), saved


@group_norm.gradient("X Scale Bias")
def group_norm_grad(
    scale: Array | None, saved: Standardized, d_y: Array, wanted: Wanted, *, data_layout: str
) -> Gradients:
    d_values = _by_channel(d_y, data_layout)
    d_unit, *d_factors = _affine_grad(saved[0].reshape(d_values.shape), scale, d_values, wanted)
    return _in_layout(_standardized_grad(saved, d_unit), d_y.shape, data_layout), *d_factors


def _batch_norm_specs(x: Spec, mean: Spec) -> tuple[Spec, Spec, Spec]:
    return Spec(x.shape), Spec(mean.shape), Spec(mean.shape)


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


@operator("norm", "X", "Out saved", spare="Norm")
def l2_normalize(x: Array, *, axis: int, epsilon: float = 1e-10) -> tuple[Array, Array]:
    check_floats(x)
    length = np.sqrt((x * x).sum(checked_axis(axis, x.ndim), keepdims=True) + epsilon)
    return x / length, length


@l2_normalize.gradient("X")
def l2_normalize_grad(out: Array, saved: Array, d_out: Array, *, axis: int) -> Array:
    return (d_out - out * (d_out * out).sum(axis, keepdims=True)) / saved
