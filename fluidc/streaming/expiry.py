"""Streams that are closed when they have been idle for too long, or when there are too many."""

import numbers
import time
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from fluidc.errors import ExpiredStreamError
from fluidc.streaming.states import Arrays, Keys, OpenStreams, Shares, bookkeeping
from fluidc.streaming.stepped import State


class Limits(NamedTuple):
    idle_timeout: float | None = None
    max_streams: int | None = None
    # Whether a step starts a stream that is not open. The keys that have expired are not kept, so
    # it cannot tell them from new ones.
    restart_expired: bool = False


def checked_limits(idle_timeout: Any, max_streams: Any, restart_expired: Any) -> Limits:
    if idle_timeout is not None and not _is_positive(idle_timeout, numbers.Real):
        raise ValueError(f"idle_timeout must be a positive number of seconds, not {idle_timeout!r}")
    if max_streams is not None and not _is_positive(max_streams, numbers.Integral):
        raise ValueError(f"max_streams must be a positive integer, not {max_streams!r}")
    if not isinstance(restart_expired, bool):
        raise TypeError(f"restart_expired must be True or False, not {restart_expired!r}")
    return Limits(idle_timeout, max_streams, restart_expired)


def _is_positive(value: Any, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool) and value > 0  # type: ignore[operator]


def open_streams(states: Sequence[State], limits: Limits) -> OpenStreams:
    if limits.idle_timeout is None and limits.max_streams is None:
        return OpenStreams(states)
    return _ExpiringStreams(states, limits)


class _ExpiringStreams(OpenStreams):
    """No thread watches the time: each call first closes what has been idle."""

    def __init__(self, states: Sequence[State], limits: Limits) -> None:
        super().__init__(states)
        self._limits = limits
        # When each open stream was last used, the earliest first.
        self._used: OrderedDict[Hashable, float] = OrderedDict()

    def keys(self) -> list[Hashable]:
        with bookkeeping:
            self._close_idle()
            return super().keys()

    def shares(self, keys: Keys | None = None) -> Shares:
        with bookkeeping:
            self._close_idle()
            self._require_open(keys or ())
            return super().shares(keys)

    def begin(self, keys: Keys) -> tuple[Arrays | None, list[Arrays | None], list[object]]:
        with bookkeeping:
            self._check_count(len(keys))
            self._close_idle()
            if not self._limits.restart_expired:
                self._require_open(keys)
            # They must not expire while their step computes.
            self._mark_used(key for key in keys if key in self._used)
            return super().begin(keys)

    def advance(self, keys: Keys, arrays: Arrays, is_unnamed: bool, stamps: list[object]) -> bool:
        with bookkeeping:
            has_advanced = super().advance(keys, arrays, is_unnamed, stamps)
            if has_advanced:
                self._mark_used(keys)
            return has_advanced

    def put(self, shares: Shares, closes_others: bool) -> None:
        with bookkeeping:
            self._check_count(len(shares))
            self._close_idle()
            super().put(shares, closes_others)
            if closes_others:
                self._used.clear()
            self._mark_used(shares)

    def close(self, key: Hashable) -> None:
        """It may have expired just now, so one that is not open is no error."""
        with bookkeeping:
            if self._used.pop(key, None) is not None:
                super().close(key)

    def _check_count(self, count: int) -> None:
        most = self._limits.max_streams
        if most is not None and count > most:
            raise ValueError(f"max_streams is {most}, so {count} streams cannot be open at once")

    def _require_open(self, keys: Keys) -> None:
        if missing := [key for key in keys if key not in self._used]:
            raise ExpiredStreamError(missing)

    def _mark_used(self, keys: Iterable[Hashable]) -> None:
        now, most = time.monotonic(), self._limits.max_streams
        for key in keys:
            self._used[key] = now
            self._used.move_to_end(key)
        while most is not None and len(self._used) > most:
            self.close(next(iter(self._used)))

    def _close_idle(self) -> None:
        if self._limits.idle_timeout is None:
            return
        earliest = time.monotonic() - self._limits.idle_timeout
        while self._used and next(iter(self._used.values())) < earliest:
            self.close(next(iter(self._used)))
