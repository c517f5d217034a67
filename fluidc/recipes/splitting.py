"""Cuts a line of text into the words that a tagger takes."""

import re
import unicodedata
from collections.abc import Container, Iterator

SPLITS = ("spaces", "tabs", "punctuation", "characters")

_CLITIC = re.compile(r"(?<=\w)(n['\u2019]t|['\u2019](s|re|ve|ll|d|m))$", re.I)
# A name, a hashtag or a number, of which the first mark is a part.
_MARKED_WORD = re.compile(r"[@#][^\W\d]|[-.]\d")
_LONGEST_PUNCTUATION = 8


def split_words(line: str, how: str, known: Container[str]) -> list[str]:
    """`known` has the training words in lower case. Those stay whole."""
    if how not in SPLITS:
        raise ValueError(f"split must be one of {', '.join(SPLITS)}, but is {how!r}")
    if how == "tabs":
        return [word for field in line.split("\t") if (word := field.strip())]
    pieces = line.split()
    if how == "spaces":
        return pieces
    if how == "punctuation":
        return [word for piece in pieces for word in _without_punctuation(piece, known)]
    if all(_is_known(piece, known) or len(piece) == 1 for piece in pieces):
        return pieces
    return list(unicodedata.normalize("NFC", (" " if " " in known else "").join(pieces)))


def _is_known(word: str, known: Container[str]) -> bool:
    """Word processors curl the apostrophes that corpora have straight."""
    word = unicodedata.normalize("NFC", word).lower()
    return word in known or word.replace("\u2019", "'") in known


def _is_punctuation(character: str) -> bool:
    return unicodedata.category(character).startswith(("P", "Sc"))


def _without_punctuation(piece: str, known: Container[str]) -> Iterator[str]:
    """Peel marks off both ends, until what is left is a word."""
    trailing = []
    for _ in range(_LONGEST_PUNCTUATION):
        if len(piece) == 1 or _is_known(piece, known):
            break
        if _is_punctuation(piece[0]) and not _MARKED_WORD.match(piece):
            if not (rest := piece.lstrip(piece[0])):
                break
            yield piece[: -len(rest)]
            piece = rest
        elif _is_punctuation(piece[-1]):
            rest = piece.rstrip(piece[-1])
            trailing.append(piece[len(rest) :])
            piece = rest
        elif (clitic := _CLITIC.search(piece)) and _is_known(clitic[0], known):
            trailing.append(clitic[0])
            piece = piece[: clitic.start()]
        else:
            break
    yield piece
    yield from reversed(trailing)
