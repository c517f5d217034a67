"""Checking and converting what a user feeds."""

from typing import Any

import numpy as np

from fluidc._kernels.feeds import Pattern
from fluidc.fluid_api.execution.conversions import LostValue, converted
from fluidc.fluid_api.execution.tensor import LoDTensor
from fluidc.fluid_api.programs.variable import Variable
from fluidc.graph_compiler.dtypes import NUMPY_DTYPES, VarType
from fluidc.graph_compiler.ops.registry import Spec
from fluidc.graph_compiler.ops.values import Array, Item, Lod, TensorArray, describe, lod_problem

_SUPPORTED = frozenset(NUMPY_DTYPES.values())


class Feed:
    """One input of a plan."""

    def __init__(self, name: str, declared: Spec, is_checked: bool) -> None:
        self.name, self.shape, self.is_checked = name, declared.shape, is_checked
        self.dtype = NUMPY_DTYPES[declared.dtype]
        self.is_array = declared.type == VarType.LOD_TENSOR_ARRAY
        # What needs neither converting nor refusing.
        self.pattern = None if self.is_array else Pattern(self.dtype, self.shape)
        self.known_sizes = [(axis, size) for axis, size in enumerate(self.shape) if size >= 0]

    def convert(self, value: Any) -> tuple[Any, Lod]:
        if self.is_array:
            return TensorArray([Item(*self._tensor(item)) for item in value]), ()
        array, lod = self._tensor(value)
        if self.is_checked:
            shape = array.shape
            fits = array.dtype == self.dtype and len(shape) == len(self.shape)
            for axis, size in self.known_sizes:
                fits = fits and shape[axis] == size
            if not fits:
                raise ValueError(
                    f"feed '{self.name}' must be {self.dtype}{list(self.shape)}, "
                    f"but is {describe(array)}"
                )
        return array, lod

    def _tensor(self, value: Any) -> tuple[Any, Lod]:
        if type(value) is np.ndarray and value.ndim and value.dtype in _SUPPORTED:
            return value if value.flags.aligned else value.copy(), ()
        if isinstance(value, LoDTensor):
            if value.array is None:
                raise ValueError(f"feed '{self.name}' is a LoDTensor without values: call set()")
            if value.offsets and (problem := lod_problem(value.offsets, len(value.array))):
                raise ValueError(f"feed '{self.name}': {problem}")
            return value.array, value.offsets
        try:
            has_dtype = hasattr(value, "__array__") and not isinstance(value, np.generic)
            array = np.asarray(value) if has_dtype else self._typed(value)
            if (dtype := array.dtype.newbyteorder("=")) in _SUPPORTED:
                return np.array(array, dtype, ndmin=1), ()
        except LostValue as error:
            raise ValueError(
                f"feed '{self.name}': {error}. Feed other values, or declare another dtype"
            ) from None
        except (ValueError, TypeError, OverflowError):
            pass
        raise TypeError(
            f"feed '{self.name}' must be a numeric array or a LoDTensor, but is {describe(value)}. "
            "For sequences of different lengths, use create_lod_tensor or a DataFeeder"
        )

    def _typed(self, value: Any) -> Array:
        """Numbers and lists take the declared dtype. Unchecked, they keep theirs if they must."""
        try:
            return converted(value, self.dtype)
        except LostValue:
            if self.is_checked:
                raise
            return np.asarray(value)


def feed_for(variable: Variable) -> Feed:
    declared = Spec(variable.shape, variable.dtype, variable.lod_level, variable.type)
    return Feed(variable.name, declared, variable.need_check_feed)
