"""The switches that a compiled graph depends on."""

from collections.abc import Callable
from typing import Any, NamedTuple

Function = Callable[..., Any]


class Options(NamedTuple):
    disabled_passes: frozenset[str] = frozenset()
    check_nan_inf: bool = False
    # Wraps each operator that runs in Python, given also its type and the user's line.
    timer: Callable[[Function, str, str], Function] | None = None

    @property
    def makes_tasks(self) -> bool:
        """Whether a graph runs as native tasks, rather than as one call after another."""
        return "fuse_steps" not in self.disabled_passes and not self.check_nan_inf


DEFAULTS = Options()
