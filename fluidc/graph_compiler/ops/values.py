"""What operators pass to each other besides plain arrays."""

import functools
import operator
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from fluidc.graph_compiler.ops.sparse_list import SparseList
from fluidc.runtime import arrays, sequences, tables
from fluidc.runtime.dimensions import frozen

Array = np.ndarray[Any, Any]
Shape = tuple[int, ...]
# One int64 array of offsets per level, outermost first; `()` for a tensor without sequences.
# The executor checks fed offsets, and operators keep them valid.
Lod = tuple[Array, ...]
# About this many terms can be added one after another in float32 with little loss.
LONGEST_RUN = 256


class SelectedRows(NamedTuple):
    """A sparse gradient: `values[i]` adds to row `rows[i]` of `height` rows. Rows may repeat.

    In a trace their number cannot depend on the data, so some may be `tables.NO_ROW`.
    """

    rows: Array
    values: Array
    height: int
    # Whether the rows ascend. Any that are NO_ROW then come last, and hold zeros.
    is_merged: bool = False

    @classmethod
    def from_run(cls, rows: Array, values: Array, height: int, is_merged: bool) -> "SelectedRows":
        """As Python is given it by native tasks."""
        is_row = rows != tables.NO_ROW
        if not is_row.all():
            rows, values = rows[is_row], values[is_row]
        return cls(rows, values, height, is_merged)

    def _checked_rows(self) -> Array:
        """Tasks make rows only of ids that they have checked."""
        is_checked = arrays.is_deferred(self.rows)
        return self.rows if is_checked else tables.checked_ids(self.rows, self.height)

    def merged(self) -> "SelectedRows":
        if self.is_merged:
            return self
        rows, values = tables.merge_rows(self._checked_rows(), self.values, self.height)
        return SelectedRows(rows, values, self.height, is_merged=True)

    def to_dense(self) -> Array:
        return tables.add_up_rows(self._checked_rows(), self.values, self.height)


def joined_rows(parts: list[SelectedRows]) -> SelectedRows:
    """The sum of gradients of one table."""
    if len(parts) == 1:
        return parts[0]
    rows = arrays.concatenate([part.rows for part in parts], 0)
    values = arrays.concatenate([part.values for part in parts], 0)
    return SelectedRows(rows, values, parts[0].height)


class Pieces(NamedTuple):
    """A gradient that is zero but for some parts.

    A part is (function, *arguments), and `function(whole, *arguments)` adds it to a dense array.
    Or it is SelectedRows of the whole, seen as a table of that height.
    """

    shape: Shape
    dtype: np.dtype[Any]
    parts: list[tuple[Any, ...]]

    def to_dense(self) -> Array:
        by_table: defaultdict[object, list[SelectedRows]] = defaultdict(list)
        others = []
        for part in self.parts:
            if isinstance(part, SelectedRows):
                by_table[*map(frozen, (part.height, *part.values.shape[1:]))].append(part)
            else:
                others.append(part)
        wholes = [joined_rows(parts).to_dense().reshape(self.shape) for parts in by_table.values()]
        if others or not wholes:
            is_long = len(others) > 4 * LONGEST_RUN
            whole = arrays.zeros(self.shape, np.dtype(np.float64) if is_long else self.dtype)
            for add_to, *arguments in others:
                add_to(whole, *arguments)
            wholes.append(whole.astype(self.dtype, copy=False))
        return functools.reduce(operator.add, wholes)


class Item(NamedTuple):
    """A value with its LoD, such as a tensor in a tensor array."""

    array: Array
    lod: Lod


class TensorArray:
    """A list of tensors that never changes: writing gives a new one, without copying the rest."""

    __slots__ = ("_items", "_length", "block")

    def __init__(self, items: Iterable[Item] = ()) -> None:
        self._items: SparseList[Item] = SparseList()
        self._length = 0
        # If a compiled loop wrote it, all its tensors, stacked.
        self.block: Array | None = None
        for item in items:
            self._items = self._items.put(self._length, item)
            self._length += 1

    @classmethod
    def unstacked(cls, block: Array) -> "TensorArray":
        array = cls()
        array.block, array._length = block, len(block)
        return array

    def __len__(self) -> int:
        return self._length

    def read(self, position: int) -> Item:
        if self.block is not None and 0 <= position < self._length:
            return Item(self.block[position], ())
        item = self._items.get(position)
        if item is None:
            raise ValueError(
                f"nothing was written at index {position} of an array of length {self._length}"
            )
        return item

    def items(self) -> list[Item]:
        return [self.read(position) for position in range(self._length)]

    def written(self, position: int, item: Item) -> "TensorArray":
        if position < 0:
            raise ValueError(f"an array index cannot be negative, but is {position}")
        array = TensorArray()
        earlier = self if self.block is None else TensorArray(self.items())
        array._items = earlier._items.put(position, item)
        array._length = max(self._length, position + 1)
        return array


# The gradient of a tensor array: at each position, the gradient of the tensor there.
ArrayGradient = SparseList[Array]


def offsets_of(lengths: Any) -> Array:
    """`[2, 3]` -> `[0, 2, 5]`."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def innermost_offsets(lod: Lod, slot: str = "X") -> Array:
    """The row offsets of the sequences in `slot`, which must have some."""
    if not lod:
        raise ValueError(
            f"{slot} is a plain tensor, but sequences (LoD) are needed. Feed "
            "fluid.create_lod_tensor(rows, [lengths], place), or use a DataFeeder with lod_level=1"
        )
    return lod[-1]


def row_offsets(lod: Lod, rows: int, slot: str = "X") -> Array:
    """`innermost_offsets`, checked: a LoD that was only passed on may no longer fit the rows."""
    offsets = innermost_offsets(lod, slot)
    if arrays.is_deferred(offsets, rows):
        sequences.checked_offsets(offsets, rows)
    elif offsets[-1] != rows:
        raise ValueError(
            f"the sequences of {slot} add up to {offsets[-1]} rows, but it has {rows}. "
            "If an earlier layer changed the rows, give them new sequences with lod_reset"
        )
    return offsets


def lod_problem(lod: Lod, rows: int) -> str | None:
    """Why `lod` does not describe `rows` rows, and the likely fix; None if it does."""
    for level, offsets in enumerate(lod):
        inner = level + 1 < len(lod)
        total = len(lod[level + 1]) - 1 if inner else rows
        if len(offsets) == 0 or offsets[0] != 0 or (offsets[1:] < offsets[:-1]).any():
            return (
                f"LoD offsets must start at 0 and never decrease, but are {_brief(offsets)}. "
                "set_lod takes offsets, such as [[0, 2, 5]]; for lengths, such as [[2, 3]], "
                "use set_recursive_sequence_lengths"
            )
        if offsets[-1] != total:
            what = "sequences in the next level" if inner else "rows"
            return (
                f"the sequence lengths {_brief(np.diff(offsets))} add up to {offsets[-1]}, but "
                f"there are {total} {what}. Give one length per sequence, summing to {total}"
            )
    return None


def _brief(numbers: Array) -> str:
    shown = ", ".join(map(str, numbers[:8].tolist()))
    return f"[{shown}, ...]" if len(numbers) > 8 else f"[{shown}]"


def describe(value: Any) -> str:
    """`float32[2, 3]` and the like, for error messages."""
    if isinstance(value, np.ndarray | np.generic | arrays.Deferred):
        return f"{value.dtype}{list(value.shape)}"
    if isinstance(value, TensorArray):
        return f"an array of {len(value)} tensors"
    return "without a value" if value is None else type(value).__name__
