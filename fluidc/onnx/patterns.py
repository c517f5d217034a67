"""Recognising GRUCell and LSTMCell in a loop's body, whether fluidc or Paddle built it."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from fluidc.ir.graph import Node, Value
from fluidc.ir.patterns import Match, Op, Pattern, Values, Var
from fluidc.onnx.cells import ACTIVATIONS, Cell, reordered
from fluidc.ops.values import Array

# The array of a value that is the same in every run; None for any other.
Constants = Callable[[Value], Array | None]


class Found(NamedTuple):
    """A cell that takes `x` and the states `old` to the states `new`."""

    cell: Cell
    x: Value
    old: list[Value]
    new: list[Value]


class _Either(Pattern):
    def __init__(self, *choices: Pattern) -> None:
        self.choices = choices

    def matches(self, graph: Values, value: Any, found: Match) -> Iterator[Match]:
        for choice in self.choices:
            yield from choice.matches(graph, value, found)


def _having(**attrs: Any) -> Callable[[Node], bool]:
    return lambda node: all(node.attrs[key] == value for key, value in attrs.items())


def _along_rows(node: Node) -> bool:
    return node.attrs["axis"] in (1, -1)


def _activated(name: str, argument: Pattern) -> Pattern:
    return Op(" ".join(ACTIVATIONS), argument).named(name)


def _affine(name: str, state: Pattern) -> Pattern:
    """`[x, state] @ weight`, with or without a bias."""
    joined = Op("concat", Var("x"), state, where=_along_rows)
    is_plain = _having(transpose_x=False, transpose_y=False, alpha=1)
    product = Op("matmul", joined, Var(f"{name}_weight"), where=is_plain)
    return _Either(product, Op("elementwise_add", product, Var(f"{name}_bias"), where=_along_rows))


def _part(name: str, whole: Pattern) -> Pattern:
    return Op("split", whole, where=lambda n: n.attrs["num"] > 0 and _along_rows(n)).named(name)


_H = Var("h")
_GATES = _activated("gates", _affine("gates", _H))
_RESET, _UPDATE = _part("r", _GATES), _part("u", _GATES)
_CANDIDATE = _activated("candidate", _affine("candidate", _RESET * _H))
_GRU = (_UPDATE * _H + (1 - _UPDATE) * _CANDIDATE).named("new_h")

_I, _J, _F, _O = (_part(name, _affine("gates", _H)) for name in "ijfo")
_SHIFTED_F = _Either(
    _F,
    Op("scale", _F, where=_having(scale=1)).named("shifted"),
    Op("elementwise_add", _F, Var("shift")),
)
_KEPT = Var("c") * _activated("forget", _SHIFTED_F)
_NEW_C = (_KEPT + _activated("write", _I) * _activated("candidate", _J)).named("new_c")
_LSTM = (_activated("squashed", _NEW_C) * _activated("read", _O)).named("new_h")

# Paddle freezes a state as `new * mask - old * (mask - 1)`, with one number of the mask for a row.
_MASK_LESS_ONE = Op("scale", Var("mask"), where=_having(scale=1, bias=-1))
MASKED = Op(
    "elementwise_sub",
    Op("elementwise_mul", Var("new"), Var("mask"), where=_having(axis=0)),
    Op("elementwise_mul", Var("old"), _MASK_LESS_ONE, where=_having(axis=0)),
)


def _weights(match: Match, name: str, constant: Constants) -> Array | None:
    """The weight of an `_affine`, with its bias as one more row."""
    weight = constant(match[f"{name}_weight"])
    if weight is None or weight.ndim != 2:
        return None
    given = match.named.get(f"{name}_bias")
    bias = constant(given) if given else np.zeros_like(weight[0])
    return None if bias is None or bias.shape != weight.shape[1:] else np.vstack([weight, bias])


def _gru(step: Values, match: Match, constant: Constants) -> Found | None:
    gates, candidate = (_weights(match, name, constant) for name in ("gates", "candidate"))
    if gates is None or candidate is None:
        return None
    if step.maker(match["r"]).writes != [match["r"], match["u"]]:
        return None
    rows, size = np.hstack([reordered(gates, [1, 0]), candidate]), candidate.shape[1]
    activations = [step.maker(match[name]).type for name in ("gates", "candidate")]
    cell = Cell("GRU", rows[: -size - 1], rows[-size - 1 : -1], rows[-1], activations)
    return Found(cell, match["x"], [match["h"]], [match["new_h"]])


def _lstm(step: Values, match: Match, constant: Constants) -> Found | None:
    gates = _weights(match, "gates", constant)
    shift = constant(match["shift"]) if "shift" in match.named else np.zeros(1)
    if "shifted" in match.named:
        shift = np.array(step.maker(match["shifted"]).attrs["bias"])
    if gates is None or shift is None or shift.size != 1:
        return None
    is_in_order = step.maker(match["i"]).writes == [match[name] for name in "ijfo"]
    gate_kinds = {step.maker(match[name]).type for name in ("write", "forget", "read")}
    if not is_in_order or len(gate_kinds) > 1:
        return None
    rows, size = reordered(gates, [0, 3, 2, 1]), gates.shape[1] // 4
    rows[-1, 2 * size : 3 * size] += shift.item()
    activations = [step.maker(match[name]).type for name in ("write", "candidate", "squashed")]
    cell = Cell("LSTM", rows[: -size - 1], rows[-size - 1 : -1], rows[-1], activations)
    return Found(cell, match["x"], [match["h"], match["c"]], [match["new_h"], match["new_c"]])


def find_cell(step: Values, new: Value, constant: Constants) -> Found | None:
    """The cell whose new hidden state is `new`, if there is one."""
    for pattern, build in ((_GRU, _gru), (_LSTM, _lstm)):
        for match in pattern.matches(step, new, Match()):
            if found := build(step, match, constant):
                return found
    return None
