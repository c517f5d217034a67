"""What the columns of a tagged file are: how they are separated, named and numbered."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fluidc.recipes.chunks import marks_chunks

CONLLU_COLUMNS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
WORD_NUMBER = re.compile(r"[0-9]{1,18}([-.][0-9]+)?")
WORD_NAME = re.compile(r"words?|tokens?|forms?|text|char(acter)?s?|词|字")
TAG_NAME = re.compile(
    r"(?![bi]-)(.*[ _:-])?((ne|ner|[ux]?pos)?(tag|label)s?|[ux]?pos|ner|chunk|entity|标签|词性)"
)
SAMPLED_LINES = 1000

_SENTENCE_NAME = re.compile(r"sent(ence)?([ _-]?(#|id|idx|no|number))?")
_DECLARATION = re.compile(r"# ?global\.columns ?=(.*)")
_SPACED_FIELD = re.compile(r"[^ \t]+")
_QUOTED = re.compile(r'"([^"]|"")+"')
_LONGEST_TITLE = 10


@dataclass
class Layout:
    # A comma or a semicolon, or nothing for white space.
    separator: str
    width: int
    names: Sequence[str] = ()
    is_conllu: bool = False
    # Whether the first column counts the words.
    is_numbered: bool = False
    sentence_column: int | None = None
    # The lines that a title and a heading take.
    preamble: int = 0

    def fields(self, line: str) -> list[str] | None:
        """None if the line has another number of columns."""
        fields = next((f for f in splits(line, self.separator) if len(f) == self.width), None)
        if fields is None or self.separator or (self.is_conllu and not line.startswith('"')):
            return fields
        return _unquoted(fields)

    def is_boundary(self, line: str) -> bool:
        return not line.replace(self.separator, "").strip() or "-DOCSTART-" in line[:12]


def splits(line: str, separator: str) -> Iterator[list[str]]:
    """The ways to read a line. Between tabs, a word may have spaces in it, or be blank."""
    if separator:
        try:
            fields = [f.strip(" ") for f in next(csv.reader([line], delimiter=separator), [])]
        except csv.Error:
            return
        while fields and not fields[-1]:
            fields.pop()
        yield fields
        if line.startswith(2 * separator):  # The separator as a word, without quotes.
            yield [separator, *fields[2:]]
        return
    yield _SPACED_FIELD.findall(line)
    yield [field.strip(" ") for field in line.strip(" \t").split("\t")]
    yield line.split()
    if line.lstrip(" ").startswith("\t"):
        yield [field.strip(" ") for field in line.rstrip(" \t").split("\t")]
    elif line.startswith("  ") and not line.startswith("   "):
        yield ["", *line.split()]


def _unquoted(fields: list[str]) -> list[str]:
    """A spreadsheet quotes every field, or else those that have a quotation mark in them."""
    quotes_all = all(map(_QUOTED.fullmatch, fields))
    return [
        field[1:-1].replace('""', '"')
        if quotes_all or ('""' in field and _QUOTED.fullmatch(field))
        else field
        for field in fields
    ]


def data_lines(lines: Sequence[str]) -> list[str]:
    """The first lines that are neither blank nor comments."""
    rows = (line for line in lines if line.strip() and not line.lstrip().startswith("#"))
    return list(itertools.islice((row for row in rows if "-DOCSTART-" not in row), SAMPLED_LINES))


def layout_of(lines: Sequence[str]) -> Layout:
    """What most lines look like, so that an error points at the odd one."""
    layout = _separator_and_width(data_lines(lines))
    sample = lines[:SAMPLED_LINES]
    if declared := next(filter(None, map(_DECLARATION.match, sample)), None):
        names = declared[1].lower().split()
        return Layout("", len(names), names, is_conllu=True, is_numbered=names[:1] == ["id"])
    _find_preamble(layout, sample)
    rows = [layout.fields(line) for line in sample[layout.preamble :] if not line.startswith("#")]
    firsts = [row[0] for row in rows if row]
    has_numbers = 2 * sum(bool(WORD_NUMBER.fullmatch(first)) for first in firsts) > len(firsts)
    if has_numbers and layout.width == len(CONLLU_COLUMNS) and not layout.names:
        layout.names, layout.is_conllu, layout.is_numbered = CONLLU_COLUMNS, True, True
    elif has_numbers and layout.width > 2 and layout.sentence_column != 0:
        numbers = [
            int(row[0]) if row and re.fullmatch(r"\d{1,18}", row[0]) else None for row in rows
        ]
        pairs = itertools.pairwise(numbers)
        steps = Counter(b - a for a, b in pairs if a is not None and b is not None)
        if 2 * steps[0] > steps.total():
            layout.sentence_column = 0
        else:
            layout.is_numbered = 2 * steps[1] >= steps.total()
    return layout


def _separator_and_width(rows: list[str]) -> Layout:
    best, most_rows = Layout("", 2), 0
    for separator in ("", ",", ";"):
        widths = Counter(
            width
            for row in rows
            for width in dict.fromkeys(map(len, splits(row, separator)))
            if width > 1
        )
        for width, count in widths.most_common(1):
            is_typed_list = count == most_rows and all(f"{separator} " in row for row in rows)
            if count > most_rows or is_typed_list:
                best, most_rows = Layout(separator, width), count
    return best


def _find_preamble(layout: Layout, lines: Sequence[str]) -> None:
    """Find a heading and whatever is above it, or else a title."""
    filled = [
        (number, line)
        for number, line in enumerate(lines, 1)
        if not layout.is_boundary(line) and not line.startswith("#")
    ]
    rows = [layout.fields(line) for _, line in filled]
    tags = Counter(row[-1] for row in rows if row)
    for (number, _), row in zip(filled[:_LONGEST_TITLE], rows, strict=False):
        names = [field.lower() for field in row or []]
        if any(map(WORD_NAME.fullmatch, names)) and any(map(TAG_NAME.fullmatch, names)):
            is_tagged_word = row is not None and row[-1] == "POS" and tags["POS"] > 1
            if not is_tagged_word:
                layout.names, layout.preamble = names, number
                layout.sentence_column = position_of(_SENTENCE_NAME, names)
                return
        if row and tags[row[-1]] > 1:
            break
    has_tabs = 2 * sum("\t" in line for _, line in filled) > len(filled)
    for (number, line), row in zip(filled[:_LONGEST_TITLE], rows, strict=False):
        words = line.replace(layout.separator or "\t", " ").split()
        if tags[words[-1]] > 1 or len(filled) < 4:
            return
        is_apart = number < len(lines) and layout.is_boundary(lines[number])
        lacks_columns = "\t" not in line.strip() if has_tabs else row is None
        is_title = lacks_columns and (is_apart or len(words) > 1)
        if not is_title and not (row and _is_unlike(row[-1], tags)):
            return
        layout.preamble = number


def _is_unlike(name: str, tags: Counter[str]) -> bool:
    """Whether this is a column's name above chunk tags, or above many tags in capitals."""
    others = [tag for tag in tags if tag != name]
    if tags[name] > 1 or name == name.upper() or marks_chunks([*others, name]):
        return False
    return marks_chunks(others) or (tags.total() > 20 and all(t == t.upper() for t in others))


def position_of(name: re.Pattern[str], names: Sequence[str]) -> int | None:
    return next((place for place, own in enumerate(names) if name.fullmatch(own)), None)
