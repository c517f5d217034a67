"""Declaring a program's inputs."""

from collections.abc import Sequence
from typing import Any

from fluidc.graph.defaults import default_main_program
from fluidc.graph.dtypes import VarType, as_var_type
from fluidc.graph.variable import Variable, normal_shape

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

    Its shape is `[-1, *shape]`, or just `shape` if that has an unknown size (-1 or None) or
    `append_batch_size` is false. With `stop_gradient=False`, `<name>@GRAD` can be fetched.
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
    """An input of exactly this shape and dtype; -1 or None is a size that may vary."""
    variable = data(name, shape, False, dtype, lod_level)
    variable.need_check_feed = True
    variable.block.program.mark_changed()
    return variable
