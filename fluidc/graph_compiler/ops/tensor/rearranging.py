"""Repeating, padding, mirroring and masking a tensor."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fluidc.errors import NoCompiledForm
from fluidc.graph_compiler.ops.algebra.axes import total
from fluidc.graph_compiler.ops.algebra.pointwise import where
from fluidc.graph_compiler.ops.algebra.terms import Term, concatenate
from fluidc.graph_compiler.ops.operands import checked_axis
from fluidc.graph_compiler.ops.registry import Spec, operator
from fluidc.graph_compiler.ops.sizes import (
    check_shape,
    integers_from,
    lod_if_same_rows,
    spec_if_same_rows,
    with_size,
)
from fluidc.graph_compiler.ops.values import Array, Lod, Shape
from fluidc.runtime.arrays import copy_into

Margins = list[tuple[int, int]]


def _tiled(x: Array, times: Sequence[int]) -> Array:
    if len(times) != x.ndim or min(times) < 0:
        raise ValueError(
            f"each of the {x.ndim} axes needs a count of copies, but got {list(times)}"
        )
    for axis in reversed(range(x.ndim)):
        if times[axis] != 1:
            shape = (*x.shape[:axis], x.shape[axis] * times[axis], *x.shape[axis + 1 :])
            x = x[(slice(None),) * axis + (None,)].repeat(times[axis], axis).reshape(shape)
    return x


def _expand_spec(x: Spec, *, expand_times: Sequence[int]) -> Spec:
    times = expand_times or [-1] * len(x.shape)
    if len(times) != len(x.shape):
        raise ValueError(f"expand_times needs {len(x.shape)} entries, but is {list(times)}")
    shape = tuple(-1 if min(n, k) < 0 else n * k for n, k in zip(x.shape, times, strict=True))
    return spec_if_same_rows(shape, x)


@operator("expand", "X ExpandTimes? expand_times_tensor*?", "Out Out.lod", infer=_expand_spec)
def expand(
    x: Array,
    x_lod: Lod,
    expand_times_: Array | None,
    expand_times_tensor: list[Array],
    *,
    expand_times: Sequence[int] = (),
) -> tuple[Array, Lod]:
    out = _tiled(x, integers_from(expand_times_, expand_times_tensor, expand_times))
    return out, lod_if_same_rows(out, x, x_lod)


@operator("expand_as", "X target_tensor", infer=lambda target_tensor: Spec(target_tensor.shape))
def expand_as(x: Array, target_tensor: Array) -> Array:
    pairs = list(zip(target_tensor.shape, x.shape, strict=False))
    if x.ndim != target_tensor.ndim or any(full % size if size else full for full, size in pairs):
        raise ValueError(f"copies of {list(x.shape)} do not fill {list(target_tensor.shape)}")
    return _tiled(x, [full // max(size, 1) for full, size in pairs])


@expand.gradient("X")
@expand_as.gradient("X")
def expand_grad(x_shape: Shape, d_out: Array) -> Array:
    pairs = zip(d_out.shape, x_shape, strict=True)
    copies = d_out.reshape([n for full, size in pairs for n in (full // max(size, 1), size)])
    repeated = tuple(axis for axis in range(0, copies.ndim, 2) if copies.shape[axis] != 1)
    return (total(copies, repeated) if repeated else copies).reshape(x_shape)


@expand.row_rule(any_dtype=True)
def expand_rows(x: Term, *, expand_times: Sequence[int]) -> Term:
    for axis, (size, count) in enumerate(zip(x.shape, expand_times, strict=True)):
        if count != 1:
            x.around(axis)
            before, after = x.shape[:axis], x.shape[axis + 1 :]
            copies = x.reshape((*before, 1, size, *after)).broadcast_to(
                (*before, count, size, *after)
            )
            x = copies.reshape((*before, count * size, *after))
    return x


@expand_as.row_rule(any_dtype=True)
def expand_as_rows(x: Term, target_tensor: Term) -> Term:
    x, target = x.per_row(), target_tensor.per_row()
    pairs = list(zip(target.shape, x.shape, strict=True))
    if any(full % size for full, size in pairs):
        raise NoCompiledForm("its copies do not fill the target")
    return expand_rows(x, expand_times=[full // size for full, size in pairs])


def _margins(paddings: Sequence[int], rank: int) -> Margins:
    if len(paddings) != 2 * rank or min(paddings) < 0:
        raise ValueError(f"paddings must be {2 * rank} sizes, but is {list(paddings)}")
    return list(zip(paddings[::2], paddings[1::2], strict=True))


def _grown(shape: Shape, margins: Margins) -> Shape:
    return tuple(-1 if n < 0 else n + sum(m) for n, m in zip(shape, margins, strict=True))


def _interior(shape: Shape, margins: Margins) -> tuple[slice, ...]:
    """Where a tensor of `shape` lies once it is padded."""
    return tuple(slice(m[0], m[0] + n) for n, m in zip(shape, margins, strict=True))


def padded(x: Array, margins: Margins, value: float) -> Array:
    """`x` with `(before, after)` more elements of `value` along each axis."""
    out = np.empty(_grown(x.shape, margins), x.dtype)
    copy_into(out[_interior(x.shape, margins)], x)
    filling = np.full((), value, x.dtype)
    for axis, (before, _) in enumerate(margins):
        for side in (slice(before), slice(before + x.shape[axis], None)):
            out[(slice(None),) * axis + (side,)] = filling
    return out


def _pad_spec(x: Spec, *, paddings: Sequence[int]) -> Spec:
    return spec_if_same_rows(_grown(x.shape, _margins(paddings, len(x.shape))), x)


@operator("pad", "X", "Out Out.lod", infer=_pad_spec)
def pad(
    x: Array, x_lod: Lod, *, paddings: Sequence[int], pad_value: float = 0.0
) -> tuple[Array, Lod]:
    out = padded(x, _margins(paddings, x.ndim), pad_value)
    return out, lod_if_same_rows(out, x, x_lod)


@pad.gradient("X")
def pad_grad(x_shape: Shape, d_out: Array, *, paddings: Sequence[int]) -> Array:
    return d_out[_interior(x_shape, _margins(paddings, d_out.ndim))]


def padded_along(x: Term, axis: int, before: int, after: int, value: float) -> Term:
    if not (before or after):
        return x
    x.around(axis)
    ends = [
        [x.region.filled(with_size(x.shape, axis, size), value)] if size else []
        for size in (before, after)
    ]
    return concatenate([*ends[0], x, *ends[1]], axis)


@pad.row_rule()
def pad_rows(x: Term, *, paddings: Sequence[int], pad_value: float) -> Term:
    for axis, margin in enumerate(_margins(paddings, x.ndim)):
        x = padded_along(x, axis, *margin, pad_value)
    return x


@operator("pad_constant_like", "X Y", infer=lambda x, y: Spec(x.shape, y.dtype), lod="X")
def pad_constant_like(x: Array, y: Array, *, pad_value: float = 0.0) -> Array:
    margins = [(0, full - size) for full, size in zip(x.shape, y.shape, strict=False)]
    if x.ndim != y.ndim or any(after < 0 for _, after in margins):
        raise ValueError(f"{list(y.shape)} does not fit inside {list(x.shape)}")
    return padded(y, margins, pad_value)


@pad_constant_like.gradient("Y")
def pad_constant_like_grad(y_shape: Shape, d_out: Array) -> Array:
    return d_out[tuple(map(slice, y_shape))]


def _image_margins(shape: Shape, paddings: Sequence[int], data_format: str) -> Margins:
    check_shape("the input", shape, (-1,) * 4)
    if data_format not in ("NCHW", "NHWC"):
        raise ValueError(f"data_format must be NCHW or NHWC, but is {data_format!r}")
    margins = [(0, 0), *_margins(paddings, 2)]
    margins.insert(data_format.index("C"), (0, 0))
    return margins


def _pad2d_spec(
    x: Spec, paddings_: Spec | None, *, paddings: Sequence[int], mode: str, data_format: str
) -> Spec:
    if mode not in ("constant", "reflect", "edge"):
        raise ValueError(f"mode must be constant, reflect or edge, but is {mode!r}")
    shape = _grown(x.shape, _image_margins(x.shape, paddings, data_format))
    if paddings_ is not None:
        shape = tuple(-1 if a in "HW" else n for a, n in zip(data_format, shape, strict=True))
    return Spec(shape)


def _sources(size: int, margin: tuple[int, int], mode: str) -> Array:
    """For each position along a padded axis, the one that it copies."""
    if any(margin) and (size == 0 or (mode == "reflect" and max(margin) >= size)):
        raise ValueError(f"a size of {size} is too small for {mode} padding of {max(margin)}")
    positions = np.arange(-margin[0], size + margin[1])
    return (
        size - 1 - abs(size - 1 - abs(positions))
        if mode == "reflect"
        else positions.clip(0, size - 1)
    )


@operator("pad2d", "X Paddings?", "Out saved", infer=_pad2d_spec, lod="X")
def pad2d(
    x: Array,
    paddings_: Array | None,
    *,
    paddings: Sequence[int] = (0, 0, 0, 0),
    mode: str = "constant",
    pad_value: float = 0.0,
    data_format: str = "NCHW",
) -> tuple[Array, Margins]:
    margins = _image_margins(x.shape, integers_from(paddings_, (), paddings), data_format)
    if mode == "constant":
        return padded(x, margins, pad_value), margins
    return x[np.ix_(*map(_sources, x.shape, margins, [mode] * 4))], margins


@pad2d.gradient("X")
def pad2d_grad(x_shape: Shape, saved: Margins, d_out: Array, *, mode: str) -> Array:
    if mode == "constant":
        return d_out[_interior(x_shape, saved)]
    d_x = np.zeros(x_shape, d_out.dtype)
    np.add.at(d_x, np.ix_(*map(_sources, x_shape, saved, [mode] * 4)), d_out)
    return d_x


@pad2d.row_rule()
def pad2d_rows(
    x: Term, *, paddings: Sequence[int], mode: str, pad_value: float, data_format: str
) -> Term:
    for axis, (before, after) in enumerate(_image_margins(x.shape, paddings, data_format)):
        last = x.shape[axis] - 1
        if mode == "constant" or not (before or after):
            x = padded_along(x, axis, before, after, pad_value)
            continue
        if mode == "reflect" and max(before, after) > last:
            raise NoCompiledForm("its input is too small to reflect")
        starts = (before, last - 1) if mode == "reflect" else (0, last)
        ends = [
            [_margin(x, axis, start, size, mode)] if size else []
            for start, size in zip(starts, (before, after), strict=True)
        ]
        x = concatenate([*ends[0], x, *ends[1]], axis)
    return x


def _margin(x: Term, axis: int, start: int, size: int, mode: str) -> Term:
    if mode == "reflect":
        return x.part(axis, start, size, -1)
    return x.part(axis, start, 1).broadcast_to(with_size(x.shape, axis, size))


def _mirrored(x: Any, axes: Sequence[int]) -> Any:
    if isinstance(x, Term):
        for axis in {checked_axis(axis, x.ndim) for axis in axes}:
            x = x.part(axis, x.shape[axis] - 1, x.shape[axis], -1)
        return x
    index = [slice(None)] * x.ndim
    for axis in axes:
        index[checked_axis(axis, x.ndim)] = slice(None, None, -1)
    return x[tuple(index)]


@operator("reverse")
def reverse(x: Array, *, axis: Sequence[int]) -> Array:
    return _mirrored(x, axis)


@reverse.gradient("X")
def reverse_grad(d_out: Array, *, axis: Sequence[int]) -> Array:
    return _mirrored(d_out, axis)


reverse.row_rule(any_dtype=True)(reverse.compute)


@operator("flip", lod="X")
def flip(x: Array, *, dims: Sequence[int]) -> Array:
    return _mirrored(x, dims)


@flip.gradient("X")
def flip_grad(d_out: Array, *, dims: Sequence[int]) -> Array:
    return _mirrored(d_out, dims)


flip.row_rule(any_dtype=True)(flip.compute)


@operator("roll", lod="X")
def roll(x: Array, *, shifts: Sequence[int], dims: Sequence[int]) -> Array:
    if len(shifts) != len(dims):
        raise ValueError(f"the axes {list(dims)} need a shift each, but got {list(shifts)}")
    return np.roll(x, shifts, dims)


@roll.gradient("X")
def roll_grad(d_out: Array, *, shifts: Sequence[int], dims: Sequence[int]) -> Array:
    return np.roll(d_out, [-shift for shift in shifts], dims)


@roll.row_rule(any_dtype=True)
def roll_rows(x: Term, *, shifts: Sequence[int], dims: Sequence[int]) -> Term:
    for shift, given in zip(shifts, dims, strict=True):
        axis = checked_axis(given, x.ndim)
        x.around(axis)
        size = x.shape[axis]
        if moved := shift % size:
            x = concatenate(
                [x.part(axis, size - moved, moved), x.part(axis, 0, size - moved)], axis
            )
    return x


@operator("tril_triu", lod="X")
def triangle(x: Array, *, diagonal: int = 0, lower: bool) -> Array:
    if x.ndim < 2:
        raise ValueError(f"expected at least 2 axes, but got {list(x.shape)}")
    return np.tril(x, diagonal) if lower else np.triu(x, diagonal)


@triangle.gradient("X")
def triangle_grad(d_out: Array, *, diagonal: int, lower: bool) -> Array:
    return triangle(d_out, diagonal=diagonal, lower=lower)


@triangle.row_rule()
def triangle_rows(x: Term, *, diagonal: int, lower: bool) -> Term:
    x.around(x.ndim - 2)
    height, width = x.shape[-2:]
    ahead = x.region.positions(width) - x.region.positions(height).reshape((height, 1))
    return where(ahead <= diagonal if lower else ahead >= diagonal, x, 0)
