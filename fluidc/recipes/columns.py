"""A file with a word on each line: how its columns are separated, named and numbered."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fluidc.recipes.chunks import marks_chunks
from fluidc.recipes.text import excerpt, line_error

CONLLU_COLUMNS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
WORD_NUMBER = re.compile(r"[0-9]{1,18}([-.][0-9]+)?")
METADATA = re.compile(r"# ?[\w.:-]+( id)? = ")
TAG_NAME = re.compile(
    r"""(?![bimesluw]-) (.*[\ _:-])?
    ( (ne|ner|[ux]?pos)? (tag|label)s? | [ux]?pos | ner? | (bio|iob)(es|[12])? | chunk | entity
    | 标签 | 词性 )""",
    re.VERBOSE,
)
SPACED_FIELD = re.compile(r"[^ \t]+")
SAMPLED_LINES = 1000

_WORD_NAME = re.compile(r"words?|tokens?|forms?|char(acter)?s?|wort|mot|palabra|слово|单?词语?|字")
_SENTENCE_NAME = re.compile(r"(sent(ence)?|句子)([ _-]?(#|id|idx|index|no\.?|nr|num(ber)?))?")
_DECLARATION = re.compile(r"# ?global\.columns ?=(.*)")
_STRUCTURE = re.compile(r"</?(s|p|text|doc|corpus)( [^>]*)?>")
_SPREADSHEET_ERROR = re.compile(r"#(N/A|[A-Z/0]+[!?])[\t,;]")
_QUOTED = re.compile(r'"([^"]|"")+"')
_INTEGER = re.compile(r"[0-9]{1,18}")
_LONGEST_TITLE = 10
_MOST_IDS = 6
# A table with fewer rows than this says too little about what is usual in it.
_MANY_ROWS = 20


class Row(NamedTuple):
    line_number: int
    fields: list[str]


@dataclass
class Layout:
    # A tab, a comma or a semicolon, or nothing for any white space.
    separator: str
    width: int
    names: Sequence[str] = ()
    # The lines that a title and a heading take.
    preamble: int = 0
    is_conllu: bool = False
    # The columns that count the words, and those that say which sentence a word is in.
    counters: list[int] = field(default_factory=list)
    sentence_ids: list[int] = field(default_factory=list)
    # Whether some sentences have further columns, as OntoNotes has one for each predicate.
    is_ragged: bool = False
    # Whether rows end in empty cells.
    is_padded: bool = False
    # Whether an empty line follows every row, as when Windows has doubled the line endings.
    is_double_spaced: bool = False
    # Which fields between tabs or spaces are in quotes: "all", "some" or "none".
    quoting: str = "some"
    # If comments can have as many columns as words do: what the rows of words end in.
    row_endings: set[str] | None = None

    @property
    def is_csv(self) -> bool:
        return self.separator in (",", ";")

    def fields(self, line: str) -> list[str] | None:
        """None if the line has another number of columns."""
        for fields in splits(line, self.separator):
            if len(fields) == self.width or (self.is_ragged and len(fields) > self.width):
                has_quotes = '"' in line and not self.is_csv
                return (_unquoted(fields, self.quoting) if has_quotes else fields)[: self.width]
        return None

    def is_boundary(self, line: str) -> bool:
        if "-DOCSTART-" in line or _STRUCTURE.fullmatch(line):
            return True
        if line[:1].isalnum():
            return False
        if line == 3 * self.separator and self.is_csv and self.width == 2 and not self.is_padded:
            return False  # A comma, tagged as one.
        return all(cell.strip() in ("", '""') for cell in line.split(self.separator or "\t"))

    def is_comment(self, line: str, starts_sentence: bool) -> bool:
        if 0 in self.counters:
            return line.lstrip(' \t"').startswith("#") and not _SPREADSHEET_ERROR.match(line)
        # Here `#` may be a word, so a comment must not look like a word and its tag.
        text = line.strip()
        if not starts_sentence or not text.startswith("#"):
            return False
        if METADATA.match(text):
            return True
        if (fields := self.fields(line)) is None:
            return len(text.split()) > 1 or text.startswith("##")
        if self.row_endings is None:
            return False
        return text.startswith("# ") and fields[-1] not in self.row_endings

    def body(self, lines: Sequence[str]) -> Iterator[tuple[int, str]]:
        """The lines below the heading, with their numbers."""
        for number, line in itertools.islice(enumerate(lines, 1), self.preamble, None):
            if line or number % 2 or not self.is_double_spaced:
                yield number, line


def splits(line: str, separator: str) -> Iterator[list[str]]:
    """The ways to read a line, the likeliest first."""
    if separator in (",", ";"):
        yield from _csv_splits(line, separator)
        return
    if separator:
        yield _cells(line)
    yield SPACED_FIELD.findall(line)
    # Between tabs, a word may have spaces in it.
    yield _cells(line.strip(" \t"))
    yield line.split()
    # The word may be blank.
    if line.lstrip(" ").startswith("\t"):
        yield _cells(line.rstrip(" \t"))
    elif line.startswith("  ") and not line.startswith("   "):
        yield ["", *line.split()]


def _cells(line: str, separator: str = "\t") -> list[str]:
    cells = line.split(separator)
    return [cell.strip(" ") for cell in cells] if " " in line else cells


def _csv_splits(line: str, separator: str) -> Iterator[list[str]]:
    try:
        reader = csv.reader([line], delimiter=separator, skipinitialspace=True, strict=True)
        cells = [cell.strip(" ") for cell in next(reader, [])]
    except csv.Error:
        # It was typed, and a quotation mark is a word like any other.
        cells = _cells(line, separator)
    filled = max((place for place, cell in enumerate(cells, 1) if cell), default=0)
    yield cells[:filled]
    yield cells
    # So is the separator.
    if line == 3 * separator:
        yield [separator, separator]
    elif line.startswith(2 * separator):
        yield [separator, *cells[2:filled]]


def _is_in_quotes(text: str) -> bool:
    return len(text) > 1 and text[0] == text[-1] == '"'


def _unquoted(fields: list[str], quoting: str) -> list[str]:
    """A spreadsheet quotes every field, or else those with a quotation mark or a comma in them."""
    if quoting == "none":
        return fields
    quotes_all = quoting == "all" or all(map(_QUOTED.fullmatch, fields))
    plain = []
    for text in fields:
        if quotes_all and _is_in_quotes(text):
            text = text[1:-1].replace('\\"', '"').replace('""', '"')
        elif ('""' in text or "," in text) and _QUOTED.fullmatch(text):
            text = text[1:-1].replace('""', '"')
        plain.append(text)
    return plain


def read_rows(path: str, lines: Sequence[str], layout: Layout) -> list[list[Row]]:
    """The words' rows, sentence by sentence."""
    heading = layout.fields(lines[layout.preamble - 1]) if layout.preamble else None
    sentences: list[list[Row]] = [[]]
    # The last value in each column of numbers or ids.
    latest: dict[int, str] = {}
    for number, line in layout.body(lines):
        if layout.is_boundary(line):
            sentences.append([])
            continue
        if "#" in line and layout.is_comment(line, starts_sentence=not sentences[-1]):
            continue
        fields = layout.fields(line)
        # Files that were joined end to end repeat their heading.
        if heading and fields == heading:
            sentences.append([])
            continue
        if fields is None:
            raise line_error(path, number, _width_problem(line, layout, lines))
        if 0 in layout.counters:
            if not WORD_NUMBER.fullmatch(fields[0]):
                problem = f"expected a word's number, but got {excerpt(fields[0])}"
                raise line_error(path, number, problem)
            if not fields[0].isdecimal():  # A multiword range or an empty node.
                continue
        if _starts_sentence(fields, latest, layout):
            sentences.append([])
        for position in (*layout.counters, *layout.sentence_ids):
            # A spreadsheet may name the sentence in its first row only.
            latest[position] = fields[position] or latest.get(position, "")
        sentences[-1].append(Row(number, fields))
    return [rows for rows in sentences if rows]


