"""`fluidc predict` and `fluidc evaluate` with a forecaster."""

import csv
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fluidc.recipes.forecasting import results
from fluidc.recipes.forecasting.model import Forecaster
from fluidc.recipes.forecasting.plot import write_plot
from fluidc.recipes.text import print_json

if TYPE_CHECKING:
    from fluidc.recipes.forecasting.tables.table import Table


def read_table(model: Forecaster, data: Any, **options: Any) -> "Table":
    from fluidc.recipes.forecasting.tables.table import Options, Table

    return Table(data, model.settings, Options(**options))


def predict(
    model: Forecaster, path: str, plot: Path | None = None, json: bool = False, **options: Any
) -> None:
    table = read_table(model, path, **options)
    columns, time = results.forecasts(model, table), model.settings["time"]
    if plot is not None:
        write_plot(plot, table, columns, model.settings["target"])
    columns[time] = table.as_text(columns[time])
    if json:
        for row in zip(*(column.tolist() for column in columns.values()), strict=True):
            print_json(dict(zip(columns, row, strict=True)))
        return
    cells = [
        map(_as_text, column) if name in model.settings["series"] else column.tolist()
        for name, column in columns.items()
    ]
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(map(_as_text, columns))
    writer.writerows(zip(*cells, strict=True))


def _as_text(name: str) -> str:
    """A spreadsheet would run a cell that begins with one of these as a formula."""
    return f"'{name}" if name.startswith(("=", "+", "-", "@")) else name


def evaluate(
    model: Forecaster, path: str, folds: int = 1, json: bool = False, **options: Any
) -> None:
    table = read_table(model, path, **options)
    scores = results.backtest(model, table, folds)
    print(table.summary, file=sys.stderr if json else sys.stdout)
    if json:
        print_json(scores)
        return
    print(
        f"{scores['readings']:,} readings of {scores['series']:,} series, forecast up to "
        f"{table.panel.horizon} steps ahead; the season is {scores['season']}"
    )
    print(f"{'':14} {'MASE':>8} {'MAE':>12} {'in the 80% band':>16}")
    for method in ("forecaster", "seasonal_naive"):
        own = scores[method]
        mase = "-" if own["mase"] is None else f"{own['mase']:.3f}"
        coverage = f" {own['coverage']:16.1%}" if "coverage" in own else ""
        print(f"{method.replace('_', ' '):14} {mase:>8} {own['mae']:12.5g}{coverage}")
