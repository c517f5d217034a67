"""Compiling and running a map: a region without states, whose operands are read where they lie.

Its rows are as many first axes of its widest input as all its operators treat separately. For
`x * mask + bias` of shapes [8, 50, 64], [8, 50, 1] and [64], those are 400 rows of 64. For
`elu(x)`, each element is a row, and the kernels take thousands at a time.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from fluidc._kernels import dense, loop
from fluidc.errors import NoCompiledForm
from fluidc.graph_compiler.ir.graph import Graph, Node
from fluidc.graph_compiler.ir.row_form import RowForm
from fluidc.graph_compiler.ops.algebra.steps import Row, sink
from fluidc.graph_compiler.ops.algebra.terms import Region
from fluidc.graph_compiler.ops.control.control_flow import Body, Recording
from fluidc.graph_compiler.ops.control.gradients import add_gradients
from fluidc.graph_compiler.ops.entropy import key_for, mix
from fluidc.graph_compiler.ops.values import Array, Shape
from fluidc.graph_compiler.regions import variants
from fluidc.graph_compiler.regions.gates import fuse_gates
from fluidc.graph_compiler.regions.gradient import RowSweep
from fluidc.graph_compiler.regions.layout import Buffer, Layout, Place
from fluidc.graph_compiler.regions.step_graph import StepGraph
from fluidc.graph_compiler.regions.sums import fold_sums
from fluidc.graph_compiler.regions.variants import Argument, Variants, numbered, stored
from fluidc.runtime.dimensions import Dimensions


class MapCompiler:
    """Compiles one `map` node's body when it first meets arrays that no compiled form fits."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self.variants = Variants(node.inputs["Captured"], self._compile)

    def run(self, captured: list[Any], entropy: int) -> tuple[list[Array], _Run | None] | None:
        compiled, sizes = self.variants.find(captured)
        return None if isinstance(compiled, str) else compiled.run(captured, sizes, entropy)

    def _compile(self, dimensions: Dimensions, arguments: list[Argument]) -> CompiledMap:
        body = variants.forward_body(self._node)
        dtype = variants.real_dtype(arguments, body)
        reason = NoCompiledForm("its inputs have no axes")
        for extent in _possible_rows([argument.shape for argument in arguments]):
            try:
                region = Region(dtype, dimensions, extent, is_loop=False)
                return CompiledMap(self._node, body, region, arguments)
            except NoCompiledForm as error:
                reason = error
        raise reason


def _possible_rows(shapes: list[Shape]) -> Iterator[Shape]:
    """First axes that might be the rows: the most axes first, and of those, the most rows."""
    rank = max(map(len, shapes))
    for count in range(rank, 0, -1):
        tried: list[Shape] = []
        extents = [shape[:count] for shape in shapes if len(shape) == rank]
        for extent in sorted(extents, key=math.prod, reverse=True):
            if extent not in tried:
                tried.append(extent)
                yield extent


