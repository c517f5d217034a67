"""The largest elements of each row, and where they are."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import fluidc._kernels.selection  # noqa: F401  # It registers the kernel.
from fluidc.runtime import arrays, lines
from fluidc.runtime.tracing import launch


def top_k(x: Any, k: int) -> tuple[Any, Any]:
    """The `k` largest along the last axis, in falling order, and their int64 positions.

    Of equal elements the first wins. NaN counts as the largest.
    """
    if x.dtype not in (np.float32, np.float64, np.int32, np.int64):
        raise ValueError(f"expected float32, float64, int32 or int64, but got {x.dtype}")
    if not x.shape or not 1 <= k <= x.shape[-1]:
        raise ValueError(f"k must be between 1 and the last size of {list(x.shape)}, but is {k}")
    rows, shape = math.prod(x.shape[:-1]), (*x.shape[:-1], k)
    values, indices = arrays.empty((rows, k), x.dtype), arrays.empty((rows, k), np.int64)
    launch("top_k", [values, indices], [arrays.contiguous(x).reshape((rows, x.shape[-1]))])
    return values.reshape(shape), indices.reshape(shape)


def first_extreme(x: Any, is_largest: bool) -> Any:
    """The int64 position of the first largest, or smallest, along the last axis, which it keeps.

    NaN wins either way.
    """
    if x.dtype.kind in "biu":
        x = arrays.converted(x, np.int64)
        return top_k(x if is_largest else -1 - x, 1)[1]
    if x.shape[-1] < 1:
        raise ValueError(f"an axis of no elements has no extreme, but got {list(x.shape)}")
    # The kernel gives a position in the dtype of x.
    x = x if x.shape[-1] <= 2**24 else arrays.converted(x, np.float64)
    rows = arrays.reshaped(x, (math.prod(x.shape[:-1]), x.shape[-1]))
    found = arrays.empty((rows.shape[0], 1), x.dtype)
    lines.along_lines("first_best", [found], [rows], (1 if is_largest else -1,))
    return arrays.converted(found, np.int64).reshape((*x.shape[:-1], 1))
