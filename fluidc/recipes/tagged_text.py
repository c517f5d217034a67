"""Tagged sentences from CoNLL-U, columns and word/TAG lines: which cells are words and tags."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from fluidc.recipes.chunks import has_roles
from fluidc.recipes.tables.layouts import TAG_NAME, Layout, data_lines, layout_of, most
from fluidc.recipes.tables.options import TableOptions
from fluidc.recipes.tables.pairs import pair_mark, pair_width, read_pairs
from fluidc.recipes.tables.sentences import read_sentences
from fluidc.recipes.tables.table import Table
from fluidc.recipes.text import excerpt, line_error, read_lines, source_name

LONGEST_LINE = 1_000_000
BLANK_WORD = " "

# A table with fewer rows than this says too little about what is usual in it.
_MANY_ROWS = 20
_JSON = re.compile(r'\[?\s*\{\s*"[^"]+"\s*:')
# WikiANN puts the language before each word. Weibo NER numbers the characters of each word.
_AFTER_LANGUAGE = re.compile(r"(?:[a-z]{2,3}(?:-[a-z-]+)?|simple):(.+)")
_BEFORE_PLACE = re.compile(r"(.{1,4}?)[0-9]{1,3}")


class Sentence(NamedTuple):
    words: list[str]
    tags: list[str]


class TaggedFile(NamedTuple):
    sentences: list[Sentence]
    # What was understood, for the user to check.
    description: str
    # The name of the tags' column, if it has one, and those of all columns, which may be empty.
    column: list[str]
    columns: list[str]
    contractions: list[tuple[str, list[str]]]


def read_tagged(path: str, column: str = "", word_column: str = "", **more: Any) -> list[Sentence]:
    options = TableOptions(column, word_column, **more)
    return tagged_file(read_table(path, read_lines(path, None, LONGEST_LINE), options)).sentences


def _shape(lines: Sequence[str], options: TableOptions) -> tuple[Layout, str]:
    """The layout, and the mark if these are pairs."""
    is_table = options.separator or options.sentence_column or options.number_column
    if not is_table and (mark := pair_mark(lines)):
        return Layout(" ", pair_width(lines, mark), preamble=options.heading or 0), mark
    return layout_of(lines, options), ""


def _columns(layout: Layout) -> list[str]:
    return list(layout.names) or [""] * layout.width


def options_for(
    lines: Sequence[str], given: dict[str, Any], trained: dict[str, Any], columns: list[str]
) -> TableOptions:
    """Those of training hold too if the file has training's `columns`, or the names they give."""
    layout, _ = _shape(lines, options := TableOptions(**trained | given))
    # Older folders do not say what their columns were.
    numbers = [int(c) for c in (options.column, options.word_column) if c.isdecimal()]
    if _columns(layout) == columns or (not columns and 0 < max(numbers, default=0) <= layout.width):
        return options
    layout, _ = _shape(lines, TableOptions(**given))
    return TableOptions(
        **{k: value for k, value in trained.items() if value in layout.names} | given
    )


def read_table(
    path: str, lines: Sequence[str], options: TableOptions, prefix: str = "--", mark: str = ""
) -> Table:
    """The sentences' rows. With a `mark`, the lines are pairs whatever they look like."""
    if _JSON.match("".join(data_lines(lines)[:3])):
        raise ValueError(
            f"{source_name(path)}: this is JSON; write a word and its tag on each line instead"
        )
    layout, mark = (Layout(" ", pair_width(lines, mark)), mark) if mark else _shape(lines, options)
    table = Table(path, lines, layout, options, prefix, mark=mark)
    if mark:
        table.word_at = table.position("word-column", options.word_column or "1")
        read_pairs(table)
    else:
        read_sentences(table)
    if table.sentences:
        _check_words(table)
    return table


def tagged_file(table: Table) -> TaggedFile:
    path, layout = table.path, table.layout
    if not table.sentences:
        raise ValueError(f"{source_name(path)}: there are no tagged words")
    tag_at = tag_position(table, table.options.column)
    word_lists, omitted = words_of(table)
    tag_lists = [[tag.strip() for tag in tags] for tags in table.cells_at(tag_at)]
    tags = list(itertools.chain(*tag_lists))
    if "" in tags:
        number = list(table.rows())[tags.index("")].line_number
        problem = f"the word or its tag is empty in {excerpt(table.lines[number - 1])}"
        raise line_error(path, number, problem)
    _check_first_row(table, tags)
    facts = ["CoNLL-U" if layout.is_conllu else f"{layout.width} columns"]
    if table.mark:
        facts = ["word" + f"{table.mark}TAG" * (layout.width - 1) + " pairs"]
    if not table.mark or layout.width > 2:
        facts.append(f"words in {table.describe(table.word_at)}{omitted}")
        facts.append(f"tags in {table.describe(tag_at)}")
    if layout.preamble:
        facts.append(f"below the heading {excerpt(table.lines[layout.preamble - 1].strip())}")
    if len(word_lists) == 1:
        facts.append("with no break between sentences")
    return TaggedFile(
        sentences=list(map(Sentence, word_lists, tag_lists)),
        description=", ".join(facts),
        column=[layout.names[tag_at]] if layout.names else [],
        columns=_columns(layout),
        contractions=table.contractions,
    )


