"""The exceptions that fluidc raises, and the user's line that they point to."""

import os
import sys
from types import FrameType

_PACKAGE = os.path.dirname(__file__) + os.sep


class EnforceNotMet(ValueError, RuntimeError):
    """An operator was given something that it cannot compute with."""


class EOFException(Exception):
    """A non-iterable reader has reached the end of its data."""


class UnsupportedError(NotImplementedError):
    """A part of Fluid that fluidc does not offer."""


def user_line() -> str:
    """`file:line` of the innermost caller outside this package."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        filename = frame.f_code.co_filename
        if not filename.startswith(_PACKAGE) and not filename.endswith("contextlib.py"):
            return f"{filename}:{frame.f_lineno}"
        frame = frame.f_back
    return ""
