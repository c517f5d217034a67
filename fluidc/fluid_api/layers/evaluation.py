"""Metrics that are computed inside a program."""

from fluidc.errors import UnsupportedError
from fluidc.fluid_api.layers.builder import Layer
from fluidc.fluid_api.layers.creation import create_global_var
from fluidc.fluid_api.layers.integers import integer
from fluidc.fluid_api.layers.reductions import topk as top_classes
from fluidc.fluid_api.programs.variable import Variable
from fluidc.graph_compiler.ops.nn.evaluation import histogram_shape

__all__ = ["accuracy", "auc"]


def accuracy(
    input: Variable,
    label: Variable,
    k: int = 1,
    correct: Variable | None = None,
    total: Variable | None = None,
) -> Variable:
    """The share of the batch's rows whose label is among their `k` highest scores.

    Args:
        input: `[N, C]` probabilities or logits. A tie goes to the lower class.
        label: `[N, 1]` integers, none of them negative; `[N]` is refused.
        k: How many of the best classes count, from 1 to `C`.
        correct, total: Variables that, if given, receive the number of right rows and `N`, each as
            int32 `[1]`.

    Returns:
        A float32 `[1]`.

    Example:
        >>> scores, label = fluid.data("scores", [-1, 2]), fluid.data("label", [-1, 1], "int64")
        >>> share = layers.accuracy(scores, label)
        >>> run(share, scores=[[0.1, 0.9], [0.8, 0.2]], label=[[1], [1]]).tolist()
        [0.5]
    """
    layer = Layer("accuracy")
    scores, classes = top_classes(input, k)
    inputs = {"Out": scores, "Indices": classes, "Label": label}
    return layer.op("accuracy", inputs, outputs={"Correct": correct, "Total": total})[0]


def auc(
    input: Variable,
    label: Variable,
    curve: str = "ROC",
    num_thresholds: int = 4095,
    topk: int = 1,
    slide_steps: int = 1,
) -> tuple[Variable, Variable, list[Variable]]:
    """The area under the ROC curve of a binary classifier, from histograms that runs add to.

    The histograms are persistable int64 variables; set them to zero to start again. An area is 0
    until both classes have been seen.

    Args:
        input: `[N, 1]` or `[N, 2]` floats, whose last column is the probability of the class 1. One
            outside `[0, 1]` is an error.
        label: `[N, 1]` or `[N]`, each 0 or 1.
        curve: Any but `"ROC"` is refused.
        num_thresholds: A probability `p` is counted in the bin `int(p * num_thresholds)`.
        topk: Any but 1 is refused.
        slide_steps: How many of the latest runs the second area covers; 0 for all.

    Returns:
        The area over all runs so far and the area over the last `slide_steps` runs, each a float64
        `[1]`; and a list of the histograms, which are the recent positives and negatives, then all
        positives and negatives.
    """
    if curve != "ROC" or topk != 1:
        raise UnsupportedError("auc: only curve='ROC' and topk=1 are supported")
    layer, histograms = Layer("auc"), []
    overall, recent = layer.variable(), layer.variable()
    num_thresholds = integer(num_thresholds, "num_thresholds", "auc")
    for area, steps in (recent, integer(slide_steps, "slide_steps", "auc")), (overall, 0):
        shape = histogram_shape(num_thresholds, steps)
        positives, negatives = (create_global_var(shape, 0, "int64", True) for _ in range(2))
        layer.op(
            "auc",
            {"Predict": input, "Label": label, "StatPos": positives, "StatNeg": negatives},
            {"curve": curve, "num_thresholds": num_thresholds, "slide_steps": steps},
            {"AUC": area, "StatPosOut": positives, "StatNegOut": negatives},
        )
        histograms += [positives, negatives]
    return overall, recent, histograms
