"""Many series of regular readings, laid end to end in one array."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fluidc.recipes.recipe import Array


@dataclass
class Panel:
    """A *position* is a row of `values`. A series starts and ends with a reading of the target.

    After its end come rows for the horizon, which only the columns that are known ahead fill.
    """

    # [positions, columns], with NaN in the gaps: the target, the past columns, the known ones.
    values: Array
    # For each series: its first position, its steps up to the last reading, and its first tick.
    starts: Array
    lengths: Array
    first_ticks: Array
    horizon: int
    past_columns: int = 0

    @property
    def target(self) -> Array:
        return self.values[:, 0]

    @property
    def ends(self) -> Array:
        """The position of each series' last reading."""
        return self.starts + self.lengths - 1

    @cached_property
    def readings(self) -> Array:
        """The positions at which the target has a value."""
        return np.flatnonzero(~np.isnan(self.target))

    def series_at(self, positions: Array) -> Array:
        return np.searchsorted(self.starts, positions, "right") - 1

    def latest_reading(self, positions: Array) -> Array:
        """The position of the last reading that is not after each of these."""
        return self.readings[np.searchsorted(self.readings, positions, "right") - 1]

    def ticks_at(self, positions: Array, step_size: int) -> Array:
        series = self.series_at(positions)
        return self.first_ticks[series] + (positions - self.starts[series]) * step_size

    def history(self, origins: Array, steps: int) -> Array:
        """[origins, steps, columns]: the rows up to each origin. Before a series, they are NaN."""
        positions = origins[:, None] + np.arange(1 - steps, 1)
        values = self.values[np.maximum(positions, 0)]
        values[positions < self.starts[self.series_at(origins), None]] = np.nan
        return values

    def future(self, origins: Array) -> Array:
        """[origins, horizon, columns]: the rows after each origin."""
        return self.values[self.after(origins)]

    def after(self, origins: Array) -> Array:
        """[origins, horizon]: the positions that are forecast from each."""
        return origins[:, None] + np.arange(1, self.horizon + 1)
