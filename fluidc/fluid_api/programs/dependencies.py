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


def _reads(op: Operator) -> list[str]:
    if op.type == "backward":
        # Its sources matter only as far as the targets depend on them.
        return op.input("Targets") + op.input("Seeds")
    return op.input_arg_names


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
        parts = list(with_nested(op))
        writes = (name for part in parts for name in part.output_arg_names)
        if any(map(is_wanted, parts)) or not needed.isdisjoint(writes):
            kept.append(op)
            needed.update(name for part in parts for name in _reads(part) if name not in given)
    return kept[::-1]
