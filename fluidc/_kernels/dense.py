"""The compiled kernels, as functions from arrays to new arrays."""

import math
from typing import Any

import numpy as np

from fluidc._kernels import gemm, rowwise, weights

Array = np.ndarray[Any, Any]
_THREADED_SIZE = 1 << 15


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
    if m < 6 or m * n * k < 40_000:
        rowwise.apply("matmul", (out, a, b), (k, alpha))
        return out
    for i in range(batch):
        gemm.product(a[i], b[i], out=out[i])
    return out if alpha == 1 else rowwise.elementwise("scale", (out,), (alpha,), (out,))


def add(a: Array, b: Array) -> Array:
    """`a + b`, on all threads if it is worth it."""
    is_large = a.size >= _THREADED_SIZE and a.shape == b.shape and a.dtype == b.dtype
    if is_large and is_compiled_dtype(a) and a.flags.c_contiguous and b.flags.c_contiguous:
        return rowwise.elementwise("add", (a, b))
    return a + b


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


def along_last_axis(kernel: str, *inputs: Array) -> Array:
    """`softmax`, `log_softmax` or `softmax_grad` of inputs that have one shape."""
    out = np.empty(inputs[0].shape, inputs[0].dtype)
    if any(x.shape != out.shape for x in inputs):
        raise ValueError(f"the shapes {[list(x.shape) for x in inputs]} differ")
    if out.size:
        rowwise.apply(kernel, tuple(x.reshape(-1, out.shape[-1]) for x in (out, *inputs)))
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


def mixed(keys: Any, numbers: Array) -> Array:
    """A new uint64 key from each key and number: one round of SplitMix64."""
    z = (numbers + 1).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + keys
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


def dropout_mask(like: Array, probability: float, kept: float, key: int) -> Array:
    """Zero with `probability`, else `kept`. Each entry depends on `key`, its row and its column."""
    mask = np.empty(like.shape, like.dtype)
    if mask.size:
        keys = mixed(np.uint64(key), np.arange(len(mask)))[:, None]
        rowwise.apply("dropout_mask", (mask.reshape(len(mask), -1), keys), (probability, kept))
    return mask
