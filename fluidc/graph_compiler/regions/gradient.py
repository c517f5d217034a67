"""The backward steps of compiled rows. A primitive brings its own gradient."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from fluidc.graph_compiler.ops.algebra import pointwise, steps
from fluidc.graph_compiler.ops.algebra.axes import sum_to_shape
from fluidc.graph_compiler.ops.algebra.primitives import Primitive, Reduction
from fluidc.graph_compiler.ops.algebra.steps import (
    ALL,
    Row,
    Step,
    Use,
    Weight,
    compute,
    make,
    sizes_along,
)
from fluidc.graph_compiler.ops.algebra.sweep import Sweep
from fluidc.graph_compiler.ops.algebra.terms import Region, Term
from fluidc.graph_compiler.regions.gates import FUSED

# These only move rows in or out of the region, or keep a gradient from passing.
_WITHOUT_GRADIENT: tuple[str, ...] = ("stop", "gather", "scatter", "read", "write", "store")
_WITHOUT_GRADIENT += ("dropout_mask", "first_best")


class _Piece(NamedTuple):
    """The gradient of a slice, which is part of its input's."""

    mids: int
    start: int
    row: Row


class WeightTerm(NamedTuple):
    """The gradient of `weight` includes `factor.T @ gradient`, summed over tokens and folds."""

    weight: Weight
    factor: Row
    gradient: Row
    folds: int


class RowSweep(Sweep[Row, Step]):
    """Its gradients are rows. Those of weights are left as `weight_terms`, for after the loop."""

    def __init__(self, operations: Sequence[Step], sources: Iterable[Row], region: Region) -> None:
        self.region = region
        self.weight_terms: list[WeightTerm] = []
        super().__init__(operations, sources)

    def inputs_of(self, step: Step) -> list[Row]:
        if step.primitive:
            return [
                row for row, rule in zip(step.reads, step.primitive.gradients, strict=True) if rule
            ]
        if step.type == "product":
            return [*step.reads, self._matrix_of(step)]
        return [] if step.type in _WITHOUT_GRADIENT else step.reads

    def outputs_of(self, step: Step) -> list[Row]:
        return step.writes

    def _matrix_of(self, step: Step) -> Row:
        return self.region.captured_rows[step.weight.captured, False]

    def add_up(self, value: Row, parts: list[Row | _Piece]) -> Row:
        wholes = [part for part in parts if isinstance(part, Row)]
        wholes += _assembled([part for part in parts if isinstance(part, _Piece)], value.width)
        return functools.reduce(lambda a, b: steps.elementwise(pointwise.add, a, b), wholes)

    def pull_back(self, step: Step) -> None:
        found = [self.total(row) for row in step.writes]
        if step.primitive:
            parts: Iterable[Any] = self._by_primitive(step, step.primitive, found[0])
        elif step.type in FUSED:
            parts = _by_fused_kernel(step, found)
        else:
            parts = _STRUCTURAL[step.type](step, found[0])
        if step.type == "product" and self._matrix_of(step) in self.active:
            self.weight_terms.append(WeightTerm(step.weight, step.reads[0], found[0], step.grid[0]))
        # Steps that no gradient turns out to need are never run.
        for row, part in zip(step.reads, parts, strict=True):
            if part is not None:
                self.seed(row, part)

    def _by_primitive(self, step: Step, primitive: Primitive, d: Row) -> Iterator[Row | None]:
        def term(use: Use) -> Term:
            return Term(use.row, sizes_along(step.grid, use.axes), self.region)

        operands, (out, *extra) = list(map(term, step.inputs)), map(term, step.outputs)
        known: dict[str, Any] = dict(zip("xyz"[: len(operands)], operands, strict=True))
        known.update(
            d=out.like(d), out=out, extra=extra[0] if extra else None, scalars=step.scalars
        )
        if isinstance(primitive, Reduction):
            known["scalars"] = ((step.outputs[0].axes.index(False),),)
        for position, operand in enumerate(operands):
            if operand.row in self.active and primitive.gradients[position]:
                part = primitive.gradient(position, shape=operand.shape, **known)
                yield sum_to_shape(part, operand.shape).row
            else:
                yield None


def _assembled(pieces: list[_Piece], width: int) -> list[Row]:
    """Whole rows that add up to the pieces: as few as their overlaps allow."""
    wholes = []
    pieces = sorted(pieces, key=lambda piece: piece[:2])
    while pieces:
        mids, end, parts, rest = pieces[0].mids, 0, [], []
        for piece in pieces:
            if piece.mids != mids or piece.start < end:
                rest.append(piece)
                continue
            parts += [steps.filled((piece.start - end) * mids), piece.row]
            end = piece.start + piece.row.width // mids
        parts.append(steps.filled(width - end * mids))
        wholes.append(steps.joined([part for part in parts if part.width], mids))
        pieces = rest
    return wholes


def _by_fused_kernel(step: Step, found: list[Row | None]) -> list[Row]:
    gates, state = FUSED[step.type]
    width = step.grid[2]
    inputs = [*step.writes[:gates], step.reads[state]]
    inputs += [gradient or steps.filled(width) for gradient in found[gates:]]
    if step.type == "gru_reset":
        inputs.append(steps.filled(width))
    outputs = [ALL] * len(step.inputs)
    return make(step.type + "_grad", step.grid, inputs, step.scalars, outputs=outputs).writes


def _slice_grad(step: Step, d: Row) -> list[_Piece]:
    return [_Piece(step.grid[1], step.columns.start, d)]


def _concat_grad(step: Step, d: Row) -> Iterator[Row]:
    mids, start = step.grid[1], 0
    for row in step.reads:
        yield steps.sliced(d, mids, start, row.width // mids)
        start += row.width // mids


def _pick_grad(step: Step, d: Row) -> list[Row]:
    place = make("place", step.grid, [d], detail=step.detail)
    place.writes[0].width = step.reads[0].width
    return place.writes


def _product_grad(step: Step, d: Row) -> list[Row]:
    flipped = dataclasses.replace(step.weight, transposed=not step.weight.transposed)
    return [steps.product(d, flipped, step.grid[0]), d][: len(step.inputs)]


def _matmul_grad(step: Step, d: Row) -> list[Row]:
    (folds, m, n), (flip_a, flip_b), (a, b) = step.grid, step.transposed, step.reads
    k, alpha = step.scalars

    def product(x: Row, y: Row, rows: Any, depth: Any, cols: Any, *flips: bool) -> Row:
        return compute("matmul", (folds, rows, cols), x, y, scalars=(depth, alpha), detail=flips)

    d_a = (
        product(b, d, k, n, m, flip_b, True)
        if flip_a
        else product(d, b, m, n, k, False, not flip_b)
    )
    d_b = (
        product(d, a, n, m, k, True, flip_a)
        if flip_b
        else product(a, d, k, m, n, not flip_a, False)
    )
    return [d_a, d_b]


_STRUCTURAL: dict[str, Any] = {
    "slice": _slice_grad,
    "concat": _concat_grad,
    "pick": _pick_grad,
    "product": _product_grad,
    "matmul": _matmul_grad,
}
