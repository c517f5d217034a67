"""Copying, converting, scaling, adding up and clipping. Sparse gradients stay sparse here."""

import functools
import math
from typing import Any

import numpy as np

from fluidc.errors import NoCompiledForm
from fluidc.graph_compiler.dtypes import VarType, as_numpy_dtype
from fluidc.graph_compiler.ops.algebra import pointwise
from fluidc.graph_compiler.ops.algebra.checked import arithmetic, exact_limit
from fluidc.graph_compiler.ops.algebra.formulas import of_one_shape
from fluidc.graph_compiler.ops.algebra.terms import Term
from fluidc.graph_compiler.ops.axis_rules import element_wise
from fluidc.graph_compiler.ops.control.gradients import sum_of
from fluidc.graph_compiler.ops.math.elementwise import check_same_shape
from fluidc.graph_compiler.ops.math.products import matmul_shape
from fluidc.graph_compiler.ops.operands import check_same_dtype, dense_form, numeric, only_element
from fluidc.graph_compiler.ops.optim.gradient_edits import join_rows, shrinking_factor
from fluidc.graph_compiler.ops.registry import Reach, Sparse, Spec, operator
from fluidc.graph_compiler.ops.values import Array, SelectedRows, Shape, describe
from fluidc.runtime import arrays, lines

Tensor = Array | SelectedRows


def _same_kind_spec(x: Spec) -> Spec:
    return Spec(x.shape, type=x.type)


@operator("assign", infer=_same_kind_spec, lod="X", axes=element_wise(), native=True, copies=True)
def assign(x: Any) -> Any:
    if x is None:
        raise TypeError("its input has no value")
    return x


@assign.gradient("X")
def passed_on(d_out: Any) -> Any:
    return d_out


@assign.row_rule(any_dtype=True)
def unchanged(x: Term) -> Term:
    return x


def _cast_spec(x: Spec, *, out_dtype: int) -> Spec:
    return Spec(x.shape, out_dtype)


@operator("cast", infer=_cast_spec, lod="X", axes=element_wise(), native=True)
def cast(x: Tensor, *, out_dtype: int) -> Array:
    return dense_form(x).astype(as_numpy_dtype(out_dtype), copy=False)


@cast.gradient("X")
def cast_grad(x: Array, d_out: Array) -> Array:
    return d_out.astype(x.dtype, copy=False)


@cast.row_rule(any_dtype=True, maps=True)
def cast_rows(x: Term, *, out_dtype: int) -> Term:
    dtype = as_numpy_dtype(out_dtype)
    if dtype == x.region.dtype or (dtype.kind == "i" and np.can_cast(x.dtype, dtype)):
        return x.seen_as(dtype)
    if dtype == np.bool_:
        return pointwise.not_equal(x, 0)
    if dtype.kind != "i" or dtype.itemsize < 4 or x.dtype.kind != "f":
        raise NoCompiledForm(f"it converts to {dtype} among {x.region.dtype} tensors")
    # What does not fit becomes the lowest integer, as on x86. Adding 0 clears a zero's sign.
    lowest = float(np.iinfo(dtype).min)
    return pointwise.where(abs(x) < -lowest, pointwise.truncated(x) + 0.0, lowest).seen_as(dtype)


def _affine(x: Any, factor: Any, bias: float, bias_after: bool = True) -> Any:
    if not bias_after and bias:
        return _affine(_affine(x, 1.0, bias), factor, 0.0)
    if arrays.is_tensor(factor):
        scaled = pointwise.multiply(x, arrays.converted(factor, x.dtype))
        return _affine(scaled, 1.0, bias) if bias else scaled
    if arrays.is_real(x):
        # Adding -0.0 changes nothing, not even the sign of a zero.
        return pointwise.scale(x, factor, bias or -0.0)
    if x.dtype.kind == "f":
        return _affine(x.astype(np.float32), factor, bias).astype(x.dtype)
    # As in Fluid, the two numbers are truncated to the tensor's integer type.
    out = arrays.converted(numeric(x), np.int64) * int(factor) + int(bias)
    return out.astype(x.dtype, copy=False)


