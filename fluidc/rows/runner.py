"""Running a compiled step on a batch. What does not depend on the batch is worked out once."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fluidc._kernels import dense, gemm, launch, loop, threads
from fluidc._kernels.schedule import Schedule
from fluidc.ops.control.gradients import add_gradients
from fluidc.ops.control.stepping import Gradients, Operands, Results, Settings
from fluidc.ops.entropy import key_for, mix
from fluidc.ops.sequence.nesting import Ranking
from fluidc.ops.values import Array, Lod, Shape
from fluidc.rows.division import costs_of, divide
from fluidc.rows.layout import Layout
from fluidc.rows.program import CompiledStep
from fluidc.rows.rows import Key, Row

_MOST_REMEMBERED_TOKENS = 1 << 14


class Batch(NamedTuple):
    """The tokens of one run."""

    size: int
    # The rows of sequences, or the length of a padded batch.
    steps: int
    # The leading axes of inputs and outputs, and which one is the batch's.
    leading: Shape
    axis: int
    # The steps to take for each sequence; None for all of them.
    lengths: Array | None = None
    # With sequences, their LoD.
    lod: Lod = ()
    # With a mask, the lengths that it is made from.
    valid: Array | None = None


def _binding(step: CompiledStep, layout: Layout, keys: Sequence[object]) -> launch.Binding:
    """Runs `layout` on a list of the captured arrays, the static inputs, and one for each key."""
    signature = step.signature
    keys = [*_keys(captured=len(signature.captured), static=len(signature.statics)), *keys]
    positions = {key: position for position, key in enumerate(keys)}
    return launch.Binding(
        layout.native,
        [positions.get(b, positions.get(b.key, -1)) for b in layout.buffers],
        {i for i, b in enumerate(layout.buffers) if b.key and b.key[0] in ("state", "d_state")},
        [(weight.captured, weight[1:]) for weight in layout.weights],
        signature.dtype,
        layout is step.backward,
    )


def _positions(layout: Layout, kind: str, count: int) -> list[int | None]:
    """Which buffer holds each array of this kind; None for one that the step does not touch."""
    positions = {buffer.key: position for position, buffer in enumerate(layout.buffers)}
    return [positions.get((kind, index)) for index in range(count)]


def _keys(**counts: int) -> list[Key]:
    return [(kind, index) for kind, count in counts.items() for index in range(count)]


# An array of the backward program, and the columns of it that hold a row.
_Columns = tuple[int, tuple[slice, slice]]


class Runner:
    """A compiled step, and where each of its arrays comes from and goes to."""

    def __init__(self, step: CompiledStep) -> None:
        self.step, self.dtype = step, step.signature.dtype
        self.costs = costs_of(step.forward)
        self.last_schedule: tuple[object, Any] = None, None
        self.output_shapes = [term.shape[1:] for term in step.outputs]
        signature, streams = step.signature, step.lowering.streams
        inputs, states, outputs = len(signature.inputs), len(signature.states), len(step.outputs)
        keys = _keys(input=inputs, state=states, output=outputs, mask=signature.masked)
        self.forward = _binding(step, step.forward, [*keys, *(("keys", s) for s in streams)])
        self.finals = _positions(step.forward, "state", states)
        if step.backward is None:
            return
        buffers = step.backward.buffers
        kept = [b for b in buffers if b.kind == loop.TOKEN and b in step.forward.buffers]
        self.kept = list(map(step.forward.buffers.index, kept))
        keys = _keys(d_input=inputs, d_state=states, d_output=outputs)
        self.backward = _binding(step, step.backward, [*keys, *kept])
        self.d_states = _positions(step.backward, "d_state", states)
        made = {buffer.key for buffer in buffers}
        self.input_shapes = [
            shape if ("d_input", index) in made else None
            for index, shape in enumerate(signature.inputs)
        ]
        self.sums = [
            (position, buffer)
            for position, buffer in enumerate(buffers)
            if buffer.key and buffer.key[0] in ("d_static", "d_captured")
        ]
        self.weight_products = self._weight_products(step.backward)

    def _weight_products(self, layout: Layout) -> list[tuple[_Columns, list[Any]]]:
        """For each right side: its left sides, with their weight, its block and whether to add."""

        def columns(row: Row, fold: int, folds: int) -> _Columns:
            buffer, offset = layout.place(row)
            width = row.width // folds
            part = slice(offset + fold * width, offset + (fold + 1) * width)
            return layout.buffers.index(buffer), (slice(None), part)

        groups: defaultdict[tuple[int, int, Row, int | None], list[Any]] = defaultdict(list)
        for weight, factor, gradient, folds in self.step.weight_terms:
            left, right = (gradient, factor) if weight.transposed else (factor, gradient)
            block = slice(weight.top, weight.bottom), slice(weight.left, weight.right)
            is_tiled = weight.captured in self.step.tiled_weights
            for fold in range(folds):
                entry = (
                    columns(left, fold, folds),
                    weight.captured,
                    block,
                    bool(fold) or not is_tiled,
                )
                # Blocks that may overlap are never computed at the same time.
                groups[fold, folds, right, None if is_tiled else len(groups)].append(entry)
        return [
            (columns(right, fold, folds), lefts[start : start + gemm.MOST_SHARED])
            for (fold, folds, right, _), lefts in sorted(groups.items(), key=lambda g: g[0][0])
            for start in range(0, len(lefts), gemm.MOST_SHARED)
        ]


class Run:
    """One forward run. If it was recorded, `backward` can follow."""

    def __init__(self, runner: Runner, batch: Batch, operands: Operands, settings: Settings):
        self.runner, self.batch, self.presorted = runner, batch, settings.presorted
        self.statics, self.captured = operands.statics, operands.captured
        size, steps, _, axis, lengths, lod, _ = batch
        tokens, longest = size * steps, steps
        if lengths is not None:
            counts = lengths.tolist()
            tokens, longest = sum(counts), max(counts)
        # A served model often sees one shape again and again, and a schedule never changes.
        key, (known, schedule) = (size, steps, threads.settings()), runner.last_schedule
        if lengths is not None or key != known:
            starts, division = lod[-1] if lod else None, divide(runner.costs, size, tokens, longest)
            schedule = Schedule(size, steps, lengths, starts, axis, settings.reverse, *division)
            if lengths is None and tokens <= _MOST_REMEMBERED_TOKENS:
                runner.last_schedule = key, schedule
        self.schedule = schedule
        self.order = self.schedule.order
        self.allocate: Any = np.empty if tokens == math.prod(batch.leading) else np.zeros

    def _unsorted(self, rows: Array) -> Array:
        if self.order is None:
            return rows
        restored = np.empty_like(rows)
        restored[self.order] = rows
        return restored

    def _states_after(
        self, before: list[Any], arrays: list[Array], positions: list[int | None]
    ) -> list[Array]:
        return [
            start.copy() if position is None else self._unsorted(arrays[position])
            for start, position in zip(before, positions, strict=True)
        ]

    def forward(self, inputs: list[Array], states: list[Array], entropy: int) -> Results:
        runner, batch = self.runner, self.batch
        for index in self.presorted:
            states[index] = states[index][np.argsort(Ranking(batch.lod[-1]).order)]
        outputs = [self.allocate(batch.leading + s, runner.dtype) for s in runner.output_shapes]
        given = [*self.captured, *self.statics, *inputs, *states, *outputs]
        if batch.valid is not None:
            running = np.arange(batch.steps) < batch.valid[:, None]
            given.append((running.T if batch.axis else running).astype(runner.dtype))
        for stream, seed in runner.step.lowering.streams.items():
            given.append(self._keys(stream, seed, entropy))
        arrays = runner.forward.run(self.schedule, given)
        if runner.step.backward:
            self.kept = [arrays[position] for position in runner.kept]
        finals = states if batch.lod else self._states_after(states, arrays, runner.finals)
        return Results(outputs, [batch.lod] * len(outputs), finals, [], self)

    def _keys(self, stream: int, seed: int, entropy: int) -> Array:
        """Each token's key for dropout: the one that the general path gives its row."""
        batch = self.batch
        if batch.lod:
            ranking = Ranking(batch.lod[-1])
            lengths, count = np.diff(ranking.offsets), ranking.longest
            steps = np.arange(batch.steps) - np.repeat(ranking.offsets[:-1], lengths)
            rows = np.repeat(np.argsort(ranking.order), lengths)
        else:
            grid = np.indices(batch.leading)
            rows, steps, count = grid[batch.axis], grid[1 - batch.axis], batch.steps
        by_step = [key_for(mix(mix(entropy, step), stream), seed) for step in range(count)]
        keys = dense.mixed(np.array(by_step, np.uint64)[steps], rows)
        return keys.reshape(*batch.leading, 1).view(self.runner.dtype)

    def backward(self, d_outputs: list[Any], d_finals: list[Any], *_: Any) -> Gradients:
        runner, leading, dtype = self.runner, self.batch.leading, self.runner.dtype
        d_inputs = [
            None if shape is None else self.allocate(leading + shape, dtype)
            for shape in runner.input_shapes
        ]
        d_states = [
            np.zeros((self.batch.size, *shape), dtype) if d is None else d
            for d, shape in zip(d_finals, runner.step.signature.states, strict=True)
        ]
        d_outputs = [
            np.broadcast_to(np.zeros(shape, dtype), leading + shape) if d is None else d
            for d, shape in zip(d_outputs, runner.output_shapes, strict=True)
        ]
        given = [*self.captured, *self.statics, *d_inputs, *d_states, *d_outputs, *self.kept]
        arrays = runner.backward.run(self.schedule, given)
        d_statics: list[Any] = [None] * len(self.statics)
        d_captured = self._weight_gradients(arrays)
        for position, buffer in runner.sums:
            kind, index = buffer.key or ("", 0)
            found, sources = (
                (d_statics, self.statics) if kind == "d_static" else (d_captured, self.captured)
            )
            total = arrays[position]
            if buffer.kind == loop.PARTIAL_SUM:
                total = (total[0] if len(total) == 1 else np.add.reduce(total))[: buffer.width]
            else:
                total = self._unsorted(total)
            found[index] = add_gradients(found[index], total.reshape(sources[index].shape))
        d_states = self._states_after(d_states, arrays, runner.d_states)
        for index in self.presorted:
            d_states[index] = d_states[index][Ranking(self.batch.lod[-1]).order]
        return Gradients(d_inputs, d_states, d_statics, [], d_captured)

    def _weight_gradients(self, arrays: list[Array]) -> list[Any]:
        """One product over all tokens for each block of each weight."""
        gradients: list[Any] = [None] * len(self.captured)
        for (right, right_part), lefts in self.runner.weight_products:
            factors = []
            for (left, left_part), index, block, adds in lefts:
                if gradients[index] is None:
                    allocate = np.zeros if adds else np.empty
                    gradients[index] = allocate(self.captured[index].shape, self.runner.dtype)
                out = gradients[index][block]
                factors.append((arrays[left][left_part].T, out if adds else None, out))
            gemm.shared_products(factors, arrays[right][right_part])
        return gradients
