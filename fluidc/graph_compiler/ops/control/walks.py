"""What a `scan` is given, and how it steps through a padded batch or through sequences."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fluidc.graph_compiler.ops.sequence.nesting import (
    Ranking,
    first_items,
    item_count,
    rows_of_items,
)
from fluidc.graph_compiler.ops.values import (
    Array,
    Item,
    Lod,
    describe,
    innermost_offsets,
    lod_problem,
)

PADDED_LAYOUTS = ("batch_major", "time_major")
LAYOUTS = (*PADDED_LAYOUTS, "sequences")
# PyTorch's: the first step of each sequence, longest first, then the second... It is native only.
PACKED = "packed"


class Operands(NamedTuple):
    inputs: list[Array]
    input_lods: list[Lod]
    states: list[Array]
    state_lods: list[Lod]
    statics: list[Array]
    static_lods: list[Lod]
    lengths: Array | None
    carried: list[Any]
    captured: list[Any]
    captured_lods: list[Lod]


class Settings(NamedTuple):
    layout: str
    reverse: bool
    # Padded: output i is state i, so past a sequence's length it repeats.
    hold_outputs: bool
    # Sequences: the states whose row i belongs to the i-th longest sequence.
    presorted: Sequence[int]
    # Sequences: the LoD level that is stepped along.
    level: int
    # Padded: nothing reads the outputs past a sequence's length.
    unread_padding: bool
    # Padded: a compiled loop does not compute them.
    skip_padding: bool


class Results(NamedTuple):
    outputs: list[Array]
    output_lods: list[Lod]
    # Padded layouts alone have final states.
    final_states: list[Any]
    carried: list[Any]
    saved: Any


class Gradients(NamedTuple):
    inputs: list[Any]
    states: list[Any]
    statics: list[Any]
    carried: list[Any]
    captured: list[Any]


def checked_lengths(lengths: Array, batch: int, steps: int) -> Array:
    if lengths.size != batch or (lengths.dtype.kind == "f" and not np.isfinite(lengths).all()):
        raise ValueError(f"expected {batch} sequence lengths, but got {describe(lengths)}")
    whole = np.ceil(lengths) if lengths.dtype.kind == "f" else lengths
    return np.minimum(np.maximum(whole.reshape(-1), 0).astype(np.int64), steps)


def stepped_level(operands: Operands, level: int) -> int:
    """`level` counted from the outside, once the inputs are known to have the same sequences."""
    first = operands.input_lods[0]
    innermost_offsets(first, "the input")
    if not -len(first) <= level < len(first):
        raise ValueError(f"cannot step along level {level} of a LoD with {len(first)} levels")
    if first[-1][-1] != len(operands.inputs[0]):
        raise ValueError(lod_problem(first, len(operands.inputs[0])))
    level %= len(first)
    for array, lod in zip(operands.inputs[1:], operands.input_lods[1:], strict=True):
        differs = len(lod) > level and not np.array_equal(lod[level], first[level])
        if differs or item_count(array, lod[level + 1 :]) != first[level][-1]:
            raise ValueError("all step inputs must have the same sequence lengths")
    return level


class PaddedWalk:
    """Steps along an axis. Past its length, a row keeps its state."""

    def __init__(self, operands: Operands, settings: Settings) -> None:
        self.axis = int(settings.layout == "batch_major")
        if any(x.ndim <= self.axis for x in operands.inputs):
            raise ValueError("an input has no time axis")
        self.inputs = [np.moveaxis(x, self.axis, 0) for x in operands.inputs]
        self.length = len(self.inputs[0])
        if any(len(x) != self.length for x in self.inputs):
            raise ValueError(f"the inputs have {[len(x) for x in self.inputs]} steps")
        self.lengths = operands.lengths
        if self.lengths is not None:
            self.lengths = checked_lengths(self.lengths, self.inputs[0].shape[1], self.length)
        elif not self.length:
            self.lengths = np.zeros(1, np.int64)
        # With no step to take, one is taken on zeros to learn the outputs' shapes.
        self.steps = list(range(max(self.length, 1)))[:: -1 if settings.reverse else 1]
        self.states = list(map(Item, operands.states, operands.state_lods))
        self.statics = list(map(Item, operands.statics, operands.static_lods))

    def where_running(self, step: int, new: Any, old: Any) -> Array:
        assert self.lengths is not None
        rank = max(new.ndim, old.ndim)
        return np.where((step < self.lengths).reshape(-1, *[1] * (rank - 1)), new, old)

    def inputs_at(self, step: int) -> list[Item]:
        arrays = [x[step] if len(x) else np.zeros(x.shape[1:], x.dtype) for x in self.inputs]
        return [Item(np.atleast_1d(x), ()) for x in arrays]

    def running(self, items: list[Item], step: int) -> list[Item]:
        return items

    def describe(self, step: int) -> str:
        return f"in step {step} of the loop, counted from 0"

    def advance(self, old: Item, new: Item, step: int) -> Item:
        if self.lengths is None:
            return new
        if old.array.shape != new.array.shape or len(self.lengths) not in (1, len(new.array)):
            raise ValueError(f"a state went from {describe(old.array)} to {describe(new.array)}")
        return Item(self.where_running(step, new.array, old.array), new.lod)

    def join(self, outputs: list[Item]) -> Item:
        by_step = [item.array for _, item in sorted(zip(self.steps, outputs, strict=True))]
        joined = np.stack(by_step, self.axis)
        return Item(joined if self.length else joined.take([], self.axis), ())

    def split_gradient(self, index: int, gradient: Array) -> list[Any]:
        by_step = np.moveaxis(gradient, self.axis, 0)
        return [np.atleast_1d(by_step[step]) if self.length else None for step in self.steps]

    def advance_gradient(self, gradient: Array, rows: int, step: int) -> tuple[Array, Array | None]:
        """The parts of a state's gradient that belong to the step's result, and that skip it."""
        if self.lengths is None:
            return gradient, None
        zero = gradient.dtype.type(0)
        return self.where_running(step, gradient, zero), self.where_running(step, zero, gradient)

    def input_gradient(self, index: int, parts: list[Any]) -> Array:
        total = np.zeros(self.inputs[index].shape, self.inputs[index].dtype)
        for step, part in zip(self.steps[: self.length], parts[: self.length], strict=True):
            if part is not None:
                total[step] = part.reshape(total.shape[1:])
        return np.moveaxis(total, 0, self.axis)

    def start_gradients(self, gradients: list[Any]) -> list[Any]:
        return gradients


class RaggedWalk:
    """Steps along a LoD level, with the sequences sorted so that the batch only ever shrinks."""

    def __init__(self, operands: Operands, settings: Settings) -> None:
        level, lod = stepped_level(operands, settings.level), operands.input_lods[0]
        self.ranking, self.reverse = Ranking(lod[level], lod[:level]), settings.reverse
        self.inputs = operands.inputs
        self.inner_lods = [lod[level + 1 :] for lod in operands.input_lods]
        self.steps = list(range(max(self.ranking.longest, 1)))
        self.sources = operands.states + operands.statics
        self.source_rows: list[Array] = []
        self.output_rows: list[tuple[Array, list[int]]] = []
        ranked, count = [], len(self.ranking.order)
        lods = operands.state_lods + operands.static_lods
        for index, (array, own_lod) in enumerate(zip(self.sources, lods, strict=True)):
            is_sorted = index in settings.presorted
            # The states of the recurrent layers are rows, whatever LoD came with them.
            own_lod = () if settings.level < 0 else own_lod
            given = item_count(array, own_lod)
            # As in Fluid, a sorted state needs an entry only for each sequence that takes a step.
            if given < self.ranking.running(0) if is_sorted else given != count:
                raise ValueError(
                    f"there are {count} sequences, but an initial state or static input "
                    f"has {given} entries"
                )
            order = np.arange(min(count, given)) if is_sorted else self.ranking.order
            rows, new_lod = rows_of_items(own_lod, order)
            self.source_rows.append(rows)
            ranked.append(Item(array[rows], new_lod))
        self.states, self.statics = ranked[: len(operands.states)], ranked[len(operands.states) :]

    def _rows_at(self, index: int, step: int) -> tuple[Array, Lod]:
        return rows_of_items(self.inner_lods[index], self.ranking.items_at(step, self.reverse))

    def inputs_at(self, step: int) -> list[Item]:
        picks = (self._rows_at(index, step) for index in range(len(self.inputs)))
        return [Item(x[rows], lod) for x, (rows, lod) in zip(self.inputs, picks, strict=True)]

    def running(self, items: list[Item], step: int) -> list[Item]:
        count = self.ranking.running(step)
        return [first_items(*item, count) for item in items]

    def describe(self, step: int) -> str:
        start = "0 at their ends" if self.reverse else "0"
        return f"in step {step} of the sequences, counted from {start}"

    def advance(self, old: Item, new: Item, step: int) -> Item:
        return new

    def join(self, outputs: list[Item]) -> Item:
        joined, rows = self.ranking.restore(outputs, self.reverse)
        self.output_rows.append((rows, [len(item.array) for item in outputs]))
        return joined

    def split_gradient(self, index: int, gradient: Array) -> list[Any]:
        rows, sizes = self.output_rows[index]
        by_step = np.empty(gradient.shape, gradient.dtype)
        by_step[rows] = gradient
        return np.split(by_step, np.cumsum(sizes)[:-1])

    def advance_gradient(self, gradient: Array, rows: int, step: int) -> tuple[Array, Array | None]:
        return with_ended_rows(gradient, rows), None

    def input_gradient(self, index: int, parts: list[Any]) -> Array:
        total = np.zeros(self.inputs[index].shape, self.inputs[index].dtype)
        for step, part in zip(self.steps, parts, strict=True):
            if part is not None:
                total[self._rows_at(index, step)[0]] = part
        return total

    def start_gradients(self, gradients: list[Any]) -> list[Any]:
        restored = []
        for gradient, rows, source in zip(gradients, self.source_rows, self.sources, strict=True):
            restored.append(total := np.zeros(source.shape, source.dtype))
            if gradient is not None:
                total[rows[: len(gradient)]] = gradient
        return restored


def with_ended_rows(gradient: Any, rows: int) -> Any:
    """With zero rows for the sequences that have ended."""
    if gradient is None or len(gradient) >= rows:
        return gradient
    ended = np.zeros((rows - len(gradient), *gradient.shape[1:]), gradient.dtype)
    return np.concatenate([gradient, ended])
