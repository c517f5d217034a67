"""One step of a loop as rows: its forward and backward programs."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from fluidc.errors import NoCompiledForm
from fluidc.graph_compiler.ir.graph import Graph, Node, Value
from fluidc.graph_compiler.ir.row_form import RowForm
from fluidc.graph_compiler.ops.algebra import pointwise, row_ops
from fluidc.graph_compiler.ops.algebra.row_ops import Key, Row, sink
from fluidc.graph_compiler.ops.algebra.terms import Region, Term
from fluidc.graph_compiler.ops.control.control_flow import Recording
from fluidc.graph_compiler.regions.building import fuse, numbered
from fluidc.graph_compiler.regions.gradient import RowSweep, WeightTerm
from fluidc.graph_compiler.regions.layout import Layout
from fluidc.graph_compiler.regions.row_graph import RowGraph
from fluidc.graph_compiler.regions.sums import fold_sums


class Argument(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class LoopOperands(NamedTuple):
    """A loop's operands. All but the captured ones are without their batch and time axes."""

    inputs: list[Argument]
    states: list[Argument]
    statics: list[Argument]
    captured: list[Any]
    # Every step runs on the whole batch, and a mask says which rows keep their state.
    is_masked: bool


class ScanStep:
    """Raises NoCompiledForm if the body cannot be compiled for this signature."""

    def __init__(self, node: Node, body: Graph, region: Region, signature: LoopOperands) -> None:
        self.region, self.signature = region, signature
        recording, captured = node.recording, node.inputs["Captured"]
        form = RowForm(region, recording.stopped if recording else ())
        params = self._define_params(form, body.params)
        form.capture_all(captured, signature.captured)
        form.add_all(body.nodes)
        results = [form.term_of(value).per_row() for value in body.results]
        count = len(results) - len(signature.states)
        self._old_states = [params[Key("state", index)] for index in range(len(signature.states))]
        self._new_states = self._next_states(results[count:])
        holds_outputs = node.attrs.get("hold_outputs", False)
        self.outputs = (self._new_states if holds_outputs else results)[:count]

        graph = RowGraph()
        for old, new in zip(self._old_states, self._new_states, strict=True):
            assert old.maker is not None
            graph.sinks.append(sink("write", new.row, target=old.maker.reads[0]))
        for index, term in enumerate(self.outputs):
            graph.sinks.append(sink("scatter", term.row, detail=Key("output", index)))
        self.weight_terms: list[WeightTerm] = []
        self.backward: Layout | None = None
        if recording is None:
            fuse(graph, is_loop=True)
            self.forward = Layout(graph, region)
            return

        values = dict(zip(self._param_keys(), body.params, strict=True))
        sources = {row: key for key, row in params.items() if values[key] in recording.sources}
        for (position, _), row in region.captured_rows.items():
            if captured[position] in recording.sources:
                sources[row] = Key("captured", position)
        self._find_seeded(recording, holds_outputs)
        seeded = [self.outputs[i].row for i in self.seeded_outputs]
        seeded += [self._new_states[i].row for i in self.seeded_states]
        # A masked state passes its gradient on even if the cell's use of it is stopped.
        sources.update((row, Key("state", i)) for i, row in enumerate(self._old_states))
        fuse(
            graph, RowSweep(graph.operations(), sources, region).reached_from(seeded), is_loop=True
        )
        backward = self._differentiate(graph, sources)
        fold_sums(backward, is_loop=True)
        read = (row for row_op in backward.operations() for row in row_op.reads)
        kept = [row for row in read if row in backward.given]
        self.forward = Layout(graph, region, kept)
        places = {row: self.forward.place(row) for row in kept}
        self.backward = Layout(backward, region, given=places)

    def _param_keys(self) -> list[Key]:
        inputs, states, statics, _, _ = self.signature
        return [
            *numbered("input", inputs),
            *numbered("state", states),
            *numbered("static", statics),
        ]

    def _define_params(self, form: RowForm, values: list[Value]) -> dict[Key, Row]:
        """The row of each param that rows can hold."""
        inputs, states, statics, _, _ = self.signature
        arguments, params = inputs + states + statics, {}
        for value, key, (shape, dtype) in zip(values, self._param_keys(), arguments, strict=True):
            if not form.can_hold(shape, dtype):
                if key.role == "state":
                    raise NoCompiledForm("a state is empty")
                continue
            row = Row(math.prod(shape), key=key, is_own=True)
            if key.role == "input":
                row = row_ops.gathered(key, row.width)
            elif key.role == "state":
                row = row_ops.elementwise("read", row)
            params[key] = row
            form.define(value, Term(row, (*self.region.batch, *shape), self.region, dtype))
        return params

    def _next_states(self, computed: list[Term]) -> list[Term]:
        if [Argument(term.shape[1:], term.dtype) for term in computed] != self.signature.states:
            raise NoCompiledForm("a state changes its shape or its dtype")
        if not self.signature.is_masked:
            return computed
        running = row_ops.RowUse(row_ops.gathered(Key("mask", 0), 1), row_ops.ONE_A_ROW)
        return [
            new.like(
                row_ops.compute(pointwise.where, row_ops.flat(old.width), running, new.row, old)
            )
            for old, new in zip(self._old_states, computed, strict=True)
        ]

    def _find_seeded(self, recording: Recording, holds_outputs: bool) -> None:
        count = len(self.outputs)
        self.seeded_states = [i - count for i in sorted(recording.seeded) if i >= count]
        positions = self.seeded_states if holds_outputs else sorted(recording.seeded)
        self.seeded_outputs = [position for position in positions if position < count]

    def _differentiate(self, forward: RowGraph, sources: dict[Row, Key]) -> RowGraph:
        """(d_outputs, d_states) -> (d_inputs, d_states before), adding to the other gradients."""
        forward_ops = forward.operations()
        sweep = RowSweep(forward_ops, sources, self.region)
        homes = {}
        for index in self.seeded_states:
            row = self._new_states[index].row
            homes[index] = Row(row.width, key=Key("d_state", index), is_own=True)
            sweep.seed(row, row_ops.elementwise("read", homes[index]))
        for index in self.seeded_outputs:
            row = self.outputs[index].row
            sweep.seed(row, row_ops.gathered(Key("d_output", index), row.width))
        sweep.run()

        graph = RowGraph(
            given={row for row_op in forward_ops for row in row_op.writes if row.maker}
        )
        for index, home in homes.items():
            total = sweep.total(self._old_states[index]) or row_ops.filled(home.width)
            graph.sinks.append(sink("write", total, target=home))
        for row, (role, index) in sources.items():
            if role == "state" or (total := sweep.total(row)) is None:
                continue
            if role == "input":
                graph.sinks.append(sink("scatter", total, detail=Key("d_input", index)))
            else:
                home = Row(row.width, key=Key("d_" + role, index), is_own=row.is_own)
                graph.sinks.append(sink("add_to", total, target=home))
        self.weight_terms = sweep.weight_terms
        graph.sinks += [sink("keep", term.factor, term.gradient) for term in self.weight_terms]
        return graph

    def tiled_weights(self) -> set[int]:
        """The weights that are used just once, so that their gradient needs no zeros to add to."""
        by_position = defaultdict(list)
        for term in self.weight_terms:
            by_position[term.weight.captured].append(term.weight)
        return {
            position
            for position, blocks in by_position.items()
            if sum(block.area for block in blocks)
            == self.region.captured_rows[position, False].width
            and not any(a.overlaps(b) for a, b in itertools.combinations(blocks, 2))
        }
