"""Small tensors of integers that are sizes, such as a `shape`, and what is computed from them.

A trace knows their elements as polynomials, so they can be the sizes of other tensors. Comparing
them gives plain bools, and ties the trace to the outcome.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fluidc.runtime.dimensions import Size, larger, smaller
from fluidc.runtime.views import Array, View

MOST_ELEMENTS = 64


def _truncated_quotient(a: int, b: int) -> int:
    return a // b if (a < 0) == (b < 0) else -(-a // b)


# By the names of their kernels.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": _truncated_quotient,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "max": larger,
    "min": smaller,
    "abs": abs,
    "select": lambda condition, a, b: a if condition else b,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    # `==` would say False where it cannot tell.
    "equal": lambda a, b: a <= b <= a,
    "not_equal": lambda a, b: a < b or a > b,
}


def items_of(x: Any) -> Array | None:
    """Its elements as an array of ints and Sizes; None unless it is small, whole and at hand."""
    if isinstance(x, int | Size):
        return np.array(x, object)
    if isinstance(x, View) and x.has_static_layout and x.size <= MOST_ELEMENTS:
        buffer = x.buffer
        if buffer.sizes is not None and x.dtype == buffer.dtype:
            return buffer.sizes.ravel()[
                x.within(np.arange(buffer.sizes.size, dtype=x.dtype)).ravel()
            ].reshape(x.shape)
        x = None if buffer.constant is None else x.within(buffer.constant)
    if isinstance(x, np.ndarray | np.generic) and x.dtype.kind in "biu" and x.size <= MOST_ELEMENTS:
        return np.array(x.tolist(), object).reshape(x.shape)
    return None


def all_items(operands: Sequence[Any]) -> list[Array] | None:
    found = []
    for operand in operands:
        items = items_of(operand)
        if items is None:
            return None
        found.append(items)
    return found


def elementwise(kernel: str, operands: Sequence[Any]) -> Array | None:
    """The items of a kernel's result; None unless they follow from those of the operands."""
    items = all_items(operands) if kernel in _FUNCTIONS else None
    if items is None:
        return None
    return np.array(np.frompyfunc(_FUNCTIONS[kernel], len(items), 1)(*items), object)
