"""Operators that act on each element."""

import functools
import math
from typing import Literal

import numpy as np

from fluidc._kernels.sizes import NEGATIVE, POSITIVE, ZERO
from fluidc.onnx.importing.building import Build, Tensor, dtype_of, is_single, rank
from fluidc.onnx.importing.layers import activated, folded
from fluidc.onnx.importing.model import DTYPES
from fluidc.onnx.importing.sizes import cast, entries, vector
from fluidc.onnx.importing.table import Element, converter
from fluidc.onnx.importing.views import reshaped
from fluidc.runtime.dimensions import possible_signs

Flag = Literal[0, 1]
Rounding = Literal["up", "down", "nearest"]


def _unary(type: str, name: str) -> None:
    converter(type)(lambda build, x: build(name, x))


def _activation(type: str) -> None:
    converter(type)(lambda build, x: activated(x, type.lower()))


for _type in ("Abs", "Acos", "Asin", "Atan", "Ceil", "Cos", "Erf", "Exp", "Floor", "Log"):
    _unary(_type, _type.lower())
for _type in ("Reciprocal", "Round", "Sign", "Sin", "Softplus", "Softsign", "Sqrt", "Mish"):
    _unary(_type, _type.lower())
for _type in ("Relu", "Sigmoid", "Tanh"):
    _activation(_type)
_unary("Log1p", "log1p")
_unary("Not", "logical_not")
_unary("HardSwish", "hard_swish")
converter("Identity")(lambda build, x: x)
converter("Neg")(lambda build, x: -x)
converter("Tan")(lambda build, x: build("sin", x) / build("cos", x))
converter("IsNaN")(lambda build, x: build("not_equal", x, x))


@converter("Cosh")
def cosh(build: Build, x: Tensor) -> Tensor:
    return build("exp", x - math.log(2)) + build("exp", -math.log(2) - x)


@converter("Sinh")
def sinh(build: Build, x: Tensor) -> Tensor:
    """A difference of exponentials would lose a small x."""
    return build("tanh", x) * cosh(build, x)


@converter("Atanh")
def atanh(build: Build, x: Tensor) -> Tensor:
    return (build("log1p", x) - build("log1p", -x)) * 0.5


@converter("IsInf")
def is_inf(
    build: Build, x: Tensor, *, detect_negative: Flag = 1, detect_positive: Flag = 1
) -> Tensor:
    # Nothing equals NaN.
    low, high = -np.inf if detect_negative else np.nan, np.inf if detect_positive else np.nan
    is_low, is_high = (build("equal", x, build.like(bound, x)) for bound in (low, high))
    return build("logical_or", is_low, is_high)


