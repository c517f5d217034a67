"""What the values of a graph are made by, for passes that recognise how a program spells a loop."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from fluidc.graph_compiler.dtypes import VarType
from fluidc.graph_compiler.ir.gradient_requests import gradient_requests, stopped_names
from fluidc.graph_compiler.ir.graph import Graph, Node, Value
from fluidc.graph_compiler.ops.control.tensor_arrays import empty_array
from fluidc.graph_compiler.ops.math.scaling import assign
from fluidc.graph_compiler.ops.registry import OpDef
from fluidc.graph_compiler.ops.tensor.constants import fill_constant


class Origins:
    """It sees through copies, but through no value that a pass must not go around."""

    def __init__(self, root: Graph) -> None:
        nodes = [node for graph in root.walk() for node in graph.nodes]
        self._makers = {value: node for node in nodes for value in node.writes}
        self._overwritten = {value for node in nodes for value in node.overwritten}
        self._marked_names = stopped_names(root)
        for request in gradient_requests(root):
            self._marked_names.update(request.attrs["sources"])

    def is_marked(self, value: Value) -> bool:
        """Whether a gradient stops at it, or is asked for there."""
        has_gradient = value.is_real and value.type != VarType.LOD_RANK_TABLE
        return has_gradient and value.name in self._marked_names

    def original(self, value: Value) -> Value:
        while (copy := self._plain_maker(value)) and copy.op.copies:
            value = copy.input()
        return value

    def maker(self, value: Value, *ops: OpDef) -> Node | None:
        """The node of one of these operators whose inputs may be read in place of `value`."""
        node = self._plain_maker(self.original(value))
        return node if node is not None and node.op in ops else None

    def constant_maker(self, value: Value, *ops: OpDef) -> Node | None:
        """As `maker`, for a value that no gradient passes through in any case."""
        node = self._makers.get(value)
        while node is not None and node.op.copies:
            node = self._makers.get(node.input())
        return node if node is not None and node.op in ops else None

    def number(self, value: Value) -> float | None:
        """None unless it is a constant of the shape `[1]`."""
        node = self.constant_maker(value, fill_constant)
        if node is None or node.reads or list(node.attrs["shape"]) != [1]:
            return None
        return float(node.attrs["str_value"] or node.attrs["value"])

    def readers_in(self, graph: Graph) -> defaultdict[Value, list[Node]]:
        """For each value, the nodes other than copies that read it, or a copy of it."""
        found = defaultdict(list)
        for node in graph.nodes:
            if not node.op.copies:
                for value in node.reads:
                    found[self.original(value)].append(node)
        return found

    def is_empty_array(self, value: Value) -> bool:
        return self.maker(value, empty_array) is not None

    def _plain_maker(self, value: Value) -> Node | None:
        node = self._makers.get(value)
        if node is None or self.is_marked(value) or not self._overwritten.isdisjoint(node.reads):
            return None
        return node


def has_attributes(node: Node | None, **wanted: Any) -> bool:
    if node is None:
        return False
    found = {key: node.attrs[key] for key in wanted}
    return {key: list(x) if isinstance(x, tuple) else x for key, x in found.items()} == wanted


def become_copy(node: Node, source: Value) -> None:
    """Its first output keeps its name, by which gradients stop and are asked for."""
    node.op, node.attrs = assign, {}
    node.inputs, node.outputs = {"X": [source]}, {"Out": node.writes[:1]}
