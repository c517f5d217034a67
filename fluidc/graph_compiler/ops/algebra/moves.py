"""The primitives that move elements without computing any. Axes are counted from the front.

On arrays, each gives a view where it can.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from fluidc.errors import NoCompiledForm
from fluidc.graph_compiler.ops.algebra import checked, terms
from fluidc.graph_compiler.ops.algebra.axes import sum_to_shape
from fluidc.graph_compiler.ops.algebra.primitives import (
    Outline,
    Sources,
    Structured,
    Symbolic,
    Tensor,
)
from fluidc.graph_compiler.ops.algebra.terms import Term
from fluidc.graph_compiler.ops.sizes import (
    check_dtypes,
    check_shape,
    is_one,
    unify,
    with_size,
)
from fluidc.graph_compiler.ops.values import Array, Pieces, SelectedRows, Shape, describe
from fluidc.runtime import arrays, size_tensors, tables
from fluidc.runtime.dimensions import frozen, is_static

# What comes before and after each axis.
Margins = Sequence[tuple[int, int]]


class Run(NamedTuple):
    """`count` elements along `axis`, `step` apart, which are known to lie within it."""

    axis: int
    start: int
    count: int  # type: ignore[assignment]
    step: int = 1


def all_but(rank: int, mixed: Collection[int]) -> Sources:
    return tuple(None if axis in mixed else axis for axis in range(rank))


def _are_always_equal(a: int, b: int) -> bool:
    return frozen(a - b) == ()


class _Reshape(Structured):
    def on_arrays(self, x: Array, shape: Shape) -> Array:
        return arrays.reshaped(x, tuple(shape))

    def on_terms(self, x: Term, shape: Shape) -> Term:
        return x.reshape(shape)

    def outline(self, x: Tensor, shape: Shape) -> Outline:
        """An axis is kept if it has the same size, and as many elements come before it."""
        if not unify(math.prod(x.shape), math.prod(shape)):
            raise ValueError(f"cannot reshape {list(x.shape)} to {list(shape)}")
        places = _places_of_axes(x.shape)
        sources = []
        for place in _places_of_axes(shape):
            axis = places.index(place) if place in places else None
            if axis is not None:
                places[axis] = None
            sources.append(axis)
        return Outline(tuple(shape), [tuple(sources)])

    def pull_back(self, position: int, d: Any, x: Tensor, *scalars: Any) -> Any:
        if isinstance(d, SelectedRows):
            return Pieces(x.shape, d.values.dtype, [d])
        return arrays.reshaped(d, x.shape)


def _places_of_axes(shape: Shape) -> list[object]:
    totals = [frozen(math.prod(shape[:count])) for count in range(len(shape) + 1)]
    return list(itertools.pairwise(totals))


class _InsertAxis(_Reshape):
    def on_arrays(self, x: Array, axis: Any) -> Array:
        return x[(slice(None),) * axis + (None,)]

    def on_terms(self, x: Term, axis: Any) -> Term:
        return x.reshape(self.outline(x, axis).shape)

    def outline(self, x: Tensor, axis: Any) -> Outline:
        sources = (*range(axis), None, *range(axis, x.ndim))
        return Outline((*x.shape[:axis], 1, *x.shape[axis:]), [sources])


class _DropAxes(_Reshape):
    """Only the fed sizes have to be 1: `layers.data` does not hold a feed to its declaration."""

    def on_arrays(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        for axis in axes:
            if x.shape[axis] != 1:
                raise ValueError(
                    f"cannot squeeze axis {axis} of {list(x.shape)}: its size is not 1"
                )
        return x.reshape(self.outline(x, axes).shape)

    def on_terms(self, x: Term, axes: Sequence[int]) -> Term:
        return self.on_arrays(x, axes)

    def outline(self, x: Tensor, axes: Sequence[int]) -> Outline:
        kept = tuple(axis for axis in range(x.ndim) if axis not in axes)
        return Outline(tuple(x.shape[axis] for axis in kept), [kept])


class _Transpose(Structured):
    def on_arrays(self, x: Tensor, order: Sequence[int]) -> Tensor:
        return x.transpose(order)

    on_terms = on_arrays

    def outline(self, x: Tensor, order: Sequence[int]) -> Outline:
        sources = tuple(axis % x.ndim for axis in order)
        return Outline(tuple(x.shape[axis] for axis in sources), [sources])

    def pull_back(self, position: int, d: Array, x: Tensor, order: Sequence[int]) -> Array:
        return d.transpose(sorted(range(x.ndim), key=lambda axis: order[axis] % x.ndim))


class _Broadcast(Structured):
    """To a shape of the same rank."""

    def on_arrays(self, x: Array, shape: Shape) -> Array:
        return arrays.broadcast_to(x, shape)

    def on_terms(self, x: Term, shape: Shape) -> Term:
        for own, size in zip(x.shape, shape, strict=True):
            if own != size and own != 1:
                raise ValueError(f"cannot broadcast {list(x.shape)} to {list(shape)}")
        return x.broadcast_to(shape)

    def outline(self, x: Tensor, shape: Shape) -> Outline:
        stretched = [a for a, own in enumerate(x.shape) if is_one(own) and not is_one(shape[a])]
        return Outline(shape, [all_but(x.ndim, stretched)])

    def pull_back(self, position: int, d: Array, x: Tensor, shape: Shape) -> Array:
        return sum_to_shape(d, x.shape)


class _Window(Structured):
    def on_arrays(self, x: Array, runs: Sequence[Run]) -> Array:
        for run in runs:
            x = arrays.narrowed(x, *run)
        return x

    def on_terms(self, x: Term, runs: Sequence[Run]) -> Term:
        for run in runs:
            x = x.part(*run)
        return x

    def outline(self, x: Tensor, runs: Sequence[Run]) -> Outline:
        shape = list(x.shape)
        for run in runs:
            shape[run.axis] = run.count
        return Outline(tuple(shape), [all_but(x.ndim, [run.axis for run in runs])])

    def pull_back(self, position: int, d: Array, x: Tensor, runs: Sequence[Run]) -> Any:
        if all(_are_always_equal(run.count, x.shape[run.axis]) for run in runs):
            # At most it mirrors some axes.
            return self.on_arrays(d, runs)
        return Pieces(x.shape, d.dtype, [(_add_to_window, runs, d)])


def _add_to_window(whole: Array, runs: Sequence[Run], values: Array) -> None:
    part = window(whole, runs)
    part += values


def side_by_side(gradient: Pieces) -> Array:
    """`gradient` made whole. Windows that follow each other along an axis need no sums."""
    first = gradient.parts[0]
    if first[0] is not _add_to_window:
        return gradient.to_dense()
    axis, end = first[1][0].axis, 0
    for part in gradient.parts:
        if part[0] is not _add_to_window or len(part[1]) > 1:
            return gradient.to_dense()
        (run,) = part[1]
        if run.axis != axis or not is_one(run.step) or not _are_always_equal(run.start, end):
            return gradient.to_dense()
        end += run.count
    if not _are_always_equal(end, gradient.shape[axis]):
        return gradient.to_dense()
    return arrays.concatenate([values for _, _, values in gradient.parts], axis)


class _Concatenate(Structured):
    """Its scalars are the axis, and where each operand starts along it."""

    def on_arrays(self, *arguments: Any) -> Array:
        *parts, axis, _ = arguments
        check_dtypes(*parts)
        return arrays.concatenate(parts, axis)

    def on_terms(self, *arguments: Any) -> Term:
        *parts, axis, _ = arguments
        return terms.concatenate(parts, axis)

    def outline(self, *arguments: Any) -> Outline:
        *parts, axis, starts = arguments
        first = parts[0]
        for other in parts[1:]:
            check_shape("every input", other.shape, with_size(first.shape, axis, -1))
        sources = all_but(first.ndim, [axis])
        return Outline(with_size(first.shape, axis, starts[-1]), [sources] * len(parts))

    def has_gradient(self, position: int) -> bool:
        return True

    def gradient(self, position: int, **known: Any) -> Array:
        """Spreading out the operands for each of them would cost the square of their number."""
        return self.pull_back(position, known["d"], *known["scalars"])

    def pull_back(self, position: int, d: Array, axis: int, starts: Sequence[int]) -> Array:
        start, end = starts[position : position + 2]
        return arrays.narrowed(d, axis, start, end - start)


class _Pad(Structured):
    def on_arrays(self, x: Array, margins: Margins, value: float) -> Array:
        out = arrays.empty(self.outline(x, margins, value).shape, x.dtype)
        filling, inner = np.full((), value, x.dtype), out
        for axis, (before, after) in enumerate(margins):
            size = x.shape[axis]
            for start, count in ((0, before), (before + size, after)):
                if not _are_always_equal(count, 0):
                    arrays.fill_gap(arrays.narrowed(inner, axis, start, count), filling)
            inner = arrays.narrowed(inner, axis, before, size)
        arrays.fill_gap(inner, x)
        return out

    def on_terms(self, x: Term, margins: Margins, value: float) -> Term:
        for axis, (before, after) in enumerate(margins):
            if before or after:
                x.around(axis)
                if x.dtype != x.region.dtype:
                    raise NoCompiledForm(f"it computes in {x.dtype}")
                parts = [x]
                if before:
                    parts.insert(0, x.region.filled(with_size(x.shape, axis, before), value))
                if after:
                    parts.append(x.region.filled(with_size(x.shape, axis, after), value))
                x = terms.concatenate(parts, axis)
        return x

    def outline(self, x: Tensor, margins: Margins, value: float) -> Outline:
        added = list(map(sum, margins))
        shape = tuple(size + more for size, more in zip(x.shape, added, strict=True))
        padded = [axis for axis, more in enumerate(added) if not _are_always_equal(more, 0)]
        return Outline(shape, [all_but(x.ndim, padded)])

    def pull_back(self, position: int, d: Array, x: Tensor, margins: Margins, _: float) -> Array:
        return window(d, [Run(axis, margins[axis][0], size) for axis, size in enumerate(x.shape)])


def _known_integers(x: Array) -> Array | None:
    """In a trace, a few that are the same in every run. They need no task."""
    items = size_tensors.items_of(x) if arrays.is_deferred(x) else None
    return np.array(items, np.int64) if items is not None and is_static(*items.flat) else None


class _CheckIndices(Structured):
    def on_arrays(self, index: Array, size: int, name: str, ignored: int | None) -> Array:
        if index.dtype.kind not in "iu":
            raise ValueError(f"the {name} must hold integers, but is {describe(index)}")
        known = _known_integers(index)
        if (
            known is not None
            and ignored is None
            and all(0 <= n < size for n in known.ravel().tolist())
        ):
            return arrays.deferred(known)
        in_range = arrays.checked_integers(index, 0, size - 1, ignored)
        if in_range is not None:
            return in_range
        position = np.argwhere(((index < 0) | (index >= size)) & (index != ignored))[0].tolist()
        raise ValueError(
            f"{name} {index[tuple(position)]} at position {position} is outside the valid range "
            f"[0, {size})"
        )

    def on_terms(self, index: Term, *scalars: Any) -> Term:
        """There `take` makes the check."""
        return index

    def outline(self, index: Tensor, *scalars: Any) -> Outline:
        return Outline(index.shape, [all_but(index.ndim, ())])

    def has_gradient(self, position: int) -> bool:
        return False

    def pull_back(self, position: int, d: Array, *arguments: Any) -> None:
        return None


class _Take(Structured):
    """As `np.take`, for checked indices."""

    def on_arrays(self, x: Array, ids: Array, axis: int) -> Array:
        if (known := _known_integers(ids)) is not None:
            if known.ndim == 0:
                return arrays.deferred(x)[(slice(None),) * axis + (known.item(), ...)]
            if (sizes := size_tensors.items_of(x)) is not None:
                return arrays.size_tensor(sizes.take(known, axis), x.dtype)
        if axis == 0:
            return tables.take_rows(x, ids)
        table, rows = _as_table(x.shape, ids, axis)
        taken = tables.take_rows(arrays.reshaped(x, table), rows)
        return taken.reshape(self.outline(x, ids, axis).shape)

    def on_terms(self, x: Term, ids: Term, axis: int) -> Term:
        if axis:
            raise ValueError("it gathers along another axis than the first")
        return checked.taken(x, 0, ids, self.outline(x, ids, axis).shape)

    def outline(self, x: Tensor, ids: Tensor, axis: int) -> Outline:
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        of_x = (*range(axis), *[None] * ids.ndim, *range(axis + 1, x.ndim))
        of_ids = (*[None] * len(before), *range(ids.ndim), *[None] * len(after))
        return Outline((*before, *ids.shape, *after), [of_x, of_ids])

    def pull_back(self, position: int, d: Array, x: Tensor, ids: Array, axis: int) -> Any:
        if axis == 0:
            values = arrays.reshaped(d, (math.prod(ids.shape), *x.shape[1:]))
            return SelectedRows(ids.ravel(), values, x.shape[0])
        (height, width), rows = _as_table(x.shape, ids, axis)
        values = arrays.reshaped(d, (math.prod(rows.shape), width))
        return Pieces(x.shape, d.dtype, [SelectedRows(rows.ravel(), values, height)])


def _as_table(shape: Shape, ids: Array, axis: int) -> tuple[Shape, Array]:
    """A matrix with a row for each slice along `axis`, and the rows that `ids` take from it."""
    before, size = math.prod(shape[:axis]), shape[axis]
    rows = arrays.positions(before)[:, None] * size + ids.ravel()
    return (before * size, math.prod(shape[axis + 1 :])), rows


reshape = _Reshape("reshape")
insert_axis = _InsertAxis("insert_axis")
drop_axes = _DropAxes("drop_axes")
transpose = _Transpose("transpose")
broadcast = _Broadcast("broadcast")
window = _Window("window")
pad = _Pad("pad")
take = _Take("take", arity=2)
_concatenate = _Concatenate("concatenate")
_check_indices = _CheckIndices("check_indices")


def part(x: Tensor, axis: int, start: int, count: int, step: int = 1) -> Tensor:
    return window(x, [Run(axis, start, count, step)])


def concatenate(parts: Sequence[Tensor], axis: int) -> Tensor:
    for other in parts[1:]:
        if other.ndim != parts[0].ndim:
            check_shape("every input", other.shape, with_size(parts[0].shape, axis, -1))
    starts = [0, *itertools.accumulate(each.shape[axis] for each in parts)]
    return _concatenate.apply(parts, (axis, starts))


def checked_indices(
    index: Tensor, size: int, name: str = "index", ignored: int | None = None
) -> Tensor:
    """`index` as int64, each entry of which is in `range(size)`. Any `ignored` one becomes -1."""
    return _check_indices(index, size, name, ignored)


def positions(count: int, like: Tensor) -> Tensor:
    """0, 1, 2 and so on, as a tensor that can be combined with `like`."""
    return like.positions(count) if isinstance(like, Symbolic) else arrays.positions(count)
