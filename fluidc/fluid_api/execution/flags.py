"""Process-wide switches, set by `set_flags` or by environment variables of the same names."""

import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from fluidc.graph_compiler import options as compiler_options
from fluidc.graph_compiler.options import FOR_TRAINING, Options, check_precision
from fluidc.graph_compiler.passes import OPTIONAL_PASSES

_SWITCHES = (
    "FLAGS_check_nan_inf",
    "FLAGS_disable_passes",
    "FLAGS_precision",
    "FLAGS_precision_exclude",
)
# Paddle's allocator and scheduler settings: accepted, since they cannot change a result.
_HINTS = frozenset(
    "FLAGS_" + name
    for name in [
        "eager_delete_tensor_gb",
        "fast_eager_deletion_mode",
        "memory_fraction_of_eager_deletion",
        "allocator_strategy",
        "use_system_allocator",
        "free_idle_chunk",
        "free_when_no_cache_hit",
        "use_mkldnn",
        "cpu_deterministic",
        "paddle_num_threads",
    ]
)


options = Options()
# Whether a fetch of one element is a NumberArray.
number_arrays = False
_hints: dict[str, Any] = {}


def update(**changes: Any) -> None:
    global options
    options = options._replace(**changes)
    compiler_options.flagged_precision = options.precision


def set_flags(flags: Mapping[str, Any]) -> None:
    """Set switches for the whole process.

    Args:
        flags: A dict with some of `FLAGS_check_nan_inf` (a bool), `FLAGS_precision` (`"float32"` or
            `"bfloat16"`), `FLAGS_precision_exclude` (the layers that stay in float32) and
            `FLAGS_disable_passes`. The last two take a list, or names joined by commas.
    """
    if not isinstance(flags, Mapping):
        raise TypeError(f"flags must be a dict, but is a {type(flags).__name__}")
    for flag, value in flags.items():
        if flag == "FLAGS_check_nan_inf":
            update(check_nan_inf=str(value).lower() not in ("", "0", "false", "none"))
        elif flag == "FLAGS_disable_passes":
            listed = _names_in(value, flag)
            names = frozenset(OPTIONAL_PASSES if listed == ["all"] else listed)
            if unknown := sorted(names.difference(OPTIONAL_PASSES)):
                raise ValueError(f"{flag} takes 'all' or some of {OPTIONAL_PASSES}, not {unknown}")
            update(disabled_passes=names)
        elif flag == "FLAGS_precision":
            check_precision(value, flag, FOR_TRAINING)
            update(precision=value)
        elif flag == "FLAGS_precision_exclude":
            update(precision_exclude=frozenset(_names_in(value, flag)))
        elif flag in _HINTS:
            _hints[flag] = value
        else:
            raise ValueError(f"there is no flag {flag}")


def _names_in(value: Any, flag: str) -> list[str]:
    if isinstance(value, str):
        return value.replace(",", " ").split()
    if not isinstance(value, Collection) or not all(isinstance(name, str) for name in value):
        raise TypeError(f"{flag} takes names, in a list or joined by commas, but got {value!r}")
    return list(value)


def get_flags(flags: str | Sequence[str]) -> dict[str, Any]:
    """The current value of each named flag."""
    values = {
        **{name: _hints.get(name) for name in _HINTS},
        "FLAGS_check_nan_inf": options.check_nan_inf,
        "FLAGS_disable_passes": ",".join(sorted(options.disabled_passes)),
        "FLAGS_precision": options.precision,
        "FLAGS_precision_exclude": ",".join(sorted(options.precision_exclude)),
    }
    names = [flags] if isinstance(flags, str) else list(flags)
    if unknown := [name for name in names if name not in values]:
        raise ValueError(f"there is no flag {unknown[0]}")
    return {name: values[name] for name in names}


set_flags({flag: value for flag in _SWITCHES if (value := os.getenv(flag))})