def _starts_sentence(fields: list[str], latest: dict[int, str], layout: Layout) -> bool:
    for position in layout.counters:
        own, before = fields[position], latest.get(position, "")
        # The count starts again at 0, or at a 1 that does not follow a 0.
        if own.lstrip("0") == "1" and before.strip("0"):
            return True
        if own and not own.strip("0"):
            return True
    return any(fields[place] not in ("", latest.get(place)) for place in layout.sentence_ids)


def _width_problem(line: str, layout: Layout, lines: Sequence[str]) -> str:
    if not is_table(lines, layout):
        return (
            "expected CoNLL-U, a word and its tag on each line, or word/TAG pairs, "
            f"but got {excerpt(line)}"
        )
    found = len(next(splits(line, layout.separator if layout.is_csv else "")))
    if "\t" in line.strip() and not layout.is_csv:
        found = line.strip().count("\t") + 1
    between = f"'{layout.separator}'" if layout.is_csv else "tabs or spaces"
    form = "CoNLL-U" if layout.is_conllu else f"with {between} between"
    return f"expected {layout.width} columns ({form}), but got {found} in {excerpt(line)}"


def is_table(lines: Sequence[str], layout: Layout) -> bool:
    """Whether at least half of the lines have the layout's columns."""
    rows = data_lines(lines)
    return 2 * sum(layout.fields(row) is not None for row in rows) >= len(rows)


