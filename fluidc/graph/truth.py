"""Telling `if x > 0:`, which cannot work on a variable, from `if x:`, which tests for None."""

from __future__ import annotations

import opcode
from types import FrameType
from typing import TYPE_CHECKING

from fluidc.errors import is_own_frame, warn_once
from fluidc.graph.dtypes import VarType

if TYPE_CHECKING:
    from fluidc.graph.variable import Variable

_PREDICATES = frozenset(
    {"equal", "not_equal", "less_than", "less_equal", "greater_than", "greater_equal"}
    | {"logical_and", "logical_or", "logical_xor", "logical_not", "reduce_all", "reduce_any"}
    | {"isfinite", "isinf", "isnan", "is_empty", "allclose"}
)


def is_comparing(frame: FrameType) -> bool:
    """Whether `frame` is at a written `==`, and not in a search such as `in` or `list.index`."""
    return frame.f_code.co_code[frame.f_lasti] == opcode.opmap["COMPARE_OP"]


def _is_condition(variable: Variable) -> bool:
    """Whether it answers a question. Any other tensor may be an optional argument, like a mask."""
    if variable.dtype != VarType.BOOL:
        return False
    if all(size == 1 for size in variable.shape):
        return True
    writer = variable.last_writer()
    return writer is not None and writer.type in _PREDICATES


def warn_if_condition(variable: Variable, asker: FrameType) -> None:
    """Warn if the user's code, running in `asker`, wants the truth of a condition."""
    if variable._is_from_search or is_own_frame(asker) or not _is_condition(variable):
        return
    warn_once(
        "a condition on variables has no value while the program is built, so Python's if, while, "
        "and, or, not, max, min and sorted always take it as true. Use layers.cond, while_loop, "
        "logical_and or elementwise_max; to test for None or identity, use `is`"
    )
