"""The named columns of a CSV file or a DataFrame, as text."""

import csv
import io
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fluidc.recipes.recipe import Array
from fluidc.recipes.text import arriving_lines, excerpt, line_error, source_name

MOST_ROWS = 20_000_000
LONGEST_LINE = 100_000
_SEPARATORS = ",;\t|"
_LINES_SEARCHED = 100


@dataclass
class Column:
    """Each distinct text is kept once, and is parsed once."""

    name: str
    texts: pd.Series
    # For each row: its place in `texts`, and its line in the file or place in the DataFrame.
    codes: Array
    lines: Array
    source: str

    def text(self, row: int) -> str:
        return str(self.texts[self.codes[row]])

    def error(self, row: int, problem: str) -> ValueError:
        cell = f"{excerpt(self.text(row))} in the column {excerpt(self.name)}"
        return line_error(self.source, self.lines[row], f"{cell} {problem}")

    def first_row(self, is_chosen: Array | pd.Series) -> int:
        """The first that has one of the chosen `texts`."""
        return int(np.argmax(np.asarray(is_chosen)[self.codes]))

    def only(self, is_kept: Array) -> "Column":
        codes, used = pd.factorize(self.codes[is_kept])
        texts = self.texts[used].reset_index(drop=True)
        return Column(self.name, texts, codes, self.lines[is_kept], self.source)


@dataclass
class Cells:
    columns: list[Column]
    # What the decimal mark is taken to be where the numbers would fit either.
    usual_decimal: str


def folded(name: object) -> str:
    return unicodedata.normalize("NFKC", str(name)).strip().casefold()


def read_file(path: str, names: Sequence[str], encoding: str | None) -> Cells:
    """The header is the first line that has all the names. What is above it is a title."""
    text, count = io.BytesIO(), 0
    first_lines: list[str] = []
    for lines in arriving_lines(path, encoding, LONGEST_LINE):
        first_lines += lines[: _LINES_SEARCHED - len(first_lines)]
        text.write("\n".join([*lines, ""]).encode())
        if (count := count + len(lines)) > MOST_ROWS:
            raise ValueError(f"{source_name(path)}: a table may have {MOST_ROWS:,} rows")
    above, separator, places = _header(path, first_lines, names)
    text.seek(sum(len(line.encode()) + 1 for line in first_lines[:above]))
    try:
        frame = pd.read_csv(
            text,
            sep=separator,
            header=None,
            dtype=object,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
            # In pieces, pandas overlooks a row with too many cells at the start of each.
            low_memory=False,
        )
    except pd.errors.ParserError as error:
        raise _unreadable(path, above, separator, str(error)) from None
    columns = _columns([frame.iloc[1:, place] for place in places], names, above + 2, path)
    return Cells(columns, "." if separator == "," else "")


def read_frame(frame: pd.DataFrame, names: Sequence[str]) -> Cells:
    """A row's line is its place from 0."""
    return Cells(_columns(named_columns(frame, names), names, 0, "the DataFrame"), ".")


def named_columns(frame: pd.DataFrame, names: Sequence[str]) -> list[pd.Series]:
    """The levels of the index count too."""
    if not set(map(folded, names)) <= set(map(folded, frame.columns)):
        frame = frame.reset_index(allow_duplicates=True)
    places = _places("the DataFrame", list(frame.columns), names)
    return [frame.iloc[:, place] for place in places]


def _header(path: str, lines: list[str], names: Sequence[str]) -> tuple[int, str, list[int]]:
    """The lines above the header, its separator, and the places of the named columns."""
    if not any(map(str.strip, lines)):
        raise ValueError(f"{source_name(path)}: expected a table, but it is empty")
    wanted = set(map(folded, names))
    candidates = [
        (number, separator, next(csv.reader([line], delimiter=separator, skipinitialspace=True)))
        for number, line in enumerate(lines)
        for separator in _SEPARATORS
    ]

    def fit(candidate: tuple[int, str, list[str]]) -> tuple[int, bool]:
        headings = set(map(folded, candidate[2])) - {""}
        return len(wanted & headings), len(headings) > 1

    number, separator, headings = max(candidates, key=fit)
    return number, separator, _places(f"{source_name(path)}:{number + 1}", headings, names)


def _places(where: str, headings: list[str], names: Sequence[str]) -> list[int]:
    places = []
    for name in names:
        found = [place for place, heading in enumerate(headings) if heading == name]
        found = found or [
            n for n, heading in enumerate(headings) if folded(heading) == folded(name)
        ]
        if not found:
            listed = ", ".join(excerpt(str(heading)) for heading in headings[:12])
            raise ValueError(
                f"{where}: expected a column {excerpt(name)}, but the header has {listed}"
                f"{', ...' if len(headings) > 12 else ''}"
            )
        if len(found) > 1:
            raise ValueError(f"{where}: {len(found)} columns are called {excerpt(name)}")
        places.append(found[0])
    return places


def _unreadable(path: str, above: int, separator: str, message: str) -> ValueError:
    if found := re.search(r"Expected (\d+) fields in line (\d+), saw (\d+)", message):
        expected, line, seen = map(int, found.groups())
        problem = f"the header has {expected} cells, but this row has {seen}"
        return line_error(path, above + line, f"{problem}; a cell with {separator!r} needs quotes")
    if found := re.search(r"EOF inside string starting at row (\d+)", message):
        return line_error(path, above + int(found[1]) + 1, "a quote is opened and never closed")
    return ValueError(f"{source_name(path)}: {message}")


def _columns(
    given: list[pd.Series], names: Sequence[str], first_line: int, source: str
) -> list[Column]:
    """Without the rows in which all of them are empty."""
    columns, lines = [], np.arange(len(given[0])) + first_line
    for name, cells in zip(names, given, strict=True):
        codes, values = pd.factorize(cells)
        texts = [unicodedata.normalize("NFC", str(value)).strip() for value in values]
        # A DataFrame's missing values have the code -1.
        merged, distinct = pd.factorize(np.array([*texts, ""], object))
        columns.append(
            Column(name, pd.Series(distinct, dtype=object), merged[codes], lines, source)
        )
    is_filled = np.any([(each.texts != "").to_numpy()[each.codes] for each in columns], axis=0)
    if not is_filled.any():
        raise ValueError(f"{source_name(source)}: there are no rows below the header")
    return [column.only(is_filled) for column in columns]
