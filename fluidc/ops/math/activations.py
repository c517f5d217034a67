"""Activation functions. At a kink, each gradient takes the side that Fluid takes."""

import math

import numpy as np

from fluidc._kernels import dense, rowwise
from fluidc.ops.math.elementary import erf, exp, kernel, pointwise
from fluidc.ops.math.elementwise import sum_to_shape
from fluidc.ops.operands import check_same_dtype, checked_axis, on_floats
from fluidc.ops.registry import Function, OpDef, Spec, Wanted, operator
from fluidc.ops.values import Array, Shape

_sigmoid, _tanh, _softplus = kernel("sigmoid"), kernel("tanh"), kernel("softplus")


def _relu(x: Array) -> Array:
    return rowwise.elementwise("relu", (x,)) if dense.is_compiled_dtype(x) else np.maximum(x, 0)


def _clipped(x: Array, low: float, high: float) -> Array:
    return rowwise.elementwise("clip", (x,), (low, high))


def _between(x: Array, low: float, high: float, d_out: Array) -> Array:
    """`d_out` where `low < x < high`, and zero elsewhere."""
    return rowwise.elementwise("clip_grad", (x, d_out), (low, high))


pointwise("sigmoid", _sigmoid, from_out=kernel("sigmoid_grad"))
pointwise("tanh", _tanh, from_out=kernel("tanh_grad"))
pointwise("relu", _relu, from_out=kernel("relu_grad"), integers=True)
pointwise("softplus", _softplus, from_x=lambda x, d: d * _sigmoid(x))
pointwise("logsigmoid", lambda x: -_softplus(-x), from_x=lambda x, d: d * _sigmoid(-x))
pointwise("tanh_shrink", lambda x: x - _tanh(x), from_x=lambda x, d: d * _tanh(x) ** 2)
pointwise("softsign", lambda x: x / (1 + abs(x)), from_x=lambda x, d: d / (1 + abs(x)) ** 2)


def _activation(function: Function) -> OpDef:
    """Declare the operator that has the function's name."""
    return operator(function.__name__, lod="X")(on_floats(function))


def _gradient(definition: OpDef) -> Function:
    return lambda function: definition.gradient("X")(on_floats(function))


@_activation
def relu6(x: Array, *, threshold: float = 6.0) -> Array:
    return _clipped(x, 0, threshold)


@_gradient(relu6)
def relu6_grad(out: Array, d_out: Array, *, threshold: float) -> Array:
    return _between(out, 0, threshold, d_out)


@_activation
def brelu(x: Array, *, t_min: float = 0.0, t_max: float = 24.0) -> Array:
    return _clipped(x, t_min, t_max)


@_gradient(brelu)
def brelu_grad(out: Array, d_out: Array, *, t_min: float, t_max: float) -> Array:
    return _between(out, t_min, t_max, d_out)


@_activation
def leaky_relu(x: Array, *, alpha: float = 0.02) -> Array:
    return np.where(x > 0, x, alpha * x)


@_gradient(leaky_relu)
def leaky_relu_grad(x: Array, d_out: Array, *, alpha: float) -> Array:
    return np.where(x > 0, d_out, alpha * d_out)


@_activation
def thresholded_relu(x: Array, *, threshold: float = 1.0) -> Array:
    return np.where(x <= threshold, 0, x)


@_gradient(thresholded_relu)
def thresholded_relu_grad(x: Array, d_out: Array, *, threshold: float) -> Array:
    return np.where(x <= threshold, 0, d_out)


@_activation
def soft_relu(x: Array, *, threshold: float = 40.0) -> Array:
    return _softplus(_clipped(x, -threshold, threshold))


@_gradient(soft_relu)
def soft_relu_grad(x: Array, d_out: Array, *, threshold: float) -> Array:
    return _between(x, -threshold, threshold, d_out * _sigmoid(x))


@_activation
def elu(x: Array, *, alpha: float = 1.0) -> Array:
    return np.where(x > 0, x, alpha * np.expm1(x))


@_gradient(elu)
def elu_grad(x: Array, d_out: Array, *, alpha: float) -> Array:
    return d_out * np.where(x > 0, 1, alpha * exp(x))


@_activation
def selu(
    x: Array, *, scale: float = 1.0507009873554805, alpha: float = 1.6732632423543772
) -> Array:
    return scale * elu(x, alpha=alpha)


@_gradient(selu)
def selu_grad(x: Array, d_out: Array, *, scale: float, alpha: float) -> Array:
    return scale * elu_grad(x, d_out, alpha=alpha)


_GELU_SLOPE, _GELU_CUBE = math.sqrt(2 / math.pi), 0.044715


def _normal_cdf(x: Array, approximate: bool) -> Array:
    if approximate:
        return _sigmoid(2 * _GELU_SLOPE * x * (1 + _GELU_CUBE * x * x))
    return 0.5 + 0.5 * erf(x * math.sqrt(0.5))


@_activation
def gelu(x: Array, *, approximate: bool = False) -> Array:
    return x * _normal_cdf(x, approximate)


@_gradient(gelu)
def gelu_grad(x: Array, d_out: Array, *, approximate: bool) -> Array:
    cdf = _normal_cdf(x, approximate)
    if approximate:
        density = cdf * (1 - cdf) * 2 * _GELU_SLOPE * (1 + 3 * _GELU_CUBE * x * x)
    else:
        density = exp(-0.5 * x * x) / math.sqrt(2 * math.pi)
    return d_out * (cdf + x * density)


@_activation
def swish(x: Array, *, beta: float = 1.0) -> Array:
    return x * _sigmoid(beta * x)


