"""The steps that some results need."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from fluidc.graph_compiler.ops.algebra.steps import Row, Step, Use
from fluidc.runtime import polynomials
from fluidc.runtime.polynomials import Polynomial

_ARITHMETIC = {"add": polynomials.add, "sub": polynomials.subtract, "mul": polynomials.multiply}


@dataclass
class StepGraph:
    """`given` rows were computed earlier. It can be rewritten: see `ir/rewriting.py`."""

    sinks: list[Step] = field(default_factory=list)
    given: Collection[Row] = frozenset()

    def maker(self, value: Row) -> Step | None:
        return None if value in self.given else value.maker

    def operations(self) -> list[Step]:
        """In an order that computes each row just before it is first needed."""
        done: dict[Step, None] = {}
        pending = [(sink, False) for sink in reversed(self.sinks)]
        while pending:
            step, is_ready = pending.pop()
            if is_ready:
                done[step] = None
            elif step not in done:
                makers = filter(None, map(self.maker, reversed(step.reads)))
                pending += [(step, True), *((maker, False) for maker in makers)]
        return list(done)

    def use_counts(self) -> Counter[Row]:
        return Counter(row for step in self.operations() for row in step.reads)

    def arithmetic(self, operation: Step) -> Callable[..., Polynomial] | None:
        if not operation.is_flat:
            return None
        if operation.type == "scale":
            factor, offset = operation.scalars
            return lambda x: polynomials.add(polynomials.constant(offset), x, factor)
        return _ARITHMETIC.get(operation.type)

    def is_overwritten(self, value: Row, by_the_time_of: Step) -> bool:
        """Never: states are written after all other steps."""
        return False

    def install(self, new: Sequence[Step], root: Step) -> None:
        for step in new:
            for row in step.writes:
                row.maker = step


def taking_over(step: Step, position: int, row: Row) -> Step:
    """`step`, with `row` as this output. It becomes that row's maker when it is installed."""
    step.outputs[position] = Use(row, step.outputs[position].axes)
    return step
