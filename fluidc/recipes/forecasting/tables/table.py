"""From the rows of a table to regular series."""

import os
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import pandas as pd

from fluidc.recipes.forecasting.options import DECIMAL_MARKS, GAPS
from fluidc.recipes.forecasting.panel import Panel
from fluidc.recipes.forecasting.steps import Step
from fluidc.recipes.forecasting.tables import cells, spacing
from fluidc.recipes.forecasting.tables.cells import Column
from fluidc.recipes.forecasting.tables.names import refuse_misspellings, series_of
from fluidc.recipes.forecasting.tables.numbers import numbers_in
from fluidc.recipes.forecasting.tables.times import times_in
from fluidc.recipes.recipe import Array, Settings
from fluidc.recipes.text import excerpt, source_name

MOST_VALUES = 100_000_000

Data: TypeAlias = str | os.PathLike[str] | pd.DataFrame


@dataclass
class Options:
    """How one file is written, where it does not show that itself."""

    encoding: str | None = None
    date_format: str | None = None
    decimal: str | None = None
    gaps: str | None = None

    def __post_init__(self) -> None:
        for name, choices in (("decimal", DECIMAL_MARKS), ("gaps", GAPS)):
            if (value := getattr(self, name)) not in (None, *choices):
                raise ValueError(f"{name} must be one of {list(choices)}, but is {value!r}")


@dataclass
class _Rows:
    """In the order of their series, and then of their times."""

    time_column: Column
    # Each one's place in the columns.
    places: Array
    series: Array
    times: Array
    values: Array

    def only(self, chosen: Array) -> "_Rows":
        arrays = (self.places, self.series, self.times, self.values)
        return _Rows(self.time_column, *(array[chosen] for array in arrays))

    def error(self, row: int, problem: str) -> ValueError:
        return self.time_column.error(self.places[row], problem)

    def line(self, row: int) -> int:
        return int(self.time_column.lines[self.places[row]])

    @property
    def is_continued(self) -> Array:
        is_continued: Array = np.diff(self.series) == 0
        return is_continued


