"""Running a `While` as native code: a decoder, or any loop of operators that have row rules."""

from __future__ import annotations

import math
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fluidc.graph_compiler.dtypes import VarType
from fluidc.graph_compiler.ir.graph import Graph, Node, Value
from fluidc.graph_compiler.ir.row_form import obstacle
from fluidc.graph_compiler.ops.algebra.terms import Region, Term
from fluidc.graph_compiler.ops.entropy import key_for, mix, uniform
from fluidc.graph_compiler.ops.registry import Reach
from fluidc.graph_compiler.ops.values import Array, Item, Shape, TensorArray
from fluidc.graph_compiler.regions import variants
from fluidc.graph_compiler.regions.division import Divider
from fluidc.graph_compiler.regions.variants import Argument, Variants, numbered
from fluidc.graph_compiler.regions.while_step import (
    COMPARISONS,
    FAILED,
    IDLE,
    RUNNING,
    Carried,
    WhileStep,
)
from fluidc.runtime.dimensions import Dimensions

# The loop comes back to Python for room and for signals: at first after at most this many steps or
# bytes, then after as many again as it has taken, and always within about this many nanoseconds.
_FIRST_STEPS, _FIRST_BYTES, _LONGEST_STRETCH = 256, 1 << 20, 1e8
_USUAL_STEPS = 32


class WhileCompiler:
    """Compiles one `loop` node's body when it first meets arrays that no compiled form fits."""

    def __init__(self, node: Node) -> None:
        self._node = node

    @cached_property
    def _body(self) -> Graph:
        return variants.forward_body(self._node)

    @cached_property
    def _carried(self) -> Carried | str:
        if self._node.recording:
            return "it has a gradient"
        carried = _find_uses(self._body, self._node.inputs["Captured"])
        return obstacle(carried.nodes, Reach.CHECKED) or carried

    @cached_property
    def _values(self) -> list[Value]:
        assert isinstance(self._carried, Carried)
        return [
            *(self._body.params[p] for p in self._carried.states),
            *self._node.inputs["Captured"],
        ]

    @cached_property
    def _variants(self) -> Variants[CompiledWhile]:
        return Variants(self._values, self._compile)

    def find(
        self, carried: list[Any], captured: list[Any]
    ) -> tuple[CompiledWhile | str, list[int]]:
        """The form for these values, or why there is none; and the sizes that it needs."""
        if isinstance(self._carried, str):
            return self._carried, []
        return self._variants.find([carried[p] for p in self._carried.states] + captured)

    def run(self, carried: list[Any], captured: list[Any], entropy: int) -> list[Any] | None:
        compiled, sizes = self.find(carried, captured)
        return (
            None if isinstance(compiled, str) else compiled.run(carried, captured, sizes, entropy)
        )

    def _compile(self, dimensions: Dimensions, arguments: list[Argument]) -> CompiledWhile:
        node, body, carried = self._node, self._body, self._carried
        assert isinstance(carried, Carried)
        dtype = variants.real_dtype(arguments, body)
        # The batch is the smallest first size that the program leaves open, or else the largest.
        states = list(zip(self._values, arguments[: len(carried.states)], strict=False))
        unknown = [shape[0] for value, (shape, _) in states if value.shape[:1] == (-1,)]
        rows = min(unknown) if unknown else max((shape[0] for _, (shape, _) in states), default=1)

        def compile(extent: Shape, arguments: list[Argument]) -> CompiledWhile:
            region = Region(dtype, dimensions, extent, is_loop=False)
            return CompiledWhile(WhileStep(node, body, carried, region, arguments), carried)

        return variants.by_rows_or_whole(rows, arguments, compile)


def _find_uses(body: Graph, captured: list[Value]) -> Carried:
    uses, makers, readers = body.use_counts(), body.producers(), body.readers()
    states, lasts, arrays = list[int](), list[int](), {}
    for position, (param, result) in enumerate(zip(body.params, body.results, strict=False)):
        write = makers.get(result)
        is_appended = write and write.type == "write_to_array" and write.input("Array") is param
        if write and is_appended and uses[param] == uses[result] == 1:
            arrays[position] = write
        else:
            (states if uses[param] else lasts).append(position)
    bounds = [
        position
        for position, value in enumerate(captured)
        if value.dtype in (VarType.INT32, VarType.INT64)
        and uses[value] == sum(node.type in COMPARISONS for node in readers[value])
    ]
    writes = set(arrays.values())
    return Carried([n for n in body.nodes if n not in writes], states, lasts, arrays, bounds)


class _Result(NamedTuple):
    """Where a run finds the width and the shape of a value among its sizes."""

    width: int
    shape: list[int]
    dtype: np.dtype[Any]
    has_rows: bool

    def among(self, rows: Array, sizes: list[int]) -> Array:
        """From `[..., rows, width]`."""
        shape = (*rows.shape[:-2], *[sizes[position] for position in self.shape])
        own = rows if self.has_rows else rows[..., 0, :]
        return own.astype(self.dtype, copy=False).reshape(shape)


