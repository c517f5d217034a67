"""A list with gaps that never changes, and yet is cheap to write to: a write gives a new one.

It is a tree of tuples with 16 entries, and a position's hexadecimal digits are its path: 0x2A is
at `root[2][10]`. A write copies the tuples on that path, and shares all others with the old list.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

T = TypeVar("T")
# None if nothing is in it. At height 0 it is an entry, and above that a tuple of lower trees.
_Tree = Any

_BITS = 4
_LAST = (1 << _BITS) - 1
_GAPS = (None,) * (1 << _BITS)


@dataclass(frozen=True, slots=True, eq=False)
class SparseList(Generic[T]):
    """Every position from 0 on holds None until something else is put there."""

    root: _Tree = None
    height: int = 0

    def get(self, position: int) -> T | None:
        if position >> (self.height * _BITS):
            return None
        tree, height = self.root, self.height
        while height and tree is not None:
            height -= 1
            tree = tree[(position >> (height * _BITS)) & _LAST]
        return tree

    def put(self, position: int, entry: T | None) -> SparseList[T]:
        height = max(self.height, (position.bit_length() + _BITS - 1) // _BITS)
        return SparseList(_put(self._root_at(height), height, position, entry), height)

    def merged(self, other: SparseList[T], combine: Callable[[T, T], T]) -> SparseList[T]:
        """The entries of both, combined where both have one. It costs as much as the emptier."""
        height = max(self.height, other.height)
        root = _merged(self._root_at(height), other._root_at(height), height, combine)
        return SparseList(root, height)

    def _root_at(self, height: int) -> _Tree:
        root = self.root
        if root is not None:
            for _ in range(self.height, height):
                root = (root, *_GAPS[1:])
        return root


def _put(tree: _Tree, height: int, position: int, entry: object) -> _Tree:
    if height == 0:
        return entry
    children = list(tree or _GAPS)
    digit = (position >> ((height - 1) * _BITS)) & _LAST
    children[digit] = _put(children[digit], height - 1, position, entry)
    if entry is None and all(child is None for child in children):
        return None
    return tuple(children)


def _merged(a: _Tree, b: _Tree, height: int, combine: Callable[[Any, Any], Any]) -> _Tree:
    if a is None or b is None:
        return b if a is None else a
    if height == 0:
        return combine(a, b)
    return tuple(_merged(x, y, height - 1, combine) for x, y in zip(a, b, strict=True))
