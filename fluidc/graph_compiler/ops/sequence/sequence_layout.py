"""Moving rows between sequences, and between LoD and padded form."""

import math
from collections.abc import Sequence

import numpy as np

from fluidc._kernels import segments
from fluidc.graph_compiler.ops.registry import Spec, operator
from fluidc.graph_compiler.ops.sequence.ragged import (
    as_rows,
    lengths_of,
    one_integer_each,
    owners,
    packed,
    padded_offsets,
    placed,
    repeated,
    taken,
    unpacked,
)
from fluidc.graph_compiler.ops.values import (
    Array,
    Lod,
    Shape,
    describe,
    innermost_offsets,
    lod_problem,
    offsets_of,
    row_offsets,
)


def _other_rows(x: Spec) -> Spec:
    return Spec((-1, *x.shape[1:]), lod_level=x.lod_level)


def _interleaving(lods: Sequence[Lod]) -> tuple[Array, list[Array], list[Array]]:
    """How to join outermost sequences pairwise, in the units that the last of `lods` counts.

    Returns the joined offsets, and for each input its own offsets and where its sequences go.
    """
    owns = []
    for outermost, *levels in lods:
        for level in levels:
            outermost = level[outermost]
        owns.append(outermost)
    joined = np.sum(owns, 0)
    starts = [joined[:-1]]
    for own in owns[:-1]:
        starts.append(starts[-1] + lengths_of(own))
    return joined, owns, starts


def _interleaved(parts: list[Array], lods: Sequence[Lod]) -> Array:
    joined, owns, starts = _interleaving(lods)
    out = np.empty((joined[-1], *parts[0].shape[1:]), parts[0].dtype)
    for part, own, start in zip(parts, owns, starts, strict=True):
        placed(out, start, part, own)
    return out


@operator("sequence_concat", "X*", "Out Out.lod", infer=lambda x: _other_rows(x[0]))
def sequence_concat(x: list[Array], x_lod: list[Lod]) -> tuple[Array, Lod]:
    for part, lod in zip(x, x_lod, strict=True):
        row_offsets(lod, len(part))
    if len({(len(lod), len(lod[0])) for lod in x_lod}) > 1:
        raise ValueError(
            "the inputs must be alike in sequences and LoD levels, but have "
            f"{[len(lod[0]) - 1 for lod in x_lod]} and {[len(lod) for lod in x_lod]}"
        )
    levels = [np.sum([lod[0] for lod in x_lod], 0)]
    for depth in range(1, len(x_lod[0])):
        lengths = [lengths_of(lod[depth]) for lod in x_lod]
        levels.append(offsets_of(_interleaved(lengths, [lod[:depth] for lod in x_lod])))
    return _interleaved(x, x_lod), tuple(levels)


@sequence_concat.gradient("X")
def sequence_concat_grad(x_lod: list[Lod], d_out: Array) -> list[Array]:
    _, owns, starts = _interleaving(x_lod)
    return [taken(d_out, start, own) for own, start in zip(owns, starts, strict=True)]


def _slices(offsets: Array, offset: Array, length: Array) -> tuple[Array, Array]:
    """The first row of each slice, and the slices' offsets."""
    sizes = lengths_of(offsets)
    skipped = one_integer_each(offset, len(sizes), "Offset")
    lengths = one_integer_each(length, len(sizes), "Length")
    if (outside := (skipped < 0) | (lengths < 0) | (lengths > sizes - skipped)).any():
        i = outside.argmax()
        raise ValueError(
            f"sequence {i} has {sizes[i]} rows, so it has no {lengths[i]} from offset {skipped[i]}"
        )
    return offsets[:-1] + skipped, offsets_of(lengths)


@operator("sequence_slice", "X Offset Length", "Out Out.lod", infer=_other_rows)
def sequence_slice(x: Array, x_lod: Lod, offset: Array, length: Array) -> tuple[Array, Lod]:
    starts, offsets = _slices(row_offsets(x_lod, len(x)), offset, length)
    return taken(x, starts, offsets), (*x_lod[:-1], offsets)


