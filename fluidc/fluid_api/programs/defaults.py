"""The programs that layers add to."""

import contextlib
from collections.abc import Iterator

from fluidc.fluid_api.programs.guarded import Guarded
from fluidc.fluid_api.programs.name_scopes import name_scope as name_scope
from fluidc.fluid_api.programs.program import Program

_main = Guarded("main program", Program())
_startup = Guarded("startup program", Program())


def default_main_program() -> Program:
    """The program that layers append their operators to."""
    return _main.get()


def default_startup_program() -> Program:
    """The program that gives parameters their first values."""
    return _startup.get()


def switch_main_program(program: Program) -> Program:
    """Make `program` the default main program, and return the one that was."""
    return _main.switch(_checked(program, "program"))


def switch_startup_program(program: Program) -> Program:
    """Make `program` the default startup program, and return the one that was."""
    return _startup.switch(_checked(program, "program"))


def _checked(program: Program, argument: str) -> Program:
    if not isinstance(program, Program):
        raise TypeError(f"{argument} must be a Program, but is a {type(program).__name__}")
    return program


@contextlib.contextmanager
def program_guard(main_program: Program, startup_program: Program | None = None) -> Iterator[None]:
    """Make these the default programs inside the `with` block, for this thread or asyncio task.

    Threads that the main thread starts inside the block have them too.
    """
    startup_program = _startup.get() if startup_program is None else startup_program
    _checked(main_program, "main_program")
    _checked(startup_program, "startup_program")
    with _main.guard(main_program), _startup.guard(startup_program):
        yield
