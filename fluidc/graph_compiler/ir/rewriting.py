"""The one driver for rewrites, of a graph's nodes and of compiled rows alike.

A rule is a pattern and a function, which returns the operations that take over values of the
match, or None to decline. The operations that they replace stay until nothing reads them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import Any, NamedTuple, Protocol

from fluidc.graph_compiler.ir.graph import Graph, Node, Value
from fluidc.graph_compiler.ir.patterns import Match, Operation, Pattern, Values
from fluidc.graph_compiler.ops.math.elementwise import (
    elementwise_add,
    elementwise_mul,
    elementwise_sub,
)
from fluidc.graph_compiler.ops.math.scaling import scale, sum_all
from fluidc.runtime import polynomials
from fluidc.runtime.polynomials import Polynomial

_ELEMENTWISE = {
    elementwise_add: polynomials.add,
    elementwise_sub: polynomials.subtract,
    elementwise_mul: polynomials.multiply,
}


class Rule(NamedTuple):
    pattern: Pattern
    replace: Callable[[Match], Sequence[Operation] | None]


class Rewritable(Values, Protocol):
    def operations(self) -> Sequence[Any]:
        """In an order in which they can run."""

    def is_overwritten(self, value: Any, by_the_time_of: Any) -> bool:
        """Whether `value` has been changed in place when this operation runs."""

    def install(self, new: Sequence[Any], root: Any) -> None:
        """Let `new`, which runs where `root` did, make its values from now on."""


def rewrite(graph: Rewritable, rules: Iterable[Rule]) -> None:
    """Try each rule on each operation, from the last to the first, so that large matches win.

    A rewrite is refused if it would make a cycle, or move a read past a write in place.
    """
    for rule in rules:
        operations = graph.operations()
        existing = {value for operation in operations for value in operation.writes}
        for root in reversed(operations):
            if not root.writes or graph.maker(root.writes[0]) is not root:
                continue
            for match in rule.pattern.matches(graph, root.writes[0], Match()):
                new = rule.replace(match)
                if not new or _reads_too_late(graph, new, root):
                    continue
                if not _makes_a_cycle(graph, new, existing):
                    graph.install(new, root)
                    existing.update(value for each in new for value in each.writes)
                    break


def _reads_too_late(graph: Rewritable, new: Sequence[Operation], root: Operation) -> bool:
    return any(graph.is_overwritten(value, root) for each in new for value in each.reads)


def _makes_a_cycle(graph: Rewritable, new: Sequence[Operation], existing: set[Any]) -> bool:
    makers = {value: operation for operation in new for value in operation.writes}
    # A match holds only what its root depends on. So if no other value changes its maker, the old
    # operations cannot lead back to the new ones.
    is_local = len(existing.intersection(makers)) == 1
    for operation in (each for each in new if not existing.isdisjoint(each.writes)):
        seen, pending = set(), list(operation.reads)
        while pending:
            value = pending.pop()
            maker = makers.get(value) or graph.maker(value)
            if maker is operation:
                return True
            if maker and value not in seen and not (is_local and value in existing):
                seen.add(value)
                pending += maker.reads
    return False


def _broadcasts(operands: Sequence[Value]) -> bool:
    """Whether their declared shapes differ. An unknown size is taken to agree with any other."""
    shapes = [value.static_shape for value in operands]
    if len(set(map(len, shapes))) > 1:
        return True
    return any(len(set(sizes) - {-1}) > 1 for sizes in zip(*shapes, strict=True))


class Nodes:
    """A graph's nodes, to match and to rewrite. `finish` puts the result in the graph."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._makers = graph, graph.producers()
        self._places = [[node] for node in graph.nodes]
        self._positions = {node: position for position, node in enumerate(graph.nodes)}
        self._overwritten = graph.overwrite_positions()

    def operations(self) -> list[Node]:
        return [node for place in self._places for node in place]

    def maker(self, value: Value) -> Node | None:
        return self._makers.get(value)

    def arithmetic(self, operation: Node) -> Callable[..., Polynomial] | None:
        reads, attrs = operation.reads, operation.attrs
        # Scaling integers rounds them.
        if not all(value.is_real for value in reads) or _broadcasts(reads):
            return None
        if operation.op is sum_all:
            return lambda *terms: reduce(polynomials.add, terms)
        if operation.op is scale and len(reads) == 1:
            factor = attrs["scale"]
            offset = attrs["bias"] if attrs["bias_after_scale"] else attrs["bias"] * factor
            return lambda x: polynomials.add(polynomials.constant(offset), x, factor)
        return _ELEMENTWISE.get(operation.op) if list(operation.inputs) == ["X", "Y"] else None

    def is_overwritten(self, value: Value, by_the_time_of: Node) -> bool:
        position = self._positions[by_the_time_of]
        return self._overwritten.get(value, position) < position

    def install(self, new: Sequence[Node], root: Node) -> None:
        position = self._positions[root]
        place = self._places[position]
        place[place.index(root) : place.index(root) + 1] = new
        self._positions.update(dict.fromkeys(new, position))
        self._makers.update((value, node) for node in new for value in node.writes)

    def finish(self) -> None:
        self._graph.nodes = self.operations()
