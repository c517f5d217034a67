"""Paddle saves a DynamicRNN as a `while` over tensor arrays. This reads it as a `scan` again.

    for i in range(max_sequence_len(table)):
        x = lod_tensor_to_array(X, table)[i]                    an input
        h = shrink_rnn_memory(h, i, table)                      a state
        c = shrink_rnn_memory(reorder(C, table), i, table)      a static input
        outputs[i] = ...
    array_to_lod_tensor(outputs, table)                         an output

`unpack_arrays` has made plain values of its arrays of states. A loop of any other form stays.
"""

from __future__ import annotations

from fluidc.graph_compiler.ir.dead_code import drop_dead_code
from fluidc.graph_compiler.ir.gradient_requests import gradient_requests
from fluidc.graph_compiler.ir.graph import Graph, Node, Value
from fluidc.graph_compiler.ops.control.tensor_arrays import read_from_array
from fluidc.graph_compiler.ops.control.whiles import while_loop
from fluidc.graph_compiler.ops.math.elementwise import less_than
from fluidc.graph_compiler.ops.registry import OpDef
from fluidc.graph_compiler.ops.sequence.rank_tables import (
    array_to_lod_tensor,
    lod_rank_table,
    lod_tensor_to_array,
    max_sequence_len,
    reorder_lod_tensor_by_rank,
    shrink_rnn_memory,
)
from fluidc.graph_compiler.ops.tensor.constants import fill_constant_batch_size_like
from fluidc.graph_compiler.passes.origins import Origins, has_attributes
from fluidc.graph_compiler.passes.while_arrays import CarriedValue, CountedLoop


class _OtherForm(Exception):
    pass


def restore_dynamic_rnns(root: Graph) -> None:
    if not any(graph.nodes_of(max_sequence_len) for graph in root.walk()):
        return
    origins = Origins(root)
    for graph in root.walk():
        readers, results = graph.readers(), set(graph.results)
        replacements: dict[Node, list[Node]] = {}
        for loop in graph.nodes_of(while_loop):
            joins = [reader for value in loop.writes for reader in readers[value]]
            if not joins or not results.isdisjoint(loop.writes):
                continue
            try:
                replacements[loop] = _DynamicRnn(loop, origins).as_scan(joins)
            except _OtherForm:
                continue
            replacements.update((join, []) for join in joins)
        graph.nodes = [new for node in graph.nodes for new in replacements.get(node, [node])]
    drop_dead_code(root)


