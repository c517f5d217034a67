"""What Python's `if` makes of a variable, which has no value while the program is built.

    if mask:             true, since Fluid programs test for None in this way
    if x > 0:            an error
    if a in [b, c]:      whether `a` is one of them

A search asks for the truth of `a == b` as soon as it has made it. The operators that `==` has just
appended are then taken out of the program again.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from fluidc.graph_compiler.dtypes import VarType

if TYPE_CHECKING:
    from fluidc.fluid_api.programs.program import Block, Operator
    from fluidc.fluid_api.programs.variable import Variable

_PREDICATES = frozenset(
    {"equal", "not_equal", "less_than", "less_equal", "greater_than", "greater_equal"}
    | {"logical_and", "logical_or", "logical_xor", "logical_not", "reduce_all", "reduce_any"}
    | {"isfinite", "isinf", "isnan", "is_empty", "allclose"}
)


class Sameness(NamedTuple):
    """What the result of `a == b` or `a != b` knows, if both are variables."""

    # What `a is b` or `a is not b` would say, except that a variable's clones count as itself.
    answer: bool
    # The operators that compute the result. If there are none, `problem` says why.
    operators: list[Operator]
    problem: str = ""


def truth_of(variable: Variable) -> bool:
    if (sameness := variable.sameness) is not None:
        if not sameness.operators:
            return sameness.answer
        if variable.block.ops[-1:] == sameness.operators[-1:]:
            take_back(variable.block, len(sameness.operators))
            problem = (
                f"'{variable.name}' was asked for its truth, and so only told whether two "
                "variables are the same one. To test for None, use `is`"
            )
            variable.sameness = Sameness(sameness.answer, [], problem)
            return sameness.answer
    if _is_condition(variable):
        raise TypeError(
            f"the condition '{variable.name}' has no value while the program is built, so Python's "
            "if, while, and, or, not, max, min and sorted cannot use it. Use layers.cond, where, "
            "while_loop, logical_and or elementwise_max; to test for None, use `is`"
        )
    return True


def take_back(block: Block, count: int) -> None:
    """Remove the block's last `count` operators, and their results."""
    for _ in range(count):
        for name in block.ops.pop().output_arg_names:
            del block.vars[name]
    block.program.mark_changed()


def _is_condition(variable: Variable) -> bool:
    """Whether it answers a question. Any other tensor may be an optional argument, like a mask."""
    if variable.dtype != VarType.BOOL:
        return False
    if all(size == 1 for size in variable.shape):
        return True
    writer = variable.last_writer()
    return writer is not None and writer.type in _PREDICATES
