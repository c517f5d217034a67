"""One step of a `While` as rows, with the flags that tell the native loop when to stop.

Each row works out its own part of the condition. For `not reduce_all(finished) and time < limit`,
a row is running if it has not finished and the time is below the limit; the loop goes on while any
row is. What all rows share, such as the time, each has a copy of.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import NamedTuple

from fluidc.errors import NoCompiledForm
from fluidc.graph_compiler.ir.graph import Graph, Node, Value
from fluidc.graph_compiler.ir.row_form import RowForm, describe_node
from fluidc.graph_compiler.ops.algebra import axes, checked, row_ops
from fluidc.graph_compiler.ops.algebra.row_ops import Key, Row, RowOp, sink, underlying
from fluidc.graph_compiler.ops.algebra.terms import Region, Term
from fluidc.graph_compiler.ops.math.elementwise import (
    COMPARISONS,
    logical_and,
    logical_not,
    logical_or,
)
from fluidc.graph_compiler.ops.math.reductions import reduce_all, reduce_any
from fluidc.graph_compiler.ops.math.scaling import assign
from fluidc.graph_compiler.ops.registry import OpDef
from fluidc.graph_compiler.regions.building import fuse, stored
from fluidc.graph_compiler.regions.idle_rows import FAILED, RUNNING, flag_write, let_rows_rest
from fluidc.graph_compiler.regions.layout import Layout
from fluidc.graph_compiler.regions.row_graph import RowGraph
from fluidc.graph_compiler.regions.scan_step import Argument

_REDUCTIONS = {reduce_all: axes.smallest, reduce_any: axes.largest}
_OPPOSITE = {reduce_all: reduce_any, reduce_any: reduce_all}
# The connective that two such verdicts can be joined by, row by row.
_DISTRIBUTES = {reduce_all: logical_and, reduce_any: logical_or}
# What all rows share is worth a copy for each only up to this size.
_WIDEST_COPY = 64


class CarriedRoles(NamedTuple):
    """What a `While`'s body does with the values that it carries, by their positions."""

    # The tensors that a step reads, and those that it only writes.
    states: list[int]
    lasts: list[int]
    # For each tensor array, the node that writes to it.
    arrays: dict[int, Node]
    # The captured integers that are only compared, which a float may therefore round.
    bounds: list[int]


class _Form(RowForm):
    """Also takes verdicts on the whole batch. Each row holds its own share of one."""

    def __init__(self, region: Region, bounds: Collection[Value]) -> None:
        super().__init__(region)
        self._bounds = bounds
        self.verdicts: dict[Value, OpDef] = {}

    def add(self, node: Node) -> None:
        if node.op in _REDUCTIONS and self._spans_the_batch(node):
            row = self.term_of(node.input()).row
            whole = _REDUCTIONS[node.op](Term(row, (row.width,), self.region), (0,))
            self.define(node.output(), whole.seen_as(self.term_of(node.input()).dtype))
            self.verdicts[node.output()] = node.op
            return
        if not self.verdicts.keys().isdisjoint(node.reads):
            self.verdicts[node.output()] = self._joined_verdict(node)
        if node.op in COMPARISONS:
            for bound, other in (node.reads, node.reads[::-1]):
                if bound in self._bounds:
                    checked.require_exact(self.term_of(other))
        super().add(node)

    def _spans_the_batch(self, node: Node) -> bool:
        x, attrs = self.term_of(node.input()), node.attrs
        is_whole = attrs["reduce_all"] or {axis % x.ndim for axis in attrs["dim"]} in (
            set(),
            set(range(x.ndim)),
        )
        return x.has_rows and x.dtype == bool and is_whole and not attrs["keep_dim"]

    def _joined_verdict(self, node: Node) -> OpDef:
        kind, *others = (self.verdicts[value] for value in node.reads if value in self.verdicts)
        if all(self.term_of(value).shape == (1,) for value in node.reads):
            if node.op is logical_not:
                return _OPPOSITE[kind]
            if node.op in (assign, *_DISTRIBUTES.values()) and not others:
                return kind
            if others == [kind] and node.op is _DISTRIBUTES[kind]:
                return kind
        raise NoCompiledForm(f"{describe_node(node)} mixes the rows of the batch")


