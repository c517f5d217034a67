"""Aligning two sequences: connectionist temporal classification (CTC) and edit distance.

There may be unused rows after the last sequence.
"""

from __future__ import annotations

from typing import Any

import fluidc._kernels.alignment  # noqa: F401  # It registers the kernels.
from fluidc.runtime import arrays, lines
from fluidc.runtime.sequences import as_integers, checked_below, checked_offsets
from fluidc.runtime.tracing import launch


def _pair_count(first_offsets: Any, second_offsets: Any) -> int:
    first, second = first_offsets.shape[0] - 1, second_offsets.shape[0] - 1
    if first != second:
        raise ValueError(f"there are {first} input sequences, but {second} labels")
    return first


def ctc(
    logits: Any,
    frame_offsets: Any,
    labels: Any,
    label_offsets: Any,
    longest: tuple[int, int],
    blank: int,
    wants_gradient: bool,
) -> tuple[Any, Any]:
    """Each sequence's loss, and its gradient in the `[frames, classes]` logits or None.

    Both are zero where a target does not fit into its frames. `longest` bounds the frames and the
    labels of one sequence.
    """
    arrays.check_reals(logits, rank=2)
    frames, classes = logits.shape
    if not 0 <= blank < classes:
        raise ValueError(f"blank must be in [0, {classes}), but is {blank}")
    labels = checked_below(labels, classes, "label").ravel()
    frame_offsets = checked_offsets(frame_offsets, frames, may_leave_rows=True, longest=longest[0])
    label_offsets = checked_offsets(
        label_offsets, labels.size, may_leave_rows=True, longest=longest[1]
    )
    losses = arrays.empty((_pair_count(frame_offsets, label_offsets),), logits.dtype)
    # The logarithms, then the probabilities, and then the gradient.
    table, used = arrays.empty(logits.shape, logits.dtype), frame_offsets[-1:]
    lines.along_lines("log_softmax", [table], [logits], limit=used)
    lines.along_lines("exp", [table], [table], limit=used)
    inputs = frame_offsets, labels, label_offsets
    launch("ctc", [losses, table], inputs, (blank, *longest, wants_gradient))
    return losses, table if wants_gradient else None


def edit_distances(
    guesses: Any, guess_offsets: Any, references: Any, reference_offsets: Any
) -> Any:
    """The Levenshtein distance of each pair of sequences, as int64."""
    inputs = []
    for tokens, offsets in (guesses, guess_offsets), (references, reference_offsets):
        inputs += [as_integers(tokens), checked_offsets(offsets, tokens.size, may_leave_rows=True)]
    distances = arrays.empty((_pair_count(guess_offsets, reference_offsets),), arrays.INT64)
    launch("edit_distances", [distances], inputs)
    return distances
