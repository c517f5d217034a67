"""What happens to gradients on their way to an optimizer. Each may be dense or a set of rows."""

from typing import Any

from fluidc.graph_compiler.ops.algebra import pointwise
from fluidc.graph_compiler.ops.axis_rules import element_wise
from fluidc.graph_compiler.ops.operands import dense_form
from fluidc.graph_compiler.ops.registry import Sparse, Spec, operator
from fluidc.graph_compiler.ops.sizes import check_floats, check_shape
from fluidc.graph_compiler.ops.values import Array, SelectedRows
from fluidc.runtime import arrays, lines, tables

Gradient = Array | SelectedRows


def like_each(x: list[Any]) -> list[Spec]:
    return [Spec(each.shape, each.dtype, 0, each.type) for each in x]


@operator("dense_gradient", lod="X", internal=True, native=True)
def dense_gradient(x: Gradient) -> Array:
    return dense_form(x)


@operator("split_rows", outputs="Merged Values", lod="X", internal=True, native=True)
def split_rows(x: Gradient) -> tuple[Gradient, Array]:
    """The gradient without repeated rows, and the numbers that it holds."""
    if not isinstance(x, SelectedRows):
        return x, x
    merged = x.merged()
    return merged, merged.values


@operator("join_rows", "Merged Values", lod="Merged", internal=True, native=True)
def join_rows(merged: Gradient, values: Array) -> Gradient:
    """`merged`, holding other numbers."""
    if not isinstance(merged, SelectedRows):
        return values
    if arrays.is_deferred(values):
        is_row = merged.rows.reshape((-1, *[1] * (values.ndim - 1))) != tables.NO_ROW
        values = pointwise.where(is_row, values, 0)
    return merged._replace(values=values)


def shrinking_factor(norm: Array, max_norm: float) -> Array:
    return pointwise.where(norm <= max_norm, 1.0, max_norm / norm)


@operator(
    "clip_by_global_norm", "X*", "Out*", infer=like_each, native=True, sparse=Sparse.PASSED_IN
)
def clip_by_global_norm(x: list[Gradient], *, max_norm: float) -> list[Gradient]:
    parts = list(map(split_rows.compute, x))
    factor = shrinking_factor(lines.norm([values for _, values in parts]), max_norm)
    factors = {dtype: arrays.converted(factor, dtype) for dtype in {v.dtype for _, v in parts}}
    clipped = []
    for merged, values in parts:
        scaled = pointwise.multiply(values, factors[values.dtype])
        clipped.append(
            merged._replace(values=scaled) if isinstance(merged, SelectedRows) else scaled
        )
    return clipped


@operator("weight_decay", "X Grad", native=True, sparse=Sparse.PASSED_IN)
def weight_decay(x: Array, grad: Gradient, *, coeff: float, l1: bool = False) -> Array:
    grad = dense_form(grad)
    check_floats(x, grad)
    check_shape("the gradient", grad.shape, x.shape)
    return arrays.elementwise("add_scaled", (grad, pointwise.sign(x) if l1 else x), (coeff,))


@operator("merge_selected_rows", infer=lambda x: like_each([x])[0], native=True)
def merge_selected_rows(x: Gradient) -> Gradient:
    return x.merged() if isinstance(x, SelectedRows) else x


@operator("get_tensor_from_selected_rows", infer=lambda x: Spec((-1, *x.shape[1:])))
def get_tensor_from_selected_rows(x: Gradient) -> Array:
    return x.values if isinstance(x, SelectedRows) else x


@operator("error_clip", lod="X", axes=element_wise(), internal=True, native=True)
def error_clip(x: Array, *, min: float, max: float) -> Array:
    """Passes a value on, and clips the gradient that comes back."""
    return x


@error_clip.gradient("X")
def error_clip_grad(d_out: Array, *, min: float, max: float) -> Array:
    return pointwise.clip(d_out, min, max)
