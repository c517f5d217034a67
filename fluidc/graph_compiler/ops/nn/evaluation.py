"""Metrics that are computed inside a program."""

import numpy as np

from fluidc.graph_compiler.ops.algebra import axes
from fluidc.graph_compiler.ops.algebra.pointwise import both, where
from fluidc.graph_compiler.ops.registry import Spec, operator
from fluidc.graph_compiler.ops.sizes import check_shape
from fluidc.graph_compiler.ops.values import Array, Shape
from fluidc.runtime import arrays, tables
from fluidc.runtime.dimensions import larger


def _accuracy_specs() -> tuple[Spec, ...]:
    return Spec((1,), "float32"), Spec((1,), "int32"), Spec((1,), "int32")


@operator(
    "accuracy", "Out Indices Label", "Accuracy Correct Total", infer=_accuracy_specs, native=True
)
def accuracy(indices: Array, label: Array) -> tuple[Array, ...]:
    check_shape("the top classes", indices.shape, (-1, -1))
    check_shape("the label", label.shape, (indices.shape[0], 1))
    if label.dtype.kind not in "iu" or arrays.checked_integers(label, 0, 2**63 - 1) is None:
        raise ValueError("each label must be a class: an integer that is not negative")
    hits = axes.line_total(arrays.converted(indices == label, np.float64))
    correct, total = axes.total(np.minimum(hits, 1), (0,)).ravel(), label.shape[0]
    share = arrays.converted(correct / larger(total, 1), np.float32)
    return share, arrays.converted(correct, np.int32), arrays.size_tensor([total], np.int32)


def histogram_shape(num_thresholds: int, slide_steps: int) -> Shape:
    """One histogram; or, flat, one per recent batch, their sum, and the number of batches seen."""
    if num_thresholds < 1 or slide_steps < 0:
        raise ValueError(
            f"num_thresholds must be positive and slide_steps not negative, but they are "
            f"{num_thresholds} and {slide_steps}"
        )
    bins = num_thresholds + 1
    return ((slide_steps + 1) * bins + 1,) if slide_steps else (1, bins)


def _with_batch(state: Array, counts: Array, slide_steps: int) -> tuple[Array, Array]:
    """The state after one more batch, and the histogram that it then stands for."""
    if not slide_steps:
        state = state + counts
        return state, state[0]
    histograms, batches = state[:-1].reshape((slide_steps + 1, counts.size)), state[-1:]
    is_oldest = np.arange(slide_steps)[:, None] == batches % slide_steps
    recent = where(is_oldest, counts, histograms[:-1])
    total = axes.total(recent, (0,))[0]
    return arrays.concatenate([recent.ravel(), total, batches + 1], 0), total


def _histogram(bins: Array, is_counted: Array, size: int) -> Array:
    ones = arrays.full(bins.shape, 1, np.float64)
    return tables.add_up_rows(where(is_counted, bins, tables.NO_ROW), ones, size).astype(np.int64)


def _auc_specs(stat_pos: Spec) -> tuple[Spec, ...]:
    return Spec((1,), "float64"), Spec(stat_pos.shape, "int64"), Spec(stat_pos.shape, "int64")


@operator(
    "auc",
    "Predict Label StatPos StatNeg",
    "AUC StatPosOut StatNegOut",
    infer=_auc_specs,
    native=True,
)
def auc(
    predict: Array,
    label: Array,
    stat_pos: Array,
    stat_neg: Array,
    *,
    num_thresholds: int = 4095,
    slide_steps: int = 1,
) -> tuple[Array, ...]:
    if predict.shape[1:] not in ((1,), (2,)) or label.size != predict.shape[0]:
        raise ValueError("expected probabilities [N, 1] or [N, 2], and N labels")
    for state in (stat_pos, stat_neg):
        check_shape("the histograms", state.shape, histogram_shape(num_thresholds, slide_steps))
    scores, label = predict[:, -1], label.ravel()
    if arrays.checked_integers(both(scores >= 0, scores <= 1), 1, 1) is None:
        raise ValueError(
            f"probabilities must be in [0, 1], but span {scores.min()}, {scores.max()}"
        )
    bins = np.minimum((scores * scores.dtype.type(num_thresholds)).astype(np.int64), num_thresholds)
    (stat_pos, positives), (stat_neg, negatives) = (
        _with_batch(state, _histogram(bins, chosen, num_thresholds + 1), slide_steps)
        for state, chosen in ((stat_pos, label > 0), (stat_neg, label == 0))
    )
    positives, negatives = positives.astype(np.float64), negatives.astype(np.float64)
    # A positive beats the negatives in lower bins, and half of those in its own.
    wins = axes.line_total(positives * (axes.running_total(negatives) - negatives / 2))
    pairs = axes.line_total(positives) * axes.line_total(negatives)
    return wins / np.maximum(pairs, 1), stat_pos, stat_neg
