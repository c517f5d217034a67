"""Cuts a line of text into the words that a tagger takes."""

import re
import unicodedata
from collections.abc import Container, Iterator

SPLITS = ("spaces", "tabs", "punctuation", "characters")

_CLITIC = re.compile(r"(?<=\w)(n['\u2019]t|['\u2019](s|re|ve|ll|d|m))$", re.I)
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
    if all(piece.lower() in known or len(piece) == 1 for piece in pieces):
        return pieces
    return list(unicodedata.normalize("NFC", (" " if " " in known else "").join(pieces)))


def _is_punctuation(character: str) -> bool:
    return unicodedata.category(character).startswith(("P", "Sc"))


def _without_punctuation(piece: str, known: Container[str]) -> Iterator[str]:
    """Peel marks off both ends, until what is left is a word."""
    trailing = []
    for _ in range(_LONGEST_PUNCTUATION):
        if len(piece) == 1 or piece.lower() in known:
            break
        if _is_punctuation(piece[0]):
            rest = piece.lstrip(piece[0]) or piece
            if rest == piece:
                break
            yield piece[: -len(rest)]
            piece = rest
        elif _is_punctuation(piece[-1]):
            rest = piece.rstrip(piece[-1])
            trailing.append(piece[len(rest) :])
            piece = rest
        elif (clitic := _CLITIC.search(piece)) and clitic[0].lower() in known:
            trailing.append(clitic[0])
            piece = piece[: clitic.start()]
        else:
            break
    yield piece
    yield from reversed(trailing)
