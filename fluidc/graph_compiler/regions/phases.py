"""When each step of a loop runs: only what must be in the time loop is."""

from collections import defaultdict

from fluidc._kernels.calls import AFTER, BEFORE, IN_LOOP
from fluidc.graph_compiler.ops.algebra.steps import Step, underlying


def phases_of(operations: list[Step]) -> dict[Step, int]:
    """The time loop holds the steps that touch a sequence's own rows, and all between two such."""
    pinned = {s for s in operations if any(underlying(row).is_own for row in s.reads + s.writes)}
    makers = {row: step for step in operations for row in step.writes if row.maker}
    follows, precedes = set(pinned), set(pinned)
    readers: defaultdict[Step | None, list[Step]] = defaultdict(list)
    for step in operations:
        for maker in map(makers.get, step.reads):
            readers[maker].append(step)
            if maker in follows:
                follows.add(step)
    phases: dict[Step, int] = {}
    for step in reversed(operations):
        if step in follows and not precedes.isdisjoint(readers[step]):
            precedes.add(step)
        phases[step] = IN_LOOP if step in precedes else AFTER if step in follows else BEFORE
    # Moving data is cheapest next to the step that has it, or wants it, in the cache.
    for step in operations:
        if step.is_view or step.type in ("scatter", "add_to"):
            earlier = [phases[maker] for maker in map(makers.get, step.reads) if maker]
            phases[step] = IN_LOOP if step in pinned else max(earlier, default=BEFORE)
        elif step.type in ("gather", "fill"):
            phases[step] = min((phases[reader] for reader in readers[step]), default=BEFORE)
    return phases
