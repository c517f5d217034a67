"""Which series each row belongs to."""

import re
import unicodedata
from collections import defaultdict

import numpy as np

from fluidc.recipes.forecasting.tables.cells import Column, folded
from fluidc.recipes.recipe import Array
from fluidc.recipes.text import excerpt


def series_of(columns: list[Column], rows: int) -> Array:
    """A number for each row, from 0 in the order of the names."""
    series = np.zeros(rows, np.int64)
    for column in columns:
        if (is_empty := column.texts == "").any():
            raise column.error(column.first_row(is_empty), "is empty, but must name a series")
        if (is_garbled := column.texts.map(_has_control_codes)).any():
            raise column.error(column.first_row(is_garbled), "has a control character")
        ranks = np.argsort(np.argsort(column.texts.to_numpy()))
        series = np.unique(series * len(ranks) + ranks[column.codes], return_inverse=True)[1]
    return series


def _has_control_codes(name: str) -> bool:
    return any(unicodedata.category(each) == "Cc" and not each.isspace() for each in name)


def refuse_misspellings(column: Column, times: Array) -> None:
    """Names that look alike and never share a time are probably one series."""
    alike = defaultdict(list)
    for code, name in enumerate(column.texts):
        alike[re.sub(r"\s+", " ", folded(name)).rstrip(".")].append(code)
    groups = [codes for codes in alike.values() if len(codes) > 1]
    if not groups:
        return
    order = np.argsort(column.codes, kind="stable")
    rows = np.split(order, np.cumsum(np.bincount(column.codes))[:-1])
    for codes in groups:
        usual, *others = sorted(codes, key=lambda code: -len(rows[code]))
        for code in others:
            if not np.isin(times[rows[code]], times[rows[usual]]).any():
                raise column.error(
                    rows[code][0],
                    f"looks like {excerpt(column.texts[usual])}; spell one series one way, or give "
                    "two series names that differ more",
                )
