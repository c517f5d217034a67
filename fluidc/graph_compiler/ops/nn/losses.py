"""Losses for regression, binary labels and ranking. No gradient goes to a label or a weight."""

import math

import numpy as np

from fluidc.graph_compiler.ops.algebra.axes import line_total, total
from fluidc.graph_compiler.ops.algebra.formulas import formula, of_one_shape
from fluidc.graph_compiler.ops.algebra.moves import checked_indices
from fluidc.graph_compiler.ops.algebra.pointwise import (
    clip,
    indicator,
    log,
    maximum,
    not_equal,
    relu,
    sigmoid,
    softplus,
    truncated,
    where,
)
from fluidc.graph_compiler.ops.algebra.primitives import Tensor, as_lines
from fluidc.graph_compiler.ops.axis_rules import along_last, row_by_row
from fluidc.graph_compiler.ops.registry import Spec, operator
from fluidc.graph_compiler.ops.sizes import check_floats, check_shape
from fluidc.graph_compiler.ops.tensor.shaping import flattened
from fluidc.graph_compiler.ops.values import Array
from fluidc.runtime import arrays
from fluidc.runtime.tables import take_rows


def _grand_total(x: Tensor) -> Tensor:
    return total(x, tuple(range(x.ndim))).reshape((1,))


@formula("sigmoid_cross_entropy_with_logits", "X Label")
def sigmoid_cross_entropy(
    x: Tensor, label: Tensor, *, ignore_index: int = -100, normalize: bool = False
) -> Tensor:
    x, label = of_one_shape(x, label)
    is_counted, is_positive = not_equal(truncated(label), ignore_index), x > 0
    # softplus(x) - x * label, arranged so that nothing large cancels.
    cost = softplus(where(is_positive, -x, x)) + x * (indicator(is_positive, x) - label)
    cost = where(is_counted, cost, 0)
    return cost / maximum(_grand_total(indicator(is_counted, x)), 1) if normalize else cost


@formula("log_loss", "Predicted Labels", "Loss", differentiable="Predicted")
def log_loss(predicted: Tensor, labels: Tensor, *, epsilon: float) -> Tensor:
    predicted, labels = of_one_shape(predicted, labels)
    return -labels * log(predicted + epsilon) - (1 - labels) * log(1 - predicted + epsilon)


def _huber(residual: Tensor, delta: float) -> Tensor:
    """Quadratic up to `delta`, and linear from there."""
    slope = clip(residual, -delta, delta)
    return slope * (residual - 0.5 * slope)


@formula("huber_loss", "X Y", differentiable="X Y", spare="Residual")
def huber_loss(x: Tensor, y: Tensor, *, delta: float) -> Tensor:
    x, y = of_one_shape(x, y)
    return _huber(x - y, delta)


@formula(
    "smooth_l1_loss",
    "X Y InsideWeight? OutsideWeight?",
    differentiable="X Y",
    infer=lambda x: Spec((x.shape[0], 1)),
    lod="",
    spare="Diff",
)
def smooth_l1_loss(
    x: Tensor, y: Tensor, inside_weight: Tensor, outside_weight: Tensor, *, sigma: float = 1.0
) -> Tensor:
    x, y, inside, outside = of_one_shape(x, y, inside_weight, outside_weight)
    if sigma == 0:
        raise ValueError("sigma cannot be 0")
    cost = _huber(x - y if inside is None else (x - y) * inside, sigma**-2) * sigma**2
    cost = cost if outside is None else cost * outside
    return line_total(cost.reshape(flattened(x.shape, 1)))


def _pair_spec(label: Spec) -> Spec:
    return Spec(label.shape)


def _is_column_of(x: Tensor, other: Tensor) -> bool:
    """Whether one of the two is the other with a last axis of 1."""
    return x.shape == (*other.shape, 1) or other.shape == (*x.shape, 1)


