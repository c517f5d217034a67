"""Losses over many classes that look at a few of them: sampled ones, or a path through a tree."""

import math
from typing import Any

import numpy as np

from fluidc.graph_compiler.ops.algebra.axes import line_total, running_total
from fluidc.graph_compiler.ops.algebra.moves import checked_indices
from fluidc.graph_compiler.ops.algebra.pointwise import (
    both,
    clip,
    expm1,
    indicator,
    log,
    log1p,
    sigmoid,
    softplus,
    where,
)
from fluidc.graph_compiler.ops.axis_rules import by_samples, row_by_row
from fluidc.graph_compiler.ops.nn.lookups import table_gradient
from fluidc.graph_compiler.ops.registry import Spec, Wanted, operator
from fluidc.graph_compiler.ops.sizes import check_floats, check_shape
from fluidc.graph_compiler.ops.values import Array, Shape
from fluidc.runtime import arrays, products
from fluidc.runtime.keys import generator, key_for, uniform
from fluidc.runtime.sequences import as_rows
from fluidc.runtime.tables import gather_rows, sum_rows

SAMPLERS = ("uniform", "log_uniform", "custom_dist")
# What a sampled class loses if it is a true one too.
_ACCIDENTAL_HIT = 1e20
# As in Fluid, scores stop at these sizes, so that an infinite one has a finite cost.
_LARGEST_SAMPLED_LOGIT = 1e20
_LARGEST_NODE_SCORE = 40

# The rows of the weight that each example read, and the slope of its cost in their scores.
Slopes = tuple[Array, Array]


def _uniform_classes(draws: Array, classes: int) -> Array:
    """For draws from [0, 1)."""
    return np.minimum((draws * classes).astype(np.int64), classes - 1)


def _log_uniform_classes(draws: Array, classes: int) -> Array:
    return np.minimum(expm1(draws * math.log(classes + 1)).astype(np.int64), classes - 1)


def _log_uniform_probability(ids: Array, classes: int) -> Array:
    return log1p(1 / (ids.astype(np.float64) + 1)) / math.log(classes + 1)


def _distinct_draws(rng: "np.random.Generator", classes: int, count: int) -> tuple[Array, int]:
    """The first `count` distinct log-uniform classes, and how many draws it took to find them."""
    if not 0 < count <= classes:
        raise ValueError(f"cannot sample {count} distinct classes out of {classes}")
    draws = first = np.zeros(0, np.int64)
    while len(first) < count:
        draws = np.append(draws, _log_uniform_classes(rng.random(len(draws) + 2 * count), classes))
        first = np.sort(np.unique(draws, return_index=True)[1])[:count]
    return draws[first], int(first[-1]) + 1


def _sample_logits_specs(logits: Spec, labels: Spec, *, num_samples: int) -> tuple[Spec, ...]:
    check_shape("the logits", logits.shape, (-1, -1))
    check_shape("the label", labels.shape, (-1, -1))
    shape = (logits.shape[0], labels.shape[1] + num_samples)
    return Spec(shape, "int64"), Spec(shape), Spec(shape), Spec(labels.shape, "int64")


