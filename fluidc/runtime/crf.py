"""The linear-chain CRF. `_kernels/crf.pyx` describes its weights, and the trellis.

Emissions are `[tokens, tags]`. There may be unused tokens after the last sequence.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import fluidc._kernels.crf  # noqa: F401  # It registers the kernels.
from fluidc.runtime import arrays, lines, products
from fluidc.runtime.arrays import FLOAT64, contiguous, converted
from fluidc.runtime.sequences import checked_below, checked_offsets
from fluidc.runtime.tracing import launch


class Trellis(NamedTuple):
    """What the gradients need of `costs`."""

    alphas: Any
    inflows: Any
    log_alphas: Any
    weights: Any
    factors: Any
    labels: Any
    offsets: Any


def _checked(emission: Any, weights: Any, offsets: Any) -> tuple[Any, Any, Any]:
    arrays.check_reals(emission, weights, rank=2)
    tokens, tags = emission.shape
    if tags == 0:
        raise ValueError("there must be at least one tag")
    arrays.check_shaped(weights, (tags + 2, tags))
    offsets = checked_offsets(offsets, tokens, may_leave_rows=True)
    return contiguous(emission), contiguous(weights), offsets


def viterbi(emission: Any, weights: Any, offsets: Any) -> Any:
    """The best tag of each token. Among equals, the lowest tag wins, from the last token back."""
    inputs = _checked(emission, weights, offsets)
    path = arrays.empty(emission.shape[:1], arrays.INT64)
    launch("viterbi", [path], inputs)
    return path


def _packed(matrix: Any) -> Any:
    return products.factor_of(matrix, is_reused=True).data


def costs(emission: Any, weights: Any, labels: Any, offsets: Any) -> tuple[Any, Trellis]:
    """The negative log-likelihood of each labelled sequence."""
    emission, weights, offsets = _checked(emission, weights, offsets)
    tokens, tags = emission.shape
    arrays.check_shaped(labels, (tokens,))
    labels = checked_below(labels, tags, "label")
    weights = arrays.copy_into(arrays.empty(weights.shape, FLOAT64), weights)
    shift = lines.reduce_middle("max", weights[2:].reshape((1, tags * tags, 1)))
    factors = arrays.elementwise("exp", [weights[2:] - shift])
    alphas, inflows, log_alphas = (arrays.empty(emission.shape, FLOAT64) for _ in range(3))
    largest = arrays.empty((tokens,), FLOAT64)
    launch("crf_emissions", [alphas, largest], [emission, offsets])
    out = arrays.empty((offsets.shape[0] - 1,), emission.dtype)
    inputs = largest, emission, weights, _packed(factors), shift, labels, offsets
    launch("crf_costs", [out, alphas, inflows, log_alphas], inputs)
    return out, Trellis(alphas, inflows, log_alphas, weights, factors, labels, offsets)


def gradients(trellis: Trellis, d_costs: Any) -> tuple[Any, Any]:
    """Those of `sum(costs * d_costs)` in the emissions and the weights, of `d_costs`' dtype."""
    alphas, inflows, log_alphas, weights, factors, labels, offsets = trellis
    arrays.check_reals(d_costs, rank=1)
    arrays.check_shaped(d_costs, (offsets.shape[0] - 1,))
    seeds = contiguous(converted(d_costs, FLOAT64))
    d_emission = arrays.empty(alphas.shape, d_costs.dtype)
    marginals, ratios = (arrays.empty(alphas.shape, FLOAT64) for _ in range(2))
    is_exact = arrays.empty(labels.shape, arrays.BOOL)
    inputs = [seeds, alphas, inflows, log_alphas, weights, _packed(factors.T), labels, offsets]
    launch("crf_marginals", [d_emission, marginals, ratios, is_exact], inputs)

    rest = arrays.empty(weights.shape, FLOAT64)
    inputs = [seeds, marginals, is_exact, inflows, log_alphas, weights, labels, offsets]
    launch("crf_weights_grad", [rest], inputs)
    pairs = products.product(alphas.T, ratios, limit=products.Limit(offsets[-1:], of_depth=True))
    d_moves = arrays.elementwise("mul_add", (pairs, factors, rest[2:]))
    d_weights = arrays.empty(weights.shape, d_costs.dtype)
    arrays.fill_gap(d_weights[:2], rest[:2])
    arrays.fill_gap(d_weights[2:], d_moves)
    return d_emission, d_weights
