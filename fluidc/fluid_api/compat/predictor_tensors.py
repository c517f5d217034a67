"""What a predictor's `run` takes and returns."""

import enum
from collections.abc import Sequence
from typing import Any

import numpy as np

from fluidc.fluid_api.execution.conversions import LostValue, converted
from fluidc.fluid_api.execution.tensor import LoDTensor
from fluidc.graph_compiler.ops.values import Array, Lod


class PaddleDType(enum.IntEnum):
    """Element types. Paddle has the first three."""

    FLOAT32 = 0
    INT64 = 1
    INT32 = 2
    UINT8 = 3
    INT8 = 4
    INT16 = 5
    FLOAT16 = 6
    FLOAT64 = 7
    BOOL = 8

    __str__ = enum.Enum.__str__


_NUMPY_DTYPES = {kind: np.dtype(kind.name.lower()) for kind in PaddleDType}
_PADDLE_DTYPES = {dtype: kind for kind, dtype in _NUMPY_DTYPES.items()}


def paddle_dtype(array: Array) -> PaddleDType:
    try:
        return _PADDLE_DTYPES[array.dtype]
    except KeyError:
        raise TypeError(f"a tensor needs numbers, but the array holds {array.dtype}") from None


def paddle_dtype_size(dtype: PaddleDType) -> int:
    """The bytes in one element."""
    return _NUMPY_DTYPES[dtype].itemsize


class PaddleBuf:
    """The elements of a PaddleTensor, from an array, a list, or a size in bytes."""

    __slots__ = ("_array",)

    def __init__(self, data: Any = 0) -> None:
        self.reset(np.zeros(data // 4, np.float32) if isinstance(data, int) else data)

    def reset(self, data: Any) -> None:
        self._array: Array = np.array(data)

    def resize(self, size: int) -> None:
        """Make room for `size` bytes. As in Paddle, a buffer that has the room stays as it is."""
        if size > self.length():
            self._array = np.zeros(size // 4, np.float32)

    def length(self) -> int:
        """The size in bytes."""
        return self._array.nbytes

    def empty(self) -> bool:
        return not self._array.size

    def tolist(self, dtype: str) -> list[Any]:
        """The elements, which must be of the kind, integer or float, that `dtype` names."""
        if self._array.dtype.kind != np.dtype(dtype).kind:
            raise TypeError(f"the tensor holds {self._array.dtype}, not {dtype}")
        return self._array.ravel().tolist()

    def float_data(self) -> list[float]:
        return self.tolist("float32")

    def int32_data(self) -> list[int]:
        return self.tolist("int32")

    def int64_data(self) -> list[int]:
        return self.tolist("int64")


class PaddleTensor:
    """An array with a name and LoD offsets. All of its attributes can be assigned."""

    __slots__ = ("data", "dtype", "lod", "name", "shape")

    def __init__(
        self, data: Any = None, name: str = "", lod: Sequence[Sequence[int]] = (), copy: bool = True
    ) -> None:
        self.data = PaddleBuf.__new__(PaddleBuf)
        if data is None:
            array = np.zeros(0, np.float32)
        else:
            array = np.array(data) if copy else np.asarray(data)
        self.data._array, self.dtype, self.name = array, paddle_dtype(array), name
        self.shape = [] if data is None else list(array.shape)
        self.lod = [list(level) for level in lod]

    @classmethod
    def _of_result(cls, array: Array, lod: Lod, name: str) -> "PaddleTensor":
        tensor = cls(array, name, (), False)
        tensor.lod = [offsets.tolist() for offsets in lod]
        return tensor

    def as_ndarray(self) -> Array:
        """The elements in the tensor's `shape` and `dtype`."""
        array = self.data._array
        try:
            return converted(array.reshape(self.shape), _NUMPY_DTYPES[self.dtype])
        except LostValue as error:
            raise ValueError(f"the tensor '{self.name}': {error}. Set another dtype") from None
        except ValueError:
            raise ValueError(
                f"the tensor '{self.name}' has {array.size} elements, but the shape {self.shape}"
            ) from None

    def _as_feed(self) -> Array | LoDTensor:
        if not self.lod:
            return self.as_ndarray()
        tensor = LoDTensor.wrapping(np.atleast_1d(self.as_ndarray()))
        tensor.set_lod(self.lod)
        return tensor
