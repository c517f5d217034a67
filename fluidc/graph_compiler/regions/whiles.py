"""Running a `While` as native code: a decoder, or any loop of operators that have row rules.

Nobody knows how many steps it will take. So it runs in stretches, each of which is one native call,
and comes back to Python between them for room and for signals.
"""

from __future__ import annotations

import contextlib
import math
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fluidc.errors import NoCompiledForm
from fluidc.graph_compiler.dtypes import VarType
from fluidc.graph_compiler.ir.graph import Graph, Node, Value
from fluidc.graph_compiler.ir.row_form import obstacle
from fluidc.graph_compiler.ops.algebra.row_ops import Key
from fluidc.graph_compiler.ops.algebra.terms import Region, Term
from fluidc.graph_compiler.ops.control.tensor_arrays import write_to_array
from fluidc.graph_compiler.ops.control.whiles import while_loop
from fluidc.graph_compiler.ops.math.elementwise import COMPARISONS
from fluidc.graph_compiler.ops.registry import Reach
from fluidc.graph_compiler.ops.values import Array, Item, Shape, TensorArray
from fluidc.graph_compiler.regions.building import forward_body, numbered, real_dtype
from fluidc.graph_compiler.regions.idle_rows import FAILED, IDLE, RUNNING
from fluidc.graph_compiler.regions.launching import (
    Extent,
    Launch,
    RegionFunction,
    as_floats,
    division_of,
    nanoseconds_of,
    report,
)
from fluidc.graph_compiler.regions.scan_step import Argument
from fluidc.graph_compiler.regions.while_step import CarriedRoles, WhileStep
from fluidc.runtime import arrays
from fluidc.runtime.dimensions import larger, smaller
from fluidc.runtime.keys import as_array, key_for, mix, uniform
from fluidc.runtime.traced import Input
from fluidc.runtime.tracing import current

# The first stretch has at most this many steps or bytes, and a later one as many steps as have been
# taken. None takes much more than this many nanoseconds.
_FIRST_STEPS, _FIRST_BYTES, _LONGEST_STRETCH = 256, 1 << 20, 10**8
_USUAL_STEPS = 32


class _Written(NamedTuple):
    """What the steps of a stretch have written to an array, as `[steps, rows, width]` floats."""

    block: Array
    shape: Shape
    dtype: np.dtype[Any]
    has_rows: bool

    def first(self, count: int) -> Array:
        own = self.block[:count] if self.has_rows else self.block[:count, 0]
        return own.astype(self.dtype, copy=False).reshape((count, *self.shape))


class _Progress(NamedTuple):
    # For each part, the steps that it has taken, which are the same; and for each row, a flag.
    taken: Array
    running: Array
    # The states, and then the values that a step only writes.
    finals: list[Array]
    written: list[_Written]


