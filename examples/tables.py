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


def read_table(path, required=()):
    """The rows under a line of headings, as dicts. Commas, semicolons or tabs part the cells."""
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
        headings = [heading.strip() for heading in next(lines, [])]
        if missing := [name for name in required if name not in headings]:
            raise SystemExit(f"{path}: expected a column '{missing[0]}', but found {headings}")
        rows = []
        for cells in filter(any, lines):
            if len(cells) != len(headings):
                raise SystemExit(
                    f"{path}:{lines.line_num}: expected {len(headings)} cells, but got {len(cells)}"
                )
            rows.append(dict(zip(headings, map(str.strip, cells), strict=True)))
        return rows
    except UnicodeDecodeError:
        raise SystemExit(f"{path}: expected text in UTF-8; save it as 'CSV UTF-8'") from None
    except (OSError, csv.Error) as error:
        raise SystemExit(f"{path}: {error}") from None
