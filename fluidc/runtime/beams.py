"""Beam search: choosing the best continuations, and tracing them back."""

from __future__ import annotations

from typing import Any

from fluidc._kernels.beams import IMPOSSIBLE
from fluidc.runtime import arrays
from fluidc.runtime.arrays import BOOL, INT64, contiguous, converted
from fluidc.runtime.dimensions import smaller
from fluidc.runtime.sequences import as_integers, checked_below, checked_offsets
from fluidc.runtime.tracing import launch

__all__ = ["IMPOSSIBLE", "select", "step", "trace_back"]


def step(
    log_probs: Any, totals: Any, finished: Any, lengths: Any, end_token: int
) -> tuple[Any, ...]:
    """The best of `totals[..., None] + log_probs`, which is `[batch, beams, vocabulary]`.

    A finished beam can only repeat `end_token`, at no cost. Returns the new totals, tokens,
    parents, finished flags and lengths, each `[batch, beams]` and best first.
    """
    arrays.check_reals(log_probs, rank=3)
    shape, words = log_probs.shape[:2], log_probs.shape[2]
    if not 0 <= end_token < words:
        raise ValueError(f"end_token must be in [0, {words}), but is {end_token}")
    if totals.dtype != log_probs.dtype:
        raise ValueError(f"expected {log_probs.dtype}, but got {totals.dtype}")
    for state in (totals, finished, lengths):
        arrays.check_shaped(state, shape)
    outputs = [arrays.empty(shape, dtype) for dtype in (totals.dtype, INT64, INT64, BOOL, INT64)]
    inputs = log_probs, totals, converted(finished, BOOL), as_integers(lengths)
    launch("beam_step", outputs, list(map(contiguous, inputs)), (end_token,))
    return tuple(outputs)


def select(scores: Any, offsets: Any, ended: Any, beams: int) -> Any:
    """For each sequence of `[rows, width]` scores, the flat indices of its best, then -1s.

    Of a row that has `ended`, only the first column competes.
    """
    arrays.check_reals(scores, rank=2)
    rows, width = scores.shape
    arrays.check_shaped(ended, (rows,))
    offsets = checked_offsets(offsets, rows)
    if beams < 1 or width < 1:
        raise ValueError(f"cannot keep {beams} beams with {width} candidates for each")
    chosen = arrays.empty((offsets.shape[0] - 1, smaller(beams, scores.size)), INT64)
    inputs = contiguous(scores), contiguous(converted(ended, BOOL)), offsets
    launch("select_beams", [chosen], inputs)
    return chosen


def trace_back(ids: Any, parents: Any) -> Any:
    """For `[time, batch, beams]`, the ids along the ancestors of each beam of the last step."""
    if ids.ndim != 3:
        raise ValueError(f"expected [time, batch, beams], but got {list(ids.shape)}")
    arrays.check_shaped(parents, ids.shape)
    links = checked_below(parents[1:], ids.shape[2], "parent")
    paths = arrays.empty(ids.shape, INT64)
    launch("trace_back", [paths], [as_integers(ids).reshape(ids.shape), links])
    return converted(paths, ids.dtype)
