"""Compiling and launching a map: a region without states, whose operands are read where they lie.

Its rows are as many first axes of its widest input as all its operators treat separately. For
`x * mask + bias` of shapes [8, 50, 64], [8, 50, 1] and [64], those are 400 rows of 64. For
`elu(x)`, each element is a row, and the kernels take thousands at a time.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from fluidc._kernels import calls
from fluidc.errors import NoCompiledForm
from fluidc.graph_compiler.ir.graph import Graph, Node, Value
from fluidc.graph_compiler.ir.row_form import RowForm
from fluidc.graph_compiler.ops.algebra.row_ops import Key, Row, sink
from fluidc.graph_compiler.ops.algebra.terms import Region
from fluidc.graph_compiler.ops.control.gradients import add_gradients
from fluidc.graph_compiler.ops.control.maps import Results, map_rows
from fluidc.graph_compiler.ops.values import Lod, Shape
from fluidc.graph_compiler.regions.building import forward_body, fuse, numbered, real_dtype, stored
from fluidc.graph_compiler.regions.gradient import RowSweep
from fluidc.graph_compiler.regions.launching import Division, Extent, Launch, RegionFunction, report
from fluidc.graph_compiler.regions.layout import Buffer, Layout, Place
from fluidc.graph_compiler.regions.row_graph import RowGraph
from fluidc.graph_compiler.regions.sums import fold_sums
from fluidc.runtime import arrays
from fluidc.runtime.keys import as_array, key_for, mix, row_keys
from fluidc.runtime.traced import Continuation, Input
from fluidc.runtime.tracing import by_threads, current

# For each operand's element, which also stands for the time that it takes to come from memory.
_PICOSECONDS = 80


@map_rows.compiled_by
class MapCompiler:
    """Runs one `map` node natively."""

    def __init__(self, node: Node) -> None:
        self._node, self._draws = node, node.draws
        inputs = [Input(value.name, value.static_shape) for value in node.inputs["Captured"]]
        self._function = RegionFunction(self._launch, inputs)

    @cached_property
    def _body(self) -> Graph:
        return forward_body(self._node)

    def run(self, captured: list[Any], lods: list[Lod], key: Any) -> Results | None:
        return self._function([*captured, as_array(key) if self._draws else None], [*lods, ()])

    def _launch(self, values: list[Any], lods: list[Any]) -> Results:
        *captured, key = values
        assert current.trace is not None
        dtype, reason = real_dtype(captured, self._body), NoCompiledForm("its inputs have no axes")
        for extent in _possible_rows([array.shape for array in captured]):
            region = Region(dtype, current.trace.dimensions, extent, is_loop=False)
            try:
                compiled = CompiledMap(self._node, self._body, region, captured)
            except NoCompiledForm as error:
                reason = error
            else:
                results, saved = compiled.launch(captured, key)
                return results, compiled.lods_of_results(lods[:-1]), saved
        raise reason


def _possible_rows(shapes: list[Shape]) -> Iterator[Shape]:
    """First axes that might be the rows: the most axes first, and of those, the most rows."""
    rank = max(map(len, shapes))
    for count in range(rank, 0, -1):
        extents: list[Shape] = []
        for shape in shapes:
            if len(shape) == rank and shape[:count] not in extents:
                extents.append(shape[:count])
        yield from sorted(extents, key=math.prod, reverse=True)


class CompiledMap:
    """Raises NoCompiledForm if the body does not treat the region's rows separately."""

    def __init__(self, node: Node, body: Graph, region: Region, operands: list[Any]) -> None:
        captured, recording = node.inputs["Captured"], node.recording
        form = RowForm(region, recording.stopped if recording else ())
        form.capture_all(captured, operands)
        form.add_all(body.nodes)
        self.region, self._form, self._body, self._captured = region, form, body, captured
        self.results = [form.term_of(value).per_row() for value in body.results]
        graph = RowGraph([stored(term.row, "output", i) for i, term in enumerate(self.results)])
        wanted = [i for i, value in enumerate(captured) if recording and value in recording.sources]
        sources = {row: i for (i, _), row in region.captured_rows.items() if i in wanted}
        self.seeded = sorted(recording.seeded) if recording else []
        sweep = RowSweep(graph.operations(), sources, region)
        fuse(graph, sweep.reached_from(self.results[position].row for position in self.seeded))
        self.forward = Layout(graph, region)
        self.backward = self._differentiate(graph, sources) if recording else None

    def _differentiate(self, forward: RowGraph, sources: dict[Row, int]) -> Layout:
        """The backward program reads the results, and computes the rest of the chain again."""
        forward_ops, rows = forward.operations(), [term.row for term in self.results]
        sweep = RowSweep(forward_ops, sources, self.region)
        for position in self.seeded:
            sweep.seed(
                rows[position],
                Row(rows[position].width, key=Key("d_output", position), is_own=True),
            )
        sweep.run()
        places = {
            row: Place(Buffer(calls.SEQUENCE, row.width, Key("output", position)), 0)
            for position, row in enumerate(rows)
            if row.maker
        }
        graph = RowGraph(given=places)
        # The captured values that get a gradient for each row; and those that get a result's own.
        self.own_gradients: list[int] = []
        self.passed_on: dict[int, Key] = {}
        for row, position in sources.items():
            if (total := sweep.total(row)) is None:
                continue
            if not row.is_own:
                target = Row(row.width, key=Key("d_captured", position))
                graph.sinks.append(sink("add_to", total, target=target))
            elif total.key:
                self.passed_on[position] = total.key
            else:
                self.own_gradients.append(position)
                graph.sinks.append(stored(total, "d_own", position))
        fold_sums(graph, fixed=set(forward_ops))
        return Layout(graph, self.region, given=places)

    def lods_of_results(self, given: list[Lod]) -> list[Lod]:
        """An operator that computes its LoD keeps that of its input, unless it changes the rows."""
        lods = dict(zip(self._captured, given, strict=True))
        for node in self._body.nodes:
            for slot, values in node.outputs.items():
                sources = node.inputs.get(node.op.lod_source(slot) or "")
                for value in values:
                    lod = lods.get(sources[0], ()) if sources else ()
                    if sources and lod and slot not in node.op.lod:
                        lod = lod if self._rows_of(value) == self._rows_of(sources[0]) else ()
                    lods[value] = lod
        return [lods[value] for value in self._body.results]

    def _rows_of(self, value: Value) -> int:
        return self.region.actual(self._form.term_of(value).shape[0])

    def add_task(self, layout: Layout, given: dict[Any, Any]) -> Launch:
        rows = math.prod(self.region.extent or ())
        parts = by_threads("parts", rows, _PICOSECONDS * layout.elements())
        launch = Launch(layout, given, Extent(rows, rows, 0), Division(parts))
        launch.add_task("map")
        return launch

    def launch(self, captured: list[Any], key: Any) -> tuple[list[Any], Continuation | None]:
        region = self.region
        assert region.extent is not None
        shapes = [tuple(map(region.actual, term.shape)) for term in self.results]
        outputs = [arrays.empty(shape, region.dtype) for shape in shapes]
        given = numbered("captured", captured) | numbered("output", outputs)
        for stream, (seed, width) in region.streams.items():
            first, *others = region.extent
            keys = row_keys(key_for(mix(key, stream), seed), first, math.prod(others), width)
            given[Key("keys", stream)] = keys.view(region.dtype)
        self.add_task(self.forward, given)
        report(self.forward, self.backward)
        results = [
            arrays.converted(x, term.dtype) for x, term in zip(outputs, self.results, strict=True)
        ]
        if self.backward is None:
            return results, None
        read = {buffer.key for buffer in self.backward.buffers}
        kept = {key: array for key, array in given.items() if key in read}
        return results, _Gradient(self, kept, [array.shape for array in captured], shapes)


