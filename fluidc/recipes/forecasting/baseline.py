"""A classical forecast, which the network starts from and falls back on.

The effects of known columns and the seasons are taken out, each only as far as it stands out from
the noise. What is left gets exponential smoothing and half of its slope, as in the Theta method,
or more of a slope that is steady.

Every function takes `[windows, steps]` with NaN in the gaps. A window ends with a reading.
"""

from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from fluidc.recipes.recipe import Array

LEVELS = (0.1, 0.5, 0.9)
ALTERNATIVES = 8
# Fewer than these show nothing of how a series varies.
FEWEST_READINGS = 3
_DEVIATIONS = np.array([NormalDist().inv_cdf(level) for level in LEVELS])
_SMOOTHINGS = np.array([1, 0.7, 0.45, 0.25, 0.12, 0.04])
# The slowest smoothing has forgotten what came earlier.
_STEPS_SMOOTHED = 256


class Baseline(NamedTuple):
    # [windows, horizon, levels]
    quantiles: Array
    # [windows, horizon, ALTERNATIVES]: how other simple methods differ from the median.
    alternatives: Array
    # [windows, steps]: the history without its seasons; and [windows, 1], where that stands now.
    adjusted: Array
    level: Array
    # [windows, 1]: the size of a usual change. It is 0 only if all readings are equal.
    scale: Array


def mean(x: Array, weights: Array | float = 1.0) -> Array:
    """Of the values that are there along the steps, whose axis is kept. That of none is 0."""
    is_gap = np.isnan(x)
    weights = np.where(is_gap, 0.0, weights)
    total = (np.where(is_gap, 0.0, x) * weights).sum(1, keepdims=True)
    return ratio(total, weights.sum(1, keepdims=True))


def ratio(above: Array, below: Array) -> Array:
    """0 where there is nothing to divide by."""
    return above / np.where(below > 0, below, np.inf)


def changes(x: Array, lag: int) -> Array:
    return x[:, lag:] - x[:, :-lag]


def seasonal_naive(x: Array, season: int, horizon: int) -> Array:
    """The latest reading at each place in the season, or else the latest of all."""
    cycles = _in_cycles(x, season)
    age = np.argmax(~np.isnan(cycles[:, ::-1]), axis=1)
    latest = np.take_along_axis(cycles, -1 - age[:, None], axis=1)[:, 0]
    return np.where(np.isnan(latest), x[:, -1:], latest)[:, np.arange(horizon) % season]


def baseline(x: Array, known: Array, seasons: Sequence[int], usual_change: float) -> Baseline:
    """`known` is [windows, steps + horizon, columns].

    `usual_change`, a share of the level, stands in where the readings are too few.
    """
    steps, horizon = x.shape[1], known.shape[1] - x.shape[1]
    ahead = np.arange(1, horizon + 1)
    shortest = min(seasons, default=1)
    effects = _effects(x, known, shortest if 6 * shortest <= steps else 1)
    adjusted, factors, terms, optimism = _without_seasons(x - effects[:, :steps], seasons, horizon)
    terms += effects[:, steps:]
    levels, errors = _smoothed(adjusted)
    best = errors.argmin(axis=1)[:, None]
    level, smoothing = np.take_along_axis(levels, best, 1), _SMOOTHINGS[best]
    slope, recent_slope = _slope(adjusted, steps), _slope(adjusted, steps / 8)
    count = np.count_nonzero(~np.isnan(x), axis=1)[:, None]
    # A smoothed level is that of some steps ago.
    reach = ahead + np.minimum(1 / smoothing - 1, count / 2)
    steadiness = _steadiness(adjusted, count)
    median = (level + slope * (1 + steadiness) / 2 * reach) * factors + terms

    least_change = usual_change * np.abs(level) * (count < FEWEST_READINGS)
    error = np.maximum(np.take_along_axis(errors, best, 1) * optimism, least_change**2)
    variance = error * (1 + (ahead - 1) * smoothing**2) * (1 + ahead / count)
    deviation = np.sqrt(variance + (slope * (1 - steadiness / 2) / 2 * reach) ** 2) * factors
    quantiles = median[..., None] + deviation[..., None] * _DEVIATIONS
    # Intermittent demand is far from normal, and has no level to follow.
    is_sparse = np.count_nonzero(x == 0, axis=1) > 0.3 * count[:, 0]
    ranks = np.round((count - 1) * np.array(LEVELS)).astype(int)
    ordered = np.take_along_axis(np.sort(x), ranks, 1)
    quantiles[is_sparse] = ordered[is_sparse, None]

    median, season = quantiles[..., 1], max(seasons, default=1)
    naive = seasonal_naive(x, season, horizon)
    alternatives = [
        levels[:, :1] * factors + terms - median,
        levels[:, 3:4] * factors + terms - median,
        levels[:, -1:] * factors + terms - median,
        ordered[:, 1:2] - median,
        naive - median,
        level * (factors - 1) + terms,
        slope * ahead * factors,
        recent_slope * ahead * factors,
    ]
    scale = np.maximum(_scale(x, shortest), least_change)
    return Baseline(quantiles, np.stack(alternatives, -1), adjusted, level, scale)


