"""Making a task of a region's layout: giving its buffers arrays, and encoding its calls."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import numpy as np

from fluidc._kernels import calls, formats
from fluidc._kernels.dispatch import ROW_KERNELS
from fluidc.errors import NoCompiledForm
from fluidc.graph_compiler.ops.algebra.checked import exact_limit
from fluidc.graph_compiler.ops.algebra.row_ops import Key, Weight
from fluidc.graph_compiler.regions.calls import Call
from fluidc.graph_compiler.regions.layout import SCRATCH_KINDS, Buffer, Layout
from fluidc.graph_compiler.regions.phases import IN_LOOP
from fluidc.runtime import arrays, lines, products
from fluidc.runtime.codes import Coded
from fluidc.runtime.dimensions import example_of, is_static
from fluidc.runtime.traced import Input, TracedFunction
from fluidc.runtime.tracing import Task, by_threads, current, launch

_KERNELS = {
    **ROW_KERNELS,
    "gather": calls.GATHER,
    "scatter": calls.SCATTER,
    "product": calls.PRODUCT,
}
_SCALARS_OF_A_CALL, _EXTRAS = 4, 5
# Narrower rows are worth a copy, after which a kernel takes many at once.
_NARROWEST_SPACED_ROW = 8
# For up to this many tokens, a weight that may have changed is read where it lies.
_MOST_TOKENS_UNPACKED = 3


class RegionFunction:
    """Calls `function(values, lods)`, which launches a region, with or without a trace under way.

    It gives None if the region cannot be compiled for these values, or refuses them.
    """

    def __init__(
        self, function: Callable[[list[Any], list[Any]], Any], inputs: Sequence[Input]
    ) -> None:
        self._function, self.obstacle = function, "its data has failed a check"
        self._on_its_own = TracedFunction(self._unless_refused, inputs)

    def _unless_refused(self, values: list[Any], lods: list[Any]) -> Any:
        assert current.trace is not None
        return None if current.trace.refused else self(values, lods)

    def __call__(self, values: list[Any], lods: list[Any]) -> Any:
        trace = current.trace
        if trace is None:
            return self._on_its_own.call(values, lods)
        try:
            with trace.attempt():
                return self._function(values, lods)
        except NoCompiledForm as reason:
            self.obstacle = trace.obstacle = str(reason)
            return None


class Extent(NamedTuple):
    """How much a task works on."""

    sequences: int
    # At most this many in all, and about this many in the longest sequence.
    tokens: int
    longest: int


class Division(NamedTuple):
    """See `_kernels/division.pyx`."""

    parts: int
    sharers: int = 1


def _question(
    layout: Layout, extent: Extent, loops: int = 1, are_stacked: bool = False
) -> list[int]:
    return [*_work(layout, extent), *extent, loops, are_stacked]


def _work(layout: Layout, extent: Extent) -> list[int]:
    """Its products are judged by the format of the largest weight that has a precision."""
    dtype, precision = layout.region.dtype, formats.FULL
    if rounded := [weight for weight in layout.weights if weight.precision]:
        weight = max(rounded, key=lambda weight: example_of(weight.area))
        rows = _rows_for(weight, layout, extent)
        with current.in_precision(weight.precision):
            precision = products.precision_for(dtype, rows, weight.height, weight.width, True)
    return [dtype.itemsize, precision, *layout.work()]


def _rows_for(weight: Weight, layout: Layout, extent: Extent) -> int:
    """About how many rows one product with it has."""
    for chain in layout.chains:
        if chain.calls[0].weight is weight:
            rows = extent.sequences if chain.phase == IN_LOOP else extent.tokens
            return rows * chain.calls[0].grid.planes
    return extent.tokens


def division_of(
    layout: Layout, extent: Extent, loops: int = 1, are_stacked: bool = False
) -> Division:
    """For one of `loops` that can run side by side."""
    question = _question(layout, extent, loops, are_stacked)
    return Division(
        by_threads("parts_of_loop", *question), by_threads("sharers_of_loop", *question)
    )


def nanoseconds_of(layout: Layout, extent: Extent) -> int:
    """A rough time on one thread."""
    return by_threads("nanoseconds_of_loop", *_question(layout, extent))


def as_floats(array: Any, dtype: np.dtype[Any]) -> Any:
    """Bools or integers as rows hold them. The run is refused if that would round one."""
    if array.dtype.kind in "iu" and array.itemsize * 8 > np.finfo(dtype).nmant:
        array = arrays.checked_integers(
            arrays.deferred(array), -exact_limit(dtype), exact_limit(dtype)
        )
    return arrays.converted(array, dtype)


@dataclass
class Launch:
    """`given` has arrays by their buffers' keys, or by the buffers themselves.

    An OUTER array is `[sequences, steps, ...]`, or `[rows, 1, ...]`. A buffer that is not given
    gets a new array, of zeros unless it has a row for each token.
    """

    layout: Layout
    given: Mapping[Key | Buffer, Any]
    extent: Extent
    division: Division
    # The matrix of each buffer that is not scratch, as the task sees it.
    matrices: dict[Buffer, Any] = field(init=False)

    def __post_init__(self) -> None:
        stored = (buffer for buffer in self.layout.buffers if buffer.kind not in SCRATCH_KINDS)
        self.matrices = {buffer: self._matrix(buffer) for buffer in stored}
        self.factors = list(map(self._factor, self.layout.weights))
        for call in self.layout.calls:
            if call.kernel == "matmul":
                # Each sequence has factors of its own, which a row kernel multiplies.
                depth = cast(int, call.scalars[0])
                products.note(formats.FULL, self.layout.region.dtype, depth, call.grid.cols)

    def by_key(self, key: Key) -> Any:
        """None if the region does not touch it."""
        return next((matrix for buffer, matrix in self.matrices.items() if buffer.key == key), None)

    def _matrix(self, buffer: Buffer) -> Any:
        dtype, width = self.layout.region.dtype, buffer.width
        if buffer is self.layout.constants:
            numbers = [
                arrays.as_array(number, dtype).reshape((1, 1)) for number in self.layout.numbers
            ]
            return arrays.concatenate(numbers, 1)
        if buffer.key and buffer.key.role == "codes":
            # Its kernel reads bytes.
            return arrays.deferred(self.given[Key("captured", buffer.key.position)]).reshape(
                (1, width)
            )
        if buffer.kind == calls.PARTIAL_SUM:
            # Padded to a cache line, so that threads do not share one.
            threads = self.division.parts * self.division.sharers
            return arrays.empty((threads, (width + 7) // 8 * 8), np.float64)
        rows = {calls.SHARED: 1, calls.TOKEN: self.extent.tokens}.get(
            buffer.kind, self.extent.sequences
        )
        array = self.given.get(buffer, self.given.get(buffer.key))  # type: ignore[arg-type]
        if array is None and buffer.kind == calls.TOKEN:
            is_spread = is_static(width) and buffer not in self.layout.dense_buffers
            spread = calls.spread_width(width, dtype.itemsize) if is_spread else width
            return arrays.empty((rows, spread), dtype).narrowed(1, 0, width)
        if array is None:
            return arrays.zeros((rows, width), dtype)
        array = arrays.deferred(as_floats(array, dtype))
        if buffer.kind == calls.OUTER:
            return arrays.with_dense_lines(array.reshape((*array.shape[:2], width)))
        matrix = arrays.with_dense_lines(array.reshape((rows, width)))
        is_apart = matrix.strides[0] >= width * dtype.itemsize
        is_wide = (
            buffer.kind == calls.TOKEN or not is_static(width) or width >= _NARROWEST_SPACED_ROW
        )
        return matrix if is_apart and is_wide else arrays.contiguous(matrix)

    def _factor(self, weight: Weight) -> products.Factor:
        matrix: Any = arrays.deferred(self.given[Key("captured", weight.captured)]).reshape(
            (-1, weight.matrix_width)
        )
        is_reused = not matrix.buffer.is_frozen and self.extent.tokens > _MOST_TOKENS_UNPACKED
        if positions := self.layout.region.scales.get(weight.captured):
            scales = (None if p is None else self.given[Key("captured", p)] for p in positions)
            matrix = Coded(matrix, *scales)
            matrix.check()
        block = matrix.narrowed(0, weight.top, weight.height).narrowed(1, weight.left, weight.width)
        block = block.T if weight.transposed else block
        with current.in_precision(weight.precision):
            return products.factor_of(block, is_reused, _rows_for(weight, self.layout, self.extent))

    def add_task(
        self,
        kernel: str,
        extras: Sequence[Any] = (),
        written_extras: Sequence[Any] = (),
        is_backward: bool = False,
        **properties: Any,
    ) -> Task:
        """`extras` are the tensors and buffers that this kernel has besides, or None."""
        written = self.layout.written_buffers()
        outputs = [matrix for buffer, matrix in self.matrices.items() if buffer in written]
        outputs += written_extras
        inputs = [matrix for buffer, matrix in self.matrices.items() if buffer not in written]
        inputs += [factor.data for factor in self.factors]
        is_listed = {id(tensor) for tensor in written_extras}
        inputs += [x for x in extras if isinstance(x, arrays.Deferred) and id(x) not in is_listed]
        positions = {id(tensor): position for position, tensor in enumerate([*outputs, *inputs])}
        positions.update((id(buffer), number) for number, buffer in enumerate(self.layout.buffers))
        places = [-1 if extra is None else positions[id(extra)] for extra in extras]
        header = [*_work(self.layout, self.extent), *self.division, *self.extent, is_backward]
        header += (places + [-1] * _EXTRAS)[:_EXTRAS]
        numbers = [
            n
            for call in self.layout.calls
            for n in (*call.scalars, 0, 0, 0, 0)[:_SCALARS_OF_A_CALL]
        ]
        launch(kernel, outputs, inputs, header + self._lists(positions), numbers, **properties)
        assert current.trace is not None
        return current.trace.tasks[-1]

    def _lists(self, positions: Mapping[int, int]) -> list[int]:
        """What follows the header of a region's integers. See `_kernels/calls.pxd`."""
        layout = self.layout
        integers = [len(layout.buffers), len(self.factors), len(layout.chains), len(layout.calls)]
        for buffer in layout.buffers:
            tensor = positions[id(self.matrices[buffer])] if buffer in self.matrices else -1
            is_dense = buffer in self.matrices or buffer in layout.dense_buffers
            integers += buffer.kind, buffer.width, tensor, is_dense, buffer in layout.own_sums
        for factor in self.factors:
            integers += (
                positions[id(factor.data)],
                factor.precision,
                factor.is_packed,
                factor.k,
                factor.n,
            )
        for chain in layout.chains:
            rows = {operand.row for call in chain.calls for operand in call.operands}
            integers += chain.phase, sum(row.width for row in rows), len(chain.calls)
        for call in layout.calls:
            integers += self._encoded(call, positions)
        return integers

    @functools.cached_property
    def _factor_numbers(self) -> dict[Weight, int]:
        return {weight: number for number, weight in enumerate(self.layout.weights)}

    def _encoded(self, call: Call, positions: Mapping[int, int]) -> list[int]:
        factor = -1 if call.weight is None else self._factor_numbers[call.weight]
        integers = [_KERNELS[call.kernel], factor, call.is_pointwise, call.may_rest]
        integers += *call.grid, len(call.operands)
        for operand in call.operands:
            buffer, offset = self.layout.place(operand.row)
            integers += positions[id(buffer)], offset + operand.offset, *operand.strides
        return integers

    def shared_gradients(self) -> dict[int, Any]:
        """For each captured tensor that all rows share, its flat gradient, once the task has
        run.
        """
        found = {}
        for buffer, partial_sums in self.matrices.items():
            if buffer.kind == calls.PARTIAL_SUM and buffer.key:
                total = lines.sum_middle(partial_sums.narrowed(1, 0, buffer.width)[None])[0]
                found[buffer.key.position] = arrays.converted(total, self.layout.region.dtype)
        return found


def report(*layouts: Layout | None) -> None:
    """Let `explain` know what the region that is being traced was compiled to."""
    assert current.trace is not None
    current.trace.layouts = layouts