@sequence_slice.gradient("X")
def sequence_slice_grad(
    x_shape: Shape, x_lod: Lod, offset: Array, length: Array, d_out: Array
) -> Array:
    starts, offsets = _slices(x_lod[-1], offset, length)
    return placed(np.zeros(x_shape, d_out.dtype), starts, d_out, offsets)


def _check_one_each(count: int, what: str, copies: Array) -> None:
    if count != len(copies) - 1:
        raise ValueError(f"X has {count} {what}, but Y has {len(copies) - 1} sequences")


def _summed(x: Array, offsets: Array) -> Array:
    return segments.pool(as_rows(x), offsets).reshape(len(offsets) - 1, *x.shape[1:])


@operator("sequence_expand", "X Y", "Out Out.lod", infer=_other_rows)
def sequence_expand(x: Array, x_lod: Lod, y_lod: Lod, *, ref_level: int = -1) -> tuple[Array, Lod]:
    innermost_offsets(y_lod, "Y")
    if not -1 <= ref_level < len(y_lod):
        raise ValueError(f"ref_level must be -1 or below Y's {len(y_lod)}, but is {ref_level}")
    copies = y_lod[ref_level]
    if not x_lod:
        _check_one_each(len(x), "rows", copies)
        return repeated(x, copies), ()
    if len(x_lod) > 1:
        raise ValueError(f"X may have one LoD level, but has {len(x_lod)}")
    own = row_offsets(x_lod, len(x))
    _check_one_each(len(own) - 1, "sequences", copies)
    originals = owners(copies)
    offsets = offsets_of(lengths_of(own)[originals])
    return taken(x, own[originals], offsets), (offsets,)


@sequence_expand.gradient("X")
def sequence_expand_grad(x_lod: Lod, y_lod: Lod, d_out: Array, *, ref_level: int) -> Array:
    copies = y_lod[ref_level]
    if not x_lod:
        return _summed(d_out, copies)
    # Bring the copies of each row together; they lie one sequence length apart.
    own, counts = x_lod[0], lengths_of(copies)
    lengths, sequence = lengths_of(own), owners(own)
    first_copies = (offsets_of(lengths * counts) - own)[sequence] + np.arange(len(sequence))
    groups = offsets_of(counts[sequence])
    return _summed(taken(d_out, first_copies, groups, lengths[sequence]), groups)


def _expand_as_spec(x: Spec, y: Spec) -> Spec:
    return Spec((-1, *x.shape[1:]), lod_level=y.lod_level)


@operator("sequence_expand_as", "X Y", "Out Out.lod", infer=_expand_as_spec)
def sequence_expand_as(x: Array, y_lod: Lod) -> tuple[Array, Lod]:
    copies = innermost_offsets(y_lod, "Y")
    _check_one_each(len(x), "rows", copies)
    return repeated(x, copies), y_lod


@sequence_expand_as.gradient("X")
def sequence_expand_as_grad(y_lod: Lod, d_out: Array) -> Array:
    return _summed(d_out, y_lod[-1])


def _pad_specs(x: Spec, *, padded_length: int) -> tuple[Spec, Spec]:
    levels = max((x.lod_level or 0) - 1, 0)
    return Spec((-1, padded_length, *x.shape[1:]), lod_level=levels), Spec((-1,), "int64")


@operator("sequence_pad", "X PadValue", "Out Out.lod Length", infer=_pad_specs)
def sequence_pad(
    x: Array, x_lod: Lod, pad_value: Array, *, padded_length: int = -1
) -> tuple[Array, Lod, Array]:
    offsets = row_offsets(x_lod, len(x))
    lengths = lengths_of(offsets)
    longest = int(lengths.max(initial=0))
    steps = longest if padded_length == -1 else padded_length
    if steps < longest:
        raise ValueError(f"maxlen is {steps}, but the longest sequence has {longest} rows")
    if pad_value.dtype != x.dtype or (pad_value.size != 1 and pad_value.shape != x.shape[1:]):
        raise ValueError(
            f"pad_value must be one {x.dtype} or a row of X, but is {describe(pad_value)}"
        )
    filler = np.full(x.shape[1:], pad_value.item(), x.dtype) if pad_value.size == 1 else pad_value
    return unpacked(x, offsets, steps, filler), x_lod[:-1], lengths


