"""Arithmetic within each sequence of a `[rows, width]` matrix: pools, softmax and windows."""

from __future__ import annotations

from typing import Any

import fluidc._kernels.row_filters  # noqa: F401  # It registers the kernels.
from fluidc._kernels import segments as kernels
from fluidc.runtime import arrays, lines
from fluidc.runtime.arrays import contiguous
from fluidc.runtime.sequences import check_reach, checked_offsets
from fluidc.runtime.tracing import by_threads, launch

_POOLS = {"SUM": kernels.SUM, "AVERAGE": kernels.AVERAGE, "SQRT": kernels.SQRT, "MAX": kernels.MAX}


def _with_offsets(x: Any, offsets: Any) -> list[Any]:
    return [contiguous(x), checked_offsets(offsets, x.shape[0])]


def pool(x: Any, offsets: Any, kind: str = "SUM", if_empty: float = 0.0) -> Any:
    """One row for each sequence. SQRT is the sum over the square root of the length."""
    arrays.check_reals(x, rank=2)
    inputs = _with_offsets(x, offsets)
    out = arrays.empty((offsets.shape[0] - 1, x.shape[1]), x.dtype)
    launch("pool_sequences", [out], inputs, (_POOLS[kind],), (if_empty,))
    return out


def max_pool_grad(x: Any, offsets: Any, out: Any, d_out: Any) -> Any:
    """Of equal maxima, the first gets the whole gradient."""
    arrays.check_reals(x, out, d_out, rank=2)
    for pooled in (out, d_out):
        arrays.check_shaped(pooled, (offsets.shape[0] - 1, x.shape[1]))
    d_x = arrays.empty(x.shape, x.dtype)
    inputs = [*_with_offsets(x, offsets), contiguous(out), contiguous(d_out)]
    launch("sequence_max_grad", [d_x], inputs)
    return d_x


def softmax(x: Any, offsets: Any) -> Any:
    """The softmax of each sequence of a vector."""
    arrays.check_reals(x, rank=1)
    out = arrays.empty(x.shape, x.dtype)
    launch("sequence_softmax", [out], [*_with_offsets(x, offsets), None])
    return out


def softmax_grad(out: Any, offsets: Any, d_out: Any) -> Any:
    arrays.check_reals(out, d_out, rank=1)
    arrays.check_shaped(d_out, out.shape)
    d_x = arrays.empty(out.shape, out.dtype)
    launch("sequence_softmax", [d_x], [*_with_offsets(out, offsets), contiguous(d_out)])
    return d_x


def fold(windows: Any, offsets: Any, start: int) -> Any:
    """The transpose of `unfold`: `[rows, taps, width]`, summed onto the rows that were tapped."""
    arrays.check_reals(windows, rank=3)
    rows, taps, width = windows.shape
    check_reach(start, taps)
    out = arrays.empty((rows, width), windows.dtype)
    launch("filter_rows", [out], [*_with_offsets(windows, offsets), None], (taps, -start, -1))
    return out


def filter_rows(x: Any, offsets: Any, weights: Any, backwards: bool = False) -> Any:
    """`out[t] = sum(x[t + k] * weights[k])` within each sequence; `x[t - k]` if `backwards`."""
    arrays.check_reals(x, weights, rank=2)
    arrays.check_shaped(weights, (weights.shape[0], x.shape[1]))
    out, window = arrays.empty(x.shape, x.dtype), (weights.shape[0], 0, -1 if backwards else 1)
    launch("filter_rows", [out], [*_with_offsets(x, offsets), contiguous(weights)], window)
    return out


def filter_weights_grad(x: Any, offsets: Any, d_out: Any, taps: int) -> Any:
    arrays.check_reals(x, d_out, rank=2)
    arrays.check_shaped(d_out, x.shape)
    rows, width = x.shape
    parts = by_threads("parts", rows, (4000 + 200 * width) * taps)
    totals = arrays.empty((parts, taps, width), arrays.FLOAT64)
    inputs = [*_with_offsets(x, offsets), contiguous(d_out)]
    launch("filter_weights_grad", [totals], inputs, (taps, 0, 1))
    total = lines.sum_middle(totals.reshape((1, parts, taps * width)))
    return arrays.converted(total, x.dtype).reshape((taps, width))
