"""Losses. Unless one says otherwise, it gives a cost per row and leaves the averaging to you."""

from typing import Any

from fluidc.graph.dtypes import VarType, as_var_type
from fluidc.graph.variable import Variable
from fluidc.layers.broadcasts import warn_if_label_crosses
from fluidc.layers.builder import Layer, check_variable, emit
from fluidc.layers.integers import integer
from fluidc.layers.reductions import reduce_mean

__all__ = [
    "bpr_loss",
    "cross_entropy",
    "huber_loss",
    "kldiv_loss",
    "label_smooth",
    "log_loss",
    "margin_rank_loss",
    "mse_loss",
    "rank_loss",
    "sigmoid_cross_entropy_with_logits",
    "smooth_l1",
    "softmax_with_cross_entropy",
    "square_error_cost",
]


def cross_entropy(
    input: Variable, label: Variable, soft_label: bool = False, ignore_index: int = -100
) -> Variable:
    """`-log(input[label])` for probabilities `[..., C]` and classes `[..., 1]`: `[..., 1]`.

    The class `ignore_index` costs 0. With `soft_label`, it is `-sum(label * log(input))`.
    """
    inputs = {"X": input, "Label": label}
    ignore_index = integer(ignore_index, "ignore_index", "cross_entropy")
    if soft_label:
        return emit("cross_entropy", inputs, soft_label=True, ignore_index=ignore_index)
    return emit("cross_entropy2", inputs, ignore_index=ignore_index)


def softmax_with_cross_entropy(
    logits: Variable,
    label: Variable,
    soft_label: bool = False,
    ignore_index: int = -100,
    numeric_stable_mode: bool = True,
    return_softmax: bool = False,
    axis: int = -1,
) -> Variable | tuple[Variable, Variable]:
    """`cross_entropy(softmax(logits, axis), label)` in one step, which is always stable.

    The loss has a size of 1 along `axis`. With `return_softmax`, the result is `(loss, softmax)`.
    """
    kind = "softmax_with_cross_entropy"
    softmax, loss = emit(
        kind,
        {"Logits": logits, "Label": label},
        soft_label=bool(soft_label),
        ignore_index=integer(ignore_index, "ignore_index", kind),
        numeric_stable_mode=bool(numeric_stable_mode),
        axis=integer(axis, "axis", kind),
    )
    return (loss, softmax) if return_softmax else loss


def square_error_cost(input: Variable, label: Variable) -> Variable:
    """`(input - label) ** 2`, element by element."""
    layer = Layer("square_error_cost")
    difference = layer.op("elementwise_sub", {"X": input, "Y": label}, {"axis": -1})
    warn_if_label_crosses("squared error", input, label)
    return layer.op("square", {"X": difference})


def mse_loss(input: Variable, label: Variable) -> Variable:
    """`mean((input - label) ** 2)`, as `[1]`."""
    return reduce_mean(square_error_cost(input, label))


def huber_loss(input: Variable, label: Variable, delta: float) -> Variable:
    """With `r = |input - label|`: `r ** 2 / 2` up to `delta`, then `delta * (r - delta / 2)`."""
    return emit("huber_loss", {"X": input, "Y": label}, delta=float(delta))


def smooth_l1(
    x: Variable,
    y: Variable,
    inside_weight: Variable | None = None,
    outside_weight: Variable | None = None,
    sigma: float | None = None,
) -> Variable:
    """Each row's sum of `outside * sigma ** 2 * huber(inside * (x - y), sigma ** -2)`: `[N, 1]`."""
    inputs = {"X": x, "Y": y, "InsideWeight": inside_weight, "OutsideWeight": outside_weight}
    return emit("smooth_l1_loss", inputs, sigma=1.0 if sigma is None else float(sigma))


def sigmoid_cross_entropy_with_logits(
    x: Variable,
    label: Variable,
    ignore_index: int = -100,
    name: str | None = None,
    normalize: bool = False,
) -> Variable:
    """`-label * log(p) - (1 - label) * log(1 - p)` with `p = sigmoid(x)`, element by element.

    The label `ignore_index` costs 0, and `normalize` divides by the number of other labels.
    """
    kind = "sigmoid_cross_entropy_with_logits"
    ignore_index = integer(ignore_index, "ignore_index", kind)
    inputs = {"X": x, "Label": label}
    return emit(kind, inputs, name, ignore_index=ignore_index, normalize=bool(normalize))


def log_loss(
    input: Variable, label: Variable, epsilon: float = 1e-4, name: str | None = None
) -> Variable:
    """`-label * log(input + epsilon) - (1 - label) * log(1 - input + epsilon)`."""
    return emit("log_loss", {"Predicted": input, "Labels": label}, name, epsilon=float(epsilon))


def kldiv_loss(
    x: Variable, target: Variable, reduction: str = "mean", name: str | None = None
) -> Variable:
    """`target * (log(target) - x)`, reduced by `none`, `sum`, `mean` or `batchmean`."""
    return emit("kldiv_loss", {"X": x, "Target": target}, name, reduction=reduction)


def bpr_loss(input: Variable, label: Variable, name: str | None = None) -> Variable:
    """The mean of `-log(sigmoid(input[label] - input[c]))` over the other classes `c`."""
    return emit("bpr_loss", {"X": input, "Label": label}, name)


def rank_loss(
    label: Variable, left: Variable, right: Variable, name: str | None = None
) -> Variable:
    """`log(1 + exp(d)) - label * d` with `d = left - right`; a label of 1 puts `left` first."""
    return emit("rank_loss", {"Label": label, "Left": left, "Right": right}, name)


def margin_rank_loss(
    label: Variable, left: Variable, right: Variable, margin: float = 0.1, name: str | None = None
) -> Variable:
    """`max(0, margin - label * (left - right))`, for labels of 1 and -1."""
    inputs = {"Label": label, "X1": left, "X2": right}
    return emit("margin_rank_loss", inputs, name, margin=float(margin))


def label_smooth(
    label: Variable,
    prior_dist: Variable | None = None,
    epsilon: float = 0.1,
    dtype: Any = "float32",
    name: str | None = None,
) -> Variable:
    """`(1 - epsilon) * label + epsilon * prior_dist`, in the dtype of `label`.

    The prior is `[1, C]`, and uniform by default. No gradient passes through, and as in Fluid,
    `label` has its `stop_gradient` set.
    """
    if not 0 <= epsilon <= 1:
        raise ValueError(f"label_smooth: epsilon must be in [0, 1], but is {epsilon}")
    if as_var_type(dtype) not in (
        VarType.FP32,
        check_variable(label, "label", "label_smooth").dtype,
    ):
        raise ValueError(f"label_smooth: dtype must be that of {label}, but is {dtype}")
    label.stop_gradient = True
    return emit("label_smooth", {"X": label, "PriorDist": prior_dist}, name, epsilon=float(epsilon))
