"""Loops of GRU and LSTM cells over padded batches.

Each cell becomes one ONNX operator, and every other operator of the step is applied to all steps
at once. Inside, a value of the step is a Tensor of sequences, `[batch, time, ...]` in ONNX.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace

from fluidc.graph_compiler.dtypes import VarType
from fluidc.graph_compiler.ir.graph import Node, Value
from fluidc.graph_compiler.ir.rewriting import Nodes
from fluidc.graph_compiler.ops.values import Array
from fluidc.onnx.exporting.graph import Graph
from fluidc.onnx.exporting.patterns import Found, find_cell
from fluidc.onnx.exporting.tensors import Tensor, require

# Converts one node, given the tensor of each value that it reads.
Convert = Callable[[Node, Callable[[Value], Tensor]], dict[Value, Tensor]]
_NOT_A_CELL = "its step is not made of GRUs and LSTMs"


class CellLoop:
    """Converts a `scan`, or refuses it; `results` has its outputs."""

    def __init__(
        self, g: Graph, scan: Node, outer: Mapping[Value, Tensor], convert: Convert
    ) -> None:
        require(scan.attrs["layout"] != "sequences", "its batch is not padded")
        require(not any(outer[x].lengths for x in scan.reads), "it reads sequences")
        require("StaticInputs" not in scan.inputs, "it has static inputs")
        (body,), outputs = scan.bodies, scan.outputs["Outputs"]
        self.g, self.outer, self.convert, self.step = g, outer, convert, Nodes(body)
        params, results = iter(body.params), iter(body.results)
        self.sources = {next(params): outer[x] for x in scan.inputs["Inputs"]}
        self.initial = {next(params): outer[x] for x in scan.inputs.get("InitialStates", [])}
        step_outputs = {output: next(results) for output in outputs}
        self.next = {old: next(results) for old in self.initial}
        # `batch_norm` writes its statistics back as they were; nothing else may be written.
        is_harmless = all((n := self.step.maker(x)) and n.type == "batch_norm" for x in results)
        require(is_harmless, "its step overwrites outer variables")
        carried = [outer[x] for x in scan.inputs.get("Carried", [])]
        self.values = dict(zip(params, carried, strict=True))
        self.is_time_major = scan.attrs["layout"] == "time_major"
        self.reverse, self.holds = scan.attrs["reverse"], scan.attrs["hold_outputs"]
        lengths = outer[scan.input("Lengths")] if "Lengths" in scan.inputs else None
        first = self._batch_major(next(iter(self.sources.values())))
        self.leading_sizes = next(iter(self.sources.values())).shape[:2]
        self.batch_and_time = g.sizes(first, 0, 2)
        self.full_lengths = g("Expand", g.sizes(first, 1, 2), g.sizes(first, 0, 1))
        self.lengths = g.clamped_lengths(lengths, first) if lengths else ""
        self.finals: dict[Value, Tensor] = {}
        for value in self.next.values():
            self._run_cell_of(value)
        require(self.finals and set(self.finals) == set(self.initial), _NOT_A_CELL)
        stacked = [self._stacked(value) for value in step_outputs.values()]
        finals = [self.finals[old] for old in self.initial]
        self.results = dict(zip(scan.writes, [*stacked, *finals, *carried], strict=True))

    def _batch_major(self, x: Tensor) -> str:
        require(not x.lengths and x.rank >= 2, "its input is not a padded batch")
        return self.g.swap(x.name, x.rank) if self.is_time_major else x.name

    def _constant(self, value: Value) -> Array | None:
        return self.outer[value].constant if value in self.outer else None

    def _value(self, value: Value) -> Tensor:
        """A value of the step, at all steps."""
        if value not in self.values and value in self.next.values():
            self._run_cell_of(value)
        if value not in self.values:
            self.values[value] = self._stateless(value)
        return self.values[value]

    def _stateless(self, value: Value) -> Tensor:
        require(value not in self.initial, _NOT_A_CELL)
        if x := self.sources.get(value):
            return self._steps(self._batch_major(x), replace(x, shape=x.shape[1:]))
        if maker := self.step.maker(value):
            return self.convert(maker, self._value)[value]
        return self.outer[value]

    def _steps(self, name: str, like: Tensor) -> Tensor:
        # The lengths only mark it as sequences: the steps past them are computed too.
        return Tensor(name, like.shape, like.dtype, self.full_lengths)

    def _run_cell_of(self, new: Value) -> None:
        found = find_cell(self.step, new, self.next, self._constant)
        if found is None or found.old[0] in self.finals:
            return
        g, initial = self.g, [self.initial[old] for old in found.old]
        parts = [self._value(part) for part in found.inputs]
        require(all(part.lengths for part in parts), "a cell's input is the same at every step")
        x = g("Concat", *(part.name for part in parts), axis=2) if len(parts) > 1 else parts[0].name
        starts = [state.name for state in initial]
        steps, ends = found.cell.run(g, x, self.lengths, starts, self.reverse)
        if self.lengths:
            # Backwards, the padding comes first, and the states wait at their initial values.
            frozen = starts if self.reverse else ends
            held = g.within(steps, 3, self.lengths, g.unsqueeze(frozen[0], [1]), VarType.FP32)
            past = self._step_from(found, x, frozen)
            steps = held if self.holds else g.within(steps, 3, self.lengths, past, VarType.FP32)
        for position, (old, state, end) in enumerate(zip(found.old, initial, ends, strict=True)):
            self.finals[old] = Tensor(end, state.shape, state.dtype)
            self.values[found.new[position]] = self._steps("" if position else steps, state)

    def _step_from(self, found: Found, x: str, states: list[str]) -> str:
        """One step from `states` on each step of `x`: Fluid's output past a sequence's length."""
        g, size = self.g, len(found.cell.state_weight)
        shape = g.join(self.batch_and_time, size)
        spread = [g.reshape(g("Expand", g.unsqueeze(s, [1]), shape), -1, size) for s in states]
        tokens = g.reshape(x, -1, 1, len(found.cell.input_weight))
        steps, _ = found.cell.run(g, tokens, "", spread, False)
        return g.reshape(steps, shape)

    def _stacked(self, value: Value) -> Tensor:
        steps = self._value(value)
        require(steps.lengths, "an output is the same at every step")
        name = steps.name if steps.has_name else ""
        if name and self.is_time_major:
            name = self.g.swap(name, steps.rank)
        return Tensor(name, (*self.leading_sizes, *steps.shape[1:]), steps.dtype)
