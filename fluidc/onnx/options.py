"""The options of a session and of a run, under onnxruntime's names.

Each is honoured, or cannot change a result and is ignored, or is refused.
"""

from __future__ import annotations

import enum
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fluidc.errors import UnsupportedError, warn_once

CPU_PROVIDER = "CPUExecutionProvider"
# These entries tune onnxruntime's threads, memory and passes.
_TUNING_ENTRIES = frozenset(
    [
        "session.disable_prepacking",
        "session.dynamic_block_base",
        "session.force_spinning_stop",
        "session.inter_op.allow_spinning",
        "session.intra_op.allow_spinning",
        "session.intra_op_thread_affinities",
        "session.set_denormal_as_zero",
        "session.use_device_allocator_for_initializers",
        "session.use_env_allocators",
        "memory.enable_memory_arena_shrinkage",
    ]
)


class GraphOptimizationLevel(enum.IntEnum):
    """Without effect: fluidc always runs all its passes."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    """Without effect: tasks run as soon as what they need is there."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    """Without effect."""

    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


def _checked_entry(key: str) -> str:
    if key not in _TUNING_ENTRIES:
        raise UnsupportedError(f"the configuration entry {key!r:.80} is not supported")
    return key


@dataclass(slots=True)
class SessionOptions:
    """`intra_op_num_threads` limits the threads of a run. The others are hints, or are refused."""

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[_checked_entry(key)] = value

    def get_session_config_entry(self, key: str) -> str:
        return self._entries[key]


@dataclass(slots=True)
class RunOptions:
    """A run with `terminate` set fails before it starts. The others are hints."""

    terminate: bool = False
    only_execute_path_to_fetches: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""

    def add_run_config_entry(self, key: str, value: str) -> None:
        _checked_entry(key)


def thread_limit(options: Any) -> int:
    """0 if there is none. onnxruntime's own `SessionOptions` will do too."""
    if not hasattr(options, "intra_op_num_threads"):
        raise TypeError(f"sess_options must be SessionOptions, but is {type(options).__name__}")
    if options.enable_profiling:
        raise UnsupportedError("enable_profiling is not supported: try `fluidc inspect MODEL`")
    if options.optimized_model_filepath:
        raise UnsupportedError("optimized_model_filepath is not supported: fluidc writes no model")
    count = operator.index(options.intra_op_num_threads)
    if count < 0:
        raise ValueError(f"intra_op_num_threads cannot be negative, but is {count}")
    return count


def check_providers(providers: Sequence[Any] | None, options: Sequence[Any] | None) -> None:
    """A list may prefer other providers, as long as it falls back on the CPU."""
    if isinstance(providers, str):
        raise TypeError(f"providers must be a list, such as ['{CPU_PROVIDER}']")
    entries = [each if isinstance(each, tuple) else (each, None) for each in providers or ()]
    if options:
        if len(options) != len(entries):
            raise ValueError("providers and provider_options must have the same length")
        entries = [(name, own) for (name, _), own in zip(entries, options, strict=True)]
    settings: dict[str, Mapping[str, Any] | None] = dict(entries)
    others = ", ".join(str(name) for name in settings if name != CPU_PROVIDER)
    if others and CPU_PROVIDER not in settings:
        raise UnsupportedError(f"fluidc has only the {CPU_PROVIDER}, not {others}")
    if others:
        warn_once(f"fluidc has no {others}, so the model runs on the CPU")
    if unknown := set(settings.get(CPU_PROVIDER) or ()) - {"arena_extend_strategy", "use_arena"}:
        raise UnsupportedError(f"the provider options {sorted(unknown)} are not supported")


def get_available_providers() -> list[str]:
    """Only that of the CPU."""
    return [CPU_PROVIDER]


def get_device() -> str:
    """Always "CPU"."""
    return "CPU"


def set_default_logger_severity(severity: int) -> None:
    """fluidc writes no log."""


def disable_telemetry_events() -> None:
    """fluidc sends none."""