class Table:
    """The columns that `settings` name. Without a design there, the step is that of the times."""

    def __init__(self, data: Data, settings: Settings, options: Options) -> None:
        self._settings, self._gaps = settings, options.gaps or settings["gaps"]
        rows = self._read(data, options)
        readings = rows.only(~np.isnan(rows.values[:, 0]))
        if not len(readings.series):
            raise ValueError(f"{self.source}: the column {excerpt(settings['target'])} is empty")
        self._firsts = np.flatnonzero(np.append(True, ~readings.is_continued))
        self._lasts = np.append(self._firsts[1:], len(readings.series)) - 1
        self._refuse_empty_series(rows, readings)
        # For each series, the place of one of its rows in the columns.
        self._examples = readings.places[self._firsts]

        self.step = self._step_of(readings)
        self._last_times, self._days = readings.times[self._lasts], None
        if self.step.unit == "month":
            self._days = spacing.usual_days(readings.times, self._firsts, self._lasts)
        self.panel = self._empty_panel(readings)
        self._fill(rows)
        self._gap_count = int(self.panel.lengths.sum()) - len(readings.series)

    def _read(self, data: Data, options: Options) -> _Rows:
        settings = self._settings
        numeric = [settings["target"], *settings["past"], *settings["known"]]
        names = [settings["time"], *numeric, *settings["series"]]
        if isinstance(data, pd.DataFrame):
            found = cells.read_frame(data, names)
        elif isinstance(data, str | os.PathLike):
            found = cells.read_file(os.fspath(data), names, options.encoding)
        else:
            raise TypeError(f"table must be a DataFrame or a path, but is a {type(data).__name__}")
        time, *columns = found.columns
        self.source, self._names = source_name(time.source), columns[len(numeric) :]
        times, self._is_utc = times_in(time, options.date_format)
        values = [
            numbers_in(column, options.decimal, found.usual_decimal)
            for column in columns[: len(numeric)]
        ]
        series = series_of(self._names, len(times))
        for column in self._names:
            refuse_misspellings(column, times)
        rows = _Rows(time, np.arange(len(times)), series, times, np.column_stack(values))
        rows = rows.only(np.lexsort((times, series)))
        self._refuse_repeats(rows, times[rows.places], "repeats the time of line {}")
        return rows

    def _refuse_repeats(self, rows: _Rows, ticks: Array, problem: str) -> None:
        if not (repeats := rows.is_continued & (ticks[1:] == ticks[:-1])).any():
            return
        row = int(np.argmax(repeats))
        advice = "if the table has several series, name their column with --series"
        if self._names:
            advice = f"{self._name_of(rows.places[row])} can have one row for each"
        raise rows.error(row + 1, f"{problem.format(rows.line(row))}, a duplicate; {advice}")

    def _refuse_empty_series(self, rows: _Rows, readings: _Rows) -> None:
        if (is_empty := ~np.isin(rows.series, readings.series[self._firsts])).any():
            name = self._name_of(rows.places[np.argmax(is_empty)])
            target = excerpt(self._settings["target"])
            raise ValueError(f"{self.source}: {name} has no value of {target}; remove its rows")

    def _name_of(self, place: int) -> str:
        return " ".join(["the series", *(excerpt(column.text(place)) for column in self._names)])

    def _step_of(self, readings: _Rows) -> Step:
        if (design := self._settings["design"]) is None:
            if not readings.is_continued.any():
                raise ValueError(f"{self.source}: no series has more than one reading")
            return spacing.step_of(readings.times, readings.is_continued)
        step: Step = design.step
        if (is_number := readings.times.dtype.kind != "M") != (step.unit == "number"):
            kinds = ("a plain number", "dates") if is_number else ("a date", "numbered steps")
            raise readings.error(0, f"is {kinds[0]}, but the forecaster was trained on {kinds[1]}")
        return step

    def _is_on_a_step(self, rows: _Rows, ticks: Array, anchors: Array) -> Array:
        is_on: Array = (ticks - anchors[rows.series]) % self.step.size == 0
        if self.step.unit == "day":
            is_on &= np.is_busday(rows.times.astype("datetime64[D]"), self.step.weekdays)
        return is_on

    def _empty_panel(self, readings: _Rows) -> Panel:
        step, ticks = self.step, self.step.ticks(readings.times)
        first_ticks, last_ticks = ticks[self._firsts], ticks[self._lasts]
        if not (is_on := self._is_on_a_step(readings, ticks, first_ticks)).all():
            raise readings.error(
                int(np.argmin(is_on)),
                f"is not a whole number of steps of {step} after the first of its series; "
                "readings must come at regular times",
            )
        if self._gaps == "zero":
            last_ticks = np.full_like(last_ticks, ticks.max())
        lengths = (last_ticks - first_ticks) // step.size + 1
        horizon = self._settings["horizon"] or step.usual_horizon(int(lengths.max()))
        positions, columns = lengths.sum(dtype=float), readings.values.shape[1]
        if not self._gaps and positions > 2 * len(ticks):
            row = int(np.argmax(np.diff(ticks) * readings.is_continued))
            share = 1 - len(ticks) / positions
            raise readings.error(
                row + 1,
                f"ends the longest of many gaps: at steps of {step}, {share:.0%} of the readings "
                "are missing. If that is right, say what they are with --gaps missing or --gaps "
                "zero",
            )
        if (count := (positions + horizon * len(lengths)) * columns) > MOST_VALUES:
            raise ValueError(
                f"{self.source}: at steps of {step}, the series with their gaps and horizons have "
                f"{count:,.0f} values, but the limit is {MOST_VALUES:,}"
            )
        starts = np.append(0, np.cumsum(lengths + horizon))
        values = np.full((starts[-1], columns), np.nan)
        return Panel(
            values, starts[:-1], lengths, first_ticks, horizon, len(self._settings["past"])
        )

    def _fill(self, rows: _Rows) -> None:
        """Rows without a reading count only for their further columns, if they are on a step."""
        panel, ticks = self.panel, self.step.ticks(rows.times)
        steps = (ticks - panel.first_ticks[rows.series]) // self.step.size
        is_kept = self._is_on_a_step(rows, ticks, panel.first_ticks)
        is_kept &= (steps >= 0) & (steps < panel.lengths[rows.series] + panel.horizon)
        rows, steps = rows.only(is_kept), steps[is_kept]
        self._refuse_repeats(rows, steps, f"is in the same step of {self.step} as line {{}}")
        panel.values[panel.starts[rows.series] + steps] = rows.values
        if self._gaps == "zero":
            panel.target[np.isnan(panel.target)] = 0
            panel.target[panel.after(panel.ends)] = np.nan

    @property
    def summary(self) -> str:
        panel = self.panel
        ends = self.times_at(np.column_stack([panel.starts, panel.ends]))
        first, last = self.as_text(np.array([ends.min(), ends.max()]))
        summary = (
            f"{self.source}: {len(ends):,} series from {first} to {last}, in steps of {self.step}"
        )
        if not self._gap_count:
            return summary
        meaning = "taken as 0" if self._gaps == "zero" else "taken as unknown (see --gaps)"
        return f"{summary}; {self._gap_count:,} missing, {meaning}"

    @property
    def names(self) -> dict[str, Array]:
        """For each column that names the series, every series' text."""
        return {
            column.name: column.texts.to_numpy()[column.codes[self._examples]]
            for column in self._names
        }

    def as_frame(self, columns: dict[str, Array], data: Data) -> pd.DataFrame:
        """Forecasts as a DataFrame. If `data` is one too, the series keep its values and types."""
        frame, time = pd.DataFrame(columns), self._settings["time"]
        if self._is_utc:
            frame[time] = frame[time].dt.tz_localize("UTC")
        if isinstance(data, pd.DataFrame):
            originals = cells.named_columns(data, [column.name for column in self._names])
            for column, original in zip(self._names, originals, strict=True):
                rows = np.repeat(column.lines[self._examples], self.panel.horizon)
                frame[column.name] = original.iloc[rows].array
        return frame

    def times_at(self, positions: Array) -> Array:
        """[series, any] positions as times."""
        steps = positions - self.panel.starts[:, None]
        ticks = self.panel.first_ticks[:, None] + steps * self.step.size
        return spacing.times_at(ticks, self.step, self._last_times, self._days)

    def as_text(self, times: Array) -> Array:
        """In ISO 8601."""
        if self.step.unit == "number":
            return times
        is_date = self.step.unit != "second" and (times == times.astype("datetime64[D]")).all()
        return np.datetime_as_string(
            times, "D" if is_date else "s", "UTC" if self._is_utc else "naive"
        )

    def refuse_unknown_future(self) -> None:
        """The columns that are known ahead must be given for the whole horizon."""
        panel = self.panel
        is_missing = np.isnan(panel.future(panel.ends)[..., 1 + panel.past_columns :])
        if not is_missing.any():
            return
        series, step, column = np.unravel_index(np.argmax(is_missing), is_missing.shape)
        time = self.as_text(self.times_at(panel.after(panel.ends)))[series, step]
        raise ValueError(
            f"{self.source}: {excerpt(self._settings['known'][column])} is known ahead, but "
            f"{self._name_of(self._examples[series])} lacks it for {time}; after each series' last "
            f"reading, add {panel.horizon} rows with an empty {excerpt(self._settings['target'])}"
        )
