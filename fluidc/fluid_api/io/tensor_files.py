"""Fluid's tensor format, byte for byte. docs/files.md gives the layout."""

import math
import os
import struct
from collections.abc import Iterable
from typing import BinaryIO

import numpy as np

from fluidc.fluid_api.programs.messages import (
    MOST_AXES,
    MOST_LOD_LEVELS,
    new_message,
    parse_message,
)
from fluidc.graph_compiler.dtypes import NUMPY_DTYPES, as_var_type
from fluidc.graph_compiler.ops.values import Array, Item, lod_problem


def write_tensors(tensors: Iterable[Item], file: BinaryIO) -> None:
    for array, lod in tensors:
        file.write(struct.pack("<IQ", 0, len(lod)))
        for offsets in lod:
            file.write(struct.pack("<Q", 8 * len(offsets)) + offsets.astype("<u8").tobytes())
        description = new_message(
            "TensorDesc", data_type=as_var_type(array.dtype), dims=array.shape
        ).SerializeToString()
        file.write(struct.pack("<Ii", 0, len(description)) + description)
        data = np.ascontiguousarray(array, array.dtype.newbyteorder("<"))
        file.write(data.reshape(-1).view(np.uint8).data)


class TensorReader:
    """Reads the tensors of one file in turn. No size is believed unless the file is that long."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._left = file, file.seek(0, os.SEEK_END)
        file.seek(0)

    def read(self) -> Item:
        self._version()
        levels = self._number("<u8")
        if levels > MOST_LOD_LEVELS:
            raise ValueError(f"it claims {levels} LoD levels, and the limit is {MOST_LOD_LEVELS}")
        lod = tuple(self._offsets() for _ in range(levels))
        array = self._values()
        if problem := lod_problem(lod, len(array)):
            raise ValueError(f"its LoD is damaged: {problem.partition('. ')[0]}")
        return Item(array, lod)

    def _values(self) -> Array:
        self._version()
        description = parse_message(
            "TensorDesc", self._array("u1", (self._number("<u4"),)).tobytes()
        )
        shape, dtype = tuple(description.dims), NUMPY_DTYPES.get(description.data_type)
        if dtype is None or not description.HasField("data_type"):
            raise ValueError(f"its element type, number {description.data_type}, is unknown")
        if len(shape) > MOST_AXES or any(size < 0 for size in shape):
            raise ValueError(f"its shape, {list(shape[:MOST_AXES])}, is impossible")
        array = self._array(dtype.newbyteorder("<").str, shape or (1,)).astype(dtype, copy=False)
        return array.view(np.uint8) != 0 if dtype.kind == "b" else array

    def is_at_end(self) -> bool:
        return not self._left

    def count(self) -> int:
        """How many tensors are left. They are read to find out."""
        count = 0
        while self._left:
            self.read()
            count += 1
        return count

    def skip_selected_rows(self) -> None:
        """Pass over a sparse variable: a version, its row numbers, its height, and its values."""
        self._version()
        self._array("<i8", (self._number("<u8"),))
        self._number("<i8")
        self._values()

    def expect_end(self) -> None:
        if self._left:
            raise ValueError(
                f"{self._left} bytes follow the tensors that were asked for; "
                "a combined file must be loaded whole"
            )

    def _version(self) -> None:
        if version := self._number("<u4"):
            raise ValueError(f"it is not a tensor file of version 0 (found {version})")

    def _offsets(self) -> Array:
        size = self._number("<u8")
        if size % 8:
            raise ValueError(f"a LoD level has {size} bytes, which is no multiple of 8")
        return self._array("<i8", (size // 8,)).astype(np.int64, copy=False)

    def _number(self, dtype: str) -> int:
        return int(self._array(dtype, (1,))[0])

    def _array(self, dtype: str, shape: tuple[int, ...]) -> Array:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size <= self._left:
            array = np.empty(shape, dtype)
            if self._file.readinto(array.reshape(-1).view(np.uint8)) == size:  # type: ignore[attr-defined]
                self._left -= size
                return array
        raise ValueError(f"it is cut short: {size} more bytes are needed, but {self._left} remain")
