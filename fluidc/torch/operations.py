"""ATen's operations, as a trace of a cell lists them, in fluidc's layers.

Each function takes ATen's arguments, with a variable for each tensor.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from fluidc.errors import NoCompiledForm
from fluidc.fluid_api import layers
from fluidc.fluid_api.layers.builder import emit
from fluidc.fluid_api.programs.variable import Variable
from fluidc.graph_compiler.dtypes import VarType
from fluidc.torch import equations


def _fits_attribute(value: float, like: Variable) -> bool:
    """An operator's attribute is rounded to float32."""
    with np.errstate(over="ignore"):
        return like.dtype != VarType.FP64 or float(np.float32(value)) == value


def _variable(value: Any, like: Variable) -> Variable:
    return value if isinstance(value, Variable) else layers.fill_constant([1], like.dtype, value)


def _number(value: Any, like: Variable) -> Any:
    """It stays a number if that loses no digit."""
    if isinstance(value, Variable) or _fits_attribute(value, like):
        return value
    return _variable(value, like)


def _times(x: Any, factor: float) -> Any:
    if factor == 1:
        return x
    return x * _number(factor, x) if isinstance(x, Variable) else x * factor


def _divide(x: Variable, y: Any, rounding_mode: str | None = None) -> Variable:
    if rounding_mode is not None:
        raise NoCompiledForm("it rounds")
    return x / _variable(y, x)


def _power(x: Any, y: Any) -> Variable:
    return layers.pow(x, y) if isinstance(_number(y, x), int | float) else x ** _number(y, x)


def _clamp(x: Variable, low: Any = None, high: Any = None) -> Variable:
    result = x
    for bound, choose in ((low, layers.elementwise_max), (high, layers.elementwise_min)):
        if isinstance(bound, float) and math.isnan(bound):
            raise NoCompiledForm("a bound is NaN")
        if bound is not None:
            # A tie gives the gradient to the second operand.
            result = choose(_variable(bound, x), result)
    if isinstance(low, Variable) and isinstance(high, Variable):
        # Below two equal bounds, PyTorch gives the gradient to neither.
        is_stuck = layers.logical_and(x < low, layers.equal(low, high))
        result = layers.where(is_stuck, _detached(result), result)
    return result


def _hardtanh(x: Variable, low: float = -1, high: float = 1) -> Variable:
    if _fits_attribute(low, x) and _fits_attribute(high, x):
        return layers.clip(x, low, high)
    bottom, top = _variable(low, x), _variable(high, x)
    return layers.where(x <= bottom, bottom, layers.where(x >= top, top, x))


def _lerp(start: Variable, end: Variable, weight: Any) -> Variable:
    """From the nearer end, so that a weight of 0 or 1 gives that end exactly."""
    if isinstance(weight, Variable):
        is_near_start = layers.abs(weight) < 0.5
        nearer = layers.where(is_near_start, start, end)
        return nearer + (end - start) * layers.where(is_near_start, weight, weight - 1)
    if start.dtype == VarType.FP32:
        weight = float(np.float32(weight))
    if abs(weight) < 0.5:
        return start + _times(end - start, weight)
    return end + _times(end - start, weight - 1)


def _extreme(choose: Any, x: Variable, y: Any = None) -> Variable:
    if not isinstance(y, Variable):
        raise NoCompiledForm("it works along an axis")
    # PyTorch shares the gradient of a tie, where fluidc gives it to the second operand.
    return choose(x, y) * 0.5 + choose(y, x) * 0.5


def _glu(x: Variable, dim: int = -1) -> Variable:
    values, gates = layers.split(x, 2, dim)
    return values * layers.sigmoid(gates)


def _matmul(x: Variable, y: Variable) -> Variable:
    if len(y.shape) == 1 and len(x.shape) > 1:
        return layers.reduce_sum(x * y, -1)
    return layers.matmul(x, y)


