"""When each operation of a loop runs: only what must be in the time loop is."""

from collections import defaultdict

from fluidc._kernels.calls import AFTER, BEFORE, IN_LOOP
from fluidc.graph_compiler.ops.algebra.row_ops import RowOp, underlying


def phases_of(operations: list[RowOp]) -> dict[RowOp, int]:
    """The time loop holds the operations on a sequence's own rows, and all between two such."""
    pinned = {s for s in operations if any(underlying(row).is_own for row in s.reads + s.writes)}
    makers = {row: row_op for row_op in operations for row in row_op.writes if row.maker}
    follows, precedes = set(pinned), set(pinned)
    readers: defaultdict[RowOp | None, list[RowOp]] = defaultdict(list)
    for row_op in operations:
        for maker in map(makers.get, row_op.reads):
            readers[maker].append(row_op)
            if maker in follows:
                follows.add(row_op)
    phases: dict[RowOp, int] = {}
    for row_op in reversed(operations):
        if row_op in follows and not precedes.isdisjoint(readers[row_op]):
            precedes.add(row_op)
        phases[row_op] = IN_LOOP if row_op in precedes else AFTER if row_op in follows else BEFORE
    # Moving data is cheapest next to the operation that has it, or wants it, in the cache.
    for row_op in operations:
        if row_op.is_view or row_op.type in ("scatter", "add_to"):
            earlier = [phases[maker] for maker in map(makers.get, row_op.reads) if maker]
            phases[row_op] = IN_LOOP if row_op in pinned else max(earlier, default=BEFORE)
        elif row_op.type in ("gather", "fill"):
            phases[row_op] = min((phases[reader] for reader in readers[row_op]), default=BEFORE)
    return phases
