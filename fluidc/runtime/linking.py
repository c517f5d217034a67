"""Turning a trace into what native code runs: tasks with their dependencies, and blocks of memory.

Every size becomes a position in one table, which each run fills from its dimensions.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fluidc._kernels import variants
from fluidc._kernels.sizes import SizeProgram
from fluidc.runtime.derived import derivation
from fluidc.runtime.dimensions import Frozen, Size, frozen
from fluidc.runtime.tracing import Task, Trace
from fluidc.runtime.views import Buffer, View

# The sanitizers' scripts turn this off, so that an overrun leaves its allocation.
uses_arenas = True


class LinkedView(NamedTuple):
    # A position among the run's arrays, or ~ that of a block.
    source: int
    dtype: np.dtype[Any]
    offset: int
    shape: list[int]
    strides: list[int]


@dataclass
class LinkedTask:
    kernel: str
    owner: object
    tensors: list[LinkedView | None]
    integers: list[int]
    numbers: list[float]
    # For each of the numbers that is a size: its place among them, and its position.
    sized_numbers: list[tuple[int, int]]
    is_update: bool
    is_urgent: bool
    successors: list[int] = field(default_factory=list)
    followers: list[int] = field(default_factory=list)


@dataclass
class Block:
    """See `_kernels/arenas.pxd`. Its `size` is a position, or ~ the task whose workspace it is."""

    size: int
    first: int
    last_opener: int
    last: int


def _buffers(views: Sequence[View | None]) -> Iterator[Buffer]:
    return (view.buffer for view in views if view is not None)


def _needed_tasks(trace: Trace, results: Collection[Buffer]) -> list[Task]:
    needed, tasks = {*results, *trace.given}, []
    for task in reversed(trace.tasks):
        if task.can_refuse or not needed.isdisjoint(_buffers(task.outputs)):
            tasks.append(task)
            needed.update(_buffers(task.inputs), _buffers(task.outputs))
    return tasks[::-1]


def _dependencies(tasks: list[Task], given: Collection[Buffer]) -> list[set[int]]:
    """For each task, the earlier ones that it must not overtake."""
    writers: defaultdict[Buffer, list[int]] = defaultdict(list)
    readers: defaultdict[Buffer, list[int]] = defaultdict(list)
    found: list[set[int]] = []
    # Nothing that outlives the run may change while it can still be given up.
    refusers: list[int] = []
    for number, task in enumerate(tasks):
        earlier = {writer for buffer in _buffers(task.inputs) for writer in writers[buffer]}
        for buffer in _buffers(task.outputs):
            if not task.fills_gaps:
                earlier.update(writers.pop(buffer, ()), readers.pop(buffer, ()))
            writers[buffer].append(number)
        for buffer in _buffers(task.inputs):
            readers[buffer].append(number)
        if task.can_refuse:
            refusers.append(number)
        if any(buffer in given for buffer in _buffers(task.outputs)):
            earlier.update(refusers)
        found.append(earlier - {number})
    return found


class Linker:
    """`results` are the buffers that outlive the run."""

    def __init__(self, trace: Trace, results: Collection[Buffer]) -> None:
        self._trace, self._tasks = trace, _needed_tasks(trace, results)
        self._positions: dict[Frozen, int] = {}
        self.sources = {buffer: position for buffer, (position, _) in trace.given.items()}
        touched = (b for task in self._tasks for b in _buffers(task.outputs + task.inputs))
        used = [b for b in dict.fromkeys([*results, *touched]) if b not in self.sources]
        derived = [buffer for buffer in used if buffer.preparation]
        roots = [root for buffer in derived for root in buffer.preparation.sources]  # type: ignore[union-attr]
        constants = [b for b in dict.fromkeys([*used, *roots]) if b.constant is not None]
        self._constants = [buffer.constant for buffer in constants]
        self._derivations: list[Any] = []
        fed = [buffer for buffer in derived if _is_from_inputs(buffer)]
        settled = [buffer for buffer in derived if not _is_from_inputs(buffer)]
        self._constants += map(_from_constants, settled)
        filled = [b for b in used if b.constant is None and not b.preparation]
        self._allocated = [b for b in filled if b in results or not uses_arenas]
        first = max(self.sources.values(), default=-1) + 1
        for position, buffer in enumerate([*constants, *settled, *fed, *self._allocated], first):
            self.sources[buffer] = position
        for buffer in fed:
            assert buffer.preparation is not None
            positions = [self.sources[root] for root in buffer.preparation.sources]
            self._derivations.append(derivation(buffer.preparation, positions))
        self._blocks = self._place_in_arena()

    def position(self, size: int) -> int:
        """Where a run finds the value of `size`."""
        key = frozen(size if isinstance(size, Size) else int(size))
        return self._positions.setdefault(key, len(self._positions))

    def positions(self, sizes: Sequence[int]) -> list[int]:
        return [self.position(size) for size in sizes]

    def _place_in_arena(self) -> list[Block]:
        ends = list(range(len(self._tasks)))
        for number in reversed(ends[:-1]):
            if self._tasks[number].overlaps_next:
                ends[number] = ends[number + 1]
        blocks: list[Block] = []
        for number, task in enumerate(self._tasks):
            blocks.append(Block(~number, number, number, ends[number]))
            for buffer in _buffers(task.outputs + task.inputs):
                if buffer not in self.sources:
                    self.sources[buffer] = ~len(blocks)
                    size = self.position(math.prod(buffer.shape) * buffer.dtype.itemsize)
                    blocks.append(Block(size, number, number, number))
                if self.sources[buffer] < 0:
                    blocks[~self.sources[buffer]].last = ends[number]
            for buffer in _buffers(task.outputs if task.fills_gaps else ()):
                if self.sources[buffer] < 0:
                    blocks[~self.sources[buffer]].last_opener = number
        return blocks

    def _linked_view(self, view: View | None) -> LinkedView | None:
        if view is None:
            return None
        geometry = (
            self.position(view.offset),
            self.positions(view.shape),
            self.positions(view.strides),
        )
        return LinkedView(self.sources[view.buffer], view.dtype, *geometry)

    def _linked_task(self, task: Task) -> LinkedTask:
        numbers = [0 if isinstance(number, Size) else number for number in task.numbers]
        sized = [(i, self.position(n)) for i, n in enumerate(task.numbers) if isinstance(n, Size)]  # type: ignore[arg-type]
        return LinkedTask(
            task.kernel,
            task.owner,
            tensors=[self._linked_view(view) for view in task.outputs + task.inputs],
            integers=self.positions(task.integers),
            numbers=numbers,
            sized_numbers=sized,
            is_update=any(buffer in self._trace.given for buffer in _buffers(task.outputs)),
            is_urgent=task.is_loop,
        )

    def _linked_tasks(self) -> list[LinkedTask]:
        linked = [self._linked_task(task) for task in self._tasks]
        dependencies = _dependencies(self._tasks, self._trace.given)
        for number, earlier in enumerate(dependencies):
            for other in sorted(earlier):
                is_followed = self._tasks[other] is self._tasks[number].follows
                (linked[other].followers if is_followed else linked[other].successors).append(
                    number
                )
        for task in reversed(linked):
            task.is_urgent |= any(linked[later].is_urgent for later in task.successors)
        return linked

    def variant(self, signature: Any, template: Any, kept: Sequence[Buffer] | None) -> Any:
        tasks = self._linked_tasks()
        allocations = [variants.Shape(b.dtype, self.positions(b.shape)) for b in self._allocated]
        written = {buffer for task in self._tasks for buffer in _buffers(task.outputs)}
        dimensions = self._trace.dimensions
        return variants.Variant(
            signature,
            SizeProgram(dimensions.steps, list(self._positions)),
            len(dimensions.symbols),
            tasks,
            self._blocks,
            self._constants,
            self._derivations,
            allocations,
            [self.sources[buffer] for buffer in written if buffer in self._trace.given],
            None if kept is None else [self.sources[buffer] for buffer in kept],
            template,
        )


def _is_from_inputs(buffer: Buffer) -> bool:
    return buffer.preparation is not None and any(
        root.is_input for root in buffer.preparation.sources
    )


def _from_constants(buffer: Buffer) -> Any:
    assert buffer.preparation is not None
    arrays = [root.constant for root in buffer.preparation.sources]
    return derivation(buffer.preparation, range(len(arrays))).result_for(arrays)
