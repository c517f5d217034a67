"""What a `while_loop` need not compute for a row that has finished.

A state of bools that stays true once it is true says which rows have finished. For those, some
operations ignore an operand: a choice by that state its other side, and beam search its logits.
Whatever leads only to such operands can rest, and no result changes.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from fluidc.graph_compiler.ops.algebra import row_ops
from fluidc.graph_compiler.ops.algebra.row_ops import ONE_A_LINE, ONE_A_ROW, Key, Row, RowOp, RowUse
from fluidc.graph_compiler.regions.row_graph import RowGraph

RUNNING, FAILED, IDLE = (Key("flag", number) for number in range(3))


def flag_write(row: Row, key: Key) -> RowOp:
    return row_ops.sink("write", row, target=Row(1, key=key, is_own=True))


def let_rows_rest(
    graph: RowGraph,
    results: list[RowOp],
    state_writes: Mapping[int, RowOp],
    flags: Mapping[Row, Row],
) -> set[Row] | None:
    """Make `graph` set the flag IDLE, and return what an idle row still computes.

    It gives None, and changes nothing, unless some product can rest. `results` are the sinks that
    are read outside the loop. `flags` has each state of bools before and after a step.
    """
    products = [row_op.writes[0] for row_op in graph.operations() if row_op.type == "product"]
    for old, new in flags.items():
        if not _stays_true(old, new):
            continue
        needs = _Needs(old, state_writes)
        needs.add(results)
        if needs.rows.issuperset(products):
            continue
        (failed,) = (row_op for row_op in graph.sinks if row_op.writes[0].key == FAILED)
        failed.inputs = [RowUse(_checks_that_count(failed.reads[0], needs))]
        graph.sinks.append(flag_write(_all_of(new), IDLE))
        needs.add([failed, graph.sinks[-1]])
        return needs.rows
    return None


def _operands_of(row_op: RowOp) -> list[Row]:
    """Without the views that only stop a gradient."""
    operands = []
    for row in row_op.reads:
        while row.maker and row.maker.type == "stop":
            row = row.maker.reads[0]
        operands.append(row)
    return operands


def _stays_true(old: Row, new: Row) -> bool:
    if new.maker is None or new.maker.type != "either":
        return False
    operands = _operands_of(new.maker)
    # Each beam takes over the flag of its parent.
    takes = [row.maker for row in operands if row.maker and row.maker.type == "take"]
    return old in operands or any(_operands_of(take)[0] is old for take in takes)


def _all_of(flags: Row) -> Row:
    if flags.width == 1:
        return flags
    return row_ops.make(
        "min_cols", row_ops.flat(flags.width), [flags], outputs=[ONE_A_LINE]
    ).writes[0]


class _Needs:
    """The rows that some operations depend on, now or later, while all of `finished` is true."""

    def __init__(self, finished: Row, state_writes: Mapping[int, RowOp]) -> None:
        self.finished, self._state_writes = finished, state_writes
        self.is_idle = _all_of(finished)
        self.rows: set[Row] = set()
        self._seen: set[RowOp] = set()

    def add(self, first: Iterable[RowOp]) -> None:
        pending = list(first)
        while pending:
            if (row_op := pending.pop()) in self._seen:
                continue
            self._seen.add(row_op)
            self.rows.update(row_op.writes)
            for row in self._operands_that_count(row_op):
                if row.maker:
                    pending.append(row.maker)
                elif row.key and row.key.role == "state":
                    pending.append(self._state_writes[row.key.position])

    def _operands_that_count(self, row_op: RowOp) -> list[Row]:
        reads = _operands_of(row_op)
        if row_op.type == "select" and reads[0] in (self.finished, self.is_idle):
            return reads[:2]
        if row_op.type == "either" and self.finished in reads:
            return [self.finished]
        if row_op.type == "choose_beams" and reads[2] is self.finished:
            return reads[1:]
        return reads


def _checks_that_count(failure: Row, needs: _Needs) -> Row:
    """The chain of checks that ends in `failure`, in two, of which an idle row heeds one."""
    checks = []
    while failure.maker:
        checks.append(failure.maker)
        failure = failure.maker.reads[1]
    always = unless_idle = no_failure = failure
    for check in reversed(checks):
        checked = row_ops.underlying(check.reads[0])
        if checked.maker and checked not in needs.rows:
            unless_idle = _checked(check, unless_idle)
        else:
            always = _checked(check, always)
    if unless_idle is no_failure:
        return always
    heeded = row_ops.elementwise("select", needs.is_idle, no_failure, unless_idle)
    return row_ops.elementwise("either", always, heeded)


def _checked(check: RowOp, earlier: Row) -> Row:
    inputs = [check.inputs[0], RowUse(earlier, ONE_A_ROW)]
    return row_ops.make("outside", check.grid, inputs, check.scalars, outputs=[ONE_A_ROW]).writes[0]
