"""Losses for very many classes, which look at a few of them for each example."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fluidc.errors import UnsupportedError
from fluidc.fluid_api.layers.builder import Layer, check_variable, temporary
from fluidc.fluid_api.layers.integers import integer
from fluidc.fluid_api.params.initializer import NumpyArrayInitializer
from fluidc.fluid_api.params.param_attr import ParamAttr
from fluidc.fluid_api.programs.variable import Variable
from fluidc.graph_compiler.ops.nn.sampled_losses import SAMPLERS
from fluidc.graph_compiler.ops.values import Array

__all__ = ["hsigmoid", "nce", "sampled_softmax_with_cross_entropy"]


def sampled_softmax_with_cross_entropy(
    logits: Variable,
    label: Variable,
    num_samples: int,
    num_true: int = 1,
    remove_accidental_hits: bool = True,
    use_customized_samples: bool = False,
    customized_samples: Variable | None = None,
    customized_probabilities: Variable | None = None,
    seed: int = 0,
) -> Variable:
    """Softmax cross-entropy over the true class and `num_samples` drawn ones.

    The drawn classes are distinct, shared by the batch, and log-uniform, so frequent classes should
    come first. Each logit loses the logarithm of its class's chance to be drawn.

    Args:
        logits: `[N, C]` floats.
        label: `[N, 1]` integer classes.
        num_samples: How many classes to draw, from 1 to C.
        num_true: Any but 1 is refused.
        remove_accidental_hits: Leave a drawn class out of the rows whose true class it is.
        use_customized_samples: Take the next two in place of drawing. The three go together.
        customized_samples, customized_probabilities: Integer classes and their chances, each
            `[N, 1 + num_samples]`, with the true class in the first column.
        seed: Any but 0 draws the same classes in every run.

    Returns:
        `[N, 1]`.
    """
    layer = Layer("sample_logits")
    if num_true != 1:
        raise UnsupportedError("sampled_softmax_with_cross_entropy: num_true must be 1")
    customized = {
        "CustomizedSamples": customized_samples,
        "CustomizedProbabilities": customized_probabilities,
    }
    if any((given is None) == bool(use_customized_samples) for given in customized.values()):
        raise ValueError(
            "sampled_softmax_with_cross_entropy: use_customized_samples=True, customized_samples "
            "and customized_probabilities go together"
        )
    attrs = {
        "num_samples": integer(num_samples, "num_samples", layer.kind),
        "use_customized_samples": bool(use_customized_samples),
        "remove_accidental_hits": bool(remove_accidental_hits),
        "seed": integer(seed, "seed", layer.kind),
    }
    inputs = {"Logits": logits, "Labels": label, **customized}
    *_, sampled, positions = layer.op("sample_logits", inputs, attrs)
    inputs = {"Logits": sampled, "Label": positions}
    return layer.op("softmax_with_cross_entropy", inputs, outputs={"Loss": temporary("tmp")})[1]


def _class_parameters(
    layer: Layer, x: Variable, rows: int, param_attr: Any, bias_attr: Any
) -> tuple[Variable, Variable | None]:
    if len(check_variable(x, "input", layer.kind).shape) != 2 or rows < 1:
        raise ValueError(f"{layer.kind}: expected an input [N, D] and more classes, but got {x}")
    weight = layer.parameter(param_attr, [rows, x.shape[1]], x.dtype)
    if bias_attr is False:
        return weight, None
    return weight, layer.parameter(bias_attr, [rows, 1], x.dtype, is_bias=True)


def _alias_tables(distribution: Any, classes: int) -> dict[str, Array]:
    """Walker's tables: a uniform draw `k` stands with probability `kept[k]`, else is `alias[k]`."""
    probabilities = np.array(distribution, np.float64)
    if probabilities.shape != (classes,) or probabilities.min() < 0 or not probabilities.sum() > 0:
        raise ValueError(f"nce: custom_dist must be {classes} probabilities")
    probabilities /= probabilities.sum()
    kept, alias = probabilities * classes, np.full(classes, -1, np.int32)
    short, tall = np.flatnonzero(kept < 1).tolist(), np.flatnonzero(kept >= 1).tolist()
    while short and tall:
        filled = short.pop()
        alias[filled] = donor = tall[-1]
        kept[donor] -= 1 - kept[filled]
        if kept[donor] < 1:
            short.append(tall.pop())
    return {
        "CustomDistProbs": probabilities.astype(np.float32),
        "CustomDistAlias": alias,
        "CustomDistAliasProbs": kept.astype(np.float32),
    }


