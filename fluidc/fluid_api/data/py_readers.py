"""The oldest way to have a program feed itself: `py_reader` and `read_file`."""

from collections.abc import Sequence
from typing import Any

from fluidc.fluid_api.data.loaders import PyReader
from fluidc.fluid_api.layers.builder import Layer
from fluidc.fluid_api.programs.variable import Variable

__all__ = ["create_py_reader_by_data", "double_buffer", "py_reader", "read_file"]


def py_reader(
    capacity: int,
    shapes: Sequence[Sequence[int]],
    dtypes: Sequence[Any],
    lod_levels: Sequence[int] | None = None,
    name: str | None = None,
    use_double_buffer: bool = True,
) -> PyReader:
    """Declare new inputs, and a reader through which the program feeds them itself.

    Give the reader a source, as with `decorate_batch_generator`, and call `start()`. Each
    `Executor.run` then takes a batch, until one raises `fluid.core.EOFException`; `reset()` readies
    it for another pass.

    Args:
        capacity, use_double_buffer: Hints without effect.
        shapes: Each input's shape, with -1 for the batch.
        dtypes: Each input's dtype.
        lod_levels: Each input's number of LoD levels. By default none has any.

    Returns:
        A non-iterable `PyReader`, whose inputs `read_file` returns. As in Fluid, they are named
        `read_file_0.tmp_0` and so on, whatever `name` is.
    """
    levels = [0] * len(shapes) if lod_levels is None else lod_levels
    if not len(shapes) == len(dtypes) == len(levels):
        raise ValueError("py_reader: shapes, dtypes and lod_levels must be equally long")
    # In Fluid they are the results of `read_file`, and saved models are fed by those names.
    layer = Layer("read_file")
    inputs = [
        layer.variable(shape=shape, dtype=dtype, lod_level=level, is_data=True, stop_gradient=True)
        for shape, dtype, level in zip(shapes, dtypes, levels, strict=True)
    ]
    return PyReader(inputs, capacity, iterable=False)


def create_py_reader_by_data(
    capacity: int,
    feed_list: Sequence[Variable],
    name: str | None = None,
    use_double_buffer: bool = True,
) -> PyReader:
    """`py_reader` for inputs that already exist.

    Args:
        capacity, use_double_buffer: Hints without effect.
        feed_list: The variables to feed, in the order of a batch's fields.

    Returns:
        A non-iterable `PyReader`.
    """
    return PyReader(feed_list, capacity, iterable=False)


def read_file(reader: PyReader) -> Variable | list[Variable]:
    """The variables that a reader feeds. Despite the name, no file is read.

    Args:
        reader: A result of `py_reader` or `create_py_reader_by_data`.

    Returns:
        A list of variables, or the variable itself if there is only one.
    """
    if not isinstance(reader, PyReader):
        raise TypeError(f"read_file: reader must come from py_reader, but is {reader!r}")
    return list(reader._variables) if len(reader._variables) > 1 else reader._variables[0]


def double_buffer(reader: PyReader, place: Any = None, name: str | None = None) -> PyReader:
    """Does nothing, since there is no device to copy batches to ahead of time.

    Args:
        reader: A result of `py_reader` or `create_py_reader_by_data`.
        place: A hint without effect.

    Returns:
        `reader` itself.
    """
    return reader