@operator(
    "sample_logits",
    "Logits Labels CustomizedSamples? CustomizedProbabilities?",
    "Samples Probabilities SampledLogits SampledLabels",
    infer=_sample_logits_specs,
    axes=by_samples("Logits Labels CustomizedSamples CustomizedProbabilities"),
    spare="LogitsDim LabelsDim",
)
def sample_logits(
    logits: Array,
    labels: Array,
    customized_samples: Array | None,
    customized_probabilities: Array | None,
    entropy: int,
    *,
    num_samples: int,
    use_customized_samples: bool = False,
    remove_accidental_hits: bool = True,
    seed: int = 0,
) -> tuple[Array, ...]:
    """The logits of each row's true classes and then of sampled ones, less `log(probability)`."""
    check_floats(logits, customized_probabilities)
    check_shape("the logits", logits.shape, (-1, -1))
    check_shape("the label", labels.shape, (len(logits), -1))
    (batch, classes), true = logits.shape, labels.shape[1]
    if use_customized_samples:
        if customized_samples is None or customized_probabilities is None:
            raise ValueError("customized samples and their probabilities must both be given")
        for given in (customized_samples, customized_probabilities):
            check_shape("what is customized", given.shape, (batch, true + num_samples))
        samples = checked_indices(customized_samples, classes, "sample")
        expected = customized_probabilities
    else:
        drawn, tries = _distinct_draws(generator(entropy, seed), classes, num_samples)
        labels = checked_indices(labels, classes, "label")
        samples = np.concatenate([labels, np.broadcast_to(drawn, (batch, num_samples))], 1)
        once = _log_uniform_probability(samples, classes)
        expected = once * tries if tries == num_samples else 1 - (1 - once) ** tries
        expected = expected.astype(logits.dtype)
    sampled = np.take_along_axis(logits, samples, 1) - np.log(expected)
    sampled = sampled.clip(-_LARGEST_SAMPLED_LOGIT, _LARGEST_SAMPLED_LOGIT)
    if remove_accidental_hits:
        hits = (samples[:, true:, None] == samples[:, None, :true]).any(2)
        sampled[:, true:][hits] -= _ACCIDENTAL_HIT
    return samples, expected, sampled, np.tile(np.arange(true, dtype=np.int64), (batch, 1))


@sample_logits.gradient("Logits")
def sample_logits_grad(logits_shape: Shape, samples: Array, d_sampled_logits: Array) -> Array:
    batch, classes = logits_shape
    places = samples + np.arange(batch)[:, None] * classes
    return sum_rows(places, d_sampled_logits, batch * classes).reshape(logits_shape)


def _scores(x: Array, weight: Array, bias: Array | None, ids: Array) -> Array:
    """`x[i] . weight[ids[i, j]] + bias[ids[i, j]]`."""
    check_floats(x, weight, bias)
    check_shape("the weight", weight.shape, (-1, -1))
    check_shape("the input", x.shape, (ids.shape[0], weight.shape[1]))
    scores = products.batched_product(gather_rows(weight, ids), x[:, :, None])[:, :, 0]
    return scores if bias is None else scores + gather_rows(bias.reshape(weight.shape[:1]), ids)


def _scores_grad(
    x: Array,
    weight: Array,
    bias_shape: Shape,
    ids: Array,
    d_scores: Array,
    wanted: Wanted,
) -> tuple[Any, ...]:
    d_x = d_weight = d_bias = None
    if wanted[0]:
        d_x = products.batched_product(d_scores[:, None], gather_rows(weight, ids))[:, 0]
    if wanted[1]:
        d_weight = table_gradient(weight.shape, ids, d_scores[:, :, None] * x[:, None])
    if wanted[2]:
        d_bias = table_gradient(bias_shape, ids, d_scores)
    return d_x, d_weight, d_bias


@operator(
    "nce",
    "Input Label Weight Bias? SampleWeight? "
    "CustomDistProbs? CustomDistAlias? CustomDistAliasProbs?",
    "Cost saved",
    infer=lambda input: Spec((input.shape[0], 1)),
    axes=by_samples("Input Label SampleWeight"),
    spare="SampleLogits SampleLabels",
    native=True,
)
def nce(
    input: Array,
    label: Array,
    weight: Array,
    bias: Array | None,
    sample_weight: Array | None,
    custom_dist_probs: Array | None,
    custom_dist_alias: Array | None,
    custom_dist_alias_probs: Array | None,
    entropy: int,
    *,
    num_total_classes: int,
    num_neg_samples: int = 10,
    sampler: int = 0,
    seed: int = 0,
    is_sparse: bool = False,
) -> tuple[Array, Slopes]:
    classes, batch = num_total_classes, label.shape[0]
    check_shape("the weight", weight.shape, (classes, -1))
    check_floats(input, sample_weight)
    true = checked_indices(as_rows(label), classes, "label")
    # The alias method takes a second draw for each sample.
    shape = 2 if SAMPLERS[sampler] == "custom_dist" else 1, batch, num_neg_samples
    draws = uniform(key_for(entropy, seed), math.prod(shape), 0, 1).reshape(shape)
    if SAMPLERS[sampler] == "uniform":
        ids = arrays.concatenate([true, _uniform_classes(draws[0], classes)], 1)
        probability = np.array([1 / classes])
    elif SAMPLERS[sampler] == "log_uniform":
        ids = arrays.concatenate([true, _log_uniform_classes(draws[0], classes)], 1)
        probability = _log_uniform_probability(ids, classes)
    else:
        if (
            custom_dist_probs is None
            or custom_dist_alias is None
            or custom_dist_alias_probs is None
        ):
            raise ValueError("the sampler custom_dist needs its probabilities and alias tables")
        drawn = _uniform_classes(draws[0], classes)
        aliases = gather_rows(custom_dist_alias, drawn)
        is_aliased = both(draws[1] >= gather_rows(custom_dist_alias_probs, drawn), aliases >= 0)
        ids = arrays.concatenate([true, where(is_aliased, aliases, drawn)], 1)
        probability = gather_rows(custom_dist_probs, ids)
    scores = _scores(input, weight, bias, ids)
    # The log-odds of noise against data; as in Fluid, the model's probability is a sigmoid.
    odds = log(probability * num_neg_samples).astype(scores.dtype) + softplus(-scores)
    sign = 2 * indicator(arrays.positions(ids.shape[1]) < true.shape[1], scores) - 1
    factor = 1.0 if sample_weight is None else sample_weight.reshape((batch, 1))
    cost = line_total(softplus(sign * odds)) * factor
    return cost, (ids, -sign * sigmoid(sign * odds) * sigmoid(-scores) * factor)