def _scale(x: Array, season: int) -> Array:
    """The mean change over a season, as in MASE. A share of the spread keeps it above 0."""
    spread = mean(np.abs(x - x[:, -1:]))
    change = mean(np.abs(changes(x, season)))
    return np.where(change > 0, np.maximum(change, 0.02 * spread), spread)


def _in_cycles(x: Array, season: int) -> Array:
    """[windows, cycles, season], where place 0 is that of the step after the window."""
    padded = np.pad(x, [(0, 0), (-x.shape[1] % season, 0)], constant_values=np.nan)
    return padded.reshape(len(x), -1, season)


def _effects(x: Array, known: Array, lag: int) -> Array:
    """What the known columns add at each step, by regressing the changes on theirs."""
    steps, columns = x.shape[1], known.shape[2]
    if not columns:
        return np.zeros(known.shape[:2])
    known = known - mean(known[:, :steps])
    outcomes, causes = changes(x, lag)[..., None], changes(known[:, :steps], lag)
    is_used = ~(np.isnan(outcomes) | np.isnan(causes))
    count = is_used.any(2).sum(1)[:, None]
    # Less their means, so that one trend does not explain another.
    causes = np.where(is_used, causes - mean(causes), 0)
    outcomes = np.where(is_used.any(2, keepdims=True), outcomes - mean(outcomes), 0)
    sizes = np.sqrt((causes**2).sum(1, keepdims=True))
    causes = ratio(causes, sizes)
    inverse = np.linalg.inv(causes.transpose(0, 2, 1) @ causes + 0.01 * np.eye(columns))
    slopes = inverse @ (causes.transpose(0, 2, 1) @ outcomes)
    noise = ((outcomes - causes @ slopes) ** 2).sum(1) / np.maximum(count - columns - 1, 1)
    doubt = 3 * noise * np.diagonal(inverse, axis1=1, axis2=2)
    slopes = slopes[..., 0] * ratio(np.maximum(slopes[..., 0] ** 2 - doubt, 0), slopes[..., 0] ** 2)
    slopes *= count > 3 * columns + 3
    effects: Array = np.nansum(known * ratio(slopes[:, None], sizes), axis=2)
    return effects


def _without_seasons(x: Array, seasons: Sequence[int], horizon: int) -> tuple[Array, ...]:
    """Also the factors and the terms that put them into a forecast again, and how many times
    larger its squared errors are than those of the history, to which the seasons were fitted."""
    steps = x.shape[1]
    factors, terms = np.ones((len(x), horizon)), np.zeros((len(x), horizon))
    optimism = np.ones((len(x), 1))
    # The seasons of a series that stays well above zero grow with it.
    multiplies = np.nanmin(x, 1, keepdims=True) > 0.01 * np.nanmax(np.abs(x), 1, keepdims=True)
    for season in seasons:
        trend = _trend(x, season)
        size = np.where(multiplies, np.maximum(trend, np.nanmin(x, 1, keepdims=True)), 1)
        profile, leverage = _profile((x - trend) / size, season)
        profile = profile[:, np.arange(-steps, horizon) % season]
        optimism *= (1 + leverage) / (1 - leverage)
        factor = np.where(multiplies, np.maximum(1 + profile, 0.01), 1)
        term = np.where(multiplies, 0, profile)
        x = (x - term[:, :steps]) / factor[:, :steps]
        factors, terms = factors * factor[:, steps:], terms + term[:, steps:]
    return x, factors, terms, optimism


