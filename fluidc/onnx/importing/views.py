"""Reshaping, cutting and joining. Moves that undo each other leave nothing in the graph."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from fluidc.graph_compiler.ops.operands import checked_axis
from fluidc.onnx.importing.building import Build, Tensor, inverse, rank, shape_of
from fluidc.onnx.importing.sizes import (
    Count,
    are_alike,
    are_equal,
    as_tensor,
    axes_of,
    settled,
    size,
    sizes,
    symbol,
    vector,
)
from fluidc.runtime.dimensions import is_static

# An end that no axis reaches.
END = 2**62


def reshaped(x: Tensor, target: Sequence[Count]) -> Tensor:
    """As NumPy's: one size may be -1, and a 0 is a size."""
    build, target = x.builder, list(map(settled, target))
    wanted = list(map(symbol, target))
    if x.shape is not None and are_alike(x.shape, wanted):
        return x
    if build.made(x).type in ("reshape2", "reshape_to"):
        x = build.made(x).arguments[0]
    spelt = _without_tensors(x, target)
    result = build("reshape_to", x, target) if spelt is None else build("reshape2", x, shape=spelt)
    is_same = None not in (x.shape, result.shape) and are_alike(x.shape, result.shape)
    return x if is_same else result


def _without_tensors(x: Tensor, target: list[Count]) -> list[int] | None:
    """As Fluid spells a shape, which is what a compiled loop takes. There a 0 copies a size."""
    wanted = list(map(symbol, target))
    if not target or not x.shape or any(n is None or are_equal(n, 0) for n in (*wanted, *x.shape)):
        return None
    # A -1 in place of a size would hide that it does not fit.
    always_fits = are_equal(math.prod(wanted), math.prod(x.shape))
    spelt = []
    for axis, count in enumerate(target):
        is_copied = axis < rank(x) and are_equal(x.shape[axis], wanted[axis])
        if is_copied and (axis == 0 or not isinstance(count, int)):
            spelt.append(0)
        elif isinstance(count, int) or always_fits:
            spelt.append(count if isinstance(count, int) else -1)
        else:
            return None
    return spelt if spelt.count(-1) <= 1 else None


def unsqueezed(x: Tensor, axes: Sequence[int]) -> Tensor:
    """The axes are those of the result."""
    target = sizes(x)
    for axis in sorted(axes_of(axes, rank(x) + len(axes))):
        target.insert(axis, 1)
    return reshaped(x, target)


def squeezed(x: Tensor, axes: Sequence[int]) -> Tensor:
    axes = axes_of(axes, rank(x))
    if not all(are_equal(x.shape[axis], 1) for axis in axes):
        if any(is_static(x.shape[axis]) and x.shape[axis] != 1 for axis in axes):
            raise ValueError(f"the axes {axes} of {list(x.shape)} do not all have the size 1")
        return x.builder("drop_axes", x, axes=axes)
    return reshaped(x, [size(x, axis) for axis in range(rank(x)) if axis not in axes])


def with_rank(x: Tensor, count: int) -> Tensor:
    return unsqueezed(x, range(count - rank(x)))


def along(x: Tensor, axis: int, count: int) -> Tensor:
    """A vector, lined up with this axis of a tensor with `count` axes."""
    return reshaped(x, [-1] + [1] * (count - 1 - checked_axis(axis, count)))


def transposed(x: Tensor, order: Sequence[int]) -> Tensor:
    result = x.builder.transposed(x, order)
    source, order = x.builder.untransposed(result)
    moved = [axis for axis in order if not are_equal(source.shape[axis], 1)]
    return reshaped(source, sizes(result)) if moved == sorted(moved) else result


def moved_axis(x: Tensor, source: int, place: int) -> Tensor:
    order = list(range(rank(x)))
    order.insert(checked_axis(place, rank(x)), order.pop(checked_axis(source, rank(x))))
    return transposed(x, order)


def broadcast(x: Tensor, target: Sequence[Count]) -> Tensor:
    result = x.builder("broadcast_to", x, list(target))
    return x if are_alike(shape_of(x), shape_of(result)) else result


def filled(build: Build, target: Sequence[Count], value: Any, dtype: Any) -> Tensor:
    return broadcast(build.constant(value, dtype), target)


def positions(build: Build, count: Count) -> Tensor:
    """0, 1, 2 and so on, as int64."""
    return build("range", *(as_tensor(build, bound) for bound in (0, count, 1)))


def checked_lengths(lengths: Tensor, steps: Count) -> Tensor:
    """As int64. A run fails unless each is from 0 to `steps`."""
    return lengths.builder("take", positions(lengths.builder, steps + 1), lengths)


def flipped(x: Tensor, axis: int) -> Tensor:
    build = x.builder
    source, order = build.untransposed(x)
    axis, made = order[axis], build.made(source)
    if made.type == "flip" and made.attrs["dims"] == [axis]:
        return build.transposed(made.arguments[0], order)
    if are_equal(source.shape[axis], 1):
        return x
    return build.transposed(build("flip", source, dims=[axis]), order)


