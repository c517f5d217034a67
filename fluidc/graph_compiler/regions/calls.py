"""The kernel calls that do a row operation."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from fluidc.graph_compiler.ops.algebra.primitives import Pointwise
from fluidc.graph_compiler.ops.algebra.row_ops import (
    Grid,
    Row,
    RowOp,
    RowUse,
    Weight,
    flat,
    sizes_along,
)
from fluidc.graph_compiler.regions.gates import FUSED

_POINTWISE = {"fill", *FUSED, *(name + "_grad" for name in FUSED)}


class Operand(NamedTuple):
    """A row's elements, by their strides along a call's grid."""

    row: Row
    offset: int
    strides: tuple[int, ...]


class Call(NamedTuple):
    """Outputs come first among the operands."""

    kernel: str
    grid: Grid
    operands: list[Operand]
    scalars: tuple[float, ...] = ()
    weight: Weight | None = None
    is_pointwise: bool = False
    # Whether a `While` skips it for idle rows.
    may_rest: bool = False
    output_count: int = 1

    @property
    def outputs(self) -> list[Operand]:
        """A scatter alone lists the rows that it reads first."""
        return self.operands[1:] if self.kernel == "scatter" else self.operands[: self.output_count]


def _dense(grid: Grid, use: RowUse) -> Operand:
    _, line_count, cols = sizes_along(grid, use.axes)
    strides = zip((line_count * cols, cols, 1), use.axes, strict=True)
    return Operand(use.row, 0, tuple(stride if present else 0 for stride, present in strides))


def _copy(grid: Grid, target: Operand, source: Operand) -> Call:
    if target.strides[2] == source.strides[2] == 1:
        return Call("copy", grid, [target, source], is_pointwise=True)
    return Call("copy_strided", grid, [target, source])


def calls_of(row_op: RowOp) -> Iterator[Call]:
    """A copy is listed even if its two sides may turn out to be the same memory."""
    grid = row_op.grid
    operands = [_dense(grid, use) for use in row_op.outputs + row_op.inputs]
    match row_op.type:
        case "keep":
            pass
        case "gather" | "scatter":
            outer = Operand(Row(grid.cols, key=row_op.key), 0, (0, 0, 1))
            yield Call(row_op.type, grid, [*operands, outer])
        case "read" | "write" | "store" | "stop":
            yield _copy(grid, *operands)
        case "add_to" if row_op.writes[0].is_own:
            yield Call("add", grid, [operands[0], *operands], is_pointwise=True)
        case "add_to":
            yield Call("add_rows", grid, operands)
        case "slice":
            start, whole = row_op.columns
            yield _copy(grid, operands[0], Operand(row_op.reads[0], start, (0, whole, 1)))
        case "concat":
            line_count, start = grid.lines, 0
            for row in row_op.reads:
                size = row.width // line_count
                target = Operand(row_op.writes[0], start, (0, grid.cols, 1))
                yield _copy(Grid(1, line_count, size), target, Operand(row, 0, (0, size, 1)))
                start += size
        case "pick":
            yield _copy(grid, operands[0], Operand(row_op.reads[0], *row_op.window))
        case "place":
            (whole_row,) = row_op.writes
            if whole_row.width != math.prod(grid):
                zeros = [Operand(whole_row, 0, (0, 0, 1))]
                yield Call("fill", flat(whole_row.width), zeros, (0,), is_pointwise=True)
            yield _copy(grid, Operand(whole_row, *row_op.window), operands[1])
        case "product":
            operands[1] = Operand(row_op.reads[0], 0, (row_op.reads[0].width // grid.planes, 0, 1))
            yield Call("product", grid, operands, weight=row_op.weight)
        case "take" | "take_codes":
            operands[1] = Operand(row_op.reads[0], 0, (row_op.reads[0].width // grid.planes, 0, 1))
            yield Call(row_op.type, grid, operands, row_op.scalars)
        case "sample":
            operands[2] = Operand(row_op.reads[1], 0, (0, row_op.reads[1].width // grid.lines, 0))
            yield Call("sample", grid, operands)
        case "matmul":
            yield _matmul_call(row_op)
        case _:
            is_pointwise = row_op.type in _POINTWISE or isinstance(row_op.primitive, Pointwise)
            call = Call(row_op.type, grid, operands, row_op.scalars, is_pointwise=is_pointwise)
            yield call._replace(output_count=len(row_op.outputs))


def _matmul_call(row_op: RowOp) -> Call:
    (planes, m, n), (flip_a, flip_b) = row_op.grid, row_op.transposed
    k: int = row_op.scalars[0]  # type: ignore[assignment]
    a = Operand(row_op.reads[0], 0, (m * k, 1, m) if flip_a else (m * k, k, 1))
    b = Operand(row_op.reads[1], 0, (k * n, 1, k) if flip_b else (k * n, n, 1))
    if n == 1:
        # The kernel vectorises along the result's columns, so compute its transpose.
        a, b = (x._replace(strides=(x.strides[0], x.strides[2], x.strides[1])) for x in (b, a))
        m, n = n, m
    out = Operand(row_op.writes[0], 0, (m * n, n, 1))
    return Call("matmul", Grid(planes, m, n), [out, a, b], row_op.scalars)
