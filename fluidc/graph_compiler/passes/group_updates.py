"""Stepping all parameters in one call, and so in one parallel region."""

from collections import defaultdict
from collections.abc import Hashable

from fluidc.graph_compiler.ir.graph import Graph, Node, Value


def group_updates(graph: Graph) -> None:
    """Merge optimizer nodes that have one type and the same settings into the last of them."""
    for inner in graph.walk():
        absorbed = _merge_updates(inner.nodes)
        inner.nodes = [node for node in inner.nodes if node not in absorbed]


def _merge_updates(nodes: list[Node]) -> set[Node]:
    """Returns the nodes whose work a later one has taken over."""
    absorbed: set[Node] = set()
    latest: dict[Hashable, _Group] = {}
    # By value, so that a node is not held against every group: each may have a rate of its own.
    reading: defaultdict[Value, list[_Group]] = defaultdict(list)
    changing: defaultdict[Value, list[_Group]] = defaultdict(list)
    for node in nodes:
        if latest and node.has_effects:
            latest.clear()
        for groups, values in ((changing, node.reads), (reading, node.overwritten)):
            for value in values:
                for waiting in groups.pop(value, ()):
                    waiting.can_wait = False
        if not node.is_update:
            continue
        group = latest.get(kind := _kind_of(node))
        if group is None or not group.can_wait:
            latest[kind] = group = _Group(node)
        for value in node.reads:
            reading[value].append(group)
        for value in (*node.overwritten, *node.writes):
            changing[value].append(group)
        if group.last is not node:
            absorbed.add(group.last)
            group.move_into(node)
    return absorbed


class _Group:
    """Updates that have been merged into `last`."""

    def __init__(self, node: Node) -> None:
        self.last = node
        # Whether they may still be put off.
        self.can_wait = True

    def move_into(self, node: Node) -> None:
        """It takes over the last node's lists, so that a long group is not copied each time."""
        for slot in (slot.name for slot in node.op.inputs if slot.many):
            self.last.inputs[slot].extend(node.inputs[slot])
            node.inputs[slot] = self.last.inputs[slot]
        for slot, values in self.last.outputs.items():
            values.extend(node.outputs[slot])
            node.outputs[slot] = values
        self.last = node


def _kind_of(node: Node) -> Hashable:
    """What updates must have in common to be merged. Their attributes are plain numbers."""
    shared = [tuple(node.inputs.get(slot.name, ())) for slot in node.op.inputs if not slot.many]
    return node.type, repr(sorted(node.attrs.items())), frozenset(node.outputs), tuple(shared)
