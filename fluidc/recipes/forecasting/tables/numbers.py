"""A column of numbers, with a decimal point or a decimal comma."""

import re
import unicodedata

import numpy as np

from fluidc.recipes.forecasting.tables.cells import Column
from fluidc.recipes.recipe import Array

LARGEST = 1e100
_GAPS = {"", "na", "n/a", "#n/a", "nan", "null", "none"}
_FLAGS = {"true": "1", "yes": "1", "false": "0", "no": "0"}


def _pattern(decimal: str, thousands: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}(?:[{thousands} '\u2019]\d{{3}})+"
    return re.compile(
        rf"[+-]?(?:(?:{grouped}|\d+)(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:e[+-]?\d+)?|nan", re.ASCII
    )


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}
_TO_PYTHON = {".": str.maketrans("", "", ", '\u2019"), ",": str.maketrans(",", ".", ". '\u2019")}


def numbers_in(column: Column, decimal: str | None, usual_decimal: str) -> Array:
    """For each row, with NaN for a gap. One decimal mark must fit the whole column."""
    texts = list(map(_plain, column.texts))
    fits = {
        mark: np.array([bool(pattern.fullmatch(text)) for text in texts])
        for mark, pattern in _PATTERNS.items()
        if decimal in (None, mark)
    }
    marks = [mark for mark, fit in fits.items() if fit.all()]
    if not marks:
        mark = max(fits, key=lambda mark: fits[mark][column.codes].sum())
        raise column.error(
            column.first_row(~fits[mark]),
            f"is not a number such as -1234{mark}5; for a gap, leave the cell empty or write NA",
        )
    if len(marks) > 1:
        # Each mark has three digits after it, or there is none.
        is_doubtful = [
            any(mark in text for mark in marks if mark != usual_decimal) for text in texts
        ]
        if any(is_doubtful):
            raise column.error(
                column.first_row(np.array(is_doubtful)),
                "may have a decimal mark or a mark for thousands; name the decimal mark with "
                "--decimal . or --decimal ,",
            )
    values = np.array([float(text.translate(_TO_PYTHON[marks[0]])) for text in texts])
    if (is_huge := np.abs(values) > LARGEST).any():
        raise column.error(column.first_row(is_huge), f"is beyond the limit of {LARGEST:g}")
    return values[column.codes]


def _plain(text: str) -> str:
    if not text.isascii():
        # Wide digits and narrow spaces become plain ones. A superscript must not become a digit.
        text = "".join(
            each if unicodedata.category(each) == "No" else unicodedata.normalize("NFKC", each)
            for each in text.replace("\u2212", "-")
        )
    text = text.lower()
    return "nan" if text in _GAPS else _FLAGS.get(text, text)
