"""Beam search on a two-level LoD: each source has prefixes, and each prefix has continuations."""

import numpy as np

from fluidc.graph_compiler.ops.registry import Spec, operator
from fluidc.graph_compiler.ops.sequence.ragged import one_integer_each, owners
from fluidc.graph_compiler.ops.values import (
    Array,
    Item,
    Lod,
    TensorArray,
    describe,
    offsets_of,
    row_offsets,
)
from fluidc.runtime import beams
from fluidc.runtime.sequences import as_rows


def _selection_specs(pre_scores: Spec) -> list[Spec]:
    return [Spec((-1, 1), "int64", 2), Spec((-1, 1), pre_scores.dtype, 2), Spec((-1,), "int32")]


def _source_offsets(lod: Lod, rows: int, level: int) -> Array:
    """Where the rows of each sequence of that level start."""
    row_offsets(lod, rows, "scores")
    if not 0 <= level < len(lod):
        raise ValueError(f"level must be in [0, {len(lod)}), but is {level}")
    offsets = lod[level]
    for inner in lod[level + 1 :]:
        offsets = inner[offsets]
    return offsets


@operator(
    "beam_search",
    "pre_ids pre_scores ids? scores",
    "selected_ids selected_ids.lod selected_scores selected_scores.lod parent_idx",
    infer=_selection_specs,
)
def beam_search(
    pre_ids: Array,
    pre_scores: Array,
    ids: Array | None,
    scores: Array,
    scores_lod: Lod,
    *,
    beam_size: int,
    end_id: int,
    level: int = 0,
    is_accumulated: bool = True,
) -> tuple[Array, Lod, Array, Lod, Array]:
    rows, width = as_rows(scores).shape
    sources = _source_offsets(scores_lod, rows, level)
    has_ended = one_integer_each(pre_ids, rows, "pre_ids") == end_id
    if pre_scores.size != rows or pre_scores.dtype != scores.dtype:
        raise ValueError(f"pre_scores must hold {rows} {scores.dtype}, not {describe(pre_scores)}")
    so_far = pre_scores.reshape(rows, 1)
    totals = as_rows(scores) if is_accumulated else so_far + np.log(as_rows(scores))
    totals = np.where(has_ended[:, None], so_far, totals)

    best = beams.select(totals, sources, has_ended, beam_size)
    is_real = best >= 0
    # A source is dropped once all of its best beams had ended before this step.
    is_alive = (is_real & ~has_ended[best // width]).any(1, keepdims=True)
    chosen = best[is_real & is_alive]
    chosen = chosen[np.argsort(chosen // width, kind="stable")]
    parents, tokens = np.divmod(chosen, width)
    if ids is not None:
        tokens = one_integer_each(ids, totals.size, "ids")[chosen]
    tokens[has_ended[parents]] = end_id
    lod = sources, offsets_of(np.bincount(parents, minlength=rows))
    return tokens[:, None], lod, totals.reshape(-1, 1)[chosen], lod, parents.astype(np.int32)


def _check_steps(ids: list[Item], scores: list[Item]) -> None:
    if not ids or len(ids) != len(scores):
        raise ValueError(f"there are {len(ids)} steps of ids, and {len(scores)} of scores")
    for step, ((tokens, lod), (totals, _)) in enumerate(zip(ids, scores, strict=True)):
        if len(lod) != 2 or len(lod[0]) != len(ids[0].lod[0]):
            raise ValueError(
                f"step {step} needs a two-level LoD, with one sequence for each source"
            )
        if not lod[1][-1] == tokens.size == totals.size:
            raise ValueError(f"step {step} needs one id and one score for each row of its LoD")
        if step and len(lod[1]) - 1 != ids[step - 1].array.size:
            raise ValueError(f"step {step} needs one prefix for each id of the step before")


def _sentence_specs(ids: Spec, scores: Spec) -> list[Spec]:
    return [Spec((-1,), ids.dtype, 2), Spec((-1,), scores.dtype, 2)]


@operator(
    "beam_search_decode",
    "Ids Scores",
    "SentenceIds SentenceIds.lod SentenceScores SentenceScores.lod",
    infer=_sentence_specs,
)
def beam_search_decode(
    ids: TensorArray, scores: TensorArray, *, beam_size: int, end_id: int
) -> tuple[Array, Lod, Array, Lod]:
    steps, step_scores = ids.items(), scores.items()
    _check_steps(steps, step_scores)
    tokens = np.concatenate([step.array.reshape(-1) for step in steps])
    totals = np.concatenate([step.array.reshape(-1) for step in step_scores])
    # Number the rows of all steps in one run. The first step's rows have the parent -1.
    firsts = offsets_of([step.array.size for step in steps])
    prefixes = [owners(step.lod[1]) for step in steps]
    parents = np.concatenate([p + firsts[t - 1] for t, p in enumerate(prefixes)])
    parents[: firsts[1]] = -1
    sources = np.concatenate([owners(s.lod[0])[p] for s, p in zip(steps, prefixes, strict=True)])

    # A source's hypotheses end at the last step in which it has any rows.
    times, last_times = owners(firsts), np.zeros(len(steps[0].lod[0]) - 1, np.int64)
    np.maximum.at(last_times, sources, times)
    ends = np.flatnonzero(times == last_times[sources])
    ends = ends[np.lexsort((-totals[ends], sources[ends]))]
    counts = np.bincount(sources[ends], minlength=len(last_times))
    if counts.max(initial=0) > beam_size:
        raise ValueError(f"beam_size is {beam_size}, but a source has {counts.max()} hypotheses")

    paths = np.empty((len(ends), len(steps)), np.int64)
    paths[:, -1] = ends
    for t in reversed(range(len(steps) - 1)):
        paths[:, t] = np.where(paths[:, t + 1] < 0, -1, parents[paths[:, t + 1]])
    # An ended beam repeats `end_id`; only the last of these stays.
    is_kept = (paths >= 0) & (tokens[paths] != end_id)
    is_kept[:, -1] = True
    lod = offsets_of(counts), offsets_of(is_kept.sum(1))
    return tokens[paths[is_kept]], lod, totals[paths[is_kept]], lod
