"""Dividing a panel into windows to train on, and a held-out end of each series."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from fluidc.recipes.forecasting.baseline import FEWEST_READINGS
from fluidc.recipes.forecasting.calibration import HeldOut, trust_in, widening_of
from fluidc.recipes.forecasting.design import Design
from fluidc.recipes.forecasting.model import Forecaster
from fluidc.recipes.forecasting.panel import Panel
from fluidc.recipes.forecasting.windows import Windows, in_batches, windows_at
from fluidc.recipes.recipe import Array, Batch, Feed, own_share

_FORECASTS_SCORED = 60_000


class Lessons:
    def __init__(self, panel: Panel, design: Design) -> None:
        self._panel, self._design, horizon = panel, design, panel.horizon
        # Few series give more than a horizon each, since the band is measured on these.
        wanted = max(horizon, math.ceil(max(400, 30 * horizon) / len(panel.starts)))
        held_out = np.minimum(wanted, panel.lengths // 4)
        # For each series, the last position that training sees.
        self._cuts = panel.latest_reading(panel.ends - held_out)

        readings = panel.readings
        series = panel.series_at(readings)
        cuts = self._cuts[series]
        earlier = np.arange(len(readings)) - np.searchsorted(readings, panel.starts)[series]
        trained = np.bincount(series[readings <= cuts], minlength=len(panel.starts))
        self.readings_trained = int(trained.sum())
        self.readings_held_out = len(readings) - self.readings_trained
        # An origin has a history like those that forecasts start from, and a reading ahead.
        least_history = np.minimum(design.context, trained // 2).clip(FEWEST_READINGS * 2) // 2
        is_origin = earlier + 1 >= least_history[series]
        is_origin &= np.diff(readings, append=np.inf) <= horizon
        is_origin &= readings < panel.ends[series]

        self.origins = readings[is_trained := is_origin & (readings < cuts)]
        own = series[is_trained]
        # Long series count for more than short ones, but not in full. So do later windows.
        chances = np.exp(2 * earlier[is_trained] / trained[own]) / np.sqrt(np.bincount(own)[own])
        self._chances = np.cumsum(chances)
        # The steps ahead of which training has an example.
        self._reach = int(np.max(self._cuts[own] - self.origins, initial=0))

        judged = readings[is_origin & (readings + horizon > cuts)]
        most = max(_FORECASTS_SCORED // horizon, 100)
        self._judged = np.sort(np.random.default_rng(0).permutation(judged)[:most])

    def draw(self, count: int, random: np.random.Generator) -> Array:
        draws = random.random(count) * self._chances[-1]
        return self.origins[np.searchsorted(self._chances, draws)]

    def batch(self, origins: Array, random: np.random.Generator) -> Batch:
        # A rank without a share takes a window that counts for nothing.
        has_share = len(own := own_share(origins)) > 0
        origins = own if has_share else origins[:1]
        history = self._panel.history(origins, self._design.context)
        _lose_some(history, random)
        windows = windows_at(self._panel, origins, self._design, history)
        targets, is_scored = self._targets(origins, windows)
        is_scored &= ~self._is_held_out(origins) & has_share
        feed = windows.feed | {
            "targets": np.where(is_scored, targets, 0)[..., None].astype(np.float32),
            "is_scored": is_scored[..., None].astype(np.float32),
        }
        return Batch(feed, max(int(is_scored.sum()), int(has_share)))

    def _targets(self, origins: Array, windows: Windows) -> tuple[Array, Array]:
        """In the network's units, and where there are any. No outlier outweighs all the rest."""
        limit = 20 + self._panel.horizon
        targets = windows.scaled(self._panel.future(origins)[..., 0]).clip(-limit, limit)
        return targets, ~np.isnan(targets) & (windows.scale > 0)

    def _is_held_out(self, origins: Array) -> Array:
        return self._panel.after(origins) > self._cuts[self._panel.series_at(origins), None]

    @cached_property
    def _examination(self) -> tuple[list[Feed], Array, HeldOut]:
        """The feeds, the steps of their forecasts that count, and what those are held against."""
        feeds, parts = [], []
        for origins in in_batches(self._judged, self._design, self._panel.horizon):
            windows = windows_at(self._panel, origins, self._design)
            targets, is_scored = self._targets(origins, windows)
            floor = windows.scaled(np.zeros_like(targets))
            if not self._design.is_never_negative:
                floor[:] = -np.inf
            is_scored &= self._is_held_out(origins)
            feeds.append(windows.feed)
            positions = self._panel.after(origins)
            parts.append((is_scored, targets, positions, floor, windows.feed["baseline"]))
        is_scored, targets, positions, floor, baseline = map(_as_rows, zip(*parts, strict=True))
        rows = np.flatnonzero(is_scored)
        rows = rows[np.argsort(positions[rows], kind="stable")]
        return feeds, rows, HeldOut(targets[rows], positions[rows], floor[rows], baseline[rows])

    def calibrate(self, model: Forecaster) -> dict[str, float]:
        """Set the model's trust and widening by the held-out readings, and score it on them."""
        horizon = self._panel.horizon
        if not len(self._judged) or not len(self._examination[1]):
            return {"valid_loss": 0.0, "baseline_loss": 0.0, "trust": 0.0, "widening": 1.0}
        feeds, rows, held_out = self._examination
        network = _as_rows([model.infer(feed, [model.own_quantiles])[0] for feed in feeds])[rows]
        trust = trust_in(network, held_out, self.readings_trained / horizon)
        by_step = trust * (np.arange(horizon) < self._reach)
        blend = held_out.blend(network, by_step[rows % horizon, None])
        widening = widening_of(blend, held_out, horizon)
        model.set_calibration(by_step, widening)
        return {
            "valid_loss": float(held_out.pinball(blend).mean()),
            "baseline_loss": float(held_out.pinball(held_out.baseline).mean()),
            "trust": trust,
            "widening": widening,
        }


def _as_rows(batches: Sequence[Array]) -> Array:
    """From batches of [windows, horizon, ...] to a row for each step of each window."""
    return np.concatenate(batches).reshape(-1, *batches[0].shape[2:])


def _lose_some(history: Array, random: np.random.Generator) -> None:
    """Cut a few histories short, and make gaps in a few. Later tables may have either."""
    count, steps, _ = history.shape
    kept = np.exp(random.uniform(0, np.log(steps), (count, 1)))
    is_lost = (random.random((count, 1)) < 0.1) & (np.arange(steps)[::-1] >= kept)
    with_gaps = np.flatnonzero(random.random(count) < 0.05)
    is_lost[with_gaps, :-1] |= random.random((len(with_gaps), steps - 1)) < 0.15
    history[is_lost] = np.nan
