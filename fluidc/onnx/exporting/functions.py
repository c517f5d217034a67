"""The primitives that ONNX lacks, or that a runtime approximates too roughly, made of others.

Each takes traced tensors. `x.native("Exp")` applies ONNX's own operator.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from fluidc.graph_compiler.ops.algebra import pointwise
from fluidc.graph_compiler.ops.algebra.pointwise import clip, cos, equal, exp, log, sin, sqrt, where
from fluidc.graph_compiler.ops.algebra.primitives import Tensor


def _scale(x: Tensor, factor: float, offset: float) -> Tensor:
    scaled = x if factor == 1 else pointwise.multiply(x, factor)
    return pointwise.add(scaled, offset) if offset else scaled


def _series(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """The polynomial with these coefficients, the constant first."""
    *lower, total = coefficients
    for coefficient in reversed(lower):
        total = x * total + coefficient
    return total


def _near_zero(x: Tensor, coefficients: Sequence[float], elsewhere: Tensor) -> Tensor:
    """`x` times a series, where adding or taking 1 would round away its digits."""
    limit = float(np.finfo(x.dtype).eps) ** (1 / (len(coefficients) + 1))
    return where(abs(x) < limit, x * _series(x, coefficients), elsewhere)


def _expm1(x: Tensor) -> Tensor:
    return _near_zero(x, [1, 1 / 2, 1 / 6, 1 / 24], exp(x) - 1)


def _log1p(x: Tensor) -> Tensor:
    return _near_zero(x, [1, -1 / 2, 1 / 3, -1 / 4], log(x + 1))


def _erf(x: Tensor) -> Tensor:
    slope = 2 / math.sqrt(math.pi)
    if x.dtype == np.float32:
        series = x * _series(x * x, [slope, -slope / 3, slope / 10, -slope / 42])
        return where(abs(x) < 0.25, series, x.native("Erf"))
    # Its defining integral, by Gauss's rule. From 6 on, it is 1 in all digits.
    points, weights = np.polynomial.legendre.leggauss(40)
    upper_half = zip(points[20:].tolist(), (slope * weights[20:]).tolist(), strict=True)
    square = x * x
    mean = sum((square * -(point**2)).native("Exp") * weight for point, weight in upper_half)
    return where(abs(x) >= 6, pointwise.sign(x), x * mean)


def _atan(x: Tensor) -> Tensor:
    if x.dtype == np.float32:
        return x.native("Atan")
    # One of Newton's steps towards `sin = x * cos` triples the digits of float32.
    x = clip(x, -1e30, 1e30)
    angle = x.cast(np.float32).native("Atan").cast(x.dtype)
    return angle - (sin(angle) - x * cos(angle)) / (cos(angle) + x * sin(angle))


def _asin(x: Tensor) -> Tensor:
    return x.native("Asin") if x.dtype == np.float32 else _atan(x / sqrt((1 - x) * (1 + x)))


def _acos(x: Tensor) -> Tensor:
    return x.native("Acos") if x.dtype == np.float32 else 2 * _atan(sqrt((1 - x) / (1 + x)))


def _modulo(x: Tensor, y: Tensor) -> Tensor:
    """With the sign of `y`."""
    rest = x.native("Mod", y, fmod=1)
    return where(rest * pointwise.sign(y) < 0, rest + y, rest)


def _floor_divide(x: Tensor, y: Tensor) -> Tensor:
    rest = x.native("Mod", y, fmod=1)
    whole = pointwise.nearest_whole((x - rest) / y)
    return where(equal(y, 0), x / y, where(rest * pointwise.sign(y) < 0, whole - 1, whole))


OF_ANY_NUMBERS: dict[str, Callable[..., Tensor]] = {
    "copy": lambda x: x,
    "scale": _scale,
    "mul_add": lambda x, y, z: x * y + z,
    "relu": lambda x: where(x < 0, 0, x),
}
OF_FLOATS: dict[str, Callable[..., Tensor]] = {
    # The runtimes' own sigmoid and softplus are 0 from about -17 down.
    "sigmoid": lambda x: 1 / (1 + exp(-x)),
    "softplus": lambda x: pointwise.relu(x) + _log1p((-abs(x)).native("Exp")),
    "expm1": _expm1,
    "log1p": _log1p,
    "erf": _erf,
    "gelu": lambda x: x * pointwise.normal_below(x),
    "atan": _atan,
    "asin": _asin,
    "acos": _acos,
    "mod": _modulo,
    "floordiv": _floor_divide,
}