def _trend(x: Array, season: int) -> Array:
    """The mean of the season around each step. At the ends, it goes on with the mean slope."""
    steps, is_there = x.shape[1], ~np.isnan(x)
    line = mean(changes(x, season)) / season * np.arange(steps)
    totals = np.pad(np.where(is_there, x - line, 0).cumsum(1), [(0, 0), (1, 0)])
    counts = np.pad(is_there.cumsum(1), [(0, 0), (1, 0)])
    first = np.maximum(np.arange(steps) - season // 2, is_there.argmax(1)[:, None])
    first = np.minimum(first, steps - season)
    sums, sizes = (np.take_along_axis(changes(each, season), first, 1) for each in (totals, counts))
    return line + ratio(sums, sizes)


def _profile(deviations: Array, season: int) -> tuple[Array, Array]:
    """[windows, season]: the usual deviation at each place, shrunk by how much of it is noise.

    Also the share that a reading has in its own place's value.
    """
    cycles = _in_cycles(deviations, season)
    is_there = ~np.isnan(cycles)
    weights = is_there * np.exp(np.linspace(-2, 0, cycles.shape[1]))[:, None]
    weights = ratio(weights, weights.sum(1, keepdims=True))
    profile = (np.where(is_there, cycles, 0) * weights).sum(1)
    # The share of one reading's variance that stays in the profile.
    kept = (weights**2).sum(1)
    scatter = (np.where(is_there, cycles - profile[:, None], 0) ** 2 * weights).sum((1, 2))
    freedom = (weights.sum(1) - kept).sum(1)
    noise = (ratio(scatter, freedom) * kept.mean(1))[:, None]
    profile -= profile.mean(1, keepdims=True)

    # A long season has few cycles to average, but neighbouring places are alike.
    radius = season // 24
    width = 2 * radius + 1
    wrapped = np.pad(profile, [(0, 0), (radius + 1, radius)], mode="wrap")
    smooth = changes(wrapped.cumsum(1), width) / width
    rough = profile - smooth
    # Without places that were seen twice, a season cannot be told from noise.
    is_known = freedom[:, None] > 0.1 * season
    of_smooth = is_known * _signal_share(smooth, noise / width)
    of_rough = is_known * _signal_share(rough, noise * (1 - 1 / width))
    leverage = kept.mean(1, keepdims=True) * (of_smooth + (width - 1) * of_rough) / width
    return of_smooth * smooth + of_rough * rough, np.minimum(leverage, 0.6)


def _signal_share(estimates: Array, noise: Array) -> Array:
    """Of each window's estimates, given the variance that noise alone would give them."""
    power = (estimates**2).mean(1, keepdims=True)
    return ratio(np.maximum(power - noise, 0), power)


def _steadiness(x: Array, count: Array) -> Array:
    """1 for a straight line, and 0 for a drift of less than four standard errors."""
    steps = changes(x, 1)
    drift = mean(steps)
    return _signal_share(drift, 16 * mean((steps - drift) ** 2) / count) * (count > FEWEST_READINGS)


def _smoothed(x: Array) -> tuple[Array, Array]:
    """[windows, smoothings] twice: the last level, and the mean square of the one-step errors."""
    x = x[:, -_STEPS_SMOOTHED:]
    is_there = ~np.isnan(x)
    # [steps, 2, smoothings, windows]: decaying sums of the readings, and of their weights.
    both = np.stack([np.where(is_there, x, 0).T, is_there.T], axis=1)
    sums = np.repeat(both[:, :, None], len(_SMOOTHINGS), axis=2)
    # A little of the past always stays, to carry the level over gaps.
    decays = np.maximum(1 - _SMOOTHINGS, 0.01)[:, None]
    for step in range(1, len(sums)):
        sums[step] += decays * sums[step - 1]
    levels = sums[:, 0] / np.where(sums[:, 1] > 1e-200, sums[:, 1], np.nan)
    squares = (x.T[1:, None] - levels[:-1]) ** 2
    recency = np.exp(np.linspace(-1, 0, len(squares)))[:, None]
    return levels[-1].T, mean(np.moveaxis(squares, 2, 0), recency)[:, 0]


def _slope(x: Array, memory: float) -> Array:
    """By least squares, in which a reading that is `memory` steps old weighs 1/e."""
    time = np.where(np.isnan(x), np.nan, np.arange(1 - x.shape[1], 1))
    weights = np.exp(time / memory)
    time = time - mean(time, weights)
    return ratio(mean(time * (x - x[:, -1:]), weights), mean(time**2, weights))
