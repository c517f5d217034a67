"""What the network is given: a series around an *origin*, the last step that it may know."""

from typing import NamedTuple

import numpy as np

from fluidc.recipes.forecasting.baseline import ALTERNATIVES, LEVELS, baseline, mean, ratio
from fluidc.recipes.forecasting.design import Design
from fluidc.recipes.forecasting.panel import Panel
from fluidc.recipes.recipe import Array, Feed

_HARMONICS = (1, 2)
_FEATURES_OF_A_COLUMN = 3
_STEPS_IN_A_BATCH = 32_768


class Windows(NamedTuple):
    """The network's numbers are in units of `scale`, and its forecasts are relative to `center`."""

    feed: Feed
    # [windows, horizon] and [windows, 1]
    center: Array
    scale: Array

    def scaled(self, values: Array) -> Array:
        """[windows, horizon] of readings, in the network's units."""
        return ratio(values - self.center, self.scale)


def in_batches(origins: Array, design: Design, horizon: int) -> list[Array]:
    """Parts whose windows take a bounded amount of memory."""
    size = max(_STEPS_IN_A_BATCH // (design.context + horizon), 1)
    return [origins[start : start + size] for start in range(0, len(origins), size)]


def feature_counts(design: Design, past: int, known: int) -> tuple[int, int]:
    """For a step of the history, and for one of the future."""
    calendar = 2 * len(_HARMONICS) * len(design.cycles)
    return (
        3 + calendar + _FEATURES_OF_A_COLUMN * (past + known),
        5 + ALTERNATIVES + len(LEVELS) - 1 + calendar + _FEATURES_OF_A_COLUMN * known,
    )


def windows_at(
    panel: Panel, origins: Array, design: Design, history: Array | None = None
) -> Windows:
    """`history` takes the place of the panel's own rows."""
    if history is None:
        history = panel.history(origins, design.context)
    x, horizon, read = history[..., 0], panel.horizon, design.steps_read
    known_ahead = panel.future(origins)[..., 1 + panel.past_columns :]
    known = np.concatenate([history[..., 1 + panel.past_columns :], known_ahead], axis=1)
    base = baseline(x, known, design.seasons, design.usual_change)
    center, scale = base.quantiles[..., 1], base.scale
    quantiles = ratio(base.quantiles - center[..., None], scale[..., None])
    alternatives = ratio(base.alternatives, scale[..., None])
    ticks = panel.ticks_at(origins, design.step.size)[:, None]
    calendar = _calendar(ticks + np.arange(1 - read, horizon + 1) * design.step.size, design)
    columns_before, columns_ahead = _columns(history[..., 1:], known_ahead, read)

    before = [
        _squeezed(ratio(x[:, -read:] - base.level, scale)),
        _squeezed(ratio(base.adjusted[:, -read:] - base.level, scale)),
        np.isnan(x[:, -read:]),
    ]
    ahead = [
        np.arange(1, horizon + 1) / horizon,
        _squeezed(ratio(center - base.level, scale)),
        # How far zero is, which tells a rate of growth from an amount.
        _squeezed(ratio(center, scale)) / 3,
        np.isnan(x).mean(1, keepdims=True),
        mean(np.where(np.isnan(x), np.nan, x == 0)),
    ]
    feed = {
        "history": np.dstack([*before, calendar[:, :read], columns_before]),
        "future": np.dstack(
            [
                *np.broadcast_arrays(*ahead),
                _squeezed(alternatives),
                _squeezed(quantiles[..., ::2]),
                calendar[:, read:],
                columns_ahead,
            ]
        ),
        "alternatives": alternatives,
        "baseline": quantiles,
    }
    return Windows({name: array.astype(np.float32) for name, array in feed.items()}, center, scale)


def _squeezed(x: Array) -> Array:
    """Small values as they are, large ones by their logarithm, and gaps as 0."""
    return np.arcsinh(np.where(np.isnan(x), 0, x).astype(np.float32))


def _calendar(ticks: Array, design: Design) -> Array:
    waves = [np.empty((*ticks.shape, 0), np.float32)]
    for cycle in design.cycles:
        angles = (2 * np.pi * design.step.phases(ticks, cycle)).astype(np.float32)
        waves += [wave(harmonic * angles) for harmonic in _HARMONICS for wave in (np.sin, np.cos)]
    return np.dstack(waves)


def _columns(history: Array, known_ahead: Array, read: int) -> tuple[Array, Array]:
    """Each further column against its own mean: by its spread, by its size, and its gaps."""
    known = known_ahead.shape[2]
    past, horizon = history.shape[2] - known, known_ahead.shape[1]
    ahead = np.pad(known_ahead, [(0, 0), (0, 0), (past, 0)], constant_values=np.nan)
    values = np.concatenate([history, ahead], axis=1)
    deviations = values - mean(history)
    spread = np.sqrt(mean(deviations**2))
    size = np.fmax.reduce(np.abs(values), axis=1, keepdims=True)
    shown = deviations[:, -read - horizon :]
    # The floor keeps the rounding errors of a constant column from being magnified.
    by_spread, by_size = ratio(shown, spread + 1e-6 * size), ratio(shown, size)
    features = np.stack([_squeezed(by_spread), _squeezed(by_size), np.isnan(shown)], axis=-1)
    count = len(values)
    return (
        features[:, :read].reshape(count, read, (past + known) * _FEATURES_OF_A_COLUMN),
        features[:, read:, past:].reshape(count, horizon, known * _FEATURES_OF_A_COLUMN),
    )