@_gradient(swish)
def swish_grad(x: Array, d_out: Array, *, beta: float) -> Array:
    gate = _sigmoid(beta * x)
    return d_out * gate * (1 + beta * x * (1 - gate))


def _mish_softplus(x: Array, threshold: float) -> Array:
    """Softplus, which beyond a positive threshold is replaced by its asymptotes."""
    if threshold <= 0:
        return _softplus(x)
    return np.where(x > threshold, x, np.where(x < -threshold, exp(x), _softplus(x)))


@_activation
def mish(x: Array, *, threshold: float = 20.0) -> Array:
    return x * _tanh(_mish_softplus(x, threshold))


@_gradient(mish)
def mish_grad(x: Array, d_out: Array, *, threshold: float) -> Array:
    gate, slope = _tanh(_mish_softplus(x, threshold)), _sigmoid(x)
    if threshold > 0:
        slope = np.where(x > threshold, 1, np.where(x < -threshold, exp(x), slope))
    return d_out * (gate + x * (1 - gate * gate) * slope)


@_activation
def stanh(x: Array, *, scale_a: float = 0.67, scale_b: float = 1.7159) -> Array:
    return scale_b * _tanh(scale_a * x)


@_gradient(stanh)
def stanh_grad(x: Array, d_out: Array, *, scale_a: float, scale_b: float) -> Array:
    return scale_a * scale_b * d_out * (1 - _tanh(scale_a * x) ** 2)


@_activation
def hard_sigmoid(x: Array, *, slope: float = 0.2, offset: float = 0.5) -> Array:
    return _clipped(slope * x + offset, 0, 1)


@_gradient(hard_sigmoid)
def hard_sigmoid_grad(out: Array, d_out: Array, *, slope: float) -> Array:
    return _between(out, 0, 1, slope * d_out)


@_activation
def hard_swish(
    x: Array, *, threshold: float = 6.0, scale: float = 6.0, offset: float = 3.0
) -> Array:
    return x * _clipped(x + offset, 0, threshold) / scale


@_gradient(hard_swish)
def hard_swish_grad(
    x: Array, d_out: Array, *, threshold: float, scale: float, offset: float
) -> Array:
    gate = _clipped(x + offset, 0, threshold)
    return d_out * (gate + _between(gate, 0, threshold, x)) / scale


@_activation
def hard_shrink(x: Array, *, threshold: float = 0.5) -> Array:
    return np.where(abs(x) <= threshold, 0, x)


@_gradient(hard_shrink)
def hard_shrink_grad(x: Array, d_out: Array, *, threshold: float) -> Array:
    return np.where(abs(x) <= threshold, 0, d_out)


@_activation
def softshrink(x: Array, *, lambda_: float = 0.5) -> Array:
    return x - _clipped(x, -lambda_, lambda_)


@_gradient(softshrink)
def softshrink_grad(x: Array, d_out: Array, *, lambda_: float) -> Array:
    return hard_shrink_grad(x, d_out, threshold=lambda_)


def slope_shape(x: Shape, mode: str) -> Shape:
    """The shape of `prelu`'s slopes, lined up with its input."""
    if mode not in ("all", "channel", "element"):
        raise ValueError(f"mode must be 'all', 'channel' or 'element', but is {mode!r}")
    if mode != "all" and len(x) < 2:
        raise ValueError(f"the mode {mode!r} needs a batch axis and another, but got {list(x)}")
    own = {"all": (), "channel": x[1:2], "element": x[1:]}[mode]
    return (1, *own) + (1,) * (len(x) - 1 - len(own))


@operator("prelu", "X Alpha", lod="X")
def prelu(x: Array, alpha: Array, *, mode: str = "all") -> Array:
    check_same_dtype(x, alpha)
    return np.where(x > 0, x, alpha.reshape(slope_shape(x.shape, mode)) * x)


@prelu.gradient("X Alpha")
def prelu_grad(
    x: Array, alpha: Array, d_out: Array, wanted: Wanted, *, mode: str
) -> tuple[Array | None, Array | None]:
    slopes = alpha.reshape(slope_shape(x.shape, mode))
    d_x = np.where(x > 0, d_out, slopes * d_out) if wanted[0] else None
    if not wanted[1]:
        return d_x, None
    return d_x, sum_to_shape(np.minimum(x, 0) * d_out, slopes.shape, alpha.shape)


def _grouped_shape(shape: Shape, groups: int, axis: int) -> tuple[Shape, int]:
    """`shape` with its channels split in groups, and the axis that runs through a group."""
    axis = checked_axis(axis, len(shape))
    if groups < 1 or shape[axis] % groups:
        raise ValueError(f"cannot split {shape[axis]} channels into groups of {groups}")
    return (*shape[:axis], shape[axis] // groups, groups, *shape[axis + 1 :]), axis + 1


def _maxout_spec(x: Spec, *, groups: int, axis: int) -> Spec:
    shape, inner = _grouped_shape(x.shape, groups, axis)
    return Spec(shape[:inner] + shape[inner + 1 :])


@operator("maxout", infer=_maxout_spec)
def maxout(x: Array, *, groups: int, axis: int = 1) -> Array:
    shape, inner = _grouped_shape(x.shape, groups, axis)
    return x.reshape(shape).max(inner)


@maxout.gradient("X")
def maxout_grad(x: Array, d_out: Array, *, groups: int, axis: int) -> Array:
    shape, inner = _grouped_shape(x.shape, groups, axis)
    d_x, winners = np.zeros(shape, x.dtype), x.reshape(shape).argmax(inner, keepdims=True)
    np.put_along_axis(d_x, winners, np.expand_dims(d_out, inner), inner)
    return d_x.reshape(x.shape)
