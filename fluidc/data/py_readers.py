"""The oldest way to have a program feed itself: `py_reader` and `read_file`."""

from collections.abc import Sequence
from typing import Any

from fluidc.data.loaders import PyReader
from fluidc.graph import unique_name
from fluidc.graph.defaults import default_main_program
from fluidc.graph.variable import Variable

__all__ = ["create_py_reader_by_data", "double_buffer", "py_reader", "read_file"]


def py_reader(
    capacity: int,
    shapes: Sequence[Sequence[int]],
    dtypes: Sequence[Any],
    lod_levels: Sequence[int] | None = None,
    name: str | None = None,
    use_double_buffer: bool = True,
) -> PyReader:
    """A non-iterable PyReader for new inputs of these shapes, which `read_file` returns."""
    levels = [0] * len(shapes) if lod_levels is None else lod_levels
    if not len(shapes) == len(dtypes) == len(levels):
        raise ValueError("py_reader: shapes, dtypes and lod_levels must be equally long")
    inputs = [
        default_main_program()
        .global_block()
        .create_var(
            unique_name.generate(f"{name or 'py_reader'}.data"),
            shape=shape,
            dtype=dtype,
            lod_level=level,
            is_data=True,
            stop_gradient=True,
        )
        for shape, dtype, level in zip(shapes, dtypes, levels, strict=True)
    ]
    return PyReader(inputs, capacity, iterable=False)


def create_py_reader_by_data(
    capacity: int,
    feed_list: Sequence[Variable],
    name: str | None = None,
    use_double_buffer: bool = True,
) -> PyReader:
    """A non-iterable PyReader for existing inputs."""
    return PyReader(feed_list, capacity, iterable=False)


def read_file(reader: PyReader) -> Variable | list[Variable]:
    """The variables that `reader` feeds: a list, unless there is only one."""
    if not isinstance(reader, PyReader):
        raise TypeError(f"read_file: reader must come from py_reader, but is {reader!r}")
    return list(reader._variables) if len(reader._variables) > 1 else reader._variables[0]


def double_buffer(reader: PyReader, place: Any = None, name: str | None = None) -> PyReader:
    """`reader` itself: there is no device to copy batches to ahead of time."""
    return reader
