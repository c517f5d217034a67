"""Losses for regression, binary labels and ranking. No gradient goes to a label or a weight."""

import numpy as np

from fluidc._kernels import rowwise
from fluidc.ops.registry import Spec, operator
from fluidc.ops.sizes import check_floats, check_shape
from fluidc.ops.tensor.indexing import checked_indices
from fluidc.ops.tensor.shaping import flattened
from fluidc.ops.values import Array, Shape


def sigmoid(x: Array) -> Array:
    return rowwise.elementwise("sigmoid", (x,))


def softplus(x: Array) -> Array:
    """`log(1 + exp(x))`, without overflow."""
    return rowwise.elementwise("softplus", (x,))


def _check_alike(first: Array, *others: Array | None) -> None:
    check_floats(first, *others)
    for other in others:
        if other is not None:
            check_shape("every input", other.shape, first.shape)


def _counted(label: Array, ignore_index: int, normalize: bool) -> tuple[Array, int]:
    """Which labels count, and what their costs are divided by."""
    counted = np.trunc(label) != ignore_index
    return counted, max(int(np.count_nonzero(counted)), 1) if normalize else 1


@operator("sigmoid_cross_entropy_with_logits", "X Label", lod="X")
def sigmoid_cross_entropy(
    x: Array, label: Array, *, ignore_index: int = -100, normalize: bool = False
) -> Array:
    _check_alike(x, label)
    counted, count = _counted(label, ignore_index, normalize)
    return np.where(counted, np.maximum(x, 0) - x * label + softplus(-abs(x)), 0) * (1 / count)


@sigmoid_cross_entropy.gradient("X")
def sigmoid_cross_entropy_grad(
    x: Array, label: Array, d_out: Array, *, ignore_index: int, normalize: bool
) -> Array:
    counted, count = _counted(label, ignore_index, normalize)
    return np.where(counted, (sigmoid(x) - label) * d_out, 0) * (1 / count)


@operator("log_loss", "Predicted Labels", "Loss", lod="Predicted")
def log_loss(predicted: Array, labels: Array, *, epsilon: float) -> Array:
    _check_alike(predicted, labels)
    return -labels * np.log(predicted + epsilon) - (1 - labels) * np.log(1 - predicted + epsilon)


@log_loss.gradient("Predicted")
def log_loss_grad(predicted: Array, labels: Array, d_loss: Array, *, epsilon: float) -> Array:
    return d_loss * ((1 - labels) / (1 - predicted + epsilon) - labels / (predicted + epsilon))


def _huber(residual: Array, delta: float) -> tuple[Array, Array]:
    """The cost, which is quadratic up to `delta` and linear from there, and its slope."""
    slope = residual.clip(-delta, delta)
    return slope * (residual - 0.5 * slope), slope


@operator("huber_loss", "X Y", "Out saved", lod="X", spare="Residual")
def huber_loss(x: Array, y: Array, *, delta: float) -> tuple[Array, Array]:
    _check_alike(x, y)
    return _huber(x - y, delta)


@operator(
    "smooth_l1_loss",
    "X Y InsideWeight? OutsideWeight?",
    "Out saved",
    infer=lambda x: Spec((x.shape[0], 1)),
    spare="Diff",
)
def smooth_l1_loss(
    x: Array,
    y: Array,
    inside_weight: Array | None,
    outside_weight: Array | None,
    *,
    sigma: float = 1.0,
) -> tuple[Array, Array]:
    _check_alike(x, y, inside_weight, outside_weight)
    if sigma == 0:
        raise ValueError("sigma cannot be 0")
    inside = 1.0 if inside_weight is None else inside_weight
    outside = sigma**2 * (1.0 if outside_weight is None else outside_weight)
    cost, slope = _huber((x - y) * inside, sigma**-2)
    return (cost * outside).reshape(flattened(x.shape, 1)).sum(1)[:, None], slope * inside * outside


def _pair_spec(label: Spec) -> Spec:
    return Spec(label.shape)


@operator("rank_loss", "Left Right Label", "Out saved", infer=_pair_spec)
def rank_loss(left: Array, right: Array, label: Array) -> tuple[Array, Array]:
    _check_alike(left, right, label)
    lead = left - right
    return softplus(lead) - label * lead, sigmoid(lead) - label


