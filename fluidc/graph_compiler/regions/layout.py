"""Where each row lives, and which calls run together.

Between two products, calls form a chain that runs on a strip of a few rows at a time, in the
nearest cache. A row lives in the smallest buffer that reaches all its readers. For the step
`h = tanh(x @ W + h @ U)`, with no gradient:

    phase    chain    call                     result lives in
    before   0        x = gather(input)        CHUNK     a product reads many steps at once
    before   1        a = x @ W                CHUNK     a later phase reads it
    in loop  2        b = h @ U + a            STEP      `h` is read in place, in SEQUENCE
    in loop  3        new = tanh(b)            STRIP     only this chain reads it
    in loop  3        scatter(new), h = new    OUTER, SEQUENCE

With a gradient, x, h and new would be TOKEN rows instead, which the backward program is given.
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from fluidc._kernels import calls as kinds
from fluidc.graph_compiler.ops.algebra.row_ops import Key, Row, RowOp, underlying
from fluidc.graph_compiler.ops.algebra.terms import Region
from fluidc.graph_compiler.regions.calls import Call, calls_of
from fluidc.graph_compiler.regions.dots import with_dots
from fluidc.graph_compiler.regions.phases import IN_LOOP, phases_of
from fluidc.graph_compiler.regions.row_graph import RowGraph
from fluidc.runtime.dimensions import frozen, is_static

SCRATCH_KINDS = (kinds.STRIP, kinds.STEP, kinds.CHUNK)


@dataclass(eq=False)
class Buffer:
    """Memory for rows. `kind`, as in `_kernels/calls.pxd`, says how many rows and whose they
    are.
    """

    kind: int
    width: int
    key: Key | None = None


class Place(NamedTuple):
    buffer: Buffer
    offset: int


class Chain(NamedTuple):
    """A product is a chain of its own."""

    phase: int
    calls: list[Call]


@dataclass
class _Lifetime:
    """The chains that touch a computed row, and the first and last calls that do."""

    first: int
    last: int = 0
    chains: set[int] = field(default_factory=set)


class Layout:
    """`kept` rows get a row for each token. `given` says where an earlier program left its own.

    With `needed_when_idle`, a `While` computes no other rows for a sequence that is idle.
    """

    def __init__(
        self,
        graph: RowGraph,
        region: Region,
        kept: Collection[Row] = (),
        given: Mapping[Row, Place] | None = None,
        needed_when_idle: set[Row] | None = None,
    ) -> None:
        self.region, self._given, self._needed = region, given or {}, needed_when_idle
        # The roles of the arrays that have other rows in each step of a `While`.
        self._per_step = ("written", "keys", "draws") if region.failure else ()
        row_ops = graph.operations()
        kept = [
            *kept,
            *(row for row_op in row_ops if row_op.type == "keep" for row in row_op.reads),
        ]
        row_ops = with_dots(row_ops, kept)
        phases = phases_of(row_ops) if region.is_loop else dict.fromkeys(row_ops, IN_LOOP)
        # 1. Find the rows that are parts of others, and where in them.
        self._inside = _shared_memory(graph, row_ops, _worth_copying(graph, kept))
        if needed_when_idle is None:
            # Only in scratch can the rows that are not idle lie side by side, for one product.
            self._read_states_in_place(row_ops, phases, kept)
        # 2. List the calls, less the copies that this has made needless.
        self.chains = self._chains(row_ops, phases)
        self.calls = [call for chain in self.chains for call in chain.calls]
        # 3. Give each outermost row a buffer.
        self.constants = Buffer(kinds.SHARED, 0, Key("constants", 0))
        self.numbers: list[float] = []
        self._homes: dict[Row, Place] = {}
        self._place_computed_rows(kept)
        self.weights = list(dict.fromkeys(call.weight for call in self.calls if call.weight))
        rows = [*(operand.row for call in self.calls for operand in call.operands), *kept]
        self.buffers = list(dict.fromkeys(self.place(row).buffer for row in rows))
        # Without gaps between its rows, one product can take all their planes.
        folded = (call for call in self.calls if call.weight and call.grid.planes != 1)
        self.dense_buffers = {self.place(o.row).buffer for call in folded for o in call.operands}
        # For `explain`: how many products over all steps give the weights' gradients.
        self.weight_products = 0
        # The gradients that each sequence adds up over its steps.
        self.own_sums = [
            buffer
            for buffer in self.buffers
            if buffer.kind == kinds.SEQUENCE
            and buffer.key
            and buffer.key.role in ("d_static", "d_captured")
        ]

    def _outermost(self, row: Row) -> tuple[Row, int]:
        offset = 0
        while row in self._inside:
            row, more = self._inside[row]
            offset += more
        return row, offset

    def place(self, row: Row) -> Place:
        outermost, offset = self._outermost(row)
        home = self._given.get(outermost) or self._homes.get(outermost)
        if home is None:
            home = self._homes[outermost] = self._stored_place(outermost)
        return Place(home.buffer, home.offset + offset)

    def _stored_place(self, row: Row) -> Place:
        if row.key is None:
            assert row.number is not None
            self.numbers.append(row.number)
            self.constants.width += 1
            return Place(self.constants, len(self.numbers) - 1)
        shared_kinds = {
            "captured": kinds.SHARED,
            "codes": kinds.SHARED,
            "d_captured": kinds.PARTIAL_SUM,
        }
        own_kind = kinds.TOKEN if row.key.role in self._per_step else kinds.SEQUENCE
        kind = own_kind if row.is_own else shared_kinds.get(row.key.role, kinds.OUTER)
        return Place(Buffer(kind, row.width, row.key), 0)

    def _read_states_in_place(
        self, row_ops: list[RowOp], phases: Mapping[RowOp, int], kept: list[Row]
    ) -> None:
        """A state needs no copy if all its readers run before it is overwritten."""
        late = [row_op for row_op in row_ops if row_op.type == "write" or phases[row_op] != IN_LOOP]
        read_late = [*kept, *(row for row_op in late for row in row_op.reads)]
        outlasting = {self._outermost(row)[0] for row in read_late}
        for row_op in row_ops:
            if row_op.type == "read" and row_op.writes[0] not in outlasting:
                self._inside.setdefault(row_op.writes[0], (row_op.reads[0], 0))

    def _chains(self, row_ops: list[RowOp], phases: Mapping[RowOp, int]) -> list[Chain]:
        chains: list[Chain] = []
        for row_op in sorted(row_ops, key=lambda row_op: (phases[row_op], row_op.type == "write")):
            for call in itertools.filterfalse(self._copies_onto_itself, calls_of(row_op)):
                last = chains[-1] if chains else None
                if (
                    last is None
                    or last.phase != phases[row_op]
                    or call.weight
                    or last.calls[0].weight
                ):
                    chains.append(Chain(phases[row_op], []))
                may_rest = self._needed is not None and self._needed.isdisjoint(row_op.writes)
                chains[-1].calls.append(call._replace(may_rest=may_rest))
        return chains

    def _copies_onto_itself(self, call: Call) -> bool:
        if call.kernel != "copy" or (call.grid.planes, call.grid.lines) != (1, 1):
            return False
        (target, to), (source, start) = (self._outermost(o.row) for o in call.operands)
        return target is source and to + call.operands[0].offset == start + call.operands[1].offset

    def _place_computed_rows(self, kept: list[Row]) -> None:
        for row in kept:
            outermost, _ = self._outermost(row)
            if outermost.maker and outermost not in self._given:
                self._homes.setdefault(outermost, Place(Buffer(kinds.TOKEN, outermost.width), 0))
        # Scratch of one kind and width is used again once its last reader has run.
        made: defaultdict[object, list[tuple[int, Buffer]]] = defaultdict(list)
        for row, lifetime in self._lifetimes().items():
            kind = self._scratch_kind(lifetime)
            alike = made[kind, frozen(row.width)]
            if alike and alike[0][0] < lifetime.first:
                _, buffer = alike.pop(0)
            else:
                buffer = Buffer(kind, row.width)
            bisect.insort(alike, (lifetime.last, buffer), key=lambda pair: pair[0])
            self._homes[row] = Place(buffer, 0)

    def _lifetimes(self) -> dict[Row, _Lifetime]:
        """Of the computed rows that have no place yet, in the order in which they start."""
        lifetimes: dict[Row, _Lifetime] = {}
        calls = ((n, call) for n, chain in enumerate(self.chains) for call in chain.calls)
        for position, (chain, call) in enumerate(calls):
            for operand in call.operands:
                row, _ = self._outermost(operand.row)
                if row.maker and row not in self._given and row not in self._homes:
                    lifetime = lifetimes.setdefault(row, _Lifetime(position))
                    lifetime.last = position
                    lifetime.chains.add(chain)
        return lifetimes

    def _scratch_kind(self, lifetime: _Lifetime) -> int:
        chains = [self.chains[number] for number in lifetime.chains]
        # A product takes all rows at once, so its operands cannot live in a strip.
        if len(chains) == 1 and not chains[0].calls[0].weight:
            return kinds.STRIP
        return kinds.STEP if all(chain.phase == IN_LOOP for chain in chains) else kinds.CHUNK

    def written_buffers(self) -> set[Buffer]:
        outputs = (operand for call in self.calls for operand in call.outputs)
        return {self.place(operand.row).buffer for operand in outputs}

    def elements(self) -> int:
        """Per token, in the kernels other than products."""
        return sum(math.prod(c.grid) * len(c.operands) for c in self.calls if not c.weight)

    def work(self) -> list[int]:
        """As `_kernels/division.pxd` lists it, from the multiply-adds on."""
        in_loop = [chain.calls[0] for chain in self.chains if chain.phase == IN_LOOP]
        outside = [chain.calls[0] for chain in self.chains if chain.phase != IN_LOOP]
        weights = sum(call.weight.area for call in in_loop if call.weight)
        in_all = _multiply_adds(self.calls)
        return [in_all, self.elements(), weights, len(in_loop), _multiply_adds(outside)]


def _multiply_adds(calls: list[Call]) -> int:
    return sum(call.operands[1].row.width * call.grid.cols for call in calls if call.weight)


def _worth_copying(graph: RowGraph, kept: list[Row]) -> set[Row]:
    """The kept slices that would keep a computed row of twice their width, or more."""
    parts = defaultdict(set)
    for row in kept:
        if graph.maker(whole := underlying(row)) and graph.maker(row):
            parts[whole].add(row)
    return {
        row
        for whole, rows in parts.items()
        for row in rows
        if is_static(whole.width, *(part.width for part in rows))
        and 2 * sum(part.width for part in rows) <= whole.width
    }


def _shared_memory(
    graph: RowGraph, row_ops: list[RowOp], copied: set[Row]
) -> dict[Row, tuple[Row, int]]:
    """Slices are views. A map's results, and the parts of a concat, are computed where they go."""
    inside: dict[Row, tuple[Row, int]] = {}
    for row_op in row_ops:
        if row_op.is_view and row_op.writes[0] not in copied:
            inside[row_op.writes[0]] = row_op.reads[0], row_op.columns.start if row_op.detail else 0
    for row_op in reversed(row_ops):
        if row_op.type == "store" or (row_op.type == "concat" and row_op.grid.lines == 1):
            start = 0
            for row in row_op.reads:
                if graph.maker(row) and row not in inside:
                    inside[row] = row_op.writes[0], start
                start += row.width
    return inside
