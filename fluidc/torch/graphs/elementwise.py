"""ATen's element-wise operations in fluidc's operators, with PyTorch's gradients at the kinks.

Each function takes ATen's arguments, with a Builder's value for each tensor.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from fluidc.errors import NoCompiledForm
from fluidc.graph_compiler.dtypes import VarType
from fluidc.graph_compiler.ir.builder import Built


def apply(type: str, *inputs: Any, **attrs: Any) -> Any:
    """With the builder of the first input."""
    return inputs[0].builder(type, *inputs, **attrs)


def _tensor(value: Any, like: Built) -> Built:
    return like.builder.like(value, like)


def _times(x: Any, factor: float) -> Any:
    return x if factor == 1 else x * factor


def _power(x: Any, y: Any) -> Built:
    return apply("pow", x, factor=float(y)) if isinstance(y, int | float) else x**y


def _clamp(x: Built, low: Any = None, high: Any = None) -> Built:
    result = x
    for bound, choose in ((low, "elementwise_max"), (high, "elementwise_min")):
        if isinstance(bound, float) and math.isnan(bound):
            raise NoCompiledForm("a bound is NaN")
        if bound is not None:
            # A tie gives the gradient to the second operand.
            result = apply(choose, _tensor(bound, x), result)
    if isinstance(low, Built) and isinstance(high, Built):
        # Below two equal bounds, PyTorch gives the gradient to neither.
        is_stuck = apply("logical_and", x < low, apply("equal", low, high))
        result = apply("select", is_stuck, _detached(result), result)
    return result


def _hardtanh(x: Built, low: float = -1, high: float = 1) -> Built:
    return apply("clip", x, min=float(low), max=float(high))


def _lerp(start: Built, end: Built, weight: Any) -> Built:
    """From the nearer end, so that a weight of 0 or 1 gives that end exactly."""
    if isinstance(weight, Built):
        is_near_start = apply("abs", weight) < 0.5
        nearer = apply("select", is_near_start, start, end)
        return nearer + (end - start) * apply("select", is_near_start, weight, weight - 1)
    if start.dtype == VarType.FP32:
        weight = float(np.float32(weight))
    if abs(weight) < 0.5:
        return start + _times(end - start, weight)
    return end + _times(end - start, weight - 1)


def _extreme(choose: str, x: Built, y: Built) -> Built:
    if not x.is_real:
        return apply(choose, x, y)
    # PyTorch shares the gradient of a tie, where fluidc gives it to the second operand.
    return apply(choose, x, y) * 0.5 + apply(choose, y, x) * 0.5


def _elu(x: Built, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Built:
    if input_scale <= 0:
        raise NoCompiledForm("it reverses its input")
    if input_scale == 1:
        return _times(apply("elu", x, alpha=float(alpha)), scale)
    below = apply("elu", _times(_clamp(x, None, 0), input_scale))
    return _times(apply("relu", x) + _times(below, alpha), scale)


def _softplus(x: Built, beta: float = 1, threshold: float = 20) -> Built:
    scaled = _times(x, beta)
    smooth = _times(apply("softplus", scaled), 1 / beta)
    if threshold >= 20 and x.dtype == VarType.FP32:
        # There the curve already rounds to the line.
        return smooth
    return apply("select", scaled > threshold, x, smooth)


def _detached(x: Built) -> Built:
    return x.builder.stop_gradient(x)


_OF_ONE_NAME = """abs acos asin atan ceil cos erf exp floor log log1p mish reciprocal relu relu6
    round rsqrt sigmoid sin sqrt square tanh logical_and logical_or logical_xor logical_not"""
COMPARISONS = {
    "eq": "equal",
    "ne": "not_equal",
    "lt": "less_than",
    "le": "less_equal",
    "gt": "greater_than",
    "ge": "greater_equal",
}
# These take a Python number for one operand, and are the faster for it.
TAKE_NUMBERS = {"add", "sub", "mul", "div", "pow"}
# The others take only floats, unless they are comparisons or logic.
TAKE_INTEGERS = {"add", "sub", "mul", "maximum", "minimum", "where"}
ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{name: partial(apply, name) for name in _OF_ONE_NAME.split()},
    **{name: partial(apply, type) for name, type in COMPARISONS.items()},
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "pow": _power,
    "where": partial(apply, "select"),
    "lerp": _lerp,
    "maximum": partial(_extreme, "elementwise_max"),
    "minimum": partial(_extreme, "elementwise_min"),
    **dict.fromkeys(("clamp", "clamp_min"), _clamp),
    "clamp_max": lambda x, high: _clamp(x, None, high),
    "hardtanh": _hardtanh,
    "hardsigmoid": lambda x: apply("relu6", x + 3) / 6,
    "leaky_relu": lambda x, slope=0.01: apply("relu", x) + _times(_clamp(x, None, 0), slope),
    "hardswish": lambda x: x * (apply("relu6", x + 3) / 6),
    "elu": _elu,
    "celu": lambda x, alpha=1: _elu(x, alpha, 1, 1 / alpha),
    "gelu": lambda x, approximate="none": apply("gelu", x, approximate=approximate == "tanh"),
    "silu": partial(apply, "swish"),
    "softplus": _softplus,
    "log_sigmoid": partial(apply, "logsigmoid"),
}
