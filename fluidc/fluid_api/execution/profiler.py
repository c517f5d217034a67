"""Time per operator, as a table and as a trace for chrome://tracing or Perfetto."""

import contextlib
import json
import math
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from fluidc._kernels import variants
from fluidc.errors import UnsupportedError
from fluidc.fluid_api.execution import flags

__all__ = ["cuda_profiler", "profiler", "reset_profiler", "start_profiler", "stop_profiler"]

_MOST_TRACE_EVENTS = 1_000_000
_SORT_KEYS = (None, "default", "calls", "total", "max", "min", "ave")


@dataclass
class _Total:
    """Nanoseconds in one operator type, without those in the operators of its body."""

    calls: int = 0
    total: int = 0
    min: float = math.inf
    max: int = 0

    @property
    def ave(self) -> float:
        return self.total / self.calls


_totals: defaultdict[str, _Total] = defaultdict(_Total)
_events: list[tuple[str, str, int, int, int]] = []
_lock = threading.Lock()
_thread = threading.local()


def _record(name: str, origin: str, start: int, elapsed: int, own: int) -> None:
    with _lock:
        entry = _totals[name]
        entry.calls, entry.total = entry.calls + 1, entry.total + own
        entry.min, entry.max = min(entry.min, own), max(entry.max, own)
        if len(_events) < _MOST_TRACE_EVENTS:
            _events.append((name, origin, threading.get_ident(), start, elapsed))


@dataclass
class _Observer:
    """Counts the native tasks of each operator as one call. See `_kernels/variants.pyx`."""

    variant: Any = None
    # Operators that ran side by side would be charged for each other's time.
    in_order = True
    times_each_part = False

    def of(self, variant: Any) -> "_Observer":
        return _Observer(variant)

    def record(self, times: list[tuple[Any, ...]]) -> None:
        now, last_end = time.perf_counter_ns(), max((ended for _, ended, *_ in times), default=0)
        spans: defaultdict[Any, list[tuple[int, int]]] = defaultdict(list)
        for task, (began, ended, *_) in zip(self.variant.tasks, times, strict=True):
            if task.owner is not None:
                spans[task.owner].append((now - int(last_end - began), int(ended - began)))
        for node, own in spans.items():
            elapsed = sum(duration for _, duration in own)
            _thread.inner = getattr(_thread, "inner", 0) + elapsed
            _record(node.type, node.origin, own[0][0], elapsed, elapsed)


def _timed(function: Callable[..., Any], name: str, origin: str) -> Callable[..., Any]:
    def timed(*arguments: Any) -> Any:
        before, _thread.inner = getattr(_thread, "inner", 0), 0
        start = time.perf_counter_ns()
        try:
            return function(*arguments)
        finally:
            elapsed = time.perf_counter_ns() - start
            own, _thread.inner = elapsed - _thread.inner, before + elapsed
            _record(name, origin, start, elapsed, own)

    return timed


def start_profiler(state: str = "CPU", tracer_option: str = "Default") -> None:
    """Time every operator from now on. Each `state`, `CPU`, `GPU` or `All`, times the CPU."""
    if state not in ("CPU", "GPU", "All"):
        raise ValueError(f"state must be 'CPU', 'GPU' or 'All', but is {state!r}")
    if tracer_option not in ("Default", "OpDetail", "AllOpDetail"):
        raise ValueError(f"tracer_option cannot be {tracer_option!r}")
    flags.update(timer=_timed)
    variants.observe(_Observer())


def reset_profiler() -> None:
    """Forget what has been timed so far."""
    with _lock:
        _totals.clear()
        _events.clear()


def _check_sort_key(sorted_key: str | None) -> None:
    if sorted_key not in _SORT_KEYS:
        raise ValueError(f"sorted_key must be one of {_SORT_KEYS}, but is {sorted_key!r}")


def stop_profiler(sorted_key: str | None = None, profile_path: Any = "/tmp/profile") -> None:
    """Print the table, and write the first million calls to `profile_path` as a Chrome trace.

    Rows are sorted by `calls`, `total`, `max`, `min` or `ave`, or else in order of first use.
    """
    _check_sort_key(sorted_key)
    if flags.options.timer is None:
        return
    flags.update(timer=None)
    variants.observe(None)
    with _lock:
        rows, events = list(_totals.items()), list(_events)
    reset_profiler()
    if sorted_key and sorted_key != "default":
        rows.sort(key=lambda row: getattr(row[1], sorted_key), reverse=True)
    print(_table(rows))
    with open(profile_path, "w", encoding="utf-8") as file:
        json.dump({"traceEvents": [_trace_event(*event) for event in events]}, file)


def _table(rows: list[tuple[str, _Total]]) -> str:
    whole = sum(entry.total for _, entry in rows) or 1
    titles = ("Calls", "Total ms", "Min ms", "Max ms", "Mean ms", "Share")
    lines = [f"{'Operator':<36}" + "".join(f"{title:>11}" for title in titles)]
    for name, entry in rows:
        times = "".join(f"{t / 1e6:>11.3f}" for t in (entry.total, entry.min, entry.max, entry.ave))
        lines.append(f"{name:<36}{entry.calls:>11}{times}{entry.total / whole:>11.1%}")
    return "\n".join(lines)


def _trace_event(name: str, origin: str, thread: int, start: int, elapsed: int) -> dict[str, Any]:
    place = {"pid": os.getpid(), "tid": thread, "ts": start / 1e3, "dur": elapsed / 1e3}
    return {"name": name, "ph": "X", **place, "args": {"built at": origin}}


@contextlib.contextmanager
def profiler(
    state: str = "CPU",
    sorted_key: str | None = None,
    profile_path: Any = "/tmp/profile",
    tracer_option: str = "Default",
) -> Iterator[None]:
    """`start_profiler` and `stop_profiler` around a `with` block."""
    _check_sort_key(sorted_key)
    start_profiler(state, tracer_option)
    try:
        yield
    finally:
        stop_profiler(sorted_key, profile_path)


def cuda_profiler(*arguments: Any, **options: Any) -> None:
    """Not supported."""
    raise UnsupportedError("cuda_profiler is unsupported: fluidc runs on the CPU")
