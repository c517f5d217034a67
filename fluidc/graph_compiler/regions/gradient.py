"""The backward operations of compiled rows. A primitive brings its own gradient."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from fluidc.graph_compiler.ops.algebra import pointwise, row_ops
from fluidc.graph_compiler.ops.algebra.axes import sum_to_shape
from fluidc.graph_compiler.ops.algebra.primitives import Primitive, Reduction
from fluidc.graph_compiler.ops.algebra.row_ops import (
    ALL,
    Row,
    RowOp,
    RowUse,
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

    line_count: int
    start: int
    row: Row


class WeightTerm(NamedTuple):
    """The gradient of `weight` includes `factor.T @ gradient`, summed over tokens and planes."""

    weight: Weight
    factor: Row
    gradient: Row
    planes: int


class RowSweep(Sweep[Row, RowOp]):
    """Its gradients are rows. Those of weights are left as `weight_terms`, for after the loop."""

    def __init__(self, operations: Sequence[RowOp], sources: Iterable[Row], region: Region) -> None:
        self.region = region
        self.weight_terms: list[WeightTerm] = []
        super().__init__(operations, sources)

    def inputs_of(self, row_op: RowOp) -> list[Row]:
        if row_op.primitive:
            return [
                row
                for row, rule in zip(row_op.reads, row_op.primitive.gradients, strict=True)
                if rule
            ]
        if row_op.type == "product":
            return [*row_op.reads, self._matrix_of(row_op)]
        return [] if row_op.type in _WITHOUT_GRADIENT else row_op.reads

    def outputs_of(self, row_op: RowOp) -> list[Row]:
        return row_op.writes

    def _matrix_of(self, row_op: RowOp) -> Row:
        return self.region.captured_rows[row_op.weight.captured, False]

    def add_up(self, value: Row, parts: list[Row | _Piece]) -> Row:
        wholes = [part for part in parts if isinstance(part, Row)]
        wholes += _assembled([part for part in parts if isinstance(part, _Piece)], value.width)
        return functools.reduce(lambda a, b: row_ops.elementwise(pointwise.add, a, b), wholes)

    def pull_back(self, row_op: RowOp) -> None:
        found = [self.total(row) for row in row_op.writes]
        if row_op.primitive:
            parts: Iterable[Any] = self._by_primitive(row_op, row_op.primitive, found[0])
        elif row_op.type in FUSED:
            parts = _by_fused_kernel(row_op, found)
        else:
            parts = _STRUCTURAL[row_op.type](row_op, found[0])
        if row_op.type == "product" and self._matrix_of(row_op) in self.active:
            self.weight_terms.append(
                WeightTerm(row_op.weight, row_op.reads[0], found[0], row_op.grid.planes)
            )
        # Operations that no gradient turns out to need are never run.
        for row, part in zip(row_op.reads, parts, strict=True):
            if part is not None:
                self.seed(row, part)

    def _by_primitive(self, row_op: RowOp, primitive: Primitive, d: Row) -> Iterator[Row | None]:
        def term(use: RowUse) -> Term:
            return Term(use.row, sizes_along(row_op.grid, use.axes), self.region)

        operands, (out, *extra) = list(map(term, row_op.inputs)), map(term, row_op.outputs)
        known: dict[str, Any] = dict(zip("xyz"[: len(operands)], operands, strict=True))
        known.update(
            d=out.like(d), out=out, extra=extra[0] if extra else None, scalars=row_op.scalars
        )
        if isinstance(primitive, Reduction):
            known["scalars"] = ((row_op.outputs[0].axes.index(False),),)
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
        line_count, end, parts, rest = pieces[0].line_count, 0, [], []
        for piece in pieces:
            if piece.line_count != line_count or piece.start < end:
                rest.append(piece)
                continue
            parts += [row_ops.filled((piece.start - end) * line_count), piece.row]
            end = piece.start + piece.row.width // line_count
        parts.append(row_ops.filled(width - end * line_count))
        wholes.append(row_ops.joined([part for part in parts if part.width], line_count))
        pieces = rest
    return wholes


def _by_fused_kernel(row_op: RowOp, found: list[Row | None]) -> list[Row]:
    gates, state = FUSED[row_op.type]
    width = row_op.grid.cols
    inputs = [*row_op.writes[:gates], row_op.reads[state]]
    inputs += [gradient or row_ops.filled(width) for gradient in found[gates:]]
    if row_op.type == "gru_reset":
        inputs.append(row_ops.filled(width))
    outputs = [ALL] * len(row_op.inputs)
    return make(row_op.type + "_grad", row_op.grid, inputs, row_op.scalars, outputs=outputs).writes


def _slice_grad(row_op: RowOp, d: Row) -> list[_Piece]:
    return [_Piece(row_op.grid.lines, row_op.columns.start, d)]


def _concat_grad(row_op: RowOp, d: Row) -> Iterator[Row]:
    line_count, start = row_op.grid.lines, 0
    for row in row_op.reads:
        yield row_ops.sliced(d, line_count, start, row.width // line_count)
        start += row.width // line_count


def _pick_grad(row_op: RowOp, d: Row) -> list[Row]:
    place = make("place", row_op.grid, [d], detail=row_op.detail)
    place.writes[0].width = row_op.reads[0].width
    return place.writes


def _product_grad(row_op: RowOp, d: Row) -> list[Row]:
    flipped = dataclasses.replace(row_op.weight, transposed=not row_op.weight.transposed)
    return [row_ops.product(d, flipped, row_op.grid.planes), d][: len(row_op.inputs)]


def _matmul_grad(row_op: RowOp, d: Row) -> list[Row]:
    (planes, m, n), (flip_a, flip_b), (a, b) = row_op.grid, row_op.transposed, row_op.reads
    k, alpha = row_op.scalars

    def product(x: Row, y: Row, rows: Any, depth: Any, cols: Any, *flips: bool) -> Row:
        grid, detail = row_ops.Grid(planes, rows, cols), row_ops.Transposed(*flips)
        return compute("matmul", grid, x, y, scalars=(depth, alpha), detail=detail)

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
