"""Computing values again for their gradients, so that only the user's checkpoints are kept."""

from __future__ import annotations

from dataclasses import replace

from fluidc.graph_compiler.ir.graph import Graph, Node, Value
from fluidc.graph_compiler.ir.liveness import values_behind
from fluidc.graph_compiler.ops.control.gradients import shape_of
from fluidc.graph_compiler.ops.registry import SAVED


def recompute(graph: Graph) -> None:
    """It costs up to one more forward pass. What follows the last checkpoint is kept as usual."""
    names = {name for node in graph.nodes for name in node.attrs.get("checkpoints", ())}
    if not names:
        return
    twins = _Twins(graph, names)
    nodes: list[Node] = []
    for node in graph.nodes:
        if node.wanted is not None:
            nodes += twins.needed_for(node)
            node.inputs = twins.renamed(node.inputs)
        nodes.append(node)
    graph.nodes = nodes


def _holds_a_checkpoint(node: Node, names: set[str]) -> bool:
    """A map may have taken one in."""
    inner = (value for body in node.bodies for inner in body.nodes for value in inner.writes)
    return any(value.name in names for value in (*node.writes, *inner))


class _Twins:
    """Second copies of the nodes up to the last checkpoint, each made when it is first needed."""

    def __init__(self, graph: Graph, names: set[str]) -> None:
        self._positions = {node: position for position, node in enumerate(graph.nodes)}
        self._copies: dict[Value, Value] = {}
        # For each value that is not kept, its node.
        self._makers: dict[Value, Node] = {}
        forward = [node for node in graph.nodes if not node.is_gradient]
        checkpoints = {node for node in forward if _holds_a_checkpoint(node, names)}
        last = max(map(self._positions.__getitem__, checkpoints), default=-1)
        changes = graph.overwrite_positions()
        last_gradient = max((p for n, p in self._positions.items() if n.wanted), default=0)
        for node in forward:
            is_steady = all(changes.get(v, last_gradient) >= last_gradient for v in node.reads)
            can_repeat = is_steady and not (node.has_effects or node.op.collective)
            if self._positions[node] <= last and can_repeat and node.op is not shape_of:
                dropped = node.outputs.get(SAVED, []) if node in checkpoints else node.writes
                self._makers.update(dict.fromkeys(dropped, node))

    def renamed(self, slots: dict[str, list[Value]]) -> dict[str, list[Value]]:
        return {slot: [self._copies.get(v, v) for v in values] for slot, values in slots.items()}

    def needed_for(self, gradient: Node) -> list[Node]:
        """The twins that it needs and that have not been made yet, in order."""

        def lacks_a_twin(value: Value) -> bool:
            return value in self._makers and value not in self._copies

        needed = values_behind(
            gradient.reads, lambda v: self._makers[v].reads if lacks_a_twin(v) else ()
        )
        originals = {self._makers[value] for value in needed if lacks_a_twin(value)}
        return [self._twin(node) for node in sorted(originals, key=self._positions.__getitem__)]

    def _twin(self, node: Node) -> Node:
        twin = self._copy_of(node)
        fresh = {value: value.renamed(value.name) for value in node.writes}
        twin.outputs = {slot: [fresh[v] for v in values] for slot, values in node.outputs.items()}
        self._copies.update((old, new) for old, new in fresh.items() if old in self._makers)
        return twin

    def _copy_of(self, node: Node) -> Node:
        """It reads the copies. Bodies are functions, so they can share their own values."""
        twin = replace(node, inputs=self.renamed(node.inputs), outputs=dict(node.outputs))
        twin.body, twin.else_body = (b and self._body_like(b) for b in (node.body, node.else_body))
        if node.recording:
            sources = frozenset(self._copies.get(v, v) for v in node.recording.sources)  # type: ignore[call-overload]
            twin.recording = node.recording._replace(sources=sources)
        return twin

    def _body_like(self, body: Graph) -> Graph:
        results = [self._copies.get(value, value) for value in body.results]
        return Graph(list(body.params), list(map(self._copy_of, body.nodes)), results)
