"""Operators that read shapes, make tensors of a shape, or move elements to fixed places."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from fluidc.graph_compiler.ops.operands import checked_axis
from fluidc.onnx.importing import views
from fluidc.onnx.importing.arithmetic import Flag
from fluidc.onnx.importing.building import Build, Tensor, dtype_of, rank
from fluidc.onnx.importing.layers import rearranged
from fluidc.onnx.importing.model import DTYPES, Array
from fluidc.onnx.importing.sizes import (
    Count,
    as_tensor,
    axes_of,
    cast,
    entries,
    integers,
    least,
    most,
    only_entry,
    product,
    quotient,
    settled,
    size,
    sizes,
    static,
    symbol,
    vector,
)
from fluidc.onnx.importing.table import Element, converter
from fluidc.onnx.importing.views import END, joined, positions, reshaped, sliced

Integers = Sequence[int]


@converter("Shape")
def shape(build: Build, x: Tensor, *, start: int = 0, end: int = END) -> Tensor:
    return vector(build, [size(x, axis) for axis in range(rank(x))[start:end]])


@converter("Size")
def element_count(build: Build, x: Tensor) -> Tensor:
    return reshaped(as_tensor(build, product(sizes(x))), [])


@converter("ConstantOfShape")
def constant_of_shape(build: Build, shape: Tensor, *, value: Array | None = None) -> Tensor:
    value = np.zeros(1, np.float32) if value is None else value
    return views.filled(build, entries(shape), value.reshape(()), value.dtype)


@converter("Range")
def arange(
    build: Build, start: Tensor, limit: Tensor, step: Tensor, *, stash_type: Literal[1] = 1
) -> Tensor:
    return build("range", *(reshaped(x, [1]) for x in (start, limit, step)))


@converter("EyeLike")
def eye_like(build: Build, x: Tensor, *, dtype: Element | None = None, k: int = 0) -> Tensor:
    if rank(x) != 2:
        raise ValueError("expected a matrix")
    ahead = _columns_ahead(x)
    is_one = build("equal", ahead, build.like(k, ahead))
    return cast(is_one, dtype_of(x) if dtype is None else DTYPES[dtype])


def _columns_ahead(x: Tensor) -> Tensor:
    """For each element of its last two axes, the column minus the row."""
    rows, columns = (positions(x.builder, size(x, axis)) for axis in (-2, -1))
    return columns - views.unsqueezed(rows, [1])


@converter("Trilu")
def triangle(build: Build, x: Tensor, k: Tensor = None, *, upper: Flag = 1) -> Tensor:
    ahead, diagonal = _columns_ahead(x), 0 if k is None else only_entry(k)
    return build("select", ahead >= diagonal if upper else ahead <= diagonal, x, build.like(0, x))


@converter("Reshape")
def reshape(build: Build, x: Tensor, shape: Tensor, *, allowzero: Flag = 0) -> Tensor:
    target = entries(shape)
    for axis, count in enumerate([] if allowzero else target):
        if isinstance(count, int):
            target[axis] = count or size(x, axis)
        elif symbol(count) is None and axis < rank(x):
            is_copied = build("equal", count, build.like(0, count))
            target[axis] = build("select", is_copied, as_tensor(build, size(x, axis)), count)
    return rearranged(x, lambda x: reshaped(x, target))


@converter("Flatten")
def flatten(build: Build, x: Tensor, *, axis: int = 1) -> Tensor:
    if axis != rank(x):
        axis = checked_axis(axis, rank(x))
    return reshaped(x, [product(sizes(x)[:axis]), product(sizes(x)[axis:])])


@converter("Squeeze")
def squeeze(build: Build, x: Tensor, axes_: Tensor = None, *, axes: Integers = ()) -> Tensor:
    axes = integers(axes_, axes) or [a for a in range(rank(x)) if _is_one(size(x, a))]
    return views.squeezed(x, axes)


def _is_one(count: Count) -> bool:
    known = symbol(count)
    return not (known is not None and known > 1) and static(count) == 1


@converter("Unsqueeze")
def unsqueeze(build: Build, x: Tensor, axes_: Tensor = None, *, axes: Integers = ()) -> Tensor:
    return views.unsqueezed(x, integers(axes_, axes))


@converter("Transpose")
def transpose(build: Build, x: Tensor, *, perm: Integers = ()) -> Tensor:
    return views.transposed(x, perm or range(rank(x))[::-1])


@converter("Expand")
def expand(build: Build, x: Tensor, shape: Tensor) -> Tensor:
    return views.broadcast(x, entries(shape))


@converter("Tile")
def tile(build: Build, x: Tensor, repeats: Tensor) -> Tensor:
    counts = entries(repeats)
    if all(isinstance(count, int) for count in counts):
        return build("expand", x, expand_times=counts) if counts or rank(x) else x
    return build("expand", x, None, counts)


@converter("Concat")
def concat(build: Build, first: Tensor, *others: Tensor, axis: int) -> Tensor:
    return joined([first, *others], axis)


@converter("Split")
def split(
    build: Build,
    x: Tensor,
    split_: Tensor = None,
    *,
    axis: int = 0,
    split: Integers = (),
    num_outputs: int = 0,
) -> list[Tensor]:
    lengths = list(split) if split_ is None else entries(split_)
    if not lengths:
        count, total = num_outputs or len(build.node.outputs), size(x, axis)
        if count > len(build.node.outputs) + 64:
            raise ValueError(f"it has too few outputs for {count} parts")
        each = quotient(total + count - 1, count)
        # Only with `num_outputs` may the last part be shorter.
        lengths = [each] * (count - 1) + [
            settled(total - each * (count - 1)) if num_outputs else each
        ]
    return in_parts(x, axis, lengths)


def in_parts(x: Tensor, axis: int, lengths: Sequence[Count]) -> list[Tensor]:
    build = x.builder
    source, order = build.untransposed(x)
    axis = order[checked_axis(axis, rank(x))]
    if all(isinstance(length, int) for length in lengths):
        parts = build("split", source, axis=axis, sections=list(lengths))
    else:
        parts = build("split", source, None, list(lengths), axis=axis, sections=[-1] * len(lengths))
    return [build.transposed(part, order) for part in parts]


@converter("Slice")
def slice_(
    build: Build,
    x: Tensor,
    starts_: Tensor = None,
    ends_: Tensor = None,
    axes_: Tensor = None,
    steps_: Tensor = None,
    *,
    starts: Integers = (),
    ends: Integers = (),
    axes: Integers = (),
) -> Tensor:
    if starts_ is not None:
        starts, ends = entries(starts_), entries(ends_)
    axes = axes_of(integers(axes_, axes) or range(len(starts)), rank(x))
    steps = [1] * len(starts) if steps_ is None else entries(steps_)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        if isinstance(step, int) and step < 0 and not (isinstance(start, int) and start >= -1):
            # Unlike Python's, a slice that goes backwards never starts before the first element.
            start = most(start, -size(x, axis))
        x = sliced(x, axis, start, end, step)
    return x


@converter("Pad")
def pad(
    build: Build,
    x: Tensor,
    pads_: Tensor = None,
    value_: Tensor = None,
    axes_: Tensor = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
    pads: Integers = (),
    value: float = 0.0,
) -> Tensor:
    counts = list(pads) if pads_ is None else entries(pads_)
    axes = axes_of(integers(axes_, range(rank(x))), rank(x))
    if len(counts) != 2 * len(axes):
        raise ValueError(f"{len(axes)} axes need {2 * len(axes)} pads, not {len(counts)}")
    margins: list[tuple[Count, Count]] = [(0, 0)] * rank(x)
    for axis, before, after in zip(axes, counts[: len(axes)], counts[len(axes) :], strict=True):
        margins[axis] = before, after
    if mode == "constant":
        filling = integers(value_, [], "the value to pad with") or [value]
        return framed(x, margins, filling[0])
    for axis, (before, after) in enumerate(margins):
        x = cropped(x, axis, before, after)
    margins = [(most(before, 0), most(after, 0)) for before, after in margins]
    return _wrapped(x, margins) if mode == "wrap" else views.padded(x, margins, mode)


def framed(x: Tensor, margins: Sequence[tuple[Count, Count]], value: float = 0.0) -> Tensor:
    """Padded with a constant. A negative margin crops it."""
    x = views.padded(x, [(most(a, 0), most(b, 0)) for a, b in margins], value=value)
    for axis, (before, after) in enumerate(margins):
        x = cropped(x, axis, before, after)
    return x


def cropped(x: Tensor, axis: int, before: Count, after: Count) -> Tensor:
    """Without as many elements as each of these margins is below 0."""
    start, excess = settled(-least(before, 0)), least(after, 0)
    end = (excess or END) if isinstance(excess, int) else size(x, axis) + excess
    return sliced(x, axis, start, end)


def _wrapped(x: Tensor, margins: Sequence[tuple[Count, Count]]) -> Tensor:
    build = x.builder
    for axis, (before, after) in enumerate(margins):
        if (before, after) != (0, 0):
            length = size(x, axis)
            places = positions(build, before + length + after) - before
            x = build(
                "take", x, build("elementwise_mod", places, as_tensor(build, length)), axis=axis
            )
    return x


@converter("DepthToSpace")
def depth_to_space(
    build: Build, x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR"
) -> Tensor:
    batch, channels, height, width = sizes(x)
    depth, block = quotient(channels, blocksize**2), [blocksize] * 2
    inner, order = [*block, depth], [0, 3, 4, 1, 5, 2]
    if mode == "CRD":
        inner, order = [depth, *block], [0, 1, 4, 2, 5, 3]
    spread = views.transposed(reshaped(x, [batch, *inner, height, width]), order)
    return reshaped(spread, [batch, depth, height * blocksize, width * blocksize])


@converter("SpaceToDepth")
def space_to_depth(
    build: Build, x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR"
) -> Tensor:
    batch, channels, height, width = sizes(x)
    rows, columns = quotient(height, blocksize), quotient(width, blocksize)
    blocks = reshaped(x, [batch, channels, rows, blocksize, columns, blocksize])
    gathered = views.transposed(blocks, [0, 3, 5, 1, 2, 4] if mode == "DCR" else [0, 1, 3, 5, 2, 4])
    return reshaped(gathered, [batch, channels * blocksize**2, rows, columns])
