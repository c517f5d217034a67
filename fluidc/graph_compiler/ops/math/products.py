"""Matrix products."""

import functools
import math

from fluidc.errors import NoCompiledForm
from fluidc.graph_compiler.ops.algebra import pointwise, steps
from fluidc.graph_compiler.ops.algebra.axes import line_total, sum_to_shape
from fluidc.graph_compiler.ops.algebra.primitives import PRIMITIVES
from fluidc.graph_compiler.ops.algebra.steps import Row, Weight
from fluidc.graph_compiler.ops.algebra.terms import Term, row_shape
from fluidc.graph_compiler.ops.registry import Spec, Wanted, operator
from fluidc.graph_compiler.ops.values import Array, Shape
from fluidc.runtime import arrays, lines
from fluidc.runtime.products import batched_product, product
from fluidc.runtime.tracing import current

# The activations that `fc` can apply, since their gradients need only their results.
FUSED_ACTIVATIONS = ("sigmoid", "tanh", "relu")


def as_matrix(x: Array, row_axes: int) -> Array:
    if x.ndim == 2 and row_axes == 1:
        return x
    if not 0 < row_axes < x.ndim:
        raise ValueError(f"cannot make rows of the first {row_axes} axes of {list(x.shape)}")
    return arrays.reshaped(x, (math.prod(x.shape[:row_axes]), math.prod(x.shape[row_axes:])))


def _mul_spec(x: Spec, y: Spec, *, x_num_col_dims: int, y_num_col_dims: int) -> Spec:
    if not (0 < x_num_col_dims < len(x.shape) and 0 < y_num_col_dims < len(y.shape)):
        raise ValueError(
            f"cannot make matrices with {x_num_col_dims} and {y_num_col_dims} leading axes as rows"
        )
    inner = x.shape[x_num_col_dims:], y.shape[:y_num_col_dims]
    if -1 not in inner[0] + inner[1] and math.prod(inner[0]) != math.prod(inner[1]):
        raise ValueError(f"the inner sizes {list(inner[0])} and {list(inner[1])} differ")
    return Spec(x.shape[:x_num_col_dims] + y.shape[y_num_col_dims:])


def _affine(x: Array, y: Array, bias: Array | None, x_rows: int, y_rows: int) -> Array:
    out = product(as_matrix(x, x_rows), as_matrix(y, y_rows), bias)
    return out.reshape(x.shape[:x_rows] + y.shape[y_rows:])


def _affine_grad(
    x: Array, y: Array, d_out: Array, wanted: Wanted, x_rows: int, y_rows: int
) -> tuple[Array | None, Array | None]:
    a, b, d = as_matrix(x, x_rows), as_matrix(y, y_rows), as_matrix(d_out, x_rows)
    d_x = product(d, b.T).reshape(x.shape) if wanted[0] else None
    return d_x, product(a.T, d).reshape(y.shape) if wanted[1] else None


@operator("mul", "X Y", infer=_mul_spec, lod="X", native=True)
def mul(x: Array, y: Array, *, x_num_col_dims: int = 1, y_num_col_dims: int = 1) -> Array:
    return _affine(x, y, None, x_num_col_dims, y_num_col_dims)


@mul.gradient("X Y")
def mul_grad(
    x: Array, y: Array, d_out: Array, wanted: Wanted, *, x_num_col_dims: int, y_num_col_dims: int
) -> tuple[Array | None, Array | None]:
    return _affine_grad(x, y, d_out, wanted, x_num_col_dims, y_num_col_dims)


def _parts_of(row: Row) -> list[Row]:
    """The rows that were concatenated to make this one."""
    parts, pending = [], [row]
    while pending:
        row = pending.pop()
        if row.maker and row.maker.type == "concat" and row.maker.grid[1] == 1:
            pending += reversed(row.maker.reads)
        else:
            parts.append(row)
    return parts


