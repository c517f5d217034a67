"""The compiled kernels, as functions from arrays to new arrays."""

import math
from typing import Any

import numpy as np

from fluidc._kernels import copies, gemm, rowwise, threads, weights

Array = np.ndarray[Any, Any]
_THREADED_SIZE = 1 << 15
_ALL_BITS, _LOW_BITS = 2**64 - 1, 2**32 - 1
# The small product adds its terms one after another, which loses the late ones of a long sum.
_DEEPEST_SMALL_PRODUCT = 4096
# The elements of a right side that one thread packs whole, and keeps in its cache.
_LARGEST_BATCHED_FACTOR = 1 << 16
# From here on, packing a weight in passing costs a product less than storing it packed does.
_MANY_ROWS = 256
_BLOCKS = 32
_SAMPLED_ROWS, _SPARSE_ONE_IN = 128, 12


def is_compiled_dtype(x: Array) -> bool:
    return x.dtype.char in "fd"


def product(a: Array, b: Array, addend: Array | None = None) -> Array:
    """`a @ b + addend` for matrices. If `b` is a parameter, it is packed once for all calls."""
    is_worth_keeping = weights.is_held(b) and (len(a) < _MANY_ROWS or weights.is_int8(b))
    return gemm.product(a, weights.prepared(b) if is_worth_keeping else b, addend)


def is_mostly_zeros(a: Array) -> bool:
    """Judged by some rows from all over it."""
    sample = a[:: len(a) // _SAMPLED_ROWS | 1]
    return int(np.count_nonzero(sample != 0)) * _SPARSE_ONE_IN < sample.size


def sparse_product(a: Array, b: Array) -> Array:
    """`a @ b`, at the cost of the elements of `a` that are not 0. `b` must be finite."""
    out = np.empty((len(a), 1, b.shape[1]), a.dtype)
    rowwise.apply("sparse_matmul", (out, a[:, None], copies.contiguous(b)[None]), (len(b),))
    return out[:, 0]


def batched_product(a: Array, b: Array, alpha: float = 1.0) -> Array:
    """`alpha * a[i] @ b[i]` for `[..., m, k]` and `[..., k, n]`, of any strides."""
    if a.ndim < 3 or a.shape[:-2] != b.shape[:-2] or a.shape[-1] != b.shape[-2]:
        raise ValueError(f"cannot multiply {list(a.shape)} by {list(b.shape)}")
    (m, k), n, count = a.shape[-2:], b.shape[-1], math.prod(a.shape[:-2])
    shape = (*a.shape[:-1], n)
    is_thin = (min(m, n) < 4 or m * n * k < 2000) and k <= _DEEPEST_SMALL_PRODUCT
    if is_thin or not count * m * n * k:
        out = np.empty((count, m, n), a.dtype)
        rowwise.apply("matmul", (out, a.reshape(count, m, k), b.reshape(count, k, n)), (k, alpha))
        return out.reshape(shape)
    inner = a.shape[-3]
    a, b = a.reshape(-1, inner, m, k), b.reshape(-1, inner, k, n)
    has_one_for_each_thread = count >= threads.count_parts(count * m * n * k / 50, count + 1)
    is_small = k * n <= _LARGEST_BATCHED_FACTOR and k <= _DEEPEST_SMALL_PRODUCT
    if is_small and has_one_for_each_thread:
        return gemm.batched_product(a, b, alpha).reshape(shape)
    # Large products, or too few for the threads, are each split instead.
    out = np.empty((len(a), inner, m, n), a.dtype)
    for index in np.ndindex(out.shape[:2]):
        gemm.product(a[index], b[index], out=out[index])
    out = out.reshape(shape)
    return out if alpha == 1 else rowwise.elementwise("scale", (out,), (alpha, -0.0), (out,))


def reshaped(x: Array, shape: tuple[int, ...]) -> Array:
    """`x.reshape(shape)`, with any large copy that it needs made on all threads."""
    if x.size >= _THREADED_SIZE and not x.flags.c_contiguous:
        keeps_axes = [size for size in x.shape if size != 1] == [s for s in shape if s != 1]
        x = x if keeps_axes else copies.contiguous(x)
    return x.reshape(shape)


def concatenate(parts: list[Array], axis: int) -> Array:
    """`np.concatenate` of one dtype, on all threads if it is worth it."""
    first = parts[0]
    if first.size * len(parts) < _THREADED_SIZE:
        return np.concatenate(parts, axis)
    if len({(part.ndim, part.shape[:axis], part.shape[axis + 1 :]) for part in parts}) > 1:
        raise ValueError(f"the shapes {[list(part.shape) for part in parts[:4]]} do not fit")
    size = sum(part.shape[axis] for part in parts)
    out, start = np.empty((*first.shape[:axis], size, *first.shape[axis + 1 :]), first.dtype), 0
    for part in parts:
        stop = start + part.shape[axis]
        copies.copy_into(out[(slice(None),) * axis + (slice(start, stop),)], part)
        start = stop
    return out


def reduce_middle(kind: str, x: Array) -> Array:
    """The `sum`, `max` or `min` over axis 1 of `[rows, mids, cols]`, which only a sum may lack."""
    rows, mids, cols = x.shape
    if x.size == 0:
        return np.zeros((rows, cols), x.dtype)
    if rows == 1 and x.size >= _THREADED_SIZE and mids >= 4 * _BLOCKS:
        # One row is one thread's work, so reduce its blocks first.
        height = mids // _BLOCKS
        blocks, rest = x[0, : height * _BLOCKS], x[0, height * _BLOCKS :]
        partial = reduce_middle(kind, blocks.reshape(_BLOCKS, height, cols))
        return reduce_middle(kind, np.concatenate([partial, rest])[None])
    out = np.empty((rows, 1, cols), x.dtype)
    if cols == 1:
        rowwise.apply(kind + "_cols", (out, x.reshape(rows, 1, mids)), (1,))
    else:
        rowwise.apply(kind + "_mids", (out, x), (1,))
    return out.reshape(rows, cols)


def sum_middle(x: Array) -> Array:
    return reduce_middle("sum", x)


def mix(key: Any, number: Any) -> Any:
    """A new 64-bit key: one round of SplitMix64, on ints or on arrays of uint64."""
    z = (key + ((number + 1) * 0x9E3779B97F4A7C15 & _ALL_BITS)) & _ALL_BITS
    z = ((z ^ (z >> 30)) * 0xBF58476D1CE4E5B9) & _ALL_BITS
    z = ((z ^ (z >> 27)) * 0x94D049BB133111EB) & _ALL_BITS
    return z ^ (z >> 31)


def dropout_keys(key: int, rows: int, parts: int = 1, width: int = 0) -> Array:
    """A column of keys for the kernel `dropout_mask`, which draws the same for a row in `parts`."""
    keys = mix(key, np.arange(rows, dtype=np.uint64))[:, None]
    if parts == 1:
        return keys
    # The kernel adds its column, times this number, to the low half of the key.
    shifts = np.arange(parts, dtype=np.uint64) * (width * 0x9E3779B1 & _LOW_BITS)
    return ((keys & (_ALL_BITS - _LOW_BITS)) | ((keys + shifts) & _LOW_BITS)).reshape(-1, 1)


def dropout_mask(like: Array, probability: float, kept: float, key: int) -> Array:
    """Zero with `probability`, else `kept`. Each entry depends on `key`, its row and its column."""
    mask = np.empty(like.shape, like.dtype)
    if mask.size:
        operands = mask.reshape(len(mask), -1), dropout_keys(key, len(mask))
        rowwise.apply("dropout_mask", operands, (probability, kept))
    return mask
