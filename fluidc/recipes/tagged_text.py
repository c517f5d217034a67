"""Tagged sentences from CoNLL-U, columns and word/TAG lines."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fluidc.recipes.chunks import marks_chunks
from fluidc.recipes.columns import (
    SAMPLED_LINES,
    TAG_NAME,
    WORD_NAME,
    WORD_NUMBER,
    Layout,
    data_lines,
    layout_of,
    position_of,
    splits,
)
from fluidc.recipes.text import line_error, read_lines, source_name

LONGEST_LINE = 1_000_000
BLANK_WORD = " "
METADATA = re.compile(r"# ?[\w.]+( id)? = ")

_PAIR_MARKS = "/_|"
_PAIR = re.compile(r"[^ \t]+")


class Sentence(NamedTuple):
    words: list[str]
    tags: list[str]


class TaggedFile(NamedTuple):
    sentences: list[Sentence]
    # What was understood, for the user to check.
    description: str
    # The name of the tags' column, if it has one.
    column: str = ""


class Row(NamedTuple):
    line_number: int
    fields: list[str]


def read_tagged(path: str, column: str = "", word_column: str = "") -> list[Sentence]:
    """The file's sentences. A column is given by its number, from 1, or by its name."""
    return read_tagged_file(path, column, word_column).sentences


def read_tagged_file(path: str, column: str = "", word_column: str = "") -> TaggedFile:
    lines = read_lines(path, LONGEST_LINE)
    if mark := pair_mark(lines):
        if column or word_column:
            raise ValueError(f"{source_name(path)}: word{mark}TAG lines have no columns to choose")
        return TaggedFile(read_pairs(path, lines, mark), f"word{mark}TAG pairs")
    layout = layout_of(lines)
    groups = read_rows(path, lines, layout)
    if not groups:
        raise ValueError(f"{source_name(path)}: there are no tagged words")
    word_at = word_position(path, layout, word_column)
    tag_at = tag_position(path, layout, column, word_at)
    if not word_column and not layout.names:
        _check_words(path, groups, word_at, tag_at)
    sentences = []
    for rows in groups:
        for number, fields in rows:
            if not fields[tag_at].strip():
                problem = f"the word or its tag is empty in {_excerpt(lines[number - 1])}"
                raise line_error(path, number, problem)
        words = [fields[word_at] or BLANK_WORD for _, fields in rows]
        sentences.append(Sentence(words, [fields[tag_at].strip() for _, fields in rows]))
    description = (
        f"{'CoNLL-U' if layout.is_conllu else f'{layout.width} columns'}, "
        f"words in {_column_text(layout, word_at)}, tags in {_column_text(layout, tag_at)}"
    )
    if layout.preamble:
        description += f", below the heading {_excerpt(lines[layout.preamble - 1].strip())}"
    return TaggedFile(sentences, description, layout.names[tag_at] if layout.names else "")


def _column_text(layout: Layout, position: int) -> str:
    return f"column {position + 1}" + (f" ({layout.names[position]})" if layout.names else "")


def read_rows(path: str, lines: Sequence[str], layout: Layout) -> list[list[Row]]:
    """The words' rows, sentence by sentence."""
    groups: list[list[Row]] = [[]]
    last_number, last_sentence = -1, ""
    for number, line in enumerate(lines[layout.preamble :], layout.preamble + 1):
        fields = layout.fields(line)
        is_heading = (
            fields and layout.preamble and fields == layout.fields(lines[layout.preamble - 1])
        )
        if layout.is_boundary(line) or is_heading:
            groups.append([])
            continue
        if line.lstrip(' \t"' if layout.is_numbered else " \t").startswith("#") and (
            layout.is_numbered or (not groups[-1] and _is_comment(line.strip(), fields))
        ):
            continue
        if fields is None:
            raise line_error(path, number, _width_problem(line, layout))
        if layout.is_numbered:
            if not WORD_NUMBER.fullmatch(fields[0]):
                raise line_error(path, number, f"expected a word's number, but got {fields[0]!r}")
            if not fields[0].isdecimal():  # A multiword range or an empty node.
                continue
            if int(fields[0]) <= min(last_number, 1):
                groups.append([])
            last_number = int(fields[0])
        if layout.sentence_column is not None:
            # A spreadsheet may name the sentence in its first row only.
            sentence = fields[layout.sentence_column] or last_sentence
            if sentence != last_sentence:
                groups.append([])
            last_sentence = sentence
        groups[-1].append(Row(number, fields))
    return [rows for rows in groups if rows]