def nce(
    input: Variable,
    label: Variable,
    num_total_classes: int,
    sample_weight: Variable | None = None,
    param_attr: Any = None,
    bias_attr: Any = None,
    num_neg_samples: int | None = None,
    name: str | None = None,
    sampler: str = "uniform",
    custom_dist: Sequence[float] | None = None,
    seed: int = 0,
    is_sparse: bool = False,
) -> Variable:
    """Noise-contrastive estimation: an output layer and its loss, on a few drawn classes.

    With `o = sigmoid(x @ W[c] + b[c])` and `q = k * P(c)`, a true class costs `-log(o / (o + q))`
    and each of `k` drawn ones `-log(q / (o + q))`. The sum is divided by `k + 1`.

    Args:
        input: `[N, D]` floats.
        label: `[N, T]` integers, the true classes of each row.
        num_total_classes: C.
        sample_weight: `[N, 1]` floats that multiply the rows' costs.
        param_attr: For `W`, `[C, D]`.
        bias_attr: For `b`, `[C, 1]`. False leaves it out.
        num_neg_samples: `k`, the number of draws for each row. By default 10.
        sampler: `P`, which is `"uniform"`, `"log_uniform"` for classes by falling frequency, or
            `"custom_dist"`.
        custom_dist: For that sampler and no other, C weights, which are scaled to sum to 1.
        seed: Any but 0 draws the same classes in every run.
        is_sparse: Give `W` and `b` sparse gradients, of the rows that were read.

    Returns:
        `[N, 1]`.
    """
    layer, classes = Layer("nce", name), integer(num_total_classes, "num_total_classes", "nce")
    drawn = 10 if num_neg_samples is None else integer(num_neg_samples, "num_neg_samples", "nce")
    if drawn < 1:
        raise ValueError(f"nce: num_neg_samples must be positive, but is {drawn}")
    if sampler not in SAMPLERS or (custom_dist is None) == (sampler == "custom_dist"):
        raise ValueError(
            "nce: sampler must be uniform or log_uniform, or else custom_dist with that argument"
        )
    weight, bias = _class_parameters(layer, input, classes, param_attr, bias_attr)
    inputs = {"Input": input, "Label": label, "Weight": weight, "Bias": bias}
    for slot, table in ({} if custom_dist is None else _alias_tables(custom_dist, classes)).items():
        attr = ParamAttr(initializer=NumpyArrayInitializer(table), trainable=False)
        inputs[slot] = layer.parameter(attr, table.shape, table.dtype)
    attrs = {
        "num_total_classes": classes,
        "num_neg_samples": drawn,
        "sampler": SAMPLERS.index(sampler),
        "seed": integer(seed, "seed", "nce"),
        "is_sparse": bool(is_sparse),
    }
    cost = layer.op("nce", {**inputs, "SampleWeight": sample_weight}, attrs)
    return layer.op("scale", {"X": cost}, {"scale": 1 / (drawn + 1)}, {"Out": temporary("tmp")})


def hsigmoid(
    input: Variable,
    label: Variable,
    num_classes: int,
    param_attr: Any = None,
    bias_attr: Any = None,
    name: str | None = None,
    path_table: Variable | None = None,
    path_code: Variable | None = None,
    is_custom: bool = False,
    is_sparse: bool = False,
) -> Variable:
    """Hierarchical sigmoid: the logistic losses of the turns that lead to a label in a tree.

    Each inner node `n` on the path scores `s = x @ W[n] + b[n]`, clipped to 40 either way, and
    costs `log(1 + exp(s)) - turn * s`. As in Fluid, each step by which a path is shorter than the
    longest possible adds a constant `log(2)`.

    Args:
        input: `[N, D]` floats.
        label: `[N, 1]` integer classes. A custom tree does not read them.
        num_classes: The number of leaves of a complete binary tree, which has one inner node fewer.
            With `is_custom`, the number of inner nodes.
        param_attr: For `W`, `[inner nodes, D]`.
        bias_attr: For `b`, `[inner nodes, 1]`. False leaves it out.
        path_table: `[N, L]` integers, the inner nodes on each row's path, padded with -1.
        path_code: `[N, L]` integers, the turn at each of those nodes, 0 or 1.
        is_custom: Use `path_table` and `path_code`. The three go together.
        is_sparse: Give `W` and `b` sparse gradients. On the complete tree it has no effect.

    Returns:
        `[N, 1]`.
    """
    layer, classes = (
        Layer("hierarchical_sigmoid", name),
        integer(num_classes, "num_classes", "hsigmoid"),
    )
    paths = {"PathTable": path_table, "PathCode": path_code}
    if any((given is None) == bool(is_custom) for given in paths.values()):
        raise ValueError("hsigmoid: is_custom=True, path_table and path_code go together")
    nodes = classes if is_custom else classes - 1
    weight, bias = _class_parameters(layer, input, nodes, param_attr, bias_attr)
    inputs = {"X": input, "W": weight, "Label": label, "Bias": bias, **paths}
    # Paddle's operator has a sparse gradient for custom trees only.
    attrs = {"num_classes": classes, "is_sparse": bool(is_sparse and is_custom)}
    return layer.op("hierarchical_sigmoid", inputs, attrs)
