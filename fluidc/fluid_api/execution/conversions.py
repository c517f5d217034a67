"""Giving a user's values an input's dtype, without changing what they say."""

from typing import Any

import numpy as np

from fluidc.graph_compiler.ops.values import Array


class LostValue(ValueError):
    """A value is not one of those that the dtype can hold."""


def converted(values: Any, dtype: np.dtype[Any]) -> Array:
    """`values` as an array of `dtype`, which may be `values` itself.

    Floats may be rounded. Any other change, such as a fraction cut off, raises LostValue.
    """
    given = np.asarray(values)
    if given.dtype == dtype:
        return given
    if given.dtype.kind in "US":
        # Readers often yield the words of a line, and leave it to NumPy to parse them.
        given = np.array(values, np.float64 if dtype.kind == "f" else np.int64)
    elif given.dtype.kind == "f" and dtype.kind == "i" and _has_large(given):
        # One float in a list has had NumPy round the large ids beside it.
        given = np.array(values, object)
    if given.dtype == np.uint64 and dtype == np.int64:
        # Hashed ids keep their bits, as in a slot file.
        return given.astype(dtype)
    if given.dtype.kind == "c":
        raise LostValue(f"{dtype} cannot hold complex numbers")
    if given.dtype.kind == "O" and any(value is None for value in given.flat):
        raise LostValue(f"{dtype} cannot hold None")
    try:
        with np.errstate(invalid="ignore", over="ignore"):
            result = given.astype(dtype)
    except OverflowError:
        raise LostValue(f"{dtype} cannot hold {max(given.flat, key=abs)}") from None
    is_lost = _overflowed(given, result) if dtype.kind == "f" else result != given
    if is_lost.any():
        raise LostValue(f"{dtype} cannot hold {given[is_lost][0]}")
    return result


def _has_large(floats: Array) -> bool:
    return float(np.abs(floats).max(initial=0)) >= 2**53


def _overflowed(given: Array, result: Array) -> Array:
    is_infinite = np.isinf(result)
    return is_infinite & (result != given) if is_infinite.any() else is_infinite
