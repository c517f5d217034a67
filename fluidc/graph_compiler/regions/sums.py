"""Letting products add up their terms themselves.

`x @ W + h @ U + b` becomes two products. In a loop, terms that need no state come first, so that
they can run for many steps at once. Elsewhere the order must not depend on which rows are shared:
a batch of one row cannot tell, and would round differently from a larger one.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from functools import partial

from fluidc.graph_compiler.ir.patterns import Match, Op
from fluidc.graph_compiler.ir.rewriting import Rule, rewrite
from fluidc.graph_compiler.ops.algebra import pointwise
from fluidc.graph_compiler.ops.algebra.row_ops import ALL, Row, RowOp, flat, make
from fluidc.graph_compiler.regions.row_graph import RowGraph, taking_over


def fold_sums(graph: RowGraph, fixed: Collection[RowOp] = (), is_loop: bool = False) -> None:
    """The `fixed` operations stay as they are."""
    folder = _Folder(graph, fixed, is_loop)
    whole_sum = Op("add", where=folder.is_whole_sum).named("sum")
    # A gate's gradient can take a term too, unless that term needs the gate's other result.
    rewrite(
        graph, [Rule(whole_sum, partial(folder.fold, into_gates)) for into_gates in (True, False)]
    )


class _Folder:
    def __init__(self, graph: RowGraph, fixed: Collection[RowOp], is_loop: bool) -> None:
        self.graph, self.fixed, self.uses = graph, fixed, graph.use_counts()
        operations = graph.operations()
        # Whether a row depends on a state, and when it is computed.
        self.ranks: dict[Row, tuple[bool, int]] = defaultdict(lambda: (False, -1))
        for position, row_op in enumerate(operations):
            in_loop = is_loop and any(self.ranks[row][0] or row.is_own for row in row_op.reads)
            for row in row_op.writes:
                self.ranks[row] = (
                    self.ranks[row_op.reads[0]] if row_op.is_view else (in_loop, position)
                )
        sums = {row_op for row_op in operations if self._is_sum(row_op)}
        self.whole_sums = sums - {
            self._private_maker(row) for row_op in sums for row in row_op.reads
        }

    def _is_sum(self, row_op: RowOp | None) -> bool:
        return (
            row_op is not None
            and row_op.type == "add"
            and row_op.is_flat
            and row_op not in self.fixed
        )

    def is_whole_sum(self, row_op: RowOp) -> bool:
        return row_op in self.whole_sums

    def _private_maker(self, row: Row) -> RowOp | None:
        maker = self.graph.maker(row) if self.uses[row] == 1 else None
        return None if maker in self.fixed else maker

    def _terms(self, whole: RowOp) -> list[Row]:
        terms, pending = [], whole.reads[::-1]
        while pending:
            row = pending.pop()
            maker = self._private_maker(row)
            if maker and self._is_sum(maker):
                pending += maker.reads[::-1]
            else:
                terms.append(row)
        return sorted(terms, key=self.ranks.__getitem__)

    def fold(self, into_gates: bool, match: Match) -> list[RowOp]:
        total, *terms = self._terms(match["sum"].maker)
        new = []
        for term in terms:
            row_op = self._adding(total, term, into_gates)
            new.append(row_op)
            total = row_op.writes[-1]
        taking_over(new[-1], -1, match["sum"])
        return new

    def _adding(self, total: Row, term: Row, into_gates: bool) -> RowOp:
        """An operation whose last output is `total + term`."""
        maker = self._private_maker(term)
        if maker and maker.type == "product" and len(maker.inputs) == 1:
            return make("product", maker.grid, [*maker.inputs, total], detail=maker.detail)
        if maker and maker.type == "mul":
            return make(pointwise.multiply_add, maker.grid, [*maker.inputs, total])
        if maker and into_gates and maker.type == "gru_reset_grad" and term is maker.writes[1]:
            row_op = make(maker.type, maker.grid, [*maker.inputs[:3], total], outputs=[ALL] * 2)
            return taking_over(row_op, 0, maker.writes[0])
        return make(pointwise.add, flat(total.width), [total, term])
