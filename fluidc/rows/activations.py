"""Operators of one input that act on each element, in terms of the row kernels."""

import math
from collections.abc import Callable
from typing import Any

from fluidc.rows.rows import Row, filled, pointwise, scaled

Attrs = dict[str, Any]
Rule = Callable[[Row, Attrs], Row]


def _kernel(name: str) -> Rule:
    return lambda x, attrs: pointwise(name, x)


def _clip(x: Row, low: float, high: float) -> Row:
    return pointwise("clip", x, scalars=(low, high))


def _reciprocal(x: Row) -> Row:
    return pointwise("div", filled(x.width, 1), x)


def _scale(x: Row, attrs: Attrs) -> Row:
    factor, bias = attrs["scale"], attrs["bias"]
    return scaled(x, factor, bias if attrs["bias_after_scale"] else bias * factor)


def _where_positive(x: Row, positive: Row, otherwise: Row) -> Row:
    return pointwise("select", pointwise("greater", x, filled(x.width)), positive, otherwise)


def _elu(x: Row, alpha: float) -> Row:
    # Bounded, so that the branch that is not taken cannot overflow and spoil the gradient.
    return _where_positive(x, x, scaled(pointwise("exp", _clip(x, -math.inf, 1)), alpha, -alpha))


def _gelu(x: Row, attrs: Attrs) -> Row:
    if attrs.get("approximate"):
        cubic = pointwise("mul", x, scaled(pointwise("mul", x, x), 0.044715, 1))
        squashed = pointwise("tanh", scaled(cubic, math.sqrt(2 / math.pi)))
    else:
        squashed = pointwise("erf", scaled(x, math.sqrt(0.5)))
    return pointwise("mul", x, scaled(squashed, 0.5, 0.5))


def _pow(x: Row, attrs: Attrs) -> Row:
    factor = attrs["factor"]
    return pointwise("mul", x, x) if factor == 2 else pointwise("pow", x, filled(x.width, factor))


def _hard_swish(x: Row, attrs: Attrs) -> Row:
    ramp = _clip(scaled(x, 1, attrs["offset"]), 0, attrs["threshold"])
    return pointwise("mul", x, scaled(ramp, 1 / attrs["scale"]))


_DIRECT = "sigmoid tanh relu exp log sqrt abs sign sin cos erf softplus"
ACTIVATIONS: dict[str, Rule] = {
    **{name: _kernel(name) for name in _DIRECT.split()},
    "scale": _scale,
    "pow": _pow,
    "gelu": _gelu,
    "hard_swish": _hard_swish,
    "square": lambda x, a: pointwise("mul", x, x),
    "reciprocal": lambda x, a: _reciprocal(x),
    "rsqrt": lambda x, a: _reciprocal(pointwise("sqrt", x)),
    "clip": lambda x, a: _clip(x, a["min"], a["max"]),
    "relu6": lambda x, a: _clip(x, 0, a["threshold"]),
    "brelu": lambda x, a: _clip(x, a["t_min"], a["t_max"]),
    "hard_sigmoid": lambda x, a: _clip(scaled(x, a["slope"], a["offset"]), 0, 1),
    "leaky_relu": lambda x, a: _where_positive(x, x, scaled(x, a["alpha"])),
    "elu": lambda x, a: _elu(x, a["alpha"]),
    "selu": lambda x, a: scaled(_elu(x, a["alpha"]), a["scale"]),
    "softsign": lambda x, a: pointwise("div", x, scaled(pointwise("abs", x), 1, 1)),
    "swish": lambda x, a: pointwise("mul", x, pointwise("sigmoid", scaled(x, a["beta"]))),
    "stanh": lambda x, a: scaled(pointwise("tanh", scaled(x, a["scale_a"])), a["scale_b"]),
    "tanh_shrink": lambda x, a: pointwise("sub", x, pointwise("tanh", x)),
    "logsigmoid": lambda x, a: scaled(pointwise("softplus", scaled(x, -1)), -1),
    "soft_relu": lambda x, a: pointwise("softplus", _clip(x, -a["threshold"], a["threshold"])),
    "assign": lambda x, a: x,
    "rnn_memory_helper": lambda x, a: x,
    "without_lod": lambda x, a: x,
}
