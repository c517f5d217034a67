"""The primitive that multiplies matrices, or batches of them that broadcast."""

from __future__ import annotations

import functools
import math
from typing import Any

from fluidc.errors import NoCompiledForm
from fluidc.graph_compiler.ops.algebra import pointwise, row_ops
from fluidc.graph_compiler.ops.algebra.axes import line_total, sum_to_shape
from fluidc.graph_compiler.ops.algebra.primitives import Outline, Structured, Tensor
from fluidc.graph_compiler.ops.algebra.row_ops import Row, Weight
from fluidc.graph_compiler.ops.algebra.terms import Term, row_shape
from fluidc.graph_compiler.ops.algebra.typed import broadcast_sources
from fluidc.graph_compiler.ops.sizes import broadcast_shapes, unify
from fluidc.graph_compiler.ops.values import Array, Shape
from fluidc.runtime import arrays
from fluidc.runtime.products import IN_8_BITS, batched_product, product
from fluidc.runtime.tracing import current


def as_matrix(x: Array, row_axes: int) -> Array:
    if x.ndim == 2 and row_axes == 1:
        return x
    if not 0 < row_axes < x.ndim:
        raise ValueError(f"cannot make rows of the first {row_axes} axes of {list(x.shape)}")
    return arrays.reshaped(x, (math.prod(x.shape[:row_axes]), math.prod(x.shape[row_axes:])))


def product_shape(x: Shape, y: Shape, transpose_x: bool, transpose_y: bool) -> Shape:
    height, depth = (x[-1], x[-2]) if transpose_x else x[-2:]
    other_depth, width = (y[-1], y[-2]) if transpose_y else y[-2:]
    if not unify(depth, other_depth):
        raise ValueError(f"the inner sizes {depth} and {other_depth} differ")
    try:
        return (*broadcast_shapes(x[:-2], y[:-2]), height, width)
    except ValueError:
        raise ValueError(f"the batch sizes {list(x[:-2])} and {list(y[:-2])} differ") from None


def _flipped(x: Array, transpose: bool = True) -> Array:
    return x.swapaxes(-1, -2) if transpose else x


def _product(a: Array, b: Array, alpha: float) -> Array:
    if b.ndim == 2:
        out = product(as_matrix(a, a.ndim - 1), b, scale=alpha)
        return out.reshape(*a.shape[:-1], b.shape[1])
    batch = a.shape[:-2]
    if batch != b.shape[:-2]:
        batch = arrays.broadcast_shapes(batch, b.shape[:-2])
        a, b = (arrays.broadcast_to(m, batch + m.shape[-2:]) for m in (a, b))
    return batched_product(a, b, alpha)


class _Product(Structured):
    """Its scalars say whether each factor is transposed, and what the result is multiplied by."""

    def on_arrays(self, x: Array, y: Array, flip_x: bool, flip_y: bool, alpha: float) -> Array:
        return _product(_flipped(x, flip_x), _flipped(y, flip_y), alpha)

    def on_terms(self, x: Term, y: Term, flip_x: bool, flip_y: bool, alpha: float) -> Term:
        if y.ndim == 2 and not y.has_rows and not flip_x:
            return times_weight(x, x.ndim - 1, y, flip_y) * alpha
        rank = max(x.ndim, y.ndim)
        if min(x.ndim, y.ndim) < 2 or rank < 3:
            raise NoCompiledForm("it multiplies across the rows of the batch")
        x, y = (term.reshape((1,) * (rank - term.ndim) + term.shape) for term in (x, y))
        leading = (x if x.has_rows else y).shape[:1]
        x, y = (t if t.shape[0] == 1 else t.lined_up_with(leading) for t in (x, y))
        planes = x.around(rank - 2)[0]
        if y.around(rank - 2)[0] != planes or row_shape(x.shape[:-2]) != row_shape(y.shape[:-2]):
            raise NoCompiledForm("it broadcasts one factor within a row")
        shape = product_shape(x.shape, y.shape, flip_x, flip_y)
        depth = x.shape[-2 if flip_x else -1]
        grid, flips = row_ops.Grid(planes, shape[-2], shape[-1]), row_ops.Transposed(flip_x, flip_y)
        row = row_ops.compute("matmul", grid, x.row, y.row, scalars=(depth, alpha), detail=flips)
        return x.like(row, shape)

    def outline(self, x: Tensor, y: Tensor, flip_x: bool, flip_y: bool, alpha: float) -> Outline:
        shape = product_shape(x.shape, y.shape, flip_x, flip_y)
        rows = len(x.shape) - (1 if flip_x else 2)
        columns = len(y.shape) - (2 if flip_y else 1)
        of_x = (*broadcast_sources(x.shape[:-2], shape[:-2]), rows, None)
        of_y = (*broadcast_sources(y.shape[:-2], shape[:-2]), None, columns)
        return Outline(shape, [of_x, of_y])

    def has_gradient(self, position: int) -> bool:
        return True

    def pull_back(self, position: int, d: Array, x: Array, y: Array, *scalars: Any) -> Array:
        flip_x, flip_y, alpha = scalars
        a, b = _flipped(x, flip_x), _flipped(y, flip_y)
        if position == 0:
            return _flipped(sum_to_shape(_product(d, _flipped(b), alpha), a.shape), flip_x)
        if b.ndim == 2:
            a, d = as_matrix(a, a.ndim - 1), as_matrix(d, d.ndim - 1)
        full = _product(_flipped(d), a, alpha) if flip_y else _product(_flipped(a), d, alpha)
        return sum_to_shape(full, y.shape)


