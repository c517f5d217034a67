"""Tensor arrays: lists of tensors that a loop can read and write by index."""

from typing import Any

from fluidc.graph.dtypes import VarType
from fluidc.graph.variable import Variable
from fluidc.layers.builder import Layer, check_variable, emit

__all__ = ["array_length", "array_read", "array_write", "create_array", "tensor_array_to_tensor"]


def _check_array(array: Any, layer: str) -> Variable:
    if check_variable(array, "array", layer).type != VarType.LOD_TENSOR_ARRAY:
        raise TypeError(f"{layer}: array must be a tensor array, but is {array}")
    return array


def _check_index(i: Any, layer: str) -> Variable:
    if check_variable(i, "i", layer).dtype not in (VarType.INT64, VarType.INT32):
        raise TypeError(f"{layer}: i must be an integer, but is {i}")
    return i


def _new_array(layer: Layer, dtype: Any) -> Variable:
    return layer.variable_named(f"{layer.name}.out", dtype=dtype, type=VarType.LOD_TENSOR_ARRAY)


def create_array(dtype: Any) -> Variable:
    """An array of tensors, which starts each run empty."""
    return _new_array(Layer("array"), dtype)


def array_write(x: Variable, i: Variable, array: Variable | None = None) -> Variable:
    """`array[i] = x`, in a new array unless one is given; returns the array."""
    layer, dtype = Layer("array_write"), check_variable(x, "x", "array_write").dtype
    target = _new_array(layer, dtype) if array is None else _check_array(array, layer.kind)
    inputs = {"X": x, "I": _check_index(i, "array_write")}
    return layer.op("write_to_array", inputs, outputs={"Out": target})


def array_read(array: Variable, i: Variable) -> Variable:
    """`array[i]`. Reading an index that was never written is an error."""
    inputs = {"X": _check_array(array, "array_read"), "I": _check_index(i, "array_read")}
    return Layer("array_read").op("read_from_array", inputs)


def array_length(array: Variable) -> Variable:
    """One more than the highest index written, as int64 `[1]`."""
    inputs = {"X": _check_array(array, "array_length")}
    length = Layer("array_length").op("lod_array_length", inputs)
    length.stop_gradient = True
    return length


def tensor_array_to_tensor(
    input: Variable, axis: int = 1, name: str | None = None, use_stack: bool = False
) -> tuple[Variable, Variable]:
    """The array's tensors concatenated, or stacked, along `axis`; and each one's size there."""
    inputs = {"X": _check_array(input, "tensor_array_to_tensor")}
    return emit("tensor_array_to_tensor", inputs, name, axis=axis, use_stack=bool(use_stack))
