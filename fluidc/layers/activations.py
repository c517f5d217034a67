"""Activations and elementary functions. A result has its input's shape and LoD."""

import warnings
from typing import Any

import numpy as np

from fluidc.graph.dtypes import as_var_type
from fluidc.graph.variable import Variable
from fluidc.layers.builder import Layer, check_variable, emit
from fluidc.layers.creation import assign, write
from fluidc.ops.math.activations import slope_shape
from fluidc.params.initializer import ConstantInitializer

__all__ = [
    "abs",
    "acos",
    "asin",
    "atan",
    "brelu",
    "ceil",
    "cos",
    "elu",
    "erf",
    "exp",
    "floor",
    "gelu",
    "hard_shrink",
    "hard_sigmoid",
    "hard_swish",
    "leaky_relu",
    "log",
    "log1p",
    "log_softmax",
    "logsigmoid",
    "maxout",
    "mish",
    "pow",
    "prelu",
    "reciprocal",
    "relu",
    "relu6",
    "round",
    "rsqrt",
    "selu",
    "sigmoid",
    "sign",
    "sin",
    "soft_relu",
    "softmax",
    "softplus",
    "softshrink",
    "softsign",
    "sqrt",
    "square",
    "stanh",
    "swish",
    "tanh",
    "tanh_shrink",
    "thresholded_relu",
]


def _apply(type: str, x: Variable, name: str | None = None, **numbers: float | None) -> Variable:
    """A number that is None takes the operator's default."""
    attrs = {key: float(number) for key, number in numbers.items() if number is not None}
    return Layer(type, name).op(type, {"X": x}, attrs)


def exp(x: Variable, name: str | None = None) -> Variable:
    """`e ** x`."""
    return _apply("exp", x, name)


def log(x: Variable, name: str | None = None) -> Variable:
    """The natural logarithm."""
    return _apply("log", x, name)


def sqrt(x: Variable, name: str | None = None) -> Variable:
    """The square root."""
    return _apply("sqrt", x, name)


def rsqrt(x: Variable, name: str | None = None) -> Variable:
    """`1 / sqrt(x)`."""
    return _apply("rsqrt", x, name)


def reciprocal(x: Variable, name: str | None = None) -> Variable:
    """`1 / x`."""
    return _apply("reciprocal", x, name)


def square(x: Variable, name: str | None = None) -> Variable:
    """`x * x`."""
    return _apply("square", x, name)


def abs(x: Variable, name: str | None = None) -> Variable:
    """`|x|`."""
    return _apply("abs", x, name)


def sin(x: Variable, name: str | None = None) -> Variable:
    """The sine of an angle in radians."""
    return _apply("sin", x, name)


def cos(x: Variable, name: str | None = None) -> Variable:
    """The cosine of an angle in radians."""
    return _apply("cos", x, name)


def asin(x: Variable, name: str | None = None) -> Variable:
    """The inverse sine."""
    return _apply("asin", x, name)


def acos(x: Variable, name: str | None = None) -> Variable:
    """The inverse cosine."""
    return _apply("acos", x, name)


def atan(x: Variable, name: str | None = None) -> Variable:
    """The inverse tangent."""
    return _apply("atan", x, name)


def floor(x: Variable, name: str | None = None) -> Variable:
    """The largest whole number that is not above `x`."""
    return _apply("floor", x, name)


def ceil(x: Variable, name: str | None = None) -> Variable:
    """The smallest whole number that is not below `x`."""
    return _apply("ceil", x, name)


def round(x: Variable, name: str | None = None) -> Variable:
    """The nearest whole number; halves go to the even one."""
    return _apply("round", x, name)


def sign(x: Variable | np.ndarray[Any, Any]) -> Variable:
    """-1, 0 or 1. An array becomes a constant."""
    return _apply("sign", assign(x) if isinstance(x, np.ndarray) else x)


def erf(x: Variable) -> Variable:
    """The error function."""
    return _apply("erf", x)


def log1p(x: Variable, out: Variable | None = None, name: str | None = None) -> Variable:
    """`log(1 + x)`, accurate near zero."""
    return write(Layer("log1p", name), "log1p", {"X": x}, {}, out)


def pow(x: Variable, factor: float | Variable = 1.0, name: str | None = None) -> Variable:
    """`x ** factor`. A variable `factor` has one element, and gets no gradient."""
    if isinstance(factor, Variable):
        factor.stop_gradient = True
        return emit("pow", {"X": x, "FactorTensor": factor}, name)
    return _apply("pow", x, name, factor=factor)


def sigmoid(x: Variable, name: str | None = None) -> Variable:
    """`1 / (1 + exp(-x))`."""
    return _apply("sigmoid", x, name)


def logsigmoid(x: Variable, name: str | None = None) -> Variable:
    """`log(sigmoid(x))`."""
    return _apply("logsigmoid", x, name)


def tanh(x: Variable, name: str | None = None) -> Variable:
    """The hyperbolic tangent."""
    return _apply("tanh", x, name)


def tanh_shrink(x: Variable, name: str | None = None) -> Variable:
    """`x - tanh(x)`."""
    return _apply("tanh_shrink", x, name)


def softplus(x: Variable, name: str | None = None) -> Variable:
    """`log(1 + exp(x))`."""
    return _apply("softplus", x, name)


def softsign(x: Variable, name: str | None = None) -> Variable:
    """`x / (1 + |x|)`."""
    return _apply("softsign", x, name)


def relu(x: Variable, name: str | None = None) -> Variable:
    """`max(x, 0)`."""
    return _apply("relu", x, name)


def relu6(x: Variable, threshold: float = 6.0, name: str | None = None) -> Variable:
    """`clip(x, 0, threshold)`."""
    return _apply("relu6", x, name, threshold=threshold)


