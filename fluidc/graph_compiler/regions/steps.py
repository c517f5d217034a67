"""Compiling and running a map that has products: the step of a loop, taken once."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fluidc._kernels.shortcuts import SameShapes
from fluidc.errors import NoCompiledForm
from fluidc.graph_compiler.ir.graph import Graph, Node
from fluidc.graph_compiler.ir.row_form import RowForm
from fluidc.graph_compiler.ops.algebra.terms import Region
from fluidc.graph_compiler.ops.control.control_flow import Body
from fluidc.graph_compiler.ops.control.maps import MapRun
from fluidc.graph_compiler.ops.control.walks import Gradients, Operands, Results, Settings
from fluidc.graph_compiler.ops.values import Array, Shape
from fluidc.graph_compiler.regions import variants
from fluidc.graph_compiler.regions.division import Divider
from fluidc.graph_compiler.regions.gates import fuse_gates
from fluidc.graph_compiler.regions.layout import Layout
from fluidc.graph_compiler.regions.loop_runs import Batch, CompiledLoop, LoopRun
from fluidc.graph_compiler.regions.loop_step import LoopStep, Signature
from fluidc.graph_compiler.regions.step_graph import StepGraph
from fluidc.graph_compiler.regions.sums import fold_sums
from fluidc.graph_compiler.regions.variants import Argument, Variants, numbered, stored
from fluidc.runtime.dimensions import Dimensions

# Beyond this many elements in its row kernels, the separate operators lose little to Python, and
# they split each call over the threads.
_MOST_ELEMENTS = 1 << 22
# Rows copy windows and transposes an element at a time, which the operators do not.
_STRIDED_COST = 48
_ONE_STEP = Settings("batch_major", False, False, (), 0, False, False)


class StepCompiler:
    """Compiles one `map` node's body when it first meets arrays that no compiled form fits."""

    def __init__(self, node: Node) -> None:
        self._node, captured = node, node.inputs["Captured"]
        self._leader = captured.index(min(captured, key=lambda v: (v.shape[0] >= 0, v.in_scope)))
        self.variants = Variants(captured, self._compile)
        # A stream has the same shapes in every step.
        self._latest: tuple[SameShapes, Any] = SameShapes([], []), None

    def run(self, captured: list[Any], entropy: int) -> tuple[list[Array], MapRun | None] | None:
        same, repeat = self._latest
        if (outputs := same.new_outputs(captured)) is not None:
            repeat(captured + outputs)
            return outputs, None
        compiled, sizes = self.variants.find(captured)
        if isinstance(compiled, str):
            return None
        results = compiled.run(captured, sizes)
        if results and isinstance(compiled, ForwardStep) and compiled.has_only_floats:
            self._latest = SameShapes(captured, results[0]), compiled.launcher(sizes)
        return results

    def _compile(
        self, dimensions: Dimensions, arguments: list[Argument]
    ) -> ForwardStep | TrainedStep:
        node, body = self._node, variants.forward_body(self._node)
        dtype, rows = variants.real_dtype(arguments, body), arguments[self._leader].shape[0]
        if node.recording:
            return TrainedStep(node, body, Region(dtype, dimensions, (rows,), True), arguments)

        def compile(extent: Shape, arguments: list[Argument]) -> ForwardStep:
            return ForwardStep(node, body, Region(dtype, dimensions, extent, False), arguments)

        return variants.by_rows_or_whole(rows, arguments, compile)


def _refuse_if_large(layout: Layout) -> None:
    assert layout.region.extent is not None
    strided = sum(math.prod(call.grid) for call in layout.calls if call.kernel == "copy_strided")
    elements = layout.elements() + _STRIDED_COST * strided
    if math.prod(layout.region.extent) * elements > _MOST_ELEMENTS:
        raise NoCompiledForm("it is large enough to run well without")


class ForwardStep:
    def __init__(self, node: Node, body: Graph, region: Region, arguments: list[Argument]) -> None:
        assert region.extent is not None
        form, dimensions = RowForm(region), region.dimensions
        for position, (value, argument) in enumerate(
            zip(node.inputs["Captured"], arguments, strict=True)
        ):
            form.capture(value, position, *argument)
        for inner in body.nodes:
            form.add(inner)
        results = [t if t.has_rows else t.per_row() for t in map(form.term_of, body.results)]
        graph = StepGraph([stored(term.row, "output", i) for i, term in enumerate(results)])
        fuse_gates(graph, ())
        fold_sums(graph)
        self.forward, self.backward = Layout(graph, region), None
        if not node.attrs["at_any_size"]:
            _refuse_if_large(self.forward)
        self._binding = variants.binding(
            self.forward, numbered(captured=len(arguments), output=len(results))
        )
        self._dtype, self._rows = region.dtype, dimensions.position(math.prod(region.extent))
        self._divider = Divider(region.dtype.itemsize, self.forward.work(), steps=1)
        self._shapes = [dimensions.positions(tuple(map(region.actual, t.shape))) for t in results]
        self._to_floats = variants.converted(self.forward, arguments)
        self._from_floats = [(i, t.dtype) for i, t in enumerate(results) if t.dtype != region.dtype]
        self.has_only_floats = not (self._to_floats or self._from_floats)

    def launcher(self, sizes: list[int]) -> Callable[[list[Array]], object]:
        """Takes the captured arrays, followed by those for the results."""
        rows = sizes[self._rows]
        division, _ = self._divider.division(rows, sizes)
        return functools.partial(self._binding.repeat, rows, division, sizes)

    def run(self, captured: list[Any], sizes: list[int]) -> tuple[list[Array], None] | None:
        dtype = self._dtype
        outputs = [np.empty([sizes[p] for p in shape], dtype) for shape in self._shapes]
        given = captured + outputs
        if self._to_floats and not variants.convert(given, self._to_floats, dtype):
            return None
        self.launcher(sizes)(given)
        for position, own_dtype in self._from_floats:
            outputs[position] = outputs[position].astype(own_dtype)
        return outputs, None


class TrainedStep:
    """A recurrence of length 1, with no inputs and no states, which brings its gradient."""

    def __init__(self, node: Node, body: Graph, region: Region, arguments: list[Argument]) -> None:
        assert region.extent is not None
        step = LoopStep(node, body, region, Signature([], [], [], arguments, is_masked=False))
        self.forward, self.backward = step.forward, step.backward
        _refuse_if_large(self.forward)
        self._loop, self._rows = CompiledLoop(step), region.dimensions.position(region.extent[0])

    def run(self, captured: list[Any], sizes: list[int]) -> tuple[list[Array], MapRun] | None:
        rows = sizes[self._rows]
        run = LoopRun(self._loop, Batch(rows, 1, (rows, 1), 0), sizes, _ONE_STEP, False)
        try:
            results = run.forward(Operands([], [], [], [], [], [], None, [], captured, []), 0)
        except NoCompiledForm:
            return None
        assert isinstance(results, Results)
        return [output[:, 0] for output in results.outputs], _Run(run)


class _Run(NamedTuple):
    run: LoopRun

    def backward(self, d_out: list[Array | None], reverse: Body) -> list[Any]:
        gradients = self.run.backward([None if d is None else d[:, None] for d in d_out], [])
        assert isinstance(gradients, Gradients)
        return gradients.captured
