"""What a forecaster makes of a table: its forecasts, and the scores of a backtest."""

from typing import TYPE_CHECKING, Any

import numpy as np

from fluidc.recipes.forecasting.baseline import FEWEST_READINGS, changes, mean, seasonal_naive
from fluidc.recipes.forecasting.model import Forecaster
from fluidc.recipes.forecasting.panel import Panel
from fluidc.recipes.forecasting.windows import in_batches
from fluidc.recipes.recipe import Array

if TYPE_CHECKING:
    from fluidc.recipes.forecasting.tables.table import Table

BOUNDS = ("_p10", "_p90")


def forecasts(model: Forecaster, table: "Table") -> dict[str, Array]:
    """Columns by name, with a row for each series and step ahead."""
    table.refuse_unknown_future()
    panel, target = table.panel, model.settings["target"]
    low, median, high = model.forecast(panel, panel.ends).reshape(-1, 3).T
    return {
        **{column: np.repeat(names, panel.horizon) for column, names in table.names.items()},
        model.settings["time"]: table.times_at(panel.after(panel.ends)).ravel(),
        target: median,
        target + BOUNDS[0]: low,
        target + BOUNDS[1]: high,
    }


def backtest(model: Forecaster, table: "Table", folds: int) -> dict[str, Any]:
    """Forecast each of the last `folds` horizons of every series from what came before it."""
    panel, season = table.panel, model.design.main_season
    folds = min(folds, int(panel.lengths.max()) // panel.horizon + 1)
    origins = panel.ends[:, None] - panel.horizon * np.arange(1, folds + 1)
    origins = origins[origins - panel.starts[:, None] >= FEWEST_READINGS - 1]
    if not len(origins):
        raise ValueError(
            f"{table.source}: a backtest needs a series of {panel.horizon + FEWEST_READINGS} "
            f"steps, but the longest has {panel.lengths.max()}"
        )
    # Where the step before a horizon is a gap, the forecast starts at an earlier one.
    origins = np.unique(panel.latest_reading(origins))
    origins = origins[~np.isnan(panel.target[panel.after(origins)]).all(1)]
    if not len(origins):
        raise ValueError(f"{table.source}: the last horizons have too many gaps for a backtest")
    truth = panel.target[panel.after(origins)]
    low, median, high = np.moveaxis(model.forecast(panel, origins), -1, 0)
    naive = np.concatenate(
        [
            seasonal_naive(
                panel.history(batch, model.design.context)[..., 0], season, panel.horizon
            )
            for batch in in_batches(origins, model.design, panel.horizon)
        ]
    )
    scales, is_there = _usual_changes(panel, origins, season), ~np.isnan(truth)

    def scores(guesses: Array) -> dict[str, float | None]:
        errors = np.abs(guesses - truth)
        scaled = mean(errors)[scales > 0, 0] / scales[scales > 0]
        mase = float(scaled.mean()) if len(scaled) else None
        return {"mase": mase, "mae": float(errors[is_there].mean())}

    coverage = float(((low <= truth) & (truth <= high))[is_there].mean())
    return {
        "series": len(np.unique(panel.series_at(origins))),
        "readings": int(is_there.sum()),
        "season": season,
        "forecaster": scores(median) | {"coverage": coverage},
        "seasonal_naive": scores(naive),
    }


def _usual_changes(panel: Panel, origins: Array, season: int) -> Array:
    """What MASE divides by: the mean change over a season, in all the series up to each origin."""
    scales, series = np.zeros(len(origins)), panel.series_at(origins)
    numbers, firsts = np.unique(series, return_index=True)
    for number, own in zip(numbers, np.split(np.arange(len(origins)), firsts[1:]), strict=True):
        start = panel.starts[number]
        sizes = np.abs(changes(panel.target[None, start : panel.ends[number] + 1], season)[0])
        totals = np.append(0, np.nancumsum(sizes))
        counts = np.append(0, np.cumsum(~np.isnan(sizes)))
        seen = np.maximum(origins[own] - start + 1 - season, 0)
        scales[own] = totals[seen] / np.maximum(counts[seen], 1)
    return scales