def _linear(x: Variable, weight: Variable, bias: Variable | None = None) -> Variable:
    if len(weight.shape) == 1:
        return _affine(_matmul(x, weight), None, bias)
    return equations.linear(x, weight, bias)


def _addmm(bias: Variable, x: Variable, y: Variable, beta: float = 1, alpha: float = 1) -> Variable:
    if not beta:
        raise NoCompiledForm("its beta is 0")
    return _times(layers.matmul(x, y), alpha) + _times(bias, beta)


def _elu(x: Variable, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Variable:
    if input_scale <= 0:
        raise NoCompiledForm("it reverses its input")
    if input_scale == 1 and _fits_attribute(alpha, x):
        return _times(layers.elu(x, alpha), scale)
    below = layers.elu(_times(_clamp(x, None, 0), input_scale))
    return _times(layers.relu(x) + _times(below, alpha), scale)


def _softplus(x: Variable, beta: float = 1, threshold: float = 20) -> Variable:
    scaled = _times(x, beta)
    smooth = _times(layers.softplus(scaled), 1 / beta)
    if threshold >= 20 and x.dtype == VarType.FP32:
        # There the curve already rounds to the line.
        return smooth
    return layers.where(scaled > _variable(threshold, x), x, smooth)


def _split(x: Variable, sizes: int | Sequence[int], dim: int = 0) -> list[Variable]:
    if isinstance(sizes, int):
        whole, rest = divmod(x.shape[dim], sizes)
        sizes = [sizes] * whole + [rest] * bool(rest)
    return layers.split(x, list(sizes), dim) if sizes[1:] else [x]


def _slice(
    x: Variable, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Variable:
    part = slice(start, end, step).indices(x.shape[dim])
    if part == (0, x.shape[dim], 1):
        return x
    return layers.strided_slice(x, [dim % len(x.shape)], *([bound] for bound in part))


def _select(x: Variable, dim: int, index: int) -> Variable:
    return layers.squeeze(_slice(x, dim, index, index + 1 or None), [dim % len(x.shape)])


def _transpose(x: Variable, first: int = 0, second: int = -1) -> Variable:
    order = list(range(len(x.shape)))
    order[first], order[second] = order[second], order[first]
    return layers.transpose(x, order)


def _affine(x: Variable, weight: Variable | None, bias: Variable | None = None) -> Variable:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _layer_norm(
    x: Variable,
    shape: Sequence[int],
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    *_: Any,
) -> Variable:
    if _fits_attribute(eps, x):
        normal = layers.layer_norm(x, False, False, len(x.shape) - len(shape), eps)
    else:
        mean = layers.reduce_mean(x, list(range(-len(shape), 0)), keep_dim=True)
        normal = _rms_norm(x - mean, shape, None, eps)
    return _affine(normal, weight, bias)


def _rms_norm(x: Variable, shape: Sequence[int], weight: Any = None, eps: Any = None) -> Variable:
    if eps is None:
        eps = float(np.finfo(np.float64 if x.dtype == VarType.FP64 else np.float32).eps)
    mean = layers.reduce_mean(x * x, list(range(-len(shape), 0)), keep_dim=True)
    return _affine(x * layers.rsqrt(mean + _number(eps, x)), weight)


def _reduced(layer: Any, x: Variable, dim: Any = None, keepdim: bool = False) -> Variable:
    return layer(x, dim or None, keepdim)


def _detached(x: Variable) -> Variable:
    copy = emit("assign", {"X": x})
    copy.stop_gradient = True
    return copy


def _cell(mode: str, x: Variable, states: Any, *weights: Any) -> Any:
    new = equations.step(mode, x, layers.utils.flatten(states), equations.Weights(*weights))
    return new if new[1:] else new[0]


_OF_ONE_NAME = """abs acos asin atan cos erf exp log log1p mish reciprocal relu rsqrt sigmoid sin
    sqrt square tanh"""
# Their result is that of `reshape`, to the shape that the trace has.
RESHAPES = {
    "view",
    "reshape",
    "_unsafe_view",
    "squeeze",
    "unsqueeze",
    "flatten",
    "unflatten",
    "view_as",
}
# Their operands broadcast against each other.
BROADCASTING = {"add", "sub", "rsub", "mul", "div", "pow", "lerp", "addcmul", "maximum", "minimum"}
BROADCASTING |= {"max", "min", "clamp", "clip", "clamp_min", "clamp_max"}
OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(layers, name) for name in _OF_ONE_NAME.split()},
    "add": lambda x, y, alpha=1: x + _number(_times(y, alpha), x),
    "sub": lambda x, y, alpha=1: x - _number(_times(y, alpha), x),
    "rsub": lambda x, y, alpha=1: _number(y, x) - _times(x, alpha),
    "mul": lambda x, y: x * _number(y, x),
    "div": _divide,
    "neg": lambda x: -x,
    "pow": _power,
    "lerp": _lerp,
    "addcmul": lambda x, a, b, value=1: x + _times(a * b, value),
    **dict.fromkeys(("maximum", "max"), partial(_extreme, layers.elementwise_max)),
    **dict.fromkeys(("minimum", "min"), partial(_extreme, layers.elementwise_min)),
    **dict.fromkeys(("clamp", "clip", "clamp_min"), _clamp),
    "clamp_max": lambda x, high: _clamp(x, None, high),
    "hardtanh": _hardtanh,
    "relu6": layers.relu6,
    "hardsigmoid": lambda x: _divide(layers.relu6(x + 3), 6),
    "leaky_relu": lambda x, slope=0.01: layers.relu(x) + _times(_clamp(x, None, 0), slope),
    "hardswish": lambda x: x * _divide(layers.relu6(x + 3), 6),
    "elu": _elu,
    "celu": lambda x, alpha=1: _elu(x, alpha, 1, 1 / alpha),
    "selu": lambda x: _elu(x, 1.6732632423543772, 1.0507009873554805),
    "glu": _glu,
    "gelu": lambda x, approximate="none": layers.gelu(x, approximate == "tanh"),
    "silu": layers.swish,
    "softplus": _softplus,
    "log_sigmoid": layers.logsigmoid,
    "softmax": lambda x, dim: layers.softmax(x, axis=dim),
    "log_softmax": layers.log_softmax,
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "sum": partial(_reduced, layers.reduce_sum),
    "mean": partial(_reduced, layers.reduce_mean),
    "linear": _linear,
    **dict.fromkeys(("matmul", "mm", "bmm", "mv"), _matmul),
    "addmm": _addmm,
    **dict.fromkeys(("cat", "concat"), lambda parts, dim=0: layers.concat(list(parts), dim)),
    "stack": lambda parts, dim=0: layers.stack(list(parts), dim),
    "chunk": lambda x, count, dim=0: _split(x, math.ceil(x.shape[dim] / count), dim),
    "split": _split,
    "split_with_sizes": _split,
    "unbind": lambda x, dim=0: layers.unstack(x, dim),
    "slice": _slice,
    "select": _select,
    **dict.fromkeys(("t", "transpose"), _transpose),
    "mT": lambda x: _transpose(x, -2),
    "numpy_T": lambda x: layers.transpose(x, list(reversed(range(len(x.shape))))),
    "permute": lambda x, order: layers.transpose(x, [axis % len(order) for axis in order]),
    **dict.fromkeys(("alias", "clone", "contiguous"), lambda x, memory_format=None: x),
    "detach": _detached,
    # A trace has it only where it drops nothing.
    "dropout": lambda x, probability, train: x,
    "gru_cell": partial(_cell, "GRU"),
    "lstm_cell": partial(_cell, "LSTM"),
    "rnn_tanh_cell": partial(_cell, "RNN_TANH"),
    "rnn_relu_cell": partial(_cell, "RNN_RELU"),
}
