"""Losses. Unless one says otherwise, it gives a cost per row and leaves the averaging to you."""

from typing import Any

from fluidc.fluid_api.layers.broadcasts import pairing_axis
from fluidc.fluid_api.layers.builder import Layer, check_variable, emit
from fluidc.fluid_api.layers.integers import integer
from fluidc.fluid_api.layers.promotion import promoted
from fluidc.fluid_api.layers.reductions import reduce_mean
from fluidc.fluid_api.programs.variable import Variable
from fluidc.graph_compiler.dtypes import VarType, as_var_type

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
    """`-log(input[label])` for each row of probabilities.

    PyTorch's function of this name takes logits; for those, use `softmax_with_cross_entropy`. A
    probability of 0 costs 1e20.

    Args:
        input: `[..., C]` probabilities.
        label: Integer classes, `[..., 1]` or `[...]`; with `soft_label`, floats like `input`.
        soft_label: Compute `-sum(label * log(input))` instead.
        ignore_index: A class that costs 0. It has no effect with `soft_label`.

    Returns:
        `[..., 1]`, or `[...]` for such a label, with the input's LoD. It is not averaged.

    Example:
        >>> p, y = fluid.data("p", [-1, 2]), fluid.data("y", [-1, 1], "int64")
        >>> cost = layers.cross_entropy(p, y)
        >>> np.exp(-run(cost, p=np.float32([[0.25, 0.75]]), y=np.array([[1]]))).round(2).tolist()
        [[0.75]]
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
    """`-log(softmax(logits, axis)[label])`, as PyTorch's `cross_entropy` without a reduction.

    Args:
        logits: `[..., C]` floats.
        label: Integer classes, shaped like `logits` but with a size of 1 along `axis`, which may be
            left out if it is the last. With `soft_label`, floats like `logits`.
        soft_label: Compute `-sum(label * log(softmax(logits)))` instead.
        ignore_index: A class that costs 0 and gives no gradient. It has no effect with
            `soft_label`.
        numeric_stable_mode: A hint without effect: it is always stable.
        return_softmax: Return `(loss, softmax)`.
        axis: The axis of the classes.

    Returns:
        The loss, with the LoD of `logits` and a size of 1 along `axis`, unless the label has no
        such axis.

    Example:
        >>> x, y = fluid.data("x", [-1, 4]), fluid.data("y", [-1, 1], "int64")
        >>> cost = layers.softmax_with_cross_entropy(x, y)
        >>> run(cost, x=np.zeros((2, 4), "float32"), y=np.array([[3], [-100]])).round(3)
        array([[1.386],
               [0.   ]], dtype=float32)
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
    """`(input - label) ** 2`, element by element.

    Args:
        input, label: Floats of one shape, or one of them integers. They broadcast, but each row is
            compared with its own label, also between `[N, 1]` and `[N]`.

    Returns:
        Their shape, with the input's LoD.
    """
    layer = Layer("square_error_cost")
    check_variable(input, "input", layer.kind)
    axis = pairing_axis(layer.kind, input, check_variable(label, "label", layer.kind))
    input, label = promoted(layer, input, label)
    difference = layer.op("elementwise_sub", {"X": input, "Y": label}, {"axis": axis})
    return layer.op("square", {"X": difference})


def mse_loss(input: Variable, label: Variable) -> Variable:
    """`mean((input - label) ** 2)` over all elements.

    Args:
        input, label: Floats of one shape, or one of them integers. They broadcast, but each row is
            compared with its own label, also between `[N, 1]` and `[N]`.

    Returns:
        `[1]`.

    Example:
        >>> x, y = fluid.data("x", [-1, 1]), fluid.data("y", [-1, 1])
        >>> run(layers.mse_loss(x, y), x=np.float32([[1], [2]]), y=np.float32([[0], [5]])).tolist()
        [5.0]
    """
    return reduce_mean(square_error_cost(input, label))


def huber_loss(input: Variable, label: Variable, delta: float) -> Variable:
    """With `r = abs(input - label)`: `r ** 2 / 2` up to `delta`, then `delta * (r - delta / 2)`.

    Args:
        input, label: Floats of one shape. Both get gradients.
        delta: Where the cost turns from quadratic to linear.

    Returns:
        A cost for each element.
    """
    return emit("huber_loss", {"X": input, "Y": label}, delta=float(delta))


