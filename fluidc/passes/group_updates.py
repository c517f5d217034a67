"""Stepping all parameters in one call, and so in one parallel region."""

from fluidc.ir.graph import Graph, Node, Value


def group_updates(graph: Graph) -> None:
    """Merge optimizer nodes that have one type and the same settings into the last of them."""
    for inner in graph.walk():
        waiting: list[_Group] = []
        absorbed: set[Node] = set()
        for node in inner.nodes:
            waiting = [group for group in waiting if group.can_wait_for(node)]
            if "Param" not in node.op.in_place:
                continue
            group = next((group for group in waiting if _are_alike(group.last, node)), None)
            if group is None:
                waiting.append(_Group(node))
            else:
                absorbed.add(group.last)
                group.move_into(node)
        inner.nodes = [node for node in inner.nodes if node not in absorbed]


class _Group:
    """Updates that have been merged into `last`, and that may still be put off."""

    def __init__(self, node: Node) -> None:
        self.last = node
        self.reads = set(node.reads)
        self.changes = {*_overwritten(node), *node.writes}

    def can_wait_for(self, node: Node) -> bool:
        return (
            not node.has_effects
            and self.changes.isdisjoint(node.reads)
            and self.reads.isdisjoint(_overwritten(node))
        )

    def move_into(self, node: Node) -> None:
        self.reads.update(node.reads)
        self.changes.update(_overwritten(node), node.writes)
        for slot in (slot.name for slot in node.op.inputs if slot.many):
            node.inputs[slot] = self.last.inputs[slot] + node.inputs[slot]
        for slot, values in self.last.outputs.items():
            node.outputs[slot] = values + node.outputs[slot]
        self.last = node


def _overwritten(node: Node) -> list[Value]:
    """The inputs that the node may change in place."""
    if node.bodies:
        return [value for value in node.reads if value.in_scope]
    return [value for slot in node.op.in_place for value in node.inputs.get(slot, ())]


def _are_alike(a: Node, b: Node) -> bool:
    shared = (slot.name for slot in a.op.inputs if not slot.many)
    return (
        a.op is b.op
        and a.attrs == b.attrs
        and a.outputs.keys() == b.outputs.keys()
        and all(a.inputs.get(slot) == b.inputs.get(slot) for slot in shared)
    )
