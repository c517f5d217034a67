"""The operations that some results need."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from fluidc.graph_compiler.ops.algebra.row_ops import Row, RowOp, RowUse
from fluidc.runtime import polynomials
from fluidc.runtime.polynomials import Polynomial

_ARITHMETIC = {"add": polynomials.add, "sub": polynomials.subtract, "mul": polynomials.multiply}


@dataclass
class RowGraph:
    """`given` rows were computed earlier. It can be rewritten: see `ir/rewriting.py`."""

    sinks: list[RowOp] = field(default_factory=list)
    given: Collection[Row] = frozenset()

    def maker(self, value: Row) -> RowOp | None:
        return None if value in self.given else value.maker

    def operations(self) -> list[RowOp]:
        """In an order that computes each row just before it is first needed."""
        done: dict[RowOp, None] = {}
        pending = [(sink, False) for sink in reversed(self.sinks)]
        while pending:
            row_op, is_ready = pending.pop()
            if is_ready:
                done[row_op] = None
            elif row_op not in done:
                makers = filter(None, map(self.maker, reversed(row_op.reads)))
                pending += [(row_op, True), *((maker, False) for maker in makers)]
        return list(done)

    def use_counts(self) -> Counter[Row]:
        return Counter(row for row_op in self.operations() for row in row_op.reads)

    def arithmetic(self, operation: RowOp) -> Callable[..., Polynomial] | None:
        if not operation.is_flat:
            return None
        if operation.type == "scale":
            factor, offset = operation.scalars
            return lambda x: polynomials.add(polynomials.constant(offset), x, factor)
        return _ARITHMETIC.get(operation.type)

    def is_overwritten(self, value: Row, by_the_time_of: RowOp) -> bool:
        """Never: states are written after all other operations."""
        return False

    def install(self, new: Sequence[RowOp], root: RowOp) -> None:
        for row_op in new:
            for row in row_op.writes:
                row.maker = row_op


def taking_over(row_op: RowOp, position: int, row: Row) -> RowOp:
    """`row_op`, with `row` as this output. It becomes that row's maker when it is installed."""
    row_op.outputs[position] = RowUse(row, row_op.outputs[position].axes)
    return row_op