@nce.gradient("Input Weight Bias", partial="Weight Bias")
def nce_grad(
    input: Array,
    weight: Array,
    bias_shape: Shape,
    saved: Slopes,
    d_cost: Array,
    wanted: Wanted,
) -> tuple[Any, ...]:
    return _scores_grad(input, weight, bias_shape, saved[0], saved[1] * d_cost, wanted)


def _complete_tree_paths(label: Array, classes: int) -> tuple[Array, Array]:
    """The inner nodes above each class, then -1s, and the turns taken. The tree is a heap."""
    leaves = checked_indices(label, classes, "label").reshape((label.size, 1)) + classes
    ancestors = leaves // 2 ** np.arange((classes - 1).bit_length())
    return ancestors // 2 - 1, ancestors % 2


@operator(
    "hierarchical_sigmoid",
    "X W Label Bias? PathTable? PathCode?",
    "Out saved",
    infer=lambda x: Spec((x.shape[0], 1)),
    lod="X",
    axes=row_by_row("X Label PathTable PathCode"),
    spare="PreOut W_Out",
    native=True,
)
def hierarchical_sigmoid(
    x: Array,
    w: Array,
    label: Array,
    bias: Array | None,
    path_table: Array | None,
    path_code: Array | None,
    *,
    num_classes: int = 2,
    is_sparse: bool = False,
) -> tuple[Array, Slopes]:
    if path_table is None or path_code is None:
        if label.size != x.shape[0]:
            raise ValueError(f"expected {x.shape[0]} labels, one a row, but got {label.size}")
        path_table, path_code = _complete_tree_paths(label, num_classes)
    check_shape("the path table", path_table.shape, (-1, -1))
    check_shape("the path code", path_code.shape, path_table.shape)
    on_path = running_total(arrays.converted(path_table < 0, np.float32)) == 0
    # Past its end, a path reads its first node again, so a sparse gradient names no other row.
    ids = where(on_path, path_table, np.maximum(path_table[:, :1], 0))
    scores = clip(_scores(x, w, bias, ids), -_LARGEST_NODE_SCORE, _LARGEST_NODE_SCORE)
    # As in Fluid, each step past the end costs a constant log(2).
    scores, turns = where(on_path, scores, scores.dtype.type(0)), path_code != 0
    cost = line_total(softplus(where(turns, -scores, scores)))
    return cost, (ids, (sigmoid(scores) - turns) * on_path)


@hierarchical_sigmoid.gradient("X W Bias", partial="W Bias")
def hierarchical_sigmoid_grad(
    x: Array,
    w: Array,
    bias_shape: Shape,
    saved: Slopes,
    d_out: Array,
    wanted: Wanted,
) -> tuple[Any, ...]:
    return _scores_grad(x, w, bias_shape, saved[0], saved[1] * d_out, wanted)
