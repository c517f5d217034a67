"""Making nodes in their simplest form, so that two spellings of one thing are the same node."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from fluidc.errors import NoCompiledForm
from fluidc.torch.graphs.elementwise import COMPARISONS, TAKE_INTEGERS
from fluidc.torch.graphs.moves import (
    Concat,
    Constant,
    Draw,
    Expand,
    Index,
    Overwrite,
    Permute,
    Reshape,
    Window,
    is_number,
)
from fluidc.torch.graphs.nodes import DTYPES, Node, Nodes, Shape
from fluidc.torch.graphs.primitives import Cast, Detach, Elementwise, Linear, Matmul, Reduce


def with_size(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def broadcast_shape(shapes: Sequence[Shape]) -> Shape:
    columns = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple(map(max, columns))[::-1]


class Graph(Nodes):
    def constant(self, value: Any, dtype: Any) -> Node:
        try:
            with np.errstate(over="ignore"):
                array = np.asarray(value, DTYPES[dtype])
        except (OverflowError, TypeError, ValueError):
            raise NoCompiledForm(f"{value!r:.20} is not a {DTYPES[dtype]}") from None
        return self.add(Constant(array.tobytes()), (), array.shape, dtype)

    def full(self, shape: Sequence[int], value: Any, dtype: Any) -> Node:
        return self.expanded(self.constant(value, dtype), tuple(shape))

    def positions(self, count: int, axis: int, rank: int) -> Node:
        """0, 1, 2 and so on along one axis."""
        shape = with_size((1,) * rank, axis, count)
        return self.constant(np.arange(count).reshape(shape), torch.int64)

    def drawn(self, shape: Sequence[int], dtype: Any, method: str, *parameters: float) -> Node:
        return self.add(Draw(method, parameters), (), shape, dtype)

    def copy_of(self, node: Node, operands: Sequence[Node]) -> Node:
        """The same work on other operands of the same shapes. `node` may be another graph's."""
        if not operands:
            return self.add(node.primitive, (), node.shape, node.dtype)
        return node.primitive.rebuilt(node, operands, node.shape)

    def reshaped(self, x: Node, sizes: Sequence[int]) -> Node:
        shape = tuple(sizes)
        if -1 in shape:
            shape = with_size(shape, shape.index(-1), x.size // -math.prod(shape))
        if x.is_a(Reshape) and shape != x.shape:
            (x,) = x.operands
        return x if shape == x.shape else self.add(Reshape(), [x], shape, x.dtype)

    def with_rank(self, x: Node, rank: int) -> Node:
        return self.reshaped(x, (1,) * (rank - x.rank) + x.shape)

    def permuted(self, x: Node, axes: Sequence[int]) -> Node:
        order = tuple([axis % x.rank for axis in axes])
        if x.is_a(Permute):
            order, (x,) = tuple([x.primitive.order[axis] for axis in order]), x.operands
        shape = [x.shape[axis] for axis in order]
        moved = [axis for axis in order if x.shape[axis] != 1]
        if moved == sorted(moved):
            return self.reshaped(x, shape)
        return self.add(Permute(order), [x], shape, x.dtype)

    def moved(self, x: Node, source: int, target: int) -> Node:
        order = [axis for axis in range(x.rank) if axis != source]
        order.insert(target, source)
        return self.permuted(x, order)

    def flipped(self, x: Node) -> Node:
        return self.moved(x, x.rank - 1, x.rank - 2)

    def expanded(self, x: Node, shape: Shape) -> Node:
        x = self.with_rank(x, len(shape))
        if x.is_a(Expand) and shape != x.shape:
            (x,) = x.operands
        return x if shape == x.shape else self.add(Expand(), [x], shape, x.dtype)

    def window(self, x: Node, axis: int, start: int, count: int, step: int = 1) -> Node:
        step = 1 if count == 1 else step
        while (inner := _holder(x, axis, start, start + (count - 1) * step)) is not None:
            x, offset = inner
            start -= offset
        shape, maker = with_size(x.shape, axis, count), x.primitive
        if shape == x.shape and step == 1:
            return x
        if isinstance(maker, Window) and maker.axis == axis:
            start, step = maker.start + start * maker.step, step * maker.step
            return self.window(x.operands[0], axis, start, count, step)
        if isinstance(maker, Permute):
            part = self.window(x.operands[0], maker.order[axis], start, count, step)
            return self.permuted(part, maker.order)
        if isinstance(maker, Expand) and x.operands[0].shape[axis] == 1:
            return self.expanded(x.operands[0], shape)
        return self.add(Window(axis, start, step), [x], shape, x.dtype)

    def selected(self, x: Node, axis: int, position: int) -> Node:
        part = self.window(x, axis, position, 1)
        return self.reshaped(part, x.shape[:axis] + x.shape[axis + 1 :])

    def joined(self, parts: Sequence[Node], axis: int) -> Node:
        if len(parts) == 1:
            return parts[0]
        shape = with_size(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
        return self.add(Concat(axis), parts, shape, parts[0].dtype)

    def overwritten(self, x: Node, part: Node, axis: int, start: int) -> Node:
        if part.shape == x.shape:
            return part
        return self.add(Overwrite(axis, start), [x, part], x.shape, x.dtype)

    def indexed(self, x: Node, ids: Sequence[Node], wraps: bool) -> Node:
        shape = broadcast_shape([each.shape for each in ids])
        ids = [self.expanded(self.cast(each, torch.int64), shape) for each in ids]
        return self.add(Index(wraps), [x, *ids], shape + x.shape[len(ids) :], x.dtype)

    def cast(self, x: Any, dtype: Any) -> Node:
        """`x` may be a Python number."""
        if not isinstance(x, Node):
            return self.constant(x, dtype)
        if x.dtype == dtype:
            return x
        if is_number(x) and dtype.is_floating_point:
            return self.constant(x.primitive.array(x), dtype)
        return self.add(Cast(), [x], x.shape, dtype)

    def detached(self, x: Node) -> Node:
        if not x.has_gradient:
            return x
        result = self.add(Detach(), [x], x.shape, x.dtype)
        result.has_gradient = False
        return result

    def elementwise(self, name: str, arguments: Sequence[Any], dtype: Any, **options: Any) -> Node:
        """The nodes among the arguments have the dtypes in which it computes."""
        given = [each for each in arguments if isinstance(each, Node)]
        shape = broadcast_shape([x.shape for x in given])
        operands = [x if is_number(x) else self.with_rank(x, len(shape)) for x in given]
        marks = tuple([... if isinstance(each, Node) else each for each in arguments])
        # Where several states start as zeros, merging their work would make the first step differ.
        is_on_filled = any(x.is_a(Expand) and x.operands[0].size == 1 for x in operands)
        primitive = Elementwise(name, marks, tuple(options.items()))
        return self.add(primitive, operands, shape, dtype, may_share=not is_on_filled)

    def combined(self, name: str, *operands: Any) -> Node:
        """Of nodes of one dtype, and of Python numbers."""
        dtype = next(x.dtype for x in operands if isinstance(x, Node))
        is_test = name in COMPARISONS or name.startswith("logical")
        if not (is_test or dtype.is_floating_point or name in TAKE_INTEGERS):
            raise NoCompiledForm(f"it computes in {DTYPES[dtype]}")
        if dtype == torch.bool and not is_test:
            name = "logical_and" if name in ("mul", "minimum") else "logical_or"
        nodes = [self.cast(x, dtype) for x in operands]
        return self.elementwise(name, nodes, torch.bool if is_test else dtype)

    def where(self, condition: Node, x: Any, y: Any, dtype: Any = None) -> Node:
        dtype = dtype or (x if isinstance(x, Node) else y).dtype
        operands = [self.cast(condition, torch.bool), self.cast(x, dtype), self.cast(y, dtype)]
        return self.elementwise("where", operands, dtype)

    def reduced(self, name: str, x: Node, axes: Sequence[int]) -> Node:
        mixed = tuple([axis for axis in sorted(axes) if x.shape[axis] != 1])
        shape = [1 if axis in mixed else size for axis, size in enumerate(x.shape)]
        return self.add(Reduce(name, mixed), [x], shape, x.dtype) if mixed else x

    def linear(self, x: Node, matrix: Node, bias: Node | None = None) -> Node:
        """`x @ matrix + bias`."""
        width = matrix.shape[1]
        if bias is not None and bias.shape != (width,):
            return self.linear(x, matrix) + bias
        is_transposed = matrix.is_a(Permute)
        rows = self.with_rank(x, 2) if x.rank < 2 else x
        operands = [rows, matrix.operands[0] if is_transposed else matrix, *filter(None, [bias])]
        result = self.add(Linear(is_transposed), operands, (*rows.shape[:-1], width), x.dtype)
        return self.reshaped(result, (*x.shape[:-1], width))

    def product(self, x: Node, y: Node) -> Node:
        """Of matrices, or of batches of them that broadcast."""
        if y.rank == 2:
            return self.linear(x, y)
        if x.rank == 2:
            return self.flipped(self.linear(self.flipped(y), self.flipped(x)))
        if x.shape[-1] == 1:
            return x * y
        if y.shape[-1] == 1 and x.rank == y.rank == 3 and not x.is_a(Permute):
            # In this form, the lines of `x` are plainly independent: see `heads.py`.
            return self.reduced("sum", x * self.flipped(y), [2])
        rank = max(x.rank, y.rank)
        batch = broadcast_shape([x.shape[:-2], y.shape[:-2]])
        factors, flips = [], []
        for factor in (self.with_rank(x, rank), self.with_rank(y, rank)):
            flips.append(factor.is_a(Permute) and self.flipped(factor) is factor.operands[0])
            factor = factor.operands[0] if flips[-1] else factor
            # A loop can broadcast only along its batch.
            factors.append(self.expanded(factor, (factor.shape[0], *batch[1:], *factor.shape[-2:])))
        return self.add(Matmul(*flips), factors, (*batch, x.shape[-2], y.shape[-1]), x.dtype)


class Wanted(NamedTuple):
    """The graph, and the shape and the dtype of an operation's first result."""

    graph: Graph
    shape: Shape
    dtype: Any


def _holder(x: Node, axis: int, first: int, last: int) -> tuple[Node, int] | None:
    """The operand of `x` that has all these elements, and where it starts in `x`."""
    if not x.is_a((Concat, Overwrite)) or x.primitive.axis != axis:
        return None
    low, high = sorted((first, last))
    parts, start = x.operands, 0
    if x.is_a(Overwrite):
        (whole, part), start = x.operands, x.primitive.start
        if high < start or low >= start + part.shape[axis]:
            return whole, 0
        parts = (part,)
    for part in parts:
        if start <= low and high < start + part.shape[axis]:
            return part, start
        start += part.shape[axis]
    return None
