"""Which operators a result depends on."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fluidc.fluid_api.programs.program import Block, Operator


def with_nested(op: Operator) -> Iterator[Operator]:
    """`op`, and the operators of its loop or branch at any depth."""
    yield op
    if "sub_block" in op.attrs:
        for inner in op.block.program.blocks[op.attrs["sub_block"]].ops:
            yield from with_nested(inner)


def reads_and_writes(op: Operator) -> tuple[list[str], list[str]]:
    """The names that `op` and its block use."""
    if "sub_block" not in op.attrs:
        return op.input_arg_names, op.output_arg_names
    block = op.block.program.blocks[op.attrs["sub_block"]]
    reads, writes = block.outer_names()
    # A loop's attributes name the results of a step, and those may be outer variables.
    lists = [value for value in op.attrs.values() if isinstance(value, list)]
    reads += [n for names in lists for n in names if isinstance(n, str) and n not in block.vars]
    return op.input_arg_names + reads, op.output_arg_names + writes


def needed_operators(
    block: Block,
    names: Iterable[str],
    given: Collection[str] = (),
    is_wanted: Callable[[Operator], bool] = lambda op: False,
) -> list[Operator]:
    """In order, the operators that are wanted, and those that they or `names` depend on.

    Nothing needs to compute the variables in `given`.
    """
    needed = set(names).difference(given)
    kept = []
    for op in reversed(block.ops):
        reads, writes = reads_and_writes(op)
        if op.requests_gradients:
            # Its sources matter only as far as the targets depend on them.
            reads = op.input("Targets") + op.input("Seeds")
        if not needed.isdisjoint(writes) or any(map(is_wanted, with_nested(op))):
            kept.append(op)
            needed.update(name for name in reads if name not in given)
    return kept[::-1]
