"""The three-argument form of `where`."""

import functools
import operator
from numbers import Integral, Real
from typing import Any

from fluidc.graph.dtypes import NUMPY_DTYPES, VarType
from fluidc.graph.variable import Variable
from fluidc.layers.builder import check_variable, emit
from fluidc.layers.creation import zeros_like


def choose(condition: Variable, x: Any, y: Any) -> Variable:
    """`x` where `condition` holds, and `y` elsewhere."""
    check_variable(condition, "condition", "where")
    if condition.dtype != VarType.BOOL:
        raise TypeError(
            f"where: condition must be bool, but '{condition.name}' is "
            f"{NUMPY_DTYPES[condition.dtype]}"
        )
    operands = [x, y, condition.astype(_common_dtype(x, y))]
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
    if not dtypes:
        return VarType.INT64 if all(isinstance(v, Integral) for v in (x, y)) else VarType.FP32
    if len(set(dtypes)) > 1 or VarType.BOOL in dtypes:
        found = " and ".join(str(NUMPY_DTYPES[dtype]) for dtype in dtypes)
        raise TypeError(f"where: x and y must be numbers of one dtype, but got {found}; cast first")
    return dtypes[0]
