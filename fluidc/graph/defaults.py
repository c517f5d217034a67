"""The programs that layers add to."""

import contextlib
from collections.abc import Iterator

from fluidc.graph.name_scopes import name_scope as name_scope
from fluidc.graph.program import Program

_main = Program()
_startup = Program()


def default_main_program() -> Program:
    """The program that layers append their operators to."""
    return _main


def default_startup_program() -> Program:
    """The program that gives parameters their first values."""
    return _startup


def switch_main_program(program: Program) -> Program:
    """Make `program` the default main program, and return the one that was."""
    global _main
    previous, _main = _main, _checked(program, "program")
    return previous


def switch_startup_program(program: Program) -> Program:
    """Make `program` the default startup program, and return the one that was."""
    global _startup
    previous, _startup = _startup, _checked(program, "program")
    return previous


def _checked(program: Program, argument: str) -> Program:
    if not isinstance(program, Program):
        raise TypeError(f"{argument} must be a Program, but is a {type(program).__name__}")
    return program


@contextlib.contextmanager
def program_guard(main_program: Program, startup_program: Program | None = None) -> Iterator[None]:
    """Make these the default programs inside the `with` block."""
    global _main, _startup
    startup_program = _startup if startup_program is None else startup_program
    previous = _main, _startup
    _main, _startup = (
        _checked(main_program, "main_program"),
        _checked(startup_program, "startup_program"),
    )
    try:
        yield
    finally:
        _main, _startup = previous
