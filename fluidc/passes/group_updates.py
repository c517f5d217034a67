"""Stepping all parameters in one call, and so in one parallel region."""

from fluidc.ir.graph import Graph, Node


def group_updates(graph: Graph) -> None:
    """Merge optimizer nodes that have one type and the same settings into the last of them."""
    for inner in graph.walk():
        waiting: list[_Group] = []
        absorbed: set[Node] = set()
        for node in inner.nodes:
            waiting = [group for group in waiting if group.can_wait_for(node)]
            if not node.is_update:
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
        self.changes = {*node.overwritten, *node.writes}

    def can_wait_for(self, node: Node) -> bool:
        return (
            not node.has_effects
            and self.changes.isdisjoint(node.reads)
            and self.reads.isdisjoint(node.overwritten)
        )

    def move_into(self, node: Node) -> None:
        """It takes over the last node's lists, so that a long group is not copied each time."""
        self.reads.update(node.reads)
        self.changes.update(node.overwritten, node.writes)
        for slot in (slot.name for slot in node.op.inputs if slot.many):
            self.last.inputs[slot].extend(node.inputs[slot])
            node.inputs[slot] = self.last.inputs[slot]
        for slot, values in self.last.outputs.items():
            values.extend(node.outputs[slot])
            node.outputs[slot] = values
        self.last = node


def _are_alike(a: Node, b: Node) -> bool:
    shared = (slot.name for slot in a.op.inputs if not slot.many)
    return (
        a.op is b.op
        and a.attrs == b.attrs
        and a.outputs.keys() == b.outputs.keys()
        and all(a.inputs.get(slot) == b.inputs.get(slot) for slot in shared)
    )