@sequence_pad.gradient("X")
def sequence_pad_grad(x_lod: Lod, d_out: Array) -> Array:
    return packed(d_out, x_lod[-1])


def _unpad_spec(x: Spec) -> Spec:
    return Spec((-1, *(x.shape[2:] or (1,))), lod_level=1)


@operator("sequence_unpad", "X Length", "Out Out.lod", infer=_unpad_spec)
def sequence_unpad(x: Array, length: Array) -> tuple[Array, Lod]:
    offsets = padded_offsets(x, length, "Length")
    return packed(x[..., None] if x.ndim == 2 else x, offsets), (offsets,)


@sequence_unpad.gradient("X")
def sequence_unpad_grad(x_shape: Shape, length: Array, d_out: Array) -> Array:
    return unpacked(d_out, offsets_of(length.reshape(-1)), x_shape[1]).reshape(x_shape)


def _reshape_spec(x: Spec, *, new_dim: int) -> Spec:
    return Spec((-1, new_dim), lod_level=x.lod_level)


@operator("sequence_reshape", outputs="Out Out.lod", infer=_reshape_spec)
def sequence_reshape(x: Array, x_lod: Lod, *, new_dim: int) -> tuple[Array, Lod]:
    elements = row_offsets(x_lod, len(x)) * math.prod(x.shape[1:])
    if new_dim < 1 or (elements % new_dim).any():
        raise ValueError(f"not every sequence can be cut into whole rows of new_dim={new_dim}")
    return x.reshape(-1, new_dim), (*x_lod[:-1], elements // new_dim)


@sequence_reshape.gradient("X")
def sequence_reshape_grad(x_shape: Shape, d_out: Array) -> Array:
    return d_out.reshape(x_shape)


@operator("sequence_reverse", outputs="Y", lod="X")
def sequence_reverse(x: Array, x_lod: Lod) -> Array:
    offsets = row_offsets(x_lod, len(x))
    return taken(x, offsets[1:] - 1, offsets, -1)


@sequence_reverse.gradient("X")
def sequence_reverse_grad(x_lod: Lod, d_y: Array) -> Array:
    return sequence_reverse(d_y, x_lod)


def _reset_spec(x: Spec, y: Spec | None, *, append: bool) -> Spec:
    lent = y.lod_level if y is not None else 0
    return Spec(x.shape, lod_level=lent or 1 + ((x.lod_level or 0) if append else 0))


def _with_inner_level(lod: Lod, inner: Array) -> Lod:
    """`lod`, whose last level counted rows and must now count the sequences of `inner`."""
    if not lod or lod[-1][-1] == len(inner) - 1:
        return (*lod, inner)
    if not np.isin(lod[-1], inner).all():
        raise ValueError("the new level must have an offset wherever a sequence of X ends")
    outer = np.searchsorted(inner, lod[-1])
    outer[-1] = len(inner) - 1
    return (*lod[:-1], outer, inner)


@operator("lod_reset", "X Y?", "Out Out.lod", infer=_reset_spec)
def lod_reset(
    x: Array,
    x_lod: Lod,
    y: Array | None,
    y_lod: Lod,
    *,
    target_lod: Sequence[int] = (),
    append: bool = False,
) -> tuple[Array, Lod]:
    if y_lod:
        if y_lod[-1][-1] != len(x):
            raise ValueError(f"the sequences of Y have {y_lod[-1][-1]} rows, but X has {len(x)}")
        return x, y_lod
    given = np.array(target_lod, np.int64) if y is None else y
    offsets = one_integer_each(given, given.size, "Y").copy()
    if lod_problem((offsets,), len(x)):
        raise ValueError(
            f"expected offsets (not lengths) that rise from 0 to the {len(x)} rows of X, "
            f"but got {np.array2string(offsets, threshold=8, separator=', ')}"
        )
    return x, _with_inner_level(x_lod, offsets) if append else (offsets,)


@lod_reset.gradient("X")
def lod_reset_grad(d_out: Array) -> Array:
    return d_out