def _factor(x: Any, scale_tensor: Array | None, scale: float) -> Any:
    if scale_tensor is None:
        return scale
    if arrays.is_deferred(scale_tensor) and arrays.is_tensor(x) and arrays.is_real(x):
        return scale_tensor.reshape(())
    return only_element(scale_tensor, "the scale")


@operator(
    "scale", "X ScaleTensor?", infer=_same_kind_spec, lod="X", axes=element_wise(), native=True
)
def scale(
    x: Tensor,
    scale_tensor: Array | None,
    *,
    scale: float = 1.0,
    bias: float = 0.0,
    bias_after_scale: bool = True,
) -> Tensor:
    factor = _factor(x, scale_tensor, scale)
    if isinstance(x, SelectedRows):
        if not bias:
            return x._replace(values=_affine(x.values, factor, 0.0))
        x = x.to_dense()
    return _affine(x, factor, bias, bias_after_scale)


@scale.gradient("X")
def scale_grad(scale_tensor: Array | None, d_out: Array, *, scale: float) -> Array:
    if scale_tensor is None and scale == 1:
        return d_out
    return _affine(d_out, _factor(d_out, scale_tensor, scale), 0.0)


@scale.row_rule(any_dtype=True, maps=True)
def scale_rows(x: Term, *, scale: float, bias: float, bias_after_scale: bool) -> Term:
    if x.dtype == x.region.dtype:
        return _affine(x, scale, bias, bias_after_scale)
    if not max(abs(scale), abs(bias)) <= exact_limit(x.region.dtype):
        raise NoCompiledForm("a float cannot hold its numbers")
    parts = (lambda x: x * int(scale)), (lambda x: x + int(bias))
    first, second = parts if bias_after_scale else parts[::-1]
    return arithmetic(second, arithmetic(first, x))


@operator("increment", lod="X", native=True)
def increment(x: Array, *, step: float = 1.0) -> Array:
    if x.size != 1:
        raise ValueError(f"X must hold one number, but is {describe(x)}")
    return numeric(x) + x.dtype.type(step)


increment.gradient("X")(passed_on)


@increment.row_rule(any_dtype=True, reach=Reach.CHECKED)
def increment_rows(x: Term, *, step: float) -> Term:
    if math.prod(x.shape) != 1:
        raise NoCompiledForm("it needs one number")
    return scale_rows(x, scale=1.0, bias=step, bias_after_scale=True)


def _sum_spec(x: list[Spec]) -> Spec:
    for term in x:
        check_same_shape(x[0].shape, term.shape)
    is_sparse = all(term.type == VarType.SELECTED_ROWS for term in x)
    return Spec(x[0].shape, type=VarType.SELECTED_ROWS if is_sparse else VarType.LOD_TENSOR)


def _checked_sum(a: Array, b: Array) -> Array:
    check_same_shape(a.shape, b.shape)
    check_same_dtype(a, b)
    return pointwise.add(a, b)


@operator("sum", "X*", infer=_sum_spec, lod="X", axes=element_wise(), native=True)
def sum_all(x: list[Any]) -> Tensor:
    if not all(isinstance(term, SelectedRows) for term in x):
        return functools.reduce(_checked_sum, map(numeric, x))
    for term in x:
        check_same_shape(*((part.height, *part.values.shape[1:]) for part in (x[0], term)))
        check_same_dtype(x[0].values, term.values)
    return sum_of(x)


@sum_all.gradient("X")
def sum_grad(x_shape: list[Shape], d_out: Array) -> list[Array]:
    return [d_out] * len(x_shape)


@sum_all.row_rule(maps=True)
def sum_rows(x: list[Term]) -> Term:
    return functools.reduce(pointwise.add, of_one_shape(*x))


