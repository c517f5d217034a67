"""The members of LoDTensor and Scope that Fluid hides and its users call."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fluidc.errors import UnsupportedError
from fluidc.fluid_api.compat.members import members_of
from fluidc.fluid_api.execution.places import CPUPlace, check_place
from fluidc.fluid_api.execution.scope import Scope
from fluidc.fluid_api.execution.tensor import LoDTensor, LoDTensorArray
from fluidc.graph_compiler.dtypes import VarType, as_numpy_dtype, as_var_type
from fluidc.graph_compiler.ops.values import Array


def _values(tensor: LoDTensor) -> Array:
    if tensor.array is None:
        raise ValueError("the tensor has no value yet: call set(), or run the startup program")
    return tensor.array


def _check_element(array: Array, offset: int, dtype: str) -> None:
    if array.dtype != dtype:
        raise TypeError(f"the element must be {dtype}, but the tensor is {array.dtype}")
    if not 0 <= offset < array.size:
        raise IndexError(f"the tensor has {array.size} elements, and none at {offset}")


def _element(tensor: LoDTensor, offset: int, dtype: str) -> float:
    _check_element(_values(tensor), offset, dtype)
    return tensor.array.item(offset)


def _set_element(tensor: LoDTensor, offset: int, value: float, dtype: str) -> None:
    _check_element(_values(tensor), offset, dtype)
    # A write in place would leave a parameter's packed copy stale.
    array = np.array(tensor.array)
    array.flat[offset] = value
    tensor.adopt(array, tensor.offsets)


def _allocate(tensor: LoDTensor, place: CPUPlace, dtype: Any) -> None:
    check_place(place)
    if tensor.array is None or tensor.array.dtype != dtype:
        tensor.adopt(np.zeros(tensor.shape(), dtype), tensor.offsets)


@members_of(Scope)
class ScopeMembers:
    def drop_kids(self) -> None:
        """Nothing is left to drop: a scope does not keep its children alive."""


@members_of(LoDTensor)
class TensorMembers:
    _get_dims = LoDTensor.shape

    def _dtype(self: Any) -> VarType:
        return as_var_type(_values(self).dtype)

    def _is_initialized(self: Any) -> bool:
        return self.array is not None

    def _place(self) -> CPUPlace:
        return CPUPlace()

    def _set_dims(self: Any, dims: Sequence[int]) -> None:
        """Reshape the values. If their number differs, they become zeros."""
        if min(dims, default=-1) < 0:
            raise ValueError(f"dims must be known sizes, but are {list(dims)}")
        if self.array is not None and self.array.size == math.prod(dims):
            array = np.array(self.array).reshape(dims)
        else:
            array = np.zeros(dims, np.float32 if self.array is None else self.array.dtype)
        self.adopt(array, self.offsets)

    def _alloc_float(self: Any, place: CPUPlace) -> None:
        _allocate(self, place, "float32")

    def _alloc_double(self: Any, place: CPUPlace) -> None:
        _allocate(self, place, "float64")

    def _alloc_int(self: Any, place: CPUPlace) -> None:
        _allocate(self, place, "int32")

    def _get_float_element(self: Any, offset: int) -> float:
        return _element(self, offset, "float32")

    def _get_double_element(self: Any, offset: int) -> float:
        return _element(self, offset, "float64")

    def _set_float_element(self: Any, offset: int, value: float) -> None:
        _set_element(self, offset, value, "float32")

    def _set_double_element(self: Any, offset: int, value: float) -> None:
        _set_element(self, offset, value, "float64")

    def _clear(self: Any) -> None:
        self.adopt(None, ())

    def _copy(self: Any, place: CPUPlace) -> LoDTensor:
        check_place(place)
        return LoDTensor.wrapping(np.array(_values(self)), self.offsets)

    def _mutable_data(self: Any, place: CPUPlace, dtype: VarType) -> int:
        """The address of the values, which become zeros if they have another dtype."""
        self.check_shareable("_mutable_data")
        _allocate(self, place, as_numpy_dtype(dtype))
        self.array = np.require(self.array, requirements=["C", "W"])
        return self.array.ctypes.data

    def _share_data_with(self: Any, source: LoDTensor) -> LoDTensor:
        for tensor in self, source:
            tensor.check_shareable("_share_data_with")
        self.adopt(_values(source), self.offsets)
        return self

    def _to_dlpack(self: Any) -> Any:
        """A DLPack capsule of the values; for a scope's tensor, of a copy."""
        return np.asarray(self).__dlpack__()

    def _set_layout(self: Any, layout: str) -> None:
        if layout.upper() not in ("NCHW", "ANYLAYOUT"):
            raise UnsupportedError(f"a tensor's layout is NCHW, not {layout!r}; use data_format")


def from_dlpack(capsule: Any) -> LoDTensor:
    """A copy of the values in a DLPack capsule."""

    class Source:
        """NumPy takes only an object that hands the capsule out."""

        def __dlpack__(self, **options: Any) -> Any:
            return capsule

    tensor = LoDTensor()
    tensor.set(np.from_dlpack(Source()))
    return tensor


@members_of(LoDTensorArray)
class TensorArrayMembers:
    def _move_to_list(self: Any) -> list[LoDTensor]:
        tensors = list(self)
        self.clear()
        return tensors


@members_of(CPUPlace)
class PlaceMembers:
    """What programs ask a tensor's `_place()` before they set it."""

    def is_cpu_place(self: Any) -> bool:
        return True

    def is_gpu_place(self: Any) -> bool:
        return False

    is_cuda_pinned_place = is_gpu_place

    def _equals(self: Any, other: object) -> bool:
        return self == other

    def _type(self: Any) -> int:
        """Paddle's number for a CPU."""
        return 1
