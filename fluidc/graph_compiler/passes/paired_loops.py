"""Running the two directions of a layer side by side, each on half of the threads.

A thread then has twice the sequences to multiply by each weight that it reads.
"""

from fluidc.graph_compiler.ir.graph import Graph, Node
from fluidc.graph_compiler.ir.row_form import obstacle
from fluidc.graph_compiler.ops.registry import SAVED

# How many nodes apart the two may be.
_FARTHEST = 64


def pair_loops(graph: Graph) -> None:
    """Pair loops that are alike but for their direction and independent, with their gradients."""
    readers, taken = graph.readers(), set[Node]()
    loops = [node for node in graph.nodes if _is_compiled_loop(node)]
    positions = {node: position for position, node in enumerate(graph.nodes)}
    for index, first in enumerate(loops):
        for second in loops[index + 1 : index + _FARTHEST]:
            if first in taken or second in taken or not _are_twins(first, second):
                continue
            # A gradient keeps the threads that its loop had, so it must be paired as well.
            gradients = [
                [reader for saved in loop.outputs.get(SAVED, ()) for reader in readers[saved]]
                for loop in (first, second)
            ]
            if list(map(len, gradients)) not in ([0, 0], [1, 1]):
                continue
            pairs = [[first, second], *map(list, zip(*gradients, strict=True))]
            for pair in pairs:
                pair.sort(key=positions.__getitem__)
            spans = [slice(positions[a], positions[b] + 1) for a, b in pairs]
            if any(span.stop - span.start > _FARTHEST for span in spans):
                continue
            if spans[1:] and spans[1].start < spans[0].stop:
                continue
            orders = [_with_ends_together(graph.nodes[span], taken) for span in spans]
            if all(orders):
                for pair, span, order in zip(pairs, spans, orders, strict=True):
                    graph.nodes[span] = order
                    positions.update((node, span.start + i) for i, node in enumerate(order))
                    pair[0].is_paired = True
                    taken.update(pair)


def _is_compiled_loop(node: Node) -> bool:
    if node.type != "scan" or not node.is_compiled or node.inputs.get("Carried"):
        return False
    return bool(node.recording) or not obstacle(node.bodies[0].nodes)


def _are_twins(first: Node, second: Node) -> bool:
    def outline(node: Node) -> object:
        return [inner.type for inner in node.bodies[0].nodes], [v.shape for v in node.reads]

    return first.attrs["reverse"] != second.attrs["reverse"] and outline(first) == outline(second)


def _with_ends_together(nodes: list[Node], taken: set[Node]) -> list[Node]:
    """An order in which the last node follows the first at once; empty if there is none."""
    first, *between, last = nodes
    if any(n in taken or n.has_effects or n.overwritten for n in nodes):
        return []
    dependent = set(first.writes)
    before: list[Node] = []
    after: list[Node] = []
    for node in between:
        if dependent.isdisjoint(node.reads):
            before.append(node)
        else:
            after.append(node)
            dependent.update(node.writes)
    return [*before, first, last, *after] if dependent.isdisjoint(last.reads) else []
