"""What the data decides about a forecaster: its seasons, its calendar and how far it looks back."""

import math
from dataclasses import dataclass, field
from typing import get_args

import numpy as np

from fluidc.recipes.forecasting.baseline import changes, mean, ratio
from fluidc.recipes.forecasting.panel import Panel
from fluidc.recipes.forecasting.steps import Cycle, Step
from fluidc.recipes.recipe import Array

LONGEST_HORIZON = 2000
LONGEST_SEASON = 2016
# The GRU reads no further back than this. The baseline sums up the rest.
_MOST_STEPS_READ = 192
_SERIES_EXAMINED, _STEPS_EXAMINED = 200, 8192


@dataclass
class Design:
    step: Step = field(default_factory=Step)
    seasons: list[int] = field(default_factory=list)
    cycles: list[Cycle] = field(default_factory=list)
    # The steps of history that a forecast depends on, and how many of them the GRU reads.
    context: int = 2
    steps_read: int = 2
    # A step's change as a share of the level, for a series too short to show its own.
    usual_change: float = 0.0
    is_never_negative: bool = False

    def __post_init__(self) -> None:
        seasons_fit = all(2 <= season < self.context for season in self.seasons)
        if not (seasons_fit and 2 <= self.steps_read <= self.context):
            raise ValueError("the seasons or the steps to read do not fit the context")

    @property
    def main_season(self) -> int:
        """That of the seasonal naive forecast."""
        return min(self.seasons, default=1)


def design_for(panel: Panel, step: Step, horizon: int, seasons: list[int]) -> Design:
    """`seasons` are the user's, where 1 means none. If there are none, they are found."""
    # A cycle that the series do not go through twice would only be learnt by heart.
    longest_cycle = np.quantile(panel.lengths, 0.75) / 2
    cycles = [cycle for cycle in get_args(Cycle) if 2 <= step.steps_in(cycle) <= longest_cycle]
    if step.unit != "day" or step.size > 1:
        cycles = [cycle for cycle in cycles if cycle != "month"]
    seasons = sorted(set(seasons or _seasons_of(panel, step, cycles)) - {1})
    shortest, longest = min(seasons, default=1), max(seasons, default=1)
    context = max(24, 3 * horizon, min(8 * shortest, 512), 4 * longest)
    context = max(min(context, int(panel.lengths.max())), longest + 1)
    latest = panel.history(panel.ends[_examined(panel)], context)[..., 0]
    shares = ratio(mean(np.abs(changes(latest, 1))), mean(np.abs(latest)))
    return Design(
        step=step,
        seasons=seasons,
        cycles=cycles,
        context=context,
        steps_read=min(max(16, horizon, 3 * shortest), context, _MOST_STEPS_READ),
        usual_change=round(float(np.quantile(shares, 0.75)), 4),
        is_never_negative=bool(np.nanmin(panel.target) >= 0),
    )


def _examined(panel: Panel) -> slice:
    return slice(None, None, math.ceil(len(panel.starts) / _SERIES_EXAMINED))


def _seasons_of(panel: Panel, step: Step, cycles: list[Cycle]) -> list[int]:
    """The calendar's two shortest, and a period that the readings show far more clearly."""
    lengths = [round(step.steps_in(cycle)) for cycle in cycles if cycle != "month"]
    seasons = [length for length in lengths if length <= LONGEST_SEASON][:2]
    if len(seasons) == 2:
        # A year of whole weeks keeps the weekdays in their places.
        seasons[1] -= seasons[1] % seasons[0]
    examined = _examined(panel)
    rows = [
        _likeness_by_lag(panel.target[max(start, end - _STEPS_EXAMINED) : end + 1])
        for start, end in zip(panel.starts[examined], panel.ends[examined], strict=True)
    ]
    likeness = np.mean(rows, axis=0)
    needed = max(2 * likeness[seasons].max(), 0.3) if seasons else 0.03 + 0.07 / len(rows) ** 0.5
    if likeness[best := np.argmax(likeness)] < needed:
        return seasons
    # The multiples of a period are as alike as it is.
    fractions = np.round(best / np.arange(best // 2, 0, -1)).astype(int)
    period = int(fractions[np.argmax(likeness[fractions] >= 0.8 * likeness[best])])
    return [*seasons, period] if all(period % season for season in seasons) else seasons


def _likeness_by_lag(x: Array) -> Array:
    """How much less readings differ at each lag than at the shorter ones, beyond chance.

    An exact repetition gives nearly 1, and noise gives 0.
    """
    likeness, is_there = np.zeros(LONGEST_SEASON + 1), ~np.isnan(x)
    if len(times := np.flatnonzero(is_there)) < 12 or np.ptp(x[times]) == 0:
        return likeness
    x = (x - x[-1]) / np.ptp(x[times])
    line = np.polyval(np.polyfit(times, x[times], 1), np.arange(len(x)))
    x, there = np.where(is_there, x - line, 0), is_there.astype(float)
    lags = np.arange(1, min(len(x) // 3, LONGEST_SEASON) + 1)
    squares = _products(x**2, there) + _products(there, x**2) - 2 * _products(x, x)
    pairs = np.round(_products(there, there))[lags]
    distances = np.maximum(ratio(squares[lags], pairs), 1e-12)
    shorter = np.cumsum(distances)[:-1] / lags[:-1]
    chance = np.sqrt(lags / np.maximum(pairs, 1))
    likeness[lags[1:]] = np.maximum(1 - distances[1:] / shorter - chance[1:], 0)
    return likeness


def _products(x: Array, y: Array) -> Array:
    """For each lag, the sum of `x[t + lag] * y[t]`."""
    size = 2 * len(x)
    return np.fft.irfft(np.fft.rfft(x, size) * np.fft.rfft(y, size).conj(), size)
