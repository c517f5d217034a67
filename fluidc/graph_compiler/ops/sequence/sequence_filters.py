"""Arithmetic along sequences: pools, softmax and convolutions."""

import math

import numpy as np

from fluidc.graph_compiler.ops.axis_rules import by_samples
from fluidc.graph_compiler.ops.registry import Spec, Wanted, operator
from fluidc.graph_compiler.ops.sequence.ragged import count_of, lengths_of, repeated
from fluidc.graph_compiler.ops.values import Array, Lod, Shape, describe, row_offsets
from fluidc.runtime import arrays, products, segments
from fluidc.runtime.sequences import as_rows, copy_runs, unfold

POOL_TYPES = ("AVERAGE", "SUM", "SQRT", "MAX", "FIRST", "LAST")


def _check_pool_type(pooltype: str) -> None:
    if pooltype not in POOL_TYPES:
        raise ValueError(f"pool_type must be one of {', '.join(POOL_TYPES)}, but is {pooltype!r}")


def _pool_spec(x: Spec, *, pooltype: str) -> Spec:
    _check_pool_type(pooltype)
    return Spec((-1, *x.shape[1:]), lod_level=max((x.lod_level or 0) - 1, 0))


def _divided(sums: Array, lengths: Array, pooltype: str) -> Array:
    if pooltype == "SUM":
        return sums
    divisors = arrays.converted(np.maximum(lengths, 1), sums.dtype)[:, None]
    return sums / (np.sqrt(divisors) if pooltype == "SQRT" else divisors)


def _end_rows(offsets: Array, pooltype: str) -> Array:
    return offsets[:-1] if pooltype == "FIRST" else offsets[1:] - 1


@operator(
    "sequence_pool",
    outputs="Out Out.lod saved",
    infer=_pool_spec,
    axes=by_samples(),
    spare="MaxIndex",
    native=True,
)
def sequence_pool(
    x: Array, x_lod: Lod, *, pooltype: str = "AVERAGE", pad_value: float = 0.0
) -> tuple[Array, Lod, tuple[Array, ...]]:
    _check_pool_type(pooltype)
    offsets, rows = row_offsets(x_lod, x.shape[0]), as_rows(x)
    count = count_of(offsets)
    if pooltype in ("FIRST", "LAST"):
        out = arrays.empty((count, rows.shape[1]), x.dtype)
        ends, lengths = _end_rows(offsets, pooltype), np.minimum(lengths_of(offsets), 1)
        copy_runs(out, arrays.positions(count), rows, ends, lengths, filler=pad_value)
    else:
        out = segments.pool(rows, offsets, pooltype, pad_value)
    # Only the gradient of a maximum needs the values.
    saved = (rows, out) if pooltype == "MAX" else ()
    return out.reshape((count, *x.shape[1:])), x_lod[:-1], saved


@sequence_pool.gradient("X")
def sequence_pool_grad(
    x_shape: Shape, x_lod: Lod, saved: tuple[Array, ...], d_out: Array, *, pooltype: str
) -> Array:
    offsets, d_rows = x_lod[-1], as_rows(d_out)
    lengths = lengths_of(offsets)
    if pooltype in ("FIRST", "LAST"):
        d_x, ends = arrays.empty(x_shape, d_out.dtype), _end_rows(offsets, pooltype)
        starts = arrays.positions(d_out.shape[0])
        return copy_runs(d_x, ends, d_out, starts, np.minimum(lengths, 1), filler=0)
    if pooltype == "MAX":
        rows, tops = saved
        return segments.max_pool_grad(rows, offsets, tops, d_rows).reshape(x_shape)
    return repeated(_divided(d_rows, lengths, pooltype), offsets, x_shape[0]).reshape(x_shape)


@operator("sequence_softmax", lod="X", axes=by_samples(), native=True)
def sequence_softmax(x: Array, x_lod: Lod) -> Array:
    if x.size != x.shape[0]:
        raise ValueError(f"X must have one number in each row, but is {describe(x)}")
    return segments.softmax(x.ravel(), row_offsets(x_lod, x.shape[0])).reshape(x.shape)


@sequence_softmax.gradient("X")
def sequence_softmax_grad(x_lod: Lod, out: Array, d_out: Array) -> Array:
    return segments.softmax_grad(out.ravel(), x_lod[-1], d_out.ravel()).reshape(out.shape)


def _check_window(x: Shape, filter: Shape, length: int, stride: int) -> None:
    if stride != 1:
        raise ValueError(f"filter_stride must be 1, but is {stride}")
    if len(filter) != 2 or length < 1 or filter[0] != length * math.prod(x[1:]):
        raise ValueError(f"a filter of {list(filter)} does not fit {length} rows of {list(x[1:])}")


def _conv_spec(x: Spec, filter: Spec, *, contextlength: int, contextstride: int) -> Spec:
    _check_window(x.shape, filter.shape, contextlength, contextstride)
    return Spec((x.shape[0], filter.shape[1]))


@operator("sequence_conv", "X Filter", infer=_conv_spec, lod="X", axes=by_samples(), native=True)
def sequence_conv(
    x: Array,
    x_lod: Lod,
    filter: Array,
    *,
    contextlength: int,
    contextstart: int = 0,
    contextstride: int = 1,
) -> Array:
    _check_window(x.shape, filter.shape, contextlength, contextstride)
    windows = unfold(x, row_offsets(x_lod, x.shape[0]), contextstart, contextlength)
    return products.product(as_rows(windows), filter)


@sequence_conv.gradient("X Filter")
def sequence_conv_grad(
    x: Array,
    x_lod: Lod,
    filter: Array,
    d_out: Array,
    wanted: Wanted,
    *,
    contextlength: int,
    contextstart: int,
) -> tuple[Array | None, Array | None]:
    d_x = d_filter = None
    if wanted[1]:
        d_filter = products.product(
            as_rows(unfold(x, x_lod[-1], contextstart, contextlength)).T, d_out
        )
    if wanted[0]:
        shape = x.shape[0], contextlength, filter.shape[0] // contextlength
        d_windows = products.product(d_out, filter.T).reshape(shape)
        d_x = segments.fold(d_windows, x_lod[-1], contextstart).reshape(x.shape)
    return d_x, d_filter


def _steps(x: Array, lod: Lod) -> tuple[Array, Array]:
    """A matrix of steps, and its offsets. Without a LoD, each `[time, width]` is a sequence."""
    if lod or x.ndim != 3:
        return as_rows(x), row_offsets(lod, x.shape[0])
    batch, steps, width = x.shape
    return arrays.reshaped(x, (batch * steps, width)), arrays.positions(batch + 1) * steps


@operator("row_conv", "X Filter", lod="X", axes=by_samples(), native=True)
def row_conv(x: Array, x_lod: Lod, filter: Array) -> Array:
    return segments.filter_rows(*_steps(x, x_lod), filter).reshape(x.shape)


@row_conv.gradient("X Filter")
def row_conv_grad(
    x: Array, x_lod: Lod, filter: Array, d_out: Array, wanted: Wanted
) -> tuple[Array | None, Array | None]:
    rows, offsets = _steps(x, x_lod)
    d_rows, d_x, d_filter = d_out.reshape(rows.shape), None, None
    if wanted[0]:
        d_x = segments.filter_rows(d_rows, offsets, filter, backwards=True).reshape(x.shape)
    if wanted[1]:
        d_filter = segments.filter_weights_grad(rows, offsets, d_rows, filter.shape[0])
    return d_x, d_filter
