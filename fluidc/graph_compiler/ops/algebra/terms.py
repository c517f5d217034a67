"""Tensors in a region that is being compiled: a shape, and the row that holds one example of it.

In a loop over a batch, `[batch, 7, 32]` is a row of 224 elements. A tensor from outside starts as
one row that all examples share. It gets a row for each once an operator lines its first axes up
with the batch's:

    source [8, 7, 32] * query [batch, 1, 32]   ->   source [batch, 7, 32], if the batch has 8 rows
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from fluidc.errors import NoCompiledForm
from fluidc.graph_compiler.ops.algebra import pointwise, row_ops
from fluidc.graph_compiler.ops.algebra.axes import running_total
from fluidc.graph_compiler.ops.algebra.primitives import (
    AlongLines,
    Pointwise,
    Predicate,
    Primitive,
    Reduction,
    Structured,
)
from fluidc.graph_compiler.ops.algebra.row_ops import (
    ALL,
    ONE_A_LINE,
    SAME_IN_EACH_LINE,
    Grid,
    Key,
    Presence,
    Row,
    RowUse,
    Window,
)
from fluidc.graph_compiler.ops.algebra.symbols import Symbol
from fluidc.graph_compiler.ops.values import Shape
from fluidc.runtime.dimensions import Dimensions, has_batch, substitute_batch

BOOL = np.dtype(bool)
_MOST_PICKS = 32


class Draws(NamedTuple):
    """Uniform numbers that each step needs, `per_row` for each row."""

    per_row: int
    low: float
    high: float
    seed: int
    stream: int
    # If it is given, the numbers depend on this and on the seed alone.
    time: Row | None


class Region:
    """What the terms of one compilation share. All its rows hold `dtype`, even for bools.

    `extent` has the sizes that the batch's dimensions stand for. It is None in a loop whose batch
    shrinks from step to step. It is empty if the whole batch is one row.
    """

    def __init__(
        self, dtype: np.dtype[Any], dimensions: Dimensions, extent: Shape | None, is_loop: bool
    ) -> None:
        self.dtype, self.dimensions, self.extent, self.is_loop = dtype, dimensions, extent, is_loop
        self.batch = dimensions.batch(1 if extent is None else len(extent))
        self.captured_rows: dict[tuple[int, bool], Row] = {}
        # For captured 8-bit codes, where the scales of their rows and columns are, or None.
        self.scales: dict[int, tuple[int | None, int | None]] = {}
        # Dropout's streams: the fixed seed of each, and the width of its rows.
        self.streams: dict[int, tuple[int, int]] = {}
        # Where a run can be given up: 1 in the rows that have failed a check. See `checked.py`.
        self.failure: Row | None = None
        self.draws: list[Draws] = []

    def captured(self, position: int, width: int, is_own: bool = False) -> Row:
        row = Row(width, key=Key("captured", position), is_own=is_own)
        return self.captured_rows.setdefault((position, is_own), row)

    def actual(self, size: int) -> int:
        """`size` with the present batch in it."""
        if self.extent is None and has_batch(size):
            raise NoCompiledForm("it fixes the batch size, which shrinks from step to step")
        return substitute_batch(size, self.extent or ())

    def token_row(self, key: Key, width: int) -> Row:
        """A row of an array that has one for each token."""
        return row_ops.gathered(key, width) if self.is_loop else Row(width, key=key, is_own=True)

    def filled(self, shape: Shape, value: float, dtype: np.dtype[Any] | None = None) -> Term:
        return Term(row_ops.filled(math.prod(row_shape(shape)), value), shape, self, dtype)

    def positions(self, count: int) -> Term:
        """0, 1, 2 and so on."""
        return running_total(self.filled((count,), 1), exclusive=True)


def _mixes_rows() -> NoReturn:
    raise NoCompiledForm("it mixes the rows of the batch")


def row_shape(shape: Shape) -> Shape:
    return tuple(map(substitute_batch, shape))


def _batch_end(shape: Shape) -> int:
    """The axis after the last one that has the batch in it."""
    return max((axis + 1 for axis, size in enumerate(shape) if has_batch(size)), default=0)


class Term(Symbol):
    """Only axes of size 1 come before the batch's: programs move it aside to broadcast a mask."""

    __slots__ = ("dtype", "region", "row", "shape")

    def __init__(
        self, row: Row, shape: Sequence[int], region: Region, dtype: np.dtype[Any] | None = None
    ) -> None:
        self.row, self.shape, self.region = row, tuple(shape), region
        self.dtype = region.dtype if dtype is None else dtype
        if 0 in self.shape:
            raise NoCompiledForm("a tensor in it is empty")
        if end := _batch_end(self.shape):
            *before, last = row_shape(self.shape[:end])
            is_batch = math.prod(self.shape[:end]) == last * math.prod(region.batch)
            if not is_batch or any(size != 1 for size in before):
                _mixes_rows()

    def like(self, row: Row, shape: Sequence[int] | None = None) -> Term:
        return Term(row, self.shape if shape is None else shape, self.region, self.dtype)

    def seen_as(self, dtype: np.dtype[Any]) -> Term:
        return Term(self.row, self.shape, self.region, dtype)

    def without_gradient(self) -> Term:
        return self.like(row_ops.elementwise("stop", self.row))

    @property
    def has_rows(self) -> bool:
        """Whether each example has its own, rather than all sharing one."""
        return any(map(has_batch, self.shape))

    def lined_up_with(self, leading: Shape) -> Term:
        """With `leading`, which has the batch in it, in place of as many of its first sizes."""
        region, own = self.region, self.shape[: len(leading)]
        if self.has_rows:
            return self if own == leading else _mixes_rows()
        if own != tuple(map(region.actual, leading)):
            raise NoCompiledForm("a tensor in it does not have one row for each of the batch's")
        shape = (*leading, *self.shape[len(leading) :])
        stored = self.row
        while stored.maker and stored.maker.type == "stop":
            stored = stored.maker.reads[0]
        if stored.key is None:
            return (
                self.like(self.row, shape) if math.prod(region.extent or ()) == 1 else _mixes_rows()
            )
        term = self.like(
            region.captured(stored.key.position, math.prod(row_shape(shape)), True), shape
        )
        return term if stored is self.row else term.without_gradient()

    def per_row(self) -> Term:
        """With the batch as its first axes."""
        return self.lined_up_with(self.region.batch)

    def around(self, axis: int) -> tuple[int, int]:
        """The sizes of a row before and after `axis`, which must be one of a row's."""
        if axis < _batch_end(self.shape):
            raise NoCompiledForm("it works along the batch axis")
        return math.prod(row_shape(self.shape[:axis])), math.prod(self.shape[axis + 1 :])

    def apply(self, primitive: Primitive, operands: Sequence[Any], scalars: Sequence[Any]) -> Term:
        if isinstance(primitive, Pointwise):
            return _pointwise(primitive, [self._as_term(o) for o in operands], scalars)
        if isinstance(primitive, Structured):
            return primitive.on_terms(*operands, *scalars)
        if isinstance(primitive, Reduction):
            return self._reduced(primitive, scalars[0])
        assert isinstance(primitive, AlongLines)
        grid = Grid(1, self.around(self.ndim - 1)[0], self.shape[-1])
        uses = [RowUse(t.row, ALL if t.shape[-1] == grid.cols else ONE_A_LINE) for t in operands]
        outputs = (ALL, ONE_A_LINE) if primitive.has_extra else (ALL,)
        return self.like(row_ops.make(primitive, grid, uses, scalars, outputs=outputs).writes[0])

    def positions(self, count: int) -> Term:
        return self.region.positions(count)

    def _as_term(self, operand: Any) -> Term:
        if isinstance(operand, Term):
            return operand
        return Term(Row(1, number=operand), (), self.region)

    def _reduced(self, primitive: Reduction, axes: Sequence[int]) -> Term:
        term = self
        for last in reversed([axis for axis in axes if axis + 1 not in axes]):
            first = last
            while first - 1 in axes:
                first -= 1
            before, after = term.around(first)[0], term.around(last)[1]
            size = math.prod(term.shape[first : last + 1])
            # The gradient of an extreme or a product looks at the value, even at a single NaN.
            if size == 1 and "x" not in primitive.needs:
                continue
            if after == 1:
                name, grid, kept = "cols", Grid(1, before, size), ONE_A_LINE
            else:
                name, grid, kept = "lines", Grid(before, size, after), SAME_IN_EACH_LINE
            row_op = row_ops.make(primitive, grid, [term.row], (1,), outputs=[kept])
            row_op.type = f"{primitive.name}_{name}"
            shape = (*term.shape[:first], *[1] * (last + 1 - first), *term.shape[last + 1 :])
            term = term.like(row_op.writes[0], shape)
        return term

    def reshape(self, shape: Sequence[int]) -> Term:
        if math.prod(shape) != math.prod(self.shape):
            _mixes_rows()
        return self.like(self.row, shape)

    def broadcast_to(self, shape: Shape) -> Term:
        if shape == self.shape:
            return self
        grid, (axes,) = _grid(row_shape(shape), [row_shape(self.shape)])
        return self.like(row_ops.compute(pointwise.copy, grid, RowUse(self.row, axes)), shape)

    def transpose(self, order: Sequence[int]) -> Term:
        order = [axis % self.ndim for axis in order]
        batch_axes = [axis for axis in order if has_batch(self.shape[axis])]
        if batch_axes != sorted(batch_axes):
            _mixes_rows()
        strides = self._strides()
        shape = [self.shape[axis] for axis in order]
        return self._picked(shape, Window(0, tuple(strides[axis] for axis in order)))

    def part(self, axis: int, start: int, size: int, step: int = 1) -> Term:
        """`size` elements along `axis`, `step` apart."""
        before, after = self.around(axis)
        shape = (*self.shape[:axis], size, *self.shape[axis + 1 :])
        if step == 1:
            return self.like(row_ops.sliced(self.row, before, start * after, size * after), shape)
        strides = self._strides()
        strides[axis] *= step
        return self._picked(shape, Window(start * after, tuple(strides)))

    def windows(self, steps_along: Sequence[tuple[int, int, int]]) -> Term:
        """A result with an axis for each (axis, size, step) after the first. They may overlap."""
        self.around(1)
        strides = self._strides()
        shape = (self.shape[0], *(size for _, size, _ in steps_along))
        picked = (strides[0], *(strides[axis] * step for axis, _, step in steps_along))
        return self._picked(shape, Window(0, picked))

    def _strides(self) -> list[int]:
        sizes = row_shape(self.shape)
        return [math.prod(sizes[axis + 1 :]) for axis in range(self.ndim)]

    def _picked(self, shape: Sequence[int], window: Window) -> Term:
        merged: list[tuple[int, int]] = []
        for size, stride in zip(row_shape(tuple(shape)), window.strides, strict=True):
            if merged and size != 1 and merged[-1][1] == size * stride:
                merged[-1] = merged[-1][0] * size, stride
            elif size != 1:
                merged.append((size, stride))
        if window.offset == 0 and (merged or [(1, 1)]) == [(self.row.width, 1)]:
            return self.like(self.row, shape)
        # A call has three axes. A short fourth, such as the beams, takes a call for each entry.
        *more, (count, apart) = [(1, 0), *merged[:-3]]
        if len(more) > 1 or type(count) is not int or count > _MOST_PICKS:
            raise NoCompiledForm("it moves more than three separate axes of a row")
        sizes, strides = zip(*[(1, 0)] * (3 - len(merged)), *merged[-3:], strict=True)
        windows = (Window(window.offset + index * apart, strides) for index in range(count))
        picks = [row_ops.compute("pick", Grid(*sizes), self.row, detail=each) for each in windows]
        return self.like(row_ops.joined(picks), shape)


