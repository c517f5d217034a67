"""The part of a program that runs with `use_prune`, or when optimizers are fetched."""

from collections.abc import Hashable, Sequence

from fluidc.fluid_api.programs.dependencies import needed_operators
from fluidc.fluid_api.programs.program import Operator, Program, Role


def pruned(
    program: Program, feeds: Sequence[str], fetches: Sequence[str], updates: Sequence[Operator]
) -> Program:
    """A copy with what the fetches and `updates` need. Without `updates`, every optimizer runs."""
    # Operators are compared by what they do, since `updates` may belong to a program's original.
    chosen = set(map(_what_it_does, updates))

    def is_wanted(op: Operator) -> bool:
        return op.role is Role.OPTIMIZE and (not chosen or _what_it_does(op) in chosen)

    twin = program.clone()
    for block in twin.blocks:
        # Reading a parameter does not call for its update.
        block.ops = [op for op in block.ops if not op.is_update or is_wanted(op)]
    block = twin.global_block()
    block.ops = needed_operators(block, fetches, feeds, is_wanted)
    return twin


def _what_it_does(op: Operator) -> Hashable:
    return op.type, frozenset((slot, *names) for slot, names in op.inputs.items())