class CompiledWhile:
    def __init__(self, step: WhileStep, carried: Carried) -> None:
        self.step, self.layout, self._carried = step, step.layout, carried
        region, dimensions = step.region, step.region.dimensions
        assert region.extent is not None

        def result(term: Term) -> _Result:
            shape = dimensions.positions(tuple(map(region.actual, term.shape)))
            return _Result(dimensions.position(term.row.width), shape, term.dtype, term.has_rows)

        self._dtype, self._rows = region.dtype, dimensions.position(math.prod(region.extent))
        self._states = {position: result(term) for position, term in step.states.items()}
        self._written = list(map(result, step.written))
        self._draws = [(dimensions.position(draws.per_row), draws) for draws in region.draws]
        self._divider = Divider(region.dtype.itemsize, self.layout.work(), _USUAL_STEPS)
        converted = variants.converted(self.layout, step.captured)
        self._exact = [position for position in converted if position not in carried.bounds]
        self._rounded = [position for position in converted if position in carried.bounds]
        keys = numbered(captured=len(step.captured)) + [("state", p) for p in self._states]
        keys += [
            RUNNING,
            FAILED,
            IDLE,
            *numbered(written=len(step.written), draws=len(region.draws)),
        ]
        self._binding = variants.binding(self.layout, keys + [("keys", s) for s in region.streams])
        buffers = {buffer.key: number for number, buffer in enumerate(self.layout.buffers)}
        self._flags = tuple(buffers.get(key, -1) for key in (RUNNING, FAILED, IDLE))

    def run(
        self, carried: list[Any], captured: list[Any], sizes: list[int], entropy: int
    ) -> list[Any] | None:
        dtype, rows, given = self._dtype, sizes[self._rows], captured[:]
        states = self._first_states(carried, rows, sizes)
        if states is None or not variants.convert(given, self._exact, dtype):
            return None
        for position in self._rounded:
            given[position] = given[position].astype(dtype)
        running, failed, _ = flags = np.zeros((3, rows), dtype)
        given += [*states, *flags]
        division, nanoseconds = self._divider.division(rows, sizes)
        widths = [sizes[result.width] for result in self._written]
        first = min(_FIRST_STEPS, _FIRST_BYTES // (rows * sum(widths) * dtype.itemsize + 1))
        stretches, taken = [], 0
        while not taken or running.any():
            most = max(min(max(first, taken), int(_LONGEST_STRETCH / (nanoseconds + 100))), 1)
            blocks = [np.empty((most, rows, width), dtype) for width in widths]
            random = self._random(carried, range(taken, taken + most), sizes, entropy)
            count = self._binding.repeat(
                rows, division, sizes, given + blocks + random, most, self._flags
            )
            if failed.any():
                return None
            stretches.append([block[:count] for block in blocks])
            taken += count
        finals = carried[:]
        for (position, result), state in zip(self._states.items(), states, strict=True):
            finals[position] = result.among(state, sizes)
        written = [
            result.among(np.concatenate(parts) if parts[1:] else parts[0], sizes)
            for result, parts in zip(self._written, zip(*stretches, strict=True), strict=True)
        ]
        for position, block, indices in zip(
            self._carried.arrays, written[::2], written[1::2], strict=True
        ):
            finals[position] = _appended(carried[position], block, indices.reshape(-1))
        return None if any(final is None for final in finals) else finals

    def _first_states(self, carried: list[Any], rows: int, sizes: list[int]) -> list[Array] | None:
        states, values = [], [carried[position] for position in self._carried.states]
        inexact = [i for i, value in enumerate(values) if value.dtype.kind in "iu"]
        if not variants.convert(values, inexact, self._dtype):
            return None
        for result in self._states.values():
            states.append(np.empty((rows, sizes[result.width]), self._dtype))
        for state, value in zip(states, values, strict=False):
            state[...] = value.reshape(-1, state.shape[1])
        return states

    def _random(
        self, carried: list[Any], steps: range, sizes: list[int], entropy: int
    ) -> list[Array]:
        """The draws, and then dropout's keys, that the general path would have in these steps."""
        streams, rows = self.step.region.streams, sizes[self._rows]
        if not self._draws and not streams:
            return []
        numbers = np.arange(steps.start, steps.stop, dtype=np.uint64)

        def keys(stream: int, seed: int) -> Array:
            key = key_for(mix(mix(entropy, numbers), stream), seed)
            return np.broadcast_to(np.asarray(key, np.uint64), numbers.shape)

        found = []
        for (per_row, draws), clock in zip(self._draws, self.step.clocks, strict=True):
            if clock is None:
                own = keys(draws.stream, draws.seed)
            else:
                own = mix(key_for(0, draws.seed), numbers + carried[clock].astype(np.uint64))
            found.append(uniform(own, rows * sizes[per_row], draws.low, draws.high))
        for stream, (seed, _) in streams.items():
            found.append(mix(keys(stream, seed)[:, None], np.arange(rows, dtype=np.uint64)))
        return [array.view(self._dtype) for array in found]


def _appended(array: TensorArray, block: Array, indices: Array) -> TensorArray | None:
    if indices.min() < 0:
        return None
    if not len(array) and (indices == np.arange(len(indices))).all():
        return TensorArray.unstacked(block)
    for index, item in zip(indices.tolist(), block, strict=True):
        array = array.written(index, Item(item, ()))
    return array
