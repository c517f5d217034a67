"""The programs that layers add to."""

import contextlib
from collections.abc import Iterator

from fluidc.graph.program import Program

_main = Program()
_startup = Program()


def default_main_program() -> Program:
    """The program that layers append their operators to."""
    return _main


def default_startup_program() -> Program:
    """The program that gives parameters their first values."""
    return _startup


@contextlib.contextmanager
def program_guard(main_program: Program, startup_program: Program | None = None) -> Iterator[None]:
    """Make these the default programs inside the `with` block."""
    global _main, _startup
    startup_program = _startup if startup_program is None else startup_program
    for argument, program in (("main_program", main_program), ("startup_program", startup_program)):
        if not isinstance(program, Program):
            raise TypeError(f"{argument} must be a Program, but is a {type(program).__name__}")
    previous = _main, _startup
    _main, _startup = main_program, startup_program
    try:
        yield
    finally:
        _main, _startup = previous


@contextlib.contextmanager
def name_scope(prefix: str | None = None) -> Iterator[None]:
    """Group lines of a model for its reader. As in Fluid, no name or result depends on it."""
    yield
