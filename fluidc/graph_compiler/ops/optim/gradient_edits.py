"""What happens to gradients on their way to an optimizer. Each may be dense or a set of rows."""

from typing import Any

import numpy as np

from fluidc._kernels import rowwise, updates
from fluidc._kernels.tables import sum_rows
from fluidc.graph_compiler.ops.operands import dense_form
from fluidc.graph_compiler.ops.registry import Spec, operator
from fluidc.graph_compiler.ops.values import Array, SelectedRows

Gradient = Array | SelectedRows


def like_each(x: list[Any]) -> list[Spec]:
    return [Spec(each.shape, each.dtype, 0, each.type) for each in x]


@operator("dense_gradient", lod="X", internal=True)
def dense_gradient(x: Gradient) -> Array:
    return dense_form(x)


@operator("split_rows", outputs="Merged Values", lod="X", internal=True)
def split_rows(x: Gradient) -> tuple[Gradient, Array]:
    """The gradient without repeated rows, and the numbers that it holds."""
    if not isinstance(x, SelectedRows):
        return x, x
    rows, values = updates.merge_rows(*x)
    return SelectedRows(rows, values, x.height), values


@operator("join_rows", "Merged Values", lod="Merged", internal=True)
def join_rows(merged: Gradient, values: Array) -> Gradient:
    """`merged`, holding other numbers."""
    if not isinstance(merged, SelectedRows):
        return values
    return SelectedRows(merged.rows, values, merged.height)


@operator("clip_by_global_norm", "X*", "Out*", infer=like_each)
def clip_by_global_norm(x: list[Gradient], *, max_norm: float) -> list[Gradient]:
    parts = list(map(split_rows.compute, x))
    merged, values = [part[0] for part in parts], [part[1] for part in parts]
    norm = updates.norm(values)
    if norm <= max_norm:
        return merged
    return list(map(join_rows.compute, merged, updates.scaled(values, max_norm / norm)))


@operator("weight_decay", "X Grad")
def weight_decay(x: Array, grad: Gradient, *, coeff: float, l1: bool = False) -> Array:
    pull = rowwise.elementwise("sign", (x,)) if l1 else x
    return rowwise.elementwise("add_scaled", (dense_gradient.compute(grad), pull), (coeff,))


@operator("merge_selected_rows", infer=lambda x: like_each([x])[0])
def merge_selected_rows(x: Gradient) -> Gradient:
    if not isinstance(x, SelectedRows):
        return x
    rows, slots = np.unique(x.rows, return_inverse=True)
    return SelectedRows(rows, sum_rows(slots, x.values, len(rows)), x.height)


@operator("get_tensor_from_selected_rows", infer=lambda x: Spec((-1, *x.shape[1:])))
def get_tensor_from_selected_rows(x: Gradient) -> Array:
    return x.values if isinstance(x, SelectedRows) else x


@operator("error_clip", lod="X", internal=True)
def error_clip(x: Array, *, min: float, max: float) -> Array:
    """Passes a value on, and clips the gradient that comes back."""
    return x


@error_clip.gradient("X")
def error_clip_grad(d_out: Array, *, min: float, max: float) -> Array:
    return np.clip(d_out, min, max)
