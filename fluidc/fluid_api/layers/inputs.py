"""Declaring a program's inputs."""

from collections.abc import Sequence
from typing import Any

from fluidc.fluid_api.programs.defaults import default_main_program
from fluidc.fluid_api.programs.variable import Variable, normal_shape
from fluidc.graph_compiler.dtypes import VarType, as_var_type

__all__ = ["data"]

_INPUT_TYPES = (VarType.LOD_TENSOR, VarType.SELECTED_ROWS, VarType.NCCL_ID)


def data(
    name: str,
    shape: Sequence[int | None],
    append_batch_size: bool = True,
    dtype: Any = "float32",
    lod_level: int | None = 0,
    type: VarType = VarType.LOD_TENSOR,
    stop_gradient: bool = True,
) -> Variable:
    """An input in the global block, which computes in whatever shape and dtype it is fed.

    `fluid.data` is the stricter form: it adds no batch axis, and checks each feed.

    Args:
        name: The key under which it is fed.
        shape: A list or tuple of sizes, where -1 or None is unknown.
        append_batch_size: Whether to put -1 in front of a `shape` that has no unknown size.
        dtype: The declared dtype. A fed list takes it, but a fed array keeps its own.
        lod_level: 0 for a plain tensor, 1 for a batch of sequences whose steps are the rows, and 2
            for sequences of sequences.
        type: `LOD_TENSOR`, `SELECTED_ROWS` or `NCCL_ID` of `core.VarDesc.VarType`; any other is
            refused.
        stop_gradient: If false, `<name>@GRAD` can be fetched.

    Returns:
        A variable of the shape `[-1, *shape]`, or just `shape`.

    Example:
        >>> layers.data("x", [4]).shape
        (-1, 4)
        >>> layers.data("y", [4, -1]).shape
        (4, -1)
    """
    if not isinstance(name, str) or not name:
        raise TypeError(f"data: name must be a non-empty string, but is {name!r}")
    if not isinstance(shape, list | tuple):
        raise TypeError(f"data '{name}': shape must be a list or a tuple, but is {shape!r}")
    if type not in _INPUT_TYPES:
        raise TypeError(f"data '{name}': type must be one of {_INPUT_TYPES}, but is {type!r}")
    if lod_level is not None and not (isinstance(lod_level, int) and lod_level >= 0):
        raise ValueError(f"data '{name}': lod_level must be 0 or more, but is {lod_level!r}")
    sizes = normal_shape(shape)
    if append_batch_size and -1 not in sizes:
        sizes = (-1, *sizes)
    block = default_main_program().global_block()
    variable = block.create_var(
        name, shape=sizes, dtype=as_var_type(dtype), lod_level=lod_level, type=VarType(type)
    )
    if (variable.lod_level, variable.type) != (lod_level or 0, type):
        raise ValueError(f"data '{name}' is already declared in another way: {variable}")
    variable.is_data, variable.stop_gradient = True, stop_gradient
    return variable


def checked_data(
    name: str, shape: Sequence[int | None], dtype: Any = "float32", lod_level: int = 0
) -> Variable:
    """An input of exactly this shape and dtype. A run refuses an array that does not fit.

    Args:
        name: The key under which it is fed.
        shape: A list or tuple of all its sizes, the batch's included; -1 or None may vary.
        dtype: The dtype that a fed array must have. A fed list is converted to it.
        lod_level: 0 for a plain tensor, 1 for a batch of sequences whose steps are the rows, and 2
            for sequences of sequences.

    Returns:
        A variable of the global block. It has `stop_gradient` set.

    Example:
        >>> x = fluid.data("x", [None, 2])
        >>> x.shape
        (-1, 2)
        >>> run(x + 1, x=np.zeros((1, 2), "float32")).tolist()
        [[1.0, 1.0]]
    """
    variable = data(name, shape, False, dtype, lod_level)
    variable.need_check_feed = True
    variable.block.program.mark_changed()
    return variable
