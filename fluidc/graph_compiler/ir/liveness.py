"""Which values some others depend on. `dead_code.py` drops the nodes that make none of them."""

from collections.abc import Callable, Iterable, Iterator

from fluidc.graph_compiler.ir.graph import Graph, Value


def values_behind(
    values: Iterable[Value], sources_of: Callable[[Value], Iterable[Value]]
) -> set[Value]:
    """These values, their sources, the sources of those, and so on."""
    found, pending = set(), list(values)
    while pending:
        value = pending.pop()
        if value not in found:
            found.add(value)
            pending += sources_of(value)
    return found


def sources_in(graph: Graph) -> Callable[[Value], list[Value]]:
    """For each value, what the node that makes it reads."""
    makers = graph.producers()
    return lambda value: makers[value].reads if value in makers else []


def read_for_effects(graph: Graph) -> Iterator[Value]:
    return (value for node in graph.nodes if node.has_effects for value in node.reads)


def part_for(graph: Graph, results: list[Value]) -> Graph:
    """The params and the nodes that these values need, which it shares with `graph`."""
    needed = values_behind(results, sources_in(graph))
    nodes = [node for node in graph.nodes if not needed.isdisjoint(node.writes)]
    return Graph([value for value in graph.params if value in needed], nodes, results)