@operator("margin_rank_loss", "X1 X2 Label", "Out saved", infer=_pair_spec, spare="Activated")
def margin_rank_loss(
    x1: Array, x2: Array, label: Array, *, margin: float = 0.0
) -> tuple[Array, Array]:
    _check_alike(x1, x2, label)
    cost = np.maximum(margin - label * (x1 - x2), 0)
    return cost, -label * (cost > 0)


@huber_loss.gradient("X Y")
@smooth_l1_loss.gradient("X Y")
@rank_loss.gradient("Left Right")
@margin_rank_loss.gradient("X1 X2")
def difference_grad(saved: Array, d_out: Array) -> tuple[Array, Array]:
    """For a loss of `first - second` that saved its slope. A cost per row applies to all of it."""
    per_row = d_out.shape != saved.shape
    d_first = saved * (d_out.reshape(-1, *[1] * (saved.ndim - 1)) if per_row else d_out)
    return d_first, -d_first


def _leads_over_label(x: Array, label: Array) -> tuple[Array, tuple[Array, Array]]:
    """Each class's score less the labelled one's, as rows; and where the labelled ones are."""
    check_floats(x)
    check_shape("the label", label.shape, (*x.shape[:-1], 1))
    if x.shape[-1] < 2:
        raise ValueError(f"ranking needs at least 2 classes, but there are {x.shape[-1]}")
    rows = x.reshape(-1, x.shape[-1])
    labelled = np.arange(len(rows)), checked_indices(label, x.shape[-1], "label").ravel()
    leads = rows - rows[labelled][:, None]
    leads[labelled] = -np.inf
    return leads, labelled


@operator("bpr_loss", "X Label", "Y", infer=lambda x: Spec((*x.shape[:-1], 1)), lod="X")
def bpr_loss(x: Array, label: Array) -> Array:
    leads, _ = _leads_over_label(x, label)
    return softplus(leads).sum(1).reshape(label.shape) * (1 / (x.shape[-1] - 1))


@bpr_loss.gradient("X")
def bpr_loss_grad(x: Array, label: Array, d_y: Array) -> Array:
    leads, labelled = _leads_over_label(x, label)
    d_rows = sigmoid(leads) * d_y.reshape(-1, 1) * (1 / (x.shape[-1] - 1))
    d_rows[labelled] -= d_rows.sum(1)
    return d_rows.reshape(x.shape)


def _reduction_factor(shape: Shape, reduction: str) -> float:
    counts = {"none": 1, "sum": 1, "batchmean": shape[0], "mean": flattened(shape, 0)[1]}
    if reduction not in counts:
        raise ValueError(f"reduction must be one of {', '.join(counts)}, but is {reduction!r}")
    return 1 / max(counts[reduction], 1)


def _kldiv_spec(x: Spec, *, reduction: str) -> Spec:
    _reduction_factor(x.shape, reduction)
    return Spec(x.shape if reduction == "none" else (1,))


@operator("kldiv_loss", "X Target", "Loss", infer=_kldiv_spec)
def kldiv_loss(x: Array, target: Array, *, reduction: str = "mean") -> Array:
    _check_alike(x, target)
    with np.errstate(divide="ignore", invalid="ignore"):
        terms = np.where(target <= 0, 0, target * (np.log(target) - x))
    factor = _reduction_factor(x.shape, reduction)
    return terms if reduction == "none" else terms.sum().reshape(1) * factor


@kldiv_loss.gradient("X")
def kldiv_loss_grad(target: Array, d_loss: Array, *, reduction: str) -> Array:
    return np.maximum(target, 0) * (d_loss * -_reduction_factor(target.shape, reduction))


@operator("label_smooth", "X PriorDist?", lod="X")
def label_smooth(x: Array, prior_dist: Array | None, *, epsilon: float = 0.0) -> Array:
    check_floats(x, prior_dist)
    if prior_dist is None:
        return x * (1 - epsilon) + epsilon / max(x.shape[-1], 1)
    check_shape("the flattened prior", (prior_dist.size,), x.shape[-1:])
    return x * (1 - epsilon) + prior_dist.ravel() * epsilon
