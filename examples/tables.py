"""Reading the CSV files of classify.py, as spreadsheets save them."""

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


def has_all(line, required):
    cells = {cell.strip().strip('"').casefold() for cell in re.split("[,;\t]", line)}
    return bool(line.strip()) and all(name.casefold() in cells for name in required)


def rows_of(path, lines, required, skipped):
    headings = [heading.strip() for heading in next(lines, [])]
    spelling = {name.casefold(): name for name in required if name not in headings}
    headings = [spelling.get(heading.casefold(), heading) for heading in headings]
    hint = f"the headings are {headings}"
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
                f"{path}:{skipped + lines.line_num}: expected {len(headings)} cells, "
                f"but got {len(cells)}; {hint}"
            )
        rows.append(dict(zip(headings, cells, strict=True)))
    return rows


def read_table(path, required=(), encoding="utf-8-sig"):
    """The rows under a line of headings, as dicts. Commas, semicolons or tabs part the cells.

    The `required` headings may be in another case.
    """
    try:
        text = Path(path).read_bytes().decode(encoding)
        # A title may come before the headings.
        first_lines = text.splitlines(keepends=True)[:10]
        skipped = next((n for n, line in enumerate(first_lines) if has_all(line, required)), 0)
        text = text[len("".join(first_lines[:skipped])) :]
        delimiter = max(",;\t", key="".join(first_lines[skipped:][:1]).count)
        # Between tabs, quotes that no spreadsheet would have written are part of the text.
        is_plain = delimiter == "\t" and '"' in QUOTED_CELL.sub("", text)
        quoting = csv.QUOTE_NONE if is_plain else csv.QUOTE_MINIMAL
        lines = csv.reader(
            io.StringIO(text, newline=""), delimiter=delimiter, quoting=quoting, strict=True
        )
        return rows_of(path, lines, required, skipped)
    except UnicodeError:
        raise SystemExit(f"{path}: save it as UTF-8, or name its --encoding, as utf-16") from None
    except (OSError, LookupError, csv.Error) as error:
        raise SystemExit(f"{path}: {error}") from None
