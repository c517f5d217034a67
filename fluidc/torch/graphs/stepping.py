"""Dividing a step's work, so that the loop holds only what it can and what it must.

    for t in range(steps):
        h = cell(dropout(embed(words[t])), h)     the lookup and the draw: before, for all steps
        loss += cross_entropy(head(h), labels[t]) the head, the loss and its sum: after

Element-wise work and products stay inside, where the loop compiler orders them for the cache.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from fluidc.errors import NoCompiledForm
from fluidc.torch.graphs.building import Graph, with_size
from fluidc.torch.graphs.fitting import batch_axis, unfit_nodes
from fluidc.torch.graphs.heads import Heads
from fluidc.torch.graphs.moves import Draw, is_number
from fluidc.torch.graphs.nodes import Input, Node, Shape, following, ordered, readers_in
from fluidc.torch.graphs.primitives import Along, ByElement
from fluidc.torch.graphs.recurrence import Loop, Step, results_of


def _varying(step: Step, nodes: Sequence[Node]) -> set[Node]:
    draws = (node for node in nodes if node.is_a(Draw))
    return following(nodes, [*step.inputs, *step.states, *draws])


class Plan:
    """Raises NoCompiledForm if a state depends on work that a compiled loop cannot do.

    Unless it `may_sink` work behind the loop, each output comes from the loop itself.
    """

    def __init__(
        self, step: Step, may_sink: bool, has_lengths: bool = False, reverse: bool = False
    ) -> None:
        self._step = step
        self._sums = _running_sums(step) if may_sink else {}
        inner = _without_sums(step, self._sums)
        if may_sink:
            self._division = _best_division(inner)
        else:
            self._division = _Division(inner, step.states[0].shape[0], False, has_lengths, reverse)
        self.loop = self._division.loop
        # Whatever cannot be built fails now.
        graph = Graph()
        self.build(
            graph,
            2,
            [graph.input((2, *x.shape), x.dtype) for x in step.inputs],
            [graph.input(x.shape, x.dtype) for x in step.states],
            [graph.input(x.shape, x.dtype) for x in step.fixed],
            graph.input(step.states[0].shape[:1], torch.int64) if has_lengths else None,
        )

    def build(
        self,
        graph: Graph,
        count: int,
        inputs: Sequence[Node],
        firsts: Sequence[Node],
        fixed: Sequence[Node],
        lengths: Node | None = None,
    ) -> tuple[list[Node], list[Node]]:
        """The outputs of `count` steps, and the last states."""
        step, sums = self._step, self._sums
        starts = [first for position, first in enumerate(firsts) if position not in sums]
        made, lasts = self._division.build(graph, count, inputs, starts, fixed, lengths)
        outputs, terms = made[: len(step.outputs)], made[len(step.outputs) :]
        for position, term in zip(sums, terms, strict=True):
            first, new = firsts[position], step.new_states[position]
            term = graph.reshaped(term, (count, *first.shape))
            lasts.insert(
                position, first + graph.reshaped(graph.reduced("sum", term, [0]), first.shape)
            )
            for index in (i for i, output in enumerate(step.outputs) if output is new):
                outputs[index] = (
                    graph.add(Along(0, "cumsum"), [term], term.shape, term.dtype) + first
                )
        return (
            [
                graph.reshaped(y, (count, *x.shape))
                for y, x in zip(outputs, step.outputs, strict=True)
            ],
            [graph.reshaped(y, x.shape) for y, x in zip(lasts, step.states, strict=True)],
        )


def _running_sums(step: Step) -> dict[int, Node]:
    """For each small state that is only added to, as a loss is, what a step adds."""
    readers, found = readers_in(ordered(step.results)), {}
    for position, (state, new) in enumerate(zip(step.states, step.new_states, strict=True)):
        if not state.is_real or (state.rank > 1 and state.size > 1):
            continue
        total, terms = state, []
        while total is not new and len(readers[total]) == 1 and total not in step.results:
            (reader,) = readers[total]
            is_first = reader.operands[0] is total
            if reader.primitive.label != "add" and not (
                reader.primitive.label == "sub" and is_first
            ):
                break
            term = reader.operands[is_first]
            terms.append(term * -1 if reader.primitive.label == "sub" else term)
            total = reader
        if terms and total is new and not readers[new] and step.new_states.count(new) == 1:
            found[position] = state.graph.expanded(sum(terms[1:], terms[0]), state.shape)
    return found


def _without_sums(step: Step, sums: dict[int, Node]) -> Step:
    """Their terms are further outputs."""
    kept = [position for position in range(len(step.states)) if position not in sums]
    terms = {step.new_states[position]: term for position, term in sums.items()}
    return step._replace(
        states=[step.states[position] for position in kept],
        new_states=[step.new_states[position] for position in kept],
        outputs=[*(terms.get(output, output) for output in step.outputs), *sums.values()],
    )


def _best_division(step: Step) -> _Division:
    """Nothing says which axis is the batch. That of `[1, 8, 64]` may be of 8, or of 1."""
    shape = max((state.shape for state in step.states), key=math.prod, default=())
    batches = [next((size for size in shape[:-1] or shape if size != 1), 1), *shape[:1]]
    found, refusals = [], []
    for batch in dict.fromkeys(batches):
        try:
            found.append(_Division(step, batch, may_sink=True))
        except NoCompiledForm as reason:
            refusals.append(reason)
    if found:
        return min(found, key=lambda division: division.stored)
    try:
        return _Division(_as_one_row(step), 1, may_sink=True)
    except NoCompiledForm:
        raise refusals[0] from None


def _as_one_row(step: Step) -> Step:
    """With a batch of 1 in front, for a step that has no batch axis, or that works along it."""
    varying = _varying(step, ordered(step.results))

    def lifted(graph: Graph, node: Node, operands: list[Node]) -> Node:
        if node not in varying:
            return graph.copy_of(node, operands)
        if not operands:
            return graph.add(node.primitive, (), (1, *node.shape), node.dtype)
        pairs = zip(operands, node.operands, strict=True)
        return node.primitive.over_time(
            node, [graph.reshaped(x, (1, *own.shape)) for x, own in pairs], 1
        )

    return step.rewritten(lifted)


def _with_rows(step: Step, batch: int) -> Step:
    """What varies in time but has no batch, as `1 / t` does, gets one where it meets a batch."""
    nodes = ordered(step.results)
    outer = _varying(step, nodes) - following(nodes, step.states)

    def widened(graph: Graph, node: Node, operands: list[Node]) -> Node:
        axis = batch_axis(node.shape, batch)
        if axis is not None and node.is_a(ByElement):
            for position, x in enumerate(node.operands):
                if x in outer and x.shape[axis] != batch:
                    operands[position] = graph.expanded(
                        operands[position], with_size(x.shape, axis, batch)
                    )
        return graph.copy_of(node, operands)

    return step.rewritten(widened)


class _Division:
    """The nodes that are in the loop, and the `loop` itself, if there is a state."""

    def __init__(
        self,
        step: Step,
        batch: int,
        may_sink: bool,
        has_lengths: bool = False,
        reverse: bool = False,
    ) -> None:
        self._step = step = _with_rows(step, batch)
        self._batch, self._has_lengths, self._nodes = batch, has_lengths, ordered(step.results)
        self._varying = _varying(step, self._nodes)
        self.loop: Loop | None = None
        # What the loop gives to later work, and what it takes from earlier work.
        self._given: list[Node] = []
        self._taken: list[Node] = []
        self._fixed: list[Node] = []
        if not step.states:
            return
        self._dtype = next((x.dtype for x in step.states if x.is_real), torch.float32)
        if any(state.dtype not in (self._dtype, torch.bool) for state in step.states):
            raise NoCompiledForm("a state holds integers, or the states differ in dtype")
        if any(batch_axis(state.shape, batch) is None for state in step.states):
            raise NoCompiledForm("its states do not share a batch axis")
        inside = self._inside(may_sink)
        self._heads = Heads(self._core(inside, may_sink))
        self.loop = Loop(self._heads.step, has_lengths, reverse)

    @property
    def stored(self) -> int:
        """The elements that the loop takes and gives in each step."""
        return sum(node.size for node in (*self._taken, *self._given))

    def _inside(self, may_sink: bool) -> set[Node]:
        step, nodes = self._step, self._nodes
        stateful = following(nodes, step.states)
        unfit = unfit_nodes(nodes, self._varying, stateful, self._batch, self._dtype)
        needed = set(ordered(step.new_states if may_sink else step.results))
        late = [node for node in unfit if node in stateful]
        for node in filter(needed.__contains__, late):
            raise NoCompiledForm(unfit[node])
        sunk, readers = following(nodes, late), readers_in(nodes)
        for node in reversed(nodes):
            # Such as a projection onto a vocabulary: the loop gives the smaller tensor.
            if node in stateful and node not in needed and sunk.issuperset(readers[node]):
                grows = all(x.size <= node.size for x in node.operands if x in self._varying)
                if grows and readers[node] and node.operands:
                    sunk.add(node)
        early = set(ordered(node for node in unfit if node not in stateful))
        outside = early | (set(nodes) - self._varying) | set(step.inputs)
        return set(ordered([*needed, *(stateful - sunk)], outside))

    def _rows(self, node: Node) -> Shape:
        """Its shape as it enters or leaves the loop."""
        axis = batch_axis(node.shape, self._batch)
        if axis is not None:
            return node.shape[axis:]
        if node not in self._varying or node.size % self._batch or self._has_lengths:
            raise NoCompiledForm("one of its outputs has no batch axis")
        return self._batch, node.size // self._batch

    def _core(self, inside: set[Node], may_sink: bool) -> Step:
        step, graph = self._step, Graph()
        self._given = list(step.outputs)
        if may_sink:
            later = ordered(step.outputs, inside)
            read = [*step.outputs, *(x for node in later for x in node.operands)]
            stateful = following(self._nodes, step.states)
            self._given = [x for x in dict.fromkeys(read) if x in inside and x in stateful]
        results = [*self._given, *step.new_states]
        members = ordered(results, set(self._nodes) - inside)
        read = [*results, *(x for node in members for x in node.operands)]
        outer = [x for x in dict.fromkeys(read) if x not in inside]
        self._taken = [x for x in outer if x in self._varying]
        self._fixed = [x for x in outer if x not in self._varying and not is_number(x)]
        inputs = [graph.input(self._rows(x), x.dtype) for x in self._taken]
        states = [graph.input(self._rows(x), self._dtype) for x in step.states]
        fixed = [graph.input(x.shape, x.dtype) for x in self._fixed]
        new = {x: graph.copy_of(x, ()) for x in outer if is_number(x)}
        for x, y in zip(
            [*self._taken, *step.states, *self._fixed], [*inputs, *states, *fixed], strict=True
        ):
            new[x] = graph.cast(graph.reshaped(y, x.shape), x.dtype)
        for node in members:
            if node not in new:
                new[node] = graph.copy_of(node, [new[x] for x in node.operands])
        outputs, new_states = (
            [graph.reshaped(new[x], self._rows(x)) for x in group]
            for group in (self._given, step.new_states)
        )
        # The number of steps comes from an input.
        inputs = inputs or [graph.input((self._batch, 1), self._dtype)]
        return Step(
            inputs, states, fixed, outputs, [graph.cast(x, self._dtype) for x in new_states]
        )

    def build(
        self,
        graph: Graph,
        count: int,
        inputs: Sequence[Node],
        firsts: Sequence[Node],
        fixed: Sequence[Node],
        lengths: Node | None,
    ) -> tuple[list[Node], list[Node]]:
        step = self._step
        pairs = zip(step.inputs, inputs, strict=True)
        known = {x: graph.reshaped(y, (count, *x.shape)) for x, y in pairs}
        known.update(zip(step.fixed, fixed, strict=True))
        if self.loop is None:
            return self._for_all_steps(graph, count, known, step.outputs), []
        if lengths is not None:
            known.update(self._without_padding(graph, known, lengths))
        taken = self._for_all_steps(graph, count, known, self._taken)
        sequences = [
            graph.reshaped(y, (count, *self._rows(x)))
            for x, y in zip(self._taken, taken, strict=True)
        ]
        states = [
            graph.cast(graph.reshaped(y, self._rows(x)), self._dtype)
            for x, y in zip(step.states, firsts, strict=True)
        ]
        self._compute(graph, count, known, self._fixed)
        outputs, lasts = self._heads.run(
            functools.partial(results_of, self.loop),
            sequences or [graph.full((count, self._batch, 1), 0, self._dtype)],
            states,
            [known[x] for x in self._fixed],
            lengths,
        )
        made = {
            x: graph.reshaped(y, (count, *x.shape))
            for x, y in zip(self._given, outputs, strict=True)
        }
        lasts = [graph.cast(y, x.dtype) for x, y in zip(step.states, lasts, strict=True)]
        if all(output in made for output in step.outputs):
            return [made[output] for output in step.outputs], lasts
        return self._for_all_steps(graph, count, known | made, step.outputs), lasts

    def _without_padding(
        self, graph: Graph, known: dict[Node, Node], lengths: Node
    ) -> dict[Node, Node]:
        """Work before the loop sees all steps, and padding may be no valid index."""
        early = [x for x in ordered(self._taken) if x in self._varying and not x.is_a(Input)]
        cleaned = {}
        for x in {x for node in early for x in node.operands} & set(self._step.inputs):
            if x.is_real and any(
                node.has_gradient for node in following(early, [x]) & set(self._taken)
            ):
                raise NoCompiledForm("it would have to compute on padding")
            whole = known[x]
            ends = graph.reshaped(lengths, (1, -1, *[1] * (whole.rank - 2)))
            times = graph.positions(whole.shape[0], 0, whole.rank)
            cleaned[x] = graph.where(graph.combined("lt", times, ends), whole, 0)
        return cleaned

    def _for_all_steps(
        self, graph: Graph, count: int, known: dict[Node, Node], wanted: Sequence[Node]
    ) -> list[Node]:
        self._compute(graph, count, known, wanted)
        return [graph.expanded(known[x], (count, *x.shape)) for x in wanted]

    def _compute(
        self, graph: Graph, count: int, known: dict[Node, Node], wanted: Sequence[Node]
    ) -> None:
        """Add to `known`, in which a node that varies has time for its first axis."""
        for node in ordered(wanted, known):
            operands = [known[x] for x in node.operands]
            if node not in self._varying:
                known[node] = graph.copy_of(node, operands)
            elif node.is_a(Draw):
                draw = replace(node.primitive, is_of_loop=True)
                known[node] = graph.add(draw, (), (count, *node.shape), node.dtype)
            else:
                pairs = zip(operands, node.operands, strict=True)
                operands = [graph.with_rank(y, x.rank + 1) for y, x in pairs]
                known[node] = node.primitive.over_time(node, operands, count)
