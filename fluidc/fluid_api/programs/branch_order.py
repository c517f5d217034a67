"""The order in which `switch_case` numbered the unnamed parameters of its branches.

Paddle builds the branches from the last to the first, and so does its alias. Otherwise fluidc
builds them as they are given, and its checkpoints depend on that. Where the names differ between
the two, the program declares a variable that tells its order. `fluid.save` keeps that in
`.pdmodel`. Tensor files are the same bytes whoever wrote them.
"""

from fluidc.fluid_api.programs.messages import parse_message
from fluidc.fluid_api.programs.program import Program

_BACKWARDS, _FORWARDS = "@BRANCHES_BUILT_BACKWARDS@", "@BRANCHES_BUILT_FORWARDS@"


def declare_order(program: Program, is_backwards: bool) -> None:
    program.global_block().create_var(_BACKWARDS if is_backwards else _FORWARDS)


def depends_on_order(program: Program) -> bool:
    return any(map(program.global_block().has_var, (_BACKWARDS, _FORWARDS)))


def check_same_order(program: Program, saved_program: bytes) -> None:
    """Refuse the weights of `saved_program` if they would go into other branches of `program`."""
    message = parse_message("ProgramDesc", saved_program)
    declared = {variable.name for block in message.blocks for variable in block.vars}
    was_backwards = not message.HasField("fluidc_format") or _BACKWARDS in declared
    if was_backwards != program.global_block().has_var(_BACKWARDS):
        remedy = "under" if was_backwards else "without"
        raise ValueError(
            "it numbers the unnamed parameters in the branches of switch_case in another order, so "
            f"they would load swapped. Build the program {remedy} the paddle alias, or give each "
            "parameter the name that it has in the file with param_attr and bias_attr"
        )
