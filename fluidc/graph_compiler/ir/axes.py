"""What the `axes` rule of a node's operator says of its values."""

from typing import NamedTuple

from fluidc.graph_compiler.ir.graph import Node, Value
from fluidc.graph_compiler.ops.axis_rules import Kind, Operand, Use


class ValueAxis(NamedTuple):
    value: Value
    number: int

    @property
    def size(self) -> int:
        return self.value.static_shape[self.number]


class ValueLink(NamedTuple):
    source: ValueAxis
    target: ValueAxis
    kind: Kind = Kind.PLACES


def axes_of(value: Value) -> list[ValueAxis]:
    return [ValueAxis(value, number) for number in range(len(value.static_shape))]


def links_of(node: Node) -> list[ValueLink]:
    """There are none unless all its values have a known rank."""
    if any(value.shape is None for value in node.reads + node.writes):
        return []
    use = Use(_operands(node.inputs), _operands(node.outputs), node.attrs)
    links = []
    for source, target, kind in node.op.links(use):
        ends = [ValueAxis(axis.operand.key, axis.number) for axis in (source, target)]
        if all(axis.number < len(axis.value.static_shape) for axis in ends):
            links.append(ValueLink(ends[0], ends[1], kind))
    return links


def _operands(slots: dict[str, list[Value]]) -> dict[str, list[Operand]]:
    return {
        slot: [Operand(value, value.static_shape, value.dtype, value.constant) for value in values]
        for slot, values in slots.items()
    }
