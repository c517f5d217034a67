"""Running a compiled step on a batch: dividing the work, binding arrays, and weight gradients."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fluidc._kernels import dense, gemm, loop, threads, weights
from fluidc.loops.layout import AFTER, BEFORE, IN_LOOP, Buffer, Layout
from fluidc.loops.program import CompiledStep
from fluidc.loops.rows import Key, Row
from fluidc.ops.entropy import key_for, mix
from fluidc.ops.gradients import add_gradients
from fluidc.ops.nesting import Ranking
from fluidc.ops.stepping import Gradients, Operands, Results
from fluidc.ops.values import Array, Lod, Shape


class Batch(NamedTuple):
    """The tokens of one run."""

    size: int
    # The leading axes of inputs and outputs, and which one is the batch's.
    leading: Shape
    axis: int
    # The steps to take for each sequence; None for all of them.
    lengths: Array | None = None
    # With sequences, their LoD.
    lod: Lod = ()
    # With a mask, the lengths that it is made from.
    valid: Array | None = None

    @property
    def steps(self) -> int:
        return self.leading[0] if self.lod else self.leading[1 - self.axis]


class Costs(NamedTuple):
    """Rough nanoseconds on one core, from which the work is divided."""

    per_token: float
    # Reading the weights of the time loop, which a step does however few rows it has.
    per_step: float
    chains_per_step: int


def costs_of(layout: Layout) -> Costs:
    in_loop = layout.multiply_adds(IN_LOOP)
    per_token = layout.multiply_adds(BEFORE, IN_LOOP, AFTER) / 100 + layout.elements() * 0.04
    is_cached = in_loop * layout.itemsize < 1 << 20
    chains = sum(phase == IN_LOOP for phase, _, _ in layout.chains)
    return Costs(per_token, in_loop * (0.015 if is_cached else 0.04), chains)


def divide(costs: Costs, sequences: int, tokens: int, longest: int) -> tuple[int, int]:
    """(parts, workers): a part for each thread, or one part whose every call the workers split."""
    total = costs.per_token * tokens + costs.per_step * longest
    workers = threads.count_parts(total / 2, threads.MOST_THREADS)
    if workers == 1:
        return 1, 1
    parts = min(workers, sequences)
    by_sequence = costs.per_token * max(tokens / parts, longest) + costs.per_step * longest
    # Split calls hand their rows from core to core, and meet after each one.
    sharers = threads.count_parts(total / longest / max(costs.chains_per_step, 1) * 2, workers)
    by_call = 1.15 * total / sharers + 1500 * costs.chains_per_step * longest
    return (parts, parts) if parts > 1 and by_sequence <= by_call else (1, workers)


class Run:
    """One forward run. If it was recorded, `backward` can follow."""

    def __init__(
        self, step: CompiledStep, costs: Costs, batch: Batch, operands: Operands, reverse: bool
    ) -> None:
        self.step, self.batch, self.operands = step, batch, operands
        self.dtype = step.signature.dtype
        tokens, longest = batch.size * batch.steps, batch.steps
        if batch.lengths is not None:
            counts = batch.lengths.tolist()
            tokens, longest = sum(counts), max(counts)
        starts = batch.lod[-1] if batch.lod else None
        division = divide(costs, batch.size, tokens, longest)
        self.schedule = loop.Schedule(
            batch.size, batch.steps, batch.lengths, starts, batch.axis, reverse, *division
        )
        self.presorted: dict[int, Array] = {}
        self.kept: dict[Buffer, Array] = {}

    def _sorted(self, rows: Array) -> Array:
        order = self.schedule.order
        return rows.copy() if order is None else rows[order]

    def _unsorted(self, rows: Array) -> Array:
        if self.schedule.order is None:
            return rows
        restored = np.empty_like(rows)
        restored[self.schedule.order] = rows
        return restored

    def _per_token(self, shape: Shape) -> Array:
        is_filled = self.schedule.tokens == math.prod(self.batch.leading)
        return (np.empty if is_filled else np.zeros)(self.batch.leading + shape, self.dtype)

    def _execute(
        self, layout: Layout, supply: Callable[[Key, Buffer], Array | None], backward: bool
    ) -> dict[Buffer, Array]:
        kept, captured = self.kept, self.operands.captured
        arrays = [
            kept[b] if b in kept else None if b.key is None else supply(b.key, b)
            for b in layout.buffers
        ]
        prepared = [weights.prepared(captured[w.index], w[1:]) for w in layout.weights]
        layout.native.run(self.schedule, arrays, prepared, self.dtype, backward)
        return dict(zip(layout.buffers, arrays, strict=True))

    def _constant(self, key: Key, buffer: Buffer) -> Array:
        array = (self.operands.statics if key[0] == "static" else self.operands.captured)[key[1]]
        is_in_order = buffer.kind == loop.SHARED or self.schedule.order is None
        return array if is_in_order else array[self.schedule.order]

    def forward(self, presorted: Any, entropy: int) -> Results:
        operands, batch = self.operands, self.batch
        states = list(operands.states)
        for index in presorted:
            self.presorted[index] = Ranking(batch.lod[-1]).order
            states[index] = states[index][np.argsort(self.presorted[index])]
        states = list(map(self._sorted, states))
        outputs = [self._per_token(term.shape[1:]) for term in self.step.outputs]
        listed = {"input": operands.inputs, "state": states, "output": outputs}

        def supply(key: Key, buffer: Buffer) -> Array:
            if key[0] in listed:
                return listed[key[0]][key[1]]
            if key[0] == "mask":
                running = np.arange(batch.steps) < batch.valid[:, None]  # type: ignore[index]
                return (running.T if batch.axis else running).astype(self.dtype)
            return self._keys(key[1], entropy) if key[0] == "keys" else self._constant(key, buffer)

        arrays = self._execute(self.step.forward, supply, backward=False)
        if self.step.backward:
            self.kept = {b: arrays[b] for b in self.step.backward.buffers if b in arrays}
            # The gradient needs the inputs' shapes alone, and the signature has those.
            self.operands = operands._replace(inputs=[], states=[])
        finals: list[Any] = [None] * len(states) if batch.lod else list(map(self._unsorted, states))
        return Results(outputs, [batch.lod] * len(outputs), finals, [], self)

    def _keys(self, stream: int, entropy: int) -> Array:
        """Each token's key for dropout: the one that the general path gives its row."""
        batch, seed = self.batch, self.step.lowering.streams[stream]
        if batch.lod:
            ranking = Ranking(batch.lod[-1])
            steps = np.arange(batch.steps) - np.repeat(ranking.offsets[:-1], batch.lengths)
            rows, count = np.repeat(np.argsort(ranking.order), batch.lengths), ranking.longest
        else:
            grid = np.indices(batch.leading)
            rows, steps, count = grid[batch.axis], grid[1 - batch.axis], batch.steps
        by_step = [key_for(mix(mix(entropy, step), stream), seed) for step in range(count)]
        keys = dense.mixed(np.array(by_step, np.uint64)[steps], rows)
        return keys.reshape(*batch.leading, 1).view(self.dtype)

    def backward(self, d_outputs: list[Any], d_finals: list[Any], *_: Any) -> Gradients:
        step, operands, size = self.step, self.operands, self.batch.size
        signature, layout = step.signature, step.backward
        assert layout is not None
        d_states = [
            np.zeros((size, *shape), self.dtype) if d is None else self._sorted(d)
            for d, shape in zip(d_finals, signature.states, strict=True)
        ]

        def supply(key: Key, buffer: Buffer) -> Array | None:
            kind, index = key
            if kind == "d_output" and d_outputs[index] is None:
                zeros = np.zeros(buffer.width, self.dtype)
                return np.broadcast_to(zeros, (*self.batch.leading, buffer.width))
            if kind == "d_input":
                return self._per_token(signature.inputs[index] or ())
            if kind in ("static", "captured"):
                return self._constant(key, buffer)
            return {"d_output": d_outputs, "d_state": d_states}.get(kind, {index: None})[index]  # type: ignore[index]

        arrays = self._execute(layout, supply, backward=True)
        found: dict[str, list[Any]] = {
            "d_input": [None] * len(signature.inputs),
            "d_static": [None] * len(operands.statics),
            "d_captured": self._weight_gradients(layout, arrays),
        }
        for buffer, array in arrays.items():
            kind, index = buffer.key or ("", 0)
            if kind in ("d_static", "d_captured"):
                is_sum = buffer.kind == loop.PARTIAL_SUM
                array = array.sum(0)[: buffer.width] if is_sum else self._unsorted(array)
                source = (operands.statics if kind == "d_static" else operands.captured)[index]
                array = array.reshape(source.shape)
            if kind in found:
                found[kind][index] = add_gradients(found[kind][index], array)
        d_states = list(map(self._unsorted, d_states))
        for index, order in self.presorted.items():
            d_states[index] = d_states[index][order]
        return Gradients(found["d_input"], d_states, found["d_static"], [], found["d_captured"])

    def _weight_gradients(self, layout: Layout, arrays: dict[Buffer, Array]) -> list[Any]:
        """One product over all tokens for each block of each weight."""

        def columns(row: Row, fold: int, folds: int) -> Array:
            buffer, offset = layout.place(row)
            width = row.width // folds
            return arrays[buffer][:, offset + fold * width : offset + (fold + 1) * width]

        gradients: list[Any] = [None] * len(self.operands.captured)
        for weight, factor, gradient, folds in self.step.weight_terms:
            is_tiled = weight.index in self.step.tiled_weights
            if gradients[weight.index] is None:
                shape = self.operands.captured[weight.index].shape
                gradients[weight.index] = (np.empty if is_tiled else np.zeros)(shape, self.dtype)
            block = gradients[weight.index][weight.top : weight.bottom, weight.left : weight.right]
            for fold in range(folds):
                a, b = columns(factor, fold, folds), columns(gradient, fold, folds)
                a, b = (b, a) if weight.transposed else (a, b)
                gemm.product(a.T, b, None if is_tiled and not fold else block, block)
        return gradients