@while_loop.compiled_by
class WhileCompiler:
    """Runs one `while_loop` node natively."""

    def __init__(self, node: Node) -> None:
        self._node = node

    @cached_property
    def _carried(self) -> CarriedRoles:
        return _find_uses(self._node.bodies[0], self._node.inputs["Captured"])

    @cached_property
    def _values(self) -> list[Value]:
        return [
            *(self._node.bodies[0].params[p] for p in self._carried.states),
            *self._node.inputs["Captured"],
        ]

    @cached_property
    def _function(self) -> RegionFunction:
        inputs = [
            Input(value.name, value.static_shape, is_frozen=value.is_fixed)
            for value in self._values
        ]
        return RegionFunction(self._launch, [*inputs, Input("taken", (1,)), Input("key", (1,))])

    def stretch(
        self, carried: list[Any], captured: list[Any], taken: int, key: Any
    ) -> _Progress | None:
        values = [carried[position] for position in self._carried.states]
        values += *captured, np.array([taken]), as_array(key)
        return self._function(values, [()] * len(values))

    def run(self, carried: list[Any], captured: list[Any], key: int) -> list[Any] | None:
        finals, taken, stretches = list(carried), 0, []
        while True:
            stretch = self.stretch(finals, captured, taken, key)
            if stretch is None:
                return None
            count = stretch.taken.item(0)
            taken += count
            for position, final in zip(
                self._carried.states + self._carried.lasts, stretch.finals, strict=True
            ):
                finals[position] = final
            stretches.append([written.first(count) for written in stretch.written])
            if not np.count_nonzero(stretch.running):
                break
        blocks = [
            np.concatenate(parts) if len(parts) > 1 else parts[0]
            for parts in zip(*stretches, strict=True)
        ]
        stack_count = len(self._node.attrs["stack_axes"])
        for number, position in enumerate(self._carried.arrays, stack_count):
            indices = blocks[number + len(self._carried.arrays)].reshape(-1)
            finals[position] = _appended(carried[position], blocks[number], indices)
        return None if any(final is None for final in finals) else finals + blocks[:stack_count]

    def _launch(self, values: list[Any], lods: list[Any]) -> _Progress:
        if self._node.recording:
            raise NoCompiledForm("it has a gradient")
        *operands, taken, key = values
        count = len(self._carried.states)
        body = forward_body(self._node, operands[count:])
        body.nodes = [node for node in body.nodes if node not in self._carried.arrays.values()]
        if reason := obstacle(body.nodes, Reach.CHECKED):
            raise NoCompiledForm(reason)
        step = self._compile(body, operands)
        report(step.layout)
        return _Launcher(step, self._carried, operands[:count], operands[count:]).stretch(
            taken.item(), key
        )

    def _compile(self, body: Graph, operands: list[Any]) -> WhileStep:
        """For separate rows, or failing that with the batch as one row."""
        assert current.trace is not None
        dtype, dimensions = real_dtype(operands, body), current.trace.dimensions
        arguments = [Argument(operand.shape, operand.dtype) for operand in operands]
        # The batch is the smallest first size that the program leaves open, or else the largest.
        firsts = [
            (argument.shape or (1,))[0] for argument in arguments[: len(self._carried.states)]
        ]
        declared = [value.static_shape[:1] for value in self._values[: len(firsts)]]
        unknown = [size for size, first in zip(firsts, declared, strict=True) if first == (-1,)]
        rows = min(unknown) if unknown else max(firsts, default=1)

        def compile(extent: Shape, arguments: list[Argument]) -> WhileStep:
            region = Region(dtype, dimensions, extent, is_loop=False)
            return WhileStep(self._node, body, self._carried, region, arguments)

        if rows != 1:
            with contextlib.suppress(NoCompiledForm):
                return compile((rows,), arguments)
        # The gates of a single row are found only if its size is known to be 1.
        return compile(
            (),
            [a._replace(shape=(1, *a.shape[1:])) if a.shape[:1] == (1,) else a for a in arguments],
        )


def _find_uses(body: Graph, captured: list[Value]) -> CarriedRoles:
    uses, makers, readers = body.use_counts(), body.producers(), body.readers()
    states, lasts, arrays = list[int](), list[int](), {}
    for position, param in enumerate(body.params):
        result = body.results[position]
        write = makers.get(result)
        is_appended = write and write.op is write_to_array and write.input("Array") is param
        if write and is_appended and uses[param] == uses[result] == 1:
            arrays[position] = write
        else:
            (states if uses[param] else lasts).append(position)
    bounds = [
        position
        for position, value in enumerate(captured)
        if value.dtype in (VarType.INT32, VarType.INT64)
        and uses[value] == sum(node.op in COMPARISONS for node in readers[value])
    ]
    return CarriedRoles(states, lasts, arrays, bounds)


