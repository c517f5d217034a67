"""Finding groups of neighbouring operators, and making a `map` of each."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from fluidc.graph_compiler.dtypes import VarType
from fluidc.graph_compiler.ir.graph import Graph, Node, Value
from fluidc.graph_compiler.ir.row_form import obstacle

# A longer chain's rows would not stay in the cache.
MOST_NODES = 64


def general_graphs(graph: Graph) -> Iterator[Graph]:
    """The graphs that may run operator by operator: all but the bodies of compiled recurrences."""
    for node in graph.nodes:
        is_compiled_task = node.is_compiled and node.op.native
        for body in node.bodies:
            if not is_compiled_task or obstacle(body.nodes):
                yield from general_graphs(body)
    yield graph


def has_only_tensors(node: Node) -> bool:
    values = [*node.reads, *node.writes]
    return len(values) <= MOST_NODES and all(
        v.type == VarType.LOD_TENSOR and v.static_shape for v in values
    )


def signature(node: Node) -> object:
    """Nodes that have the same one compile alike."""
    values = [*node.reads, *node.writes]
    return (
        node.type,
        repr(node.attrs),
        tuple(node.inputs),
        *((v.static_shape, v.dtype) for v in values),
    )


def find_chains(
    graph: Graph,
    members: set[Node],
    continues: Callable[[Value, Node], bool],
) -> list[list[Node]]:
    """Groups that can each run where their last node is.

    A chain stays open until another node reads one of its values, or changes something in place.
    """
    chains: list[list[Node]] = []
    open_chains: dict[Value, list[Node]] = {}

    def close(chain: list[Node]) -> None:
        for member in chain:
            for value in member.writes:
                open_chains.pop(value, None)

    for node in graph.nodes:
        if node.overwritten:
            open_chains.clear()
        for value in node.reads:
            if value in open_chains and not (node in members and continues(value, node)):
                close(open_chains[value])
        if node not in members:
            continue
        chain: list[Node] = []
        chains.append(chain)
        for value in node.reads:
            earlier = open_chains.get(value, [])
            close(earlier)
            if len(chain) + len(earlier) < MOST_NODES:
                chain += earlier
                earlier.clear()
        chain.append(node)
        open_chains.update((value, chain) for member in chain for value in member.writes)
    return [chain for chain in chains if chain]


def replace_by_maps(graph: Graph, chains: list[list[Node]]) -> None:
    uses = graph.use_counts()
    regions = {}
    for chain in chains:
        body = Graph(nodes=chain)
        inner_uses = body.use_counts()
        outputs = [v for node in chain for v in node.writes if uses[v] > inner_uses[v]]
        inside = {value: value.renamed(value.name) for value in outputs}
        body.results = outputs
        body.replace_values(inside)
        for node in chain:
            node.outputs = {s: [inside.get(v, v) for v in vs] for s, vs in node.outputs.items()}
        region = chain[-1].derived("map", {}, {"Out": outputs})
        region.label = " + ".join(dict.fromkeys(node.label for node in chain))
        region.body, region.is_compiled = body, True
        region.update_captures()
        regions[chain[-1]] = region
    absorbed = {node for chain in chains for node in chain[:-1]}
    graph.nodes = [regions.get(node, node) for node in graph.nodes if node not in absorbed]