@formula(
    "rank_loss",
    "Left Right Label",
    differentiable="Left Right",
    infer=_pair_spec,
    lod="",
    axes=row_by_row("Left Right Label"),
)
def rank_loss(left: Tensor, right: Tensor, label: Tensor) -> Tensor:
    # Fluid takes `[N]` and `[N, 1]` side by side, and the result is like the label.
    left, right = (x.reshape(label.shape) if _is_column_of(x, label) else x for x in (left, right))
    left, right, label = of_one_shape(left, right, label)
    lead = left - right
    return softplus(lead) - label * lead


@formula(
    "margin_rank_loss",
    "X1 X2 Label",
    differentiable="X1 X2",
    infer=_pair_spec,
    lod="",
    spare="Activated",
)
def margin_rank_loss(x1: Tensor, x2: Tensor, label: Tensor, *, margin: float = 0.0) -> Tensor:
    x1, x2, label = of_one_shape(x1, x2, label)
    return relu(margin - label * (x1 - x2))


def _leads_over_label(x: Array, label: Array) -> tuple[Array, Array]:
    """Each class's score less the labelled one's, as rows; and which are the labelled ones."""
    check_floats(x)
    check_shape("the label", label.shape, (*x.shape[:-1], 1))
    if x.shape[-1] < 2:
        raise ValueError(f"ranking needs at least 2 classes, but there are {x.shape[-1]}")
    rows = as_lines(x)
    count, classes = rows.shape
    labels = checked_indices(label, classes, "label").reshape((count, 1))
    picked = take_rows(rows.ravel(), arrays.positions(count)[:, None] * classes + labels)
    is_label = labels == arrays.positions(classes)
    return where(is_label, x.dtype.type(-np.inf), rows - picked), is_label


@operator(
    "bpr_loss",
    "X Label",
    "Y",
    infer=lambda x: Spec((*x.shape[:-1], 1)),
    lod="X",
    axes=along_last("X Label"),
    native=True,
)
def bpr_loss(x: Array, label: Array) -> Array:
    leads, _ = _leads_over_label(x, label)
    return line_total(softplus(leads)).reshape(label.shape) / (x.shape[-1] - 1)


@bpr_loss.gradient("X")
def bpr_loss_grad(x: Array, label: Array, d_y: Array) -> Array:
    leads, is_label = _leads_over_label(x, label)
    d_rows = sigmoid(leads) * (d_y.reshape((leads.shape[0], 1)) / (x.shape[-1] - 1))
    return where(is_label, -line_total(d_rows), d_rows).reshape(x.shape)


def _kldiv_spec(x: Spec, *, reduction: str) -> Spec:
    choices = "none", "sum", "batchmean", "mean"
    if reduction not in choices:
        raise ValueError(f"reduction must be one of {', '.join(choices)}, but is {reduction!r}")
    return Spec(x.shape if reduction == "none" else (1,))


@formula("kldiv_loss", "X Target", "Loss", infer=_kldiv_spec, lod="")
def kldiv_loss(x: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    x, target = of_one_shape(x, target)
    _kldiv_spec(Spec(x.shape), reduction=reduction)
    terms = where(target <= 0, 0, target * (log(target) - x))
    if reduction == "none":
        return terms
    counts = {"sum": 1, "batchmean": x.shape[0], "mean": math.prod(x.shape)}
    return _grand_total(terms) / max(counts[reduction], 1)


@formula("label_smooth", "X PriorDist?", differentiable="", axes=along_last())
def label_smooth(x: Tensor, prior_dist: Tensor, *, epsilon: float = 0.0) -> Tensor:
    if prior_dist is None:
        return x * (1 - epsilon) + epsilon / max(int(x.shape[-1]), 1)
    check_shape("the flattened prior", (math.prod(prior_dist.shape),), x.shape[-1:])
    return x * (1 - epsilon) + prior_dist.reshape(x.shape[-1:]) * epsilon
