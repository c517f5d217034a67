"""The general path of `scan`: a Python loop that calls any body once per step."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fluidc.ops.control.control_flow import Body, Recording, Residuals, run_reverse
from fluidc.ops.control.gradients import add_gradients
from fluidc.ops.entropy import mix
from fluidc.ops.sequence.nesting import Ranking, first_items, item_count, rows_of_items
from fluidc.ops.values import Array, Item, Lod, describe, innermost_offsets, lod_problem

PADDED_LAYOUTS = ("batch_major", "time_major")
LAYOUTS = (*PADDED_LAYOUTS, "sequences")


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
    skip_padding: bool
    recording: Recording | None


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


class _Padded:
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

    def _where_running(self, step: int, new: Any, old: Any) -> Array:
        assert self.lengths is not None
        rank = max(new.ndim, old.ndim)
        return np.where((step < self.lengths).reshape(-1, *[1] * (rank - 1)), new, old)

    def inputs_at(self, step: int) -> list[Item]:
        arrays = [x[step] if len(x) else np.zeros(x.shape[1:], x.dtype) for x in self.inputs]
        return [Item(np.atleast_1d(x), ()) for x in arrays]

    def running(self, items: list[Item], step: int) -> list[Item]:
        return items

    def advance(self, old: Item, new: Item, step: int) -> Item:
        if self.lengths is None:
            return new
        if old.array.shape != new.array.shape or len(self.lengths) not in (1, len(new.array)):
            raise ValueError(f"a state went from {describe(old.array)} to {describe(new.array)}")
        return Item(self._where_running(step, new.array, old.array), new.lod)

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
        return self._where_running(step, gradient, zero), self._where_running(step, zero, gradient)

    def input_gradient(self, index: int, parts: list[Any]) -> Array:
        total = np.zeros(self.inputs[index].shape, self.inputs[index].dtype)
        for step, part in zip(self.steps[: self.length], parts, strict=False):
            if part is not None:
                total[step] = part.reshape(total.shape[1:])
        return np.moveaxis(total, 0, self.axis)

    def start_gradients(self, gradients: list[Any]) -> list[Any]:
        return gradients


class _Ragged:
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
            if item_count(array, own_lod) != count:
                raise ValueError(
                    f"there are {count} sequences, but an initial state or static input "
                    f"has {item_count(array, own_lod)} entries"
                )
            order = np.arange(count) if is_sorted else self.ranking.order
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
        return _extended(gradient, rows), None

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


def _extended(gradient: Any, rows: int) -> Any:
    """With zero rows for the sequences that have ended."""
    if gradient is None or len(gradient) >= rows:
        return gradient
    ended = np.zeros((rows - len(gradient), *gradient.shape[1:]), gradient.dtype)
    return np.concatenate([gradient, ended])


def _cut(values: list[Any], *counts: int) -> list[list[Any]]:
    """Runs of these lengths, and then the rest."""
    edges = [0, *np.cumsum(counts).tolist(), len(values)]
    return [values[start:stop] for start, stop in itertools.pairwise(edges)]


class _Tape:
    """What the steps of one run kept for its gradient."""

    def __init__(self, walk: _Padded | _Ragged, holds: bool, captured: int, entropy: int) -> None:
        self.walk, self.holds, self.captured, self.entropy = walk, holds, captured, entropy
        self.residuals: list[Residuals] = []
        self.state_rows: list[list[int]] = []

    def backward(
        self, d_outputs: list[Any], d_states: list[Any], d_carried: list[Any], reverse: Body
    ) -> Gradients:
        walk, count = self.walk, len(self.walk.steps)
        by_step = [
            [None] * count if d is None else walk.split_gradient(index, d)
            for index, d in enumerate(d_outputs)
        ]
        d_inputs: list[list[Any]] = []
        d_statics: list[Any] = [None] * len(walk.statics)
        d_captured: list[Any] = [None] * self.captured
        for visit, step in reversed(list(enumerate(walk.steps))):
            d_step = [parts[visit] for parts in by_step]
            if self.holds:
                d_states = [*map(add_gradients, d_states, d_step), *d_states[len(d_step) :]]
                d_step = [None] * len(d_step)
            split = [
                (None, None) if d is None else walk.advance_gradient(d, rows, step)
                for d, rows in zip(d_states, self.state_rows[visit], strict=True)
            ]
            d_results = [*d_step, *(through for through, _ in split), *d_carried]
            found = run_reverse(reverse, d_results, self.residuals[visit], mix(self.entropy, step))
            d_x, d_old, d_static, d_carried, d_outer = _cut(
                found, len(walk.inputs), len(d_states), len(d_statics), len(d_carried)
            )
            d_inputs.append(d_x)
            d_states = [add_gradients(d, past) for d, (_, past) in zip(d_old, split, strict=True)]
            d_statics = [
                total if d is None else add_gradients(_extended(total, len(d)), d)
                for total, d in zip(d_statics, d_static, strict=True)
            ]
            d_captured = list(map(add_gradients, d_captured, d_outer))
        totals = [
            walk.input_gradient(index, list(parts)) if any(p is not None for p in parts) else None
            for index, parts in enumerate(zip(*d_inputs[::-1], strict=True))
        ]
        d_states, d_statics = _cut(walk.start_gradients(d_states + d_statics), len(d_states))
        return Gradients(totals, d_states, d_statics, d_carried, d_captured)


def run_stepwise(body: Body, operands: Operands, settings: Settings, entropy: int) -> Results:
    is_padded = settings.layout in PADDED_LAYOUTS
    walk = _Padded(operands, settings) if is_padded else _Ragged(operands, settings)
    recording = settings.recording
    tape = _Tape(walk, settings.hold_outputs, len(recording.captured) if recording else 0, entropy)
    states, carried = walk.states, [Item(value, ()) for value in operands.carried]
    captured = list(map(Item, operands.captured, operands.captured_lods))
    outputs = []
    for step in walk.steps:
        states = walk.running(states, step)
        given = (
            walk.inputs_at(step) + states + walk.running(walk.statics, step) + carried + captured
        )
        values, lods = body([g.array for g in given], [g.lod for g in given], mix(entropy, step))
        proper = recording.results if recording else len(values)
        results = list(map(Item, values[:proper], lods))
        emitted, new, carried = _cut(results, proper - len(states) - len(carried), len(states))
        states = [walk.advance(old, now, step) for old, now in zip(states, new, strict=True)]
        outputs.append(states[: len(emitted)] if settings.hold_outputs else emitted)
        if recording:
            tape.residuals.append((values[proper:], lods[proper:]))
            tape.state_rows.append([len(state.array) for state in new])
    joined = [walk.join(list(steps)) for steps in zip(*outputs, strict=True)]
    return Results(
        [item.array for item in joined],
        [item.lod for item in joined],
        [np.array(state.array) if is_padded else None for state in states],
        [item.array for item in carried],
        tape,
    )