def smooth_l1(
    x: Variable,
    y: Variable,
    inside_weight: Variable | None = None,
    outside_weight: Variable | None = None,
    sigma: float | None = None,
) -> Variable:
    """Each row's sum of a cost that is quadratic near 0 and linear beyond `1 / sigma ** 2`.

    Before the sum, an element costs::

        r = abs(inside_weight * (x - y))
        outside_weight * ((sigma * r) ** 2 / 2 if r < sigma ** -2 else r - sigma ** -2 / 2)

    Args:
        x, y: `[N, ...]` floats of one shape. Both get gradients.
        inside_weight, outside_weight: Variables of that shape. By default 1.
        sigma: A number other than 0. By default 1.

    Returns:
        `[N, 1]`.
    """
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

    Args:
        x: Logits of any shape.
        label: Floats from 0 to 1, with the shape and dtype of `x`.
        ignore_index: A label that costs 0. It is compared with each label's integer part.
        normalize: Divide each cost by the number of labels that are not ignored.

    Returns:
        The shape and LoD of `x`.
    """
    kind = "sigmoid_cross_entropy_with_logits"
    ignore_index = integer(ignore_index, "ignore_index", kind)
    inputs = {"X": x, "Label": label}
    return emit(kind, inputs, name, ignore_index=ignore_index, normalize=bool(normalize))


def log_loss(
    input: Variable, label: Variable, epsilon: float = 1e-4, name: str | None = None
) -> Variable:
    """`-label * log(input + epsilon) - (1 - label) * log(1 - input + epsilon)`.

    Args:
        input: Probabilities of any shape, usually `[N, 1]`.
        label: Floats from 0 to 1, with the input's shape and dtype.
        epsilon: Keeps the logarithms finite.

    Returns:
        A cost for each element.
    """
    return emit("log_loss", {"Predicted": input, "Labels": label}, name, epsilon=float(epsilon))


def kldiv_loss(
    x: Variable, target: Variable, reduction: str = "mean", name: str | None = None
) -> Variable:
    """The Kullback-Leibler divergence, from the terms `target * (log(target) - x)`.

    Args:
        x: Log-probabilities, `[N, ...]`.
        target: Probabilities of that shape, which get no gradient. A term is 0 where `target <= 0`.
        reduction: `"none"`, `"sum"`, `"mean"` over all elements, or `"batchmean"` for the sum over
            N.

    Returns:
        `[1]`, or with `"none"` the shape of `x`.
    """
    return emit("kldiv_loss", {"X": x, "Target": target}, name, reduction=reduction)


def bpr_loss(input: Variable, label: Variable, name: str | None = None) -> Variable:
    """The mean of `-log(sigmoid(input[label] - input[c]))` over the other classes `c`.

    This is the loss of Bayesian personalized ranking.

    Args:
        input: `[..., C]` scores, for at least two classes.
        label: `[..., 1]` integer classes.

    Returns:
        `[..., 1]`, with the input's LoD.
    """
    return emit("bpr_loss", {"X": input, "Label": label}, name)


def rank_loss(
    label: Variable, left: Variable, right: Variable, name: str | None = None
) -> Variable:
    """RankNet's cost of a pair, `log(1 + exp(d)) - label * d` with `d = left - right`.

    Args:
        label: `[N, 1]` floats: 1 if `left` should come first, 0 if `right` should, 0.5 for a tie.
        left, right: `[N, 1]` scores. Any of the three may be `[N]` instead.

    Returns:
        The shape of `label`.
    """
    return emit("rank_loss", {"Label": label, "Left": left, "Right": right}, name)


def margin_rank_loss(
    label: Variable, left: Variable, right: Variable, margin: float = 0.1, name: str | None = None
) -> Variable:
    """`max(0, margin - label * (left - right))` for each pair.

    Args:
        label: Floats, usually `[N, 1]`: 1 if `left` should be the larger, and -1 if `right` should.
        left, right: Scores with the shape of `label`.
        margin: The lead from which a pair costs nothing.

    Returns:
        The shape of `label`.
    """
    inputs = {"Label": label, "X1": left, "X2": right}
    return emit("margin_rank_loss", inputs, name, margin=float(margin))


def label_smooth(
    label: Variable,
    prior_dist: Variable | None = None,
    epsilon: float = 0.1,
    dtype: Any = "float32",
    name: str | None = None,
) -> Variable:
    """`(1 - epsilon) * label + epsilon * prior_dist`, for a loss with `soft_label=True`.

    No gradient passes through, and as in Fluid, `label` has its `stop_gradient` set.

    Args:
        label: `[..., C]` floats, such as a result of `one_hot`.
        prior_dist: A `[1, C]` variable. By default uniform.
        epsilon: The prior's share, from 0 to 1.
        dtype: Converts nothing. Any but the default and that of `label` is refused.

    Returns:
        The shape and dtype of `label`.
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
