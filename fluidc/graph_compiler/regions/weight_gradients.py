"""The gradients of a scan's weights: one product over all tokens for each block of each weight."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from fluidc.graph_compiler.ops.algebra.row_ops import Row
from fluidc.graph_compiler.ops.values import Shape
from fluidc.graph_compiler.regions.gradient import WeightTerm
from fluidc.graph_compiler.regions.launching import Launch
from fluidc.graph_compiler.regions.scan_step import ScanStep
from fluidc.runtime import arrays, products
from fluidc.runtime.dimensions import frozen
from fluidc.runtime.tracing import current, when_convenient


def weight_gradients(
    step: ScanStep, launch: Launch, shapes: Sequence[Shape], others: Sequence[Any], token_count: Any
) -> list[Any]:
    """The gradient of each captured value, given what it gets in `others` ways, or None.

    If some tokens were skipped, `token_count` says how many were not.
    """
    gradients, dtype = list(others), step.region.dtype
    overwritten = {position for position in step.tiled_weights() if others[position] is None}
    for position in {term.weight.captured for term in step.weight_terms}:
        gradients[position] = arrays.empty(shapes[position], dtype)
        if position not in overwritten:
            arrays.copy_into(
                gradients[position], 0 if others[position] is None else others[position]
            )

    def launch_products() -> None:
        for terms in _groups(step.weight_terms, launch, overwritten):
            for start in range(0, len(terms), products.MOST_SHARED):
                _multiply(
                    terms[start : start + products.MOST_SHARED],
                    launch,
                    gradients,
                    overwritten,
                    token_count,
                )

    when_convenient(launch_products)
    return gradients


def _sides(term: WeightTerm) -> tuple[Row, Row]:
    """`left.T @ right` is the block's gradient."""
    return (term.gradient, term.factor) if term.weight.transposed else (term.factor, term.gradient)


def _groups(
    terms: list[WeightTerm], launch: Launch, overwritten: set[int]
) -> list[list[WeightTerm]]:
    """By their right side, which is packed once for a group."""
    groups = defaultdict(list)
    for number, term in enumerate(terms):
        right = _sides(term)[1]
        buffer, start = launch.layout.place(right)
        # Blocks that may overlap are never computed at the same time.
        turn = None if term.weight.captured in overwritten else number
        sizes = map(frozen, (start, right.width, term.planes))
        groups[buffer, *sizes, term.weight.precision, turn].append(term)
    return list(groups.values())


def _matrix(row: Row, planes: int, launch: Launch) -> Any:
    """With a line for each token and plane."""
    buffer, start = launch.layout.place(row)
    rows = launch.matrices[buffer].narrowed(1, start, row.width)
    return rows.reshape((rows.shape[0] * planes, row.width // planes))


def _multiply(
    terms: list[WeightTerm],
    launch: Launch,
    gradients: list[Any],
    overwritten: set[int],
    token_count: Any,
) -> None:
    first, lefts, blocks = terms[0], [], []
    for term in terms:
        weight, whole = term.weight, gradients[term.weight.captured]
        matrix = whole.reshape((math.prod(whole.shape) // weight.matrix_width, weight.matrix_width))
        blocks.append(
            matrix.narrowed(0, weight.top, weight.height).narrowed(1, weight.left, weight.width)
        )
        lefts.append(_matrix(_sides(term)[0], term.planes, launch).T)
    limit = (
        None
        if token_count is None
        else products.Limit(token_count, of_depth=True, factor=first.planes)
    )
    right, adds = (
        _matrix(_sides(first)[1], first.planes, launch),
        first.weight.captured not in overwritten,
    )
    with current.in_precision(first.weight.precision):
        products.shared_products(lefts, right, blocks, adds, limit)
