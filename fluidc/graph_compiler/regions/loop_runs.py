"""Running a compiled step on a batch. What does not depend on the batch is worked out once."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from fluidc._kernels import gemm, loop, threads
from fluidc._kernels.launch import Launch, run_loops
from fluidc._kernels.schedule import Schedule
from fluidc.errors import NoCompiledForm
from fluidc.graph_compiler.ops.algebra.steps import Row
from fluidc.graph_compiler.ops.control.gradients import add_gradients
from fluidc.graph_compiler.ops.control.walks import Gradients, Operands, Pending, Results, Settings
from fluidc.graph_compiler.ops.entropy import key_for, mix
from fluidc.graph_compiler.ops.sequence.nesting import Ranking
from fluidc.graph_compiler.ops.values import Array, Lod, Shape
from fluidc.graph_compiler.regions import variants
from fluidc.graph_compiler.regions.division import can_halve_threads, costs_of, divide
from fluidc.graph_compiler.regions.layout import Layout
from fluidc.graph_compiler.regions.loop_step import LoopStep
from fluidc.graph_compiler.regions.variants import numbered

_MOST_REMEMBERED_TOKENS = 1 << 14
_Outcome = TypeVar("_Outcome", Results, Gradients)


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
    # The first row of each sequence, or if they are packed, of each step.
    starts: Array | None = None


def _buffer_numbers(layout: Layout, role: str, count: int) -> list[int | None]:
    """Which buffer holds each array of this role; None for one that the step does not touch."""
    numbers = {buffer.key: number for number, buffer in enumerate(layout.buffers)}
    return [numbers.get((role, index)) for index in range(count)]


class _Matrix(NamedTuple):
    """A row of the backward program, as a matrix with a line for each token and fold."""

    buffer: int
    # Positions in a run's sizes.
    start: int
    stop: int
    # None if there is one fold.
    line_width: int | None

    def among(self, arrays: list[Array], sizes: list[int]) -> Array:
        rows = arrays[self.buffer][:, sizes[self.start] : sizes[self.stop]]
        return rows if self.line_width is None else rows.reshape(-1, self.line_width)


class _WeightProduct(NamedTuple):
    """`left.T @ right` is a block of the gradient of the captured value at `position`."""

    left: _Matrix
    position: int
    block: tuple[slice, slice]
    adds: bool


class CompiledLoop:
    """A compiled step, and where each of its arrays comes from and goes to.

    Its shapes are lists of positions in a run's sizes.
    """

    def __init__(self, step: LoopStep) -> None:
        self.step, self.dtype = step, step.region.dtype
        signature, forward, dimensions = step.signature, step.forward, step.region.dimensions
        self.work = forward.work()
        self.last_schedule: tuple[object, object, Any] = None, None, None
        self.outputs = [(dimensions.positions(t.shape[1:]), t.dtype) for t in step.outputs]
        inputs, states, outputs = len(signature.inputs), len(signature.states), len(step.outputs)
        outer = numbered(captured=len(signature.captured), static=len(signature.statics))
        keys = outer + numbered(
            input=inputs, state=states, output=outputs, mask=signature.is_masked
        )
        self.forward = variants.binding(forward, keys + [("keys", s) for s in step.region.streams])
        self.finals = _buffer_numbers(forward, "state", states)
        read, arguments = variants.keys_read(forward), signature.captured + signature.statics
        self.converted = [
            position
            for position, argument in enumerate(arguments + signature.inputs)
            if argument.dtype != self.dtype and keys[position] in read
        ]
        has_only_floats = not self.converted and all(t.dtype == self.dtype for t in step.outputs)
        is_fixed = not (step.backward or step.region.streams or None in self.finals)
        self.is_plain = has_only_floats and is_fixed
        if step.backward is None:
            return
        buffers, forward_numbers = (
            step.backward.buffers,
            {b: n for n, b in enumerate(forward.buffers)},
        )
        kept = [b for b in buffers if b.kind == loop.TOKEN and b in forward_numbers]
        self.kept = [forward_numbers[buffer] for buffer in kept]
        keys = outer + numbered(d_input=inputs, d_state=states, d_output=outputs)
        self.backward = variants.binding(step.backward, [*keys, *kept], backward=True)
        self.d_states = _buffer_numbers(step.backward, "d_state", states)
        self.has_d_input = [
            n is not None for n in _buffer_numbers(step.backward, "d_input", inputs)
        ]
        self.shared_sums = variants.shared_sums(step.backward)
        self.own_sums = [
            (number, *buffer.key)
            for number, buffer in enumerate(buffers)
            if buffer.kind == loop.SEQUENCE
            and buffer.key
            and buffer.key[0] in ("d_static", "d_captured")
        ]
        self.weight_products = self._weight_products(step.backward)

    def _weight_products(self, layout: Layout) -> list[tuple[_Matrix, list[_WeightProduct]]]:
        """Grouped by their right side, which is packed once for a group."""
        numbers = {buffer: number for number, buffer in enumerate(layout.buffers)}

        def matrix(row: Row, folds: int) -> _Matrix:
            buffer, start = layout.place(row)
            edges = self.step.region.dimensions.positions((start, start + row.width))
            line_width = None if folds == 1 else int(row.width // folds)
            return _Matrix(numbers[buffer], edges[0], edges[1], line_width)

        groups: defaultdict[tuple[_Matrix, int | None], list[_WeightProduct]] = defaultdict(list)
        tiled = self.step.tiled_weights()
        for number, (weight, factor, gradient, folds) in enumerate(self.step.weight_terms):
            left, right = (gradient, factor) if weight.transposed else (factor, gradient)
            block = slice(weight.top, weight.bottom), slice(weight.left, weight.right)
            adds = weight.captured not in tiled
            # Blocks that may overlap are never computed at the same time.
            group = groups[matrix(right, folds), number if adds else None]
            group.append(_WeightProduct(matrix(left, folds), weight.captured, block, adds))
        return [
            (right, products[start : start + gemm.MOST_SHARED])
            for (right, _), products in groups.items()
            for start in range(0, len(products), gemm.MOST_SHARED)
        ]


@functools.lru_cache(maxsize=4096)
def _divided(
    work: tuple[int, ...], size: int, tokens: int, longest: int, loops: int, settings: object
) -> tuple[int, int]:
    return divide(costs_of(*work), size, tokens, longest, loops)


class LoopRun:
    """One forward run. If it was recorded, `backward` can follow."""

    def __init__(
        self,
        compiled: CompiledLoop,
        batch: Batch,
        sizes: list[int],
        settings: Settings,
        is_paired: bool,
    ) -> None:
        self.is_side_by_side = is_paired and can_halve_threads()
        self.compiled, self.batch, self.sizes = compiled, batch, sizes
        self.presorted = settings.presorted
        size, steps, _, axis, lengths, _, _, starts = batch
        tokens, longest = size * steps, steps
        if lengths is not None:
            counts = lengths.tolist()
            tokens, longest = sum(counts), max(counts)
        settings_of_threads, division = threads.settings(), (1, 1)
        if settings_of_threads[0] > 1:
            work = compiled.dtype.itemsize, *[sizes[p] for p in compiled.work]
            loops = 1 + self.is_side_by_side
            division = _divided(work, size, tokens, longest, loops, settings_of_threads)
        # A served model often sees one shape again and again, and a schedule never changes.
        key, (known, known_sizes, schedule) = (size, steps, division), compiled.last_schedule
        self.is_like_the_last = lengths is None and (key, sizes) == (known, known_sizes)
        if lengths is not None or key != known:
            schedule = Schedule(size, steps, lengths, starts, axis, settings.reverse, *division)
        if lengths is None and tokens <= _MOST_REMEMBERED_TOKENS:
            compiled.last_schedule = key, sizes, schedule
        self.schedule, self.order = schedule, schedule.order
        self.allocate: Any = np.empty if tokens == math.prod(batch.leading) else np.zeros

    def _unsorted(self, rows: Array) -> Array:
        if self.order is None:
            return rows
        restored = np.empty_like(rows)
        restored[self.order] = rows
        return restored

    def _states_after(
        self, before: list[Any], arrays: list[Array], buffers: list[int | None]
    ) -> list[Any]:
        after = []
        for start, buffer in zip(before, buffers, strict=True):
            if buffer is None:
                after.append(None if start is None else start.copy())
            else:
                after.append(self._unsorted(arrays[buffer]).reshape(start.shape))
        return after

    def _run(self, launch: Launch, finish: Callable[[], _Outcome]) -> _Outcome | Pending:
        if self.is_side_by_side:
            return Pending(launch, finish)
        run_loops(launch)
        return finish()

    def forward(self, operands: Operands, entropy: int) -> Results | Pending:
        """Raises NoCompiledForm if it reads an integer that a float cannot hold."""
        compiled, batch, dtype = self.compiled, self.batch, self.compiled.dtype
        states = operands.states[:]
        for index in self.presorted:
            states[index] = states[index][np.argsort(Ranking(batch.lod[-1]).order)]
        given: list[Any] = [*operands.captured, *operands.statics, *operands.inputs, *states]
        if compiled.converted and not variants.convert(given, compiled.converted, dtype):
            raise NoCompiledForm
        outputs = [self.allocate(self._shape_of(shape), dtype) for shape, _ in compiled.outputs]
        given += outputs
        if batch.valid is not None:
            running = np.arange(batch.steps) < batch.valid[:, None]
            given.append((running.T if batch.axis else running).astype(dtype))
        for stream, (seed, _) in compiled.step.region.streams.items():
            given.append(self._keys(stream, seed, entropy))
        launch = compiled.forward.prepare_loop(self.schedule, self.sizes, given)
        if compiled.step.backward:
            count = len(operands.captured)
            self.captured, self.statics = (
                given[:count],
                given[count : count + len(operands.statics)],
            )
            self.input_shapes = [array.shape for array in operands.inputs]
            self.state_shapes = [array.shape for array in states]
            self.kept = [launch.arrays[buffer] for buffer in compiled.kept]
        return self._run(launch, lambda: self._results(launch.arrays, outputs, states))

    @property
    def can_be_repeated(self) -> bool:
        """Whether its shapes recur, and another run on them needs nothing but its arrays."""
        return self.is_like_the_last and self.compiled.is_plain and self.batch.valid is None

    def repeated(self, arrays: list[Array], outputs: list[Array]) -> tuple[Any, ...]:
        """The fields of Results, from the captured arrays, statics, inputs and states."""
        launch = self.compiled.forward.prepare_loop(self.schedule, self.sizes, arrays + outputs)
        run_loops(launch)
        finals = list(map(launch.arrays.__getitem__, self.compiled.finals))  # type: ignore[arg-type]
        return outputs, [()] * len(outputs), finals, [], None

    def _results(self, arrays: list[Array], outputs: list[Array], states: list[Array]) -> Results:
        compiled, batch, dtype = self.compiled, self.batch, self.compiled.dtype
        for position, (_, own_dtype) in enumerate(compiled.outputs):
            if own_dtype != dtype:
                outputs[position] = outputs[position].astype(own_dtype)
        finals = states if batch.lod else self._states_after(states, arrays, compiled.finals)
        return Results(outputs, [batch.lod] * len(outputs), finals, [], self)

    def _shape_of(self, positions: list[int]) -> Shape:
        return (*self.batch.leading, *[self.sizes[position] for position in positions])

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
        keys = mix(np.array(by_step, np.uint64)[steps], rows.astype(np.uint64))
        return keys.reshape(*batch.leading, 1).view(self.compiled.dtype)

    def backward(self, d_outputs: list[Any], d_finals: list[Any], *_: Any) -> Gradients | Pending:
        compiled, dtype = self.compiled, self.compiled.dtype
        d_inputs = [
            self.allocate(shape, dtype) if is_wanted else None
            for shape, is_wanted in zip(self.input_shapes, compiled.has_d_input, strict=True)
        ]
        d_states, d_outputs = list(d_finals), list(d_outputs)
        for index in compiled.step.seeded_states:
            if d_states[index] is None:
                d_states[index] = np.zeros(self.state_shapes[index], dtype)
        for index in compiled.step.seeded_outputs:
            if d_outputs[index] is None:
                shape = self._shape_of(compiled.outputs[index][0])
                one_row = np.zeros(shape[len(self.batch.leading) :], dtype)
                d_outputs[index] = np.broadcast_to(one_row, shape)
        given = [*self.captured, *self.statics, *d_inputs, *d_states, *d_outputs, *self.kept]
        launch = compiled.backward.prepare_loop(self.schedule, self.sizes, given)
        return self._run(launch, lambda: self._gradients(launch.arrays, d_inputs, d_states))

    def _gradients(
        self, arrays: list[Array], d_inputs: list[Any], d_states: list[Any]
    ) -> Gradients:
        compiled, dtype = self.compiled, self.compiled.dtype
        d_statics: list[Any] = [None] * len(self.statics)
        d_captured = self._weight_gradients(arrays)
        for buffer, index in compiled.shared_sums:
            total = variants.summed_over_threads(arrays[buffer], self.captured[index].shape, dtype)
            d_captured[index] = add_gradients(d_captured[index], total)
        for buffer, role, index in compiled.own_sums:
            total = self._unsorted(arrays[buffer])
            if role == "d_static":
                d_statics[index] = total.reshape(self.statics[index].shape)
            else:
                total = total.reshape(self.captured[index].shape)
                d_captured[index] = add_gradients(d_captured[index], total)
        d_states = self._states_after(d_states, arrays, compiled.d_states)
        for index in self.presorted:
            if d_states[index] is not None:
                d_states[index] = d_states[index][Ranking(self.batch.lod[-1]).order]
        return Gradients(d_inputs, d_states, d_statics, [], d_captured)

    def _weight_gradients(self, arrays: list[Array]) -> list[Any]:
        """One product over all tokens for each block of each weight."""
        gradients: list[Any] = [None] * len(self.captured)
        for right, products in self.compiled.weight_products:
            factors = []
            for left, position, block, adds in products:
                if gradients[position] is None:
                    allocate = np.zeros if adds else np.empty
                    gradients[position] = allocate(
                        self.captured[position].shape, self.compiled.dtype
                    )
                out = gradients[position][block]
                factors.append((left.among(arrays, self.sizes).T, out if adds else None, out))
            gemm.shared_products(factors, right.among(arrays, self.sizes))
        return gradients
