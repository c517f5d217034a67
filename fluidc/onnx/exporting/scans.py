"""Any recurrence as a `Loop` over its steps."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from fluidc.graph_compiler.dtypes import VarType
from fluidc.graph_compiler.ir import graph as ir
from fluidc.onnx.exporting.graph import Graph
from fluidc.onnx.exporting.repetition import Step, chosen, counted_back, repeat
from fluidc.onnx.exporting.tensors import Tensor, require

# Converts a body, given a tensor for each of its params, and returns its results.
RunBody = Callable[[ir.Graph, Sequence[Tensor]], list[Tensor]]


def convert_scan(
    g: Graph, node: ir.Node, outer: Mapping[ir.Value, Tensor], run: RunBody
) -> list[Tensor]:
    kind = _RaggedScan if node.attrs["layout"] == "sequences" else _PaddedScan
    return kind(g, node, outer, run).results()


class _Scan:
    def __init__(
        self, g: Graph, scan: ir.Node, outer: Mapping[ir.Value, Tensor], run: RunBody
    ) -> None:
        self.g, self.scan, self.run, self.reverse = g, scan, run, scan.attrs["reverse"]
        self.inputs, self.initial, self.statics, self.lengths, self.carried = (
            [outer[value] for value in scan.inputs.get(slot, [])]
            for slot in ("Inputs", "InitialStates", "StaticInputs", "Lengths", "Carried")
        )

    def call_body(self, params: Sequence[Tensor]) -> tuple[list[Tensor], ...]:
        """The step's outputs, its new states, and its carried variables."""
        results = self.run(self.scan.bodies[0], params)
        first = len(self.scan.outputs["Outputs"])
        last = first + len(self.initial)
        return results[:first], results[first:last], results[last:]


class _PaddedScan(_Scan):
    """Past its length, a row keeps its state."""

    def results(self) -> list[Tensor]:
        g, first = self.g, self.inputs[0]
        require(not any(x.lengths for x in self.inputs), "its input is not a padded batch")
        self.axis = int(self.scan.attrs["layout"] == "batch_major")
        self.steps = g.sizes(first.name, self.axis, self.axis + 1)
        # As in fluidc, a loop of no steps takes one on zeros, which gives the outputs their shapes.
        self.inputs = [
            x.like(g.nonempty(x.name, x.rank, x.dtype, [self.axis])) for x in self.inputs
        ]
        self.count = g.size(self.inputs[0].name, self.axis)
        self.limits = ""
        if self.lengths:
            batch_major = first.name if self.axis else g.swap(first.name, first.rank)
            self.limits = g.clamped_lengths(self.lengths[0], batch_major)
        finals, stacked = repeat(g, self.initial + self.carried, self._step, self.count)
        if not self.limits and first.shape[self.axis] < 1:
            is_idle = g("Equal", self.steps, g.constant(0))
            for position, start in enumerate(self.initial):
                finals[position] = chosen(g, is_idle, finals[position], start)
        return [*map(self._laid_out, stacked), *finals]

    def _step(self, number: str, states: list[Tensor]) -> Step:
        g, old, carried = self.g, states[: len(self.initial)], states[len(self.initial) :]
        time = counted_back(g, number, self.count) if self.reverse else number
        inputs = [self._at(x, time) for x in self.inputs]
        emitted, new, carried = self.call_body(inputs + old + self.statics + carried)
        if self.limits:
            is_running = g("Less", time, self.limits)
            new = [self._advanced(is_running, *pair) for pair in zip(old, new, strict=True)]
        return Step(
            new + carried, new[: len(emitted)] if self.scan.attrs["hold_outputs"] else emitted
        )

    def _at(self, x: Tensor, time: str) -> Tensor:
        shape = x.shape[: self.axis] + x.shape[self.axis + 1 :]
        place = time if shape else self.g.unsqueeze(time, [0])
        return Tensor(self.g.gather(x.name, place, self.axis), shape or (1,), x.dtype)

    def _advanced(self, is_running: str, old: Tensor, new: Tensor) -> Tensor:
        rows = self.g.unsqueeze(is_running, range(1, old.rank))
        return old.like(self.g.where(rows, new.name, old.name, old.dtype))

    def _laid_out(self, x: Tensor) -> Tensor:
        name = self.g.slice(self.g.flip(x.name, 0) if self.reverse else x.name, 0, 0, self.steps)
        steps = self.inputs[0].shape[self.axis]
        if not self.axis:
            return Tensor(name, (steps, *x.shape[1:]), x.dtype)
        return Tensor(self.g.swap(name, x.rank), (x.shape[1], steps, *x.shape[2:]), x.dtype)


