"""What the operators on sequences share: reading lengths, and packing and padding rows."""

import numpy as np

from fluidc.graph_compiler.ops.values import Array, Lod, describe, offsets_of, row_offsets
from fluidc.runtime import arrays, sequences
from fluidc.runtime.sequences import copy_runs

# No tensor has more rows.
_MOST_ROWS = 2**62


def count_of(offsets: Array) -> int:
    """The number of sequences."""
    return offsets.shape[0] - 1


def rows_of(offsets: Array) -> int:
    return offsets[-1].item()


def lengths_of(offsets: Array) -> Array:
    """`[0, 2, 5]` -> `[2, 3]`."""
    return offsets[1:] - offsets[:-1]


def added_up(lengths: Array) -> Array:
    """`offsets_of`, also in a trace."""
    offsets = sequences.offsets_of_lengths(lengths, _MOST_ROWS, _MOST_ROWS, may_leave_rows=True)
    if offsets is None:
        raise ValueError("the input is too large: its sequences would have too many rows")
    return offsets


def owners(offsets: Array, rows: int | None = None) -> Array:
    """The sequence of each row: `[0, 2, 5]` -> `[0, 0, 1, 1, 1]`."""
    rows = rows_of(offsets) if rows is None else rows
    return repeated(arrays.positions(count_of(offsets)), offsets, rows)


def are_all_zero(x: Array) -> bool:
    """For integers or bools. In a trace it is True, and a task refuses the run where it is not."""
    return arrays.checked_integers(x, 0, 0) is not None


def one_integer_each(x: Array, count: int, slot: str) -> Array:
    """`[count]` or `[count, 1]` integers, as a vector of int64."""
    if x.dtype.kind not in "iu" or x.size != count:
        raise ValueError(f"{slot} must hold {count} integers, but is {describe(x)}")
    return arrays.converted(x.reshape((count,)), np.int64)


def padded_offsets(padded: Array, length: Array, slot: str) -> Array:
    """The offsets that the `length` steps of each row of `[batch, time, ...]` have once packed."""
    if padded.ndim < 2:
        raise ValueError(f"with {slot}, expected [batch, time, ...], but got {describe(padded)}")
    batch, steps = padded.shape[:2]
    lengths = one_integer_each(length, batch, slot)
    offsets = sequences.offsets_of_lengths(lengths, batch * steps, steps, may_leave_rows=True)
    if offsets is None:
        raise ValueError(
            f"{slot} must be from 0 to the {steps} steps that there are, "
            f"but goes from {lengths.min()} to {lengths.max()}"
        )
    return offsets


def taken(x: Array, starts: Array, offsets: Array, rows: int, steps: Array | int = 1) -> Array:
    """Sequences at `offsets`, of `rows` in all, whose row k is `x[starts[i] + k * steps[i]]`."""
    out = arrays.empty((rows, *x.shape[1:]), x.dtype)
    return copy_runs(out, offsets[:-1], x, starts, lengths_of(offsets), steps)


def placed(x: Array, offsets: Array, starts: Array, rows: int, filler: Array | int = 0) -> Array:
    """The reverse of `taken`: each sequence of `x` from row `starts[i]` on, amid the `filler`."""
    out = arrays.empty((rows, *x.shape[1:]), x.dtype)
    return copy_runs(out, starts, x, offsets[:-1], lengths_of(offsets), filler=filler)


def repeated(x: Array, offsets: Array, rows: int) -> Array:
    """Row i of `x`, all along sequence i."""
    return taken(x, arrays.positions(x.shape[0]), offsets, rows, 0)


def packed(padded: Array, offsets: Array, rows: int | None = None) -> Array:
    """`[batch, time, ...]` to `[rows, ...]`.

    Only a run can count the tokens. So without `rows`, a trace gets one for each padded step, and
    those after the last sequence are unused. If they are integers, they are zeros.
    """
    batch, steps = padded.shape[:2]
    flat = arrays.reshaped(padded, (batch * steps, *padded.shape[2:]))
    if rows is None:
        rows = flat.shape[0] if arrays.is_deferred(offsets) else rows_of(offsets)
    out, starts = arrays.empty((rows, *flat.shape[1:]), flat.dtype), arrays.positions(batch) * steps
    filler = None if flat.dtype.kind == "f" else 0
    return copy_runs(out, offsets[:-1], flat, starts, lengths_of(offsets), filler=filler)


def unpacked(x: Array, offsets: Array, steps: int, filler: Array | int = 0) -> Array:
    """`[tokens, ...]` to `[batch, steps, ...]`. The filler is one element, or one row."""
    batch = count_of(offsets)
    out = placed(x, offsets, arrays.positions(batch) * steps, batch * steps, filler)
    return out.reshape((batch, steps, *x.shape[1:]))


def sequences_in(
    x: Array, lod: Lod, length: Array | None, slot: str, length_slot: str = "Length"
) -> tuple[Array, Array]:
    """The rows and offsets of an input that has a LoD, or else is padded and has a `length`."""
    if length is None:
        return x, row_offsets(lod, x.shape[0], slot)
    offsets = padded_offsets(x, length, length_slot)
    return packed(x, offsets), offsets


def tokens_in(
    x: Array, lod: Lod, length: Array | None, slot: str, length_slot: str = "Length"
) -> tuple[Array, Array]:
    """As `sequences_in`, for one integer a step; they come as a vector."""
    if length is None and lod and x.shape == (1, 1) and rows_of(lod[-1]) == 0:
        x = x[:0]  # The row that `ctc_align` gives when it has no tokens.
    rows, offsets = sequences_in(x, lod, length, slot, length_slot)
    return one_integer_each(rows, rows.shape[0], slot), offsets


def kept_offsets(offsets: Array, is_kept: Array) -> Array:
    """The offsets after dropping the rows that are not kept."""
    return offsets_of(is_kept)[offsets]