matrix_product = _Product("product", arity=2)


def matmul(x: Tensor, y: Tensor, transpose_x: bool = False, transpose_y: bool = False) -> Tensor:
    """Of factors with at least two axes."""
    return matrix_product(x, y, transpose_x, transpose_y, 1.0)


def _parts_of(row: Row) -> list[Row]:
    """The rows that were concatenated to make this one."""
    parts, pending = [], [row]
    while pending:
        row = pending.pop()
        if row.maker and row.maker.type == "concat" and row.maker.grid.lines == 1:
            pending += reversed(row.maker.reads)
        else:
            parts.append(row)
    return parts


def times_weight(x: Term, row_axes: int, matrix: Term, transposed: bool = False) -> Term:
    return functools.reduce(pointwise.add, times_blocks([x], row_axes, matrix, transposed))


def times_blocks(xs: list[Term], row_axes: int, matrix: Term, transposed: bool) -> list[Term]:
    """Products whose sum is that of the matrix with `xs`, joined along their last axis."""
    if matrix.has_rows or matrix.row.key is None or matrix.ndim != 2:
        raise NoCompiledForm("its weight must be one matrix for all sequences and steps")
    height, cols = matrix.shape[::-1] if transposed else matrix.shape
    depths = [math.prod(x.shape[row_axes:]) for x in xs]
    if not all(0 < row_axes < x.ndim for x in xs) or height != sum(depths):
        raise NoCompiledForm("the factors' shapes do not fit")
    xs = [x if x.has_rows else x.per_row() for x in xs]
    leading, planes = xs[0].shape[:row_axes], xs[0].around(row_axes)[0]
    if any(x.shape[:row_axes] != leading for x in xs):
        raise NoCompiledForm("the factors' shapes do not fit")
    if cols == 1 and len(xs) == 1:
        return [line_total(xs[0].reshape((*leading, height)) * matrix.reshape((height,)))]
    parts = [x.row for x in xs]
    # A product with concat([x, h]) is a sum of products, of which x's needs no state. In 8 bits
    # that changes the result, so there the graph must ask for it.
    if planes == 1 and current.precision not in IN_8_BITS:
        parts = [part for row in parts for part in _parts_of(row)]
    products, start, position = [], 0, matrix.row.key.position
    for part in parts:
        size = part.width // planes
        block = (0, cols, start, size) if transposed else (start, size, 0, cols)
        weight = Weight(position, matrix.shape[1], *block, transposed, current.precision)
        if row_ops.underlying(part).maker is None and (matrix.region.is_loop or not part.is_own):
            # The weight's gradient needs this factor once for each token.
            part = row_ops.elementwise(pointwise.copy, part)
        products.append(xs[0].like(row_ops.product(part, weight, planes), (*leading, cols)))
        start += size
    return products
