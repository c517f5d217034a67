"""The center, focal and teacher-student losses. Each takes one label a row, in any shape."""

import numpy as np

from fluidc.graph_compiler.ops.algebra.axes import line_total
from fluidc.graph_compiler.ops.algebra.moves import checked_indices
from fluidc.graph_compiler.ops.algebra.pointwise import (
    both,
    indicator,
    power,
    sigmoid,
    softplus,
    where,
)
from fluidc.graph_compiler.ops.axis_rules import by_samples, row_by_row
from fluidc.graph_compiler.ops.registry import Spec, operator
from fluidc.graph_compiler.ops.sizes import check_floats, check_shape
from fluidc.graph_compiler.ops.values import Array, describe
from fluidc.runtime import arrays
from fluidc.runtime.tables import add_up_rows, take_rows


def _one_a_row(label: Array, x: Array) -> Array:
    """The labels as a column."""
    if label.size != x.shape[0]:
        raise ValueError(f"expected {x.shape[0]} labels, one a row, but got {describe(label)}")
    return label.reshape((label.size, 1))


def _one_number(x: Array, slot: str) -> Array:
    if x.size != 1:
        raise ValueError(f"{slot} must hold one number, but is {describe(x)}")
    return arrays.converted(x.ravel(), np.float64)


def _center_specs(x: Spec, centers: Spec) -> tuple[Spec, Spec]:
    check_shape("the input", x.shape, (-1, centers.shape[-1]))
    return Spec((x.shape[0], 1)), Spec(centers.shape)


@operator(
    "center_loss",
    "X Label Centers CenterUpdateRate",
    "Loss CentersOut saved",
    infer=_center_specs,
    lod={"Loss": "X"},
    axes=lambda use: by_samples("X Label")(use.only("Loss")),
    spare="SampleCenterDiff",
    native=True,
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
    gaps = x - take_rows(centers, classes)
    if need_update:
        counts = add_up_rows(classes, arrays.full((classes.size, 1), 1, np.float64), cluster_num)
        shares = _one_number(center_update_rate, "alpha") / (1 + take_rows(counts, classes))
        centers = centers + add_up_rows(classes, gaps * shares.astype(x.dtype), cluster_num)
    return 0.5 * line_total(gaps * gaps), centers, gaps


@center_loss.gradient("X")
def center_loss_grad(saved: Array, d_loss: Array) -> Array:
    return saved * d_loss


def _focal_terms(x: Array, label: Array, fg_num: Array, alpha: float) -> tuple[Array, Array]:
    """For each score, +1 if it should be low and -1 if high; and its weight."""
    check_floats(x)
    check_shape("the scores", x.shape, (-1, -1))
    label = _one_a_row(label, x)
    if label.dtype.kind not in "iu" or arrays.checked_integers(label, -1, x.shape[1]) is None:
        raise ValueError(f"each label must be an integer from -1 to {x.shape[1]}")
    if fg_num.size != 1 or fg_num.dtype.kind not in "iu":
        raise ValueError(f"expected one integer, but got {describe(fg_num)}")
    is_positive, one = label == arrays.positions(x.shape[1]) + 1, x.dtype.type(1)
    weights = where(is_positive, alpha, 1 - alpha) * (label != -1)
    weights = weights / np.maximum(_one_number(fg_num, "fg_num"), 1)
    return where(is_positive, -one, one), weights.astype(x.dtype)


@operator("sigmoid_focal_loss", "X Label FgNum", axes=row_by_row("X Label"), native=True)
def sigmoid_focal_loss(
    x: Array, label: Array, fg_num: Array, *, gamma: float = 2.0, alpha: float = 0.25
) -> Array:
    signs, weights = _focal_terms(x, label, fg_num, alpha)
    return weights * power(sigmoid(signs * x), gamma) * softplus(signs * x)


@sigmoid_focal_loss.gradient("X")
def sigmoid_focal_loss_grad(
    x: Array, label: Array, fg_num: Array, d_out: Array, *, gamma: float, alpha: float
) -> Array:
    signs, weights = _focal_terms(x, label, fg_num, alpha)
    miss = sigmoid(signs * x)
    slopes = power(miss, gamma) * (gamma * (1 - miss) * softplus(signs * x) + miss)
    return d_out * signs * weights * slopes


def _teacher_terms(x: Array, label: Array) -> tuple[Array, Array]:
    """How many cross-entropies each row has, and the sum of their targets."""
    check_floats(x, label)
    check_shape("the input", x.shape, (-1, 1))
    label = _one_a_row(label, x)
    return 1 + indicator(label >= 0, x), where(label < 0, indicator(label >= -1, x), label)


@operator(
    "teacher_student_sigmoid_loss", "X Label", "Y", lod="X", axes=row_by_row("X Label"), native=True
)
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
    is_inside = both(soft_max_lower_bound < x, x < soft_max_up_bound)
    return d_y * is_inside * (count * sigmoid(x) - target)