def times_weight(x: Term, row_axes: int, matrix: Term, transposed: bool = False) -> Term:
    if matrix.has_rows or matrix.row.key is None or matrix.ndim != 2:
        raise NoCompiledForm("its weight must be one matrix for all sequences and steps")
    if not 0 < row_axes < x.ndim:
        raise NoCompiledForm("the factors' shapes do not fit")
    x = x if x.has_rows else x.per_row()
    folds, depth = x.around(row_axes)[0], math.prod(x.shape[row_axes:])
    height, cols = matrix.shape[::-1] if transposed else matrix.shape
    if height != depth:
        raise NoCompiledForm("the factors' shapes do not fit")
    if cols == 1:
        return line_total(x.reshape((*x.shape[:row_axes], depth)) * matrix.reshape((height,)))
    # A product with concat([x, h]) is a sum of products, of which x's needs no state.
    products, start, position = [], 0, matrix.row.key[1]
    for part in _parts_of(x.row) if folds == 1 else [x.row]:
        size = part.width // folds
        block = (0, cols, start, size) if transposed else (start, size, 0, cols)
        weight = Weight(position, matrix.shape[1], *block, transposed, current.precision)
        if steps.underlying(part).maker is None and (x.region.is_loop or not part.is_own):
            # The weight's gradient needs this factor once for each token.
            part = steps.elementwise(pointwise.copy, part)
        row = steps.product(part, weight, folds)
        products.append(x.like(row, (*x.shape[:row_axes], cols)))
        start += size
    return functools.reduce(pointwise.add, products)


@mul.row_rule()
def mul_rows(x: Term, y: Term, *, x_num_col_dims: int, y_num_col_dims: int) -> Term:
    if y_num_col_dims != 1:
        raise NoCompiledForm("its weight is not a matrix")
    return times_weight(x, x_num_col_dims, y)


def _fc_spec(x: Spec, w: Spec, *, row_axes: int) -> Spec:
    return _mul_spec(x, w, x_num_col_dims=row_axes, y_num_col_dims=1)


@operator("fc", "X W Bias", infer=_fc_spec, lod="X", internal=True, native=True)
def fc(x: Array, w: Array, bias: Array, *, row_axes: int, activation: str = "") -> Array:
    """`activation(x @ w + bias)`: what a pass makes of mul, elementwise_add and an activation."""
    out = _affine(x, w, bias, row_axes, 1)
    return arrays.elementwise(activation, [out], out=out) if activation else out


@fc.gradient("X W Bias")
def fc_grad(
    x: Array,
    w: Array,
    bias_shape: Shape,
    out: Array,
    d_out: Array,
    wanted: Wanted,
    *,
    row_axes: int,
    activation: str,
) -> tuple[Array | None, ...]:
    if activation:
        d_out = PRIMITIVES[activation].gradient(0, d=d_out, out=out)
    rows = as_matrix(d_out, row_axes)
    d_bias = lines.sum_middle(rows[None]).reshape(bias_shape) if wanted[2] else None
    return *_affine_grad(x, w, d_out, wanted, row_axes, 1), d_bias


@fc.row_rule()
def fc_rows(x: Term, w: Term, bias: Term, *, row_axes: int, activation: str) -> Term:
    out = times_weight(x, row_axes, w) + bias.reshape((math.prod(bias.shape),))
    return PRIMITIVES[activation](out) if activation else out


def _oriented(shape: Shape, transpose: bool, is_left: bool) -> Shape:
    """A vector is a row on the left and a column on the right, before any transposing."""
    if len(shape) == 1:
        shape = (1, *shape) if is_left else (*shape, 1)
    return (*shape[:-2], shape[-1], shape[-2]) if transpose else shape


def matmul_shape(x: Shape, y: Shape, transpose_x: bool, transpose_y: bool) -> Shape:
    a, b = _oriented(x, transpose_x, True), _oriented(y, transpose_y, False)
    if a[-1] != b[-2] and -1 not in (a[-1], b[-2]):
        raise ValueError(f"the inner sizes {a[-1]} and {b[-2]} differ")
    rank = max(len(a), len(b))
    batch = []
    for p, q in zip(*((1,) * (rank - len(s)) + s[:-2] for s in (a, b)), strict=True):
        if p != q and p > 1 and q > 1:
            raise ValueError(f"the batch sizes {list(a[:-2])} and {list(b[:-2])} differ")
        batch.append(q if p == 1 or (p == -1 and q > 1) else p)
    rows = () if len(x) == 1 and a[-2] == 1 else (a[-2],)
    columns = () if len(y) == 1 and b[-1] == 1 else (b[-1],)
    return (*batch, *rows, *columns) or (1,)


