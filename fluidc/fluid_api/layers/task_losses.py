"""Losses for metric learning, segmentation, rare classes and distillation."""

from typing import Any

from fluidc.fluid_api.layers.activations import square
from fluidc.fluid_api.layers.builder import Layer, check_variable, emit
from fluidc.fluid_api.layers.creation import cast
from fluidc.fluid_api.layers.dense import matmul
from fluidc.fluid_api.layers.elementwise import equal
from fluidc.fluid_api.layers.integers import integer
from fluidc.fluid_api.layers.lookups import one_hot
from fluidc.fluid_api.layers.losses import softmax_with_cross_entropy
from fluidc.fluid_api.layers.reductions import reduce_mean, reduce_sum
from fluidc.fluid_api.layers.shaping import reshape
from fluidc.fluid_api.params.state import state_variable
from fluidc.fluid_api.programs import unique_name
from fluidc.fluid_api.programs.variable import Variable

__all__ = [
    "center_loss",
    "dice_loss",
    "npair_loss",
    "sigmoid_focal_loss",
    "teacher_student_sigmoid_loss",
]


def center_loss(
    input: Variable,
    label: Variable,
    num_classes: int,
    alpha: float | Variable,
    param_attr: Any,
    update_center: bool = True,
) -> Variable:
    """`sum((x - center[label]) ** 2) / 2` for each row `x`, with a running center for each class.

    The centers get no gradient. With `update_center`, each run moves one by
    `alpha * sum(x - center) / (1 + count)` over the rows of its class.

    Args:
        input: `[N, D]` floats.
        label: `[N, 1]` or `[N]` integer classes.
        num_classes: The number of centers.
        alpha: The centers' rate, a number or a `[1]` variable.
        param_attr: For the centers, `[num_classes, D]`.
        update_center: Whether a run moves the centers.

    Returns:
        `[N, 1]`, from the centers as they were before the run.
    """
    layer, classes = Layer("center_loss"), integer(num_classes, "num_classes", "center_loss")
    width = check_variable(input, "input", "center_loss").shape[-1]
    centers = layer.parameter(param_attr, [classes, width], input.dtype)
    centers.stop_gradient = True
    if not isinstance(alpha, Variable):
        # Fluid's checkpoints have one such rate, without a number.
        name = unique_name.generate("centerloss_alpha").removesuffix("_0")
        alpha = state_variable(name, [1], "float32", float(alpha))
    inputs = {"X": input, "Label": label, "Centers": centers, "CenterUpdateRate": alpha}
    attrs = {"cluster_num": classes, "need_update": bool(update_center)}
    return layer.op("center_loss", inputs, attrs, {"CentersOut": centers})[0]


def npair_loss(
    anchor: Variable, positive: Variable, labels: Variable, l2_reg: float = 0.002
) -> Variable:
    """How badly each anchor picks the positives of its class by dot product.

    It is the mean softmax cross-entropy of `anchor @ positive.T`, against targets that are uniform
    over the positives with the anchor's label.

    Args:
        anchor, positive: `[N, D]` floats.
        labels: `[N]` or `[N, 1]`, the class of each pair of rows.
        l2_reg: The loss gains `l2_reg / 4` times the mean squared length of the anchors, and of the
            positives.

    Returns:
        `[1]`.
    """
    for argument, value in ("anchor", anchor), ("positive", positive), ("labels", labels):
        check_variable(value, argument, "npair_loss")
    is_same = cast(equal(reshape(labels, [-1, 1]), reshape(labels, [1, -1])), anchor.dtype)
    is_same.stop_gradient = True
    targets = is_same / reduce_sum(is_same, 1, keep_dim=True)
    scores = matmul(anchor, positive, transpose_y=True)
    costs: Any = softmax_with_cross_entropy(scores, targets, soft_label=True)
    first, second = (reduce_mean(reduce_sum(square(x), 1)) for x in (anchor, positive))
    return (first + second) * (0.25 * l2_reg) + reduce_mean(costs)


def dice_loss(
    input: Variable, label: Variable, epsilon: float = 1e-5, name: str | None = None
) -> Variable:
    """The batch's mean of `1 - 2 * sum(p * y) / (sum(p) + sum(y) + epsilon)`.

    The sums are over all axes but the first.

    Args:
        input: `p`, probabilities `[N, ..., C]`.
        label: Integer classes `[N, ..., 1]`, whose one-hot code is `y`.
        epsilon: Added to the denominator.

    Returns:
        `[1]`.
    """
    shape = check_variable(input, "input", "dice_loss").shape
    truth, axes = one_hot(label, shape[-1]), list(range(1, len(shape)))
    truth = truth if truth.dtype == input.dtype else cast(truth, input.dtype)
    overlap = reduce_sum(input * truth, axes)
    total = reduce_sum(input, axes) + reduce_sum(truth, axes)
    return reduce_mean(1 - overlap * 2 / (total + epsilon), name=name)


def sigmoid_focal_loss(
    x: Variable, label: Variable, fg_num: Variable, gamma: float = 2.0, alpha: float = 0.25
) -> Variable:
    """`-w * (1 - p) ** gamma * log(p) / max(fg_num, 1)` for each score.

    In the column `label - 1`, `p = sigmoid(x)` and `w = alpha`; elsewhere each is 1 minus that.

    Args:
        x: `[N, C]` logits.
        label: `[N, 1]` integers. The classes are 1 to C, 0 is the background, and -1 costs nothing.
        fg_num: An integer `[1]` variable, usually the number of rows that have a class.
        gamma: How strongly easy cases are discounted.
        alpha: The weight of a positive.

    Returns:
        `[N, C]`.
    """
    inputs = {"X": x, "Label": label, "FgNum": fg_num}
    return emit("sigmoid_focal_loss", inputs, gamma=float(gamma), alpha=float(alpha))


def teacher_student_sigmoid_loss(
    input: Variable,
    label: Variable,
    soft_max_up_bound: float = 15.0,
    soft_max_lower_bound: float = -15.0,
) -> Variable:
    """The sigmoid cross-entropy of a logit with a click, plus that with a teacher's score.

    Args:
        input: `[N, 1]` logits.
        label: `[N, 1]` floats. With a click of 0 or 1, each is `click + score` for a score in
            `[0, 1)`, or `click - 2` without a teacher.
        soft_max_up_bound, soft_max_lower_bound: A logit outside these gets no gradient. They do not
            change the loss.

    Returns:
        `[N, 1]`.
    """
    return emit(
        "teacher_student_sigmoid_loss",
        {"X": input, "Label": label},
        soft_max_up_bound=float(soft_max_up_bound),
        soft_max_lower_bound=float(soft_max_lower_bound),
    )
