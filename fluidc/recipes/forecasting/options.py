"""The forecaster's options on the command line."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fluidc.recipes.forecasting.design import LONGEST_HORIZON, LONGEST_SEASON

DECIMAL_MARKS, GAPS = (".", ","), ("missing", "zero")
# The options that say how a table is written.
READING = ("date_format", "decimal", "gaps")

# From a type and its limits to what parses an option's value.
Number = Callable[..., Callable[[str], Any]]


def add_to_training(parser: argparse.ArgumentParser, number: Number) -> None:
    parser.add_argument(
        "table", nargs="?", metavar="TABLE", help="a CSV file (default: made-up daily sales)"
    )
    parser.add_argument("--time", metavar="C", help="the column of dates, or of step numbers")
    parser.add_argument("--target", metavar="C", help="the column to forecast")
    for option, content in (
        ("--series", "the columns that name the series (default: there is one series)"),
        ("--past", "further columns, which are known only up to the last reading"),
        ("--known", "further columns, which are known for the horizon too"),
    ):
        parser.add_argument(option, nargs="+", action="extend", metavar="C", help=content)
    parser.add_argument(
        "--horizon",
        type=number(int, 1, LONGEST_HORIZON),
        metavar="N",
        help="steps to forecast (default: a day, a week or a year, by the step)",
    )
    parser.add_argument(
        "--season",
        type=number(int, 1, LONGEST_SEASON),
        nargs="+",
        action="extend",
        metavar="N",
        help="steps in each season, or 1 for none (default: by the data)",
    )
    _add_reading(parser)


def add_to_uses(
    predict: argparse.ArgumentParser, evaluate: argparse.ArgumentParser, number: Number
) -> None:
    group = predict.add_argument_group("for a forecaster")
    group.add_argument("--plot", type=Path, metavar="IMAGE", help="draw to a .png, .svg or .pdf")
    _add_reading(group)
    group = evaluate.add_argument_group("for a forecaster")
    group.add_argument(
        "--folds", type=number(int, 1), metavar="N", help="horizons to backtest (default: 1)"
    )
    _add_reading(group)


def _add_reading(parser: Any) -> None:
    parser.add_argument(
        "--date-format", metavar="F", help="such as %%d/%%m/%%Y (default: by content)"
    )
    parser.add_argument(
        "--decimal", choices=DECIMAL_MARKS, metavar="MARK", help=". or , (default: by content)"
    )
    parser.add_argument("--gaps", choices=GAPS, help="what a time without a reading stands for")
