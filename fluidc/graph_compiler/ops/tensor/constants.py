"""Operators that make tensors of known values."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fluidc.errors import NoCompiledForm
from fluidc.graph_compiler.dtypes import VarType, as_numpy_dtype
from fluidc.graph_compiler.ops.algebra.terms import Term
from fluidc.graph_compiler.ops.algebra.typed import typed_inputs
from fluidc.graph_compiler.ops.axis_rules import element_wise, sized_like_batch
from fluidc.graph_compiler.ops.named_sizes import NamedSizes
from fluidc.graph_compiler.ops.operands import checked_axis, dense_form, only_element
from fluidc.graph_compiler.ops.registry import Spec, operator, parse_slots
from fluidc.graph_compiler.ops.sizes import hints_in, integers_from
from fluidc.graph_compiler.ops.values import Array, Lod, Shape, describe
from fluidc.runtime import arrays
from fluidc.runtime.dimensions import larger

FLOAT32 = VarType.FP32.value
SHAPE_SLOTS = "ShapeTensor#? ShapeTensorList#*?"


def requested_spec(
    shape_tensor: Spec | None,
    shape_tensor_list: list[Spec],
    dimensions: NamedSizes,
    *,
    shape: Sequence[int],
    dtype: int,
) -> Spec:
    given = typed_inputs(parse_slots(SHAPE_SLOTS), [shape_tensor, shape_tensor_list], dimensions)
    hints = hints_in(shape) if shape_tensor is None else [None]
    return Spec(tuple(integers_from(given[0], given[1], shape, hints)) or (1,), dtype)


def requested_shape(tensor: Array | None, sizes: list[Array], shape: Sequence[int]) -> Shape:
    """The shape in a tensor, or else in a list of tensors, or else in the attribute."""
    shape = integers_from(tensor, sizes, shape)
    if any(size < 0 for size in shape):
        raise ValueError(f"a shape cannot have a negative size, but is {list(shape)}")
    return tuple(shape) or (1,)


def with_batch_size(shape: Sequence[int], axis: int, like: Shape, like_axis: int) -> Shape:
    """`shape`, whose size along `axis` is that of `like` along `like_axis`."""
    sizes = list(shape)
    sizes[checked_axis(axis, len(sizes))] = like[checked_axis(like_axis, len(like))]
    return tuple(sizes)


def batch_size_like_spec(
    input: Spec, *, shape: Sequence[int], dtype: int, input_dim_idx: int, output_dim_idx: int
) -> Spec:
    like = input.shape or (-1,) * (input_dim_idx + 1)
    return Spec(with_batch_size(shape, output_dim_idx, like, input_dim_idx), dtype)


def _exact(value: float, text: str) -> float:
    """A file holds `value` as a float32, so the exact number travels as text."""
    if not text:
        return value
    return int(text) if text.lstrip("-").isdigit() else float(text)


def _filled(shape: Shape, dtype: np.dtype[Any], value: float) -> Array:
    if dtype.kind in "iu":
        span = 256**dtype.itemsize
        lowest = -span // 2 if dtype.kind == "i" else 0
        if not lowest <= value < lowest + span:
            raise ValueError(f"{dtype} cannot hold {value}")
        value = value if arrays.is_deferred(value) else int(value)
    if arrays.is_deferred(value) and tuple(shape) == (1,):
        return arrays.size_tensor([value], dtype)
    return arrays.full(shape, value, dtype)


@operator("fill_constant", SHAPE_SLOTS + " ValueTensor?", infer=requested_spec, native=True)
def fill_constant(
    shape_tensor: Array | None,
    shape_tensor_list: list[Array],
    value_tensor: Array | None,
    *,
    shape: Sequence[int] = (),
    dtype: int = FLOAT32,
    value: float = 0.0,
    str_value: str = "",
) -> Array:
    if value_tensor is None:
        value = _exact(value, str_value)
    else:
        value = only_element(value_tensor, "the value")
    sizes = requested_shape(shape_tensor, shape_tensor_list, shape)
    return _filled(sizes, as_numpy_dtype(dtype), value)


@operator(
    "fill_constant_batch_size_like",
    "Input",
    infer=batch_size_like_spec,
    axes=sized_like_batch,
    native=True,
)
def fill_constant_batch_size_like(
    input: Array,
    input_lod: Lod,
    *,
    shape: Sequence[int],
    dtype: int = FLOAT32,
    value: float = 0.0,
    str_value: str = "",
    input_dim_idx: int = 0,
    output_dim_idx: int = 0,
) -> Array:
    """The batch size of a LoD tensor is its number of sequences."""
    like = (input_lod[-1].shape[0] - 1,) if input_lod and input_dim_idx == 0 else input.shape
    sizes = with_batch_size(shape, output_dim_idx, like, input_dim_idx)
    return _filled(sizes, as_numpy_dtype(dtype), _exact(value, str_value))


def _filled_like(x: Term, shape: Shape, dtype: np.dtype[Any], value: float) -> Term:
    if dtype != x.region.dtype:
        raise NoCompiledForm(f"its result is not {x.region.dtype}")
    return x.region.filled(shape, value)


@fill_constant_batch_size_like.row_rule(any_dtype=True)
def fill_constant_batch_size_like_rows(
    input: Term,
    *,
    shape: Sequence[int],
    dtype: int,
    value: float,
    str_value: str,
    input_dim_idx: int,
    output_dim_idx: int,
) -> Term:
    sizes = with_batch_size(shape, output_dim_idx, input.shape, input_dim_idx)
    sizes = requested_shape(None, [], sizes)
    return _filled_like(input, sizes, as_numpy_dtype(dtype), _exact(value, str_value))


@operator("fill_zeros_like", lod="X", axes=element_wise(), native=True)
def fill_zeros_like(x: Array) -> Array:
    x = dense_form(x)
    return _filled(x.shape, x.dtype, 0)


@fill_zeros_like.row_rule()
def fill_zeros_like_rows(x: Term) -> Term:
    return x.region.filled(x.shape, 0)


def _like_spec(x: Spec, *, dtype: int) -> Spec:
    return Spec(x.shape, None if dtype < 0 else dtype)


@operator("fill_any_like", infer=_like_spec, lod="X", axes=element_wise(), native=True)
def fill_any_like(x: Array, *, value: float = 0.0, dtype: int = -1) -> Array:
    x = dense_form(x)
    return _filled(x.shape, x.dtype if dtype < 0 else as_numpy_dtype(dtype), value)


@fill_any_like.row_rule(any_dtype=True)
def fill_any_like_rows(x: Term, *, value: float, dtype: int) -> Term:
    return _filled_like(x, x.shape, x.dtype if dtype < 0 else as_numpy_dtype(dtype), value)


def _given_spec(*, shape: Sequence[int], dtype: int) -> Spec:
    return Spec(tuple(shape) or (1,), dtype)


@operator("assign_value", "", infer=_given_spec)
def assign_value(
    *,
    shape: Sequence[int],
    dtype: int,
    fp32_values: Sequence[float] = (),
    int32_values: Sequence[int] = (),
    int64_values: Sequence[int] = (),
    bool_values: Sequence[int] = (),
) -> Array:
    values = max(fp32_values, int32_values, int64_values, bool_values, key=len)
    return np.array(values, as_numpy_dtype(dtype)).reshape(requested_shape(None, [], shape))


@operator(
    "constant",
    "",
    infer=lambda *, array: Spec(array.shape, array.dtype),
    internal=True,
    native=True,
)
def constant(*, array: Array) -> Array:
    """The array is held, so no run copies it, and a product packs it once."""
    return array


def _count(start: Array, end: Array, step: Array) -> int:
    """How many numbers a range has."""
    first, limit = only_element(start, "start"), only_element(end, "end")
    stride = only_element(step, "step")
    is_real = any(isinstance(number, float) for number in (first, limit, stride))
    if stride == 0 or (is_real and not math.isfinite(limit - first + stride)):
        raise ValueError(f"cannot count from {first} to {limit} in steps of {stride}")
    if not is_real:
        return larger(-((first - limit) // stride), 0)
    # In the tensors' own precision, 0.3 / 0.1 is 3 steps and not a little more.
    ends = np.array([first, limit, stride], start.dtype if start.dtype.kind == "f" else np.float64)
    return max(math.ceil((ends[1] - ends[0]) / ends[2]), 0)


def _contents(x: Spec) -> Array | None:
    """What a graph knows of them. A program's variables do not say."""
    sizes = getattr(x, "sizes", None)
    return getattr(x, "constant", None) if sizes is None else sizes


