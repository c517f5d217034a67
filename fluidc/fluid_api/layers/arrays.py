"""Tensor arrays: lists of tensors that a loop can read and write by index."""

from typing import Any

from fluidc.fluid_api.layers.builder import Layer, check_variable, emit
from fluidc.fluid_api.programs.variable import Variable
from fluidc.graph_compiler.dtypes import VarType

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
    """A tensor array: a list of tensors that a loop can write and read by index.

    Args:
        dtype: The dtype that it is declared with, until `array_write` gives it that of its tensor.

    Returns:
        The array, which starts each run empty.
    """
    return _new_array(Layer("array"), dtype)


def array_write(x: Variable, i: Variable, array: Variable | None = None) -> Variable:
    """`array[i] = x`. The array grows as far as `i`.

    Args:
        x: A tensor, which is stored with its LoD. The tensors of an array may differ in shape.
        i: An int64 or int32 `[1]` variable.
        array: The tensor array to write to; by default a new one.

    Returns:
        The array.

    Example:
        >>> i = layers.fill_constant([1], "int64", 2)
        >>> array = layers.array_write(layers.ones([2], "float32"), i)
        >>> item, length = run(layers.array_read(array, i), layers.array_length(array))
        >>> item.tolist(), length.tolist()
        ([1.0, 1.0], [3])
    """
    layer, dtype = Layer("array_write"), check_variable(x, "x", "array_write").dtype
    target = _new_array(layer, dtype) if array is None else _check_array(array, layer.kind)
    inputs = {"X": x, "I": _check_index(i, "array_write")}
    return layer.op("write_to_array", inputs, outputs={"Out": target})


def array_read(array: Variable, i: Variable) -> Variable:
    """`array[i]`. Reading an index that was never written is an error.

    Args:
        array: A tensor array.
        i: An int64 or int32 `[1]` variable. It cannot count from the end.

    Returns:
        The tensor that was written there, with its LoD.
    """
    inputs = {"X": _check_array(array, "array_read"), "I": _check_index(i, "array_read")}
    return Layer("array_read").op("read_from_array", inputs)


def array_length(array: Variable) -> Variable:
    """`len(array)`: one more than the highest index written.

    Args:
        array: A tensor array.

    Returns:
        An int64 `[1]`.
    """
    inputs = {"X": _check_array(array, "array_length")}
    length = Layer("array_length").op("lod_array_length", inputs)
    length.stop_gradient = True
    return length


def tensor_array_to_tensor(
    input: Variable, axis: int = 1, name: str | None = None, use_stack: bool = False
) -> tuple[Variable, Variable]:
    """The tensors of an array, concatenated or stacked along `axis`.

    Args:
        input: A tensor array. It is an error if it is empty, or has an index that was not written.
        axis: The axis to join along. Note that the default is 1.
        use_stack: Whether `axis` is a new axis, for tensors of one shape.

    Returns:
        The joined tensor, without LoD; and an int32 vector with each tensor's own size along
        `axis`.
    """
    inputs = {"X": _check_array(input, "tensor_array_to_tensor")}
    return emit("tensor_array_to_tensor", inputs, name, axis=axis, use_stack=bool(use_stack))
