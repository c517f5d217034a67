"""Elementary functions of each element."""

from collections.abc import Callable

import numpy as np

from fluidc._kernels import rowwise
from fluidc.ops.math.elementwise import multiply
from fluidc.ops.operands import numeric, on_floats, only_element
from fluidc.ops.registry import OpDef, operator
from fluidc.ops.values import Array

Unary = Callable[[Array], Array]
Chain = Callable[[Array, Array], Array]


def kernel(name: str) -> Callable[..., Array]:
    """A pointwise C kernel, as a function of arrays."""
    return lambda *arrays: rowwise.elementwise(name, arrays)


def pointwise(
    type: str,
    function: Unary,
    *,
    from_x: Chain | None = None,
    from_out: Chain | None = None,
    integers: bool = False,
) -> OpDef:
    """Declare a function without attributes, whose gradient comes from its input or its result.

    `from_x` takes `(x, d_out)`, and `from_out` takes `(out, d_out)`. With neither, it is zero.
    """

    def of_floats(x: Array) -> Array:
        return function(x)

    def of_numbers(x: Array) -> Array:
        return function(numeric(x))

    definition = operator(type, lod="X")(of_numbers if integers else on_floats(of_floats))
    if from_x:
        definition.gradient("X")(on_floats(lambda x, d_out: from_x(x, d_out)))
    elif from_out:
        definition.gradient("X")(on_floats(lambda out, d_out: from_out(out, d_out)))
    else:
        definition.gradient("X")(lambda d_out: None)
    return definition


exp, erf = kernel("exp"), kernel("erf")
_TWO_OVER_ROOT_PI = 1.1283791670955126

pointwise("exp", exp, from_out=multiply)
pointwise("log", np.log, from_x=lambda x, d: d / x)
pointwise("log1p", np.log1p, from_x=lambda x, d: d / (1 + x))
pointwise("sqrt", np.sqrt, from_out=lambda out, d: 0.5 * d / out)
pointwise("rsqrt", lambda x: 1 / np.sqrt(x), from_out=lambda out, d: -0.5 * d * out * out * out)
pointwise("reciprocal", np.reciprocal, from_out=lambda out, d: -d * out * out)
pointwise("square", lambda x: multiply(x, x), from_x=lambda x, d: 2 * d * x, integers=True)
pointwise("abs", np.abs, from_x=lambda x, d: d * np.sign(x), integers=True)
pointwise("sin", np.sin, from_x=lambda x, d: d * np.cos(x))
pointwise("cos", np.cos, from_x=lambda x, d: -d * np.sin(x))
pointwise("asin", np.arcsin, from_x=lambda x, d: d / np.sqrt((1 - x) * (1 + x)))
pointwise("acos", np.arccos, from_x=lambda x, d: -d / np.sqrt((1 - x) * (1 + x)))
pointwise("atan", np.arctan, from_x=lambda x, d: d / (1 + x * x))
pointwise("erf", erf, from_x=lambda x, d: _TWO_OVER_ROOT_PI * d * exp(-x * x))
pointwise("sign", np.sign, integers=True)
pointwise("floor", np.floor)
pointwise("ceil", np.ceil)
pointwise("round", np.rint)


@operator("pow", "X FactorTensor?", lod="X")
def power(x: Array, factor_tensor: Array | None, *, factor: float = 1.0) -> Array:
    x = numeric(x)
    exponent = factor if factor_tensor is None else only_element(factor_tensor, "the factor")
    if x.dtype.kind == "f":
        return x**exponent
    if exponent != int(exponent):
        raise ValueError(f"cannot raise integers to the power {exponent}: cast them first")
    return x ** x.dtype.type(exponent)


@power.gradient("X")
def power_grad(
    x: Array, factor_tensor: Array | None, d_out: Array, *, factor: float
) -> Array | None:
    exponent = factor if factor_tensor is None else factor_tensor.item()
    return d_out * exponent * x ** (exponent - 1) if exponent else None