class _Launcher:
    def __init__(
        self, step: WhileStep, carried: CarriedRoles, states: list[Any], captured: list[Any]
    ) -> None:
        self._step, self._region = step, step.region
        self._rows, dtype = math.prod(step.region.extent or ()), step.region.dtype
        self._first_states = dict(zip(carried.states, map(arrays.deferred, states), strict=True))
        self._given: dict[Any, Any] = numbered("captured", captured)
        for position in carried.bounds:
            self._given[Key("captured", position)] = arrays.converted(captured[position], dtype)
        for position, term in step.states.items():
            self._given[Key("state", position)] = arrays.empty((self._rows, term.row.width), dtype)
        for position, state in self._first_states.items():
            working = self._given[Key("state", position)]
            arrays.copy_into(working, as_floats(state, dtype).reshape((-1, working.shape[1])))

    def _shape_of(self, term: Term) -> Shape:
        return tuple(map(self._region.actual, term.shape))

    def _most_steps(self, taken: int) -> int:
        step_bytes = (
            self._rows
            * sum(term.row.width for term in self._step.written)
            * self._region.dtype.itemsize
        )
        first = smaller(_FIRST_STEPS, _FIRST_BYTES // (step_bytes + 1))
        step_time = nanoseconds_of(self._step.layout, Extent(self._rows, self._rows, 1))
        return larger(smaller(larger(first, taken), _LONGEST_STRETCH // (step_time + 100)), 1)

    def stretch(self, taken: int, key: Any) -> _Progress:
        step, rows, dtype = self._step, self._rows, self._region.dtype
        most = self._most_steps(taken)
        blocks = [arrays.empty((most, rows, term.row.width), dtype) for term in step.written]
        given = self._given | numbered("written", blocks) | self._random(taken, most, key)
        division = division_of(step.layout, Extent(rows, rows * _USUAL_STEPS, _USUAL_STEPS))
        launch = Launch(step.layout, given, Extent(rows, rows * most, most), division)
        buffers = {buffer.key: buffer for buffer in step.layout.buffers}
        flags = [buffers.get(flag) for flag in (RUNNING, FAILED, IDLE)]
        first, second = (arrays.empty((division.parts, 1), np.int64) for _ in range(2))
        launch.add_task("while", [*flags, first], [first], can_refuse=True)
        launch.add_task("while", [*flags, second, first], [second], can_refuse=True)
        finals = []
        for position, term in step.states.items():
            working = given["state", position]
            own = working if term.has_rows else working[0]
            finals.append(arrays.converted(own, term.dtype).reshape(self._shape_of(term)))
        written = [
            _Written(block, self._shape_of(term), term.dtype, term.has_rows)
            for block, term in zip(blocks, step.written, strict=True)
        ]
        return _Progress(second, launch.by_key(RUNNING), finals, written)

    def _random(self, taken: int, most: int, key: Any) -> dict[Any, Any]:
        """The draws, and dropout's keys, that the general path would have in these steps."""
        region, steps, found = self._region, arrays.positions(most), {}

        def keys_of(stream: int, seed: int) -> Any:
            keys = as_array(key_for(mix(mix(key, steps + taken), stream), seed))
            return arrays.broadcast_to(keys, (most,))

        for number, (draws, clock) in enumerate(zip(region.draws, self._step.clocks, strict=True)):
            if clock is None:
                keys = keys_of(draws.stream, draws.seed)
            else:
                keys = mix(key_for(0, draws.seed), steps + self._first_states[clock].ravel())
            found["draws", number] = uniform(
                keys, self._rows * draws.per_row, draws.low, draws.high
            )
        for stream, (seed, _) in region.streams.items():
            found["keys", stream] = mix(
                keys_of(stream, seed)[:, None], arrays.positions(self._rows)
            )
        return {role: array.view(region.dtype) for role, array in found.items()}


def _appended(array: TensorArray, block: Array, indices: Array) -> TensorArray | None:
    if indices.min() < 0:
        return None
    if not len(array) and (indices == np.arange(len(indices))).all():
        return TensorArray.unstacked(block)
    for index, item in zip(indices.tolist(), block, strict=True):
        array = array.written(index, Item(item, ()))
    return array
