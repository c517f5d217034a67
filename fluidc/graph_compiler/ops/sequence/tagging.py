"""The linear-chain CRF, and scoring the chunks that tags mark."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fluidc.graph_compiler.ops.axis_rules import by_samples
from fluidc.graph_compiler.ops.registry import Spec, operator
from fluidc.graph_compiler.ops.sequence.ragged import (
    are_all_zero,
    one_integer_each,
    packed,
    sequences_in,
    tokens_in,
    unpacked,
)
from fluidc.graph_compiler.ops.values import Array, Lod, Shape, describe
from fluidc.runtime import arrays, crf
from fluidc.runtime.sequences import as_rows


def _labels_for(
    label: Array, lod: Lod, tagged: Array, offsets: Array, rows: int, is_padded: bool
) -> Array:
    """One label for each of the rows that `sequences_in` has made of `tagged`."""
    if is_padded:
        if label.shape[:2] != tagged.shape[:2]:
            raise ValueError(f"the label {describe(label)} is not padded like {describe(tagged)}")
        label = packed(label, offsets, rows)
    elif lod and (lod[-1].shape != offsets.shape or not are_all_zero(lod[-1] - offsets)):
        raise ValueError("the label's sequences must have the same lengths as the input's")
    return one_integer_each(label, rows, "the label")


@operator(
    "linear_chain_crf",
    "Emission Transition Label Length?",
    "LogLikelihood saved",
    infer=lambda: Spec((-1, 1)),
    axes=by_samples("Emission Label Length"),
    spare="Alpha EmissionExps TransitionExps",
    native=True,
)
def linear_chain_crf(
    emission: Array,
    emission_lod: Lod,
    transition: Array,
    label: Array,
    label_lod: Lod,
    length: Array | None,
) -> tuple[Array, crf.Trellis]:
    """Despite its slot's name, the result is the negative log-likelihood."""
    rows, offsets = sequences_in(emission, emission_lod, length, "Emission")
    labels = _labels_for(label, label_lod, emission, offsets, rows.shape[0], length is not None)
    costs, trellis = crf.costs(as_rows(rows), transition, labels, offsets)
    return costs[:, None], trellis


@linear_chain_crf.gradient("Emission Transition")
def linear_chain_crf_grad(
    emission_shape: Shape, length: Array | None, saved: crf.Trellis, d_log_likelihood: Array
) -> tuple[Array, Array]:
    d_emission, d_transition = crf.gradients(saved, d_log_likelihood.ravel())
    if length is not None:
        d_emission = unpacked(d_emission, saved.offsets, emission_shape[1])
    return d_emission.reshape(emission_shape), d_transition


def _path_spec(emission: Spec, length: Spec | None) -> Spec:
    return Spec((emission.shape[0], 1 if length is None else emission.shape[1]), "int64")


@operator(
    "crf_decoding",
    "Emission Transition Label? Length?",
    "ViterbiPath",
    infer=_path_spec,
    lod="Emission",
    axes=by_samples("Emission Label Length"),
    native=True,
)
def crf_decoding(
    emission: Array,
    emission_lod: Lod,
    transition: Array,
    label: Array | None,
    label_lod: Lod,
    length: Array | None,
) -> Array:
    rows, offsets = sequences_in(emission, emission_lod, length, "Emission")
    path = crf.viterbi(as_rows(rows), transition, offsets)
    if label is not None:
        labels = _labels_for(label, label_lod, emission, offsets, rows.shape[0], length is not None)
        path = arrays.converted(path == labels, np.int64)
    return path[:, None] if length is None else unpacked(path, offsets, emission.shape[1])


class _Scheme(NamedTuple):
    """A tag is `chunk type * positions + position`. Some positions open or close a chunk."""

    positions: int
    opening: tuple[int, ...]
    closing: tuple[int, ...]


_SCHEMES = {
    "IOB": _Scheme(2, (0,), ()),
    "IOE": _Scheme(2, (), (1,)),
    "IOBES": _Scheme(4, (0, 3), (2, 3)),
    "plain": _Scheme(1, (), ()),
}


def _scheme_named(name: str) -> _Scheme:
    if name not in _SCHEMES:
        raise ValueError(f"chunk_scheme must be one of {', '.join(_SCHEMES)}, but is {name!r}")
    return _SCHEMES[name]


def chunk_ends(
    tags: Array, offsets: Array, scheme_name: str, types: int, excluded: Sequence[int] = ()
) -> tuple[Array, Array]:
    """For each token, the end and the type of the counted chunk that starts there, or end 0."""
    scheme = _scheme_named(scheme_name)
    outside = types * scheme.positions
    if (invalid := (tags < 0) | (tags > outside)).any():
        raise ValueError(f"each tag must be in [0, {outside}], but one is {tags[invalid][0]}")
    kinds, positions = np.divmod(tags, scheme.positions)
    is_boundary = np.zeros(len(tags) + 1, bool)
    is_boundary[1:-1] = (
        (kinds[1:] != kinds[:-1])
        | np.isin(positions[1:], scheme.opening)
        | np.isin(positions[:-1], scheme.closing)
    )
    is_boundary[offsets] = True
    boundaries, ends = np.flatnonzero(is_boundary), np.zeros(len(tags), np.int64)
    ends[boundaries[:-1]] = boundaries[1:]
    ends[np.isin(kinds, [types, *excluded])] = 0
    return ends, kinds


def _score_specs(*, chunk_scheme: str) -> list[Spec]:
    _scheme_named(chunk_scheme)
    return [Spec((1,), "float32")] * 3 + [Spec((1,), "int64")] * 3


@operator(
    "chunk_eval",
    "Inference Label SeqLength?",
    "Precision Recall F1-Score NumInferChunks NumLabelChunks NumCorrectChunks",
    infer=_score_specs,
)
def chunk_eval(
    inference: Array,
    inference_lod: Lod,
    label: Array,
    label_lod: Lod,
    seq_length: Array | None,
    *,
    num_chunk_types: int,
    chunk_scheme: str = "IOB",
    excluded_chunk_types: Sequence[int] = (),
) -> list[Array]:
    tags, offsets = tokens_in(inference, inference_lod, seq_length, "Inference", "SeqLength")
    labels = _labels_for(label, label_lod, inference, offsets, len(tags), seq_length is not None)
    rules = offsets, chunk_scheme, num_chunk_types, excluded_chunk_types
    (ends, kinds), (true_ends, true_kinds) = chunk_ends(tags, *rules), chunk_ends(labels, *rules)
    is_correct = (ends > 0) & (ends == true_ends) & (kinds == true_kinds)
    counts = inferred, labelled, correct = [*map(np.count_nonzero, (ends, true_ends, is_correct))]
    scores = [correct / (total or 1) for total in (inferred, labelled, (inferred + labelled) / 2)]
    return [*np.array(scores, np.float32)[:, None], *np.array(counts, np.int64)[:, None]]
