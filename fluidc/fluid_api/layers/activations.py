"""Activations and elementary functions. A result has its input's shape and LoD."""

from typing import Any

import numpy as np

from fluidc.fluid_api.layers.builder import Layer, check_variable, emit
from fluidc.fluid_api.layers.creation import assign, write
from fluidc.fluid_api.params.initializer import ConstantInitializer
from fluidc.fluid_api.programs import quirks
from fluidc.fluid_api.programs.variable import Variable
from fluidc.graph_compiler.dtypes import as_var_type
from fluidc.graph_compiler.ops.math.activations import slope_shape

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
    """`e ** x`, element by element.

    Args:
        x: Floats of any shape.

    Returns:
        A tensor with the shape, dtype and LoD of `x`.
    """
    return _apply("exp", x, name)


def log(x: Variable, name: str | None = None) -> Variable:
    """`log(x)`, the natural logarithm; `-inf` at 0, and NaN below.

    Args:
        x: Floats of any shape.

    Returns:
        A tensor with the shape, dtype and LoD of `x`.
    """
    return _apply("log", x, name)


def sqrt(x: Variable, name: str | None = None) -> Variable:
    """`x ** 0.5`, the square root; NaN below 0.

    Args:
        x: Floats of any shape.

    Returns:
        A tensor with the shape, dtype and LoD of `x`.
    """
    return _apply("sqrt", x, name)


def rsqrt(x: Variable, name: str | None = None) -> Variable:
    """`1 / sqrt(x)`.

    Args:
        x: Floats of any shape.

    Returns:
        A tensor with the shape, dtype and LoD of `x`.
    """
    return _apply("rsqrt", x, name)


def reciprocal(x: Variable, name: str | None = None) -> Variable:
    """`1 / x`.

    Args:
        x: Floats of any shape.

    Returns:
        A tensor with the shape, dtype and LoD of `x`.
    """
    return _apply("reciprocal", x, name)


def square(x: Variable, name: str | None = None) -> Variable:
    """`x * x`.

    Args:
        x: Floats or integers of any shape.

    Returns:
        A tensor with the shape, dtype and LoD of `x`.
    """
    return _apply("square", x, name)


def abs(x: Variable, name: str | None = None) -> Variable:
    """`|x|`, the absolute value.

    Args:
        x: Floats or integers of any shape.

    Returns:
        A tensor with the shape, dtype and LoD of `x`.
    """
    return _apply("abs", x, name)


def sin(x: Variable, name: str | None = None) -> Variable:
    """`sin(x)`, the sine.

    Args:
        x: Angles in radians, as floats of any shape.

    Returns:
        A tensor with the shape, dtype and LoD of `x`.
    """
    return _apply("sin", x, name)


def cos(x: Variable, name: str | None = None) -> Variable:
    """`cos(x)`, the cosine.

    Args:
        x: Angles in radians, as floats of any shape.

    Returns:
        A tensor with the shape, dtype and LoD of `x`.
    """
    return _apply("cos", x, name)


def asin(x: Variable, name: str | None = None) -> Variable:
    """The inverse sine, in `[-pi / 2, pi / 2]`; NaN where `|x| > 1`.

    Args:
        x: Floats of any shape.

    Returns:
        A tensor with the shape, dtype and LoD of `x`.
    """
    return _apply("asin", x, name)


def acos(x: Variable, name: str | None = None) -> Variable:
    """The inverse cosine, in `[0, pi]`; NaN where `|x| > 1`.

    Args:
        x: Floats of any shape.

    Returns:
        A tensor with the shape, dtype and LoD of `x`.
    """
    return _apply("acos", x, name)


def atan(x: Variable, name: str | None = None) -> Variable:
    """The inverse tangent, in `[-pi / 2, pi / 2]`.

    Args:
        x: Floats of any shape.

    Returns:
        A tensor with the shape, dtype and LoD of `x`.
    """
    return _apply("atan", x, name)


def floor(x: Variable, name: str | None = None) -> Variable:
    """The largest whole number that is not above `x`.

    Args:
        x: Floats of any shape; integers are refused.

    Returns:
        A tensor with the shape, dtype and LoD of `x`.
    """
    return _apply("floor", x, name)


def ceil(x: Variable, name: str | None = None) -> Variable:
    """The smallest whole number that is not below `x`.

    Args:
        x: Floats of any shape; integers are refused.

    Returns:
        A tensor with the shape, dtype and LoD of `x`.
    """
    return _apply("ceil", x, name)


def round(x: Variable, name: str | None = None) -> Variable:
    """The nearest whole number; halves go to the even one.

    Args:
        x: Floats of any shape; integers are refused.

    Returns:
        A tensor with the shape, dtype and LoD of `x`.
    """
    return _apply("round", x, name)


