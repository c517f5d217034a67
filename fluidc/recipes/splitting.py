"""Cuts a line of text into the words that a tagger takes."""

import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator

from fluidc.recipes.text import excerpt
from fluidc.recipes.word_boundaries import Boundaries, is_mark, plain, runs_of

SPLITS = ("spaces", "tabs", "punctuation", "characters")

# Thai and Lao, Myanmar, Khmer, kana and Han, which are written without spaces between words.
_UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")
# A name, a hashtag or a number, of which the first mark is a part.
_MARKED_WORD = re.compile(r"[@#][^\W\d]|[-.]\d")
_MOST_SPACED_PARTS = 6


def usual_contractions(
    contractions: list[tuple[str, list[str]]], words: Iterable[str]
) -> list[str]:
    """`du<TAB>de<TAB>le`, for each spelling that usually stands for the same several words."""
    found = Counter((plain(whole), *map(plain, parts)) for whole, parts in contractions)
    totals = Counter(map(plain, words)) if found else Counter()
    totals.update(plain(whole) for whole, _ in contractions)
    usual = (key for key, count in found.items() if 3 * count > 2 * totals[key[0]])
    return sorted("\t".join(key) for key in usual if len(key) > 2 and all(key))


class Splitter:
    """`word_counts` and `contractions` are what the functions of those names give."""

    def __init__(self, word_counts: list[str], contractions: list[str]) -> None:
        self._boundaries = Boundaries(word_counts)
        self._known = known = self._boundaries.counts
        entries = (entry.split("\t") for entry in contractions)
        self._contractions = {whole: parts for whole, *parts in entries}
        self._takes_characters = sum(len(word) == 1 for word in known) > 0.95 * len(known)
        self._spaced_openings = {word.split()[0] for word in known if len(word.split()) > 1}
        unspaced = sorted(len(word) for word in known.elements() if _UNSPACED.search(word))
        # Nine in ten of such words are no longer. None in a corpus of another script.
        self._usual_length = None
        if len(unspaced) > 0.1 * known.total():
            self._usual_length = unspaced[int(0.9 * len(unspaced))]

    def split(self, line: str, how: str = "") -> list[str]:
        """The line's words. Without `how`, they are cut as the training words were."""
        if how not in ("", *SPLITS):
            raise ValueError(f"split must be one of {', '.join(SPLITS)}, but is {how!r}")
        if how == "tabs" or (not how and self._spaced_openings and "\t" in line.strip()):
            return [word for field in line.split("\t") if (word := field.strip())]
        pieces = line.split()
        if how == "spaces":
            return pieces
        if how == "characters" or (not how and self._takes_characters):
            return self._characters(pieces)
        words = [word for piece in pieces for word in self._boundaries.cut(piece)]
        if self._contractions:
            words = [part for word in words for part in self._expanded(word)]
        if how == "punctuation":
            words = [part for word in words for part in self._peeled(word)]
        self._check_is_cut(words)
        return list(self._joined(words))

    def pieces(self, line: str) -> list[str]:
        """The fewest words that a line can have."""
        pieces = line.split()
        return self._characters(pieces) if self._takes_characters else list(self._joined(pieces))

    def _characters(self, pieces: list[str]) -> list[str]:
        if all(plain(piece) in self._known or len(piece) == 1 for piece in pieces):
            return pieces
        return list(unicodedata.normalize("NFC", (" " if " " in self._known else "").join(pieces)))

    def _expanded(self, word: str) -> list[str]:
        if not (parts := self._contractions.get(plain(word))):
            return [word]
        if "".join(parts) == plain(word) and len(word) == len(plain(word)):
            ends = itertools.accumulate(map(len, parts), initial=0)
            return [word[start:end] for start, end in itertools.pairwise(ends)]
        return [parts[0].capitalize() if word[0].isupper() else parts[0], *parts[1:]]

    def _peeled(self, word: str) -> list[str]:
        """Apart from the marks at its ends, unless training had it so."""
        runs = runs_of(word)
        letters = [place for place, run in enumerate(runs) if not is_mark(run[0])]
        if plain(word) in self._known or not letters:
            return [word]
        start, end = letters[0], letters[-1] + 1
        if start and _MARKED_WORD.match("".join(runs[start - 1 : start + 1])):
            start -= 1
        return [*runs[:start], "".join(runs[start:end]), *runs[end:]]

    def _joined(self, words: list[str]) -> Iterator[str]:
        """With the longest training words that have spaces in them, as Vietnamese has."""
        start = 0
        while start < len(words):
            end = start + 1
            if self._spaced_openings and plain(words[start]) in self._spaced_openings:
                ends = range(end, min(start + _MOST_SPACED_PARTS, len(words)) + 1)
                known = (e for e in ends if plain(" ".join(words[start:e])) in self._known)
                end = max(known, default=end)
            yield " ".join(words[start:end])
            start = end

    def _check_is_cut(self, words: list[str]) -> None:
        """Refuse a line that is mostly long, unknown stretches of a script without spaces."""
        if self._usual_length is None:
            return
        unspaced = [word for word in words if _UNSPACED.search(word)]
        unknown = [word for word in unspaced if plain(word) not in self._known]
        are_long = len("".join(unspaced)) > self._usual_length * len(unspaced)
        if are_long and 2 * len(unknown) >= len(unspaced):
            raise ValueError(
                f"the tagger cannot cut {excerpt(max(unknown, key=len))} into words. Put spaces "
                "between them, as its training data had; if it is one word, split at spaces "
                '(--split spaces, or split="spaces")'
            )
