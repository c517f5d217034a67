"""Metrics that are computed inside a program."""

from fluidc.errors import UnsupportedError
from fluidc.graph.variable import Variable
from fluidc.layers.builder import Layer
from fluidc.layers.creation import create_global_var
from fluidc.layers.integers import integer
from fluidc.layers.reductions import topk as top_classes
from fluidc.ops.nn.evaluation import histogram_shape

__all__ = ["accuracy", "auc"]


def accuracy(
    input: Variable,
    label: Variable,
    k: int = 1,
    correct: Variable | None = None,
    total: Variable | None = None,
) -> Variable:
    """The share of rows of `[N, C]` whose label, `[N, 1]`, is among their `k` highest scores.

    `correct` and `total`, if given, receive the two counts as int32.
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
    """The area under the ROC curve, for probabilities of the class 1 in the last column of `input`.

    Gives the area over all runs so far, the area over the last `slide_steps` runs, and the
    histograms behind them: recent positives and negatives, then all positives and negatives.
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
