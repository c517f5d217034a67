"""Records of slots, held by column, and the batches that they make."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fluidc.fluid_api.data.feeder import Feed
from fluidc.fluid_api.data.passes import nothing_left
from fluidc.fluid_api.execution.tensor import LoDTensor
from fluidc.fluid_api.programs.variable import Variable
from fluidc.graph_compiler.dtypes import NUMPY_DTYPES
from fluidc.graph_compiler.ops.values import Array, offsets_of

# Fluid takes a smaller float for a zero.
_SMALLEST_FEATURE = 1e-6


class Slot:
    """How one field of each record fills a variable."""

    def __init__(self, variable: Variable) -> None:
        if not isinstance(variable, Variable):
            raise TypeError(f"a slot must be a Variable, but is a {type(variable).__name__}")
        self.name, self.declared_shape = variable.name, variable.shape
        self.dtype = NUMPY_DTYPES[variable.dtype]
        self.is_sequence = variable.lod_level > 0
        if self.dtype not in (np.float32, np.int64):
            raise ValueError(f"slot '{self.name}' must be float32 or int64, but is {self.dtype}")
        row = variable.shape[1:]
        if self.is_sequence and (variable.shape == (1,) or -1 in row):
            row = (1,)
        if 0 in row or (-1 in row and variable.shape.count(-1) > 1):
            raise ValueError(
                f"slot '{self.name}' can have one unknown size and no empty one, "
                f"but has shape {list(variable.shape)}"
            )
        self.shape = variable.shape if -1 in row else (-1, *row)
        # A record's values come in multiples of this.
        self.width = 1 if -1 in row else math.prod(row)

    def tensor(self, values: Array, offsets: Array) -> LoDTensor:
        """The records between `offsets`, as a batch that shares no memory with them."""
        try:
            array = values[offsets[0] : offsets[-1]].reshape(self.shape).copy()
        except ValueError:
            raise ValueError(
                f"slot '{self.name}' has shape {list(self.shape)}, which a batch of "
                f"{offsets[-1] - offsets[0]} values does not fill"
            ) from None
        if self.shape[0] > 1 and ((offsets - offsets[0]) % array[0].size).any():
            raise ValueError(
                f"slot '{self.name}' has shape {list(self.shape)}, whose rows would mix a batch of "
                f"{len(offsets) - 1} records. Declare it as [-1, width]"
            )
        lod = ((offsets - offsets[0]) // self.width,) if self.is_sequence else ()
        return LoDTensor.wrapping(array, lod)


class Column(NamedTuple):
    """One slot of many records. Record i has `values[offsets[i]:offsets[i + 1]]`."""

    values: Array
    offsets: Array

    def reordered(self, order: Array) -> "Column":
        lengths = np.diff(self.offsets)[order]
        offsets = offsets_of(lengths)
        shifts = np.repeat(self.offsets[order] - offsets[:-1], lengths)
        return Column(self.values[shifts + np.arange(offsets[-1])], offsets)

    def without_zeros(self) -> "Column":
        """A record that has nothing else keeps one."""
        is_zero = (self.values > -_SMALLEST_FEATURE) & (self.values < _SMALLEST_FEATURE)
        is_kept = ~is_zero
        kept_before = offsets_of(is_kept.astype(np.int64))[self.offsets]
        lengths = np.diff(kept_before)
        is_kept[self.offsets[:-1][lengths == 0]] = True
        return Column(np.where(is_zero, 0, self.values)[is_kept], offsets_of(lengths.clip(min=1)))


# A column for each slot.
Records = list[Column]


def count(records: Records) -> int:
    return len(records[0].offsets) - 1 if records else 0


def joined(parts: Sequence[Records]) -> Records:
    if len(parts) == 1:
        return parts[0]
    return [
        Column(
            np.concatenate([values[offsets[0] : offsets[-1]] for values, offsets in columns]),
            offsets_of(np.concatenate([np.diff(offsets) for _, offsets in columns])),
        )
        for columns in zip(*parts, strict=True)
    ]


def batches(
    slots: Sequence[Slot], parts: Iterable[Records], size: int, drop_last: bool
) -> Iterator[Feed]:
    """Feeds of `size` records, and then unless `drop_last` a smaller one."""

    def feed(records: Records, first: int) -> Feed:
        return {
            slot.name: slot.tensor(values, offsets[first : first + size + 1])
            for slot, (values, offsets) in zip(slots, records, strict=True)
        }

    waiting: list[Records] = []
    waiting_count = total = 0
    for part in parts:
        waiting.append(part)
        total += count(part)
        waiting_count += count(part)
        if waiting_count >= size:
            records = joined(waiting)
            used = waiting_count - waiting_count % size
            yield from (feed(records, first) for first in range(0, used, size))
            waiting = [[Column(values, offsets[used:]) for values, offsets in records]]
            waiting_count -= used
    if not total:
        raise ValueError("the dataset has no records: check the files of set_filelist")
    if drop_last and total < size:
        raise nothing_left(total, size, "records for a batch")
    if waiting_count and not drop_last:
        yield feed(joined(waiting), 0)
