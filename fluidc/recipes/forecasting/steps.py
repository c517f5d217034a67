"""The regular steps of a series, and their places in the calendar.

Times are counted in whole units, as *ticks*. A series begins at some tick, and has a place for a
reading every `size` ticks.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from fluidc.recipes.recipe import Array

Unit = Literal["number", "second", "day", "month"]
Cycle = Literal["day", "week", "month", "year"]

DAY = 86_400
EVERY_DAY = "1111111"
_DAYS_IN: dict[Cycle, float] = {"day": 1, "week": 7, "month": 30.436875, "year": 365.2425}
_WEEKDAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")
_MONDAY = np.datetime64("1970-01-05")
_NAMED_LENGTHS = {
    "second": {"hour": 3600, "minute": 60},
    "day": {"week": 7},
    "month": {"year": 12, "quarter": 3},
}


@dataclass(frozen=True)
class Step:
    unit: Unit = "number"
    size: int = 1
    # The days that count, from Monday. Only steps of one day leave any out.
    weekdays: str = EVERY_DAY

    def __post_init__(self) -> None:
        is_mask = len(self.weekdays) == 7 and set(self.weekdays) in ({"1"}, {"0", "1"})
        if self.size < 1 or not is_mask:
            raise ValueError("a step needs a positive size, and a 0 or a 1 for each weekday")

    def __str__(self) -> str:
        if self.unit == "number":
            return str(self.size)
        if self.weekdays != EVERY_DAY:
            names = (name for name, on in zip(_WEEKDAYS, self.weekdays, strict=True) if on == "1")
            return f"1 day ({' '.join(names)})"
        lengths = _NAMED_LENGTHS[self.unit] | {self.unit: 1}
        name = next(name for name, length in lengths.items() if self.size % length == 0)
        count = self.size // lengths[name]
        return f"{count} {name}{'s' if count > 1 else ''}"

    def ticks(self, times: Array) -> Array:
        if self.unit == "day":
            return np.busday_count(_MONDAY, times.astype("datetime64[D]"), self.weekdays)
        return (times.astype("datetime64[M]") if self.unit == "month" else times).astype(np.int64)

    def times(self, ticks: Array) -> Array:
        """When each tick begins."""
        if self.unit == "number":
            return ticks
        if self.unit == "day":
            weeks, places = np.divmod(ticks, self.weekdays.count("1"))
            days = np.flatnonzero([on == "1" for on in self.weekdays])
            return (_MONDAY + 7 * weeks + days[places]).astype("datetime64[s]")
        kind = "datetime64[M]" if self.unit == "month" else "datetime64[s]"
        return ticks.astype(kind).astype("datetime64[s]")

    def steps_in(self, cycle: Cycle) -> float:
        """How many steps a cycle of the calendar has. Plain numbers have no calendar."""
        ticks_a_day = {
            "number": 0,
            "second": DAY,
            "day": self.weekdays.count("1") / 7,
            "month": 12 / _DAYS_IN["year"],
        }
        return round(_DAYS_IN[cycle] * ticks_a_day[self.unit] / self.size, 6)

    def phases(self, ticks: Array, cycle: Cycle) -> Array:
        """How far into the cycle each tick is, from 0 to 1."""
        times = self.times(ticks)
        begun = times - (times.astype("datetime64[M]") if cycle == "month" else _MONDAY)
        return begun.astype(np.int64) / (DAY * _DAYS_IN[cycle]) % 1

    def usual_horizon(self, length: int) -> int:
        """The shortest cycle of the calendar but a month, if the series are long enough for it."""
        lengths = (round(self.steps_in(cycle)) for cycle in ("day", "week", "year"))
        cycle = next((steps for steps in lengths if steps > 1), 6)
        return max(min(cycle, length // 4, 168), 1)