class _Gradient(Continuation):
    """From the gradients of a map's results to those of its captured values."""

    def __init__(
        self,
        compiled: CompiledMap,
        kept: dict[Key, Any],
        shapes: list[Shape],
        result_shapes: list[Shape],
    ) -> None:
        self._compiled, self._kept = compiled, kept
        self._shapes, self._result_shapes = shapes, result_shapes

    def held(self) -> list[Any]:
        return list(self._kept.values())

    def resume(self, values: list[Any], lods: list[Any]) -> list[Any]:
        compiled, shapes, given = self._compiled, self._shapes, dict(self._kept)
        dtype = compiled.region.dtype
        for position in compiled.seeded:
            seed = values[position]
            given["d_output", position] = (
                arrays.zeros(self._result_shapes[position], dtype) if seed is None else seed
            )
        found: list[Any] = [None] * len(shapes)
        for position, key in compiled.passed_on.items():
            found[position] = arrays.reshaped(given[key], shapes[position])
        for position in compiled.own_gradients:
            found[position] = given["d_own", position] = arrays.empty(shapes[position], dtype)
        if compiled.backward and compiled.backward.calls:
            launch = compiled.add_task(compiled.backward, given)
            for position, total in launch.shared_gradients().items():
                found[position] = add_gradients(found[position], total.reshape(shapes[position]))
        return found
