"""One body, compiled for one set of shapes: its forward and backward programs."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from fluidc.ir.graph import Graph, Value
from fluidc.ops.control.control_flow import Recording
from fluidc.ops.values import Shape
from fluidc.rows import fusions, rows
from fluidc.rows.gradient import Sweep, WeightTerm
from fluidc.rows.layout import Layout
from fluidc.rows.lowering import BATCH, Lowering, Outer, Term
from fluidc.rows.rows import Program, Row, Unsupported, Use


class Signature(NamedTuple):
    """What a compiled body depends on. Only captured shapes have a batch axis."""

    dtype: Any
    # None for an input that is not of `dtype`.
    inputs: tuple[Shape | None, ...]
    states: tuple[Shape, ...]
    statics: tuple[Shape, ...]
    # Shapes, in which the batch size is BATCH, and dtypes.
    captured: tuple[tuple[Shape, Any], ...]
    # Every step runs on the whole batch, and a mask says which rows keep their state.
    masked: bool
    holds_outputs: bool


class CompiledStep:
    """Raises Unsupported if the body cannot be compiled for these shapes."""

    def __init__(
        self,
        body: Graph,
        captured: Sequence[Value],
        signature: Signature,
        recording: Recording | None,
        lowering: Lowering,
    ) -> None:
        self.signature, self.lowering = signature, lowering
        self.stopped = recording.stopped if recording else frozenset()
        self.params = self._bind(body, captured)
        self.outputs, self.new_states = self._lower(body)
        forward = Program(
            [
                *(rows.sink("write", new, target=self._home(old)) for old, new in self.new_states),
                *(
                    rows.sink("scatter", term.row, detail=("output", index))
                    for index, term in enumerate(self.outputs)
                ),
            ]
        )
        fusions.fuse_gates(forward)
        fusions.fold_sums(forward)
        self.forward_steps = forward.steps()
        self.weight_terms: list[WeightTerm] = []
        itemsize = signature.dtype.itemsize
        if recording is None:
            self.forward, self.backward = Layout(forward, (), {}, itemsize), None
        else:
            backward = self._differentiate(body, captured, recording)
            fusions.fold_sums(backward)
            kept = [r for step in backward.steps() for r in step.rows if r in backward.given]
            self.forward = Layout(forward, kept, {}, itemsize)
            places = {row: self.forward.place(row) for row in kept}
            self.backward = Layout(backward, (), places, itemsize)
        sizes = {index: row.width for (index, own), row in lowering.stored.items() if not own}
        self.tiled_weights = _tiled(self.weight_terms, sizes)

    @staticmethod
    def _home(state: Row) -> Row:
        assert state.maker is not None
        return state.maker.rows[0]

    def _define(self, value: Value, term: Term) -> None:
        if value.name in self.stopped:
            term = Term(rows.pointwise("stop", term.row), term.shape)
        self.lowering.values[value] = term

    def _bind(self, body: Graph, captured: Sequence[Value]) -> list[Row | None]:
        signature = self.signature
        kinds = (
            ("input", signature.inputs),
            ("state", signature.states),
            ("static", signature.statics),
        )
        keyed = [((kind, i), shape) for kind, shapes in kinds for i, shape in enumerate(shapes)]
        params: list[Row | None] = []
        for value, (key, shape) in zip(body.params, keyed, strict=True):
            if shape is None:
                params.append(None)
                continue
            if not (width := math.prod(shape)):
                raise Unsupported("a step's input or state is empty")
            row = Row(width, key=key, per_sequence=True)
            if key[0] != "static":
                row = (
                    rows.gathered(key, width) if key[0] == "input" else rows.pointwise("read", row)
                )
            params.append(row)
            self._define(value, Term(row, (BATCH, *shape)))
        for index, (value, (shape, dtype)) in enumerate(
            zip(captured, signature.captured, strict=True)
        ):
            self.lowering.values[value] = Outer(index, shape, dtype)
        return params

    def _lower(self, body: Graph) -> tuple[list[Term], list[tuple[Row, Row]]]:
        lowering, signature = self.lowering, self.signature
        for node in body.nodes:
            lowering.add(node)
            for value in node.writes:
                if isinstance(term := lowering.values.get(value), Term):
                    self._define(value, term)
        results = list(map(lowering.per_row, body.results))
        count = len(results) - len(signature.states)
        outputs, new_states = results[:count], results[count:]
        if [term.shape[1:] for term in new_states] != list(signature.states):
            raise Unsupported("a state changes its shape")
        old_states = list(filter(None, self.params[len(signature.inputs) :]))[: len(new_states)]
        if signature.masked:
            running = Use(rows.gathered(("mask", 0), 1), (False, False, False))
            new_states = [
                Term(rows.compute("select", rows.flat(old.width), running, new.row, old), new.shape)
                for old, new in zip(old_states, new_states, strict=True)
            ]
        outputs = new_states[:count] if signature.holds_outputs else outputs
        return outputs, [(old, new.row) for old, new in zip(old_states, new_states, strict=True)]

    def _differentiate(
        self, body: Graph, captured: Sequence[Value], recording: Recording
    ) -> Program:
        wanted = set(recording.sources)
        indices = {index for index, value in enumerate(captured) if value in wanted}
        states = [old for old, _ in self.new_states]
        others = [
            row
            for value, row in zip(body.params, self.params, strict=True)
            if row and value in wanted and row not in states
        ]
        others += [row for (index, _), row in self.lowering.stored.items() if index in indices]
        sweep = Sweep(self.forward_steps, states + others, indices)
        homes = [
            Row(old.width, key=("d_state", i), per_sequence=True) for i, old in enumerate(states)
        ]
        for home, (_, new) in zip(homes, self.new_states, strict=True):
            sweep.seed(new, rows.pointwise("read", home))
        for index, term in enumerate(self.outputs):
            sweep.seed(term.row, rows.gathered(("d_output", index), term.row.width))
        sweep.run()

        made = (use.row for step in self.forward_steps for use in step.outputs)
        program = Program(given={row for row in made if row.maker})
        for home, old in zip(homes, states, strict=True):
            gradient = sweep.total(old) or rows.filled(old.width)
            program.sinks.append(rows.sink("write", gradient, target=home))
        for row in others:
            kind, index = row.key or row.maker.detail  # type: ignore[union-attr]
            if (total := sweep.total(row)) is None:
                continue
            if kind == "input":
                program.sinks.append(rows.sink("scatter", total, detail=("d_input", index)))
            else:
                home = Row(row.width, key=("d_" + kind, index), per_sequence=row.per_sequence)
                program.sinks.append(rows.sink("add_to", total, target=home))
        self.weight_terms = sweep.weight_terms
        program.sinks += [rows.sink("keep", t.factor, t.gradient) for t in self.weight_terms]
        return program


def _tiled(terms: list[WeightTerm], sizes: dict[int, int]) -> set[int]:
    """The weights that are used just once, so that their gradient needs no zeros to add to."""
    by_index = defaultdict(list)
    for term in terms:
        by_index[term.weight.captured].append(term.weight)
    return {
        index
        for index, blocks in by_index.items()
        if sum(block.area for block in blocks) == sizes[index]
        and not any(a.overlaps(b) for a, b in itertools.combinations(blocks, 2))
    }
