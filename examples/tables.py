"""Reading the CSV files of the examples, as spreadsheets save them."""

import codecs
import csv
import importlib.metadata
import io
import re
from pathlib import Path

QUOTED_CELL = re.compile(r'(?<![^\t\n])"(?:[^"]|"")*"(?![^\t\r\n])')


def packaged_file(package, name):
    """A data file of an installed package, found without importing that."""
    try:
        return Path(importlib.metadata.distribution(package).locate_file(name))
    except importlib.metadata.PackageNotFoundError:
        raise SystemExit(f"give a CSV file, or run: pip install {package}") from None


def rows_of(path, lines, required):
    headings = [heading.strip() for heading in next(lines, [])]
    spelling = {name.casefold(): name for name in required if name not in headings}
    headings = [spelling.get(heading.casefold(), heading) for heading in headings]
    hint = f"the first line must hold the headings, and has {headings}"
    if missing := [name for name in required if name not in headings]:
        raise SystemExit(f"{path}: expected a column '{missing[0]}'; {hint}")
    if repeated := [name for name in headings if name and headings.count(name) > 1]:
        raise SystemExit(f"{path}: '{repeated[0]}' heads two columns; {hint}")
    rows = []
    for line in lines:
        if not any(cells := [cell.strip() for cell in line]):
            continue
        if len(cells) != len(headings):
            raise SystemExit(
                f"{path}:{lines.line_num}: expected {len(headings)} cells, "
                f"but got {len(cells)}; {hint}"
            )
        rows.append(dict(zip(headings, cells, strict=True)))
    if rows and rows[-1][headings[0]].casefold() in ("total", "sum"):
        print(f"skipped the last row, which is a {rows.pop()[headings[0]]}")
    return rows


def read_table(path, required=()):
    """The rows under a line of headings, as dicts. Commas, semicolons or tabs part the cells.

    The `required` headings may be in another case.
    """
    try:
        data = Path(path).read_bytes()
        is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if is_wide else "utf-8-sig").lstrip("\r\n")
        delimiter = max(",;\t", key=text.partition("\n")[0].count)
        # Between tabs, quotes that no spreadsheet would have written are part of the text.
        is_plain = delimiter == "\t" and '"' in QUOTED_CELL.sub("", text)
        quoting = csv.QUOTE_NONE if is_plain else csv.QUOTE_MINIMAL
        lines = csv.reader(
            io.StringIO(text, newline=""), delimiter=delimiter, quoting=quoting, strict=True
        )
        return rows_of(path, lines, required)
    except UnicodeDecodeError:
        raise SystemExit(f"{path}: expected text in UTF-8; save it as 'CSV UTF-8'") from None
    except (OSError, csv.Error) as error:
        raise SystemExit(f"{path}: {error}") from None
