"""Finding loops that can run at the same time, each on its share of the threads.

The two directions of a layer are independent. A thread then has twice the sequences to multiply by
each weight that it reads. Stacked layers run as a wavefront: each follows the one below in time.
"""

from fluidc.graph_compiler.ir.graph import Graph, Group, Node, Value
from fluidc.graph_compiler.ir.row_form import obstacle
from fluidc.graph_compiler.ops.control.scan import scan, sequence_state
from fluidc.graph_compiler.ops.registry import SAVED
from fluidc.graph_compiler.ops.tensor.constants import fill_constant_batch_size_like

# How many nodes a group may be spread over, and how many loops it may have.
_FARTHEST, _MOST_LOOPS = 128, 8
# These read only the sizes of their input. They make the default states of a stacked layer.
_FILLS = (fill_constant_batch_size_like, sequence_state)


def pair_loops(graph: Graph) -> None:
    """Make neighbours of such loops, and of their gradients, and mark each set as a Group."""
    grouper = _Grouper(graph)
    loops = [node for node in graph.nodes if _is_compiled_loop(node)]
    for index, first in enumerate(loops):
        members = [first]
        for other in loops[index + 1 : index + 2 * _MOST_LOOPS]:
            is_free = first.group is None and other.group is None and len(members) < _MOST_LOOPS
            if is_free and _may_join(members, other) and grouper.bring_together([*members, other]):
                members.append(other)
        if len(members) > 1:
            is_stacked = _is_stacked_on(members[0], members[1])
            for nodes in grouper.with_gradients(members):
                group = Group(len(members), is_stacked, last=nodes[-1])
                for node in nodes:
                    node.group = group


def _is_compiled_loop(node: Node) -> bool:
    if node.op is not scan or not node.is_compiled or node.inputs.get("Carried"):
        return False
    return bool(node.recording) or not obstacle(node.bodies[0].nodes)


def _may_join(members: list[Node], loop: Node) -> bool:
    if len(members) == 1 and _are_twins(members[0], loop):
        return True
    is_stack = len(members) == 1 or _is_stacked_on(members[0], members[1])
    return is_stack and _is_stacked_on(members[-1], loop)


def _is_stacked_on(lower: Node, upper: Node) -> bool:
    is_alike = all(lower.attrs[key] == upper.attrs[key] for key in ("layout", "reverse"))
    return is_alike and not set(lower.outputs["Outputs"]).isdisjoint(upper.inputs["Inputs"])


def _are_twins(first: Node, second: Node) -> bool:
    def outline(node: Node) -> object:
        return [inner.type for inner in node.bodies[0].nodes], [v.static_shape for v in node.reads]

    if not set(first.writes).isdisjoint(second.reads):
        return False
    return first.attrs["reverse"] != second.attrs["reverse"] and outline(first) == outline(second)


class _Grouper:
    def __init__(self, graph: Graph) -> None:
        self._nodes, self._readers = graph.nodes, graph.readers()
        self._positions = {node: position for position, node in enumerate(graph.nodes)}

    def with_gradients(self, loops: list[Node]) -> list[list[Node]]:
        """The loops, and then any gradients, in the order in which they run.

        It is empty unless all or none have one, since a gradient keeps the threads of its loop.
        """
        readers = [
            [r for v in loop.outputs.get(SAVED, ()) for r in self._readers[v]] for loop in loops
        ]
        counts = set(map(len, readers))
        if counts not in ({0}, {1}):
            return []
        sets = [loops, [found[0] for found in readers]] if counts == {1} else [loops]
        return [sorted(nodes, key=self._positions.__getitem__) for nodes in sets]

    def bring_together(self, loops: list[Node]) -> bool:
        """Returns whether that was possible. If not, nothing has moved."""
        sets = self.with_gradients(loops)
        spans = [slice(self._positions[nodes[0]], self._positions[nodes[-1]] + 1) for nodes in sets]
        if not spans or any(span.stop - span.start > _FARTHEST for span in spans):
            return False
        if len(spans) == 2 and spans[1].start < spans[0].stop:
            return False
        orders = [
            _with_neighbours(self._nodes[span], nodes)
            for span, nodes in zip(spans, sets, strict=True)
        ]
        if not all(orders):
            return False
        for span, order in zip(spans, orders, strict=True):
            self._nodes[span] = order
            self._positions.update((node, span.start + offset) for offset, node in enumerate(order))
        return True


def _with_neighbours(nodes: list[Node], members: list[Node]) -> list[Node]:
    """An order of `nodes` in which only fills come between the members; empty if there is none."""
    if any(node.group or node.has_effects or node.overwritten for node in nodes):
        return []
    # What a member may not read: it appears only once the members before it have ended.
    late: set[Value] = set()
    by_token: set[Value] = set()
    before: list[Node] = []
    among: list[Node] = []
    after: list[Node] = []
    filled: set[Value] = set()
    for node in nodes:
        if node in members:
            if not late.isdisjoint(node.reads):
                return []
            own = node.outputs.get("Inputs" if node.is_gradient else "Outputs", [])
            by_token.update(own)
            late.update(value for value in node.writes if value not in own)
            among.append(node)
        elif all(values.isdisjoint(node.reads) for values in (late, by_token, filled)):
            before.append(node)
        elif node.op in _FILLS and late.isdisjoint(node.reads):
            among.append(node)
            filled.update(node.writes)
        else:
            after.append(node)
            late.update(node.writes)
    return [*before, *among, *after]
