"""Operators that read or write the elements that a tensor of indices names."""

import functools
from typing import Literal

import numpy as np

from fluidc.graph_compiler.ops.operands import checked_axis
from fluidc.onnx.importing import views
from fluidc.onnx.importing.building import Build, Tensor, dtype_of, rank
from fluidc.onnx.importing.model import Array
from fluidc.onnx.importing.sizes import (
    Count,
    are_equal,
    cast,
    common_element,
    entries,
    product,
    size,
    sizes,
    static,
)
from fluidc.onnx.importing.table import converter
from fluidc.onnx.importing.views import along, positions, reshaped
from fluidc.runtime.dimensions import is_static

Reduction = Literal["none", "add", "mul", "max", "min"]
# Constant indices are read as strided slices, if so few of them do.
_MOST_RUNS = 8


def _from_the_front(index: Tensor, length: Count) -> Tensor:
    """An index that is out of range stays so."""
    if dtype_of(index).kind != "i":
        raise ValueError("indices must be integers")
    index = cast(index, np.int64)
    if not rank(index) and not isinstance(length, int):
        length = reshaped(length, [])
    return index.builder("select", index < 0, index + length, index)


def _runs(indices: list[int]) -> list[range] | None:
    runs: list[range] = []
    for index in indices:
        last = runs[-1] if runs else range(0)
        if len(last) == 1 and index != last[0]:
            runs[-1] = range(last[0], 2 * index - last[0], index - last[0])
        elif len(last) > 1 and index == last.stop:
            runs[-1] = range(last.start, index + last.step, last.step)
        elif len(runs) == _MOST_RUNS:
            return None
        else:
            runs.append(range(index, index + 1))
    return runs


@converter("Gather")
def gather(build: Build, x: Tensor, index: Tensor, *, axis: int = 0) -> Tensor:
    axis = checked_axis(axis, rank(x))
    known, length = index.constant, x.shape[axis]
    if known is None or dtype_of(index).kind != "i":
        return build("take", x, _from_the_front(index, size(x, axis)), axis=axis)
    target = [*sizes(x)[:axis], *known.shape, *sizes(x)[axis + 1 :]]
    if known.size == 1:
        return reshaped(views.picked(x, axis, known.item()), target)
    index = _from_the_front(index, size(x, axis))
    fits = is_static(length) and known.size and -length <= known.min() and known.max() < length
    runs = _runs(build.contents(index, "indices").ravel().tolist()) if fits else None
    if runs is None:
        return build("take", x, index, axis=axis)
    parts = [
        views.sliced(x, axis, run.start, run.stop if run.stop >= 0 else -views.END, run.step)
        for run in runs
    ]
    return reshaped(views.joined(parts, axis), target)


def _flat_places(lengths: list[Count], coordinates: list[Tensor]) -> Tensor:
    """The positions of elements in a dense tensor of these lengths, or -1 for one outside it."""
    build, place, checks = coordinates[0].builder, None, []
    for length, coordinate in zip(lengths, coordinates, strict=True):
        coordinate = _from_the_front(coordinate, length)
        place = coordinate if place is None else place * length + coordinate
        checks += [coordinate >= 0, coordinate < length]
    is_inside = functools.reduce(functools.partial(build, "logical_and"), checks)
    return build("select", is_inside, place, build.like(-1, coordinate))


def _places_of_elements(x: Tensor, index: Tensor, axis: int) -> Tensor:
    if rank(index) != rank(x):
        raise ValueError("the indices must have the rank of the data")
    axis = checked_axis(axis, rank(x))
    coordinates = [
        index if own == axis else along(positions(x.builder, size(index, own)), own, rank(x))
        for own in range(rank(x))
    ]
    return _flat_places(sizes(x), coordinates)


@converter("GatherElements")
def gather_elements(build: Build, x: Tensor, index: Tensor, *, axis: int = 0) -> Tensor:
    return build("take", reshaped(x, [product(sizes(x))]), _places_of_elements(x, index, axis))


def _as_table(x: Tensor, index: Tensor, batch_axes: int = 0) -> tuple[Tensor, Tensor]:
    """`x` with a row for each slice that `index` can name, and the rows that it names.

    These have a last axis of size 1.
    """
    depth = static(size(index, -1))
    if not 0 < depth <= rank(x) - batch_axes or not 0 <= batch_axes < rank(index):
        raise ValueError(f"cannot name its slices by {depth} coordinates")
    coordinates = [
        along(positions(x.builder, size(index, axis)), axis, rank(index))
        for axis in range(batch_axes)
    ]
    coordinates += [views.sliced(index, -1, place, place + 1) for place in range(depth)]
    named, rest = sizes(x)[: len(coordinates)], sizes(x)[len(coordinates) :]
    return reshaped(x, [product(named), *rest]), _flat_places(named, coordinates)


