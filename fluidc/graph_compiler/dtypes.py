"""Fluid's type codes and their NumPy counterparts."""

import enum
from typing import Any

import numpy as np


class VarType(enum.IntEnum):
    """Element types and kinds of variable, numbered as in a model file."""

    BOOL = 0
    INT16 = 1
    INT32 = 2
    INT64 = 3
    FP16 = 4
    FP32 = 5
    FP64 = 6
    LOD_TENSOR = 7
    SELECTED_ROWS = 8
    FEED_MINIBATCH = 9
    FETCH_LIST = 10
    STEP_SCOPES = 11
    LOD_RANK_TABLE = 12
    LOD_TENSOR_ARRAY = 13
    PLACE_LIST = 14
    READER = 15
    NCCL_ID = 16
    RAW = 17
    TUPLE = 18
    SIZE_T = 19
    UINT8 = 20
    INT8 = 21

    def __str__(self) -> str:
        return f"VarType.{self.name}"

    __repr__ = __str__


NUMPY_DTYPES: dict[int, np.dtype[Any]] = {
    VarType.BOOL: np.dtype("bool"),
    VarType.FP16: np.dtype("float16"),
    VarType.FP32: np.dtype("float32"),
    VarType.FP64: np.dtype("float64"),
    VarType.INT8: np.dtype("int8"),
    VarType.INT16: np.dtype("int16"),
    VarType.INT32: np.dtype("int32"),
    VarType.INT64: np.dtype("int64"),
    VarType.UINT8: np.dtype("uint8"),
}
FLOATS = frozenset({VarType.FP16, VarType.FP32, VarType.FP64})
_CODES = {dtype: VarType(code) for code, dtype in NUMPY_DTYPES.items()}


def as_var_type(dtype: Any) -> VarType:
    """The element type named by a string, a NumPy dtype, a VarType or its number."""
    if isinstance(dtype, int):
        if dtype in NUMPY_DTYPES:
            return VarType(dtype)
    elif dtype is not None:
        try:
            dtype = np.dtype(dtype)
            return _CODES[dtype]
        except (TypeError, KeyError):
            pass
    known = ", ".join(map(str, _CODES))
    raise TypeError(f"dtype must be one of {known}, but is {dtype}")


def as_numpy_dtype(dtype: Any) -> np.dtype[Any]:
    """As `as_var_type`, giving NumPy's name for it."""
    if type(dtype) is int and dtype in NUMPY_DTYPES:
        return NUMPY_DTYPES[dtype]
    return NUMPY_DTYPES[as_var_type(dtype)]
