"""Moving rows between sequences, and between LoD and padded form."""

import math
from collections.abc import Sequence

import numpy as np

from fluidc.graph_compiler.ops.axis_rules import by_samples
from fluidc.graph_compiler.ops.registry import Spec, operator
from fluidc.graph_compiler.ops.sequence.ragged import (
    added_up,
    are_all_zero,
    count_of,
    lengths_of,
    one_integer_each,
    packed,
    padded_offsets,
    placed,
    repeated,
    rows_of,
    taken,
    unpacked,
)
from fluidc.graph_compiler.ops.values import (
    Array,
    Lod,
    Shape,
    describe,
    innermost_offsets,
    row_offsets,
)
from fluidc.runtime import arrays, segments, sequences, tables
from fluidc.runtime.dimensions import larger, smaller
from fluidc.runtime.sequences import as_rows, copy_runs


def _other_rows(x: Spec) -> Spec:
    return Spec((-1, *x.shape[1:]), lod_level=x.lod_level)


def _interleaving(lods: Sequence[Lod]) -> tuple[Array, list[Array], list[Array]]:
    """How to join outermost sequences pairwise, in the units that the last of `lods` counts.

    Returns the joined offsets, and for each input its own offsets and where its sequences go.
    """
    owns = []
    for outermost, *levels in lods:
        for level in levels:
            outermost = tables.gather_rows(level, outermost)
        owns.append(outermost)
    joined = sum(owns[1:], owns[0])
    starts = [joined[:-1]]
    for own in owns[:-1]:
        starts.append(starts[-1] + lengths_of(own))
    return joined, owns, starts


def _interleaved(parts: list[Array], lods: Sequence[Lod]) -> Array:
    _, owns, starts = _interleaving(lods)
    rows = sum(part.shape[0] for part in parts)
    out = arrays.empty((rows, *parts[0].shape[1:]), parts[0].dtype)
    for part, own, start in zip(parts, owns, starts, strict=True):
        copy_runs(out, start, part, own[:-1], lengths_of(own))
    return out


@operator(
    "sequence_concat",
    "X*",
    "Out Out.lod",
    infer=lambda x: _other_rows(x[0]),
    axes=by_samples(),
    native=True,
)
def sequence_concat(x: list[Array], x_lod: list[Lod]) -> tuple[Array, Lod]:
    for part, lod in zip(x, x_lod, strict=True):
        row_offsets(lod, part.shape[0])
    counts, depths = [count_of(lod[0]) for lod in x_lod], [len(lod) for lod in x_lod]
    if any(count != counts[0] for count in counts) or len(set(depths)) > 1:
        raise ValueError(
            f"the inputs must be alike in sequences and LoD levels, but have {counts} and {depths}"
        )
    levels = [sum((lod[0] for lod in x_lod[1:]), x_lod[0][0])]
    for depth in range(1, depths[0]):
        lengths = [lengths_of(lod[depth]) for lod in x_lod]
        levels.append(added_up(_interleaved(lengths, [lod[:depth] for lod in x_lod])))
    return _interleaved(x, x_lod), tuple(levels)


@sequence_concat.gradient("X")
def sequence_concat_grad(x_shape: list[Shape], x_lod: list[Lod], d_out: Array) -> list[Array]:
    _, owns, starts = _interleaving(x_lod)
    inputs = zip(starts, owns, x_shape, strict=True)
    return [taken(d_out, start, own, shape[0]) for start, own, shape in inputs]


def _slices(offsets: Array, offset: Array, length: Array) -> tuple[Array, Array]:
    """The first row of each slice, and the slices' offsets."""
    sizes = lengths_of(offsets)
    skipped = one_integer_each(offset, sizes.size, "Offset")
    lengths = one_integer_each(length, sizes.size, "Length")
    outside = np.logical_or(np.minimum(skipped, lengths) < 0, lengths > sizes - skipped)
    if not are_all_zero(outside):
        i = outside.argmax()
        raise ValueError(
            f"sequence {i} has {sizes[i]} rows, so it has no {lengths[i]} from offset {skipped[i]}"
        )
    return offsets[:-1] + skipped, added_up(lengths)


def _checked_total(lengths: Array, most: int) -> int:
    """The sum of lengths that have been checked. A trace reads it before its tasks check them."""
    return smaller(larger(sequences.total_of(lengths), 0), most)


@operator(
    "sequence_slice",
    "X Offset Length",
    "Out Out.lod",
    infer=_other_rows,
    axes=by_samples("X Offset Length"),
    native=True,
)
def sequence_slice(x: Array, x_lod: Lod, offset: Array, length: Array) -> tuple[Array, Lod]:
    starts, offsets = _slices(row_offsets(x_lod, x.shape[0]), offset, length)
    return taken(x, starts, offsets, _checked_total(length, x.shape[0])), (*x_lod[:-1], offsets)


