"""A file's rows of words, sentence by sentence, and the choice of a column among them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fluidc.recipes.tables.layouts import Layout
from fluidc.recipes.tables.options import TableOptions
from fluidc.recipes.text import excerpt, line_error, source_name


class Row(NamedTuple):
    line_number: int
    cells: list[str]


@dataclass
class Table:
    path: str
    lines: Sequence[str]
    layout: Layout
    options: TableOptions
    # What the options for this file begin with, such as `--dev-`.
    prefix: str
    sentences: list[list[Row]] = field(default_factory=list)
    word_at: int = 0
    # The columns of word numbers and of ids.
    markers: list[int] = field(default_factory=list)
    # What a range such as `1-2` spells as one, and its words.
    contractions: list[tuple[str, list[str]]] = field(default_factory=list)
    # What joins a word to its tag, in lines of pairs.
    mark: str = ""

    def rows(self) -> Iterator[Row]:
        return (row for rows in self.sentences for row in rows)

    def column(self, position: int) -> list[str]:
        """Its cells in the rows that have the table's width."""
        return [cells[position] for _, cells in self.rows() if len(cells) == self.layout.width]

    def free_columns(self) -> list[int]:
        """Those that have something, and not numbers or ids."""
        positions = (p for p in range(self.layout.width) if p not in self.markers)
        return [position for position in positions if any(self.column(position))]

    def cells_at(self, position: int) -> list[list[str]]:
        """A cell for each word, sentence by sentence."""
        width = self.layout.width
        if not self.options.ragged:
            position = -1 if position == width - 1 else position
            # MeCab leaves out columns between a word and its tag, but a line may also be cut short.
            is_at_end = position in (0, -1) and self.layout.separator == "\t" and width > 2
            endings = set(self.column(-1)) if is_at_end and not self.layout.names else set()
            for row in self.rows():
                if len(row.cells) != width and (len(row.cells) < 3 or row.cells[-1] not in endings):
                    raise self._wrong_width(row)
        return [[self.cell(row, position) for row in rows] for rows in self.sentences]

    def cell(self, row: Row, position: int) -> str:
        if not -len(row.cells) <= position < len(row.cells):
            raise self._wrong_width(row)
        return row.cells[position]

    def _wrong_width(self, row: Row) -> ValueError:
        problem = (
            f"expected {self.layout.width} columns, but got {len(row.cells)} in "
            f"{excerpt(self.lines[row.line_number - 1])}. Mend the line, or give "
            f"{self.prefix}separator, {self.prefix}heading or {self.prefix}ragged"
        )
        return line_error(self.path, row.line_number, problem)

    def refusal(self, problem: str, *options: str) -> ValueError:
        remedy = " or ".join(self.prefix + option for option in options)
        return ValueError(f"{source_name(self.path)}: {problem}; give {remedy}")

    def position(self, option: str, choice: str = "") -> int:
        """That of the column that an option names. A negative number counts from the end."""
        names, width = self.layout.names, self.layout.width
        choice = choice or getattr(self.options, option.replace("-", "_"))
        if choice in names:
            return names.index(choice)
        if choice.removeprefix("-").isdecimal() and 1 <= abs(number := int(choice)) <= width:
            if number > 0:
                return number - 1
            return number if self.options.ragged else width + number
        choices = ", ".join([*filter(None, names), f"a number from 1 to {width}"])
        problem = f"{self.prefix}{option} is '{choice}', but this file takes {choices}"
        raise ValueError(f"{source_name(self.path)}: {problem}")

    def describe(self, position: int) -> str:
        position %= self.layout.width
        name = self.layout.names[position] if self.layout.names else ""
        return f"column {position + 1}" + (f" ({name})" if name else "")

    def examples(self, position: int) -> str:
        commonest = Counter(self.column(position)).most_common(3)
        return f"{self.describe(position)} has {', '.join(excerpt(cell) for cell, _ in commonest)}"