def _range_spec(start: Spec, end: Spec, step: Spec) -> Spec:
    known = [array for array in map(_contents, (start, end, step)) if array is not None]
    return Spec((_count(*known) if len(known) == 3 else -1,))


@operator("range", "Start End Step", infer=_range_spec, native=True)
def arange(start: Array, end: Array, step: Array) -> Array:
    steps = arrays.positions(_count(start, end, step))
    if start.dtype.kind == "f":
        steps = arrays.converted(steps, np.float64)
    return arrays.converted(steps * step.item() + start.item(), start.dtype)


def _linspace_spec(num: Spec) -> Spec:
    count = _contents(num)
    return Spec((-1 if count is None else only_element(count, "num"),))


@operator("linspace", "Start Stop Num", infer=_linspace_spec)
def linspace(start: Array, stop: Array, num: Array) -> Array:
    count = only_element(num, "num")
    if count < 1:
        raise ValueError(f"num must be positive, but is {count}")
    ends = only_element(start, "start"), only_element(stop, "stop")
    return np.linspace(*ends, count).astype(start.dtype)


def _eye_spec(*, num_rows: int, num_columns: int, dtype: int) -> Spec:
    if num_rows < 0 or num_columns < -1:
        raise ValueError(f"a matrix cannot have {num_rows} rows and {num_columns} columns")
    return Spec((num_rows, num_rows if num_columns == -1 else num_columns), dtype)


@operator("eye", "", infer=_eye_spec)
def eye(*, num_rows: int, num_columns: int = -1, dtype: int = FLOAT32) -> Array:
    columns = None if num_columns == -1 else num_columns
    return np.eye(num_rows, columns, dtype=as_numpy_dtype(dtype))


def _diag_spec(diagonal: Spec) -> Spec:
    if len(diagonal.shape) != 1:
        raise ValueError(f"the diagonal must be a vector, but has shape {list(diagonal.shape)}")
    return Spec(diagonal.shape * 2)


@operator("diag", "Diagonal", infer=_diag_spec)
def diag(diagonal: Array) -> Array:
    if diagonal.ndim != 1:
        raise ValueError(f"the diagonal must be a vector, but is {describe(diagonal)}")
    return np.diag(diagonal)
