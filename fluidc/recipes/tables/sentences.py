"""From a table's lines to its words' rows, and where its sentences end."""

import itertools
import re
from collections.abc import Sequence

from fluidc.recipes.tables import layouts
from fluidc.recipes.tables.layouts import WORD_NUMBER, Layout, most
from fluidc.recipes.tables.table import Row, Table
from fluidc.recipes.text import excerpt, line_error

_SPREADSHEET_ERROR = re.compile(r"#(N/A|[A-Z/0]+[!?])")


def read_sentences(table: Table) -> None:
    """Give the table its sentences, and find its words among the numbers and ids."""
    layout, options = table.layout, table.options
    if layout.rival:
        problem = f"{layout.separator!r} and {layout.rival!r} could both separate columns"
        raise table.refusal(problem, "separator")
    table.sentences = _blocks(table.lines, layout)
    word_at = table.position("word-column") if options.word_column else layout.named_words
    ids, numbers = _named_markers(table)
    numeric = [p for p in _numeric_columns(table, word_at) if p not in (*ids, numbers)]
    table.markers = [*ids, *numeric, *([] if numbers is None else [numbers])]
    table.word_at = next(iter(table.free_columns()), 0) if word_at is None else word_at
    # Numbers after the words may be tags or heads. They count only if nothing else ends a sentence.
    table.markers = [p for p in table.markers if p not in numeric or p < table.word_at]
    if len(table.sentences) > 1 or options.sentence_column or options.number_column:
        numeric = [position for position in numeric if position < table.word_at]
    if ids:
        _end_at_new_ids(table, ids)
    elif numbers is None and not options.sentence_column:
        numbers = next((p for p in numeric if _counts_words(table, p)), None)
    if numbers is not None:
        _end_where_numbers_fall(table, numbers)
    if not options.sentence_column and not options.number_column:
        for position in numeric:
            _check_ends_no_sentence(table, position)


def _blocks(lines: Sequence[str], layout: Layout) -> list[list[Row]]:
    """The rows between empty lines, without comments."""
    body = list(enumerate(lines, 1))[layout.preamble :]
    # Windows doubles the line endings of a file that is written as text twice.
    if not any(lines[1::2]) and any(map(layout.is_boundary, lines[2:-2:2])):
        body = [(number, line) for number, line in body if number % 2]
    # Files that were joined end to end repeat their heading.
    heading = lines[layout.preamble - 1] if layout.names and layout.preamble else None
    groups = itertools.groupby(body, lambda row: layout.is_boundary(row[1]) or row[1] == heading)
    blocks = [list(block) for is_boundary, block in groups if not is_boundary]
    rows = [layout.cells(line) for line in layouts.data_lines(lines)]
    is_numbered = layout.width > 2 and most([WORD_NUMBER.fullmatch(row[0]) for row in rows])
    endings = {row[-1] for row in rows}
    openings = {block[0][1] for block in blocks if block[0][1].startswith("# ")}
    has_comments = layout.is_conllu or len(openings) > max(len(blocks) / 2, 2)

    def is_comment(line: str, is_first: bool) -> bool:
        if is_numbered:
            return not _SPREADSHEET_ERROR.fullmatch(layout.cells(line)[0])
        # Here `#` may be a word, so a comment must not look like a word and its tag.
        if not is_first or not layout.fits(line):
            return is_first and (len(line.split()) > 1 or line.startswith("##"))
        is_unlike = has_comments and line.startswith("# ") and layout.cells(line)[-1] not in endings
        return is_unlike or bool(layouts.METADATA.match(line))

    sentences: list[list[Row]] = [[] for _ in blocks]
    for block, sentence in zip(blocks, sentences, strict=True):
        for number, line in block:
            if not (line.lstrip(' \t"').startswith("#") and is_comment(line, not sentence)):
                sentence.append(Row(number, layout.cells(line)))
    return list(filter(None, sentences))


