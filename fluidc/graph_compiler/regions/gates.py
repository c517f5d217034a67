"""Finding the gates of GRUs and LSTMs, however the cell that has them was written."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from functools import partial

from fluidc.graph_compiler.ir.patterns import Match, Op, Pattern, Var
from fluidc.graph_compiler.ir.rewriting import Rule, rewrite
from fluidc.graph_compiler.ops.algebra import pointwise, row_ops
from fluidc.graph_compiler.ops.algebra.row_ops import ALL, Row, RowOp, flat, make
from fluidc.graph_compiler.regions.row_graph import RowGraph, taking_over

# For each fused kernel, what its gradient reads: this many outputs, and the input that is a state.
FUSED = {"gru_reset": (1, 1), "gru_update": (2, 2), "lstm": (4, 4)}


def _sigmoid(name: str) -> Pattern:
    return Op("sigmoid", Var(name), where=lambda row_op: row_op.is_flat)


def _tanh(argument: Pattern) -> Pattern:
    return Op("tanh", argument, where=lambda row_op: row_op.is_flat)


_OLD, _GATE, _CANDIDATE = Var("old"), _sigmoid("gate"), _tanh(Var("candidate"))
_CELL = (_sigmoid("forget") * _OLD + _sigmoid("write") * _CANDIDATE).named("cell")
_LSTM = (_sigmoid("read") * _tanh(_CELL)).named("new")
_KEEPING_GRU = (_GATE * _OLD + (1 - _GATE) * _CANDIDATE).named("new")
_REPLACING_GRU = (_GATE * _CANDIDATE + (1 - _GATE) * _OLD).named("new")
_RESET = Op("mul", where=lambda row_op: row_op.is_flat).named("new")
_SLICED_GATES = Op("slice", _sigmoid("sums").named("gates"), where=lambda row_op: row_op.is_view)


def fuse_gates(graph: RowGraph, with_gradient: Collection[Row]) -> None:
    """A fused gradient is computed whole, so rows that differ in having one are kept apart."""
    readers = defaultdict(list)
    for row_op in graph.operations():
        for row in row_op.reads:
            readers[row].append(row_op)

    def activate_after_slicing(match: Match) -> list[RowOp] | None:
        gates, part = match["gates"], match["part"]
        slices = readers[gates]
        if not all(row_op.type == "slice" and row_op.is_view for row_op in slices):
            return None
        if gates in with_gradient and not _cover(gates, slices, with_gradient):
            return None
        sums = row_ops.sliced(match["sums"], 1, part.maker.columns.start, part.width)
        return [taking_over(make(pointwise.sigmoid, flat(part.width), [sums]), 0, part)]

    def lstm(match: Match) -> list[RowOp] | None:
        is_split = match["cell"] in with_gradient and match["new"] not in with_gradient
        return None if is_split else _lstm(match)

    rules = [
        Rule(_SLICED_GATES.named("part"), activate_after_slicing),
        Rule(_LSTM, lstm),
        Rule(_KEEPING_GRU, partial(_gru_update, 1)),
        Rule(_REPLACING_GRU, partial(_gru_update, -1)),
        Rule(_RESET, _gru_reset),
    ]
    rewrite(graph, rules)


def _cover(whole: Row, slices: list[RowOp], with_gradient: Collection[Row]) -> bool:
    end = 0
    for row_op in sorted(slices, key=lambda row_op: row_op.columns.start):
        if row_op.writes[0] in with_gradient and row_op.columns.start <= end:
            end = max(end, row_op.columns.start + row_op.grid.cols)
    return end == whole.width


def _lstm(match: Match) -> list[RowOp]:
    forget, bias = match["forget"], 0.0
    if (shift := forget.maker) and shift.type == "scale" and shift.scalars[0] == 1:
        forget, bias = shift.reads[0], shift.scalars[1]
    inputs = [match["write"], match["candidate"], forget, match["read"], match["old"]]
    row_op = make("lstm", flat(forget.width), inputs, (bias,), outputs=[ALL] * 6)
    return [taking_over(taking_over(row_op, 4, match["cell"]), 5, match["new"])]


def _gru_update(sign: int, match: Match) -> list[RowOp]:
    inputs = [match["gate"], match["candidate"], match["old"]]
    scalars = sign, match.mentions[match["old"]] > 1
    row_op = make("gru_update", flat(match["new"].width), inputs, scalars, outputs=[ALL] * 3)
    return [taking_over(row_op, 2, match["new"])]


def _gru_reset(match: Match) -> list[RowOp] | None:
    factors = match["new"].maker.reads
    for gate, state in (factors, factors[::-1]):
        if gate.maker and gate.maker.type == "sigmoid":
            row_op = make(
                "gru_reset", flat(gate.width), [*gate.maker.reads, state], outputs=[ALL] * 2
            )
            return [taking_over(row_op, 1, match["new"])]
    return None
