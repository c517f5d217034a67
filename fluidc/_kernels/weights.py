"""Which arrays a scope holds, and their packed copies.

A held array changes only through an operator that declares `in_place`, after which the plan calls
`forget_packed`. Every other write to a scope replaces the array, and its entry goes with it.
"""

import weakref
from typing import Any

import numpy as np

from fluidc._kernels.gemm import Prepared

Array = np.ndarray[Any, Any]


class _Entry(weakref.ref[Array]):
    __slots__ = ("key", "packed")
    key: int
    packed: dict[Any, Prepared]


_held: dict[int, _Entry] = {}
_MOST_FORMS = 32


def _release(entry: Any, held: dict[int, _Entry] = _held) -> None:
    held.pop(entry.key, None)


def hold(array: Array) -> Array:
    """Register an array that only a scope refers to; returns the array that it should keep."""
    if array.base is not None or not array.flags.c_contiguous:
        array = array.copy()
    entry = _held[id(array)] = _Entry(array, _release)
    entry.key, entry.packed = id(array), {}
    return array


def forget_packed(array: Array) -> None:
    entry = _held.get(id(array))
    if entry is not None and entry.packed:
        entry.packed = {}


def forget_all_packed() -> None:
    for entry in list(_held.values()):
        entry.packed = {}


def _owner(array: Array) -> Any:
    return array if array.base is None else array.base


def is_held(array: Array) -> bool:
    return id(_owner(array)) in _held


def prepared(matrix: Array, part: tuple[int, int, int, int, bool] | None = None) -> Prepared:
    """`matrix` as the right side of products, packed once if it is a parameter or a view of one.

    `part` is (top, bottom, left, right, transposed).
    """
    entry = _held.get(id(matrix))
    key: Any = part
    if entry is None and (entry := _held.get(id(matrix.base))) is not None:
        key = matrix.ctypes.data, matrix.shape, matrix.strides, part
    cache = {} if entry is None else entry.packed
    found = cache.get(key)
    if found is None:
        if part is not None:
            matrix = matrix[part[0] : part[1], part[2] : part[3]]
            matrix = matrix.T if part[4] else matrix
        found = Prepared(matrix)
        if len(cache) < _MOST_FORMS:
            cache[key] = found
    return found


def unshared(value: Any) -> Any:
    """`value`, or a copy if it is part of an array that an optimizer might update."""
    return value.copy() if isinstance(value, np.ndarray) and is_held(value) else value


def detached(value: Any, taken: list[Any]) -> Array:
    """`value` as an array that shares no memory with a scope or with `taken`, which it joins."""
    owner = _owner(value)
    is_private = (
        type(value) is type(owner) is np.ndarray
        and value.ndim
        and owner.flags.owndata
        and value.flags.carray
        and value.nbytes == owner.nbytes
        and id(owner) not in _held
    )
    for other in taken:
        if other is owner or getattr(other, "base", None) is owner:
            is_private = False
    if not is_private:
        return np.array(value, order="C", ndmin=1)
    taken.append(owner)
    return value