def _named_markers(table: Table) -> tuple[list[int], int | None]:
    """The columns of sentence ids and of word numbers, by the options or else by the heading."""
    names, choice, ids = table.layout.names, table.options.sentence_column, []
    if choice not in ("", "none"):
        ids = [table.position("sentence-column", part) for part in choice.split(",")]
    # After the words alone, `sent` is more likely their sentiment.
    elif not choice and table.layout.named_words is not None and names[1:] != ["sent"]:
        ids = [p for p, name in enumerate(names) if layouts.SENTENCE_NAME.fullmatch(name)]
    if table.options.number_column:
        return ids, table.position("number-column")
    return ids, names.index("id") if table.layout.is_conllu and "id" in names else None


def _numeric_columns(table: Table, word_at: int | None) -> list[int]:
    """Those of numbers alone, as far as they leave room for the words and the tags."""
    layout = table.layout
    taken = [word_at, table.position("column") if table.options.column else None]
    taken += [p for p, name in enumerate(layout.names) if layouts.TAG_NAME.fullmatch(name)]
    columns = {p: set(table.column(p)) - {""} for p in range(layout.width) if p not in taken}
    numeric = [p for p, cells in columns.items() if most([*map(WORD_NUMBER.fullmatch, cells)])]
    return [] if layout.is_conllu else numeric[: max(layout.width - 2, bool(layout.names))]


def _steps(table: Table, position: int) -> list[tuple[int, int]]:
    """The whole numbers of each two neighbours in a sentence."""
    cells = ([c for _, row in rows for c in row[position:][:1]] for rows in table.sentences)
    numbers = ([int(c) for c in column if c.isdecimal() and len(c) < 19] for column in cells)
    return [step for column in numbers for step in itertools.pairwise(column)]


def _counts_words(table: Table, position: int) -> bool:
    """Whether it counts up by one, and else only starts again."""
    steps = _steps(table, position)
    return most([b == a + 1 for a, b in steps]) and all(b in (0, 1, a + 1) for a, b in steps)


def _end_at_new_ids(table: Table, positions: list[int]) -> None:
    """Then empty lines end nothing. A spreadsheet may name a sentence in its first row only."""
    sentences: list[list[Row]] = []
    latest = [""] * len(positions)
    for row in table.rows():
        ids = [table.cell(row, p) or last for p, last in zip(positions, latest, strict=True)]
        if ids != latest or not sentences:
            sentences.append([])
        sentences[-1].append(row)
        latest = ids
    table.sentences = sentences


def _end_where_numbers_fall(table: Table, position: int) -> None:
    """This also takes out multiword ranges and empty nodes."""
    # The parts of a word may share its number.
    repeats = not _counts_words(table, position)
    sentences: list[list[Row]] = []
    for rows in table.sentences:
        last = None
        for place, row in enumerate(rows):
            if not WORD_NUMBER.fullmatch(cell := table.cell(row, position)):
                problem = f"expected a word's number, but got {excerpt(cell)}"
                raise line_error(table.path, row.line_number, problem)
            if "-" in cell:
                first, final = map(int, cell.split("-"))
                parts = rows[place + 1 : place + 2 + min(final - first, 9)]
                whole, *words = (table.cell(own, table.word_at) for own in (row, *parts))
                table.contractions.append((whole, words))
            elif "." not in cell:
                if last is None or int(cell) < last or (int(cell) == last and not repeats):
                    sentences.append([])
                sentences[-1].append(row)
                last = int(cell)
    table.sentences = sentences


def _check_ends_no_sentence(table: Table, position: int) -> None:
    """Refuse a column that changes within a sentence, unless it numbers words or their parts."""
    steps = _steps(table, position)
    firsts = {cell for rows in table.sentences for cell in rows[0].cells[position:][:1]}
    starts_again = len(table.sentences) > len(firsts) == 1
    if {after - before for before, after in steps} not in (set(), {0}, {1}) and not starts_again:
        raise table.refusal(
            f"{table.examples(position)}, which may tell the sentences apart",
            f"sentence-column {position + 1} for ids",
            f"number-column {position + 1} for word numbers",
            "sentence-column none",
        )