def data_lines(lines: Sequence[str]) -> list[str]:
    """The first lines that are neither blank nor comments."""
    rows = (line for line in lines if line.strip() and not line.lstrip().startswith("#"))
    return list(itertools.islice((row for row in rows if "-DOCSTART-" not in row), SAMPLED_LINES))


def layout_of(lines: Sequence[str]) -> Layout:
    """What most lines look like, so that an error points at the odd one."""
    sample, rows = lines[:SAMPLED_LINES], data_lines(lines)
    if declared := next(filter(None, map(_DECLARATION.match, sample)), None):
        names = declared[1].lower().split()
        layout = Layout("\t", len(names), names, is_conllu=True)
        layout.counters = [0] if names[:1] == ["id"] else []
    else:
        layout = _separator_and_width(rows)
        _allow_for_ragged_rows(layout, lines)
    layout.is_padded = layout.is_csv and any(
        row.endswith(layout.separator) and row.strip(layout.separator) for row in rows
    )
    if most([any(map(_QUOTED.fullmatch, SPACED_FIELD.findall(row))) for row in rows]):
        layout.quoting = "all"
    if not declared:
        _find_heading(layout, sample)
        layout.is_double_spaced = _is_double_spaced(layout, sample)
        _find_numbering(layout, lines)
        _find_comments(layout, sample)
    is_from_spreadsheet = any(line.startswith(('"#', 9 * "\t")) for line in sample)
    if layout.is_conllu and layout.quoting == "some" and not is_from_spreadsheet:
        layout.quoting = "none"
    return layout


def most(facts: Sequence[object]) -> bool:
    """Whether more than half are true."""
    return 2 * sum(map(bool, facts)) > len(facts)


def _separator_and_width(rows: list[str]) -> Layout:
    """The reading that suits the most rows. In a draw, white space is the default."""

    def commonest_width(separator: str) -> tuple[int, int]:
        widths: Counter[int] = Counter()
        for row in rows:
            readings = [_cells(row)] if separator == "\t" else splits(row, separator)
            widths.update(width for width in dict.fromkeys(map(len, readings)) if width > 1)
        return widths.most_common(1)[0] if widths else (2, 0)

    def wins_draw(separator: str, width: int) -> bool:
        if separator == "\t":
            return width in (best.width, len(CONLLU_COLUMNS))
        if any("\t" in row for row in rows):
            return False
        # `word, tag`, or a first cell with a space in it, such as `Sentence: 1`.
        firsts, lasts = ({row.split()[end] for row in rows} for end in (0, -1))
        return all(f"{separator} " in row for row in rows) or len(lasts) > len(firsts)

    width, most_rows = commonest_width("")
    best = Layout("", width)
    for separator in "\t,;":
        width, count = commonest_width(separator)
        if count > most_rows or (count == most_rows > 0 and wins_draw(separator, width)):
            best, most_rows = Layout(separator, width), count
    return best