class CompiledMap:
    """Raises NoCompiledForm if the body does not treat the region's rows separately."""

    def __init__(self, node: Node, body: Graph, region: Region, arguments: list[Argument]) -> None:
        assert region.extent is not None
        captured, recording, dimensions = node.inputs["Captured"], node.recording, region.dimensions
        form = RowForm(region, recording.stopped if recording else ())
        for position, (value, argument) in enumerate(zip(captured, arguments, strict=True)):
            form.capture(value, position, *argument)
        for inner in body.nodes:
            form.add(inner)
        results = [form.term_of(value).per_row() for value in body.results]
        self.rows = [term.row for term in results]
        graph = StepGraph([stored(row, "output", i) for i, row in enumerate(self.rows)])
        wanted = [i for i, value in enumerate(captured) if recording and value in recording.sources]
        sources = {row: i for (i, _), row in region.captured_rows.items() if i in wanted}
        seeded = sorted(recording.seeded) if recording else []
        sweep = RowSweep(graph.operations(), sources, region)
        fuse_gates(graph, sweep.reached_from(self.rows[position] for position in seeded))
        fold_sums(graph)

        self.region, self.dtype, self.count = region, region.dtype, len(captured)
        self.extent = dimensions.positions(region.extent)
        self.outputs = [
            (dimensions.positions(tuple(map(region.actual, term.shape))), term.dtype)
            for term in results
        ]
        self.streams = [
            (stream, seed, dimensions.position(width))
            for stream, (seed, width) in region.streams.items()
        ]
        self.keys = numbered(captured=len(captured), output=len(results))
        self.keys += [("keys", stream) for stream in region.streams]
        self.forward_layout = Layout(graph, region)
        self.forward = variants.binding(self.forward_layout, self.keys)
        self.backward_layout: Layout | None = None
        if recording:
            self._differentiate(graph, sources, recording)
        self.converted = variants.converted(self.forward_layout, arguments)

    def _differentiate(
        self, forward: StepGraph, sources: dict[Row, int], recording: Recording
    ) -> None:
        """The backward program reads the results, and computes the rest of the chain again."""
        region, forward_steps = self.region, forward.operations()
        self.seeded = sorted(recording.seeded)
        sweep = RowSweep(forward_steps, sources, region)
        for position in self.seeded:
            row = self.rows[position]
            sweep.seed(row, Row(row.width, key=("d_output", position), is_own=True))
        sweep.run()
        places = {
            row: Place(Buffer(loop.SEQUENCE, row.width, ("output", position)), 0)
            for position, row in enumerate(self.rows)
            if row.maker
        }
        graph = StepGraph(given=places)
        # The captured values that get a gradient for each row, and the results that pass theirs on.
        self.own_gradients: list[int] = []
        self.passed_on: list[tuple[int, int]] = []
        for row, position in sources.items():
            if (total := sweep.total(row)) is None:
                continue
            if not row.is_own:
                target = Row(row.width, key=("d_captured", position))
                graph.sinks.append(sink("add_to", total, target=target))
            elif total.key:
                self.passed_on.append((position, self.seeded.index(total.key[1])))
            else:
                self.own_gradients.append(position)
                graph.sinks.append(stored(total, "d_own", position))
        fold_sums(graph, fixed=set(forward_steps))
        self.backward_layout = layout = Layout(graph, region, given=places)
        keys = [*self.keys, *(("d_output", position) for position in self.seeded)]
        keys += [("d_own", position) for position in self.own_gradients]
        self.backward = variants.binding(layout, keys, backward=True) if layout.calls else None
        self.shared_sums = variants.shared_sums(layout)
        read = variants.keys_read(layout)
        self.is_needed_later = [key in read for key in self.keys]

    def run(
        self, captured: list[Array], sizes: list[int], entropy: int
    ) -> tuple[list[Array], _Run | None] | None:
        given: list[Any] = captured[:]
        if self.converted and not variants.convert(given, self.converted, self.dtype):
            return None
        rows = math.prod([sizes[position] for position in self.extent])
        outputs = [np.empty([sizes[p] for p in shape], self.dtype) for shape, _ in self.outputs]
        given += outputs
        for stream, seed, width in self.streams:
            key, first = key_for(mix(entropy, stream), seed), sizes[self.extent[0]]
            keys = dense.dropout_keys(key, first, rows // first, sizes[width])
            given.append(keys.view(self.dtype))
        self.forward.run_map(rows, sizes, given)
        for position, (_, dtype) in enumerate(self.outputs):
            if dtype != self.dtype:
                outputs[position] = outputs[position].astype(dtype)
        if self.backward_layout is None:
            return outputs, None
        kept = [
            a if is_needed else None
            for a, is_needed in zip(given, self.is_needed_later, strict=True)
        ]
        return outputs, _Run(self, rows, sizes, kept, [array.shape for array in captured])


class _Run(NamedTuple):
    """What one forward run left for its gradient."""

    compiled: CompiledMap
    rows: int
    sizes: list[int]
    given: list[Array | None]
    shapes: list[Shape]

    def backward(self, d_out: list[Array | None], reverse: Body) -> list[Any]:
        compiled, dtype = self.compiled, self.compiled.dtype
        seeds = []
        for position in compiled.seeded:
            seed, (shape, _) = d_out[position], compiled.outputs[position]
            seeds.append(np.zeros([self.sizes[p] for p in shape], dtype) if seed is None else seed)
        found: list[Any] = [None] * compiled.count
        for position, seed_number in compiled.passed_on:
            found[position] = seeds[seed_number].reshape(self.shapes[position])
        if compiled.backward is None:
            return found
        for position in compiled.own_gradients:
            found[position] = np.empty(self.shapes[position], dtype)
        given = [*self.given, *seeds, *(found[position] for position in compiled.own_gradients)]
        arrays = compiled.backward.run_map(self.rows, self.sizes, given)
        for buffer, position in compiled.shared_sums:
            total = variants.summed_over_threads(arrays[buffer], self.shapes[position], dtype)
            found[position] = add_gradients(found[position], total)
        return found