class _RaggedScan(_Scan):
    """As in Fluid, a step sees only the running sequences, longest first, and so no padding."""

    def results(self) -> list[Tensor]:
        g, self.limits = self.g, self.inputs[0].lengths
        require(all(x.lengths for x in self.inputs), "its input is not sequences (lod_level=1)")
        require(not any(x.lengths for x in self.initial), "a state holds sequences")
        batch, one = g.sizes(self.limits, 0, 1), g.constant(1)
        self.rows = g.positions(g.squeeze(batch, [0]))
        # Distinct keys, so that ties stay in order in any runtime.
        keys = g("Sub", g("Mul", self.limits, batch), self.rows)
        self.order = g.several(2, "TopK", keys, batch)[1]
        ranks = g.several(2, "TopK", self.order, batch, largest=0)[1]
        self.steps = [self._time_major(g.with_lengths(x, self.limits)) for x in self.inputs]
        self.sorted_statics = [self._taken(x, self.order) for x in self.statics]
        initial = [
            x if position in self.scan.attrs["presorted"] else self._taken(x, self.order)
            for position, x in enumerate(self.initial)
        ]
        count = g("ReduceMax", g.join(self.limits, [1]), keepdims=0)
        finals, stacked = repeat(g, initial + self.carried, self._step, count)
        times = g("Min", g.positions(g.size(self.inputs[0].name, 1)), g("Sub", count, one))
        return [*(self._restored(x, times, ranks) for x in stacked), *finals]

    def _time_major(self, x: Tensor) -> str:
        g = self.g
        name = g.reversed_within(x.name, x.rank, self.limits) if self.reverse else x.name
        # The one row that runs if every sequence is empty reads these zeros.
        name = g.nonempty(g.filled(x.like(name), 0), x.rank, x.dtype, [1])
        return g.swap(g.gather(name, self.order), x.rank)

    def _taken(self, x: Tensor, rows: str) -> Tensor:
        lengths = x.lengths and self.g.gather(x.lengths, rows)
        return Tensor(self.g.gather(x.name, rows), (-1, *x.shape[1:]), x.dtype, lengths)

    def _step(self, time: str, states: list[Tensor]) -> Step:
        g, old, carried = self.g, states[: len(self.initial)], states[len(self.initial) :]
        is_running = g.cast(g("Less", time, self.limits), VarType.INT64)
        # If every sequence is empty, one row runs, which gives the outputs their shapes.
        count = g("Max", g("ReduceSum", is_running), g.constant(1))
        running = g.slice(self.rows, 0, 0, count)
        inputs = [
            Tensor(g.gather(steps, time), x.shape, x.dtype)
            for x, steps in zip(self.inputs, self.steps, strict=True)
        ]
        params = [self._taken(x, running) for x in inputs + old + self.sorted_statics]
        emitted, new, carried = self.call_body(params + carried)
        # The sequences that have ended get copies of the last running row.
        filling = g("Min", self.rows, g("Sub", count, g.constant(1)))
        new, emitted = ([self._taken(x, filling) for x in part] for part in (new, emitted))
        return Step(new + carried, emitted)

    def _restored(self, x: Tensor, times: str, ranks: str) -> Tensor:
        g = self.g
        name = g.gather(g.swap(g.gather(x.name, times), x.rank), ranks)
        name = g.reversed_within(name, x.rank, self.limits) if self.reverse else name
        return replace(x, _name=name, shape=x.shape[1:], lengths=self.limits)