def _allow_for_ragged_rows(layout: Layout, lines: Sequence[str]) -> None:
    """In a wide table, the number of columns may differ between sentences, but not within one."""
    if layout.is_csv or layout.width <= len(CONLLU_COLUMNS):
        return
    widths = set()
    for is_boundary, sentence in itertools.groupby(lines, layout.is_boundary):
        own = {len(line.split()) for line in sentence if not line.startswith("#")}
        if not is_boundary:
            if len(own) > 1:
                return
            widths |= own
    if len(widths) > 1 and min(widths) > len(CONLLU_COLUMNS):
        layout.separator, layout.width, layout.is_ragged = "", min(widths), True


def _is_double_spaced(layout: Layout, lines: Sequence[str]) -> bool:
    if any(lines[1::2]):
        return False
    # Unless something else ends the sentences, they may just have one word each.
    has_wider_gaps = any(map(layout.is_boundary, lines[2:-2:2]))
    return has_wider_gaps or any(map(_SENTENCE_NAME.fullmatch, layout.names))


def _find_heading(layout: Layout, lines: Sequence[str]) -> None:
    """Find the columns' names and whatever is above them, or else a title."""
    filled = [(n, line) for n, line in enumerate(lines, 1) if not layout.is_boundary(line)]
    uncommented = [(n, line) for n, line in filled if not line.startswith("#")]
    rows = [row for _, line in uncommented if (row := layout.fields(line))]
    tags = Counter(row[-1] for row in rows)
    for place, (number, line) in enumerate(filled[:_LONGEST_TITLE]):
        if line.startswith("#"):
            row = layout.fields(line[1:].lstrip(" ")) or layout.fields(line)
            is_heading = bool(row and _has_only_names(row))
        else:
            row = layout.fields(line)
            is_heading = bool(row and _is_heading(row, rows, is_first=place == 0))
            if row and not is_heading and tags[row[-1]] > 1:
                break
        if row and is_heading:
            layout.names, layout.preamble = [name.lower() for name in row], number
            return
    if len(uncommented) < 4:
        return
    has_tabs = most(["\t" in line for _, line in uncommented])
    for number, line in uncommented[:_LONGEST_TITLE]:
        row, words = layout.fields(line), line.replace(layout.separator or "\t", " ").split()
        if not words or tags[words[-1]] > 1:
            return
        is_apart = number < len(lines) and layout.is_boundary(lines[number])
        lacks_columns = "\t" not in line.strip() if has_tabs else row is None
        is_title = lacks_columns and (is_apart or len(words) > 1)
        if not is_title and not (row and _is_unlike(row[-1], tags)):
            return
        layout.preamble = number


def _has_only_names(row: list[str]) -> bool:
    names = [name.lower() for name in row]
    others = [n for n in names if n not in ("", "#", "text", *CONLLU_COLUMNS)]
    patterns = _WORD_NAME, TAG_NAME, _SENTENCE_NAME
    are_known = all(any(pattern.fullmatch(name) for pattern in patterns) for name in others)
    has_words = named_words(names) is not None or "sentence" in names
    return are_known and has_words and len(set(names) - {"", "#"}) > 1


def _is_heading(row: list[str], rows: list[list[str]], is_first: bool) -> bool:
    names = [name.lower() for name in row]
    if is_first and _has_only_names(row):
        return True
    if (word_at := named_words(names)) is None:
        return False
    others = [other for other in rows if other != row]
    for position, name in enumerate(names):
        # A name may be a tag too, but then a rare one, as POS is in the Penn Treebank.
        is_rare = sum(other[position] == row[position] for other in others) <= 0.03 * len(others)
        if is_rare and (TAG_NAME.fullmatch(name) or _SENTENCE_NAME.fullmatch(name)):
            return True
    # The other names may be unknown, but then they are in no other row.
    if not is_first or len(others) < _MANY_ROWS:
        return False
    rest = [position for position in range(len(row)) if position != word_at]
    is_repeated = any(other[position] == row[position] for other in others for position in rest)
    return not is_repeated and not marks_chunks(row[-1:])


def _is_unlike(name: str, tags: Counter[str]) -> bool:
    """Whether this is a column's name above chunk tags, or above many tags in capitals."""
    others = [tag for tag in tags if tag != name]
    if tags[name] > 1 or name == name.upper() or marks_chunks([*others, name]):
        return False
    are_capitals = all(tag == tag.upper() for tag in others)
    return marks_chunks(others) or (tags.total() > _MANY_ROWS and are_capitals)


