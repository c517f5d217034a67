"""Tensor arrays: the lists that loops write their steps to."""

from typing import Any

import numpy as np

from fluidc._kernels.weights import unshared
from fluidc.graph_compiler.dtypes import VarType
from fluidc.graph_compiler.ops.axis_rules import element_wise
from fluidc.graph_compiler.ops.registry import Spec, operator
from fluidc.graph_compiler.ops.sparse_list import SparseList
from fluidc.graph_compiler.ops.values import (
    Array,
    ArrayGradient,
    Item,
    Lod,
    TensorArray,
    describe,
    offsets_of,
)

_NO_GRADIENT: ArrayGradient = SparseList()


def position_of(i: Array) -> int:
    if i.size != 1 or i.dtype.kind not in "iu":
        raise ValueError(f"an array index must be one integer, but is {describe(i)}")
    return int(i.item())


@operator("empty_array", "", infer=lambda: Spec((), type=VarType.LOD_TENSOR_ARRAY), internal=True)
def empty_array() -> TensorArray:
    return TensorArray()


def _array_of(x: Spec) -> Spec:
    return Spec(x.shape, x.dtype, x.lod_level, VarType.LOD_TENSOR_ARRAY)


@operator("write_to_array", "X I Array?", infer=_array_of, axes=element_wise("X Array"))
def write_to_array(x: Array, x_lod: Lod, i: Array, array: TensorArray) -> TensorArray:
    """Fluid writes to Out in place; lowering passes its previous value as Array."""
    if isinstance(x, TensorArray):
        raise ValueError("an array holds tensors, not other arrays")
    return array.written(position_of(i), Item(unshared(x), x_lod))


@write_to_array.gradient("X Array")
def write_to_array_grad(i: Array, d_out: ArrayGradient) -> tuple[Array | None, ArrayGradient]:
    position = position_of(i)
    return d_out.get(position), d_out.put(position, None)


def _item_of(x: Spec) -> Spec:
    return Spec(x.shape, x.dtype, x.lod_level)


@operator("read_from_array", "X I", "Out Out.lod", infer=_item_of, axes=element_wise())
def read_from_array(x: TensorArray, i: Array) -> Item:
    return x.read(position_of(i))


@read_from_array.gradient("X")
def read_from_array_grad(i: Array, d_out: Array) -> ArrayGradient:
    return _NO_GRADIENT.put(position_of(i), d_out)


@operator("lod_array_length", infer=lambda: Spec((1,), "int64"))
def lod_array_length(x: TensorArray) -> Array:
    return np.array([len(x)], np.int64)


def _joined_specs(x: Spec, *, axis: int, use_stack: bool) -> tuple[Spec, Spec]:
    shape = list(x.shape)
    if use_stack:
        shape.insert(axis if axis >= 0 else axis + len(shape) + 1, -1)
    elif shape:
        shape[axis] = -1
    return Spec(tuple(shape)), Spec((-1,), "int32")


@operator("tensor_array_to_tensor", "X", "Out OutIndex", infer=_joined_specs)
def tensor_array_to_tensor(
    x: TensorArray, *, axis: int = 0, use_stack: bool = False
) -> tuple[Array, Array]:
    if x.block is not None and use_stack and axis == 0:
        return x.block, np.full(len(x), x.block.shape[1], np.int32)
    arrays = [item.array for item in x.items()]
    if not arrays:
        raise ValueError("the array is empty")
    joined = (np.stack if use_stack else np.concatenate)(arrays, axis)
    sizes = [a.shape[axis] if -a.ndim <= axis < a.ndim else 1 for a in arrays]
    return joined, np.array(sizes, np.int32)


@tensor_array_to_tensor.gradient("X")
def tensor_array_to_tensor_grad(
    d_out: Array, out_index: Array, *, axis: int, use_stack: bool
) -> ArrayGradient:
    parts: Any = np.moveaxis(d_out, axis, 0)
    if not use_stack:
        parts = np.split(d_out, offsets_of(out_index)[1:-1], axis)
    d_x = _NO_GRADIENT
    for position, part in enumerate(parts):
        d_x = d_x.put(position, part)
    return d_x
