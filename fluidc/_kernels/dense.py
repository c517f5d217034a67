"""The compiled kernels, as functions from arrays to new arrays."""

import math
from typing import Any

import numpy as np

from fluidc._kernels import gemm, rowwise, weights

Array = np.ndarray[Any, Any]
_THREADED_SIZE = 1 << 15
_ALL_BITS, _LOW_BITS = 2**64 - 1, 2**32 - 1
# The small product adds its terms one after another, which loses the late ones of a long sum.
_DEEPEST_SMALL_PRODUCT = 4096


def is_compiled_dtype(x: Array) -> bool:
    return x.dtype.char in "fd"


def product(a: Array, b: Array, addend: Array | None = None) -> Array:
    """`a @ b + addend` for matrices. If `b` is a parameter, it is packed once for all calls."""
    return gemm.product(a, weights.prepared(b) if weights.is_held(b) else b, addend)


def batched_product(a: Array, b: Array, alpha: float = 1.0) -> Array:
    """`alpha * a[i] @ b[i]` for `[batch, m, k]` and `[batch, k, n]`, of any strides."""
    if a.ndim != 3 or b.ndim != 3 or len(a) != len(b) or a.shape[2] != b.shape[1]:
        raise ValueError(f"cannot multiply {list(a.shape)} by {list(b.shape)}")
    (batch, m, k), n = a.shape, b.shape[2]
    out = np.empty((batch, m, n), a.dtype)
    if (m < 6 or m * n * k < 40_000) and k <= _DEEPEST_SMALL_PRODUCT:
        rowwise.apply("matmul", (out, a, b), (k, alpha))
        return out
    for i in range(batch):
        gemm.product(a[i], b[i], out=out[i])
    return out if alpha == 1 else rowwise.elementwise("scale", (out,), (alpha,), (out,))


def concatenate(parts: list[Array], axis: int) -> Array:
    """`np.concatenate` of one dtype, on all threads if it is worth it."""
    first = parts[0]
    others = {(part.ndim, part.shape[:axis], part.shape[axis + 1 :]) for part in parts}
    if first.size < _THREADED_SIZE or not axis or len(others) > 1 or not is_compiled_dtype(first):
        return np.concatenate(parts, axis)
    size = sum(part.shape[axis] for part in parts)
    out = np.empty((*first.shape[:axis], size, *first.shape[axis + 1 :]), first.dtype)
    rows, start = out.reshape(math.prod(first.shape[:axis]), -1), 0
    for part in parts:
        if width := part.size // len(rows):
            rowwise.apply("copy", (rows[:, start : start + width], part.reshape(len(rows), width)))
        start += width
    return out


def sum_middle(x: Array, scale: float = 1.0) -> Array:
    """`scale * x.sum(1)` for `[rows, mids, cols]`."""
    rows, mids, cols = x.shape
    if x.size == 0:
        return np.zeros((rows, cols), x.dtype) * scale
    out = np.empty((rows, 1, cols), x.dtype)
    if cols == 1:
        rowwise.apply("sum_cols", (out, x.reshape(rows, 1, mids)), (scale,))
    else:
        rowwise.apply("sum_mids", (out, x), (scale,))
    return out.reshape(rows, cols)


def mix(key: Any, number: Any) -> Any:
    """A new 64-bit key: one round of SplitMix64, on ints or on arrays of uint64."""
    z = (key + (number + 1) * 0x9E3779B97F4A7C15) & _ALL_BITS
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