def sign(x: Variable | np.ndarray[Any, Any]) -> Variable:
    """-1 where `x < 0`, 0 where `x == 0`, and 1 where `x > 0`.

    Args:
        x: Floats or integers of any shape. A NumPy array becomes a constant.

    Returns:
        A tensor with the shape, dtype and LoD of `x`.
    """
    return _apply("sign", assign(x) if isinstance(x, np.ndarray) else x)


def erf(x: Variable) -> Variable:
    """The error function: `2 / sqrt(pi)` times the integral of `exp(-t * t)` from 0 to `x`.

    Args:
        x: Floats of any shape.

    Returns:
        A tensor with the shape, dtype and LoD of `x`.
    """
    return _apply("erf", x)


def log1p(x: Variable, out: Variable | None = None, name: str | None = None) -> Variable:
    """`log(1 + x)`, accurate near zero.

    Args:
        x: Floats of any shape.
        out: A variable to write the result to, instead of a new one.

    Returns:
        A tensor with the shape, dtype and LoD of `x`.
    """
    return write(Layer("log1p", name), "log1p", {"X": x}, {}, out)


def pow(x: Variable, factor: float | Variable = 1.0, name: str | None = None) -> Variable:
    """`x ** factor`, with one exponent for all elements; see also `elementwise_pow`.

    Args:
        x: Floats or integers of any shape.
        factor: A number, or a variable of one element, which gets no gradient and has its
            `stop_gradient` set. For integers it must be whole and not negative.

    Returns:
        A tensor with the shape, dtype and LoD of `x`.
    """
    if isinstance(factor, Variable):
        factor.stop_gradient = True
        return emit("pow", {"X": x, "FactorTensor": factor}, name)
    return _apply("pow", x, name, factor=factor)


def sigmoid(x: Variable, name: str | None = None) -> Variable:
    """`1 / (1 + exp(-x))`.

    Args:
        x: Floats of any shape.

    Returns:
        A tensor with the shape, dtype and LoD of `x`.
    """
    return _apply("sigmoid", x, name)


def logsigmoid(x: Variable, name: str | None = None) -> Variable:
    """`log(sigmoid(x))`, computed as `-softplus(-x)`.

    Args:
        x: Floats of any shape.

    Returns:
        A tensor with the shape, dtype and LoD of `x`.
    """
    return _apply("logsigmoid", x, name)


def tanh(x: Variable, name: str | None = None) -> Variable:
    """`(exp(x) - exp(-x)) / (exp(x) + exp(-x))`, the hyperbolic tangent.

    Args:
        x: Floats of any shape.

    Returns:
        A tensor with the shape, dtype and LoD of `x`.
    """
    return _apply("tanh", x, name)


def tanh_shrink(x: Variable, name: str | None = None) -> Variable:
    """`x - tanh(x)`.

    Args:
        x: Floats of any shape.

    Returns:
        A tensor with the shape, dtype and LoD of `x`.
    """
    return _apply("tanh_shrink", x, name)


def softplus(x: Variable, name: str | None = None) -> Variable:
    """`log(1 + exp(x))`.

    Args:
        x: Floats of any shape.

    Returns:
        A tensor with the shape, dtype and LoD of `x`.
    """
    return _apply("softplus", x, name)


def softsign(x: Variable, name: str | None = None) -> Variable:
    """`x / (1 + |x|)`.

    Args:
        x: Floats of any shape.

    Returns:
        A tensor with the shape, dtype and LoD of `x`.
    """
    return _apply("softsign", x, name)


def relu(x: Variable, name: str | None = None) -> Variable:
    """`max(x, 0)`.

    Args:
        x: Floats or integers of any shape.

    Returns:
        A tensor with the shape, dtype and LoD of `x`.
    """
    return _apply("relu", x, name)


def relu6(x: Variable, threshold: float = 6.0, name: str | None = None) -> Variable:
    """`clip(x, 0, threshold)`.

    Args:
        x: Floats of any shape.
        threshold: The largest result.

    Returns:
        A tensor with the shape, dtype and LoD of `x`.
    """
    return _apply("relu6", x, name, threshold=threshold)


def brelu(
    x: Variable, t_min: float = 0.0, t_max: float = 24.0, name: str | None = None
) -> Variable:
    """`clip(x, t_min, t_max)`.

    Args:
        x: Floats of any shape.
        t_min, t_max: The smallest and the largest result.

    Returns:
        A tensor with the shape, dtype and LoD of `x`.
    """
    return _apply("brelu", x, name, t_min=t_min, t_max=t_max)


