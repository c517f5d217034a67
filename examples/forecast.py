"""Forecast the next row of several series with a GRU, and stream it, beside naive forecasts.

    pip install vega_datasets
    python examples/forecast.py [SERIES.csv --season ROWS]

The default data are Seattle's daily weather from 2012 to 2015, from NOAA, in the public domain.
"""

import argparse
import math
import re

import numpy as np
from tables import packaged_file, read_table

import fluidc as fluid
from fluidc import layers

WINDOW = 32
DATE = re.compile(r"\d{4}[-/]\d\d[-/]\d\d")


def number(cell):
    try:
        return float(cell)
    except ValueError:
        return math.nan


def read_series(path, names):
    """The columns' names and values. By default, those are taken that mostly hold numbers."""
    rows = read_table(path, names or ())
    if not rows:
        raise SystemExit(f"{path}: expected a line of headings and then rows, but found no rows")
    for name, first in rows[0].items():
        if DATE.match(first) and DATE.match(last := rows[-1][name]) and first > last:
            raise SystemExit(f"{path}: expected the oldest row first, but '{name}' falls")
    # A column without a heading numbers the rows.
    headings = list(filter(None, rows[0]))
    names = names or [n for n in headings if np.isfinite([number(r[n]) for r in rows]).mean() > 0.5]
    if not names:
        raise SystemExit(
            f"{path}: expected numbers with a decimal point, such as 1.5, under a first line of "
            f"headings, but the first row is {rows[0]}"
        )
    if others := [f"{name} ({rows[0][name]!r})" for name in headings if name not in names]:
        print(f"left out: {', '.join(others)}")
    series = np.array([[number(row[name]) for name in names] for row in rows])
    if len(gaps := np.argwhere(~np.isfinite(series))):
        row, name = gaps[0][0], names[gaps[0][1]]
        raise SystemExit(
            f"{path}: expected a number in row {row + 1} of '{name}', but got {rows[row][name]!r}"
        )
    return names, series


def windows(series):
    """A reader of batches of (rows, the rows one step later)."""
    starts = range(len(series) - WINDOW)
    samples = [(series[i : i + WINDOW], series[i + 1 : i + WINDOW + 1]) for i in starts]
    return fluid.io.batch(fluid.io.shuffle(lambda: samples, len(samples)), 32)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", nargs="?", help="a CSV file with headings, oldest row first")
    parser.add_argument("--columns", nargs="+", help="the series; by default all of numbers")
    parser.add_argument("--season", type=int, default=365, help="the rows in a season")
    parser.add_argument("--epochs", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    fluid.seed_everything(args.seed)

    path = args.file or packaged_file("vega_datasets", "vega_datasets/_data/seattle-weather.csv")
    names, series = read_series(path, args.columns)
    # The parts follow each other in time, so nothing is learnt from the future.
    valid_start, test_start = int(0.6 * len(series)), int(0.75 * len(series))
    if test_start - valid_start <= WINDOW:
        parser.error(f"expected at least {7 * WINDOW} rows, but got {len(series)}")
    if not 1 <= args.season <= test_start:
        parser.error(f"--season must be from 1 to {test_start}, but is {args.season}")
    center, spread = series[:valid_start].mean(0), series[:valid_start].std(0)
    spread[spread == 0] = 1
    scaled = ((series - center) / spread).astype("float32")

    rows = fluid.data("rows", [-1, -1, len(names)])
    following = fluid.data("following", [-1, -1, len(names)])
    hidden, _ = layers.rnn(layers.GRUCell(32), rows)
    forecast = layers.fc([hidden, rows], len(names), num_flatten_dims=2)
    loss = layers.abs(forecast - following).mean()

    trainer = fluid.Trainer(loss, fluid.optimizer.Adam(0.005), [rows, following])
    train, valid = windows(scaled[:valid_start]), windows(scaled[valid_start:test_start])
    trainer.fit(train, args.epochs, valid=valid, patience=5)

    # Rows arrive one at a time, and the stream carries the GRU's state between them.
    stream = fluid.Stream(trainer.test_program, [forecast])
    streamed = np.concatenate([stream.step({"rows": row[None]})[0] for row in scaled[:-1]])
    forecasts = {
        "GRU, streamed": streamed[test_start - 1 :] * spread + center,
        "seasonal naive": series[test_start - args.season : -args.season],
        "previous row": series[test_start - 1 : -1],
    }
    print(f"mean absolute error on the last {len(series) - test_start} rows")
    for method, values in forecasts.items():
        errors = np.abs(values - series[test_start:]).mean(0)
        listed = (f"{name} {error:.2f}" for name, error in zip(names, errors, strict=True))
        print(f"  {method}: {', '.join(listed)}")


if __name__ == "__main__":
    main()
