"""The layer that reads a tensor file while a program runs."""

import os
from typing import NamedTuple

import numpy as np

from fluidc.fluid_api.io.tensor_files import TensorReader
from fluidc.fluid_api.layers.builder import check_variable, current_block
from fluidc.fluid_api.programs.variable import Variable
from fluidc.graph_compiler.dtypes import VarType, as_numpy_dtype
from fluidc.graph_compiler.ops.sizes import shapes_agree
from fluidc.graph_compiler.ops.values import Item, Shape, describe


class _Reading(NamedTuple):
    """A callback that gives a file's tensor, if that suits the variable `name`."""

    path: str
    name: str
    shape: Shape
    dtype: np.dtype
    as_half: bool

    def __call__(self, inputs: list[Item | None]) -> list[Item | None]:
        try:
            with open(self.path, "rb") as file:
                array, lod = (reader := TensorReader(file)).read()
                reader.expect_end()
        except (OSError, ValueError) as error:
            raise ValueError(f"cannot load '{self.name}' from {self.path}: {error}") from None
        array = array.astype(np.float16) if self.as_half else array
        if array.dtype != self.dtype or (self.shape and not shapes_agree(self.shape, array.shape)):
            raise ValueError(
                f"'{self.name}' is {self.dtype}{list(self.shape)}, "
                f"but {self.path} holds {describe(array)}"
            )
        return [Item(array, lod)]


def load(
    out: Variable, file_path: str | os.PathLike[str], load_as_fp16: bool | None = None
) -> None:
    """In each run, read a tensor file into a variable.

    A program with this layer cannot be saved as a model, since a model may not name files.

    Args:
        out: The variable to overwrite, LoD included. The file must have its dtype, and its shape if
            it declares one.
        file_path: A file of one tensor, as `save_vars` writes.
        load_as_fp16: Convert the values, and make `out` float16. That is refused for a persistable
            `out` that declares a shape and another dtype.
    """
    check_variable(out, "out", "load")
    if load_as_fp16 and out.dtype != VarType.FP16:
        if out.persistable and out.shape:
            raise TypeError(f"load: with load_as_fp16, out must be float16, but is {out}")
        out.dtype = VarType.FP16
    dtype = np.dtype(as_numpy_dtype(out.dtype))
    reading = _Reading(os.fspath(file_path), out.name, out.shape, dtype, bool(load_as_fp16))
    attrs = {"func": reading, "results": 1, "layer": "load"}
    current_block().append_op("py_func", {}, {"Out": out}, attrs)
