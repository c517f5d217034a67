"""The center, focal and teacher-student losses. Each takes one label a row, in any shape."""

import numpy as np

from fluidc.graph_compiler.ops.algebra.pointwise import sigmoid, softplus
from fluidc.graph_compiler.ops.operands import only_element
from fluidc.graph_compiler.ops.registry import Spec, operator
from fluidc.graph_compiler.ops.sizes import check_floats, check_shape, integer_in
from fluidc.graph_compiler.ops.tensor.indexing import checked_indices
from fluidc.graph_compiler.ops.values import Array, describe
from fluidc.runtime.tables import sum_rows


def _one_a_row(label: Array, x: Array) -> Array:
    """The labels as a column."""
    if label.size != len(x):
        raise ValueError(f"expected {len(x)} labels, one a row, but got {describe(label)}")
    return label.reshape(-1, 1)


def _center_specs(x: Spec, centers: Spec) -> tuple[Spec, Spec]:
    check_shape("the input", x.shape, (-1, centers.shape[-1]))
    return Spec((x.shape[0], 1)), Spec(centers.shape)


@operator(
    "center_loss",
    "X Label Centers CenterUpdateRate",
    "Loss CentersOut saved",
    infer=_center_specs,
    lod={"Loss": "X"},
    spare="SampleCenterDiff",
)
def center_loss(
    x: Array,
    label: Array,
    centers: Array,
    center_update_rate: Array,
    *,
    cluster_num: int,
    need_update: bool = True,
) -> tuple[Array, Array, Array]:
    check_floats(x, centers)
    check_shape("the input", x.shape, (-1, -1))
    check_shape("the centers", centers.shape, (cluster_num, x.shape[1]))
    classes = checked_indices(_one_a_row(label, x), cluster_num, "label").ravel()
    gaps = x - centers[classes]
    if need_update:
        shares = only_element(center_update_rate, "alpha") / (1 + np.bincount(classes)[classes])
        centers = centers + sum_rows(classes, gaps * shares[:, None].astype(x.dtype), cluster_num)
    return 0.5 * (gaps * gaps).sum(1, keepdims=True), centers, gaps


@center_loss.gradient("X")
def center_loss_grad(saved: Array, d_loss: Array) -> Array:
    return saved * d_loss


def _focal_terms(x: Array, label: Array, fg_num: Array, alpha: float) -> tuple[Array, Array]:
    """For each score, +1 if it should be low and -1 if high; and its weight."""
    check_floats(x)
    check_shape("the scores", x.shape, (-1, -1))
    label = _one_a_row(label, x)
    if label.dtype.kind not in "iu" or ((label < -1) | (label > x.shape[1])).any():
        raise ValueError(f"each label must be an integer from -1 to {x.shape[1]}")
    is_positive = label == np.arange(1, x.shape[1] + 1)
    weights = np.where(is_positive, alpha, 1 - alpha) * (label != -1) / max(integer_in(fg_num), 1)
    return np.where(is_positive, -1, 1).astype(x.dtype), weights.astype(x.dtype)


@operator("sigmoid_focal_loss", "X Label FgNum")
def sigmoid_focal_loss(
    x: Array, label: Array, fg_num: Array, *, gamma: float = 2.0, alpha: float = 0.25
) -> Array:
    signs, weights = _focal_terms(x, label, fg_num, alpha)
    return weights * sigmoid(signs * x) ** gamma * softplus(signs * x)


@sigmoid_focal_loss.gradient("X")
def sigmoid_focal_loss_grad(
    x: Array, label: Array, fg_num: Array, d_out: Array, *, gamma: float, alpha: float
) -> Array:
    signs, weights = _focal_terms(x, label, fg_num, alpha)
    miss = sigmoid(signs * x)
    slopes = miss**gamma * (gamma * (1 - miss) * softplus(signs * x) + miss)
    return d_out * signs * weights * slopes


def _teacher_terms(x: Array, label: Array) -> tuple[Array, Array]:
    """How many cross-entropies each row has, and the sum of their targets."""
    check_floats(x, label)
    check_shape("the input", x.shape, (-1, 1))
    label = _one_a_row(label, x)
    return (1 + (label >= 0)).astype(x.dtype), np.where(label < 0, label >= -1, label)


@operator("teacher_student_sigmoid_loss", "X Label", "Y", lod="X")
def teacher_student_sigmoid_loss(
    x: Array, label: Array, *, soft_max_up_bound: float = 15.0, soft_max_lower_bound: float = -15.0
) -> Array:
    count, target = _teacher_terms(x, label)
    return count * softplus(x) - x * target


@teacher_student_sigmoid_loss.gradient("X")
def teacher_student_sigmoid_loss_grad(
    x: Array, label: Array, d_y: Array, *, soft_max_up_bound: float, soft_max_lower_bound: float
) -> Array:
    count, target = _teacher_terms(x, label)
    is_inside = (soft_max_lower_bound < x) & (x < soft_max_up_bound)
    return d_y * is_inside * (count * sigmoid(x) - target)
