"""Functions of each element. At a kink, each formula's gradient takes the side that Fluid takes."""

import math

from fluidc.graph_compiler.ops.algebra import pointwise, tape
from fluidc.graph_compiler.ops.algebra.formulas import formula, unary_operator
from fluidc.graph_compiler.ops.algebra.pointwise import (
    clip,
    erf,
    exp,
    expm1,
    scale,
    sigmoid,
    sign,
    softplus,
    sqrt,
    tanh,
    where,
)
from fluidc.graph_compiler.ops.algebra.primitives import Tensor
from fluidc.graph_compiler.ops.algebra.terms import Term
from fluidc.graph_compiler.ops.axis_rules import element_wise
from fluidc.graph_compiler.ops.operands import numeric, only_element
from fluidc.graph_compiler.ops.registry import Sparse, operator
from fluidc.graph_compiler.ops.values import Array, Shape

unary_operator(pointwise.relu, integers=True)
unary_operator(pointwise.absolute, integers=True, sparse=Sparse.ROWS_ONLY)
unary_operator(sign, integers=True, sparse=Sparse.ROWS_ONLY)
unary_operator(tanh, sparse=Sparse.ROWS_ONLY)
unary_operator(sqrt, sparse=Sparse.ROWS_ONLY)
for _primitive in (
    *(sigmoid, softplus, erf, exp, pointwise.log, pointwise.log1p),
    *(pointwise.sin, pointwise.cos, pointwise.asin, pointwise.acos, pointwise.atan),
    *(pointwise.floor, pointwise.ceil, pointwise.nearest_whole),
):
    unary_operator(_primitive)


@formula("square", integers=True, sparse=Sparse.ROWS_ONLY)
def square(x: Tensor) -> Tensor:
    return x * x


@formula("reciprocal")
def reciprocal(x: Tensor) -> Tensor:
    return 1 / x


@formula("rsqrt")
def rsqrt(x: Tensor) -> Tensor:
    return 1 / sqrt(x)


@formula("logsigmoid")
def logsigmoid(x: Tensor) -> Tensor:
    return -softplus(-x)


@formula("tanh_shrink")
def tanh_shrink(x: Tensor) -> Tensor:
    return x - tanh(x)


@formula("softsign")
def softsign(x: Tensor) -> Tensor:
    return x / (1 + abs(x))


@formula("relu6")
def relu6(x: Tensor, *, threshold: float = 6.0) -> Tensor:
    return clip(x, 0, threshold)


@formula("brelu")
def brelu(x: Tensor, *, t_min: float = 0.0, t_max: float = 24.0) -> Tensor:
    return clip(x, t_min, t_max)


@formula("leaky_relu")
def leaky_relu(x: Tensor, *, alpha: float = 0.02) -> Tensor:
    return where(x > 0, x, alpha * x)


@formula("thresholded_relu")
def thresholded_relu(x: Tensor, *, threshold: float = 1.0) -> Tensor:
    return where(x <= threshold, 0, x)


@formula("soft_relu")
def soft_relu(x: Tensor, *, threshold: float = 40.0) -> Tensor:
    return softplus(clip(x, -threshold, threshold))


@formula("elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    # The branch that is not taken gets 0, so that it cannot overflow and spoil the gradient.
    is_positive = x > 0
    return where(is_positive, x, alpha * expm1(where(is_positive, 0, x)))


@formula("selu")
def selu(
    x: Tensor, *, scale: float = 1.0507009873554805, alpha: float = 1.6732632423543772
) -> Tensor:
    return scale * elu(x, alpha=alpha)


@formula("gelu")
def gelu(x: Tensor, *, approximate: bool = False) -> Tensor:
    if approximate:
        slope = 2 * math.sqrt(2 / math.pi)
        return x * sigmoid(x * scale(x * x, 0.044715 * slope, slope))
    return pointwise.gelu(x)


@formula("swish")
def swish(x: Tensor, *, beta: float = 1.0) -> Tensor:
    return x * sigmoid(beta * x)


@formula("mish")
def mish(x: Tensor, *, threshold: float = 20.0) -> Tensor:
    """Beyond a positive threshold, softplus is replaced by its asymptotes."""
    smooth = softplus(x)
    if threshold > 0:
        is_low = x < -threshold
        smooth = where(x > threshold, x, where(is_low, exp(where(is_low, x, 0)), smooth))
    return x * tanh(smooth)


@formula("stanh")
def stanh(x: Tensor, *, scale_a: float = 0.67, scale_b: float = 1.7159) -> Tensor:
    return scale_b * tanh(scale_a * x)


@formula("hard_sigmoid")
def hard_sigmoid(x: Tensor, *, slope: float = 0.2, offset: float = 0.5) -> Tensor:
    return clip(slope * x + offset, 0, 1)


@formula("hard_swish")
def hard_swish(
    x: Tensor, *, threshold: float = 6.0, scale: float = 6.0, offset: float = 3.0
) -> Tensor:
    return x * clip(x + offset, 0, threshold) / scale


@formula("hard_shrink")
def hard_shrink(x: Tensor, *, threshold: float = 0.5) -> Tensor:
    return where(abs(x) <= threshold, 0, x)


@formula("softshrink")
def softshrink(x: Tensor, *, lambda_: float = 0.5) -> Tensor:
    return where(abs(x) <= lambda_, 0, x - lambda_ * sign(x))


def slope_shape(x: Shape, mode: str) -> Shape:
    """The shape of `prelu`'s slopes, lined up with its input."""
    if mode not in ("all", "channel", "element"):
        raise ValueError(f"mode must be 'all', 'channel' or 'element', but is {mode!r}")
    if mode != "all" and len(x) < 2:
        raise ValueError(f"the mode {mode!r} needs a batch axis and another, but got {list(x)}")
    own = {"all": (), "channel": x[1:2], "element": x[1:]}[mode]
    return (1, *own) + (1,) * (len(x) - 1 - len(own))


@formula("prelu", "X Alpha", differentiable="X Alpha", integers=True)
def prelu(x: Tensor, alpha: Tensor, *, mode: str = "all") -> Tensor:
    is_positive = x > 0
    slopes = alpha.reshape(slope_shape(x.shape, mode))
    return where(is_positive, x, slopes * where(is_positive, 0, x))


def _raised(x: Tensor, exponent: float) -> Tensor:
    if exponent < 0 and -exponent in (0.5, 1, 2):
        return 1 / _raised(x, -exponent)
    if exponent in (2, 3, 4):
        return x * _raised(x, exponent - 1)
    if exponent == 0.5:
        return sqrt(x)
    return x if exponent == 1 else pointwise.power(x, exponent)


@operator("pow", "X FactorTensor?", lod="X", axes=element_wise())
def power(x: Array, factor_tensor: Array | None, *, factor: float = 1.0) -> Array:
    x = numeric(x)
    exponent = factor if factor_tensor is None else only_element(factor_tensor, "the factor")
    if x.dtype.kind == "f":
        return _raised(x, exponent)
    if exponent != int(exponent):
        raise ValueError(f"cannot raise integers to the power {exponent}: cast them first")
    return x ** x.dtype.type(exponent)


@power.gradient("X")
def power_grad(
    x: Array, factor_tensor: Array | None, d_out: Array, *, factor: float
) -> Array | None:
    base, exponent = tape.Taped(x), factor if factor_tensor is None else factor_tensor.item()
    return tape.Tape(_raised(base, exponent), [base]).resume([d_out, True], [])[0]


@power.row_rule(maps=True)
def power_rows(x: Term, *, factor: float) -> Term:
    return _raised(x, factor)