def _is_comment(line: str, fields: list[str] | None) -> bool:
    """In a column file `#` may be a word, so a comment must not look like a word and its tag."""
    return bool(METADATA.match(line)) or (fields is None and len(line.split()) > 1)


def word_position(path: str, layout: Layout, choice: str) -> int:
    if choice:
        return _chosen_position(path, layout, "--word-column", choice, 1)
    if (named := position_of(WORD_NAME, layout.names)) is not None:
        return named
    return int(layout.is_numbered or layout.sentence_column == 0)


def tag_position(path: str, layout: Layout, choice: str, word_at: int) -> int:
    if choice:
        first = word_at + 2 if word_at + 1 < layout.width else 1
        position = _chosen_position(path, layout, "--column", choice, first)
    elif "upos" in layout.names:
        position = layout.names.index("upos")
    elif named := [place for place, name in enumerate(layout.names) if TAG_NAME.fullmatch(name)]:
        position = named[-1]
    else:
        position = layout.width - 1 - (word_at == layout.width - 1)
    if position == word_at:
        raise ValueError(
            f"{source_name(path)}: column {position + 1} cannot hold both the words and the tags; "
            "give --word-column and --column"
        )
    return position


def _chosen_position(path: str, layout: Layout, option: str, choice: str, first: int) -> int:
    if choice in layout.names:
        return layout.names.index(choice)
    if choice.isdecimal() and 1 <= int(choice) <= layout.width:
        return int(choice) - 1
    choices = ", ".join([*layout.names[first - 1 :], f"a number from {first} to {layout.width}"])
    raise ValueError(f"{source_name(path)}: {option} is '{choice}', but this file takes {choices}")


def _check_words(path: str, groups: list[list[Row]], word_at: int, tag_at: int) -> None:
    """Refuse a column of words that looks like tags, beside another that looks like words."""
    rows = [fields for rows in groups[:SAMPLED_LINES] for _, fields in rows]
    columns = [set(column) for column in zip(*rows, strict=True)]
    words = columns[word_at]
    for position, values in enumerate(columns):
        if position == word_at or all(map(WORD_NUMBER.fullmatch, values)):
            continue
        are_swapped = "O" in words and marks_chunks([*words]) and not marks_chunks([*values])
        if are_swapped or len(values) > 2 * len(words):
            raise ValueError(
                f"{source_name(path)}: column {position + 1} looks more like words than column "
                f"{word_at + 1}; the word must come first, or else give --word-column"
                + (" and --column" if position != tag_at else "")
            )


def _width_problem(line: str, layout: Layout) -> str:
    found = len(next(splits(line, layout.separator), []))
    if "\t" in line.strip() and not layout.separator:
        found = line.strip().count("\t") + 1
    between = f"'{layout.separator}'" if layout.separator else "tabs or spaces"
    form = "CoNLL-U" if layout.is_conllu else f"with {between} between"
    return f"expected {layout.width} columns ({form}), but got {found} in {_excerpt(line)}"


def pair_mark(lines: Sequence[str]) -> str:
    """What joins words to tags, if nearly everything in these lines is such a pair."""
    items = [item for line in data_lines(lines) for item in line.split()]
    # A table's row with commas between may have the mark too.
    if all("," in item[1:] or ";" in item[1:] for item in items):
        return ""
    for mark in _PAIR_MARKS:
        if sum(mark in item[1:-1] for item in items) > 0.8 * len(items):
            return mark
    return ""


def read_pairs(path: str, lines: Sequence[str], mark: str) -> list[Sentence]:
    # With one pair on each line, blank lines end the sentences.
    is_vertical = all(len(line.split()) == 1 for line in data_lines(lines))
    sentences = [Sentence([], [])]
    for number, line in enumerate(lines, 1):
        if not is_vertical or not line.strip():
            sentences.append(Sentence([], []))
        if line.startswith("# "):
            continue
        for word, tag in _pairs(path, number, line, mark):
            sentences[-1].words.append(word)
            sentences[-1].tags.append(tag)
    return [sentence for sentence in sentences if sentence.words]


def _pairs(path: str, number: int, line: str, mark: str) -> Iterator[tuple[str, str]]:
    for item in _PAIR.findall(line):
        word, found, tag = item.rpartition(mark)
        if not found or not tag:
            raise line_error(path, number, f"expected word{mark}TAG, but got {_excerpt(item)}")
        # The People's Daily corpus brackets compounds: [word/tag word/tag]tag.
        if word.startswith("[") and word != "[" and "]" not in word:
            word = word[1:]
        yield word or BLANK_WORD, tag.partition("]")[0] or tag


def _excerpt(line: str) -> str:
    return repr(line if len(line) <= 60 else line[:57] + "...")
