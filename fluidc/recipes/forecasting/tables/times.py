"""A column of times: dates in one spelling, or whole numbers that count the steps."""

import datetime
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from fluidc.recipes.forecasting.tables.cells import Column
from fluidc.recipes.recipe import Array

# Spaces stand for any punctuation, and %b for a month's English name, short or long.
_DATES = (
    *("%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %m %y", "%m %d %y", "%Y%m%d", "%Y%m%d%H"),
    *("%d %b %Y", "%b %d %Y", "%Y %b %d", "%d %b %y", "%Y%m%d%H%M", "%Y%m%d%H%M%S"),
    *("%Y %m", "%m %Y", "%Y%m", "%b %Y", "%Y %b", "%b %y", "%G W%V %u"),
)
_CLOCKS = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
_ZONE = r"(?<=\d:\d\d)(?:\.0+)? ?(Z|UTC|GMT|[+-]\d\d(?::?\d\d)?|)$"
_QUARTER_BEGINS = {"1": "01", "2": "04", "3": "07", "4": "10"}
_REWRITINGS = (
    (r"(?<=\d)T(?=\d)|[-/.,\s年月日]+|(?<=\d{4})M(?=\d)|(?<=\d)(?=[AP]M$)", " "),
    (r"^(?:MON|TUE|WED|THU|FRI|SAT|SUN)[A-Z]* |(?<=\d)(?:ST|ND|RD|TH)\b", ""),
    (r"(JAN|FEB|MAR|APR|MAY|JUN|JUL|AUG|SEP|OCT|NOV|DEC)[A-Z]*", r" \1 "),
    (r"^Q([1-4]) ?(\d{4})$", r"\2 Q\1"),
    (r"^(\d{4}) ?Q([1-4])$", lambda found: f"{found[1]} {_QUARTER_BEGINS[found[2]]}"),
    (r"^(\d{4}) ?(W\d\d)$", r"\1 \2 1"),
)
_FIRST_YEAR, _LAST_YEAR = 1000, 3000


class Times(NamedTuple):
    # For each row: datetime64[s], or int64.
    values: Array
    is_utc: bool = False


def times_in(column: Column, date_format: str | None) -> Times:
    if date_format is not None:
        return _with_format(column, date_format)
    texts = column.texts.str.normalize("NFKC").str.upper()
    zones = texts.str.extract(_ZONE, expand=False).fillna("")
    is_whole = texts.str.fullmatch(r"[+-]?[0-9]{1,15}(?:\.0)?").to_numpy(bool)
    dates = texts.str.replace(_ZONE, "", regex=True)
    # Most tables need no more, and ISO 8601 lets midnight go without its time.
    readings = {
        "ISO8601": _parsed(dates.where(dates.str.fullmatch(r"\d{4}-\d\d[-\d: T]*")), "ISO8601")
    }
    if np.isnat(readings["ISO8601"]).any():
        readings |= dict(_readings(dates))
    whole = {name: times for name, times in readings.items() if not np.isnat(times).any()}
    if not whole and is_whole.all():
        return Times(texts.astype(float).to_numpy(np.int64)[column.codes])
    if not whole:
        misses = min([*map(np.isnat, readings.values()), ~is_whole], key=np.count_nonzero)
        raise column.error(
            column.first_row(misses),
            "is not a date, or not spelled as the others are; remove the row, or name the "
            "spelling as in --date-format %d/%m/%Y",
        )
    (spelling, times), *others = whole.items()
    for _, other in others:
        if (differs := other != times).any():
            raise _ambiguous(column, column.first_row(differs), times, other)
    # Python takes 69 for 1969, and 68 for 2068.
    if "%y" in spelling and (is_late := times >= np.datetime64("2040")).any():
        problem = "could be in either century; write the years with four digits"
        raise column.error(column.first_row(is_late), problem)
    return _in_one_zone(column, times, zones)


