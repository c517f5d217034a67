"""Rolling a graph's unrolled loops up again."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fluidc.errors import NoCompiledForm
from fluidc.torch.backend.matching import PATTERN, Match, Order, is_opaque, matches_in
from fluidc.torch.backend.periods import Repeat, repeats_in
from fluidc.torch.graphs.building import Graph
from fluidc.torch.graphs.moves import Concat, Overwrite, is_number
from fluidc.torch.graphs.nodes import Node, ordered, readers_in
from fluidc.torch.graphs.primitives import ByElement
from fluidc.torch.graphs.reading import FEWEST_STEPS, concatenated, stacked
from fluidc.torch.graphs.recurrence import Step
from fluidc.torch.graphs.stepping import Plan

# Each loop takes time to compile, and so does each operation of its step.
_MOST_LOOPS, _LONGEST_STEP = 96, 1000
# A stretch that is cut into more loops than this is hardly regular.
_MOST_PIECES = 16
# Fewer repeats without a state, or inside a loop that is left to PyTorch, are not worth rolling.
_MANY_STEPS = 8


class Verdict(NamedTuple):
    """On a stretch of repeated operations, for `report`."""

    first: Node
    steps: int
    # Why it is left to PyTorch, if it is.
    refusal: str | None


class Rolled(NamedTuple):
    inputs: list[Node]
    results: list[Node]
    # The nodes of loops that could not be rolled.
    left: set[Node]
    verdicts: list[Verdict]
    # How many nodes the loops have replaced.
    replaced: int


class _Loop:
    """A match, as a step in a graph of its own. Raises NoCompiledForm if it would not compile."""

    def __init__(self, match: Match, wanted: Sequence[Node]) -> None:
        """`wanted` is its work that later nodes read."""
        self._match, self._graph = match, Graph()
        self._new: dict[Node, Node] = {}
        self._inputs: dict[Node, Sequence[Node]] = {}
        self._fixed: dict[Node, Node] = {}
        # By the work that a state holds, and by its nodes in the steps that have no earlier one.
        self._states: dict[tuple[Node, tuple[Node, ...]], Node] = {}
        self._add_leaves()
        for node in match.pattern:
            self._add(node)
        new_states = self._keep_needed([self._new[match.in_step(x, PATTERN)] for x in wanted])
        # For each of the wanted nodes, the position of its last state, or else of its output.
        self._lasts: dict[Node, int] = {}
        self._outputs: dict[Node, int] = {}
        outputs: dict[Node, int] = {}
        for node in wanted:
            own = self._new[match.in_step(node, PATTERN)]
            if own not in new_states or match.step_of(node) < match.count - 1 or own in outputs:
                self._outputs[node] = outputs.setdefault(own, len(outputs))
            else:
                self._lasts[node] = new_states.index(own)
        states = list(self._states.values())
        step = Step(list(self._inputs), states, list(self._fixed), list(outputs), new_states)
        self.plan = Plan(step, may_sink=True)

    def _keep_needed(self, results: list[Node]) -> list[Node]:
        """Forget the leaves that the results never depend on. It returns the new states."""
        following = {
            state: self._states[work, firsts[1:]] if len(firsts) > 1 else self._new[work]
            for (work, firsts), state in self._states.items()
        }
        needed = set(
            ordered(results, (), lambda x: [following[x]] if x in following else x.operands)
        )
        self._inputs = {x: values for x, values in self._inputs.items() if x in needed}
        self._fixed = {x: value for x, value in self._fixed.items() if x in needed}
        self._states = {key: x for key, x in self._states.items() if x in needed}
        return [following[state] for state in self._states.values()]

    def _add_leaves(self) -> None:
        match, graph = self._match, self._graph
        for leaf, values in match.outer.items():
            is_fixed = all(value is leaf for value in values)
            if is_fixed and is_number(leaf):
                self._new[leaf] = graph.copy_of(leaf, ())
                continue
            self._new[leaf] = node = graph.input(leaf.shape, leaf.dtype)
            if is_fixed:
                self._fixed[node] = leaf
            else:
                self._inputs[node] = values
        for leaf, firsts in match.firsts.items():
            work = match.in_step(leaf, PATTERN)
            for lag in range(len(firsts)):
                key = work, tuple(firsts[lag:])
                if key not in self._states:
                    self._states[key] = graph.input(leaf.shape, leaf.dtype)
            self._new[leaf] = self._states[work, tuple(firsts)]

    def _add(self, node: Node) -> None:
        graph, operands = self._graph, [self._new[x] for x in node.operands]
        if node.is_a(ByElement):
            # A number that differs from step to step is now a tensor.
            operands = [x if is_number(x) else graph.with_rank(x, node.rank) for x in operands]
        self._new[node] = graph.copy_of(node, operands)

    @property
    def operands(self) -> list[Node]:
        inputs = (value for values in self._inputs.values() for value in values)
        return [*inputs, *(firsts[0] for _, firsts in self._states), *self._fixed.values()]

    def build(self, graph: Graph, new: dict[Node, Node]) -> None:
        """Add the wanted nodes to `new`, which has the operands."""
        outputs, lasts = self.plan.build(
            graph,
            self._match.count,
            [stacked([new[value] for value in values]) for values in self._inputs.values()],
            [new[firsts[0]] for _, firsts in self._states],
            [new[value] for value in self._fixed.values()],
        )
        for node, position in self._outputs.items():
            new[node] = graph.selected(outputs[position], 0, self._match.step_of(node))
        new.update((node, lasts[position]) for node, position in self._lasts.items())


def rolled(inputs: Sequence[Node], results: Sequence[Node]) -> Rolled:
    """In a new graph."""
    finder = _Finder(results)
    rebuilder = _Rebuilder(finder.loops, [*inputs, *results])
    new = rebuilder.new
    left = {new[node] for node in finder.left() if node in new}
    return Rolled(
        [new[x] for x in inputs],
        [new[x] for x in results],
        left,
        finder.verdicts,
        len(finder.loops),
    )


class _Finder:
    def __init__(self, results: Sequence[Node]) -> None:
        # With the work that nothing needs, or the last step would often differ from the others.
        self._order = Order(list(results[0].graph) if results else [])
        self._readers = readers_in(ordered(results))
        self._results = set(results)
        self.verdicts: list[Verdict] = []
        # For the work of each loop, that loop.
        self.loops: dict[Node, _Loop] = {}
        self._count = 0
        work = self._order.work
        self._is_taken, self._is_refused = bytearray(len(work)), bytearray(len(work))
        for repeat in repeats_in(list(map(self._order.token, work)), FEWEST_STEPS, _LONGEST_STEP):
            self._try(repeat)
        self.verdicts.sort(key=lambda verdict: verdict.first.number)

    def _try(self, repeat: Repeat) -> None:
        start, stop, period = repeat
        while start < stop and self._is_taken[start]:
            start += 1
        while start < stop and self._is_taken[stop - 1]:
            stop -= 1
        steps, is_inner = (stop - start) // period, all(self._is_refused[start:stop])
        if steps < (2 * _MANY_STEPS if is_inner else FEWEST_STEPS) or any(
            self._is_taken[start:stop]
        ):
            return
        first = self._order.first_step(Repeat(start, stop, period))
        matches = list(matches_in(self._order, first, period, (stop - first) // period))
        count = self._count
        refusal = self._irregularity(start, stop)
        for match in matches if len(matches) <= _MOST_PIECES else ():
            try:
                self._accept(match)
            except NoCompiledForm as reason:
                refusal = str(reason)
        if steps >= _MANY_STEPS:
            self._is_refused[start:stop] = b"\1" * (stop - start)
            if self._count == count and not is_inner:
                self.verdicts.append(Verdict(self._order.work[start], steps, refusal))

    def _irregularity(self, start: int, stop: int) -> str:
        """Why these repeats would be no loop."""
        order = self._order

        def operands_of(node: Node) -> Iterable[Node]:
            return node.operands if order.latest[node] >= start else ()

        for node in ordered(order.work[start:stop], (), operands_of):
            if (
                is_opaque(node)
                and order.latest[node] >= start
                and hasattr(node.primitive, "reason")
            ):
                return node.primitive.reason
        return "its steps differ in what they read"

    def _accept(self, match: Match) -> None:
        if self._count == _MOST_LOOPS:
            raise NoCompiledForm(f"there are over {_MOST_LOOPS} loops in one graph")
        if not match.firsts and match.count < _MANY_STEPS:
            return
        members = self._order.work[match.start : match.stop]
        if not (wanted := self._wanted(members)):
            return
        loop = _Loop(match, wanted)
        self.loops.update(dict.fromkeys(members, loop))
        self._is_taken[match.start : match.stop] = b"\1" * len(members)
        self._count += 1
        self.verdicts.append(Verdict(members[0], match.count, None))

    def _wanted(self, members: list[Node]) -> list[Node]:
        """Those that other work or a result reads, directly or through floating nodes."""
        inside, places = set(members), self._order.places

        def floating_readers(node: Node) -> list[Node]:
            return [reader for reader in self._readers[node] if reader not in places]

        needed: set[Node] = set()
        for node in reversed(ordered(members, (), floating_readers)):
            readers = (x for x in self._readers[node] if x not in inside)
            if node in self._results or any(x in places or x in needed for x in readers):
                needed.add(node)
        return [node for node in members if node in needed]

    def left(self) -> set[Node]:
        """Compiling them one by one would take long, and gain little."""
        pairs = zip(self._order.work, self._is_taken, self._is_refused, strict=True)
        work = [node for node, is_taken, is_refused in pairs if is_refused and not is_taken]
        # A few first or last steps may have been peeled off.
        if len(work) * 4 < sum(self._is_refused) and len(work) < _LONGEST_STEP:
            return set()
        places = self._order.places
        return set(ordered(work, (), lambda node: [x for x in node.operands if x not in places]))


class _Rebuilder:
    """Copies what the results need, with its loops rolled and its buffers joined at once."""

    def __init__(self, loops: dict[Node, _Loop], results: Sequence[Node]) -> None:
        self._loops, self._graph = loops, Graph()
        self.new: dict[Node, Node] = {}
        self._unvisited = set(loops.values())
        nodes = ordered(results, (), self._needs_once)
        self._readers = readers_in(node for node in nodes if node not in loops)
        self._kept = {*results, *(x for loop in set(loops.values()) for x in loop.operands)}
        for node in nodes:
            if not self._is_absorbed(node):
                self._copy(node)

    def _needs_once(self, node: Node) -> Sequence[Node]:
        loop = self._loops.get(node)
        if loop is None:
            return node.operands
        is_new = loop in self._unvisited
        self._unvisited.discard(loop)
        return loop.operands if is_new else ()

    def _is_absorbed(self, node: Node) -> bool:
        """Whether it is only a stage in the filling of a buffer."""
        readers = self._readers[node]
        if not node.is_a((Concat, Overwrite)) or len(readers) != 1:
            return False
        if node in self._kept or node in self._loops:
            return False
        (reader,) = readers
        is_alike = (
            reader.is_a(type(node.primitive)) and reader.primitive.axis == node.primitive.axis
        )
        return is_alike and (node.is_a(Concat) or reader.operands[0] is node)

    def _needs(self, node: Node) -> list[Node]:
        if node in self._loops:
            return self._loops[node].operands
        found, pending = [], list(reversed(node.operands))
        while pending:
            x = pending.pop()
            if self._is_absorbed(x):
                pending += reversed(x.operands)
            else:
                found.append(x)
        return found

    def _copy(self, root: Node) -> None:
        """A loop may need nodes that were made after its first."""
        new, pending = self.new, [root]
        while pending:
            node = pending.pop()
            if node in new:
                continue
            needed = self._needs(node)
            if missing := [x for x in needed if x not in new]:
                pending += [node, *reversed(missing)]
            elif node in self._loops:
                self._loops[node].build(self._graph, new)
            else:
                new[node] = self._rebuilt(node, [new[x] for x in needed])

    def _rebuilt(self, node: Node, operands: list[Node]) -> Node:
        if node.is_a(Concat):
            return concatenated(operands, node.primitive.axis)
        if node.is_a(Overwrite):
            return self._filled(node, operands[0], operands[1:])
        return self._graph.copy_of(node, operands)

    def _filled(self, last: Node, buffer: Node, parts: list[Node]) -> Node:
        axis, starts, write = last.primitive.axis, [], last
        for _ in parts:
            starts.append(write.primitive.start)
            write = write.operands[0]
        # For each position: the tensor that was last written there, and the position in that.
        sources = [(buffer, position) for position in range(buffer.shape[axis])]
        for start, part in zip(reversed(starts), parts, strict=True):
            size = part.shape[axis]
            sources[start : start + size] = [(part, position) for position in range(size)]
        runs: list[list] = []
        for source, position in sources:
            if runs and runs[-1][0] is source and runs[-1][1] + runs[-1][2] == position:
                runs[-1][2] += 1
            else:
                runs.append([source, position, 1])
        return concatenated([self._graph.window(x, axis, *run) for x, *run in runs], axis)
