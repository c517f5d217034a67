"""A loop's reads of one step after another, and their inverse: all those steps as one tensor."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np
import torch

from fluidc.torch.graphs.building import with_size
from fluidc.torch.graphs.moves import Concat, Constant, Permute, Window
from fluidc.torch.graphs.nodes import Node, ordered
from fluidc.torch.graphs.primitives import ByElement

FEWEST_STEPS = 4
# An operation expands its operands if its result is this many times as large as each.
_EXPANSION = 4
# How many operations back such a one is looked for.
_DEEPEST = 6


def step_of(x: Node, axis: int, position: int) -> Node:
    """`x.select(axis, position)`.

    Where a model has multiplied small tensors out into a large one for all steps, as Mamba does,
    this computes the one step from the small ones instead.
    """
    graph = x.graph
    if x.shape[axis] < FEWEST_STEPS or not _expands(x, axis, _DEEPEST):
        return graph.selected(x, axis, position)
    if x.is_a(Permute):
        inner = x.primitive.order[axis]
        order = [each - (each > inner) for each in x.primitive.order if each != inner]
        return graph.permuted(step_of(x.operands[0], inner, position), order)
    shape = x.shape[:axis] + x.shape[axis + 1 :]
    operands = [
        step_of(y, axis, position if y.shape[axis] > 1 else 0) if y.shape else y for y in x.operands
    ]
    result = x.primitive.rebuilt(x, operands, shape)
    result.is_inlined = True
    return result


def _expands(x: Node, axis: int, depth: int) -> bool:
    if x.is_a(Permute):
        return _expands(x.operands[0], x.primitive.order[axis], depth)
    if not depth or not x.is_a(ByElement):
        return False
    large = [y for y in x.operands if y.size * _EXPANSION > x.size]
    return all(_expands(y, axis, depth - 1) for y in large)


def product_by_steps(x: Node, y: Node) -> Node:
    """`x @ y`. If it reduces a loop's stacked states, each step does its own share."""
    graph, source = x.graph, x.operands[0] if x.is_a(Permute) else x
    is_stack = source.is_a(Concat) and len(source.operands) == source.shape[source.primitive.axis]
    if not is_stack or x.rank != y.rank or x.shape[-1] < _EXPANSION * y.shape[-1]:
        return graph.product(x, y)
    axis = x.primitive.order.index(source.primitive.axis) if x is not source else x.primitive.axis
    count = x.shape[axis]
    if axis >= x.rank - 2 or x.rank < 4 or y.shape[axis] != count or count < 2 * FEWEST_STEPS:
        return graph.product(x, y)
    parts, first = [], graph.count
    for position in range(count):
        factors = graph.selected(x, axis, position), graph.selected(y, axis, position)
        part = graph.product(*factors)
        for node in ordered(
            [part], factors, lambda node: node.operands if node.number >= first else ()
        ):
            node.is_trailing |= node.number >= first
        parts.append(graph.reshaped(part, (*part.shape[:axis], 1, *part.shape[axis:])))
    return graph.joined(parts, axis)


def _stride(first: Node, second: Node) -> int | None:
    """If they are the same view of two windows of one tensor: how far apart those are."""
    while first is not second and first.primitive.is_view and first.shape == second.shape:
        if first.is_a(Window) and second.is_a(Window) and first.operands == second.operands:
            own, other = first.primitive, second.primitive
            is_alike = (own.axis, own.step) == (other.axis, other.step)
            return other.start - own.start if is_alike else None
        if first.primitive != second.primitive:
            return None
        first, second = first.operands[0], second.operands[0]
    return None


def _runs(values: Sequence[Node]) -> list[list[Node]]:
    """Neighbours that read one tensor at even distances. A value on its own is a run too."""
    runs, stride = [[values[0]]], None
    for before, value in itertools.pairwise(values):
        found = _stride(before, value)
        is_even = len(runs[-1]) == 1 or found == stride
        if found is not None and is_even:
            runs[-1].append(value)
        else:
            runs.append([value])
        stride = found
    return runs


def _as_one(run: Sequence[Node]) -> Node:
    first, count, graph = run[0], len(run), run[0].graph
    if count == 1:
        return graph.reshaped(first, (1, *first.shape))
    if first.operands != run[1].operands:
        inner = _as_one([value.operands[0] for value in run])
        return first.primitive.over_time(first, [inner], count)
    (source,), window = first.operands, first.primitive
    axis, size, stride = (
        window.axis,
        first.shape[window.axis],
        run[1].primitive.start - window.start,
    )
    if size == 1:
        whole = graph.window(source, axis, window.start, count, stride)
    elif (stride, window.step) == (size, 1):
        whole = graph.window(source, axis, window.start, count * size)
    else:
        ids = window.start + np.arange(count)[:, None] * stride + np.arange(size) * window.step
        positions = graph.constant(ids.ravel(), torch.int64)
        taken = graph.indexed(graph.moved(source, axis, 0), [positions], wraps=False)
        whole = graph.moved(taken, 0, axis)
    if size == 1:
        return graph.reshaped(graph.moved(whole, axis, 0), (count, *first.shape))
    apart = graph.reshaped(whole, (*first.shape[:axis], count, *first.shape[axis:]))
    return graph.moved(apart, axis, 0)


def stacked(values: Sequence[Node]) -> Node:
    """Along a new first axis."""
    first, graph = values[0], values[0].graph
    if all(value.is_a(Constant) for value in values):
        return graph.constant([value.primitive.array(value) for value in values], first.dtype)
    return graph.joined(list(map(_as_one, _runs(values))), 0)


def concatenated(parts: Sequence[Node], axis: int) -> Node:
    """With each run of steps from one tensor as one part."""
    graph, merged = parts[0].graph, []
    for run in _runs(parts):
        if len(run) < FEWEST_STEPS - 1:
            merged += run
            continue
        shape, whole = run[0].shape, _as_one(run)
        if shape[axis] == 1:
            steps = graph.reshaped(whole, (len(run), *shape[:axis], *shape[axis + 1 :]))
            merged.append(graph.moved(steps, 0, axis))
        else:
            joined_shape = with_size(shape, axis, len(run) * shape[axis])
            merged.append(graph.reshaped(graph.moved(whole, 0, axis), joined_shape))
    return graph.joined(merged, axis)
