"""The primitives that act on each element. At a kink, a gradient takes the side that Fluid does."""

import math

import numpy as np

from fluidc.graph_compiler.ops.algebra.primitives import NEVER, Pointwise, Predicate, Tensor

# With fewer elements, one thread is enough and NumPy's call is the cheaper.
_THREADED = 1 << 15

greater = Predicate("greater", np.greater)
greater_equal = Predicate("greater_equal", np.greater_equal)
equal = Predicate("equal", np.equal)
not_equal = Predicate("not_equal", np.not_equal)
both = Predicate("both", np.logical_and)
either = Predicate("either", np.logical_or)
where: Pointwise = Pointwise(
    "select",
    np.where,
    None,
    lambda d, x: where(x, d, 0),
    lambda d, x: where(x, 0, d),
    kernel_from=NEVER,
)

copy = Pointwise("copy", np.copy, lambda d: d)
scale = Pointwise(
    "scale",
    lambda x, factor, offset: x * factor + offset,
    lambda d, scalars: times(d, scalars[0]),
)
add = Pointwise("add", np.add, lambda d: d, lambda d: d, kernel_from=_THREADED)
subtract = Pointwise("sub", np.subtract, lambda d: d, lambda d: -d, kernel_from=_THREADED)
multiply: Pointwise = Pointwise(
    "mul",
    np.multiply,
    lambda d, y: multiply(d, y),
    lambda d, x: multiply(d, x),
    kernel_from=_THREADED,
)
multiply_add = Pointwise(
    "mul_add", lambda x, y, z: x * y + z, lambda d, y: d * y, lambda d, x: d * x, lambda d: d
)
divide = Pointwise(
    "div", np.divide, lambda d, y: d / y, lambda d, x, y: -(d / y) * (x / y), kernel_from=_THREADED
)
floor_divide = Pointwise("floordiv", np.floor_divide, None, None, kernel_from=NEVER)
modulo = Pointwise(
    "mod", np.mod, lambda d: d, lambda d, x, y: -d * floor_divide(x, y), kernel_from=NEVER
)
power: Pointwise = Pointwise(
    "pow",
    np.power,
    lambda d, x, y: d * where(equal(y, 0), 0, y * power(x, y - 1)),
    lambda d, x, y: d * where(equal(x, 0), 0, power(x, y) * log(x)),
    kernel_from=NEVER,
)
# A tie gives the gradient to y.
maximum = Pointwise(
    "max",
    np.maximum,
    lambda d, x, y: where(x > y, d, 0),
    lambda d, x, y: where(x > y, 0, d),
    kernel_from=_THREADED,
)
minimum = Pointwise(
    "min",
    np.minimum,
    lambda d, x, y: where(x < y, d, 0),
    lambda d, x, y: where(x < y, 0, d),
    kernel_from=_THREADED,
)

sign = Pointwise("sign", np.sign, None)
floor = Pointwise("floor", np.floor, None)
ceil = Pointwise("ceil", np.ceil, None)
nearest_whole = Pointwise("round", np.rint, None)
absolute = Pointwise("abs", np.abs, lambda d, x: d * sign(x))
sqrt = Pointwise("sqrt", np.sqrt, lambda d, out: 0.5 * d / out)
exp = Pointwise("exp", np.exp, lambda d, out: multiply(d, out))
expm1 = Pointwise("expm1", np.expm1, lambda d, x: d * exp(x))
log: Pointwise = Pointwise("log", np.log, lambda d, x: d / x)
log1p = Pointwise("log1p", np.log1p, lambda d, x: d / (1 + x))
sin = Pointwise("sin", np.sin, lambda d, x: d * cos(x))
cos: Pointwise = Pointwise("cos", np.cos, lambda d, x: -d * sin(x))
asin = Pointwise("asin", np.arcsin, lambda d, x: d / sqrt((1 - x) * (1 + x)))
acos = Pointwise("acos", np.arccos, lambda d, x: -d / sqrt((1 - x) * (1 + x)))
atan = Pointwise("atan", np.arctan, lambda d, x: d / (1 + x * x))
erf = Pointwise(
    "erf", np.vectorize(math.erf), lambda d, x: d * (2 / math.sqrt(math.pi)) * exp(-x * x)
)
softplus = Pointwise("softplus", lambda x: np.logaddexp(x, 0), lambda d, x: d * sigmoid(x))

# These are common enough for their gradients to have kernels of their own.
sigmoid: Pointwise = Pointwise(
    "sigmoid", lambda x: 1 / (1 + np.exp(-x)), lambda d, out: sigmoid_grad(out, d)
)
sigmoid_grad: Pointwise = Pointwise("sigmoid_grad", lambda out, d: d * out * (1 - out), None, None)
tanh = Pointwise("tanh", np.tanh, lambda d, out: tanh_grad(out, d))
tanh_grad: Pointwise = Pointwise("tanh_grad", lambda out, d: d * (1 - out * out), None, None)
relu = Pointwise("relu", lambda x: np.maximum(x, 0), lambda d, out: relu_grad(out, d))
relu_grad: Pointwise = Pointwise("relu_grad", lambda out, d: np.where(out > 0, d, 0), None, None)
clip = Pointwise("clip", np.clip, lambda d, x, scalars: clip_grad(x, d, *scalars))
clip_grad: Pointwise = Pointwise(
    "clip_grad", lambda x, d, low, high: np.where((x > low) & (x < high), d, 0), None, None
)
gelu = Pointwise("gelu", lambda x: x * normal_below(x), lambda d, x: gelu_grad(x, d))
gelu_grad: Pointwise = Pointwise(
    "gelu_grad",
    lambda x, d: d * (normal_below(x) + x * np.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)),
    None,
    None,
)


def normal_below(x: Tensor) -> Tensor:
    """The chance that a standard normal number is less than x."""
    return scale(erf(x * math.sqrt(0.5)), 0.5, 0.5)


def times(x: Tensor, factor: float) -> Tensor:
    # Adding -0.0 changes nothing, not even the sign of a zero.
    return x if factor == 1 else scale(x, factor, -0.0)


def truncated(x: Tensor) -> Tensor:
    """Rounded toward zero."""
    return where(x < 0, ceil(x), floor(x))


def indicator(condition: Tensor, like: Tensor) -> Tensor:
    """1 where `condition` holds and 0 elsewhere, in the dtype of `like`."""
    return where(condition, like.dtype.type(1), like.dtype.type(0))