def brelu(
    x: Variable, t_min: float = 0.0, t_max: float = 24.0, name: str | None = None
) -> Variable:
    """`clip(x, t_min, t_max)`."""
    return _apply("brelu", x, name, t_min=t_min, t_max=t_max)


def leaky_relu(x: Variable, alpha: float = 0.02, name: str | None = None) -> Variable:
    """`x` where it is positive, and `alpha * x` elsewhere."""
    return _apply("leaky_relu", x, name, alpha=alpha)


def thresholded_relu(x: Variable, threshold: float | None = None) -> Variable:
    """`x` where it is above `threshold` (by default 1), and zero elsewhere."""
    return _apply("thresholded_relu", x, threshold=threshold)


def soft_relu(x: Variable, threshold: float = 40.0, name: str | None = None) -> Variable:
    """`softplus(clip(x, -threshold, threshold))`."""
    return _apply("soft_relu", x, name, threshold=threshold)


def elu(x: Variable, alpha: float = 1.0, name: str | None = None) -> Variable:
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""
    return _apply("elu", x, name, alpha=alpha)


def selu(
    x: Variable, scale: float | None = None, alpha: float | None = None, name: str | None = None
) -> Variable:
    """`scale * elu(x, alpha)`; the defaults, near 1.0507 and 1.6733, preserve unit variance."""
    return _apply("selu", x, name, scale=scale, alpha=alpha)


def swish(x: Variable, beta: float = 1.0, name: str | None = None) -> Variable:
    """`x * sigmoid(x)`. Fluid 1.8 drops `beta`, and models were trained so; any but 1 warns."""
    if beta != 1:
        message = f"as in Fluid 1.8, swish uses beta=1; write x * sigmoid({beta} * x) for {beta}"
        warnings.warn(message, stacklevel=2)
    return _apply("swish", x, name, beta=1)


def mish(x: Variable, threshold: float = 20, name: str | None = None) -> Variable:
    """`x * tanh(softplus(x))`; beyond `threshold` either way, softplus is `x` or `exp(x)`."""
    return _apply("mish", x, name, threshold=threshold)


def stanh(
    x: Variable, scale_a: float = 0.67, scale_b: float = 1.7159, name: str | None = None
) -> Variable:
    """`scale_b * tanh(scale_a * x)`."""
    return _apply("stanh", x, name, scale_a=scale_a, scale_b=scale_b)


def hard_sigmoid(
    x: Variable, slope: float = 0.2, offset: float = 0.5, name: str | None = None
) -> Variable:
    """`clip(slope * x + offset, 0, 1)`."""
    return _apply("hard_sigmoid", x, name, slope=slope, offset=offset)


def hard_swish(
    x: Variable,
    threshold: float = 6.0,
    scale: float = 6.0,
    offset: float = 3.0,
    name: str | None = None,
) -> Variable:
    """`x * clip(x + offset, 0, threshold) / scale`."""
    return _apply("hard_swish", x, name, threshold=threshold, scale=scale, offset=offset)


def hard_shrink(x: Variable, threshold: float | None = None) -> Variable:
    """`x` where `|x|` is above `threshold` (by default 0.5), and zero elsewhere."""
    return _apply("hard_shrink", x, threshold=threshold)


def softshrink(x: Variable, alpha: float | None = None) -> Variable:
    """`x`, moved toward zero by up to `alpha` (by default 0.5)."""
    if alpha is not None and alpha < 0:
        raise ValueError(f"softshrink: alpha cannot be negative, but is {alpha}")
    return _apply("softshrink", x, None, **{"lambda": alpha})


def gelu(x: Variable, approximate: bool = False) -> Variable:
    """`x * P(Z < x)` for a standard normal Z; `approximate` uses the usual fit with tanh."""
    return emit("gelu", {"X": x}, approximate=bool(approximate))


def prelu(x: Variable, mode: str, param_attr: Any = None, name: str | None = None) -> Variable:
    """`leaky_relu` with learnt slopes: one for "all", per "channel" (axis 1) or per "element"."""
    layer, shape = Layer("prelu", name), slope_shape(check_variable(x, "x", "prelu").shape, mode)
    if mode != "element":
        # Fluid stores the slopes of channels with four axes, whatever the input has.
        shape = (1,) if mode == "all" else (1, shape[1], 1, 1)
    alpha = layer.parameter(param_attr, shape, x.dtype, False, ConstantInitializer(0.25))
    return layer.op("prelu", {"X": x, "Alpha": alpha}, {"mode": mode})


def maxout(x: Variable, groups: int, name: str | None = None, axis: int = 1) -> Variable:
    """The largest of every `groups` neighbours along `axis`, which shrinks by that factor."""
    axis += len(check_variable(x, "x", "maxout").shape) if axis == -1 else 0
    return emit("maxout", {"X": x}, name, groups=groups, axis=axis)


def softmax(
    input: Variable, use_cudnn: bool = False, name: str | None = None, axis: int = -1
) -> Variable:
    """`exp(x) / sum(exp(x))` along `axis`."""
    return emit("softmax", {"X": input}, name, axis=axis)


def log_softmax(
    input: Variable, axis: int | None = None, dtype: Any = None, name: str | None = None
) -> Variable:
    """`x - log(sum(exp(x)))` along `axis` (by default the last), after any cast to `dtype`."""
    layer, x = Layer("log_softmax", name), check_variable(input, "input", "log_softmax")
    if dtype is not None:
        types = {"in_dtype": int(x.dtype), "out_dtype": int(as_var_type(dtype))}
        x = layer.op("cast", {"X": x}, types)
    layer.skip_name()  # Fluid's softmax.
    return layer.op("log_softmax", {"X": x}, {"axis": -1 if axis is None else axis})
