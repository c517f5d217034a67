"""Picking and joining the outermost items of a tensor: its sequences, or without LoD its rows."""

from collections.abc import Sequence

import numpy as np

from fluidc.graph_compiler.ops.values import Array, Item, Lod, offsets_of


def item_count(array: Array, lod: Lod) -> int:
    return len(lod[0]) - 1 if lod else len(array)


def rows_of_items(lod: Lod, items: Array) -> tuple[Array, Lod]:
    """The rows that `items` cover, in their order, and the LoD of those rows."""
    levels = []
    for offsets in lod:
        starts, lengths = offsets[items], offsets[items + 1] - offsets[items]
        levels.append(packed := offsets_of(lengths))
        items = np.repeat(starts - packed[:-1], lengths) + np.arange(packed[-1])
    return items, tuple(levels)


def take_items(array: Array, lod: Lod, items: Array) -> Item:
    rows, new_lod = rows_of_items(lod, items)
    return Item(array[rows], new_lod)


def first_items(array: Array, lod: Lod, count: int) -> Item:
    if item_count(array, lod) < count:
        raise ValueError(f"{count} sequences are running, but there are {item_count(array, lod)}")
    levels = []
    for offsets in lod:
        levels.append(offsets[: count + 1])
        count = offsets[count]
    return Item(array[:count], tuple(levels))


def join_items(parts: Sequence[Item]) -> Item:
    levels = zip(*(part.lod for part in parts), strict=True)
    lod = tuple(offsets_of(np.concatenate([np.diff(o) for o in level])) for level in levels)
    return Item(np.concatenate([part.array for part in parts]), lod)


class Ranking:
    """Sequences from longest to shortest; equal lengths keep their order."""

    def __init__(self, offsets: Array, outer: Lod = ()) -> None:
        self.offsets, self.outer = offsets, outer
        lengths = np.diff(offsets)
        self.order = np.argsort(-lengths, kind="stable")
        self.lengths = lengths[self.order]
        self.longest = int(self.lengths[0]) if len(lengths) else 0

    def running(self, step: int) -> int:
        """How many sequences are longer than `step`."""
        return len(self.lengths) - int(np.searchsorted(self.lengths[::-1], step, "right"))

    def items_at(self, step: int, reverse: bool = False) -> Array:
        sequences = self.order[: self.running(step)]
        return self.offsets[sequences + 1] - 1 - step if reverse else self.offsets[sequences] + step

    def restore(self, steps: Sequence[Item], reverse: bool = False) -> tuple[Item, Array]:
        """Per-step tensors as sequences again; and where each row was in their concatenation."""
        places = [self.items_at(step, reverse) for step in range(len(steps))]
        for place, step in zip(places, steps, strict=True):
            if item_count(*step) != len(place):
                raise ValueError(
                    f"a step over {len(place)} sequences gave {item_count(*step)} results"
                )
        if len(steps) < self.longest:
            raise ValueError(f"expected {self.longest} steps, but got {len(steps)}")
        joined = join_items(steps)
        rows, inner = rows_of_items(joined.lod, np.argsort(np.concatenate(places)))
        return Item(joined.array[rows], (*self.outer, self.offsets, *inner)), rows
