"""Pretrained word vectors, in the text formats of word2vec, GloVe and fastText."""

import itertools
import re
import unicodedata
from collections.abc import Container

import numpy as np

from fluidc.recipes.recipe import Array
from fluidc.recipes.tagged_text import BLANK_WORD, LONGEST_LINE
from fluidc.recipes.text import arriving_lines, excerpt, line_error, source_name

# These files list the commonest words first.
COMMON_WORDS = 50_000

_COUNTS = re.compile(r"([0-9]{1,12}) ([0-9]{1,6})")
_FRACTION = re.compile(r"-?[0-9]+(\.[0-9]+(e[-+]?[0-9]+)?|e-[0-9]+)", re.I)


def read_vectors(path: str, wanted: Container[str]) -> tuple[list[str], Array]:
    """The commonest and the wanted words, and a row for each, scaled to a mean square of 1."""
    rows: dict[str, Array] = {}
    width = count = promised = 0
    lines = itertools.chain.from_iterable(arriving_lines(path, longest=LONGEST_LINE))
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        # Other kinds of white space may be a word, or part of one.
        fields = list(filter(None, line.replace("\t", " ").split(" ")))
        if not width:
            if counts := _COUNTS.fullmatch(" ".join(line.split())):
                promised, width = int(counts[1]), int(counts[2])
                continue
            width = _width_of(path, number, fields)
        count += 1
        word = _word_of(path, number, line, fields, width)
        if word not in rows and (count <= COMMON_WORDS or word in wanted):
            rows[word] = _numbers(path, number, fields[-width:])
    if count < promised:
        raise ValueError(f"{source_name(path)}: expected {promised:,} vectors, but got {count:,}")
    if not any(word in wanted for word in rows):
        raise ValueError(f"{source_name(path)}: there is no vector for any of the tagged words")
    table = np.stack(list(rows.values()))
    table /= np.sqrt(np.mean(np.square(table), dtype=np.float64)) or 1
    return list(rows), table


def _width_of(path: str, number: int, fields: list[str]) -> int:
    """How many numbers the first word has, in a file that does not say."""
    if width := len(list(itertools.takewhile(_is_number, reversed(fields[1:])))):
        return width
    problem = f"expected a word and numbers, with spaces between, in {excerpt(' '.join(fields))}"
    raise line_error(path, number, problem)


def _is_number(field: str) -> bool:
    try:
        float(field)
    except ValueError:
        return False
    return True


def _word_of(path: str, number: int, line: str, fields: list[str], width: int) -> str:
    """What is before the numbers. A few of GloVe's words have spaces in them."""
    pieces = fields[:-width]
    # Vectors of characters may have one for the space.
    if len(fields) == width and line[0] in " \t" and _is_number(fields[0]):
        return BLANK_WORD
    if not pieces or (len(pieces) > 1 and _FRACTION.fullmatch(pieces[-1])):
        problem = f"expected a word and {width} numbers, but got {len(fields) - 1}"
        raise line_error(path, number, problem)
    return unicodedata.normalize("NFC", " ".join(pieces))


def _numbers(path: str, number: int, fields: list[str]) -> Array:
    try:
        row = np.array(fields, np.float64)
    except ValueError as error:
        raise line_error(path, number, f"expected a word and numbers: {str(error)[:80]}") from None
    if not (np.abs(row) < 1e18).all():
        raise line_error(path, number, "expected finite numbers, below 1e18")
    return row.astype(np.float32)
