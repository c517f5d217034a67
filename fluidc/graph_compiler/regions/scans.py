"""Launching a compiled `scan`, and later its gradient."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fluidc._kernels import calls
from fluidc.errors import NoCompiledForm
from fluidc.graph_compiler.ir.graph import Graph, Node
from fluidc.graph_compiler.ir.row_form import obstacle
from fluidc.graph_compiler.ops.algebra.row_ops import Key
from fluidc.graph_compiler.ops.algebra.terms import Region
from fluidc.graph_compiler.ops.control.gradients import add_gradients
from fluidc.graph_compiler.ops.control.scan import scan
from fluidc.graph_compiler.ops.control.walks import Gradients, Operands, Results, Settings
from fluidc.graph_compiler.regions.batches import Batch, TokenOrder, batch_of
from fluidc.graph_compiler.regions.branches import decide
from fluidc.graph_compiler.regions.building import check_tensors, forward_body, numbered
from fluidc.graph_compiler.regions.launching import Launch, RegionFunction, division_of, report
from fluidc.graph_compiler.regions.layout import Layout
from fluidc.graph_compiler.regions.scan_step import Argument, LoopOperands, ScanStep
from fluidc.graph_compiler.regions.weight_gradients import weight_gradients
from fluidc.runtime import arrays, keys
from fluidc.runtime.dimensions import frozen
from fluidc.runtime.traced import Continuation, Input
from fluidc.runtime.tracing import Task, current

_SLOTS = ("Inputs", "InitialStates", "StaticInputs", "Captured")
# The counters of two parts lie this many integers apart, in cache lines of their own.
_COUNTER_SPACING = 16


@scan.compiled_by
class ScanCompiler:
    """Runs one `scan` node natively."""

    def __init__(self, node: Node) -> None:
        self._node, self._draws = node, node.draws
        self._settings = Settings(**{field: node.attrs[field] for field in Settings._fields})
        groups = [node.inputs.get(slot, []) for slot in _SLOTS]
        self._edges = [0, *itertools.accumulate(map(len, groups))]
        inputs = [
            Input(v.name, v.static_shape, is_frozen=v.is_fixed) for group in groups for v in group
        ]
        self._function = RegionFunction(self._launch, inputs)

    @property
    def obstacle(self) -> str:
        return self._function.obstacle

    def run(self, operands: Operands, key: Any) -> Results | None:
        if current.trace is not None:
            # If a task computes a condition, the trace ends here, and goes on once that has run.
            decide(self._node, operands.captured)
        values = [*operands.inputs, *operands.states, *operands.statics, *operands.captured]
        lods = [*operands.input_lods, *operands.state_lods, *operands.static_lods]
        values += operands.lengths, keys.as_array(key) if self._draws else None
        return self._function(values, lods + [()] * (len(values) - len(lods)))

    def _launch(self, values: list[Any], lods: list[Any]) -> Results:
        if self._node.inputs.get("Carried"):
            raise NoCompiledForm("it overwrites a variable from outside the loop")
        *tensors, lengths, key = values
        body = forward_body(self._node, tensors[self._edges[-2] :])
        if reason := obstacle(body.nodes):
            raise NoCompiledForm(reason)
        check_tensors(tensors)
        groups = [slice(*edges) for edges in itertools.pairwise(self._edges)]
        inputs, states, statics, captured = ([*map(arrays.deferred, tensors[g])] for g in groups)
        input_lods, state_lods, static_lods, _ = (lods[group] for group in groups)
        operands = Operands(
            inputs, input_lods, states, state_lods, statics, static_lods, lengths, [], captured, []
        )
        batch = batch_of(operands, self._settings)
        step = self._compile(body, operands, batch)
        if step.backward:
            step.backward.weight_products = len(step.weight_terms)
        report(step.forward, step.backward)
        return _ScanRun(self._node, step, batch, operands, key).results

    def _compile(self, body: Graph, operands: Operands, batch: Batch) -> ScanStep:
        inputs, states, statics = operands.inputs, operands.states, operands.statics
        dtypes = [array.dtype for array in states + inputs + statics]
        dtype = next((dtype for dtype in dtypes if dtype.kind == "f"), dtypes[0])
        if dtype.char not in "fd":
            raise NoCompiledForm(f"it computes in {dtype}")
        if any(state.dtype != dtype for state in states):
            raise NoCompiledForm("its states differ in dtype")
        if batch.size < 1 or any(array.shape[:1] != (batch.size,) for array in states + statics):
            raise NoCompiledForm("its states differ in batch size")
        axes = len(batch.leading)
        if any(array.shape[:axes] != batch.leading for array in inputs):
            raise NoCompiledForm("its inputs differ in batch size or in length")
        signature = LoopOperands(
            inputs=[Argument(array.shape[axes:], array.dtype) for array in inputs],
            states=[Argument(array.shape[1:], array.dtype) for array in states],
            statics=[Argument(array.shape[1:], array.dtype) for array in statics],
            captured=operands.captured,
            is_masked=batch.masked_lengths is not None,
        )
        assert current.trace is not None
        extent = (batch.size,) if batch.is_padded else None
        region = Region(dtype, current.trace.dimensions, extent, is_loop=True)
        return ScanStep(self._node, body, region, signature)


class _Leader(NamedTuple):
    """A loop whose results another can read as they appear."""

    task: Task
    order: TokenOrder
    is_backward: bool
    progress: Any
    outer_results: list[Any]


def _place_of(array: Any) -> object:
    return (
        None
        if array is None
        else (array.buffer, *map(frozen, (array.offset, *array.shape, *array.strides)))
    )


class _ScanRun(Continuation):
    """Launches the forward loop. It is resumed with the gradients of its outputs and final
    states.
    """

    def __init__(
        self, node: Node, step: ScanStep, batch: Batch, operands: Operands, key: Any
    ) -> None:
        self._node, self._step, self._batch = node, step, batch
        self._order = order = self._token_order()
        dtype, states = step.region.dtype, list(operands.states)
        for index in node.attrs["presorted"]:
            states[index] = order.from_longest_first(states[index])
        outputs = [batch.new_tokens(term.shape[1:], dtype) for term in step.outputs]
        self._given = self._unchanging_arrays(operands)
        given = self._given | numbered("state", list(map(order.working_copy, states)))
        given |= numbered("input", list(map(batch.as_outer, operands.inputs)))
        given |= numbered("output", list(map(batch.as_outer, outputs)))
        if batch.masked_lengths is not None:
            given["mask", 0] = batch.mask()
        for stream, (seed, _) in step.region.streams.items():
            given["keys", stream] = order.dropout_keys(key, stream, seed).view(dtype)
        launch = self._add_task(step.forward, given, is_backward=False)

        finals = (
            self._states_after(launch, "state", states)
            if batch.is_padded or not batch.lod
            else states
        )
        outputs = [
            arrays.converted(x, term.dtype) for x, term in zip(outputs, step.outputs, strict=True)
        ]
        saved = self if step.backward else None
        self.results = Results(outputs, [batch.lod] * len(outputs), finals, [], saved)
        self._shapes = {
            role: [array.shape for array in group]
            for role, group in (
                ("input", operands.inputs),
                ("state", states),
                ("static", operands.statics),
                ("captured", operands.captured),
                ("output", outputs),
            )
        }
        if step.backward:
            read: set[Any] = {b if b in self._given else b.key for b in step.backward.buffers}
            read |= {("captured", weight.captured) for weight in step.backward.weights}
            self._given = {key: array for key, array in self._given.items() if key in read}
            kept = (buffer for buffer in step.backward.buffers if buffer.kind == calls.TOKEN)
            self._given |= {
                buffer: launch.matrices[buffer] for buffer in kept if buffer in launch.matrices
            }

    def held(self) -> list[Any]:
        return [*self._given.values(), *self._order.tensors]

    def _token_order(self) -> TokenOrder:
        """Stacked layers share one, so that each part of a layer needs only one part of the
        last.
        """
        node, batch, trace = self._node, self._batch, current.trace
        assert trace is not None
        sizes = map(frozen, (batch.size, batch.steps))
        key = "order", batch.layout, node.attrs["reverse"], _place_of(batch.ends), *sizes
        if node.group is None or not node.group.is_stacked or (key, node.group) not in trace.shared:
            loops, is_stacked = (
                (node.group.size, node.group.is_stacked) if node.group else (1, False)
            )
            division = division_of(self._step.forward, batch.extent, loops, is_stacked)
            trace.shared[key, node.group] = TokenOrder(batch, division, node.attrs["reverse"])
        return trace.shared[key, node.group]

    def _unchanging_arrays(self, operands: Operands) -> dict[Any, Any]:
        """A tensor with a row for each sequence is given in the loop's order, by its buffer."""
        given: dict[Any, Any] = numbered("captured", operands.captured)
        given |= numbered("static", operands.statics)
        ordered: dict[Any, Any] = {}
        for layout in filter(None, (self._step.forward, self._step.backward)):
            for buffer in layout.buffers:
                if buffer.kind == calls.SEQUENCE and buffer.key in given:
                    if buffer.key not in ordered:
                        rows = given[buffer.key].reshape((self._batch.size, buffer.width))
                        ordered[buffer.key] = self._order.in_loop_order(rows)
                    given[buffer] = ordered[buffer.key]
        return given

    def _add_task(self, layout: Layout, given: dict[Any, Any], is_backward: bool) -> Launch:
        order, trace, group = self._order, current.trace, self._node.group
        assert trace is not None
        launch = Launch(layout, given, self._batch.extent, order.division)
        leader = self._leader_of(launch, is_backward)
        progress = None
        if group is not None and group.is_stacked:
            progress = arrays.zeros((order.division.parts, _COUNTER_SPACING), np.int64)
        task = launch.add_task(
            "scan",
            extras=[order.table, progress, None if leader is None else leader.progress],
            written_extras=[] if progress is None else [progress],
            is_backward=is_backward,
            is_loop=True,
            follows=None if leader is None else leader.task,
        )
        if progress is not None:
            written = [buffer for buffer in layout.written_buffers() if buffer.kind == calls.OUTER]
            results = [_place_of(launch.matrices[buffer]) for buffer in written]
            trace.shared["leader", group] = _Leader(task, order, is_backward, progress, results)
        return launch

    def _leader_of(self, launch: Launch, is_backward: bool) -> _Leader | None:
        """The last loop of its stack, if this one reads that one's results token by token only."""
        assert current.trace is not None
        leader = current.trace.shared.get(("leader", self._node.group))
        if leader is None or leader.order is not self._order or leader.is_backward != is_backward:
            return None
        written = {view.buffer for view in leader.task.outputs}
        for buffer, matrix in launch.matrices.items():
            is_followed = (
                buffer.kind == calls.OUTER
                and _place_of(arrays.deferred(matrix)) in leader.outer_results
            )
            if arrays.deferred(matrix).buffer in written and not is_followed:
                return None
        return None if any(factor.data.buffer in written for factor in launch.factors) else leader

    def _states_after(self, launch: Launch, role: str, before: Sequence[Any]) -> list[Any]:
        after = []
        for index, start in enumerate(before):
            rows = launch.by_key(Key(role, index))
            after.append(
                start if rows is None else self._order.in_given_order(rows).reshape(start.shape)
            )
        return after

    def _seeds(self, given: Sequence[Any], role: str, seeded: Sequence[int]) -> list[Any]:
        """With zeros for the results that must have a gradient, and have none in this run."""
        seeds = [None if seed is None else arrays.deferred(seed) for seed in given]
        for index in seeded:
            if seeds[index] is None:
                shape, leading = (
                    self._shapes[role][index],
                    len(self._batch.leading) if role == "output" else 1,
                )
                seeds[index] = arrays.zeros(shape[leading:], self._step.region.dtype).broadcast_to(
                    shape
                )
        return seeds

    def resume(self, values: list[Any], lods: list[Any]) -> Gradients:
        step, batch, order, shapes = self._step, self._batch, self._order, self._shapes
        assert step.backward is not None
        d_outputs = self._seeds(values[: len(step.outputs)], "output", step.seeded_outputs)
        d_states = self._seeds(values[len(step.outputs) :], "state", step.seeded_states)
        wanted = {buffer.key for buffer in step.backward.buffers}
        given = dict(self._given)
        d_inputs: list[Any] = []
        for index, shape in enumerate(shapes["input"]):
            d_inputs.append(None)
            if Key("d_input", index) in wanted:
                d_inputs[index] = batch.new_tokens(shape[len(batch.leading) :], step.region.dtype)
                given["d_input", index] = batch.as_outer(d_inputs[index])
        for index in step.seeded_outputs:
            given["d_output", index] = batch.as_outer(d_outputs[index])
        for index in step.seeded_states:
            given["d_state", index] = order.working_copy(d_states[index])
        launch = self._add_task(step.backward, given, is_backward=True)

        d_states = self._states_after(launch, "d_state", d_states)
        for index in self._node.attrs["presorted"]:
            if d_states[index] is not None:
                d_states[index] = order.longest_first(d_states[index])
        d_statics = self._own_sums(launch, "static")
        d_captured = self._own_sums(launch, "captured")
        for index, total in launch.shared_gradients().items():
            d_captured[index] = add_gradients(
                d_captured[index], total.reshape(shapes["captured"][index])
            )
        count = order.token_count if batch.skips_tokens else None
        d_captured = weight_gradients(step, launch, shapes["captured"], d_captured, count)
        return Gradients(d_inputs, d_states, d_statics, [], d_captured)

    def _own_sums(self, launch: Launch, role: str) -> list[Any]:
        """The gradients of the tensors that have a row for each sequence."""
        found: list[Any] = [None] * len(self._shapes[role])
        for buffer in launch.layout.own_sums:
            if buffer.key and buffer.key.role == "d_" + role:
                total = self._order.in_given_order(launch.matrices[buffer])
                found[buffer.key.position] = total.reshape(self._shapes[role][buffer.key.position])
        return found
