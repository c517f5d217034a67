"""The switches that a compiled graph depends on."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

Function = Callable[..., Any]
FOR_TRAINING = ("float32", "bfloat16")
PRECISIONS = (*FOR_TRAINING, "int8")


class Options(NamedTuple):
    disabled_passes: frozenset[str] = frozenset()
    check_nan_inf: bool = False
    # Of the factors of float32 products, except in these layers: see `layer_names.py`.
    precision: str = "float32"
    precision_exclude: frozenset[str] = frozenset()
    # Wraps each operator that runs in Python, given also its type and the user's line.
    timer: Callable[[Function, str, str], Function] | None = None

    @property
    def makes_tasks(self) -> bool:
        """Whether a graph runs as native tasks, rather than as one call after another."""
        return "fuse_steps" not in self.disabled_passes and not self.check_nan_inf


DEFAULTS = Options()
# FLAGS_precision, for the front ends that do not import Fluid's.
flagged_precision = "float32"


def check_precision(precision: Any, argument: str, choices: Sequence[str] = PRECISIONS) -> None:
    if not isinstance(precision, str) or precision not in choices:
        raise ValueError(f"{argument} must be one of {tuple(choices)}, but is {precision!r}")
