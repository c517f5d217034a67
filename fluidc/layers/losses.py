"""Losses. Unless one says otherwise, it gives a cost per row and leaves the averaging to you."""

from fluidc.graph.variable import Variable
from fluidc.layers.builder import Layer, emit
from fluidc.layers.integers import integer

__all__ = ["cross_entropy", "softmax_with_cross_entropy", "square_error_cost"]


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
    return layer.op("square", {"X": difference})
