"""What the operators on sequences share: reading lengths, and packing and padding rows."""

import math

import numpy as np

from fluidc._kernels.row_copies import copy_runs
from fluidc.graph_compiler.ops.values import Array, Lod, describe, offsets_of, row_offsets


def as_rows(x: Array) -> Array:
    """`[N, ...]` as a matrix with N rows."""
    return x if x.ndim == 2 else x.reshape(len(x), math.prod(x.shape[1:]))


def lengths_of(offsets: Array) -> Array:
    """`[0, 2, 5]` -> `[2, 3]`."""
    return offsets[1:] - offsets[:-1]


def owners(offsets: Array) -> Array:
    """The sequence of each row: `[0, 2, 5]` -> `[0, 0, 1, 1, 1]`."""
    return np.repeat(np.arange(len(offsets) - 1), lengths_of(offsets))


def one_integer_each(x: Array, count: int, slot: str) -> Array:
    """`[count]` or `[count, 1]` integers, as a vector of int64."""
    if x.dtype.kind not in "iu" or x.size != count:
        raise ValueError(f"{slot} must hold {count} integers, but is {describe(x)}")
    return x.reshape(count).astype(np.int64, copy=False)


def padded_offsets(padded: Array, length: Array, slot: str) -> Array:
    """The offsets that the `length` steps of each row of `[batch, time, ...]` have once packed."""
    if padded.ndim < 2:
        raise ValueError(f"with {slot}, expected [batch, time, ...], but got {describe(padded)}")
    batch, steps = padded.shape[:2]
    lengths = one_integer_each(length, batch, slot)
    if batch and not 0 <= lengths.min() <= lengths.max() <= steps:
        raise ValueError(
            f"{slot} must be from 0 to the {steps} steps that there are, "
            f"but goes from {lengths.min()} to {lengths.max()}"
        )
    return offsets_of(lengths)


def taken(x: Array, starts: Array, offsets: Array, steps: Array | int = 1) -> Array:
    """Sequences at `offsets`, whose row k is `x[starts[i] + k * steps[i]]`."""
    out = np.empty((offsets[-1], *x.shape[1:]), x.dtype)
    return copy_runs(out, offsets[:-1], x, starts, lengths_of(offsets), steps)


def placed(out: Array, starts: Array, x: Array, offsets: Array) -> Array:
    """The reverse of `taken`: write each sequence of `x` into `out`, from row `starts[i]`."""
    return copy_runs(out, starts, x, offsets[:-1], lengths_of(offsets))


def repeated(x: Array, offsets: Array) -> Array:
    """Row i of `x`, all along sequence i."""
    return taken(x, np.arange(len(x)), offsets, 0)


def packed(padded: Array, offsets: Array) -> Array:
    """`[batch, time, ...]` to `[tokens, ...]`."""
    batch, steps = padded.shape[:2]
    rows = padded.reshape(batch * steps, *padded.shape[2:])
    return taken(rows, np.arange(batch) * steps, offsets)


def unpacked(x: Array, offsets: Array, steps: int, filler: Array | None = None) -> Array:
    """`[tokens, ...]` to `[batch, steps, ...]`; the padding is the row `filler`, or zeros."""
    lengths = lengths_of(offsets)
    starts = np.arange(len(lengths)) * steps
    out = (np.zeros if filler is None else np.empty)((len(lengths) * steps, *x.shape[1:]), x.dtype)
    if filler is not None:
        copy_runs(out, starts + lengths, filler[None], np.zeros_like(starts), steps - lengths, 0)
    return placed(out, starts, x, offsets).reshape(len(lengths), steps, *x.shape[1:])


def sequences_in(
    x: Array, lod: Lod, length: Array | None, slot: str, length_slot: str = "Length"
) -> tuple[Array, Array]:
    """The rows and offsets of an input that has a LoD, or else is padded and has a `length`."""
    if length is None:
        return x, row_offsets(lod, len(x), slot)
    offsets = padded_offsets(x, length, length_slot)
    return packed(x, offsets), offsets


def tokens_in(
    x: Array, lod: Lod, length: Array | None, slot: str, length_slot: str = "Length"
) -> tuple[Array, Array]:
    """As `sequences_in`, for one integer a step; they come as a vector."""
    if length is None and lod and lod[-1][-1] == 0 and x.shape == (1, 1):
        x = x[:0]  # The row that `ctc_align` gives when it has no tokens.
    rows, offsets = sequences_in(x, lod, length, slot, length_slot)
    return one_integer_each(rows, len(rows), slot), offsets


def kept_offsets(offsets: Array, is_kept: Array) -> Array:
    """The offsets after dropping the rows that are not kept."""
    return offsets_of(is_kept)[offsets]
