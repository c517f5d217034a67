"""The step between readings, and the times of the steps to come."""

import numpy as np

from fluidc.recipes.forecasting.steps import DAY, EVERY_DAY, Step
from fluidc.recipes.recipe import Array

# With fewer different days, one of the week may be missing by chance.
_DAYS_THAT_SHOW_A_WEEK = 15


def step_of(times: Array, is_continued: Array) -> Step:
    """`times` rise within each series. `is_continued` says which have a next one in theirs."""

    def distances(ticks: Array) -> Array:
        found = np.diff(ticks.astype(np.int64))[is_continued]
        return found[found > 0]

    apart = distances(times)
    usual = _usual(apart)
    if times.dtype.kind != "M":
        return Step("number", usual)
    is_even = not (apart % usual).any()
    if usual >= 28 * DAY and (not is_even or _keeps_its_day(times, is_continued)):
        months = distances(times.astype("datetime64[M]"))
        if len(months) == len(apart):
            return Step("month", _usual(months))
    if usual % DAY:
        return Step("second", usual)
    days = np.unique(times.astype("datetime64[D]"))
    if usual > DAY or len(days) < _DAYS_THAT_SHOW_A_WEEK:
        return Step("day", usual // DAY, EVERY_DAY)
    weekdays = set(Step("day").ticks(days) % 7)
    return Step("day", 1, "".join("1" if day in weekdays else "0" for day in range(7)))


def _usual(distances: Array) -> int:
    """The shortest that is common. Longer ones are gaps, and a rare short one is a mistake."""
    values, counts = np.unique(distances, return_counts=True)
    return int(values[np.argmax(counts >= 0.2 * counts.max())])


def _days_into_month(times: Array) -> Array:
    return times.astype("datetime64[D]") - times.astype("datetime64[M]")


def _is_month_end(times: Array) -> Array:
    is_end: Array = _days_into_month(times + np.timedelta64(1, "D")).astype(int) == 0
    return is_end


def _keeps_its_day(times: Array, is_continued: Array) -> bool:
    changes = np.diff(_days_into_month(times))[is_continued]
    return bool(not changes.astype(int).any() or _is_month_end(times).all())


def usual_days(times: Array, firsts: Array, lasts: Array) -> Array:
    """For each series of months, how far into the month it is read: the 31st outlasts February."""
    days = _days_into_month(times)
    return np.where(_is_month_end(times[lasts]), np.maximum.reduceat(days, firsts), days[lasts])


def times_at(ticks: Array, step: Step, last_times: Array, days: Array | None) -> Array:
    """[series, steps] of ticks, at the time of day and on the day of the month of their series."""
    times = step.times(ticks)
    if step.unit in ("number", "second"):
        return times
    if days is not None:
        times = np.minimum(times + days[:, None], step.times(ticks + 1) - np.timedelta64(1, "D"))
    with_clock: Array = times + (last_times - last_times.astype("datetime64[D]"))[:, None]
    return with_clock