def _matmul_spec(x: Spec, y: Spec, *, transpose_x: bool, transpose_y: bool) -> Spec:
    return Spec(matmul_shape(x.shape, y.shape, transpose_x, transpose_y))


def _factor(x: Array, transpose: bool, is_left: bool) -> Array:
    if x.ndim == 1:
        x = x[None] if is_left else x[:, None]
    return x.swapaxes(-1, -2) if transpose else x


def _product(a: Array, b: Array, alpha: float) -> Array:
    """`alpha * a @ b`, broadcasting any leading axes."""
    if b.ndim == 2:
        out = product(as_matrix(a, a.ndim - 1), b, scale=alpha)
        return out.reshape(*a.shape[:-1], b.shape[1])
    batch = a.shape[:-2]
    if batch != b.shape[:-2]:
        batch = arrays.broadcast_shapes(batch, b.shape[:-2])
        a, b = (arrays.broadcast_to(m, batch + m.shape[-2:]) for m in (a, b))
    return batched_product(a, b, alpha)


@operator("matmul", "X Y", infer=_matmul_spec, lod="X", native=True)
def matmul(
    x: Array, y: Array, *, transpose_x: bool = False, transpose_y: bool = False, alpha: float = 1.0
) -> Array:
    out = _product(_factor(x, transpose_x, True), _factor(y, transpose_y, False), alpha)
    if x.ndim > 1 and y.ndim > 1:
        return out
    return out.reshape(matmul_shape(x.shape, y.shape, transpose_x, transpose_y))


def _gradient_of_factor(full: Array, factor: Array, transpose: bool, shape: Shape) -> Array:
    """Sum over the axes along which `factor` was broadcast, and undo its orientation."""
    full = sum_to_shape(full, (1,) * (full.ndim - factor.ndim) + factor.shape[-full.ndim :])
    full = full.reshape(factor.shape)
    return (full.swapaxes(-1, -2) if transpose else full).reshape(shape)


@matmul.gradient("X Y")
def matmul_grad(
    x: Array,
    y: Array,
    d_out: Array,
    wanted: Wanted,
    *,
    transpose_x: bool,
    transpose_y: bool,
    alpha: float,
) -> tuple[Array | None, Array | None]:
    a, b = _factor(x, transpose_x, True), _factor(y, transpose_y, False)
    d = d_out.reshape(
        *arrays.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]
    )
    d_x = d_y = None
    if wanted[0]:
        d_x = _gradient_of_factor(_product(d, b.swapaxes(-1, -2), alpha), a, transpose_x, x.shape)
    if wanted[1]:
        if b.ndim == 2:
            a, d = as_matrix(a, a.ndim - 1), as_matrix(d, d.ndim - 1)
        if transpose_y:
            full = _product(d.swapaxes(-1, -2), a, alpha).swapaxes(-1, -2)
        else:
            full = _product(a.swapaxes(-1, -2), d, alpha)
        d_y = _gradient_of_factor(full, b, transpose_y, y.shape)
    return d_x, d_y


@matmul.row_rule()
def matmul_rows(x: Term, y: Term, *, transpose_x: bool, transpose_y: bool, alpha: float) -> Term:
    if y.ndim == 2 and not y.has_rows and not transpose_x:
        return times_weight(x, x.ndim - 1, y, transpose_y) * alpha
    rank = max(x.ndim, y.ndim)
    if min(x.ndim, y.ndim) < 2 or rank < 3:
        raise NoCompiledForm("it multiplies across the rows of the batch")
    x, y = (term.reshape((1,) * (rank - term.ndim) + term.shape) for term in (x, y))
    leading = (x if x.has_rows else y).shape[:1]
    x, y = (t if t.shape[0] == 1 else t.lined_up_with(leading) for t in (x, y))
    folds = x.around(rank - 2)[0]
    if y.around(rank - 2)[0] != folds or row_shape(x.shape[:-2]) != row_shape(y.shape[:-2]):
        raise NoCompiledForm("it broadcasts one factor within a row")
    shape = matmul_shape(x.shape, y.shape, transpose_x, transpose_y)
    depth = x.shape[-2 if transpose_x else -1]
    grid, flips = (folds, shape[-2], shape[-1]), (transpose_x, transpose_y)
    row = steps.compute("matmul", grid, x.row, y.row, scalars=(depth, alpha), detail=flips)
    return x.like(row, shape)
