"""Finding the stretches in which a list repeats itself."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

# If each item comes several times in a period, then some run of this many hardly will.
_RUN = 4


class Repeat(NamedTuple):
    """From `start` to `stop`, each item equals the one a `period` later."""

    start: int
    stop: int
    period: int


def repeats_in(items: Sequence[Hashable], fewest: int, longest: int) -> list[Repeat]:
    """Those of at least `fewest` periods, none over `longest`. The longest stretches come first.

    The distance from an item to its last occurrence suggests a period. Each stretch is followed
    only once, so the time is linear in the items and in how deeply stretches are nested.
    """
    numbers: dict[Hashable, int] = {}
    codes = [numbers.setdefault(item, len(numbers)) for item in items]
    seen: dict[Hashable, int] = {}
    ends: dict[int, int] = {}
    found = []
    for position, code in enumerate(codes):
        for key in (code, tuple(codes[position : position + _RUN])):
            period = position - seen.get(key, position)
            seen[key] = position
            if 0 < period <= longest and ends.get(period, 0) <= position:
                repeat = _around(codes, position, period)
                ends[period] = repeat.stop
                if repeat.stop - repeat.start >= fewest * period:
                    found.append(repeat)
    return sorted(found, key=lambda repeat: (repeat.start - repeat.stop, repeat.period))


def _around(codes: Sequence[int], position: int, period: int) -> Repeat:
    start, stop = position - period, position
    while stop < len(codes) and codes[stop] == codes[stop - period]:
        stop += 1
    while start and codes[start - 1] == codes[start - 1 + period]:
        start -= 1
    return Repeat(start, stop, period)
