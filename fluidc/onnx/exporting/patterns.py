"""Recognising GRUs and LSTMs in a loop's body, in Fluid's form or PyTorch's, by their algebra."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fluidc.graph_compiler.ir.graph import Value
from fluidc.graph_compiler.ir.liveness import values_behind
from fluidc.graph_compiler.ir.patterns import Match, Op, Values, Var
from fluidc.graph_compiler.ops.values import Array
from fluidc.onnx.exporting.affine import Affine, Columns, Constants, width_of
from fluidc.onnx.exporting.cells import ACTIVATIONS, Cell

# The new value of each state.
Updates = Mapping[Value, Value]


class Found(NamedTuple):
    """A cell that takes `inputs`, side by side, and the states `old` to the states `new`."""

    cell: Cell
    inputs: list[Value]
    old: list[Value]
    new: list[Value]


class _Gate(NamedTuple):
    activation: str
    sum: Affine


_UPDATE = Var("update")
_BLEND = _UPDATE * Var("first") + (1 - _UPDATE) * Var("second")
_RESET = Var("reset") * Var("state")
_NEW_C = Var("c") * Var("forget") + Var("write") * Var("candidate")
_LSTM = Op(" ".join(ACTIVATIONS), _NEW_C.named("new_c")).named("squashed") * Var("read")


def _gate(columns: Columns, value: Value, size: int) -> _Gate | None:
    whole, start = columns.source(value)
    node = columns.step.maker(whole)
    if size < 1 or width_of(value) != size or not node or node.type not in ACTIVATIONS:
        return None
    return _Gate(node.type, columns.affine(node.input(), start, size))


def _found(
    kind: str, sums: Sequence[Affine], activations: list[str], old: list[Value], updates: Updates
) -> Found | None:
    """`sums` are in ONNX's order of gates."""
    inputs = list(dict.fromkeys(x for gate in sums for x in gate.weights if x is not old[0]))
    if not inputs:
        return None

    def weight_of(x: Value) -> Array:
        unused = np.zeros((width_of(x), width_of(old[0])), np.float32)
        return np.hstack([gate.weights.get(x, unused) for gate in sums])

    weight, bias = np.vstack([*map(weight_of, inputs)]), np.hstack([gate.bias for gate in sums])
    cell = Cell(kind, weight, weight_of(old[0]), bias, activations)
    return Found(cell, inputs, old, [updates[state] for state in old])


def _gru(columns: Columns, match: Match, h: Value, updates: Updates) -> Found | None:
    size, keeps_first = width_of(h), match["first"] is h
    update = _gate(columns, match["update"], size)
    candidate = _gate(columns, match["second" if keeps_first else "first"], size)
    if not update or not candidate or h in candidate.sum.weights:
        return None
    # ONNX's gate weighs the old state, and 1 - sigmoid(a) = sigmoid(-a).
    if not keeps_first and (match["second"] is not h or update.activation != "sigmoid"):
        return None
    kept = update.sum if keeps_first else update.sum.times(-1)
    for term, weight in candidate.sum.weights.items():
        others = {x: w for x, w in candidate.sum.weights.items() if x is not term}
        for product in _RESET.matches(columns.step, term, Match()):
            reset, state = _gate(columns, product["reset"], size), product["state"]
            if not reset or reset.activation != update.activation or width_of(state) != size:
                continue
            recurrent, state_bias = weight, None
            if state is not h:
                inner = columns.affine(state, 0, size)
                if list(inner.weights) != [h] or not np.array_equal(weight, np.eye(size)):
                    continue
                recurrent, state_bias = inner.weights[h], np.pad(inner.bias, (2 * size, 0))
            sums = kept, reset.sum, Affine({**others, h: recurrent}, candidate.sum.bias)
            found = _found("GRU", sums, [update.activation, candidate.activation], [h], updates)
            return found and found._replace(cell=found.cell._replace(state_bias=state_bias))
    return None


def _lstm(columns: Columns, match: Match, h: Value, updates: Updates) -> Found | None:
    if updates.get(match["c"]) is not match["new_c"] or width_of(match["c"]) != width_of(h):
        return None
    roles = ("write", "read", "forget", "candidate")
    gates = [gate for role in roles if (gate := _gate(columns, match[role], width_of(h)))]
    if len(gates) < len(roles) or len({gate.activation for gate in gates[:3]}) > 1:
        return None
    squashing = columns.step.maker(match["squashed"]).type
    activations = [gates[0].activation, gates[3].activation, squashing]
    return _found("LSTM", [gate.sum for gate in gates], activations, [h, match["c"]], updates)


def find_cell(step: Values, new: Value, updates: Updates, constant: Constants) -> Found | None:
    """The cell whose new hidden state is `new`, if there is one."""
    for h in (old for old, value in updates.items() if value is new):
        for pattern, build in ((_BLEND, _gru), (_LSTM, _lstm)):
            for match in pattern.matches(step, new, Match()):
                if found := build(Columns(step, constant), match, h, updates):
                    # ONNX's cells take their inputs for all steps beforehand.
                    return None if _depends_on(step, found.inputs, found.old) else found
    return None


def _depends_on(step: Values, values: Sequence[Value], sources: Sequence[Value]) -> bool:
    seen = values_behind(values, lambda v: maker.reads if (maker := step.maker(v)) else ())
    return not seen.isdisjoint(sources)
