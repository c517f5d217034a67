"""Sums, extremes and other reductions over axes."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from fluidc._kernels import dense
from fluidc.graph.dtypes import VarType
from fluidc.ops.operands import checked_axis, dense_form, numeric, same_spec_along_axis
from fluidc.ops.registry import OpDef, Spec, operator
from fluidc.ops.values import Array, Lod, Shape

Axes = tuple[int, ...]
# Along a longer line, NumPy's pairwise sum is the more accurate.
_LONGEST_LINE = 4096


class _Layout(NamedTuple):
    """Where the reduced axes of one shape are."""

    kept: Shape
    dropped: Shape
    terms: int
    # `[before, reduced, after]`, if the reduced axes are adjacent.
    blocks: Shape | None


@lru_cache(maxsize=4096)
def _layout(shape: Shape, axes: Axes) -> _Layout:
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    dropped = tuple(size for axis, size in enumerate(shape) if axis not in axes)
    terms = math.prod(shape[axis] for axis in axes)
    start, stop = axes[0], axes[-1] + 1
    blocks = math.prod(shape[:start]), terms, math.prod(shape[stop:])
    return _Layout(kept, dropped or (1,), terms, blocks if stop - start == len(axes) else None)


@lru_cache(maxsize=256)
def _sorted_axes(rank: int, dim: Axes, reduce_all: bool) -> Axes:
    if reduce_all or not dim:
        return tuple(range(rank))
    return tuple(sorted({checked_axis(axis, rank) for axis in dim}))


def summed(x: Array, axes: Axes) -> Array:
    """The sum over sorted `axes`, which are kept with size 1."""
    kept, _, terms, blocks = _layout(x.shape, axes)
    is_compiled = dense.is_compiled_dtype(x) and x.flags.c_contiguous
    if blocks and is_compiled and (blocks[2] > 1 or terms <= _LONGEST_LINE):
        return dense.sum_middle(x.reshape(blocks)).reshape(kept)
    wide = np.float32 if x.dtype.char == "e" else x.dtype
    return np.add.reduce(x, axes, wide, keepdims=True).astype(x.dtype, copy=False)


def truncated_quotient(x: Array, y: Array | int) -> Array:
    """Integer division that rounds toward zero, as in C."""
    return (x - np.fmod(x, y)) // y


def _averaged(x: Array, axes: Axes) -> Array:
    terms = _layout(x.shape, axes).terms
    if dense.is_compiled_dtype(x):
        return summed(x, axes) / float(terms)
    if x.dtype.kind == "f":
        return _averaged(x.astype(np.float32), axes).astype(x.dtype)
    if not terms:
        raise ValueError("there is no mean of no integers")
    return truncated_quotient(summed(x.astype(np.int64), axes), terms).astype(x.dtype)


def _folded(function: np.ufunc) -> Callable[[Array, Axes], Array]:
    return lambda x, axes: function.reduce(x, axes, x.dtype, keepdims=True)


def _boolean(x: Array) -> Array:
    if x.dtype.char != "?":
        raise ValueError(f"expected bool, but got {x.dtype}")
    return x


def _reduced_spec(x: Spec, *, dim: Sequence[int], keep_dim: bool, reduce_all: bool) -> Spec:
    if not x.shape:
        return Spec((1,) if reduce_all else ())
    axes = _sorted_axes(len(x.shape), tuple(dim), reduce_all)
    layout = _layout(x.shape, axes)
    return Spec(layout.kept if keep_dim else layout.dropped, None, x.lod_level if axes[0] else 0)


def _reduction(
    type: str, reduce: Callable[[Array, Axes], Array], checked: Callable[[Array], Array] = numeric
) -> OpDef:
    """Declare a reduction. It keeps the LoD if it keeps the rows."""

    @operator(type, outputs="Out Out.lod", infer=_reduced_spec)
    def compute(
        x: Array,
        x_lod: Lod,
        *,
        dim: Sequence[int] = (0,),
        keep_dim: bool = False,
        reduce_all: bool = False,
    ) -> tuple[Array, Lod]:
        x = checked(x)
        axes = _sorted_axes(x.ndim, tuple(dim), reduce_all)
        out, lod = reduce(x, axes), x_lod if axes[0] else ()
        return out if keep_dim else out.reshape(_layout(x.shape, axes).dropped), lod

    return compute


reduce_sum = _reduction("reduce_sum", summed)
reduce_mean = _reduction("reduce_mean", _averaged)
reduce_prod = _reduction("reduce_prod", _folded(np.multiply))
reduce_max = _reduction("reduce_max", _folded(np.maximum))
reduce_min = _reduction("reduce_min", _folded(np.minimum))
_reduction("reduce_all", _folded(np.logical_and), _boolean)
_reduction("reduce_any", _folded(np.logical_or), _boolean)


def _layout_for(shape: Shape, dim: Sequence[int], reduce_all: bool) -> _Layout:
    return _layout(shape, _sorted_axes(len(shape), tuple(dim), reduce_all))


def _share(d_out: Array, terms: int) -> Array:
    if dense.is_compiled_dtype(d_out):
        return d_out / float(terms or 1)
    # A count can be too large for float16.
    return (d_out / np.float64(max(terms, 1))).astype(d_out.dtype, copy=False)


def _spread(values: Array, kept: Shape, shape: Shape) -> Array:
    """`values`, seen as `kept`, broadcast to `shape`, in a fraction of NumPy's time."""
    values = np.ascontiguousarray(values).reshape(kept)
    strides = [0 if size == 1 else step for size, step in zip(kept, values.strides, strict=True)]
    return np.ndarray(shape, values.dtype, values, 0, strides)