def words_of(table: Table) -> tuple[list[list[str]], str]:
    """Each sentence's words, and a remark if a corpus's markup was taken off every one.

    A column that an option has chosen is taken as it is.
    """
    sentences = [[word or BLANK_WORD for word in words] for words in table.cells_at(table.word_at)]
    distinct = set(itertools.chain(*sentences))
    markups = [(_AFTER_LANGUAGE, " without the language before them")]
    if most(["\u4e00" <= word[0] <= "\u9fff" for word in distinct]):
        markups.append((_BEFORE_PLACE, " without the number after them"))
    for pattern, remark in [] if table.options.word_column else markups:
        bare = {word: match[1] for word in distinct if (match := pattern.fullmatch(word))}
        if len(bare) == len(distinct) > 1:
            return [[bare[word] for word in words] for words in sentences], remark
    return sentences, ""


def _check_words(table: Table) -> None:
    """Refuse a column of words that has none, or that nothing names and looks wrong."""
    words, subject = table.column(table.word_at), table.describe(table.word_at)
    if sum(word.strip() in ("", "_") for word in words) > 0.9 * len(words):
        raise table.refusal(f"{subject} is empty, but should have the words", "word-column")
    if table.options.word_column:
        return
    if len(words) > _MANY_ROWS and all(map(str.isdecimal, words)):
        raise table.refusal(
            f"{subject} has only numbers, so the words may be missing", "word-column"
        )
    # LAC's tables join a sentence's characters with U+0002.
    if most([len(word.replace("\2", " ").split()) > 2 for word in words]):
        raise table.refusal(
            f"{subject} has whole sentences, such as {excerpt(max(words, key=len))}, but expected "
            "CoNLL-U, a word and its tag on each line, or word/TAG pairs",
            "separator",
            "ragged",
            "word-column",
        )
    if table.layout.named_words is not None:
        return
    distinct = set(words)
    are_ids = most([after in (before, "") for before, after in itertools.pairwise(words)])
    for position in table.free_columns():
        if position != table.word_at and not has_roles(cells := set(table.column(position))):
            are_tags = "O" in distinct and has_roles(distinct)
            if are_tags or len(cells) > 2 * len(distinct) or (are_ids and table.layout.width > 2):
                problem = f"{table.describe(position)} looks more like words than {subject}"
                raise table.refusal(problem, "word-column")


def tag_position(table: Table, choice: str) -> int:
    if choice:
        position = table.position("column", choice)
    elif "upos" in table.layout.names:
        position = table.layout.names.index("upos")
    else:
        position = _likely_tags(table)
    if position == table.word_at:
        problem = f"{table.describe(position)} cannot hold both the words and the tags"
        raise table.refusal(problem, "word-column", "column")
    return position


def _likely_tags(table: Table) -> int:
    """A column that is named for tags, the only one left, or a last one that marks entities."""
    names, free = table.layout.names, [p for p in table.free_columns() if p != table.word_at]
    if not free:
        problem = f"the words or the tags are missing: {table.examples(table.word_at)}"
        raise table.refusal(problem, "separator", "word-column")
    free = [position for position in free if set(table.column(position)) != {"_"}] or free[-1:]
    chunked = [position for position in free if has_roles(set(table.column(position)))]
    if named := [position for position in free if names and TAG_NAME.fullmatch(names[position])]:
        entities = [position for position in chunked if position in named or chunked == free[-1:]]
        return named[-1] if named[-1] == len(names) - 1 else (entities or named)[-1]
    # Tables with names or numbers often end in nested entities.
    is_sure = chunked == free[-1:] if names or table.markers else free[-1] in chunked
    if table.options.ragged or (len(free) > 1 and not is_sure):
        choices = "; ".join(map(table.examples, free[:12]))
        raise table.refusal(f"the tags may be in several places: {choices}", "column")
    return free[-1]


def _check_first_row(table: Table, tags: list[str]) -> None:
    """Refuse a first row whose tag stands out, as the name of a column would."""
    if table.layout.names or table.options.heading is not None or table.mark:
        return
    first, counts = tags[0], Counter(tags[1:])
    if first in counts or len(tags) < _MANY_ROWS:
        return
    if min(counts.values()) > 1 or (first != first.upper() and "".join(counts).isupper()):
        number = table.sentences[0][0].line_number
        raise table.refusal(
            f"line {number} may be a heading, since no other has {excerpt(first)}",
            f"heading {number} if it is",
            f"heading {number - 1} if it has a word",
        )
