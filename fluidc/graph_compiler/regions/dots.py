"""Adding to a product without storing it: attention's sums, and the bias of a row of beams."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from dataclasses import replace

from fluidc.graph_compiler.ops.algebra.pointwise import multiply_add
from fluidc.graph_compiler.ops.algebra.row_ops import (
    ALL,
    ONE_A_LINE,
    SAME_IN_EACH_LINE,
    SAME_IN_EACH_PLANE,
    Row,
    RowOp,
    RowUse,
)


def with_dots(row_ops: list[RowOp], kept: Collection[Row]) -> list[RowOp]:
    """These have no gradient, so the operations are only listed anew: each row keeps its maker."""
    uses = Counter([*kept, *(row for row_op in row_ops for row in row_op.reads)])
    products = {s.writes[0]: s for s in row_ops if s.type in _MERGES and uses[s.writes[0]] == 1}
    merged: dict[RowOp, RowOp | None] = {}
    for row_op in row_ops:
        product = products.get(row_op.reads[0]) if row_op.reads else None
        if product and (new := _MERGES[product.type](product, row_op)):
            merged.update({product: None, row_op: new})
    return [new for row_op in row_ops if (new := merged.get(row_op, row_op))]


def _biased(product: RowOp, reader: RowOp) -> RowOp | None:
    planes, _, cols = product.grid
    if reader.type != "add" or len(product.inputs) > 1 or reader.grid != (1, planes, cols):
        return None
    if reader.inputs[0].axes != ALL or reader.inputs[1].axes != SAME_IN_EACH_LINE:
        return None
    inputs = [*product.inputs, RowUse(reader.reads[1], SAME_IN_EACH_PLANE)]
    return replace(product, inputs=inputs, outputs=[RowUse(reader.writes[0])])


def _summed(product: RowOp, reader: RowOp) -> RowOp | None:
    x, y = product.inputs
    if reader.type == "add_to" and reader.writes[0].is_own:
        inputs = [x, y, *reader.outputs]
        return RowOp("mul_add", product.grid, inputs, reader.outputs, primitive=multiply_add)
    if reader.type not in ("sum_cols", "sum_lines"):
        return None
    grid = reader.grid
    if product.is_flat and reader.type == "sum_cols":
        return replace(reader, type="dot_cols", inputs=[RowUse(x.row), RowUse(y.row)])
    if product.grid not in (grid, (1, grid.planes * grid.lines, grid.cols)):
        return None
    if reader.type == "sum_cols":
        fits = product.grid == grid and x.axes.cols and y.axes.cols
        return replace(reader, type="dot_cols", inputs=[x, y]) if fits else None
    lines, factors = (x, y) if x.axes == ALL else (y, x)
    if lines.axes != ALL or factors.axes != ONE_A_LINE:
        return None
    return replace(reader, type="dot_lines", inputs=[lines, factors])


_MERGES = {"mul": _summed, "product": _biased}
