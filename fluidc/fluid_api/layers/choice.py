"""The three-argument form of `where`."""

import functools
import operator
from numbers import Integral, Real
from typing import Any

from fluidc.fluid_api.layers.builder import check_variable, emit
from fluidc.fluid_api.layers.creation import zeros_like
from fluidc.fluid_api.layers.promotion import arithmetic_dtype
from fluidc.fluid_api.programs.variable import Variable
from fluidc.graph_compiler.dtypes import FLOATS, NUMPY_DTYPES, VarType


def choose(condition: Variable, x: Any, y: Any) -> Variable:
    """`x` where `condition` holds, and `y` elsewhere."""
    check_variable(condition, "condition", "where")
    if condition.dtype != VarType.BOOL:
        raise TypeError(
            f"where: condition must be bool, but '{condition.name}' is "
            f"{NUMPY_DTYPES[condition.dtype]}"
        )
    dtype = _common_dtype(x, y)
    operands = [
        each.astype(dtype) if isinstance(each, Variable) and each.dtype != dtype else each
        for each in (x, y, condition)
    ]
    variables = [each for each in operands if isinstance(each, Variable)]
    if len(variables) < len(operands) or len({(v.shape, v.lod_level) for v in variables}) > 1:
        # Adding zeros broadcasts as `+` does. A sum takes its LoD from the left.
        variables.sort(key=lambda v: (v.lod_level, len(v.shape)), reverse=True)
        zeros = functools.reduce(operator.add, map(zeros_like, variables))
        operands = [zeros + each for each in operands]
    return emit("choose", dict(zip(("X", "Y", "Mask"), operands, strict=True)))


def _common_dtype(x: Any, y: Any) -> VarType:
    for name, value in (("x", x), ("y", y)):
        if not isinstance(value, Variable | Real):
            raise TypeError(
                f"where: {name} must be a Variable or a number, but is a {type(value).__name__}"
            )
    dtypes = [value.dtype for value in (x, y) if isinstance(value, Variable)]
    if VarType.BOOL in dtypes:
        raise TypeError("where: x and y must be numbers, but one is bool; cast it first")
    has_float = any(not isinstance(value, Variable | Integral) for value in (x, y))
    if has_float and FLOATS.isdisjoint(dtypes):
        return VarType.FP32
    return functools.reduce(arithmetic_dtype, dtypes) if dtypes else VarType.INT64