@converter("LeakyRelu")
def leaky_relu(build: Build, x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return build("leaky_relu", x, alpha=alpha)


@converter("PRelu")
def prelu(build: Build, x: Tensor, slope: Tensor) -> Tensor:
    if (alpha := number_in(slope, x)) is not None:
        return build("leaky_relu", x, alpha=alpha)
    return build("select", x < 0, x * slope, x)


@converter("ThresholdedRelu")
def thresholded_relu(build: Build, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return build("thresholded_relu", x, threshold=alpha)


@converter("Elu")
def elu(build: Build, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return build("elu", x, alpha=alpha)


@converter("Celu")
def celu(build: Build, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return build("select", x > 0, x, (build("exp", x * (1 / alpha)) - 1.0) * alpha)


@converter("Selu")
def selu(
    build: Build, x: Tensor, *, alpha: float = 1.67326319217, gamma: float = 1.05070102214
) -> Tensor:
    return build("selu", x, alpha=alpha, scale=gamma)


@converter("Gelu com.microsoft.Gelu")
def gelu(build: Build, x: Tensor, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    return build("gelu", x, approximate=approximate == "tanh")


@converter("Swish")
def swish(build: Build, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return build("swish", x, beta=alpha)


@converter("SwiGLU")
def swiglu(build: Build, gate: Tensor, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return build("swish", gate, beta=alpha) * x


@converter("HardSigmoid")
def hard_sigmoid(build: Build, x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return build("hard_sigmoid", x, slope=alpha, offset=beta)


@converter("Shrink")
def shrink(build: Build, x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    high = build("select", x > lambd, x - bias, build.like(0, x))
    return build("select", x < -lambd, x + bias, high)


@converter("Clip")
def clip(
    build: Build,
    x: Tensor,
    min_: Tensor = None,
    max_: Tensor = None,
    *,
    min: float = -math.inf,
    max: float = math.inf,
) -> Tensor:
    low = min if min_ is None else number_in(min_, x)
    high = max if max_ is None else number_in(max_, x)
    if x.is_real and low is not None and high is not None:
        return build("clip", x, min=low if low <= high else high, max=high)
    x = x if min_ is None else _binary("elementwise_max", x, min_)
    return x if max_ is None else _binary("elementwise_min", x, max_)


@converter("Cast")
def cast_to(
    build: Build, x: Tensor, *, to: Element, saturate: Flag = 1, round_mode: Rounding = "up"
) -> Tensor:
    """The last two attributes concern only 8-bit floats."""
    return cast(x, DTYPES[to])


@converter("CastLike")
def cast_like(
    build: Build, x: Tensor, like: Tensor, *, saturate: Flag = 1, round_mode: Rounding = "up"
) -> Tensor:
    return cast(x, dtype_of(like))


def number_in(operand: Tensor, other: Tensor) -> float | None:
    """If it is one constant float, which adds no axes to `other`."""
    array = operand.constant
    if array is None or array.size != 1 or not operand.is_real or operand.dtype != other.dtype:
        return None
    return array.item() if not array.ndim or array.ndim <= rank(other) else None


def _binary(type: str, x: Tensor, y: Tensor) -> Tensor:
    if x.dtype != y.dtype:
        raise ValueError("the operands differ in dtype")
    return x.builder(type, *_lined_up(x, y))


def _lined_up(*operands: Tensor) -> list[Tensor]:
    """One number becomes a vector, as compiled rows take it."""
    if any(x.shape is None for x in operands) or not any(x.shape for x in operands):
        return list(operands)
    return [x if x.shape else reshaped(x, [1]) for x in operands]


@converter("Add")
def add(build: Build, x: Tensor, y: Tensor) -> Tensor:
    if x.constant is not None:
        x, y = y, x
    if (layer := folded(x, term=y)) is not None:
        return layer
    if (number := number_in(y, x)) is not None:
        return x + number
    total = _binary("elementwise_add", x, y)
    if x in build.floats and dtype_of(x) == np.int32:
        build.floats[total] = add(build, build.floats[x], cast(y, dtype_of(build.floats[x])))
    return total


@converter("Sub")
def subtract(build: Build, x: Tensor, y: Tensor) -> Tensor:
    if (number := number_in(y, x)) is not None:
        return x - number
    if (number := number_in(x, y)) is not None:
        return number - y
    return _binary("elementwise_sub", x, y)


@converter("Mul")
def multiply(build: Build, x: Tensor, y: Tensor) -> Tensor:
    if x.constant is not None:
        x, y = y, x
    if (layer := folded(x, factor=y)) is not None:
        return layer
    if (number := number_in(y, x)) is not None:
        return x * number
    for a, b in ((x, y), (y, x)):
        if a.shape is not None and b.shape is not None and _is_sigmoid_of(a, b):
            return build("swish", b)
    return _binary("elementwise_mul", x, y)


def _is_sigmoid_of(gate: Tensor, x: Tensor) -> bool:
    (gate, order), (x, own_order) = x.builder.untransposed(gate), x.builder.untransposed(x)
    made = x.builder.made(gate)
    return made.type == "sigmoid" and made.arguments[0] is x and order == own_order


converter("Div")(lambda build, x, y: _binary("elementwise_div", x, y))


@converter("Mod")
def modulo(build: Build, x: Tensor, y: Tensor, *, fmod: Flag = 0) -> Tensor:
    if not fmod or dtype_of(x).kind == "u":
        return _binary("elementwise_mod", x, y)
    rest = _binary("elementwise_mod", build("abs", x), build("abs", y))
    signed = build("select", x < 0, -rest, rest)
    # A zero keeps its sign.
    return build("select", build("equal", x, build.like(0, x)), x - rest, signed)


@converter("Pow")
def power(build: Build, x: Tensor, y: Tensor) -> Tensor:
    if not x.is_real and y.is_real:
        return cast(power(build, cast(x, np.float64), y), dtype_of(x))
    y = cast(y, dtype_of(x))
    exponent = number_in(y, x)
    unary = {2.0: "square", 0.5: "sqrt", -1.0: "reciprocal", -0.5: "rsqrt", 1.0: "assign"}
    if exponent in unary:
        return build(unary[exponent], x)
    return build("square", x) * x if exponent == 3 else _binary("elementwise_pow", x, y)


def _variadic(type: str, name: str) -> None:
    @converter(type)
    def combine(build: Build, first: Tensor, *others: Tensor) -> Tensor:
        return functools.reduce(functools.partial(_binary, name), others, first)


_variadic("Sum", "elementwise_add")
_variadic("Max", "elementwise_max")
_variadic("Min", "elementwise_min")
_variadic("And", "logical_and")
_variadic("Or", "logical_or")
_variadic("Xor", "logical_xor")


@converter("Mean")
def mean(build: Build, first: Tensor, *others: Tensor) -> Tensor:
    return functools.reduce(functools.partial(add, build), others, first) / (1 + len(others))


def _comparison(type: str, name: str, signs: int) -> None:
    @converter(type)
    def compare(build: Build, x: Tensor, y: Tensor) -> Tensor:
        a, b = _sizes_in(x), _sizes_in(y)
        if a is not None and b is not None and (x.constant is None or y.constant is None):
            possible = np.vectorize(possible_signs, [int])(np.asarray(a - b, object))
            if (((possible & signs) == 0) | ((possible & ~signs) == 0)).all():
                return build.constant((possible & signs) != 0)
        return _binary(name, x, y)


def _sizes_in(x: Tensor) -> Tensor:
    """Its elements in named dimensions, or None. TensorFlow's models compare them as floats."""
    if not x.is_real:
        return x.sizes
    if x.constant is not None and x.constant.size == 1 and x.constant.item() in (0, 1):
        return np.array(int(x.constant.item()), object).reshape(x.shape)
    made = x.builder.made(x)
    return made.arguments[0].sizes if made.type == "cast" and x.shape == () else None


_comparison("Equal", "equal", ZERO)
_comparison("Less", "less_than", NEGATIVE)
_comparison("LessOrEqual", "less_equal", NEGATIVE | ZERO)
_comparison("Greater", "greater_than", POSITIVE)
_comparison("GreaterOrEqual", "greater_equal", POSITIVE | ZERO)


@converter("Where")
def where(build: Build, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    result = build("select", *_lined_up(condition, x, y))
    are_sizes = x.sizes is not None and y.sizes is not None and result.constant is None
    if condition.constant is None or not are_sizes or rank(result) > 1:
        return result
    count = 1 if is_single(result) else result.shape[0]
    columns = [entries(each) * (count if is_single(each) else 1) for each in (condition, x, y)]
    chosen = vector(build, [a if is_first else b for is_first, a, b in zip(*columns, strict=True)])
    return cast(reshaped(chosen, result.shape), dtype_of(x))


@converter("Dropout")
def dropout(
    build: Build,
    x: Tensor,
    ratio_: Tensor = None,
    training: Tensor = None,
    *,
    ratio: float = 0.5,
    seed: int = 0,
) -> list[Tensor]:
    is_training = training is not None and build.contents(training, "whether it trains").any()
    if is_training and (ratio_ is None or build.contents(ratio_, "the ratio of dropout").any()):
        raise ValueError("it is in training mode, and fluidc runs ONNX models only to infer")
    if len(build.node.outputs) == 1:
        return [x]
    return [x, build("fill_any_like", x, value=1, dtype=0)]
