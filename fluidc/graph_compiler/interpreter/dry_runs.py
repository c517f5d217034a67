"""Tracing each node of a graph on stand-ins, to tell how it would run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fluidc.errors import NoCompiledForm
from fluidc.graph_compiler.dtypes import NUMPY_DTYPES, VarType
from fluidc.graph_compiler.interpreter.compiled_graphs import CompiledGraph
from fluidc.graph_compiler.interpreter.example_sizes import ExampleSizes
from fluidc.graph_compiler.interpreter.invocations import Frame
from fluidc.graph_compiler.interpreter.native_nodes import trace_node
from fluidc.graph_compiler.interpreter.schedules import Entry
from fluidc.graph_compiler.ir.graph import Graph, Node, Value
from fluidc.graph_compiler.ops.control.maps import map_rows
from fluidc.graph_compiler.ops.control.whiles import while_loop
from fluidc.graph_compiler.ops.values import Item
from fluidc.graph_compiler.options import Options
from fluidc.graph_compiler.regions.layout import Layout
from fluidc.graph_compiler.regions.whiles import WhileCompiler
from fluidc.runtime.dimensions import Dimensions
from fluidc.runtime.traced import Input, stand_in_for
from fluidc.runtime.tracing import NotYetComputed, Trace, tracing_into


class Finding(NamedTuple):
    # Why Python runs the node; empty if it does not.
    reason: str
    # For a region: what it is compiled to, forward and backward; or else why it is not.
    layouts: Sequence[Layout | None]
    obstacle: str
    # See `Trace.products`.
    products: Sequence[tuple[int, int, str]]


def dry_run(graph: Graph, options: Options, given: Mapping[Value, Item]) -> dict[Node, Finding]:
    """It has the nodes of the graph, and those of each body that runs node by node.

    The params that are not `given` get the shapes of their types.
    """
    run = _DryRun(options, given)
    with tracing_into(run.trace):
        run.visit(graph, [])
    return run.findings


class _DryRun:
    def __init__(self, options: Options, given: Mapping[Value, Item]) -> None:
        self._options, self._given, self._sizes = options, given, ExampleSizes()
        for value, item in given.items():
            self._sizes.note(value, item.array)
        self.trace = Trace(Dimensions())
        self.findings: dict[Node, Finding] = {}

    def visit(self, graph: Graph, captured: list[Value]) -> None:
        compiled, frame = CompiledGraph(graph, self._options, captured), Frame(0)
        for value in compiled.schedule.params:
            self._stand_in(frame, value, compiled.input_for(value).is_frozen)
        for entry in compiled.schedule.entries:
            node, trace, reason = entry.node, self.trace, ""
            trace.layouts, trace.obstacle, trace.products = (), "", []
            self._note_inputs(node, frame)
            try:
                self._trace(entry, frame)
            except NoCompiledForm as error:
                reason = "" if isinstance(error, NotYetComputed) else str(error)
                if node.is_compiled and not node.op.native and not node.is_gradient:
                    self._trace_while(node, frame)
                for value in node.writes:
                    self._stand_in(frame, value)
            finding = Finding(reason, trace.layouts, trace.obstacle, trace.products)
            self.findings[node] = finding
            is_general = not (node.is_compiled and finding.layouts)
            if is_general and not node.is_gradient and node.op is not map_rows:
                for body in node.bodies:
                    self.visit(body, node.inputs["Captured"])

    def _note_inputs(self, node: Node, frame: Frame) -> None:
        """What a `While` carries is taken to keep its first sizes."""
        for value in node.reads:
            self._sizes.note(value, frame.values.get(value))
        if node.op is while_loop:
            for position, first in enumerate(node.inputs["Carried"]):
                for value in (node.bodies[0].params[position], node.outputs["Out"][position]):
                    self._sizes.note(value, frame.values.get(first))

    def _trace(self, entry: Entry, frame: Frame) -> None:
        try:
            trace_node(entry, frame, self.trace)
        except NotYetComputed:
            # A run goes on with another native call, to which these are given.
            for value in entry.node.inputs.get("Captured", ()):
                self._stand_in(frame, value, value.is_fixed)
            trace_node(entry, frame, self.trace)

    def _trace_while(self, node: Node, frame: Frame) -> None:
        if any(frame.lods[value] for value in node.reads):
            self.trace.obstacle = "it works on sequences (LoD)"
            return
        carried, captured = (
            [frame.values[v] for v in node.inputs[s]] for s in ("Carried", "Captured")
        )
        WhileCompiler(node).stretch(carried, captured, 0, 0)

    def _stand_in(self, frame: Frame, value: Value, is_frozen: bool = False) -> None:
        shape = self._sizes.shape_of(value) or (1,)
        # Its pages are never touched.
        array = (
            np.zeros(shape, NUMPY_DTYPES[value.dtype])
            if value.is_tensor and value.static_shape
            else ()
        )
        if value.dtype == VarType.BOOL and shape == (1,):
            # With no condition true, the result of a `case` would have no value.
            array = np.ones(shape, bool)
        array, lod = self._given.get(value, (array, [np.arange(shape[0] + 1)] * value.lod_level))
        expected = Input(value.name, value.static_shape, is_frozen=is_frozen)
        frame.values[value] = stand_in_for(self.trace, expected, array)[1]
        levels = Input(f"{value.name}.lod")
        frame.lods[value] = tuple(stand_in_for(self.trace, levels, offsets)[1] for offsets in lod)
