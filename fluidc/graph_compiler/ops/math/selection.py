"""Finding the largest and smallest elements, and sorting."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from fluidc.errors import NoCompiledForm
from fluidc.graph_compiler.dtypes import VarType, as_numpy_dtype
from fluidc.graph_compiler.ops.algebra import row_ops
from fluidc.graph_compiler.ops.algebra.axes import best_so_far, largest, smallest, total
from fluidc.graph_compiler.ops.algebra.checked import exact_limit
from fluidc.graph_compiler.ops.algebra.pointwise import equal
from fluidc.graph_compiler.ops.algebra.primitives import Reduction
from fluidc.graph_compiler.ops.algebra.row_ops import ONE_A_LINE
from fluidc.graph_compiler.ops.algebra.terms import Term
from fluidc.graph_compiler.ops.axis_rules import AxisLink, Use, all_but, along_last
from fluidc.graph_compiler.ops.operands import checked_axis, dense_form, numeric, only_element
from fluidc.graph_compiler.ops.registry import Spec, operator
from fluidc.graph_compiler.ops.values import Array, Shape
from fluidc.runtime import arrays, selection, tables


def _position_spec(x: Spec, *, axis: int, keepdims: bool, dtype: int) -> Spec:
    dtype = VarType.INT64 if dtype < 0 else dtype
    if not x.shape:
        return Spec((), dtype)
    axis = checked_axis(axis, len(x.shape))
    return Spec(x.shape[:axis] + (1,) * keepdims + x.shape[axis + 1 :] or (1,), dtype)


def _position_axes(use: Use) -> Iterator[AxisLink]:
    return all_but(use, "X", [use.attrs["axis"]], drops=not use.attrs["keepdims"])


def _declare_position(type: str, find: Callable[..., Array], extreme: Reduction) -> None:
    @operator(type, infer=_position_spec, axes=_position_axes, native=True)
    def compute(x: Array, *, axis: int, keepdims: bool = False, dtype: int = -1) -> Array:
        x = dense_form(x)
        if arrays.is_deferred(x):
            axis = checked_axis(axis, x.ndim)
            found = selection.first_extreme(x.swapaxes(axis, -1), extreme is largest)
            positions = found.swapaxes(axis, -1)
            if not keepdims and x.ndim > 1:
                positions = positions.reshape(x.shape[:axis] + x.shape[axis + 1 :])
        else:
            positions = find(x, axis, keepdims=keepdims or x.ndim == 1)
        return positions.astype(np.int64 if dtype < 0 else as_numpy_dtype(dtype), copy=False)

    @compute.row_rule()
    def rows(x: Term, *, axis: int, keepdims: bool, dtype: int) -> Term:
        spec = _position_spec(Spec(x.shape), axis=axis, keepdims=keepdims, dtype=dtype)
        axis = checked_axis(axis, x.ndim)
        lines, after = x.around(axis)
        if x.shape[axis] > exact_limit(x.region.dtype):
            raise NoCompiledForm("a float cannot hold its positions")
        if after == 1:
            grid, sign = row_ops.Grid(1, lines, x.shape[axis]), 1 if extreme is largest else -1
            row_op = row_ops.make("first_best", grid, [x.row], (sign,), outputs=[ONE_A_LINE])
            return Term(row_op.writes[0], spec.shape, x.region, as_numpy_dtype(spec.dtype))
        earlier = total(equal(best_so_far(x, axis, extreme)[1], 0), (axis,))
        return earlier.reshape(spec.shape).seen_as(as_numpy_dtype(spec.dtype))


_declare_position("arg_max", np.ndarray.argmax, largest)
_declare_position("arg_min", np.ndarray.argmin, smallest)


def _placed(shape: Shape, indices: Array, values: Array, axis: int) -> Array:
    out = np.zeros(shape, values.dtype)
    np.put_along_axis(out, indices, values, axis)
    return out


def _sorted_specs(x: Spec, *, axis: int) -> tuple[Spec, Spec]:
    checked_axis(axis, len(x.shape))
    return Spec(x.shape), Spec(x.shape, VarType.INT64)


@operator(
    "argsort",
    "X",
    "Out Indices",
    infer=_sorted_specs,
    lod="X",
    axes=lambda use: all_but(use, "X", [use.attrs["axis"]]),
)
def argsort(x: Array, *, axis: int = -1, descending: bool = False) -> tuple[Array, Array]:
    x = dense_form(x)
    if descending:
        # Reversing before and after keeps ties in order; negating would misplace NaN and overflow.
        backwards = np.flip(x, axis).argsort(axis, kind="stable")
        indices = x.shape[axis] - 1 - np.flip(backwards, axis)
    else:
        indices = x.argsort(axis, kind="stable")
    return np.take_along_axis(x, indices, axis), indices.astype(np.int64, copy=False)


@argsort.gradient("X")
def argsort_grad(indices: Array, d_out: Array, *, axis: int) -> Array:
    return _placed(indices.shape, indices, d_out, axis)


def _top_specs(x: Spec, k_: Spec | None, *, k: int) -> tuple[Spec, Spec]:
    size = x.shape[-1] if x.shape else -1
    if k_ is None and (k < 1 or 0 <= size < k):
        raise ValueError(f"k must be between 1 and the last size of {list(x.shape)}, but is {k}")
    shape = (*x.shape[:-1], k if k_ is None else -1)
    return Spec(shape), Spec(shape, VarType.INT64)


@operator("top_k", "X K?", "Out Indices", infer=_top_specs, lod="X", axes=along_last(), native=True)
def top_k(x: Array, k_: Array | None, *, k: int = 1) -> tuple[Array, Array]:
    x, k = numeric(x), k if k_ is None else only_element(k_, "k")
    if x.itemsize >= 4:
        return selection.top_k(x, k)
    values, indices = selection.top_k(x.astype(np.float32), k)
    return values.astype(x.dtype), indices


@top_k.gradient("X")
def top_k_grad(x_shape: Shape, indices: Array, d_out: Array) -> Array:
    lines = math.prod(x_shape[:-1])
    starts = (arrays.positions(lines) * x_shape[-1]).reshape((*x_shape[:-1], 1))
    return tables.sum_rows(starts + indices, d_out, math.prod(x_shape)).reshape(x_shape)
