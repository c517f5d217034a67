"""Pretrained word vectors, in the text formats of word2vec, GloVe and fastText."""

import itertools
import re
import unicodedata
from collections.abc import Container

import numpy as np

from fluidc.recipes.recipe import Array
from fluidc.recipes.tagged_text import LONGEST_LINE
from fluidc.recipes.text import arriving_lines, line_error, source_name

# These files list the commonest words first.
COMMON_WORDS = 50_000

_COUNTS = re.compile(r"([0-9]{1,12}) ([0-9]{1,6})")
_FIELD = re.compile(r"[^ \t]+")


def read_vectors(path: str, wanted: Container[str]) -> tuple[list[str], Array]:
    """The commonest and the wanted words, and a row for each, scaled to a mean square of 1."""
    rows: dict[str, Array] = {}
    width = count = promised = 0
    for number, line in enumerate(
        itertools.chain.from_iterable(arriving_lines(path, LONGEST_LINE)), 1
    ):
        if not line.strip():
            continue
        if not width and (counts := _COUNTS.fullmatch(" ".join(line.split()))):
            promised, width = int(counts[1]), int(counts[2])
            continue
        count += 1
        fields = _FIELD.findall(line)
        width = width or max(len(fields) - 1, 1)
        # A few of GloVe's words have spaces in them.
        word = unicodedata.normalize("NFC", " ".join(fields[:-width]))
        if len(fields) <= width or (len(fields) > width + 1 and _is_decimal(fields[-width - 1])):
            raise line_error(
                path, number, f"expected a word and {width} numbers, but got {len(fields) - 1}"
            )
        if word not in rows and (count <= COMMON_WORDS or word in wanted):
            rows[word] = _numbers(path, number, fields[-width:])
    if count < promised:
        raise ValueError(f"{source_name(path)}: expected {promised:,} vectors, but got {count:,}")
    if not any(word in wanted for word in rows):
        raise ValueError(f"{source_name(path)}: there is no vector for any of the tagged words")
    table = np.stack(list(rows.values()))
    table /= np.sqrt(np.mean(np.square(table), dtype=np.float64)) or 1
    return list(rows), table


def _is_decimal(field: str) -> bool:
    return bool(re.fullmatch(r"-?[0-9]+\.[0-9]+", field))


def _numbers(path: str, number: int, fields: list[str]) -> Array:
    try:
        row = np.array(fields, np.float64)
    except ValueError as error:
        raise line_error(path, number, f"expected a word and numbers: {str(error)[:80]}") from None
    if not (np.abs(row) < 1e18).all():
        raise line_error(path, number, "expected finite numbers, below 1e18")
    return row.astype(np.float32)
