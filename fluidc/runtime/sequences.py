"""Offsets that divide rows into sequences, and moving the rows of sequences.

Sequence i is the rows from `offsets[i]` up to `offsets[i + 1]`.
"""

from __future__ import annotations

import math
from typing import Any

import fluidc._kernels.offsets
import fluidc._kernels.row_copies  # noqa: F401  # Importing a module registers its kernels.
from fluidc._kernels.sizes import read_summary
from fluidc.runtime import arrays
from fluidc.runtime.arrays import INT64
from fluidc.runtime.dimensions import frozen
from fluidc.runtime.tracing import current, launch

# No window reaches further, so that a kernel's sums of rows and taps cannot overflow.
_FARTHEST_TAP = 2**31 - 1


def as_rows(x: Any) -> Any:
    """`[N, ...]` as a matrix with N rows."""
    return x if x.ndim == 2 else arrays.reshaped(x, (x.shape[0], math.prod(x.shape[1:])))


def as_integers(x: Any) -> Any:
    """A dense vector of int64."""
    if x.dtype.kind not in "iu":
        raise ValueError(f"expected integers, but got {x.dtype}")
    return arrays.contiguous(arrays.converted(x, INT64)).ravel()


def checked_below(x: Any, stop: int, what: str) -> Any:
    """A dense int64 copy of integers that are all in `range(stop)`."""
    if x.dtype.kind not in "iu":
        raise ValueError(f"expected integers, but got {x.dtype}")
    checked = arrays.checked_integers(x, 0, stop - 1)
    if checked is None:
        found = x[(x < 0) | (x >= stop)][0]
        raise ValueError(f"each {what} must be in [0, {stop}), but one is {found}")
    return checked


def _summary(name: str, *vectors: Any) -> int:
    if current.trace is not None:
        return current.trace.summary_of(name, [arrays.deferred(x).ravel() for x in vectors])
    dense = list(map(as_integers, vectors))
    return read_summary(name, dense, [(0, x.size, x.itemsize) for x in dense])


def total_of(lengths: Any) -> int:
    """Their sum, as a size. A trace can read this and the next two only from its inputs."""
    return _summary("sum_of_elements", lengths)


def longest_of(offsets: Any) -> int:
    return _summary("longest_sequence", offsets)


def expanded_rows(offsets: Any, copies: Any) -> int:
    """How many there are if each sequence is repeated once for each row of that in `copies`."""
    return _summary("expanded_rows", offsets, copies)


def checked_offsets(
    offsets: Any, rows: int, may_leave_rows: bool = False, longest: int | None = None
) -> Any:
    """The copy that a kernel can trust. If they `may_leave_rows`, the last ones are unused."""
    if offsets.dtype != INT64 or offsets.ndim != 1 or offsets.shape[0] < 1:
        raise _misfit(rows)
    offsets, trace = arrays.deferred(offsets), current.trace
    bounds = 0 if may_leave_rows else rows, rows, rows if longest is None else longest
    if trace is None:
        return _check_offsets(offsets, bounds)
    sizes = map(frozen, (offsets.offset, *offsets.shape, *offsets.strides, *bounds))
    key = "offsets", offsets.buffer, trace.version_of(offsets.buffer), *sizes
    if key not in trace.shared:
        trace.shared[key] = _check_offsets(offsets, bounds)
    return trace.shared[key]


def _misfit(rows: int) -> ValueError:
    return ValueError(f"the offsets must be int64 that rise from 0 to {rows}")


def _check_offsets(offsets: Any, bounds: tuple[int, int, int]) -> Any:
    checked = arrays.empty(offsets.shape, INT64)
    inputs = [arrays.contiguous(offsets)]
    if not launch("check_offsets", [checked], inputs, bounds, can_refuse=True):
        raise _misfit(bounds[1])
    return checked


def offsets_of_lengths(lengths: Any, rows: int, longest: int, may_leave_rows: bool = False) -> Any:
    """The offsets of sequences of these lengths; None if one is longer, or they misfit the rows."""
    lengths = as_integers(lengths)
    offsets = arrays.empty((lengths.size + 1,), INT64)
    bounds = 0 if may_leave_rows else rows, rows, longest
    return offsets if launch("add_lengths", [offsets], [lengths], bounds, can_refuse=True) else None


def copy_runs(
    target: Any,
    places: Any,
    source: Any,
    starts: Any,
    lengths: Any,
    steps: Any = 1,
    filler: Any = None,
) -> Any:
    """`target[places[i] + k] = source[starts[i] + k * steps[i]]`, for each `k < lengths[i]`.

    The runs follow one another in `target`, a new dense array, which is returned. One step may
    stand for all. Other rows get the `filler`, one element or one row; without that they are left
    for another call.
    """
    if source.dtype != target.dtype or source.shape[1:] != target.shape[1:]:
        raise ValueError(
            f"expected rows of {target.dtype}{list(target.shape[1:])}, "
            f"but got {source.dtype}{list(source.shape[1:])}"
        )
    if filler is not None:
        filler = arrays.contiguous(arrays.as_array(filler, target.dtype))
        if filler.dtype != target.dtype or (filler.shape != target.shape[1:] and filler.size != 1):
            raise ValueError(f"cannot fill rows with {filler.dtype}{list(filler.shape)}")
    if not arrays.is_dense(target):
        raise ValueError("the target must be contiguous")
    (count,) = lengths.shape
    vectors = (as_integers(arrays.as_array(x, INT64)) for x in (places, starts, lengths, steps))
    inputs = [arrays.broadcast_to(vector, (count,)) for vector in vectors]
    runs, heights = arrays.empty((count, 4), INT64), (target.shape[0], source.shape[0])
    if not launch("list_runs", [runs], inputs, heights, can_refuse=True):
        raise ValueError("a sequence reaches outside its tensor")
    inputs = [arrays.with_dense_lines(as_rows(source)), runs, filler]
    launch("copy_runs", [as_rows(target)], inputs, fills_gaps=filler is None)
    return target


def check_reach(*distances: int) -> None:
    if any(abs(distance) > _FARTHEST_TAP for distance in distances):
        raise ValueError(f"a window may reach up to {_FARTHEST_TAP} rows")


def unfold(x: Any, offsets: Any, start: int, taps: int) -> Any:
    """`out[t, k] = x[t + start + k]` for `k < taps`, and zero outside the sequence of row t."""
    check_reach(start, taps)
    rows = as_rows(arrays.contiguous(x))
    windows = arrays.empty((x.shape[0], taps, rows.shape[1]), x.dtype)
    launch("unfold", [windows], [rows, checked_offsets(offsets, x.shape[0])], (start,))
    return windows.reshape((*windows.shape[:2], *x.shape[1:]))
