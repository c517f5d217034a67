"""Noticing that a checkpoint and a program name their variables differently."""

import re
from collections.abc import Collection, Iterable

from fluidc.errors import EnforceNotMet, warn_once
from fluidc.fluid_api.io.variables import get_program_persistable_vars
from fluidc.fluid_api.programs import quirks
from fluidc.fluid_api.programs.program import Program

SAME_NAMES = "Build the model as it was when it was saved, under fluid.unique_name.guard()"

_NUMBER = re.compile(r"_\d+$")
_MOST_SHOWN = 3


def some_of(names: Iterable[str]) -> str:
    """`'a', 'b', 'c' and 5 more`."""
    listed = sorted(names)
    shown = ", ".join(map(repr, listed[:_MOST_SHOWN]))
    more = len(listed) - _MOST_SHOWN
    return f"{shown} and {more} more" if more > 0 else shown or "none"


def refuse_incomplete(problem: str, remedy: str) -> None:
    """Paddle goes on with what there is, and a script that fine-tunes counts on that."""
    if not quirks.active.files_may_be_incomplete:
        raise EnforceNotMet(f"{problem}. {remedy}")
    warn_once(problem)


def check_folder(source: str, program: Program, saved: Collection[str]) -> None:
    """A folder whose files have the names `saved` must have all of the program's weights."""
    if absent := _weights_of(program).difference(saved):
        refuse_incomplete(
            f"{source} has no file for {some_of(absent)}",
            f"{SAME_NAMES}, or give var_list to load only some variables",
        )
    else:
        _check_numbers(source, program, saved)


def check_state(program: Program, saved: Collection[str]) -> None:
    """A dict may have fewer weights than the program, or more, but not both."""
    declared = {variable.name for variable in get_program_persistable_vars(program)}
    known = declared.union(saved)
    unused = [name for name in saved if name not in declared and not _is_auxiliary(name, known)]
    unset = _weights_of(program).difference(saved)
    if unused and unset:
        refuse_incomplete(
            f"state_dict has no value for {some_of(unset)}, and the program has no variable for "
            f"{some_of(unused)}",
            f"{SAME_NAMES}, or take out the entries that it is not meant to have",
        )
        return
    _check_numbers("state_dict", program, saved)
    if unused:
        warn_once(f"all the program's weights are set, and it has no use for {some_of(unused)}")


def _weights_of(program: Program) -> set[str]:
    """A program from a file does not say which of its variables are parameters."""
    return {v.name for v in program.all_parameters() or get_program_persistable_vars(program)}


def _is_auxiliary(name: str, known: Collection[str]) -> bool:
    """Whether it is named as an optimizer's state is: `w_moment1_0`, or `learning_rate_0`."""
    return name.startswith(("@", "learning_rate_")) or _belongs_to(name, known)


def _belongs_to(name: str, owners: Collection[str]) -> bool:
    return any(name[: mark.start()] in owners for mark in re.finditer("_", name))


def _check_numbers(source: str, program: Program, saved: Collection[str]) -> None:
    """Training would not resume if the file has `w_moment1_0`, and the program `w_moment1_1`."""
    declared = {variable.name for variable in get_program_persistable_vars(program)}
    weights = _weights_of(program)
    unused = {_NUMBER.sub("", name): name for name in saved if name not in declared}
    for name in sorted(declared.difference(saved)):
        twin = unused.get(_NUMBER.sub("", name))
        if twin is not None and _belongs_to(name, weights):
            refuse_incomplete(f"{source} has '{twin}', where the program has '{name}'", SAME_NAMES)
            return