class _DynamicRnn:
    """Raises _OtherForm before it changes anything."""

    def __init__(self, node: Node, origins: Origins) -> None:
        self.node, self.origins, self.loop = node, origins, CountedLoop(node, origins)
        self.table = self._table_that_limits()
        ranking = self._maker(self.table, lod_rank_table)
        self.sequences, self.level = ranking.input(), ranking.attrs["level"]
        # Each of these is keyed by the value that a step has for it.
        self.inputs: dict[Value, Value] = {}
        self.states: dict[Value, CarriedValue] = {}
        self.statics: dict[Value, Value] = {}
        self.step_nodes = [inner for inner in self.loop.body.nodes if not self._is_param(inner)]

    def _maker(self, value: Value, op: OpDef) -> Node:
        node = self._optional_maker(value, op)
        if node is None:
            raise _OtherForm
        return node

    def _optional_maker(self, value: Value, op: OpDef) -> Node | None:
        node = self.origins.maker(value, op)
        if node is not None and "RankTable" in node.inputs and op is not max_sequence_len:
            return node if node.input("RankTable") is self.table else None
        return node

    def _table_that_limits(self) -> Value:
        first = self._maker(self.node.input("Condition"), less_than)
        later = self._maker(self.loop.body.results[-1], less_than)
        counts = self.origins.number(first.input()) == 0 and self.loop.is_next_number(later.input())
        if not counts or first.input("Y") is not later.input("Y"):
            raise _OtherForm
        return self._maker(first.input("Y"), max_sequence_len).input("RankTable")

    def _is_param(self, node: Node) -> bool:
        """Notes what the node gives the step, if that is an input, a state or a static input."""
        is_candidate = node.op in (read_from_array, shrink_rnn_memory)
        if not is_candidate or not self.loop.is_step_number(node.input("I")):
            return False
        if node.op is read_from_array:
            self.inputs[node.output()] = self._maker(node.input(), lod_tensor_to_array).input()
            return True
        if node.input("RankTable") is not self.table:
            raise _OtherForm
        source = self.origins.original(node.input())
        state = next((each for each in self.loop.carried if each.old is source), None)
        if state is not None:
            self.states[node.output()] = state
        else:
            self.statics[node.output()] = self._maker(source, reorder_lod_tensor_by_rank).input()
        return True

    def _emitted(self, join: Node) -> Value:
        if join.op is not array_to_lod_tensor or join.input("RankTable") is not self.table:
            raise _OtherForm
        array = next(each for each in self.loop.carried if each.final is join.input())
        write = self.loop.appending(array)
        if write is None:
            raise _OtherForm
        return write.input()

    def _step(self, joins: list[Node]) -> Graph:
        # The scan takes its sequences from its first input.
        leader = next((x for x, whole in self.inputs.items() if whole is self.sequences), None)
        self.inputs = {leader or self.sequences.renamed("step"): self.sequences, **self.inputs}
        results = [*map(self._emitted, joins), *(state.new for state in self.states.values())]
        step = Graph([*self.inputs, *self.states, *self.statics], self.step_nodes, results)
        if gradient_requests(step) or any(
            self.origins.is_marked(s.old) for s in self.states.values()
        ):
            raise _OtherForm
        drop_dead_code(step)
        if not set(self.loop.body.params).isdisjoint(step.free_values()):
            raise _OtherForm
        return step

    def _filled_state(self, initial: Value) -> Node | None:
        """Paddle sizes a first state like the first step."""
        fill = self.origins.constant_maker(initial, fill_constant_batch_size_like)
        if fill is None or not has_attributes(fill, input_dim_idx=0, output_dim_idx=0):
            return None
        read = self.origins.constant_maker(fill.input("Input"), read_from_array)
        if read is None or self.origins.number(read.input("I")) != 0:
            return None
        steps = self.origins.constant_maker(read.input(), lod_tensor_to_array)
        if steps is None or steps.input("RankTable") is not self.table:
            return None
        return fill.derived(
            "sequence_state",
            {"X": [self.sequences]},
            {"Out": [initial.renamed(initial.name)]},
            shape=list(fill.attrs["shape"][1:]),
            dtype=fill.attrs["dtype"],
            value=float(fill.attrs["str_value"] or fill.attrs["value"]),
            level=self.level,
        )

    def as_scan(self, joins: list[Node]) -> list[Node]:
        """The nodes that do the work of the loop, and of these readers of its arrays."""
        step, fills, initial, presorted = self._step(joins), [], [], []
        for position, state in enumerate(self.states.values()):
            if reorder := self._optional_maker(state.initial, reorder_lod_tensor_by_rank):
                initial.append(reorder.input())
            elif fill := self._filled_state(state.initial):
                fills.append(fill)
                initial.append(fill.output())
            else:
                presorted.append(position)
                initial.append(state.initial)
        inputs = {"Inputs": list(self.inputs.values()), "InitialStates": initial}
        if self.statics:
            inputs["StaticInputs"] = list(self.statics.values())
        outputs = {
            "Outputs": [join.output() for join in joins],
            "FinalStates": [value.renamed(value.name + "@final") for value in self.states],
        }
        for position, output in enumerate(outputs["Outputs"]):
            # Paddle declares no shape for it.
            output.shape = (-1, *step.results[position].static_shape[1:])
        attrs = {"layout": "sequences", "presorted": presorted, "level": self.level}
        scan = self.node.derived("scan", inputs, outputs, **attrs)
        scan.body, scan.label = step, "DynamicRNN"
        scan.update_captures()
        return [*fills, scan]
