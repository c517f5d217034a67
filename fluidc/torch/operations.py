"""ATen's operations, as a trace of a cell lists them, in fluidc's operators.

Each function takes ATen's arguments, with a Builder's value for each tensor.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from fluidc.errors import NoCompiledForm
from fluidc.graph_compiler.dtypes import NUMPY_DTYPES, VarType
from fluidc.graph_compiler.ir.builder import Built
from fluidc.torch import equations


def apply(type: str, *inputs: Any, **attrs: Any) -> Any:
    """With the builder of the first input."""
    first = inputs[0][0] if isinstance(inputs[0], list) else inputs[0]
    return first.builder(type, *inputs, **attrs)


def _tensor(value: Any, like: Built) -> Built:
    return like.builder.like(value, like)


def _rank(x: Built) -> int:
    return len(x.static_shape)


def _times(x: Any, factor: float) -> Any:
    return x if factor == 1 else x * factor


def _divide(x: Built, y: Any, rounding_mode: str | None = None) -> Built:
    if rounding_mode is not None:
        raise NoCompiledForm("it rounds")
    return x / y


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


def _extreme(choose: str, x: Built, y: Any = None) -> Built:
    if not isinstance(y, Built):
        raise NoCompiledForm("it works along an axis")
    # PyTorch shares the gradient of a tie, where fluidc gives it to the second operand.
    return apply(choose, x, y) * 0.5 + apply(choose, y, x) * 0.5


def _glu(x: Built, dim: int = -1) -> Built:
    values, gates = apply("split", x, num=2, axis=dim)
    return values * apply("sigmoid", gates)


def _matmul(x: Built, y: Built) -> Built:
    if _rank(y) == 1 and _rank(x) > 1:
        return _reduced("reduce_sum", x * y, [-1])
    return x @ y


def _linear(x: Built, weight: Built, bias: Built | None = None) -> Built:
    if _rank(weight) == 1:
        return _affine(_matmul(x, weight), None, bias)
    return equations.linear(x.builder, x, weight, bias)


def _addmm(bias: Built, x: Built, y: Built, beta: float = 1, alpha: float = 1) -> Built:
    if not beta:
        raise NoCompiledForm("its beta is 0")
    return _times(x @ y, alpha) + _times(bias, beta)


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


def _split(x: Built, sizes: int | Sequence[int], dim: int = 0) -> list[Built]:
    if isinstance(sizes, int):
        whole, rest = divmod(x.static_shape[dim], sizes)
        sizes = [sizes] * whole + [rest] * bool(rest)
    return apply("split", x, sections=list(sizes), axis=dim) if len(sizes) > 1 else [x]


def _slice(x: Built, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Built:
    size = x.static_shape[dim]
    start, end, step = slice(start, end, step).indices(size)
    if (start, end, step) == (0, size, 1):
        return x
    return apply("strided_slice", x, axes=[dim], starts=[start], ends=[end], strides=[step])


def _select(x: Built, dim: int, index: int) -> Built:
    return apply("squeeze2", _slice(x, dim, index, index + 1 or None), axes=[dim])


def _transpose(x: Built, first: int = 0, second: int = -1) -> Built:
    order = list(range(_rank(x)))
    order[first], order[second] = order[second], order[first]
    return apply("transpose2", x, axis=order)


def _affine(x: Built, weight: Built | None, bias: Built | None = None) -> Built:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _layer_norm(
    x: Built, shape: Sequence[int], weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Built:
    normal = apply("layer_norm", x, begin_norm_axis=_rank(x) - len(shape), epsilon=float(eps))
    return _affine(normal, weight, bias)


def _rms_norm(x: Built, shape: Sequence[int], weight: Any = None, eps: Any = None) -> Built:
    if eps is None:
        eps = float(np.finfo(NUMPY_DTYPES[x.dtype]).eps)
    mean = _reduced("reduce_mean", x * x, list(range(-len(shape), 0)), True)
    return _affine(x * apply("rsqrt", mean + eps), weight)


def _reduced(type: str, x: Built, dim: Any = None, keepdim: bool = False) -> Built:
    return apply(type, x, dim=list(dim or ()), keep_dim=keepdim)


def _detached(x: Built) -> Built:
    return x.builder.stop_gradient(x)


def _cell(mode: str, x: Built, states: Any, *weights: Any) -> Any:
    states = [states] if isinstance(states, Built) else list(states)
    new = equations.step(x.builder, mode, x, states, equations.Weights(*weights))
    return new if len(new) > 1 else new[0]


_OF_ONE_NAME = """abs acos asin atan cos erf exp log log1p mish reciprocal relu relu6 rsqrt sigmoid
    sin sqrt square tanh"""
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
OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: partial(apply, name) for name in _OF_ONE_NAME.split()},
    "add": lambda x, y, alpha=1: x + _times(y, alpha),
    "sub": lambda x, y, alpha=1: x - _times(y, alpha),
    "rsub": lambda x, y, alpha=1: y - _times(x, alpha),
    "mul": lambda x, y: x * y,
    "div": _divide,
    "neg": lambda x: -x,
    "pow": _power,
    "lerp": _lerp,
    "addcmul": lambda x, a, b, value=1: x + _times(a * b, value),
    **dict.fromkeys(("maximum", "max"), partial(_extreme, "elementwise_max")),
    **dict.fromkeys(("minimum", "min"), partial(_extreme, "elementwise_min")),
    **dict.fromkeys(("clamp", "clip", "clamp_min"), _clamp),
    "clamp_max": lambda x, high: _clamp(x, None, high),
    "hardtanh": _hardtanh,
    "hardsigmoid": lambda x: apply("relu6", x + 3) / 6,
    "leaky_relu": lambda x, slope=0.01: apply("relu", x) + _times(_clamp(x, None, 0), slope),
    "hardswish": lambda x: x * (apply("relu6", x + 3) / 6),
    "elu": _elu,
    "celu": lambda x, alpha=1: _elu(x, alpha, 1, 1 / alpha),
    "selu": lambda x: _elu(x, 1.6732632423543772, 1.0507009873554805),
    "glu": _glu,
    "gelu": lambda x, approximate="none": apply("gelu", x, approximate=approximate == "tanh"),
    "silu": partial(apply, "swish"),
    "softplus": _softplus,
    "log_sigmoid": partial(apply, "logsigmoid"),
    "softmax": lambda x, dim: apply("softmax", x, axis=dim),
    "log_softmax": lambda x, dim: apply("log_softmax", x, axis=dim),
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "sum": partial(_reduced, "reduce_sum"),
    "mean": partial(_reduced, "reduce_mean"),
    "linear": _linear,
    **dict.fromkeys(("matmul", "mm", "bmm", "mv"), _matmul),
    "addmm": _addmm,
    **dict.fromkeys(("cat", "concat"), lambda parts, dim=0: apply("concat", list(parts), axis=dim)),
    "stack": lambda parts, dim=0: apply("stack", list(parts), axis=dim),
    "chunk": lambda x, count, dim=0: _split(x, math.ceil(x.shape[dim] / count), dim),
    "split": _split,
    "split_with_sizes": _split,
    "unbind": lambda x, dim=0: apply("unstack", x, axis=dim, num=x.shape[dim]),
    "slice": _slice,
    "select": _select,
    **dict.fromkeys(("t", "transpose"), _transpose),
    "mT": lambda x: _transpose(x, -2),
    "numpy_T": lambda x: apply("transpose2", x, axis=list(reversed(range(_rank(x))))),
    "permute": lambda x, order: apply("transpose2", x, axis=list(order)),
    **dict.fromkeys(("alias", "clone", "contiguous"), lambda x, memory_format=None: x),
    "detach": _detached,
    # A trace has it only where it drops nothing.
    "dropout": lambda x, probability, train: x,
    "gru_cell": partial(_cell, "GRU"),
    "lstm_cell": partial(_cell, "LSTM"),
    "rnn_tanh_cell": partial(_cell, "RNN_TANH"),
    "rnn_relu_cell": partial(_cell, "RNN_RELU"),
}