def _clip_spec(x: Spec, *, min: float, max: float) -> Spec:
    if not min <= max:
        raise ValueError(f"max must not be below min, but they are {max} and {min}")
    return _same_kind_spec(x)


@operator(
    "clip",
    "X Min? Max?",
    infer=_clip_spec,
    lod="X",
    axes=element_wise(),
    native=True,
    sparse=Sparse.ROWS_ONLY,
)
def clip(x: Tensor, *, min: float, max: float) -> Tensor:
    if isinstance(x, SelectedRows):
        x = x.merged()
        return join_rows(x, clip(x.values, min=min, max=max))
    if arrays.is_real(x):
        return pointwise.clip(x, min, max)
    out = numeric(x).copy()
    for bound, beyond in ((min, x < min), (max, x > max)):
        if beyond.any():
            out[beyond] = bound
    return out


@operator(
    "clip_by_tensors", "X Min? Max?", lod="X", axes=element_wise(), composite=True, internal=True
)
def clip_by_tensors(build: Any, x: Any, min_: Any, max_: Any, *, min: float, max: float) -> Any:
    """What lowering makes of a `clip` in which Paddle gives a bound as a tensor."""
    if min_ is not None:
        x, min = build("elementwise_max", x, min_), -np.inf
    if max_ is not None:
        x, max = build("elementwise_min", x, max_), np.inf
    return build("clip", x, min=min, max=max)


@clip.gradient("X")
def clip_grad(x: Array, d_out: Array, *, min: float, max: float) -> Array:
    return pointwise.clip.gradient(0, d=d_out, x=x, scalars=(min, max))


@clip.row_rule(maps=True)
def clip_rows(x: Term, *, min: float, max: float) -> Term:
    return pointwise.clip(x, min, max)


def _norm(x: Array) -> Array:
    """One float64. Squares may overflow or vanish in the tensor's own precision."""
    if x.dtype.kind != "f":
        raise ValueError(f"expected floating-point numbers, but got {x.dtype}")
    return lines.norm([arrays.converted(x, np.float64)])


def _clip_by_norm_spec(x: Spec, *, max_norm: float) -> Spec:
    if not max_norm > 0:
        raise ValueError(f"max_norm must be positive, but is {max_norm}")
    return _same_kind_spec(x)


@operator("clip_by_norm", infer=_clip_by_norm_spec, lod="X", native=True, sparse=Sparse.ROWS_ONLY)
def clip_by_norm(x: Tensor, *, max_norm: float) -> Tensor:
    if isinstance(x, SelectedRows):
        x = x.merged()
        return x._replace(values=clip_by_norm(x.values, max_norm=max_norm))
    return _affine(x, shrinking_factor(_norm(x), max_norm), 0.0)


@clip_by_norm.gradient("X")
def clip_by_norm_grad(x: Array, d_out: Array, *, max_norm: float) -> Array:
    norm = _norm(x).item()
    if norm <= max_norm:
        return d_out
    along_x = float(np.multiply(x, d_out, dtype=np.float64).sum()) / norm**2
    return _affine(d_out - x * along_x, max_norm / norm, 0.0)


def _addmm_spec(input: Spec, x: Spec, y: Spec) -> Spec:
    if not len(x.shape) == len(y.shape) == 2:
        raise ValueError("x and y must be matrices")
    product = matmul_shape(x.shape, y.shape, transpose_x=False, transpose_y=False)
    if len(input.shape) == 2:
        # Either may be the one that is broadcast.
        product = tuple(b if a == 1 else a for a, b in zip(product, input.shape, strict=True))
    return Spec(product)


@operator("addmm", "Input X Y", infer=_addmm_spec, lod="Input", composite=True)
def addmm(build: Any, input: Any, x: Any, y: Any, *, alpha: float = 1.0, beta: float = 1.0) -> Any:
    scaled = build("scale", input, scale=beta)
    return build("elementwise_add", scaled, build("matmul", x, y, alpha=alpha))
