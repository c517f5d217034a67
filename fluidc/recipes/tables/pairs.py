"""Lines of `word/TAG` pairs."""

import itertools
import re
from collections.abc import Sequence

from fluidc.recipes.tables.cells import SPACED_FIELD
from fluidc.recipes.tables.layouts import data_lines, most
from fluidc.recipes.tables.table import Row, Table
from fluidc.recipes.text import excerpt, line_error

_PAIR_MARKS = "/_|#\\"
_ENDS_IN_ROLE = re.compile(r".+_[BIESLUMW]")
# The People's Daily corpus numbers its lines, and brackets compounds: [word/tag word/tag]tag.
_LINE_ID = re.compile(r"[0-9]{8}-[0-9]{2}-[0-9]{3}-[0-9]{3}/m")
_COMPOUND_END = re.compile(r"(.+/\w+)\]/?\w+")


def pair_mark(lines: Sequence[str]) -> str:
    """What joins words to tags, if nearly everything in these lines is such a pair."""
    rows = data_lines(lines)
    items = [item for row in rows for item in row.split()]
    # The cells of a table may have the mark too.
    if most(["," in item[1:-1] or ";" in item[1:-1] for item in items]):
        return ""
    if len({len(row.split()) for row in rows}) == 1 and all("\t" in row.strip() for row in rows):
        return ""
    for mark in _PAIR_MARKS:
        if sum(mark in item[1:-1] for item in items) > 0.8 * len(items):
            return mark
    return ""


def pair_width(lines: Sequence[str], mark: str) -> int:
    """2, or more if nearly every word has several tags, as in `word|POS|NER`."""
    counts = sorted(item[1:].count(mark) for row in data_lines(lines) for item in row.split())
    return 1 + max(counts[len(counts) // 20], 1) if len(counts) > 2 else 2


def read_pairs(table: Table) -> None:
    """Give the table its sentences, with a row for each word."""
    path, lines, mark, width = table.path, table.lines, table.mark, table.layout.width
    # With one pair on each line, blank lines end the sentences.
    is_vertical = all(len(line.split()) == 1 for line in data_lines(lines))
    sentences: list[list[Row]] = [[]]
    for number, line in enumerate(lines, 1):
        if not is_vertical or not line.strip():
            sentences.append([])
        if line.startswith("# ") or not line.strip() or number <= table.layout.preamble:
            continue
        for item in _without_compounds(_items(line, mark)):
            # The last character belongs to the tag, even if it is the mark.
            *fields, tag = item[:-1].rsplit(mark, width - 1)
            tag += item[-1]
            if len(fields) != width - 1 or (tag != mark and tag.endswith(mark)):
                expected = "word" + f"{mark}TAG" * (width - 1)
                raise line_error(path, number, f"expected {expected}, but got {excerpt(item)}")
            sentences[-1].append(Row(number, [*fields, tag]))
    if mark == "_" and width == 2:
        _move_roles_to_tags(list(itertools.chain(*sentences)))
    table.sentences = [rows for rows in sentences if rows]


def _move_roles_to_tags(rows: list[Row]) -> None:
    """In `Ada_B_PER left_O`, the last mark is inside the tag."""
    in_chunks = [row.cells for row in rows if row.cells[1] != "O"]
    if all(_ENDS_IN_ROLE.fullmatch(word) for word, _ in in_chunks):
        for fields in in_chunks:
            word, _, role = fields[0].rpartition("_")
            fields[:] = word, f"{role}_{fields[1]}"


def _items(line: str, mark: str) -> list[str]:
    items: list[str] = []
    for field in SPACED_FIELD.findall(line):
        # A no-break or ideographic space may be between pairs, or inside a word.
        pieces = field.split()
        items += pieces if all(mark in piece for piece in pieces) else [field]
    return items[1:] if items and _LINE_ID.fullmatch(items[0]) else items


def _without_compounds(items: list[str]) -> list[str]:
    plain, opened = list(items), []
    for place, item in enumerate(items):
        if item.startswith("[") and not item.startswith("[/"):
            opened.append(place)
        if opened and (end := _COMPOUND_END.fullmatch(item)):
            plain[place] = end[1]
            start = opened.pop()
            plain[start] = plain[start][1:]
    return plain
