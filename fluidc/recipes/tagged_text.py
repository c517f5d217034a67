"""Tagged sentences from CoNLL-U and column files."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fluidc.recipes.text import line_error, read_lines, source_name

CONLLU_COLUMNS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")

_CONLLU_ID = re.compile(r"[0-9]+([-.][0-9]+)?")
_METADATA = re.compile(r"# ?[\w.]+( id)? = ")
_SPACED_FIELD = re.compile(r"[^ \t]+")
_QUOTED = re.compile(r'"([^"]|"")+"')
_HEADING = re.compile(r"(words?|tokens?|form|text) (tags?|labels?|[ux]?pos|ner|chunk)", re.I)


class Sentence(NamedTuple):
    words: list[str]
    tags: list[str]


class _Layout(NamedTuple):
    is_conllu: bool
    width: int


def read_tagged(path: str, column: str = "") -> list[Sentence]:
    """The file's sentences. `column` is the tags' number, from 1, or their name in CoNLL-U."""
    lines = [line.strip(" \t") for line in read_lines(path)]
    layout = _layout_of(lines)
    word_at, tag_at = int(layout.is_conllu), _tag_position(path, layout, column)
    sentences = [Sentence([], [])]
    for number, line in enumerate(lines, 1):
        if _is_boundary(line):
            sentences.append(Sentence([], []))
            continue
        fields = next((split for split in _splits(line) if len(split) == layout.width), None)
        if line.startswith("#") and (
            layout.is_conllu or (not sentences[-1].words and _is_comment(line, fields))
        ):
            continue
        if fields is None:
            raise line_error(path, number, _width_problem(line, layout))
        if layout.is_conllu:
            if not _CONLLU_ID.fullmatch(fields[0]):
                raise line_error(path, number, f"expected a word's number, but got {fields[0]!r}")
            if not fields[0].isdecimal():  # A multiword range or an empty node.
                continue
            if fields[0] == "1":
                sentences.append(Sentence([], []))
        else:
            fields = _unquoted(fields)
            if number == 1 and _HEADING.fullmatch(f"{fields[0]} {fields[-1]}"):
                continue
        if not (tag := fields[tag_at].strip()) or not fields[word_at]:
            raise line_error(path, number, f"the word or its tag is empty in {_excerpt(line)}")
        sentences[-1].words.append(fields[word_at])
        sentences[-1].tags.append(tag)
    if not (sentences := [sentence for sentence in sentences if sentence.words]):
        raise ValueError(f"{source_name(path)}: there are no tagged words")
    return sentences


def _is_boundary(line: str) -> bool:
    return not line.strip() or line.startswith("-DOCSTART-")


def _is_comment(line: str, fields: list[str] | None) -> bool:
    """In a column file `#` may be a word, so a comment must not look like a word and its tag."""
    return bool(_METADATA.match(line)) or (fields is None and len(line.split()) > 1)


def _splits(line: str) -> Iterable[list[str]]:
    """The ways to read a line. Between tabs, a word may have spaces in it."""
    yield _SPACED_FIELD.findall(line)
    yield [field.strip(" ") for field in line.split("\t")]
    yield line.split()


def _unquoted(fields: list[str]) -> list[str]:
    """A spreadsheet quotes every field, or else those that have a quotation mark in them."""
    quotes_all = all(map(_QUOTED.fullmatch, fields))
    return [
        field[1:-1].replace('""', '"')
        if quotes_all or ('""' in field and _QUOTED.fullmatch(field))
        else field
        for field in fields
    ]


def _layout_of(lines: Sequence[str]) -> _Layout:
    """What most lines look like, so that the error points at the odd one."""
    rows = [line for line in lines if not _is_boundary(line) and not line.startswith("#")][:1000]
    widths = Counter(
        width for row in rows for width in dict.fromkeys(map(len, _splits(row))) if width > 1
    )
    width = widths.most_common(1)[0][0] if widths else 2
    numbered = sum(bool(_CONLLU_ID.fullmatch(row.split()[0])) for row in rows)
    is_conllu = 2 * numbered > len(rows) and (
        width == len(CONLLU_COLUMNS) or (width > 2 and rows[0].split()[0] == "1")
    )
    return _Layout(is_conllu, len(CONLLU_COLUMNS) if is_conllu else width)


def _tag_position(path: str, layout: _Layout, column: str) -> int:
    if not column:
        return CONLLU_COLUMNS.index("upos") if layout.is_conllu else layout.width - 1
    names = CONLLU_COLUMNS[2:] if layout.is_conllu else ()
    if column in names:
        return CONLLU_COLUMNS.index(column)
    first = 2 + layout.is_conllu
    if column.isdecimal() and first <= int(column) <= layout.width:
        return int(column) - 1
    choices = ", ".join([*names, f"a number from {first} to {layout.width}"])
    raise ValueError(f"{source_name(path)}: --column is '{column}', but this file takes {choices}")


def _width_problem(line: str, layout: _Layout) -> str:
    found = line.count("\t") + 1 if "\t" in line else len(line.split())
    form = "CoNLL-U" if layout.is_conllu else "a word first, a tag last, tabs or spaces between"
    return f"expected {layout.width} columns ({form}), but got {found} in {_excerpt(line)}"


def _excerpt(line: str) -> str:
    return repr(line if len(line) <= 60 else line[:57] + "...")