def named_words(names: Sequence[str]) -> int | None:
    """The position of the words. Beside `token`, a column `text` has the whole sentence."""
    for position, name in enumerate(names):
        if _WORD_NAME.fullmatch(name):
            return position
    return names.index("text") if "text" in names else None


def _find_numbering(layout: Layout, lines: Sequence[str]) -> None:
    """Find the numbers and ids before the words, and a column that is named for sentences."""
    body = (line for _, line in layout.body(lines) if not line.lstrip(' \t"').startswith("#"))
    # None stands for a break.
    rows = [
        None if layout.is_boundary(line) else layout.fields(line)
        for line in itertools.islice(body, SAMPLED_LINES)
    ]
    word_at = named_words(layout.names)
    has_numbers = most([WORD_NUMBER.fullmatch(row[0]) for row in rows if row])
    is_ten_wide = layout.width == len(CONLLU_COLUMNS)
    if has_numbers and is_ten_wide and (not layout.names or layout.names[1] == "form"):
        layout.names = layout.names or CONLLU_COLUMNS
        layout.is_conllu, layout.counters = True, [0]
        return
    for position in range(min(layout.width - 1 if word_at is None else word_at, _MOST_IDS)):
        if layout.names and TAG_NAME.fullmatch(layout.names[position]):
            continue
        values = [row[position] if row else None for row in rows]
        # Without room for both a word and a tag after them, these may well be the words.
        has_room = word_at is not None or position < layout.width - 2
        if not has_room and sum(map(bool, rows)) < _MANY_ROWS:
            break
        if _are_sentence_ids(values, may_recur=has_room):
            layout.sentence_ids.append(position)
        elif _count_words(values, may_be_alone=has_room):
            layout.counters.append(position)
        elif word_at is None:
            break
    # Beside the words alone, `sent` is more likely their sentiment.
    if word_at is not None and (word_at > 0 or layout.width > 2):
        named = [p for p, name in enumerate(layout.names) if _SENTENCE_NAME.fullmatch(name)]
        layout.counters = [position for position in layout.counters if position not in named]
        layout.sentence_ids = sorted({*layout.sentence_ids, *named})


def _neighbours(values: Sequence[str | None]) -> list[tuple[str, str]]:
    return [(a, b) for a, b in itertools.pairwise(values) if a is not None and b is not None]


def _are_sentence_ids(values: Sequence[str | None], may_recur: bool) -> bool:
    """Whether these come in runs. Only a count comes back, when the next document begins."""
    runs = [value for value, _ in itertools.groupby(filter(None, values))]
    if not runs or not most([after in (before, "") for before, after in _neighbours(values)]):
        return False
    if len(set(runs)) == len(runs):
        return all(any(map(str.isdecimal, run)) for run in runs)
    if not may_recur or not all(map(_INTEGER.fullmatch, runs)) or len(set(runs)) < 3:
        return False
    return most([int(after) == int(before) + 1 for before, after in itertools.pairwise(runs)])


def _count_words(values: Sequence[str | None], may_be_alone: bool) -> bool:
    if not most([WORD_NUMBER.fullmatch(value) for value in values if value is not None]):
        return False
    pairs = [pair for pair in _neighbours(values) if all(map(_INTEGER.fullmatch, pair))]
    rises = sum(int(after) == int(before) + 1 for before, after in pairs)
    return 2 * rises >= len(pairs) if pairs else may_be_alone


def _find_comments(layout: Layout, lines: Sequence[str]) -> None:
    """If most sentences begin with a different `# ...`, that is not the word `#`."""
    body = [line for _, line in layout.body(lines)]
    blocks = itertools.groupby(body, layout.is_boundary)
    firsts = [next(block) for is_boundary, block in blocks if not is_boundary]
    comments = {line for line in firsts if line.startswith("# ")}
    if len(comments) > max(len(firsts) / 2, 2):
        rows = (layout.fields(line) for line in body if not line.startswith("# "))
        layout.row_endings = {row[-1] for row in rows if row}
