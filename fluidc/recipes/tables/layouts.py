"""How a table's columns are separated and named, and which of its lines have words."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from fluidc.recipes.tables.cells import is_csv, readings, unquoted
from fluidc.recipes.tables.options import SEPARATORS, TableOptions

CONLLU_COLUMNS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
WORD_NUMBER = re.compile(r"[0-9]{1,18}([-.][0-9]+)?")
METADATA = re.compile(r"# ?[\w.:-]+( id)? = ")
TAG_NAME = re.compile(
    r"""(?![bimesluw]-) (.*[\ _:-])?
    ( (ne|ner|[ux]?pos)? (tag|label)s? | [ux]?pos | ner? | (bio|iob)(es|[12])? | chunk | entity
    | class | 标签 | 词性 )""",
    re.VERBOSE,
)
SENTENCE_NAME = re.compile(r"(sent(ence)?|句子)([ _-]?(#|id|idx|index|no\.?|nr|num(ber)?))?")
SAMPLED_LINES = 1000

_WORD_NAME = re.compile(r"words?|tokens?|forms?|char(acter)?s?|wort|mot|palabra|слово|单?词语?|字")
_DECLARATION = re.compile(r"# ?global\.columns ?=(.*)")
_STRUCTURE = re.compile(r"</?(s|p|text|doc|corpus)( [^>]*)?>")
_LONGEST_TITLE = 10


@dataclass
class Layout:
    # A space stands for any white space.
    separator: str
    width: int
    names: Sequence[str] = ()
    # The lines that a title and a heading take.
    preamble: int = 0
    is_conllu: bool = False
    # Whether rows end in empty cells.
    is_padded: bool = False
    may_quote: bool = True
    # Another separator that suits the file as well.
    rival: str = ""

    @property
    def named_words(self) -> int | None:
        """The position of the words. Beside `token`, a column `text` has the whole sentence."""
        named = (position for position, name in enumerate(self.names) if _WORD_NAME.fullmatch(name))
        return next(named, self.names.index("text") if "text" in self.names else None)

    def cells(self, line: str) -> list[str]:
        """As many as the table has, if the line can be read so."""
        options = readings(line, self.separator)
        cells = next((cells for cells in options if len(cells) == self.width), None)
        cells = cells or next(readings(line, self.separator))
        has_quotes = '"' in line and self.may_quote and not is_csv(self.separator)
        return unquoted(cells) if has_quotes else cells

    def fits(self, line: str) -> bool:
        return len(self.cells(line)) == self.width

    def is_boundary(self, line: str) -> bool:
        if "-DOCSTART-" in line or _STRUCTURE.fullmatch(line):
            return True
        if line == ",,," and (self.separator, self.width) == (",", 2) and not self.is_padded:
            return False  # A comma, tagged as one.
        return all(cell.strip() in ("", '""') for cell in line.split(self.separator))


def most(facts: Sequence[object]) -> bool:
    """Whether more than half are true."""
    return 2 * sum(map(bool, facts)) > len(facts)


def data_lines(lines: Sequence[str]) -> list[str]:
    """The first lines that are neither blank nor comments."""
    rows = (line for line in lines if line.strip() and not line.lstrip().startswith("#"))
    return list(itertools.islice((row for row in rows if "-DOCSTART-" not in row), SAMPLED_LINES))


def layout_of(lines: Sequence[str], options: TableOptions) -> Layout:
    """What most lines look like, so that an error points at the odd one."""
    if declared := next(filter(None, map(_DECLARATION.match, lines[:SAMPLED_LINES])), None):
        names = declared[1].lower().split()
        return Layout("\t", len(names), names, options.heading or 0, is_conllu=True)
    rows = data_lines(lines[options.heading or 0 :])
    layouts = _likeliest_layouts(rows, options)
    for layout in layouts:
        layout.is_padded = any(row.endswith(",") and row.strip(",") for row in rows)
        _find_heading(layout, lines, options.heading)
    layout, *rivals = [layout for layout in layouts if layout.names] or layouts
    layout.rival = rivals[0].separator if rivals else ""
    is_numbered = most([WORD_NUMBER.fullmatch(layout.cells(row)[0]) for row in rows])
    if is_numbered and layout.width == len(CONLLU_COLUMNS):
        layout.names = layout.names or CONLLU_COLUMNS
        layout.is_conllu = layout.names[1] == "form"
        # CoNLL-U has no quoting, unless a spreadsheet has saved it.
        layout.may_quote = any(line.startswith(('"', 9 * "\t")) for line in lines[:SAMPLED_LINES])
    return layout


def _likeliest_layouts(rows: list[str], options: TableOptions) -> list[Layout]:
    """The one that gives the most rows the same width, or several in a draw."""
    given = SEPARATORS.get(options.separator, options.separator)
    counted = []
    for separator in [given] if given else SEPARATORS.values():
        widths: Counter[int] = Counter()
        for row in rows:
            ways = readings(row, separator)
            if separator == "\t":
                ways = (text.split("\t") for text in (row.rstrip(" \t"), row))
            widths.update(width for width in dict.fromkeys(map(len, ways)) if width > 1)
        width, count = widths.most_common(1)[0] if widths else (1, 0)
        counted.append((count, Layout(separator, width)))
    most_rows = max(count for count, _ in counted)
    if 2 * most_rows < len(rows) and not options.ragged:
        return [Layout("\t", 1)]
    best = [layout for count, layout in counted if count == most_rows]
    # Words have no tabs in them, and do not all end in a comma, as they would in `word, tag`.
    for layout in best:
        if layout.separator == " " and not given and most(["\t" in row.strip() for row in rows]):
            layout.separator = "\t"
        if layout.separator == "\t" or all(f"{layout.separator} " in row for row in rows):
            return [layout]
    return best


def _find_heading(layout: Layout, lines: Sequence[str], given: int | None) -> None:
    """Find the columns' names and whatever is above them, or else a title."""
    if given is not None:
        layout.preamble = given
        if 0 < given <= len(lines) and layout.fits(lines[given - 1]):
            layout.names = [name.lower() for name in layout.cells(lines[given - 1])]
        return
    sample = enumerate(lines[:SAMPLED_LINES], 1)
    filled = [(number, line) for number, line in sample if not layout.is_boundary(line)]
    endings = Counter(layout.cells(line)[-1] for _, line in filled)
    is_title = layout.width > 1 and len(filled) > 3
    for number, line in filled[:_LONGEST_TITLE]:
        for cells in map(layout.cells, (line.lstrip("# "), line)):
            names = [name.lower() for name in cells]
            if len(names) == layout.width > 1 and _are_names(names):
                layout.names, layout.preamble = names, number
                return
        if line.startswith("#"):
            continue
        if cells[-1] and endings[cells[-1]] > 1:
            return
        has_columns = layout.fits(line) and any(cells[1:])
        has_columns = "\t" in line.strip() if layout.separator == "\t" else has_columns
        # One word right above the table is more likely a word that lacks its tag.
        is_apart = number < len(lines) and layout.is_boundary(lines[number])
        if is_title := is_title and not has_columns and (is_apart or " " in line.strip()):
            layout.preamble = number


def _are_names(names: list[str]) -> bool:
    """Whether one is a name for words, and another is for tags or ids."""
    has_tags = any(map(TAG_NAME.fullmatch, names))
    if not any(map(_WORD_NAME.fullmatch, names)) and "text" not in names:
        return has_tags and "sentence" in names
    others = set(CONLLU_COLUMNS) - {"form"}
    return has_tags or any(name in others or SENTENCE_NAME.fullmatch(name) for name in names)
