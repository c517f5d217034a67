"""The dtype in which operands of different dtypes are combined, so that no fraction is cut off."""

from typing import Any

import numpy as np

from fluidc.fluid_api.layers.builder import Layer
from fluidc.fluid_api.programs import quirks
from fluidc.fluid_api.programs.variable import Variable
from fluidc.graph_compiler.dtypes import FLOATS, NUMPY_DTYPES, VarType, as_var_type


def wider_dtype(x: VarType, y: VarType) -> VarType:
    """PyTorch's rule: floats before integers before bools, and then the wider."""
    if (x in FLOATS) != (y in FLOATS):
        return x if x in FLOATS else y
    return as_var_type(np.promote_types(NUMPY_DTYPES[x], NUMPY_DTYPES[y]))


def arithmetic_dtype(x: VarType, y: VarType) -> VarType:
    """As `wider_dtype`, except that bools count as int64, and that float32 on the left stays.

    That only rounds, where widening would make float64 of all later layers and their weights.
    """
    if x == y == VarType.BOOL:
        return VarType.INT64
    return x if (x, y) == (VarType.FP32, VarType.FP64) else wider_dtype(x, y)


def is_fraction(number: Any) -> bool:
    return not float(number).is_integer()


def as_dtype(layer: Layer, x: Variable, dtype: VarType) -> Variable:
    return layer.op("cast", {"X": x}, {"in_dtype": int(x.dtype), "out_dtype": int(dtype)})


def promoted(layer: Layer, *operands: Any, compares: bool = False) -> list[Any]:
    """A layer's operands in one dtype. What is no variable, the layer itself will refuse."""
    if quirks.active.combines_by_fluids_rules or not all(isinstance(x, Variable) for x in operands):
        return list(operands)
    dtypes = {x.dtype for x in operands}
    is_ready = len(dtypes) <= 1 and (compares or VarType.BOOL not in dtypes)
    if is_ready or dtypes <= FLOATS or (compares and dtypes == {VarType.INT32, VarType.INT64}):
        return list(operands)
    dtype = operands[0].dtype
    for x in operands:
        dtype = arithmetic_dtype(dtype, x.dtype)
    # What `layers.data` declares may not be what it is fed.
    return [
        as_dtype(layer, x, dtype)
        if x.dtype != dtype or (x.is_data and not x.need_check_feed)
        else x
        for x in operands
    ]


def as_floats(layer: Layer, x: Any) -> Any:
    """`x` for a layer whose result has a fraction: integers and bools become float32."""
    if quirks.active.combines_by_fluids_rules or not isinstance(x, Variable) or x.dtype in FLOATS:
        return x
    return as_dtype(layer, x, VarType.FP32)


def fit_for(layer: Layer, x: Any, *numbers: Any) -> Any:
    """`x` for a layer that applies these numbers or `[1]` variables to it."""
    has_fraction = any(
        number.dtype in FLOATS
        if isinstance(number, Variable)
        else np.isfinite(number) and is_fraction(number)
        for number in numbers
    )
    return as_floats(layer, x) if has_fraction else x