@sequence_slice.gradient("X")
def sequence_slice_grad(
    x_shape: Shape, x_lod: Lod, offset: Array, length: Array, d_out: Array
) -> Array:
    starts, offsets = _slices(x_lod[-1], offset, length)
    return placed(d_out, offsets, starts, x_shape[0])


def _check_one_each(count: int, what: str, copies: Array) -> None:
    if count != count_of(copies):
        raise ValueError(f"X has {count} {what}, but Y has {count_of(copies)} sequences")


def _summed(x: Array, offsets: Array) -> Array:
    return segments.pool(as_rows(x), offsets).reshape((count_of(offsets), *x.shape[1:]))


@operator(
    "sequence_expand", "X Y", "Out Out.lod", infer=_other_rows, axes=by_samples("X Y"), native=True
)
def sequence_expand(x: Array, x_lod: Lod, y_lod: Lod, *, ref_level: int = -1) -> tuple[Array, Lod]:
    innermost_offsets(y_lod, "Y")
    if not -1 <= ref_level < len(y_lod):
        raise ValueError(f"ref_level must be -1 or below Y's {len(y_lod)}, but is {ref_level}")
    copies = y_lod[ref_level]
    if not x_lod:
        _check_one_each(x.shape[0], "rows", copies)
        return repeated(x, copies, rows_of(copies)), ()
    if len(x_lod) > 1:
        raise ValueError(f"X may have one LoD level, but has {len(x_lod)}")
    own = row_offsets(x_lod, x.shape[0])
    _check_one_each(count_of(own), "sequences", copies)
    starts, lengths = (repeated(v, copies, rows_of(copies)) for v in (own[:-1], lengths_of(own)))
    offsets = added_up(lengths)
    return taken(x, starts, offsets, sequences.expanded_rows(own, copies)), (offsets,)


@sequence_expand.gradient("X")
def sequence_expand_grad(
    x_shape: Shape, x_lod: Lod, y_lod: Lod, d_out: Array, *, ref_level: int
) -> Array:
    copies = y_lod[ref_level]
    if not x_lod:
        return _summed(d_out, copies)
    # Bring the copies of each row together; they lie one sequence length apart.
    own, rows = x_lod[0], x_shape[0]
    lengths, counts = lengths_of(own), lengths_of(copies)
    shifts = (added_up(lengths * counts) - own)[:-1]
    first_copies = repeated(shifts, own, rows) + arrays.positions(rows)
    groups, steps = added_up(repeated(counts, own, rows)), repeated(lengths, own, rows)
    return _summed(taken(d_out, first_copies, groups, d_out.shape[0], steps), groups)


def _expand_as_spec(x: Spec, y: Spec) -> Spec:
    return Spec((-1, *x.shape[1:]), lod_level=y.lod_level)


@operator(
    "sequence_expand_as",
    "X Y",
    "Out Out.lod",
    infer=_expand_as_spec,
    axes=by_samples("X Y"),
    native=True,
)
def sequence_expand_as(x: Array, y_lod: Lod) -> tuple[Array, Lod]:
    copies = innermost_offsets(y_lod, "Y")
    _check_one_each(x.shape[0], "rows", copies)
    return repeated(x, copies, rows_of(copies)), y_lod


@sequence_expand_as.gradient("X")
def sequence_expand_as_grad(y_lod: Lod, d_out: Array) -> Array:
    return _summed(d_out, y_lod[-1])


def _pad_specs(x: Spec, *, padded_length: int) -> tuple[Spec, Spec]:
    levels = max((x.lod_level or 0) - 1, 0)
    return Spec((-1, padded_length, *x.shape[1:]), lod_level=levels), Spec((-1,), "int64")


@operator(
    "sequence_pad",
    "X PadValue",
    "Out Out.lod Length",
    infer=_pad_specs,
    axes=by_samples(),
    native=True,
)
def sequence_pad(
    x: Array, x_lod: Lod, pad_value: Array, *, padded_length: int = -1
) -> tuple[Array, Lod, Array]:
    offsets = row_offsets(x_lod, x.shape[0])
    steps = sequences.longest_of(offsets) if padded_length == -1 else padded_length
    lengths = lengths_of(offsets)
    if padded_length != -1 and (steps < 0 or not are_all_zero(lengths > steps)):
        longest = sequences.longest_of(offsets)
        raise ValueError(f"maxlen is {steps}, but the longest sequence has {longest} rows")
    if pad_value.dtype != x.dtype or (pad_value.size != 1 and pad_value.shape != x.shape[1:]):
        raise ValueError(
            f"pad_value must be one {x.dtype} or a row of X, but is {describe(pad_value)}"
        )
    return unpacked(x, offsets, steps, pad_value), x_lod[:-1], lengths


