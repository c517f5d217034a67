"""Matrix products."""

import math

from fluidc.errors import NoCompiledForm
from fluidc.graph_compiler.ops.algebra.following import following
from fluidc.graph_compiler.ops.algebra.moves import insert_axis
from fluidc.graph_compiler.ops.algebra.primitives import PRIMITIVES, Tensor
from fluidc.graph_compiler.ops.algebra.products import (
    as_matrix,
    matrix_product,
    product_shape,
    times_weight,
)
from fluidc.graph_compiler.ops.algebra.terms import Term
from fluidc.graph_compiler.ops.axis_rules import AxesRule, all_but
from fluidc.graph_compiler.ops.registry import Spec, Wanted, operator, parse_slots
from fluidc.graph_compiler.ops.sizes import unify
from fluidc.graph_compiler.ops.values import Array, Shape
from fluidc.runtime import arrays, lines
from fluidc.runtime.products import product, weight_gradient

# The activations that `fc` can apply, since their gradients need only their results.
FUSED_ACTIVATIONS = ("sigmoid", "tanh", "relu")


def _mul_spec(x: Spec, y: Spec, *, x_num_col_dims: int, y_num_col_dims: int) -> Spec:
    if not (0 < x_num_col_dims < len(x.shape) and 0 < y_num_col_dims < len(y.shape)):
        raise ValueError(
            f"cannot make matrices with {x_num_col_dims} and {y_num_col_dims} leading axes as rows"
        )
    columns, rows = x.shape[x_num_col_dims:], y.shape[:y_num_col_dims]
    if -1 not in columns + rows and not unify(math.prod(columns), math.prod(rows)):
        raise ValueError(f"the inner sizes {list(columns)} and {list(rows)} differ")
    return Spec(x.shape[:x_num_col_dims] + y.shape[y_num_col_dims:])


def _rows_of_x(attribute: str) -> AxesRule:
    return lambda use: all_but(use, "X", range(use.attrs[attribute], use.rank()))


def _affine(x: Array, y: Array, bias: Array | None, x_rows: int, y_rows: int) -> Array:
    out = product(as_matrix(x, x_rows), as_matrix(y, y_rows), bias)
    return out.reshape(x.shape[:x_rows] + y.shape[y_rows:])


def _affine_grad(
    x: Array, y: Array, d_out: Array, wanted: Wanted, x_rows: int, y_rows: int
) -> tuple[Array | None, Array | None]:
    a, b, d = as_matrix(x, x_rows), as_matrix(y, y_rows), as_matrix(d_out, x_rows)
    d_x = product(d, b.T).reshape(x.shape) if wanted[0] else None
    return d_x, weight_gradient(a, d, b).reshape(y.shape) if wanted[1] else None


@operator("mul", "X Y", infer=_mul_spec, lod="X", axes=_rows_of_x("x_num_col_dims"), native=True)
def mul(x: Array, y: Array, *, x_num_col_dims: int = 1, y_num_col_dims: int = 1) -> Array:
    return _affine(x, y, None, x_num_col_dims, y_num_col_dims)


@mul.gradient("X Y")
def mul_grad(
    x: Array, y: Array, d_out: Array, wanted: Wanted, *, x_num_col_dims: int, y_num_col_dims: int
) -> tuple[Array | None, Array | None]:
    return _affine_grad(x, y, d_out, wanted, x_num_col_dims, y_num_col_dims)


@mul.row_rule()
def mul_rows(x: Term, y: Term, *, x_num_col_dims: int, y_num_col_dims: int) -> Term:
    if y_num_col_dims != 1:
        raise NoCompiledForm("its weight is not a matrix")
    return times_weight(x, x_num_col_dims, y)


def _fc_spec(x: Spec, w: Spec, *, row_axes: int) -> Spec:
    return _mul_spec(x, w, x_num_col_dims=row_axes, y_num_col_dims=1)


@operator(
    "fc",
    "X W Bias",
    infer=_fc_spec,
    lod="X",
    axes=_rows_of_x("row_axes"),
    internal=True,
    native=True,
)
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


def _as_matrices(x: Shape, y: Shape) -> tuple[Shape, Shape]:
    """A vector is a row on the left and a column on the right, before any transposing."""
    return (1, *x) if len(x) == 1 else x, (*y, 1) if len(y) == 1 else y


def matmul_shape(x: Shape, y: Shape, transpose_x: bool, transpose_y: bool) -> Shape:
    if not x or not y:
        raise ValueError("a factor needs at least one axis")
    *batch, height, width = product_shape(*_as_matrices(x, y), transpose_x, transpose_y)
    rows = () if len(x) == 1 and height == 1 else (height,)
    columns = () if len(y) == 1 and width == 1 else (width,)
    return (*batch, *rows, *columns) or (1,)


def _matmul_spec(x: Spec, y: Spec, *, transpose_x: bool, transpose_y: bool) -> Spec:
    return Spec(matmul_shape(x.shape, y.shape, transpose_x, transpose_y))


def _factors(x: Array, y: Array) -> tuple[Array, Array]:
    return x[None] if x.ndim == 1 else x, y[:, None] if y.ndim == 1 else y


def _of_any_ranks(x: Tensor, y: Tensor, *, transpose_x: bool, transpose_y: bool) -> Tensor:
    a, b = insert_axis(x, 0) if x.ndim == 1 else x, insert_axis(y, 1) if y.ndim == 1 else y
    out = matrix_product(a, b, transpose_x, transpose_y, 1.0)
    return out.reshape(matmul_shape(x.shape, y.shape, transpose_x, transpose_y))


_matmul_axes = following(_of_any_ranks, parse_slots("X Y"))


@operator("matmul", "X Y", infer=_matmul_spec, lod="X", axes=_matmul_axes, native=True)
def matmul(
    x: Array, y: Array, *, transpose_x: bool = False, transpose_y: bool = False, alpha: float = 1.0
) -> Array:
    out = matrix_product(*_factors(x, y), transpose_x, transpose_y, alpha)
    if x.ndim > 1 and y.ndim > 1:
        return out
    return out.reshape(matmul_shape(x.shape, y.shape, transpose_x, transpose_y))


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
    a, b = _factors(x, y)
    d = d_out.reshape(product_shape(a.shape, b.shape, transpose_x, transpose_y))
    arguments = a, b, transpose_x, transpose_y, alpha
    d_x = matrix_product.pull_back(0, d, *arguments).reshape(x.shape) if wanted[0] else None
    d_y = matrix_product.pull_back(1, d, *arguments).reshape(y.shape) if wanted[1] else None
    return d_x, d_y


@matmul.row_rule()
def matmul_rows(x: Term, y: Term, *, transpose_x: bool, transpose_y: bool, alpha: float) -> Term:
    return matrix_product(x, y, transpose_x, transpose_y, alpha)
