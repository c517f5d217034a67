"""Making further rows of a step's independent heads or channels.

Threads share a loop's rows, so one sequence would keep one thread busy. If no operation mixes the
second axis, a state of `[1, 8, 64, 64]` runs as `[4, 2, 64, 64]` instead.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fluidc.torch.graphs.building import Graph
from fluidc.torch.graphs.moves import AlongAxis, Expand, Permute, Reshape, is_number
from fluidc.torch.graphs.nodes import Node, Shape, following, ordered
from fluidc.torch.graphs.primitives import ByElement, Linear, Matmul, Reduce
from fluidc.torch.graphs.recurrence import Step

# With fewer elements of state, a row is not worth a thread.
_FEWEST_ELEMENTS = 512


class Heads:
    """`step` is the one to run: with `groups` rows for each of the given one's."""

    def __init__(self, step: Step) -> None:
        self._given = self.step = step
        self._batch, self.groups = step.states[0].shape[0], 1
        if step.states[0].rank < 2:
            return
        self._width = step.states[0].shape[1]
        nodes = ordered([*step.given, *step.results])
        self._varying = following(nodes, [*step.inputs, *step.states])
        self._weights = {x for node in nodes if node.is_a(Linear) for x in node.operands[1:]}
        self.groups = self._most_groups() if self._are_independent(nodes) else 1
        if self.groups > 1:
            self.step = step.rewritten(self._regrouped)

    def _most_groups(self) -> int:
        wanted = -(-torch.get_num_threads() // self._batch)
        elements = sum(state.size for state in self._given.states) // self._batch
        most = min(self._width, elements // _FEWEST_ELEMENTS)
        options = [count for count in range(1, most + 1) if self._width % count == 0] or [1]
        return next((count for count in options if count >= wanted), options[-1])

    def _has_heads(self, node: Node) -> bool:
        return node.shape[:2] == (self._batch, self._width)

    def _are_independent(self, nodes: Sequence[Node]) -> bool:
        if not all(x in self._varying and self._has_heads(x) for x in self._given.results):
            return False
        return all(self._keeps_heads(node) for node in nodes if node in self._varying)

    def _keeps_heads(self, node: Node) -> bool:
        if node.rank < 2 or node.shape[0] != self._batch:
            return False
        primitive, operands = node.primitive, node.operands
        fixed = [x for x in operands if x not in self._varying and not is_number(x)]
        if node.is_a(Linear):
            return node.rank > 2 and fixed == list(operands[1:])
        if any(x.operands or x in self._weights or x.rank < 2 for x in fixed):
            return False
        if not any(map(self._has_heads, (node, *operands))) and not fixed:
            # Each group computes all of it.
            return node.is_a(ByElement | Reshape) or not operands
        if not self._has_heads(node) or any(
            x.shape[1:2] not in ((), (1,), (self._width,)) for x in operands
        ):
            return False
        if isinstance(primitive, Reshape):
            return self._has_heads(operands[0])
        if isinstance(primitive, AlongAxis):
            return primitive.axis > 1
        if isinstance(primitive, Reduce):
            return min(primitive.axes) > 1
        if isinstance(primitive, Permute):
            return primitive.order[:2] == (0, 1)
        if isinstance(primitive, Matmul):
            return node.rank > 3
        return not operands or isinstance(primitive, ByElement | Expand)

    def _is_divided(self, node: Node) -> bool:
        if node in self._varying:
            return self._has_heads(node)
        return node not in self._weights and node.shape[1:2] == (self._width,)

    def _shape(self, node: Node) -> Shape:
        is_shared = node not in self._varying and not self._is_divided(node)
        if is_shared and (
            node in self._weights or node.shape[:1] != (self._batch,) or self._batch == 1
        ):
            return node.shape
        width = node.shape[1] // self.groups if self._is_divided(node) else node.shape[1]
        return (self._batch * self.groups, width, *node.shape[2:])

    def _regrouped(self, graph: Graph, node: Node, operands: list[Node]) -> Node:
        if not operands:
            return graph.add(node.primitive, (), self._shape(node), node.dtype)
        return node.primitive.rebuilt(node, operands, self._shape(node))

    def _entering(self, whole: Node, node: Node) -> Node:
        """`whole` has the shape of `node`, perhaps behind an axis of time."""
        graph, shape = whole.graph, self._shape(node)
        if shape == node.shape:
            return whole
        time = whole.shape[: whole.rank - node.rank]
        groups = self.groups if self._is_divided(node) else 1
        apart = graph.reshaped(whole, (*time, node.shape[0], groups, *shape[1:]))
        rows = graph.expanded(apart, (*time, self._batch, self.groups, *shape[1:]))
        return graph.reshaped(rows, (*time, *shape))

    def run(
        self,
        loop: Callable[[list[Node], list[Any]], list[Node]],
        inputs: list[Node],
        states: list[Node],
        fixed: list[Node],
        lengths: Node | None,
    ) -> tuple[list[Node], list[Node]]:
        """The outputs and the last states, as the given step would make them."""
        graph, count, step = inputs[0].graph, inputs[0].shape[0], self.step
        operands = [*inputs, *states, *fixed]
        if self.groups > 1:
            operands = list(map(self._entering, operands, self._given.given))
        if lengths is not None:
            each = graph.expanded(graph.reshaped(lengths, (-1, 1)), (self._batch, self.groups))
            operands.append(graph.reshaped(each, [-1]))
        kinds = [((count, *x.shape), x.dtype) for x in step.outputs]
        results = loop(operands, kinds + [(x.shape, x.dtype) for x in step.states])
        shapes = [(count, *x.shape) for x in self._given.outputs]
        shapes += [x.shape for x in self._given.states]
        results = list(map(graph.reshaped, results, shapes))
        return results[: len(kinds)], results[len(kinds) :]