def _readings(texts: pd.Series) -> Iterator[tuple[str, Array]]:
    """What each spelling that fits one of a few texts makes of them all."""
    for pattern, replacement in _REWRITINGS:
        texts = texts.str.replace(pattern, replacement, regex=True)
    texts = texts.str.split().str.join(" ")
    examples = texts.iloc[[0, len(texts) // 2, -1]].tolist()
    for date in _DATES:
        spellings = [date] if "%H" in date else [date + clock for clock in _CLOCKS]
        if not any(_fits(text, spelling) for text in examples for spelling in spellings):
            continue
        # Without marks between them, the parts need all their digits.
        width = len(datetime.datetime(2000, 1, 1).strftime(date))
        left = texts if " " in date else texts[texts.str.split().str[0].str.len() == width]
        times = np.full(len(texts), "NaT", "datetime64[s]")
        for spelling in spellings:
            times[left.index] = _parsed(left, spelling)
            left = left[np.isnat(times[left.index])]
        if " " not in date:
            # Or else the numbers of steps, such as 100001, would be dates.
            times[(times < np.datetime64("1800")) | (times > np.datetime64("2200"))] = "NaT"
        yield date, times


def _fits(text: str, spelling: str) -> bool:
    try:
        datetime.datetime.strptime(text, spelling)
    except ValueError:
        return False
    return True


def _parsed(texts: pd.Series, spelling: str) -> Array:
    """NaT where a text does not fit."""
    parsed = pd.to_datetime(texts, format=spelling, errors="coerce", utc=True)
    # pandas also takes the words "now" and "today".
    is_date = texts.str.contains(r"\d", na=False) & parsed.dt.year.between(_FIRST_YEAR, _LAST_YEAR)
    times: Array = parsed.where(is_date).dt.tz_localize(None).to_numpy("datetime64[s]", copy=True)
    return times


def _with_format(column: Column, date_format: str) -> Times:
    if "%" not in date_format:
        raise ValueError(f"--date-format must be such as %d/%m/%Y, but is {date_format!r}")
    try:
        times = _parsed(column.texts, date_format)
    except (ValueError, re.error) as error:
        raise ValueError(f"--date-format {date_format!r} is no format: {error}") from None
    if np.isnat(times).any():
        raise column.error(column.first_row(np.isnat(times)), f"does not fit {date_format!r}")
    return Times(times[column.codes], "%z" in date_format)


def _ambiguous(column: Column, row: int, times: Array, other: Array) -> ValueError:
    text, code = column.text(row), column.codes[row]
    first, second = (np.datetime_as_string(each[code], "D") for each in (times, other))
    mark = next((each for each in text if each in "/.- "), "/")
    year = "%Y" if re.search(r"\d{4}", text) else "%y"
    rest = " with the time's format after it" if ":" in text else ""
    return column.error(
        row,
        f"is ambiguous: it may be {first} or {second}; add --date-format "
        f"'%d{mark}%m{mark}{year}' for the day first, or '%m{mark}%d{mark}{year}'{rest}",
    )


def _in_one_zone(column: Column, clocks: Array, zones: pd.Series) -> Times:
    """In UTC, unless all are at one time of day. Then they are days, of their own zone."""
    has_zone = (zones != "").to_numpy()
    times_of_day = clocks - clocks.astype("datetime64[D]")
    if not has_zone.any() or (times_of_day == times_of_day[0]).all():
        return Times(clocks[column.codes])
    if not has_zone.all():
        raise column.error(column.first_row(~has_zone), "has no time zone, but other times do")
    offsets = zones.map({zone: _seconds_ahead(zone) for zone in zones.unique()})
    return Times((clocks - offsets.to_numpy("timedelta64[s]"))[column.codes], is_utc=True)


def _seconds_ahead(zone: str) -> int:
    if zone[0] not in "+-":
        return 0
    hours, minutes = int(zone[1:3]), int(zone[3:].lstrip(":") or 0)
    return (-60 if zone[0] == "-" else 60) * (60 * hours + minutes)
