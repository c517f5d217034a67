"""When each step runs and where each row lives; the result is a native program.

Only what must be in the time loop is. The rest runs before or after it, on chunks of many steps.
Between two products, steps form a chain that runs on a few rows at a time, in the nearest cache.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from fluidc._kernels import launch, loop
from fluidc.rows.rows import Grid, Key, Program, Row, Step, Use, Weight, is_view

BEFORE, IN_LOOP, AFTER = range(3)
_CHAIN_BYTES = 24 << 10
# Below this many elements per call, the calls cost more than the cache misses that they avoid.
_SMALLEST_STRIP = 2048
_CHUNK_BYTES = 256 << 10


@dataclass(eq=False)
class Buffer:
    """Memory for rows. `kind`, one of `loop`'s constants, says how many rows and whose they are."""

    kind: int
    width: int
    key: Key | None = None
    strip: int = 0
    # The chains that touch it, and the first and last calls that do.
    chains: set[tuple[int, int]] = field(default_factory=set)
    span: tuple[int, int] = (0, 0)

    def stride(self, itemsize: int) -> int:
        """In elements: whole cache lines, and an odd number of them so that rows spread out."""
        line = 64 // itemsize
        if self.key is not None:
            return self.width
        lines = -(-self.width // line)
        return self.width + self.width % 2 if lines == 1 else (lines | (lines >= 8)) * line


class Place(NamedTuple):
    buffer: Buffer
    offset: int


class Operand(NamedTuple):
    """A row's elements, by their strides along a call's grid."""

    row: Row
    offset: int
    strides: tuple[int, ...]


class Call(NamedTuple):
    kernel: str
    grid: Grid
    operands: list[Operand]
    scalars: tuple[float, ...] = ()
    weight: Weight | None = None


class Layout:
    """`kept` rows get a row for each token. `given` says where an earlier program left its own."""

    def __init__(
        self, program: Program, kept: Collection[Row], given: Mapping[Row, Place], itemsize: int
    ) -> None:
        self.itemsize, self.given = itemsize, given
        steps = program.steps()
        self.phases = _phases(program, steps)
        # A row that is part of another, and where in it.
        self.inside: dict[Row, tuple[Row, int]] = {}
        self.roots: dict[Row, Buffer] = {}
        self._share_memory(program, steps)
        kept = [*kept, *(row for step in steps if step.kind == "keep" for row in step.rows)]
        self._read_states_in_place(steps, kept)
        self.chains = list(self._chains(steps))
        self._choose_kinds(kept)
        self._reuse_scratch()
        calls = [call for _, _, chain in self.chains for call in chain]
        self.weights = list(dict.fromkeys(call.weight for call in calls if call.weight))
        used = (self.place(operand.row).buffer for call in calls for operand in call.operands)
        self.buffers = list(dict.fromkeys([*used, *(self.place(row).buffer for row in kept)]))
        self.native = self._native()

    def _root(self, row: Row) -> tuple[Row, int]:
        offset = 0
        while row in self.inside:
            row, more = self.inside[row]
            offset += more
        return row, offset

    def place(self, row: Row) -> Place:
        root, offset = self._root(row)
        if root in self.given:
            return Place(self.given[root].buffer, self.given[root].offset + offset)
        if root not in self.roots:
            self.roots[root] = Buffer(_stored_kind(root), root.width, root.key)
        return Place(self.roots[root], offset)

    def _share_memory(self, program: Program, steps: list[Step]) -> None:
        """Slices are views, and the parts of a concat are computed where it wants them."""
        for step in filter(is_view, steps):
            self.inside[step.outputs[0].row] = step.rows[0], step.detail[0] if step.detail else 0
        for step in reversed(steps):
            if step.kind == "concat" and step.grid[1] == 1:
                starts = itertools.accumulate((row.width for row in step.rows), initial=0)
                for row, start in zip(step.rows, starts, strict=False):
                    if program.maker(row) and row not in self.inside:
                        self.inside[row] = step.outputs[0].row, start

    def _read_states_in_place(self, steps: list[Step], kept: list[Row]) -> None:
        """A state needs no copy if all its readers run before it is overwritten."""
        late = [s for s in steps if s.kind == "write" or self.phases[s] != IN_LOOP]
        outlasting = {self._root(row)[0] for row in [*kept, *(r for s in late for r in s.rows)]}
        for step in steps:
            if step.kind == "read" and (row := step.outputs[0].row) not in outlasting:
                self.inside.setdefault(row, (step.rows[0], 0))

    def _chains(self, steps: list[Step]) -> Iterator[tuple[int, int, list[Call]]]:
        """(phase, rows per strip, calls). A product is a chain of its own."""
        ordered = sorted(steps, key=lambda step: (self.phases[step], step.kind == "write"))
        calls = [(self.phases[step], call) for step in ordered for call in self._calls(step)]
        for (phase, _), run in itertools.groupby(
            calls, lambda pair: (pair[0], pair[1].weight and id(pair[1]))
        ):
            chain = [call for _, call in run]
            widths = {operand.row: operand.row.width for c in chain for operand in c.operands}
            fitting = _CHAIN_BYTES // (sum(widths.values()) * self.itemsize)
            yield phase, max(1, fitting, _SMALLEST_STRIP // max(widths.values())), chain

    def _calls(self, step: Step) -> Iterator[Call]:
        kind, grid = step.kind, step.grid
        dense = [Operand(use.row, 0, _strides(grid, use)) for use in step.outputs + step.inputs]
        cols = grid[2]
        if is_view(step) or kind == "keep":
            return
        if kind in ("gather", "scatter"):
            yield Call(kind, grid, [*dense, Operand(Row(cols, key=step.detail), 0, (0, 0, 1))])
        elif kind in ("read", "write"):
            if self._root(dense[0].row) != self._root(dense[1].row):
                yield Call("copy", grid, dense)
        elif kind == "add_to":
            yield Call("add", grid, [dense[0], *dense])
        elif kind == "slice":
            start, whole = step.detail
            yield Call("copy", grid, [dense[0], Operand(step.rows[0], start, (0, whole, 1))])
        elif kind == "concat":
            yield from self._concat_calls(step)
        elif kind == "permute":
            yield Call(
                "copy", grid, [dense[0], Operand(step.rows[0], 0, (cols, grid[0] * cols, 1))]
            )
        elif kind == "product":
            dense[1] = Operand(step.rows[0], 0, (step.rows[0].width // grid[0], 0, 1))
            yield Call(kind, grid, dense, weight=step.detail)
        elif kind == "matmul":
            yield _matmul_call(step)
        else:
            yield Call(kind, grid, dense, step.scalars)

    def _concat_calls(self, step: Step) -> Iterator[Call]:
        (_, mids, cols), whole, start = step.grid, step.outputs[0].row, 0
        for row in step.rows:
            size = row.width // mids
            if self.inside.get(row) != (whole, start):
                operands = [Operand(whole, start, (0, cols, 1)), Operand(row, 0, (0, size, 1))]
                yield Call("copy", (1, mids, size), operands)
            start += size

    def _choose_kinds(self, kept: list[Row]) -> None:
        calls = ((p, n, s, c) for n, (p, s, chain) in enumerate(self.chains) for c in chain)
        for position, (phase, number, strip, call) in enumerate(calls):
            for operand in call.operands:
                buffer = self.place(operand.row).buffer
                if buffer.kind == loop.STRIP:
                    buffer.span = (buffer.span[0] if buffer.chains else position), position
                    # A product takes all rows at once, so its operands cannot live in a strip.
                    buffer.chains |= {(phase, number), (phase, -1 if call.weight else number)}
                    buffer.strip = strip
        for row in kept:
            if (buffer := self.place(row).buffer).kind == loop.STRIP:
                buffer.kind = loop.TOKEN
        for buffer in self.roots.values():
            if buffer.kind == loop.STRIP and len(buffer.chains) > 1:
                is_local = {phase for phase, _ in buffer.chains} == {IN_LOOP}
                buffer.kind = loop.STEP if is_local else loop.CHUNK

    def _reuse_scratch(self) -> None:
        scratch = [(r, b) for r, b in self.roots.items() if b.kind in loop.SCRATCH_KINDS]
        made: list[Buffer] = []
        for root, buffer in sorted(scratch, key=lambda pair: pair[1].span):
            for free in made:
                is_alike = (free.kind, free.width) == (buffer.kind, buffer.width)
                if is_alike and free.span[1] < buffer.span[0]:
                    free.span, free.strip = buffer.span, max(free.strip, buffer.strip)
                    self.roots[root] = free
                    break
            else:
                made.append(buffer)

    def _native(self) -> launch.Program:
        numbers = {buffer: number for number, buffer in enumerate(self.buffers)}

        def encoded(call: Call) -> tuple[object, ...]:
            operands = [
                (numbers[place.buffer], place.offset + operand.offset, *operand.strides)
                for operand in call.operands
                for place in [self.place(operand.row)]
            ]
            weight = self.weights.index(call.weight) if call.weight else -1
            return call.kernel, call.grid, call.scalars, operands, weight

        chunked = sum(b.stride(self.itemsize) for b in self.buffers if b.kind == loop.CHUNK)
        return launch.Program(
            [(b.kind, b.width, b.stride(self.itemsize), b.strip) for b in self.buffers],
            [(phase, strip, list(map(encoded, chain))) for phase, strip, chain in self.chains],
            min(max(_CHUNK_BYTES // (chunked * self.itemsize + 1), 48), 192),
        )

    def multiply_adds(self, *phases: int) -> int:
        """Per token, in the products of these phases."""
        calls = (call for phase, _, chain in self.chains if phase in phases for call in chain)
        return sum(call.operands[1].row.width * call.grid[2] for call in calls if call.weight)

    def elements(self) -> int:
        """Per token, in the other kernels."""
        calls = (call for _, _, chain in self.chains for call in chain if not call.weight)
        return sum(math.prod(call.grid) * len(call.operands) for call in calls)


def _stored_kind(row: Row) -> int:
    """Computed rows start in a strip, and move out as far as their uses demand."""
    if row.key is None:
        return loop.STRIP
    if row.per_sequence:
        return loop.SEQUENCE
    return {"captured": loop.SHARED, "d_captured": loop.PARTIAL_SUM}.get(row.key[0], loop.OUTER)


def _strides(grid: Grid, use: Use) -> tuple[int, ...]:
    strides, size = [], 1
    for axis in (2, 1, 0):
        strides.append(size if use.axes[axis] else 0)
        size *= grid[axis] if use.axes[axis] else 1
    return tuple(reversed(strides))


def _matmul_call(step: Step) -> Call:
    (folds, m, n), k = step.grid, int(step.scalars[0])
    a = Operand(step.rows[0], 0, (m * k, *((1, m) if step.detail[0] else (k, 1))))
    b = Operand(step.rows[1], 0, (k * n, *((1, k) if step.detail[1] else (n, 1))))
    if n == 1:
        # The kernel vectorises along the result's columns, so compute its transpose.
        a, b = (x._replace(strides=(x.strides[0], x.strides[2], x.strides[1])) for x in (b, a))
        m, n = n, m
    out = Operand(step.outputs[0].row, 0, (m * n, n, 1))
    return Call("matmul", (folds, m, n), [out, a, b], step.scalars)


def _phases(program: Program, steps: list[Step]) -> dict[Step, int]:
    """The time loop holds the steps that touch a sequence's own rows, and all between two such."""

    def is_sequences(row: Row) -> bool:
        while row.maker and is_view(row.maker):
            row = row.maker.rows[0]
        return row.per_sequence

    pinned = {s for s in steps if any(is_sequences(use.row) for use in s.inputs + s.outputs)}
    follows, precedes = set(pinned), set(pinned)
    users: dict[Step | None, list[Step]] = {}
    for step in steps:
        for maker in map(program.maker, step.rows):
            users.setdefault(maker, []).append(step)
            if maker in follows:
                follows.add(step)
    phases: dict[Step, int] = {}
    for step in reversed(steps):
        if step in follows and not precedes.isdisjoint(users.get(step, ())):
            precedes.add(step)
        phases[step] = IN_LOOP if step in precedes else AFTER if step in follows else BEFORE
    for step in steps:
        makers = [phases[maker] for maker in map(program.maker, step.rows) if maker]
        # Moving data is cheapest next to the step that has it, or wants it, in cache.
        if is_view(step) or step.kind in ("scatter", "add_to"):
            phases[step] = IN_LOOP if step in pinned else max(makers, default=BEFORE)
        elif step.kind in ("gather", "fill"):
            phases[step] = min((phases[user] for user in users.get(step, ())), default=BEFORE)
    return phases