@reduce_sum.gradient("X")
def reduce_sum_grad(x_shape: Shape, d_out: Array, *, dim: Sequence[int], reduce_all: bool) -> Array:
    return _spread(d_out, _layout_for(x_shape, dim, reduce_all).kept, x_shape)


@reduce_mean.gradient("X")
def reduce_mean_grad(
    x_shape: Shape, d_out: Array, *, dim: Sequence[int], reduce_all: bool
) -> Array:
    layout = _layout_for(x_shape, dim, reduce_all)
    return _spread(_share(d_out, layout.terms), layout.kept, x_shape)


@reduce_max.gradient("X")
@reduce_min.gradient("X")
def extreme_grad(
    x: Array, out: Array, d_out: Array, *, dim: Sequence[int], reduce_all: bool
) -> Array:
    """As in Fluid, each of several tied elements gets the whole gradient."""
    kept = _layout_for(x.shape, dim, reduce_all).kept
    return np.where(x == out.reshape(kept), d_out.reshape(kept), 0)


@reduce_prod.gradient("X")
def reduce_prod_grad(x: Array, d_out: Array, *, dim: Sequence[int], reduce_all: bool) -> Array:
    """The product of the other elements, found without dividing by a zero."""
    axes = _sorted_axes(x.ndim, tuple(dim), reduce_all)
    is_zero = x == 0
    factors = np.where(is_zero, 1, x)
    product = factors.prod(axes, keepdims=True)
    other_zeros = is_zero.sum(axes, keepdims=True) - is_zero
    return np.where(other_zeros, 0, product / factors) * d_out.reshape(product.shape)


def _one_number_spec() -> Spec:
    return Spec((1,))


@operator("mean", infer=_one_number_spec)
def mean(x: Array) -> Array:
    return _averaged(numeric(x).reshape(-1), (0,))


@mean.gradient("X")
def mean_grad(x_shape: Shape, d_out: Array) -> Array:
    return _spread(_share(d_out, math.prod(x_shape)), (1,) * len(x_shape), x_shape)


@operator("cumsum", infer=same_spec_along_axis, lod="X")
def cumsum(x: Array, *, axis: int = -1, exclusive: bool = False, reverse: bool = False) -> Array:
    x = numeric(x)
    axis, out = checked_axis(axis, x.ndim), np.empty(x.shape, x.dtype)
    terms, sums = (array.swapaxes(0, axis)[:: -1 if reverse else 1] for array in (x, out))
    if exclusive:
        sums[:1] = 0
        terms, sums = terms[:-1], sums[1:]
    np.cumsum(terms, 0, x.dtype, sums)
    return out


@cumsum.gradient("X")
def cumsum_grad(d_out: Array, *, axis: int, exclusive: bool, reverse: bool) -> Array:
    return cumsum(d_out, axis=axis, exclusive=exclusive, reverse=not reverse)


def verdict_spec() -> Spec:
    return Spec((1,), VarType.BOOL)


def _verdict(type: str, test: Callable[[Array], object]) -> None:
    @operator(type, infer=verdict_spec)
    def compute(x: Array) -> Array:
        return np.array([test(dense_form(x))])


_verdict("isfinite", lambda x: np.isfinite(x).all())
_verdict("isinf", lambda x: np.isinf(x).any())
_verdict("isnan", lambda x: np.isnan(x).any())
_verdict("is_empty", lambda x: x.size == 0)