class WhileStep:
    """Raises NoCompiledForm if the body cannot be compiled for these arguments.

    They are the states, and then the captured values. `body` lacks its writes to tensor arrays.
    """

    def __init__(
        self,
        node: Node,
        body: Graph,
        carried: CarriedRoles,
        region: Region,
        arguments: list[Argument],
    ) -> None:
        self.region, captured = region, node.inputs["Captured"]
        region.failure = Row(1, number=0)
        form = _Form(region, {captured[position] for position in carried.bounds})
        initial = zip(carried.states, arguments[: len(carried.states)], strict=True)
        olds = {position: self._state(position, argument) for position, argument in initial}
        for position, old in olds.items():
            form.define(body.params[position], old)
        form.capture_all(captured, arguments[len(olds) :])
        form.add_all(body.nodes)

        *results, condition = body.results
        running = form.term_of(condition)
        if running.dtype != bool or math.prod(running.shape) != 1:
            raise NoCompiledForm("its condition is not one bool")
        if form.verdicts.pop(condition, reduce_any) is not reduce_any:
            raise NoCompiledForm("one row can stop all the others")
        # The rows' shares of the condition all end up false, and so does the whole.
        shares = {*form.verdicts, *([condition] if region.batch else [])}
        lasts = [results[position] for position in carried.lasts]
        indices = [write.input("I") for write in carried.arrays.values()]
        written = [*results[len(body.params) :], *(w.input() for w in carried.arrays.values())]
        written += indices
        kept = [*(results[position] for position in olds), *written]
        if not shares.isdisjoint(kept) or not form.verdicts.keys().isdisjoint(lasts):
            raise NoCompiledForm("it keeps a verdict on the whole batch")
        self.states = {p: _next_state(old, form.term_of(results[p])) for p, old in olds.items()}
        self.states |= dict(zip(carried.lasts, map(form.term_of, lasts), strict=True))
        # The items to stack, those for tensor arrays, and the indices of the latter.
        self.written = list(map(form.term_of, written))
        if any(i.dtype.kind != "i" or math.prod(i.shape) != 1 for i in map(form.term_of, indices)):
            raise NoCompiledForm("an array's index is not one integer")
        self.clocks = [self._clock(draws.time, olds) for draws in region.draws]

        writes = {
            position: _write(new.row, Key("state", position), olds.get(position))
            for position, new in self.states.items()
        }
        always = [stored(term.row, "written", i) for i, term in enumerate(self.written)]
        always.append(flag_write(running.row, RUNNING))
        graph = RowGraph([*always, flag_write(region.failure, FAILED), *writes.values()])
        fuse(graph)
        always += [row_op for p, row_op in writes.items() if p not in node.attrs["unread"]]
        flags = {olds[p].row: self.states[p].row for p in olds if olds[p].dtype == bool}
        needed = let_rows_rest(graph, always, writes, flags) if region.batch else None
        self.layout = Layout(graph, region, needed_when_idle=needed)

    def _state(self, position: int, argument: Argument) -> Term:
        region, (shape, dtype) = self.region, argument
        if dtype != region.dtype and dtype.kind not in "biu":
            raise NoCompiledForm("its states differ in dtype")
        has_rows = bool(region.batch) and shape[:1] == region.extent
        width = math.prod(shape[has_rows:])
        if region.batch and not has_rows and width > _WIDEST_COPY:
            raise NoCompiledForm("its states differ in batch size")
        row = row_ops.elementwise("read", Row(width, key=Key("state", position), is_own=True))
        return Term(row, (*region.batch, *shape[1:]) if has_rows else shape, region, dtype)

    def _clock(self, time: Row | None, olds: dict[int, Term]) -> int | None:
        """The state that `time` is, once it is checked to count the steps."""
        if time is None:
            return None
        for position, old in olds.items():
            if underlying(time) is old.row:
                checked.require(self.states[position] - old, 1, 2)
                return position
        raise NoCompiledForm("its random numbers depend on a time that it does not count")


def _next_state(old: Term, new: Term) -> Term:
    new = new.per_row() if old.has_rows else new
    if (new.shape, new.dtype) != (old.shape, old.dtype):
        raise NoCompiledForm("a state changes its shape or its dtype")
    return new


def _write(row: Row, key: Key, old: Term | None) -> RowOp:
    home = old.row.maker.reads[0] if old is not None and old.row.maker else None
    return sink("write", row, target=home or Row(row.width, key=key, is_own=True))