@converter("GatherND")
def gather_nd(build: Build, x: Tensor, index: Tensor, *, batch_dims: int = 0) -> Tensor:
    table, rows = _as_table(x, index, batch_dims)
    return build("take", table, views.squeezed(rows, [-1]))


def _scattered(table: Tensor, rows: Tensor, updates: Tensor, reduction: str) -> Tensor:
    count = product(sizes(rows))
    updates = reshaped(updates, [count, *sizes(table)[1:]])
    combine = "" if reduction == "none" else reduction
    return table.builder("put_rows", table, reshaped(rows, [count]), updates, combine=combine)


@converter("ScatterElements Scatter")
def scatter_elements(
    build: Build,
    x: Tensor,
    index: Tensor,
    updates: Tensor,
    *,
    axis: int = 0,
    reduction: Reduction = "none",
) -> Tensor:
    flat, places = reshaped(x, [product(sizes(x))]), _places_of_elements(x, index, axis)
    return reshaped(_scattered(flat, places, updates, reduction), sizes(x))


def _block_named_by(index: Array, shape: tuple[int, ...]) -> tuple[list[int], list[int]] | None:
    """The starts and sizes of a block, if the coordinates list just its slices, in order."""
    if not index.size or not index.ndim or index.shape[-1] > len(shape):
        return None
    listed = index.reshape(-1, index.shape[-1])
    starts, counts = listed[0], listed[-1] - listed[0] + 1
    fits = (starts >= 0) & (counts > 0) & (starts + counts <= shape[: len(starts)])
    if not fits.all() or np.prod(counts) != len(listed):
        return None
    expected = np.indices(counts).reshape(len(counts), -1).T + starts
    return (starts.tolist(), counts.tolist()) if np.array_equal(listed, expected) else None


@converter("ScatterND")
def scatter_nd(
    build: Build, x: Tensor, index: Tensor, updates: Tensor, *, reduction: Reduction = "none"
) -> Tensor:
    is_plain = reduction == "none" and index.constant is not None
    # This is how `cache[:, 2:6] = new` is exported.
    if is_plain and (block := _block_named_by(index.constant, x.static_shape)):
        starts, counts = block
        return views.overwritten(x, starts, reshaped(updates, counts + sizes(x)[len(counts) :]))
    table, rows = _as_table(x, index)
    return reshaped(_scattered(table, rows, updates, reduction), sizes(x))


@converter("OneHot")
def one_hot(
    build: Build, index: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1
) -> Tensor:
    (count,) = entries(cast(depth, np.int64))
    index = views.unsqueezed(_from_the_front(cast(index, np.int64), count), [axis])
    is_on = build("equal", index, along(positions(build, count), axis, rank(index)))
    off, on = (views.sliced(values, 0, place, place + 1) for place in (0, 1))
    return build("select", is_on, on, off)


@converter("NonZero")
def non_zero(build: Build, x: Tensor) -> Tensor:
    found = build("where_index", cast(views.with_rank(x, 1), bool))
    return views.transposed(found, [1, 0])


@converter("Compress")
def compress(build: Build, x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    if axis is None:
        x, axis = reshaped(x, [product(sizes(x))]), 0
    return build("take", x, views.squeezed(build("where_index", condition), [1]), axis=axis)


@converter("ReverseSequence")
def reverse_sequence(
    build: Build,
    x: Tensor,
    lengths: Tensor,
    *,
    batch_axis: Literal[0, 1] = 1,
    time_axis: Literal[0, 1] = 0,
) -> Tensor:
    if are_equal(common_element(lengths), x.shape[time_axis]):
        return views.flipped(x, time_axis)
    steps = along(positions(build, size(x, time_axis)), time_axis, 2)
    rows = along(positions(build, size(x, batch_axis)), batch_axis, 2)
    ends = along(views.checked_lengths(lengths, size(x, time_axis)), batch_axis, 2)
    sources = build("select", steps < ends, ends - 1 - steps, steps)
    coordinates = [rows, sources] if time_axis else [sources, rows]
    table = reshaped(x, [product(sizes(x)[:2]), *sizes(x)[2:]])
    return build("take", table, _flat_places(sizes(x)[:2], coordinates))