def sliced(x: Tensor, axis: int, start: Count, end: Count, step: Count = 1) -> Tensor:
    """As a slice of Python's."""
    build = x.builder
    source, order = build.untransposed(x)
    axis, bounds = order[axis], [settled(bound) for bound in (start, end, step)]
    if not all(isinstance(bound, int) for bound in bounds):
        return build.transposed(_sliced_by_tensors(source, axis, *bounds), order)
    start, end, step = bounds
    length = source.shape[axis]
    if is_static(length):
        return build.transposed(_run(source, axis, range(length)[start:end:step]), order)
    if (start, step) == (0, 1) and end >= 2**31 - 1:
        return x
    if (start, step) == (-1, -1) and end <= -(2**31 - 1):
        return build.transposed(flipped(source, axis), order)
    # Going backwards, the engine takes an end of -1 for the place before the first element.
    end = END if step < 0 and end == -1 else max(-END, min(end, END))
    part = build("strided_slice", source, axes=[axis], starts=[start], ends=[end], strides=[step])
    return build.transposed(part, order)


def _sliced_by_tensors(x: Tensor, axis: int, start: Count, end: Count, step: Count) -> Tensor:
    build = x.builder
    if not (isinstance(step, int) and step > 0):
        end, step = as_tensor(build, end), as_tensor(build, step)
        is_last = build("logical_and", step < 0, build("equal", end, build.like(-1, end)))
        end = build("select", is_last, build.like(END, end), end)
    return build("strided_slice", x, None, None, [start], [end], None, [step], axes=[axis])


def _run(x: Tensor, axis: int, run: range) -> Tensor:
    if run == range(x.shape[axis]):
        return x
    if run == range(x.shape[axis])[::-1]:
        return flipped(x, axis)
    if len(run) <= 1:
        run = range(run[0], run[0] + 1) if run else range(0)
    if run.step != 1:
        end = run.stop if run.stop >= 0 else -END
        bounds = {"starts": [run.start], "ends": [end], "strides": [run.step]}
        return x.builder("strided_slice", x, axes=[axis], **bounds)
    parts = _cut(x, axis, run.start, run.stop)
    if len(parts) == 1:
        whole, start, stop = parts[0]
        if whole is not x:
            return sliced(whole, axis, start, stop)
    return x.builder("slice", x, axes=[axis], starts=[run.start], ends=[run.stop])


def _cut(x: Tensor, axis: int, start: int, stop: int) -> list[tuple[Tensor, int, int]]:
    """That stretch of `x`, as stretches of the tensors that were joined to make it."""
    made = x.builder.made(x)
    is_joined = made.type == "concat" and made.attrs.get("axis", 0) == axis
    if not is_joined or not is_static(*(part.shape[axis] for part in made.arguments[0])):
        return [(x, start, stop)] if start < stop else []
    found = []
    for part in made.arguments[0]:
        length = part.shape[axis]
        if max(start, 0) < min(stop, length):
            found.append((part, max(start, 0), min(stop, length)))
        start, stop = start - length, stop - length
    return found


def picked(x: Tensor, axis: int, index: int) -> Tensor:
    length = shape_of(x)[axis]
    if is_static(length) and not -length <= index < length:
        raise ValueError(f"index {index} is out of range for axis {axis} of {list(x.shape)}")
    return squeezed(sliced(x, axis, index, index + 1 or END), [axis])


def joined(parts: Sequence[Tensor], axis: int) -> Tensor:
    build, axis = parts[0].builder, checked_axis(axis, rank(parts[0]))
    # Exporters join empty tensors of any rank to others.
    parts = [x for x in parts if not (axis < rank(x) and are_equal(x.shape[axis], 0))] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    if any(rank(part) != rank(parts[0]) for part in parts):
        raise ValueError("the tensors to join differ in rank")
    if any(part.dtype != parts[0].dtype for part in parts):
        raise ValueError("the tensors to join differ in dtype")
    _, order = build.untransposed(next((x for x in parts if x.constant is None), parts[0]))
    moved = [build.transposed(part, inverse(order)) for part in parts]
    return build.transposed(build("concat", moved, axis=order[axis]), order)


def stacked(parts: Sequence[Tensor], axis: int) -> Tensor:
    return joined([unsqueezed(part, [axis]) for part in parts], axis)


def overwritten(x: Tensor, starts: Sequence[int], block: Tensor, axis: int = 0) -> Tensor:
    """`x` with `block`, of the same rank, at these places. One copy serves a chain of them."""
    if axis == len(starts):
        return block
    start, stop = starts[axis], starts[axis] + block.shape[axis]
    inner = overwritten(sliced(x, axis, start, stop), starts, block, axis + 1)
    source, order = x.builder.untransposed(x)
    before, after = (
        [
            x.builder.transposed(sliced(whole, order[axis], *bounds), order)
            for whole, *bounds in _cut(source, order[axis], *stretch)
        ]
        for stretch in ((0, start), (stop, x.shape[axis]))
    )
    return joined([*before, inner, *after], axis)


def padded(
    x: Tensor, margins: Sequence[tuple[Count, Count]], mode: str = "constant", value: float = 0.0
) -> Tensor:
    """No margin is negative."""
    build = x.builder
    source, order = build.untransposed(x)
    counts = [settled(count) for axis in inverse(order) for count in margins[axis]]
    if not all(isinstance(count, int) for count in counts):
        result = build(
            "pad", source, vector(build, counts), paddings=[], pad_value=value, mode=mode
        )
    elif any(counts):
        result = build("pad", source, paddings=counts, pad_value=value, mode=mode)
    else:
        return x
    return build.transposed(result, order)