@sequence_pad.gradient("X")
def sequence_pad_grad(x_shape: Shape, x_lod: Lod, d_out: Array) -> Array:
    return packed(d_out, x_lod[-1], x_shape[0])


def _unpad_spec(x: Spec) -> Spec:
    return Spec((-1, *(x.shape[2:] or (1,))), lod_level=1)


@operator(
    "sequence_unpad",
    "X Length",
    "Out Out.lod",
    infer=_unpad_spec,
    axes=by_samples("X Length"),
    native=True,
)
def sequence_unpad(x: Array, length: Array) -> tuple[Array, Lod]:
    offsets = padded_offsets(x, length, "Length")
    rows = _checked_total(length, x.shape[0] * x.shape[1])
    return packed(x[..., None] if x.ndim == 2 else x, offsets, rows), (offsets,)


@sequence_unpad.gradient("X")
def sequence_unpad_grad(x_shape: Shape, length: Array, d_out: Array) -> Array:
    return unpacked(d_out, added_up(length), x_shape[1]).reshape(x_shape)


def _reshape_spec(x: Spec, *, new_dim: int) -> Spec:
    return Spec((-1, new_dim), lod_level=x.lod_level)


@operator(
    "sequence_reshape", outputs="Out Out.lod", infer=_reshape_spec, axes=by_samples(), native=True
)
def sequence_reshape(x: Array, x_lod: Lod, *, new_dim: int) -> tuple[Array, Lod]:
    elements = row_offsets(x_lod, x.shape[0]) * math.prod(x.shape[1:])
    if new_dim < 1 or not are_all_zero(elements % new_dim):
        raise ValueError(f"not every sequence can be cut into whole rows of new_dim={new_dim}")
    return x.reshape((x.size // new_dim, new_dim)), (*x_lod[:-1], elements // new_dim)


@sequence_reshape.gradient("X")
def sequence_reshape_grad(x_shape: Shape, d_out: Array) -> Array:
    return d_out.reshape(x_shape)


@operator("sequence_reverse", outputs="Y", lod="X", axes=by_samples(), native=True)
def sequence_reverse(x: Array, x_lod: Lod) -> Array:
    offsets = row_offsets(x_lod, x.shape[0])
    return taken(x, offsets[1:] - 1, offsets, x.shape[0], -1)


@sequence_reverse.gradient("X")
def sequence_reverse_grad(x_lod: Lod, d_y: Array) -> Array:
    return sequence_reverse(d_y, x_lod)


def _reset_spec(x: Spec, y: Spec | None, *, append: bool) -> Spec:
    levels_of_y = y.lod_level if y is not None else 0
    return Spec(x.shape, lod_level=levels_of_y or 1 + ((x.lod_level or 0) if append else 0))


def _with_inner_level(lod: Lod, inner: Array) -> Lod:
    """`lod`, whose last level counted rows and must now count the sequences of `inner`."""
    if not lod or rows_of(lod[-1]) == count_of(inner):
        return (*lod, inner)
    if not np.isin(lod[-1], inner).all():
        raise ValueError("the new level must have an offset wherever a sequence of X ends")
    outer = np.searchsorted(inner, lod[-1])
    outer[-1] = len(inner) - 1
    return (*lod[:-1], outer, inner)


@operator(
    "lod_reset", "X Y?", "Out Out.lod", infer=_reset_spec, axes=by_samples("X Y"), native=True
)
def lod_reset(
    x: Array,
    x_lod: Lod,
    y: Array | None,
    y_lod: Lod,
    *,
    target_lod: Sequence[int] = (),
    append: bool = False,
) -> tuple[Array, Lod]:
    rows = x.shape[0]
    if y_lod:
        if not are_all_zero(y_lod[-1][-1:] - rows):
            raise ValueError(f"the sequences of Y have {y_lod[-1][-1]} rows, but X has {rows}")
        return x, y_lod
    given = np.array(target_lod, np.int64) if y is None else y
    offsets = one_integer_each(given, given.size, "Y")
    try:
        offsets = sequences.checked_offsets(offsets, rows)
    except ValueError:
        raise ValueError(
            f"expected offsets (not lengths) that rise from 0 to the {rows} rows of X, "
            f"but got {np.array2string(offsets, threshold=8, separator=', ')}"
        ) from None
    return x, _with_inner_level(x_lod, offsets) if append else (offsets,)


@lod_reset.gradient("X")
def lod_reset_grad(d_out: Array) -> Array:
    return d_out