def together(terms: Sequence[Term]) -> list[Term]:
    """Terms that are all shared, or that all have the batch in the same axes."""
    leader = next((term for term in terms if term.has_rows), None)
    if leader is None:
        return list(terms)
    return [term.lined_up_with(leader.shape[: _batch_end(leader.shape)]) for term in terms]


def concatenate(terms: Sequence[Term], axis: int) -> Term:
    first, *others = terms = together(terms)
    before, _ = first.around(axis)
    for other in others:
        is_alike = other.shape[:axis] == first.shape[:axis] and other.dtype == first.dtype
        if not is_alike or other.shape[axis + 1 :] != first.shape[axis + 1 :]:
            raise NoCompiledForm("its inputs do not fit each other")
    size = sum(term.shape[axis] for term in terms)
    shape = (*first.shape[:axis], size, *first.shape[axis + 1 :])
    return first.like(row_ops.joined([term.row for term in terms], before), shape)


def _pointwise(primitive: Pointwise, terms: list[Term], scalars: Sequence[Any]) -> Term:
    region, rank = terms[0].region, max(term.ndim for term in terms)
    terms = [t if t.ndim == rank else t.reshape((1,) * (rank - t.ndim) + t.shape) for t in terms]
    leader = next((term for term in terms if term.has_rows), None)
    leading = leader.shape[: _batch_end(leader.shape)] if leader is not None else ()
    for position, term in enumerate(terms):
        if any(size != 1 for size in term.shape[: len(leading)]):
            terms[position] = term.lined_up_with(leading)
    shape = list(leading)
    for axis in range(len(leading), rank):
        sizes = [term.shape[axis] for term in terms if term.shape[axis] != 1]
        if any(size != sizes[0] for size in sizes):
            raise NoCompiledForm("its operands do not broadcast")
        shape.append(sizes[0] if sizes else 1)
    grid, presences = _grid(row_shape(tuple(shape)), [row_shape(term.shape) for term in terms])
    uses = [RowUse(term.row, axes) for term, axes in zip(terms, presences, strict=True)]
    row = row_ops.compute(primitive, grid, *uses, scalars=scalars)
    return Term(row, shape, region, BOOL if isinstance(primitive, Predicate) else None)


def _grid(shape: Shape, operands: Sequence[Shape]) -> tuple[Grid, list[Presence]]:
    """Merge the neighbouring axes that each operand has alike."""
    axes = [(size, [s[i] != 1 for s in operands]) for i, size in enumerate(shape) if size != 1]
    groups = [
        (math.prod(size for size, _ in run), present)
        for present, run in itertools.groupby(axes, lambda axis: axis[1])
    ]
    if len(groups) > 3:
        raise NoCompiledForm("it broadcasts along more than three separate axes")
    sizes, present = zip(*[(1, [True] * len(operands))] * (3 - len(groups)), *groups, strict=True)
    return Grid(*sizes), [Presence(*each) for each in zip(*present, strict=True)]
