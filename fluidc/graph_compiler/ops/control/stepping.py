"""The general path of `scan`: a Python loop that calls any body once per step."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from fluidc.graph_compiler.ops.control.control_flow import Body, Recording, Residuals, run_reverse
from fluidc.graph_compiler.ops.control.gradients import GradientSum, add_gradients
from fluidc.graph_compiler.ops.control.walks import (
    PADDED_LAYOUTS,
    Gradients,
    Operands,
    PaddedWalk,
    RaggedWalk,
    Results,
    Settings,
)
from fluidc.graph_compiler.ops.values import Item, Shape
from fluidc.runtime.keys import mix


def _cut(values: list[Any], *counts: int) -> list[list[Any]]:
    """Runs of these lengths, and then the rest."""
    edges = [0, *itertools.accumulate(counts), len(values)]
    return [values[start:stop] for start, stop in itertools.pairwise(edges)]


class Stepwise:
    """One run of the loop, and what its steps kept for the gradient."""

    def __init__(
        self,
        body: Body,
        operands: Operands,
        settings: Settings,
        recording: Recording | None,
        entropy: int,
    ) -> None:
        self.body, self.settings, self.recording, self.entropy = body, settings, recording, entropy
        self.is_padded = settings.layout in PADDED_LAYOUTS
        self.walk = (
            PaddedWalk(operands, settings) if self.is_padded else RaggedWalk(operands, settings)
        )
        self.captured = list(map(Item, operands.captured, operands.captured_lods))
        # For each visit, if the run is recorded.
        self.residuals: list[Residuals] = []
        self.old_states: list[list[Item]] = []
        self.new_states: list[list[Item]] = []
        self.output_forms: list[tuple[Shape, Any]] = []

    def _call(self, params: list[Item], step: int) -> tuple[list[Item], Residuals]:
        given = params + self.captured
        try:
            values, lods = self.body(
                [item.array for item in given],
                [item.lod for item in given],
                mix(self.entropy, step),
            )
        except Exception as error:
            error.add_note(self.walk.describe(step))
            raise
        count = self.recording.results if self.recording else len(values)
        return list(map(Item, values[:count], lods)), (values[count:], lods[count:])

    def forward(self, outer: list[Any]) -> Results:
        walk, outputs = self.walk, []
        states, carried = walk.states, [Item(value, ()) for value in outer]
        for step in walk.steps:
            old = walk.running(states, step)
            params = walk.inputs_at(step) + old + walk.running(walk.statics, step) + carried
            results, residuals = self._call(params, step)
            emitted, new, carried = _cut(results, len(results) - len(old) - len(carried), len(old))
            states = [walk.advance(before, now, step) for before, now in zip(old, new, strict=True)]
            outputs.append(states[: len(emitted)] if self.settings.hold_outputs else emitted)
            if self.recording:
                self.residuals.append(residuals)
                self.old_states.append(old)
                self.new_states.append(new)
        joined = [walk.join(list(steps)) for steps in zip(*outputs, strict=True)]
        self.output_forms = [(item.array.shape, item.array.dtype) for item in joined]
        return Results(
            [item.array for item in joined],
            [item.lod for item in joined],
            [np.array(state.array) if self.is_padded else None for state in states],
            [item.array for item in carried],
            self,
        )

    def backward(
        self, d_outputs: list[Any], d_states: list[Any], d_carried: list[Any], reverse: Body
    ) -> Gradients:
        assert self.recording is not None
        # As in a compiled loop, a result that gets a gradient at all gets one in every step.
        d_outputs, d_states = list(d_outputs), list(d_states)
        forms = self.output_forms + [
            (new.array.shape, new.array.dtype) for new in self.new_states[-1]
        ]
        for position in self.recording.seeded.intersection(range(len(forms))):
            found, index = (d_outputs, position)
            if position >= len(d_outputs):
                found, index = d_states, position - len(d_outputs)
            if found[index] is None:
                found[index] = np.zeros(*forms[position])
        gradients = self._backward({}, d_outputs, d_states, d_carried, reverse)
        if self.settings.unread_padding and not _are_finite(gradients):
            return self._backward(self._without_padding(), d_outputs, d_states, d_carried, reverse)
        return gradients

    def _without_padding(self) -> dict[int, Residuals | None]:
        """A row's padding gets a gradient of zero, but zero times NaN is NaN. So here each row that
        has ended repeats its last step instead, wherever the other rows do not notice.

        Returns the residuals of the visits that changed; None for one in which no row runs.
        """
        walk = self.walk
        assert isinstance(walk, PaddedWalk) and walk.lengths is not None
        if not walk.lengths.any():
            return dict.fromkeys(range(len(walk.steps)))
        batch = len(walk.lengths)
        rows = np.where(walk.lengths > 0, np.arange(batch), walk.lengths.argmax())
        last_steps = walk.lengths[rows] - 1
        visits = np.argsort(walk.steps)[last_steps]
        last_params = [x[last_steps, rows] for x in walk.inputs] + [
            np.stack(
                [self.old_states[v][i].array[row] for v, row in zip(visits, rows, strict=True)]
            )
            for i in range(len(walk.states))
        ]
        changed: dict[int, Residuals | None] = {}
        for visit, step in enumerate(walk.steps):
            if (running := step < walk.lengths).all():
                continue
            if not running.any():
                changed[visit] = None
                continue
            params = zip(walk.inputs_at(step) + self.old_states[visit], last_params, strict=True)
            filled = [Item(walk.where_running(step, p.array, last), p.lod) for p, last in params]
            results, kept = self._call(filled + walk.statics, step)
            states = zip(results[len(self.output_forms) :], self.new_states[visit], strict=True)
            if all(np.array_equal(a.array[running], b.array[running], True) for a, b in states):
                changed[visit] = kept
        return changed

    def _backward(
        self,
        without_padding: dict[int, Residuals | None],
        d_outputs: list[Any],
        d_states: list[Any],
        d_carried: list[Any],
        reverse: Body,
    ) -> Gradients:
        walk, count = self.walk, len(self.walk.steps)
        by_step = [
            [None] * count if d is None else walk.split_gradient(index, d)
            for index, d in enumerate(d_outputs)
        ]
        d_inputs: list[list[Any]] = []
        static_sums = [GradientSum() for _ in walk.statics]
        d_captured = [GradientSum() for _ in self.captured]
        for visit, step in reversed(list(enumerate(walk.steps))):
            d_step = [parts[visit] for parts in by_step]
            if self.settings.hold_outputs:
                d_states = [*map(add_gradients, d_states, d_step), *d_states[len(d_step) :]]
                d_step = [None] * len(d_step)
            split = [
                (None, None) if d is None else walk.advance_gradient(d, len(new.array), step)
                for d, new in zip(d_states, self.new_states[visit], strict=True)
            ]
            d_results = [*d_step, *(through for through, _ in split), *d_carried]
            residuals = without_padding.get(visit, self.residuals[visit])
            if residuals is None:
                d_inputs.append([None] * len(walk.inputs))
                continue
            found = run_reverse(reverse, d_results, residuals, mix(self.entropy, step))
            d_x, d_old, d_static, d_carried, d_outer = _cut(
                found, len(walk.inputs), len(d_states), len(static_sums), len(d_carried)
            )
            if visit in without_padding:
                d_x, d_old = (
                    [
                        None if d is None else walk.advance_gradient(d, len(d), step)[0]
                        for d in group
                    ]
                    for group in (d_x, d_old)
                )
            d_inputs.append(d_x)
            before = [add_gradients(d, past) for d, (_, past) in zip(d_old, split, strict=True)]
            d_states = [
                np.zeros_like(old.array) if d is None and after is not None else d
                for d, after, old in zip(before, d_states, self.old_states[visit], strict=True)
            ]
            for static_sum, part in zip(static_sums, d_static, strict=True):
                static_sum.add_to_first_rows(part)
            for captured_total, part in zip(d_captured, d_outer, strict=True):
                captured_total.add(part)
        totals = [
            walk.input_gradient(index, list(parts)) if any(p is not None for p in parts) else None
            for index, parts in enumerate(zip(*d_inputs[::-1], strict=True))
        ]
        d_statics = [total.result() for total in static_sums]
        d_states, d_statics = _cut(walk.start_gradients(d_states + d_statics), len(d_states))
        return Gradients(totals, d_states, d_statics, d_carried, [t.result() for t in d_captured])


def _are_finite(gradients: Gradients) -> bool:
    arrays = (array for group in gradients for array in group if isinstance(array, np.ndarray))
    return all(np.isfinite(array).all() for array in arrays)
