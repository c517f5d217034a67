"""Telling whether repeated operations are the steps of one loop.

Python ran them in order, so a loop is a stretch in which that order repeats. Only *work* has a
place in the order. Other nodes *float*: views, which `unbind` makes all at once; what every step
asks for, but only the first computes; writes to a buffer; and what is left to PyTorch.

One step is the pattern. Each node that it reads is a *leaf* of one of two kinds:

    earlier work of the loop    a state. In the first steps, whatever stands in its place
    from before the loop        fixed if all steps read the same node, and otherwise an input

Every step, the pattern's included, is then compared with the pattern, node by node. So the loop,
unrolled, is the graph again, and it ends before the first step that differs in any way.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from fluidc.torch.backend.periods import Repeat
from fluidc.torch.graphs.moves import Concat, Draw, Overwrite, Reshape
from fluidc.torch.graphs.nodes import Input, Node, ordered
from fluidc.torch.graphs.reading import FEWEST_STEPS


def _floats(node: Node) -> bool:
    if node.is_a(Draw):
        return False
    if node.is_a(Concat):
        # As in `outputs = cat([outputs, y])`, whose shape is never the same twice.
        ends = node.operands[0], node.operands[-1]
        if any(x.primitive == node.primitive for x in ends):
            return True
    is_shared = node.requests >= FEWEST_STEPS - 1
    is_move = node.primitive.is_view or node.is_a(Overwrite)
    return is_shared or is_move or node.is_inlined or not node.operands or is_opaque(node)


def is_opaque(node: Node) -> bool:
    source = node.operands[0] if node.operands and node.operands[0].dtype is None else node
    return not source.primitive.is_native and not source.is_a((Draw, Input))


def _with_trailing_work_in_place(nodes: Sequence[Node]) -> list[Node]:
    """Right behind the last work that it needs. Floating nodes come as early as they can too."""
    times: dict[Node, int] = {}
    for node in nodes:
        is_early = node.is_trailing or _floats(node)
        earliest = max((times[x] for x in node.operands), default=-1)
        times[node] = earliest if is_early else node.number
    return sorted(nodes, key=lambda node: (times[node], node.number))


class Order:
    def __init__(self, nodes: Sequence[Node]) -> None:
        nodes = _with_trailing_work_in_place(nodes)
        self.work = [node for node in nodes if not _floats(node)]
        self.places = {node: place for place, node in enumerate(self.work)}
        # The place of the last work that a node depends on.
        self.latest: dict[Node, int] = {}
        # For a view, the weight that it is of.
        self._weights: dict[Node, Node | None] = {}
        for node in nodes:
            inherited = max((self.latest[x] for x in node.operands), default=-1)
            self.latest[node] = self.places.get(node, inherited)
            if node.primitive.is_view:
                self._weights[node] = self._weights.get(node.operands[0])
            elif node.is_a(Input) and node.primitive.is_weight:
                self._weights[node] = node

    def token(self, node: Node) -> Hashable:
        """Equal for the same work in two steps, but not for two layers of the same sizes."""
        kind = node.primitive.method if node.is_a(Draw) else node.primitive
        return kind, node.shape, node.dtype, *map(self._weights.get, node.operands)

    def first_step(self, repeat: Repeat) -> int:
        """Of all the places where a step could begin, that which the least state crosses."""
        period = repeat.period
        first = repeat.start + 2 * period
        last_reads = {}
        for place in range(first, first + 2 * period):
            for source in self._work_read_by(self.work[place], repeat.start):
                last_reads[source] = place
        changes = [0] * (period + 1)
        for source, last in last_reads.items():
            begin, end = max(self.places[source] + 1 - first, 0), min(last + 1 - first, period)
            if begin < end:
                changes[begin] += source.size
                changes[end] -= source.size
        sizes = list(itertools.accumulate(changes[:period]))
        return repeat.start + sizes.index(min(sizes))

    def _work_read_by(self, node: Node, start: int) -> list[Node]:
        def operands_of(x: Node) -> Sequence[Node]:
            return () if x in self.places or self.latest[x] < start else x.operands

        found = ordered(node.operands, (), operands_of)
        return [x for x in found if self.places.get(x, -1) >= start]


@dataclass
class Match:
    """The steps from `start` on in the order."""

    order: Order
    start: int
    period: int
    count: int = 0
    # The nodes of the pattern, other than its leaves.
    pattern: list[Node] = field(default_factory=list)
    # For each leaf, its nodes in all steps; or for a state, in those that have no earlier one.
    outer: defaultdict[Node, list[Node]] = field(default_factory=lambda: defaultdict(list))
    firsts: defaultdict[Node, list[Node]] = field(default_factory=lambda: defaultdict(list))

    @property
    def stop(self) -> int:
        return self.start + self.count * self.period

    def step_of(self, node: Node) -> int:
        return (self.order.places[node] - self.start) // self.period

    def in_step(self, node: Node, step: int) -> Node:
        """The same work in another step."""
        offset = (self.order.places[node] - self.start) % self.period
        return self.order.work[self.start + step * self.period + offset]


# The pattern is this step, so a state may come from as many steps before.
PATTERN = FEWEST_STEPS - 1


def matches_in(order: Order, start: int, period: int, count: int) -> Iterator[Match]:
    while count >= FEWEST_STEPS:
        match = Match(order, start, period)
        while match.count < count and _add_step(match):
            match.count += 1
        taken = match.count if match.count >= FEWEST_STEPS else 1
        if taken > 1:
            yield match
        start, count = start + taken * period, count - taken


def _add_step(match: Match) -> bool:
    order, step = match.order, match.count
    begin = match.start + PATTERN * match.period
    own = order.work[begin : begin + match.period]
    pending = [(node, match.in_step(node, step)) for node in own]
    same: dict[Node, Node] = {}
    outer, firsts, inner = [], [], []
    while pending:
        node, other = pending.pop()
        if node in same:
            if same[node] is not other:
                return False
            continue
        same[node] = other
        if (node.shape, node.dtype) != (other.shape, other.dtype):
            return False
        is_outer = order.latest.get(other, -1) < match.start
        if order.latest[node] < match.start and not node.is_inlined:
            if not is_outer:
                return False
            outer.append(node)
            continue
        if node in order.places:
            source = step - PATTERN + match.step_of(node)
            if not (is_outer if source < 0 else other is match.in_step(node, source)):
                return False
            if source < 0:
                firsts.append(node)
            if source < step:
                continue
        if is_outer and node.is_a(Reshape) and not node.operands[0].is_inlined:
            # Here it may have merged with the reshaping that made the first state.
            before = other.graph.reshaped(other, node.operands[0].shape)
            pending.append((node.operands[0], before))
        elif _do_the_same(node, other):
            pending += zip(node.operands, other.operands, strict=True)
        else:
            return False
        inner.append(node)
    for leaves, found in ((match.outer, outer), (match.firsts, firsts)):
        for node in found:
            leaves[node].append(same[node])
    match.pattern = match.pattern or sorted(inner, key=lambda node: node.number)
    return True


def _do_the_same(node: Node, other: Node) -> bool:
    if node.is_a(Draw) and other.is_a(Draw):
        return vars(node.primitive) == vars(other.primitive)
    is_alike = node.primitive == other.primitive and len(node.operands) == len(other.operands)
    return is_alike and not is_opaque(node)
