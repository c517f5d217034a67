"""Taking tensor arrays out of a `while_loop` whose step i works on item i.

states[0] = h                                  h = h
while ...:                                     while ...:
    states[i + 1] = cell(states[i])      ->        h = cell(h)
    outputs[i] = y                                 emit y
stack(outputs), states[i]                      what was emitted, h
"""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from fluidc.graph_compiler.dtypes import VarType
from fluidc.graph_compiler.ir.dead_code import drop_dead_code
from fluidc.graph_compiler.ir.graph import Graph, Node, Value
from fluidc.graph_compiler.ops.control.tensor_arrays import (
    lod_array_length,
    read_from_array,
    tensor_array_to_tensor,
    write_to_array,
)
from fluidc.graph_compiler.ops.control.whiles import while_loop
from fluidc.graph_compiler.ops.math.elementwise import elementwise_add
from fluidc.graph_compiler.ops.math.scaling import increment, scale
from fluidc.graph_compiler.passes.origins import Origins, become_copy


class CarriedValue(NamedTuple):
    """A value that a loop carries: before the loop, before a step, after it, and after the loop."""

    initial: Value
    old: Value
    new: Value
    final: Value


class CountedLoop:
    """What the step of a `while_loop` does with its number."""

    def __init__(self, loop: Node, origins: Origins) -> None:
        self.origins, self.body = origins, loop.bodies[0]
        self.readers, self._uses = self.body.readers(), self.body.use_counts()
        inside = self.body.params, self.body.results
        self.carried = list(map(CarriedValue, loop.inputs["Carried"], *inside, loop.outputs["Out"]))
        # Each of these starts at 0, and grows by 1.
        self.counters = [each for each in self.carried if self._counts(each)]

    def _counts(self, each: CarriedValue) -> bool:
        is_integer = each.old.dtype in (VarType.INT32, VarType.INT64)
        starts_at_zero = is_integer and self.origins.number(each.initial) == 0
        return starts_at_zero and self._one_less(each.new) is each.old

    def _one_less(self, value: Value) -> Value | None:
        node = self.origins.maker(value, increment, scale, elementwise_add)
        if node is None:
            return None
        if node.op is increment:
            adds_one = node.attrs["step"] == 1
        elif node.op is scale:
            adds_one = len(node.reads) == 1 and node.attrs["scale"] == node.attrs["bias"] == 1
        else:
            adds_one = self.origins.number(node.input("Y")) == 1
        return self.origins.original(node.input()) if adds_one else None

    def is_step_number(self, value: Value) -> bool:
        return any(self.origins.original(value) is counter.old for counter in self.counters)

    def is_next_number(self, value: Value) -> bool:
        return any(self._one_less(value) is counter.old for counter in self.counters)

    def is_step_count(self, value: Value) -> bool:
        """After the loop."""
        return any(self.origins.original(value) is counter.final for counter in self.counters)

    def _only_write(self, array: CarriedValue) -> Node | None:
        write = self.origins.maker(array.new, write_to_array)
        if write is None or write.output() is not array.new or self._uses[array.new] > 1:
            return None
        return write if write.input("Array") is array.old else None

    def appending(self, array: CarriedValue) -> Node | None:
        """The write, if the array starts empty, and step i writes item i and reads none."""
        write = self._only_write(array)
        if write is None or self._uses[array.old] > 1 or not self.is_step_number(write.input("I")):
            return None
        return write if self.origins.is_empty_array(array.initial) else None

    def handing_on(self, array: CarriedValue) -> tuple[Node, Node] | None:
        """The writes before the loop and in it, if step i reads item i and writes the next."""
        first, write = self.origins.maker(array.initial, write_to_array), self._only_write(array)
        if first is None or write is None or array.old in self.body.results:
            return None
        if self.origins.number(first.input("I")) != 0 or not self.is_next_number(write.input("I")):
            return None
        for read in self.readers[array.old]:
            is_latest = read.op is read_from_array and self.is_step_number(read.input("I"))
            if read is not write and not is_latest:
                return None
        return first, write


def unpack_arrays(root: Graph) -> None:
    """Carry just the latest item of an array of states, and let the loop stack its outputs."""
    loops = [(graph, graph.nodes_of(while_loop)) for graph in root.walk()]
    if not any(nodes for _, nodes in loops):
        return
    origins = Origins(root)
    for graph, nodes in loops:
        readers, uses, results = graph.readers(), graph.use_counts(), set(graph.results)
        replaced: set[Node] = set()
        for node in nodes:
            loop = CountedLoop(node, origins)
            for position, array in enumerate(loop.carried):
                if array.final not in results:
                    _carry_latest_item(node, loop, position, readers[array.final])
                    replaced.update(_stack_items(node, loop, array, readers[array.final], uses))
        graph.nodes = [node for node in graph.nodes if node not in replaced]
    drop_dead_code(root)


def _carry_latest_item(node: Node, loop: CountedLoop, position: int, readers: list[Node]) -> None:
    array = loop.carried[position]
    writes = loop.handing_on(array)
    reads_the_last = all(
        reader.op is read_from_array and loop.is_step_count(reader.input("I")) for reader in readers
    )
    if writes is None or not reads_the_last:
        return
    first, write = writes
    old, final = (write.input().renamed(array.old.name) for _ in range(2))
    node.inputs["Carried"][position], node.outputs["Out"][position] = first.input(), final
    loop.body.params[position], loop.body.results[position] = old, write.input()
    loop.body.nodes.remove(write)
    for reader in loop.readers[array.old]:
        if reader is not write:
            become_copy(reader, old)
    for reader in readers:
        become_copy(reader, final)


def _stack_items(
    node: Node, loop: CountedLoop, array: CarriedValue, readers: list[Node], uses: Counter[Value]
) -> list[Node]:
    """Returns the readers whose results the loop now gives. The array is left as dead code."""
    write = loop.appending(array)
    if write is None:
        return []
    stacks = [reader for reader in readers if _only_stacks(reader, uses)]
    for stack in stacks:
        loop.body.results.insert(-1, write.input())
        node.outputs.setdefault("Stacked", []).append(stack.output())
        node.attrs["stack_axes"] = [*node.attrs["stack_axes"], stack.attrs["axis"]]
    count = next((c.final for c in loop.counters if c.final.dtype == VarType.INT64), None)
    for reader in readers:
        if reader.op is lod_array_length and count is not None:
            become_copy(reader, count)
    return stacks


def _only_stacks(node: Node, uses: Counter[Value]) -> bool:
    if node.op is not tensor_array_to_tensor or not node.attrs["use_stack"]:
        return False
    return not any(uses[sizes] for sizes in node.outputs.get("OutIndex", ()))
