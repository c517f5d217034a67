"""Connectionist temporal classification (CTC), and the edit distance that scores it."""

from collections.abc import Iterator

import numpy as np

from fluidc.graph_compiler.ops.algebra.pointwise import multiply
from fluidc.graph_compiler.ops.axis_rules import AxisLink, Kind, Use, by_samples
from fluidc.graph_compiler.ops.registry import Spec, operator
from fluidc.graph_compiler.ops.sequence.ragged import (
    are_all_zero,
    kept_offsets,
    lengths_of,
    repeated,
    sequences_in,
    tokens_in,
    unpacked,
)
from fluidc.graph_compiler.ops.values import Array, Lod, Shape, describe
from fluidc.runtime import alignment, arrays
from fluidc.runtime.sequences import as_rows, longest_of


def _ctc_axes(use: Use) -> Iterator[AxisLink]:
    """Padded logits have time first."""
    yield from use.links(use.inputs["Logits"][0], {len(use.given("LogitsLength")): 0}, Kind.SAMPLES)
    yield from by_samples("Label LogitsLength LabelLength")(use)


@operator(
    "warpctc",
    "Logits Label LogitsLength? LabelLength?",
    "Loss saved",
    infer=lambda: Spec((-1, 1)),
    axes=_ctc_axes,
    spare="WarpCTCGrad",
    native=True,
)
def warpctc(
    logits: Array,
    logits_lod: Lod,
    label: Array,
    label_lod: Lod,
    logits_length: Array | None,
    label_length: Array | None,
    training: bool,
    *,
    blank: int = 0,
    norm_by_times: bool = False,
) -> tuple[Array, tuple[Array | None, Array]]:
    if logits_length is not None:
        if logits.ndim != 3:
            raise ValueError(f"padded logits are [time, batch, classes], not {describe(logits)}")
        logits = logits.swapaxes(0, 1)
    frames, offsets = sequences_in(logits, logits_lod, logits_length, "Logits", "input_length")
    labels, label_offsets = tokens_in(label, label_lod, label_length, "Label", "label_length")
    longest = (
        longest_of(offsets) if logits_length is None else logits.shape[1],
        longest_of(label_offsets) if label_length is None else label.shape[1],
    )
    losses, gradient = alignment.ctc(
        as_rows(frames), offsets, labels, label_offsets, longest, blank, training
    )
    return losses[:, None], (gradient, offsets)


@warpctc.gradient("Logits")
def warpctc_grad(
    logits_shape: Shape,
    logits_length: Array | None,
    saved: tuple[Array, Array],
    d_loss: Array,
    *,
    norm_by_times: bool,
) -> Array:
    gradient, offsets = saved
    if norm_by_times:
        d_loss = (
            d_loss / arrays.converted(np.maximum(lengths_of(offsets), 1), d_loss.dtype)[:, None]
        )
    d_frames = multiply(gradient, repeated(d_loss, offsets, gradient.shape[0]))
    if logits_length is None:
        return d_frames.reshape(logits_shape)
    return unpacked(d_frames, offsets, logits_shape[0]).swapaxes(0, 1)


def _aligned_specs(input: Spec, input_length: Spec | None) -> tuple[Spec, Spec]:
    if input_length is None:
        return Spec((-1, 1), lod_level=input.lod_level), Spec((-1, 1))
    return Spec(input.shape), Spec((input.shape[0], 1))


@operator(
    "ctc_align",
    "Input InputLength?",
    "Output Output.lod OutputLength",
    infer=_aligned_specs,
    axes=by_samples("Input InputLength"),
)
def ctc_align(
    input: Array,
    input_lod: Lod,
    input_length: Array | None,
    *,
    blank: int = 0,
    merge_repeated: bool = True,
    padding_value: int = 0,
) -> tuple[Array, Lod, Array]:
    tokens, offsets = tokens_in(input, input_lod, input_length, "Input", "input_length")
    is_kept = tokens != blank
    if merge_repeated:
        is_new = np.ones(len(tokens) + 1, bool)
        is_new[1:-1] = tokens[1:] != tokens[:-1]
        is_new[offsets] = True
        is_kept &= is_new[:-1]
    kept, offsets = tokens[is_kept].astype(input.dtype), kept_offsets(offsets, is_kept)
    lengths = lengths_of(offsets).astype(input.dtype)[:, None]
    if input_length is not None:
        filler = np.array(padding_value, input.dtype)
        return unpacked(kept, offsets, input.shape[1], filler), (), lengths
    # Fluid marks a result without any token by a row of -1 that belongs to no sequence.
    out = kept[:, None] if len(kept) else np.full((1, 1), -1, input.dtype)
    return out, (*input_lod[:-1], offsets), lengths


@operator(
    "edit_distance",
    "Hyps Refs HypsLength? RefsLength?",
    "Out SequenceNum",
    infer=lambda: (Spec((-1, 1), "float32"), Spec((1,), "int64")),
    axes=lambda use: by_samples("Hyps Refs HypsLength RefsLength")(use.only("Out")),
    native=True,
)
def edit_distance(
    hyps: Array,
    hyps_lod: Lod,
    refs: Array,
    refs_lod: Lod,
    hyps_length: Array | None,
    refs_length: Array | None,
    *,
    normalized: bool = False,
) -> tuple[Array, Array]:
    guesses = tokens_in(hyps, hyps_lod, hyps_length, "Hyps", "input_length")
    references, offsets = tokens_in(refs, refs_lod, refs_length, "Refs", "label_length")
    distances = alignment.edit_distances(*guesses, references, offsets).astype(np.float32)
    if normalized:
        lengths = lengths_of(offsets)
        if not are_all_zero(lengths == 0):
            raise ValueError(
                f"reference {lengths.argmin()} is empty, so its distance cannot be normalized"
            )
        distances = distances / lengths.astype(np.float32)
    return distances[:, None], arrays.size_tensor([distances.size])
