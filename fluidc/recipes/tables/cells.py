"""Cutting a line into cells."""

import csv
import re
from collections.abc import Iterator

SPACED_FIELD = re.compile(r"[^ \t]+")

_QUOTED = re.compile(r'"([^"]|"")+"')


def is_csv(separator: str) -> bool:
    return separator not in ("\t", " ")


def readings(line: str, separator: str) -> Iterator[list[str]]:
    """The ways to cut a line, the likeliest first. Typed files mix tabs and spaces."""
    if is_csv(separator):
        yield from _csv_readings(line, separator)
        return
    if separator == "\t":
        yield _stripped(line.split("\t"))
        yield _stripped(line.rstrip(" \t").split("\t"))
    yield SPACED_FIELD.findall(line)
    yield _stripped(line.strip(" \t").split("\t"))
    yield line.split()
    # The word may be blank.
    if line.startswith(("\t", " \t", "  ")) and not line.startswith("   "):
        yield ["", *line.split()]


def _stripped(cells: list[str]) -> list[str]:
    return [cell.strip(" ") for cell in cells]


def _csv_readings(line: str, separator: str) -> Iterator[list[str]]:
    try:
        reader = csv.reader([line], delimiter=separator, skipinitialspace=True, strict=True)
        cells = _stripped(next(reader, []))
    except csv.Error:
        # It was typed, and a quotation mark is a word like any other.
        cells = _stripped(line.split(separator))
    filled = max((place for place, cell in enumerate(cells, 1) if cell), default=0)
    yield cells[:filled]
    yield cells
    # So is the separator.
    if line.startswith(2 * separator):
        yield [separator, *(cells[2:filled] or [line[2:]])]


def unquoted(cells: list[str]) -> list[str]:
    """A spreadsheet quotes every cell, or else those with a quotation mark or a comma in them."""
    quotes_all = all(len(cell) > 2 and cell[0] == cell[-1] == '"' for cell in cells if cell)
    return [
        cell[1:-1].replace('\\"', '"').replace('""', '"')
        if quotes_all or (('""' in cell or "," in cell) and _QUOTED.fullmatch(cell))
        else cell
        for cell in cells
    ]