def leaky_relu(x: Variable, alpha: float = 0.02, name: str | None = None) -> Variable:
    """`x` where it is positive, and `alpha * x` elsewhere.

    Args:
        x: Floats of any shape.
        alpha: The slope below zero. The default is twice PyTorch's.

    Returns:
        A tensor with the shape, dtype and LoD of `x`.
    """
    return _apply("leaky_relu", x, name, alpha=alpha)


def thresholded_relu(x: Variable, threshold: float | None = None) -> Variable:
    """`x` where it is above `threshold`, and zero elsewhere.

    Args:
        x: Floats of any shape.
        threshold: By default 1.

    Returns:
        A tensor with the shape, dtype and LoD of `x`.
    """
    return _apply("thresholded_relu", x, threshold=threshold)


def soft_relu(x: Variable, threshold: float = 40.0, name: str | None = None) -> Variable:
    """`softplus(clip(x, -threshold, threshold))`.

    Args:
        x: Floats of any shape.
        threshold: The magnitude beyond which the result is constant.

    Returns:
        A tensor with the shape, dtype and LoD of `x`.
    """
    return _apply("soft_relu", x, name, threshold=threshold)


def elu(x: Variable, alpha: float = 1.0, name: str | None = None) -> Variable:
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere.

    Args:
        x: Floats of any shape.
        alpha: Far below zero, the result tends to `-alpha`.

    Returns:
        A tensor with the shape, dtype and LoD of `x`.
    """
    return _apply("elu", x, name, alpha=alpha)


def selu(
    x: Variable, scale: float | None = None, alpha: float | None = None, name: str | None = None
) -> Variable:
    """`scale * elu(x, alpha)`.

    Args:
        x: Floats of any shape.
        scale, alpha: The defaults, near 1.0507 and 1.6733, preserve unit variance.

    Returns:
        A tensor with the shape, dtype and LoD of `x`.
    """
    return _apply("selu", x, name, scale=scale, alpha=alpha)


def swish(x: Variable, beta: float = 1.0, name: str | None = None) -> Variable:
    """`x * sigmoid(beta * x)`. With a `beta` of 1, PyTorch calls it SiLU.

    Args:
        x: Floats of any shape.
        beta: A number. Under the `paddle` alias it is always 1, as in Paddle.

    Returns:
        A tensor with the shape, dtype and LoD of `x`.
    """
    return _apply("swish", x, name, beta=1 if quirks.active.ignores_arguments else beta)


def mish(x: Variable, threshold: float = 20, name: str | None = None) -> Variable:
    """`x * tanh(softplus(x))`.

    Args:
        x: Floats of any shape.
        threshold: If it is positive, softplus is taken as `x` above it and as `exp(x)` below
            `-threshold`.

    Returns:
        A tensor with the shape, dtype and LoD of `x`.
    """
    return _apply("mish", x, name, threshold=threshold)


def stanh(
    x: Variable, scale_a: float = 0.67, scale_b: float = 1.7159, name: str | None = None
) -> Variable:
    """`scale_b * tanh(scale_a * x)`.

    Args:
        x: Floats of any shape.
        scale_a, scale_b: The factors of the input and of the result.

    Returns:
        A tensor with the shape, dtype and LoD of `x`.
    """
    return _apply("stanh", x, name, scale_a=scale_a, scale_b=scale_b)


def hard_sigmoid(
    x: Variable, slope: float = 0.2, offset: float = 0.5, name: str | None = None
) -> Variable:
    """`clip(slope * x + offset, 0, 1)`.

    Args:
        x: Floats of any shape.
        slope: The slope of the linear part. For PyTorch's `hardsigmoid`, pass `1 / 6`.
        offset: The linear part's value at zero.

    Returns:
        A tensor with the shape, dtype and LoD of `x`.
    """
    return _apply("hard_sigmoid", x, name, slope=slope, offset=offset)


def hard_swish(
    x: Variable,
    threshold: float = 6.0,
    scale: float = 6.0,
    offset: float = 3.0,
    name: str | None = None,
) -> Variable:
    """`x * clip(x + offset, 0, threshold) / scale`.

    Args:
        x: Floats of any shape.
        threshold, scale, offset: The equation's constants. The defaults give PyTorch's `hardswish`.

    Returns:
        A tensor with the shape, dtype and LoD of `x`.
    """
    return _apply("hard_swish", x, name, threshold=threshold, scale=scale, offset=offset)


def hard_shrink(x: Variable, threshold: float | None = None) -> Variable:
    """`x` where `|x|` is above `threshold`, and zero elsewhere.

    Args:
        x: Floats of any shape.
        threshold: By default 0.5.

    Returns:
        A tensor with the shape, dtype and LoD of `x`.
    """
    return _apply("hard_shrink", x, threshold=threshold)


def softshrink(x: Variable, alpha: float | None = None) -> Variable:
    """`sign(x) * max(|x| - alpha, 0)`: `x`, moved toward zero by up to `alpha`.

    Args:
        x: Floats of any shape.
        alpha: By default 0.5. A negative one is refused.

    Returns:
        A tensor with the shape, dtype and LoD of `x`.
    """
    if alpha is not None and alpha < 0:
        raise ValueError(f"softshrink: alpha cannot be negative, but is {alpha}")
    return _apply("softshrink", x, None, **{"lambda": alpha})


def gelu(x: Variable, approximate: bool = False) -> Variable:
    """`x * P(Z < x)` for a standard normal Z, which is `x * (1 + erf(x / sqrt(2))) / 2`.

    Args:
        x: Floats of any shape.
        approximate: Use the fit `x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x ** 3))) / 2`.

    Returns:
        A tensor with the shape, dtype and LoD of `x`.
    """
    return emit("gelu", {"X": x}, approximate=bool(approximate))


def prelu(x: Variable, mode: str, param_attr: Any = None, name: str | None = None) -> Variable:
    """`x` where it is positive, and `alpha * x` elsewhere, with learnt slopes `alpha`.

    Args:
        x: `[N, C, ...]` floats; any shape in the mode `"all"`.
        mode: `"all"` has one slope, `[1]`. `"channel"` has one for each index of axis 1, stored as
            `[1, C, 1, 1]`. `"element"` has one for each element of a row, `[1, C, ...]`.
        param_attr: The `ParamAttr` of the slopes, which start at 0.25 by default.

    Returns:
        A tensor with the shape, dtype and LoD of `x`.
    """
    layer, shape = Layer("prelu", name), slope_shape(check_variable(x, "x", "prelu").shape, mode)
    if mode != "element":
        # Fluid stores the slopes of channels with four axes, whatever the input has.
        shape = (1,) if mode == "all" else (1, shape[1], 1, 1)
    alpha = layer.parameter(param_attr, shape, x.dtype, False, ConstantInitializer(0.25))
    return layer.op("prelu", {"X": x, "Alpha": alpha}, {"mode": mode})


def maxout(x: Variable, groups: int, name: str | None = None, axis: int = 1) -> Variable:
    """`out[:, c] = max(x[:, c * groups : (c + 1) * groups])`, along `axis`.

    Of several equal elements, the first gets the gradient.

    Args:
        x: Floats or integers, such as `[N, C, H, W]`.
        groups: How many neighbours each maximum is taken of. It must divide the size of `axis`.
        axis: The axis of the channels.

    Returns:
        A tensor like `x` whose `axis` is `groups` times smaller, without LoD.
    """
    axis += len(check_variable(x, "x", "maxout").shape) if axis == -1 else 0
    return emit("maxout", {"X": x}, name, groups=groups, axis=axis)


def softmax(
    input: Variable, use_cudnn: bool = False, name: str | None = None, axis: int = -1
) -> Variable:
    """`exp(x) / sum(exp(x))` along `axis`.

    As in Fluid, an element counts as at most 64 below the largest, so `-inf` gives about 1e-28 and
    not 0. For a softmax over the steps of each sequence, see `sequence_softmax`.

    Args:
        input: Floats of any shape.
        use_cudnn: A hint, without effect.
        axis: The axis along which the results add up to 1. Pass it by keyword, since it is not the
            second argument.

    Returns:
        A tensor with the shape, dtype and LoD of `input`.

    Example:
        >>> x = fluid.data("x", [-1, 2], "float64")
        >>> run(layers.softmax(x), x=np.log([[1, 3], [2, 2]])).round(2).tolist()
        [[0.25, 0.75], [0.5, 0.5]]
    """
    return emit("softmax", {"X": input}, name, axis=axis)


def log_softmax(
    input: Variable, axis: int | None = None, dtype: Any = None, name: str | None = None
) -> Variable:
    """`x - log(sum(exp(x)))` along `axis`.

    An element of `-inf` gives -1e20.

    Args:
        input: Floats of any shape.
        axis: By default the last.
        dtype: If given, `input` is first cast to it.

    Returns:
        A tensor with the shape and LoD of `input`, in its dtype or in `dtype`.
    """
    layer, x = Layer("log_softmax", name), check_variable(input, "input", "log_softmax")
    if dtype is not None:
        types = {"in_dtype": int(x.dtype), "out_dtype": int(as_var_type(dtype))}
        x = layer.op("cast", {"X": x}, types)
    layer.skip_name()  # Fluid's softmax.
    return layer.op("log_softmax", {"X": x}, {"axis": -1 if axis is None else axis})
