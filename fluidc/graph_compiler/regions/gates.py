"""Finding the gates of GRUs and LSTMs, however the cell that has them was written."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from functools import partial

from fluidc.graph_compiler.ir.patterns import Match, Op, Pattern, Var
from fluidc.graph_compiler.ir.rewriting import Rule, rewrite
from fluidc.graph_compiler.ops.algebra import pointwise, steps
from fluidc.graph_compiler.ops.algebra.steps import ALL, Row, Step, flat, make
from fluidc.graph_compiler.regions.step_graph import StepGraph, taking_over

# For each fused kernel, what its gradient reads: this many outputs, and the input that is a state.
FUSED = {"gru_reset": (1, 1), "gru_update": (2, 2), "lstm": (4, 4)}


def _sigmoid(name: str) -> Pattern:
    return Op("sigmoid", Var(name), where=lambda step: step.is_flat)


def _tanh(argument: Pattern) -> Pattern:
    return Op("tanh", argument, where=lambda step: step.is_flat)


_OLD, _GATE, _CANDIDATE = Var("old"), _sigmoid("gate"), _tanh(Var("candidate"))
_CELL = (_sigmoid("forget") * _OLD + _sigmoid("write") * _CANDIDATE).named("cell")
_LSTM = (_sigmoid("read") * _tanh(_CELL)).named("new")
_KEEPING_GRU = (_GATE * _OLD + (1 - _GATE) * _CANDIDATE).named("new")
_REPLACING_GRU = (_GATE * _CANDIDATE + (1 - _GATE) * _OLD).named("new")
_RESET = Op("mul", where=lambda step: step.is_flat).named("new")
_SLICED_GATES = Op("slice", _sigmoid("sums").named("gates"), where=lambda step: step.is_view)


def fuse_gates(graph: StepGraph, with_gradient: Collection[Row]) -> None:
    """A fused gradient is computed whole, so rows that differ in having one are kept apart."""
    readers = defaultdict(list)
    for step in graph.operations():
        for row in step.reads:
            readers[row].append(step)

    def activate_after_slicing(match: Match) -> list[Step] | None:
        gates, part = match["gates"], match["part"]
        slices = readers[gates]
        if not all(step.type == "slice" and step.is_view for step in slices):
            return None
        if gates in with_gradient and not _cover(gates, slices, with_gradient):
            return None
        sums = steps.sliced(match["sums"], 1, part.maker.columns.start, part.width)
        return [taking_over(make(pointwise.sigmoid, flat(part.width), [sums]), 0, part)]

    def lstm(match: Match) -> list[Step] | None:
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


def _cover(whole: Row, slices: list[Step], with_gradient: Collection[Row]) -> bool:
    end = 0
    for step in sorted(slices, key=lambda step: step.columns.start):
        if step.writes[0] in with_gradient and step.columns.start <= end:
            end = max(end, step.columns.start + step.grid[2])
    return end == whole.width


def _lstm(match: Match) -> list[Step]:
    forget, bias = match["forget"], 0.0
    if (shift := forget.maker) and shift.type == "scale" and shift.scalars[0] == 1:
        forget, bias = shift.reads[0], shift.scalars[1]
    inputs = [match["write"], match["candidate"], forget, match["read"], match["old"]]
    step = make("lstm", flat(forget.width), inputs, (bias,), outputs=[ALL] * 6)
    return [taking_over(taking_over(step, 4, match["cell"]), 5, match["new"])]


def _gru_update(sign: int, match: Match) -> list[Step]:
    inputs = [match["gate"], match["candidate"], match["old"]]
    scalars = sign, match.mentions[match["old"]] > 1
    step = make("gru_update", flat(match["new"].width), inputs, scalars, outputs=[ALL] * 3)
    return [taking_over(step, 2, match["new"])]


def _gru_reset(match: Match) -> list[Step] | None:
    factors = match["new"].maker.reads
    for gate, state in (factors, factors[::-1]):
        if gate.maker and gate.maker.type == "sigmoid":
            step = make(
                "gru_reset", flat(gate.width), [*gate.maker.reads, state], outputs=[ALL] * 2
            )
            return [taking_over(step, 1, match["new"])]
    return None
