"""The exceptions and warnings that fluidc raises, and the user's line that they point to."""

import os
import sys
import warnings
from types import FrameType
from typing import Any

_PACKAGE = os.path.dirname(__file__) + os.sep

DAMAGED = "it is damaged, or was changed after it was saved: its checksum differs"

# What `warnings` has shown, by file. An origin may name a line whose frame is long gone.
_registries: dict[str, dict[Any, Any]] = {}


class EnforceNotMet(ValueError, RuntimeError):
    """An operator was given something that it cannot compute with."""


class EOFException(Exception):
    """A non-iterable reader has reached the end of its data."""


class ExpiredStreamError(KeyError):
    """A `Stream` with limits was asked for streams that have expired, or were never opened.

    Its attribute `keys` lists them.
    """

    def __init__(self, keys: list[Any]) -> None:
        super().__init__(keys)
        self.keys = keys

    def __str__(self) -> str:
        return (
            f"the streams {self.keys!s:.80} have expired, or were never opened: reset(keys) opens "
            "them at their start"
        )


class UnsupportedError(NotImplementedError):
    """A part of Fluid that fluidc does not offer."""


class NoCompiledForm(Exception):
    """Why a region takes the general path. It never reaches a user but through `explain`."""


def user_line() -> str:
    """`file:line` of the innermost caller outside this package."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        filename = frame.f_code.co_filename
        if not filename.startswith(_PACKAGE) and not filename.endswith("contextlib.py"):
            return f"{filename}:{frame.f_lineno}"
        frame = frame.f_back
    return ""


def warn_once(message: str, origin: str | None = None) -> None:
    """Warn at the user's line, or at `origin`, a `file:line`.

    The default filters show each message once for a line; "always" and "error" see every one.
    """
    filename, _, line = (origin or user_line()).rpartition(":")
    if not filename or not line.isdecimal():
        filename, line = "<unknown>", "0"
    registry = _registries.setdefault(filename, {})
    warnings.warn_explicit(message, UserWarning, filename, int(line), registry=registry)
