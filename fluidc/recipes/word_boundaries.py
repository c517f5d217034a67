"""Where the words of a text end, as far as a corpus's words tell.

What is between two spaces is cut, beside its marks, into the words that are likeliest by their
counts. A word that the corpus lacks counts by how many of the corpus's words have its shape:

    London,     -> London ,       `,` is common, and no word is letters and a comma
    3.50        -> 3.50           many words are digits, a full stop and digits
    L'usine     -> L' usine       if `l'` is a word
    well-known  -> well - known   if `-` is commoner than words with a hyphen, and else it is whole
"""

import itertools
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

# Word processors curl the quotation marks that corpora have straight.
_STRAIGHT = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")
_ADDRESS = re.compile(r"((?:https?://|www\.)\S*[\w/=]|\w[\w.+-]{0,63}@[\w.-]*\w)", re.I)
# In a shape. A mark stands for itself.
_ONE_LETTER, _LETTERS, _NUMBER, _EDGE = "l", "a", "0", ""
# More marks than this between two spaces are no prose, and only the ends are cut.
_MOST_RUNS = 24

# These were chosen on the dev part of the English Web Treebank.
# Taken off each count, since a spelling that comes once may be a slip.
_DISCOUNT = 0.9
# The count of a mark that the corpus lacks.
_UNSEEN_MARK = 0.5
# The count of a step from one part of a shape to the next that the corpus lacks.
_UNSEEN_STEP = 0.1
# The weight of a shape's steps, beside the count of the whole shape.
_STEPS_WEIGHT = 0.2
# In nats, for each character of a run that the corpus lacks.
_CHARACTER_COST = 3.0


def plain(word: str) -> str:
    """The spelling under which a word is counted."""
    return unicodedata.normalize("NFC", word).lower().translate(_STRAIGHT)


def is_mark(character: str) -> bool:
    return unicodedata.category(character)[0] in "PS"


def word_counts(sentences: Sequence[list[str]]) -> list[str]:
    """What `Boundaries` learns from: `word<TAB>count<TAB>count before a letter or a digit`."""
    counts: Counter[str] = Counter()
    leading: Counter[str] = Counter()
    pairs = Counter(pair for words in sentences for pair in itertools.pairwise([*words, "."]))
    for (word, following), count in pairs.items():
        counts[plain(word)] += count
        if not is_mark(following[0]):
            leading[plain(word)] += count
    return [f"{word}\t{count}\t{leading[word]}" for word, count in sorted(counts.items())]


def assumed_counts(words: Collection[str]) -> list[str]:
    """For an older model, which has only the words. Marks and clitics are taken to be common."""
    common = len(words) // 20 + 1
    counts = {word: common if any(map(is_mark, word)) else 1 for word in sorted(map(plain, words))}
    return [f"{word}\t{count}\t{0 if word == '.' else count}" for word, count in counts.items()]


def runs_of(text: str) -> list[str]:
    """Letters and digits, or one mark and its repeats. An accent stays with what it is on."""
    starts, last_mark = [], None
    for place, character in enumerate(text):
        if place and unicodedata.category(character) in ("Mn", "Mc", "Me", "Cf"):
            continue
        mark = character if is_mark(character) else ""
        if mark != last_mark:
            starts.append(place)
        last_mark = mark
    return [text[start:end] for start, end in itertools.pairwise([*starts, len(text)])]


def _kind_of(run: str) -> str:
    if is_mark(run[0]):
        return run[:2]
    if run[0].isdecimal():
        return _NUMBER
    return _ONE_LETTER if len(run) == 1 else _LETTERS


class Boundaries:
    def __init__(self, word_counts: Iterable[str]) -> None:
        self.counts: Counter[str] = Counter()
        self._leading: Counter[str] = Counter()
        # These two count occurrences, and the next three distinct words.
        self._runs: Counter[str] = Counter()
        self._kinds: Counter[str] = Counter()
        self._shapes: Counter[tuple[str, ...]] = Counter()
        self._steps: Counter[tuple[str, str]] = Counter()
        self._steps_from: Counter[str] = Counter()
        for entry in word_counts:
            word, count, leading = entry.rsplit("\t", 2)
            self.counts[word], self._leading[word] = int(count), int(leading)
            self._learn(word, int(count))
        self._total = self.counts.total()
        self._clitics = {word for word in self.counts if word[1:2] == "'" and word[2:].isalpha()}

    def _learn(self, word: str, count: int) -> None:
        runs = runs_of(word)
        shape = tuple(map(_kind_of, runs))
        for run, kind in zip(runs, shape, strict=True):
            self._runs[run] += count
            self._kinds[kind] += count
        if len(shape) > 1:
            self._shapes[shape] += 1
            self._steps.update(itertools.pairwise([_EDGE, *shape, _EDGE]))
            self._steps_from.update([_EDGE, *shape])

    def cut(self, piece: str) -> list[str]:
        """The words of some text that has no white space."""
        if piece.isalnum():
            return [piece]
        words = []
        for place, part in enumerate(_ADDRESS.split(piece)):
            is_address = place % 2 == 1
            if is_address:
                words.append(part)
            elif part:
                words += self._likeliest_words(part)
        return words

    def _likeliest_words(self, piece: str) -> list[str]:
        places = self._places_to_cut(piece)
        # For each place, the likeliest words up to it, and their log-probability.
        best: dict[int, tuple[float, list[str]]] = {0: (0.0, [])}
        for end in places:
            is_leading = end < len(piece) and not is_mark(piece[end])
            best[end] = max(
                (score + self._score(piece[start:end], is_leading), [*words, piece[start:end]])
                for start, (score, words) in best.items()
            )
        return best[len(piece)][1]

    def _places_to_cut(self, piece: str) -> list[int]:
        runs = runs_of(piece)
        ends = list(itertools.accumulate(map(len, runs)))
        if len(runs) > _MOST_RUNS:
            return ends[:2] + ends[-4:]
        # A clitic may begin with a letter, as n't does.
        clitics = {
            ends[n] - 1
            for n in range(len(runs) - 2)
            if len(runs[n]) > 1 and plain(piece[ends[n] - 1 : ends[n + 2]]) in self._clitics
        }
        return sorted({*ends, *clitics})

    def _score(self, word: str, is_leading: bool) -> float:
        """The log-probability of a word. If `is_leading`, a letter or a digit follows at once."""
        word = plain(word)
        runs = runs_of(word)
        shape = tuple(map(_kind_of, runs))
        if len(runs) == 1 and not is_mark(word[0]):
            # On the scale of a longer word's parts, so that the spelling weighs the same in both.
            return math.log((self._kinds[shape[0]] + 1) / self._total) + self._spelling(runs)
        score = math.log(self._words_shaped(shape)) + self._spelling(runs)
        if count := self.counts[word]:
            score = math.log(count - _DISCOUNT + math.exp(score))
        if is_leading:
            # A full stop is common, but not right before a letter.
            score += math.log((self._leading[runs[-1]] + 1) / (self.counts[runs[-1]] + 1))
        return score - math.log(self._total)

    def _words_shaped(self, shape: tuple[str, ...]) -> float:
        """How many new words of this shape to expect in a text as long as the corpus."""
        if len(shape) == 1:
            return _UNSEEN_MARK
        expected = _STEPS_WEIGHT * (self._steps_from[_EDGE] + 0.1)
        for before, after in itertools.pairwise([_EDGE, *shape[:_MOST_RUNS], _EDGE]):
            expected *= (self._steps[before, after] + _UNSEEN_STEP) / (self._steps_from[before] + 5)
        return self._shapes[shape] + expected

    def _spelling(self, runs: list[str]) -> float:
        """The log-probability of the letters and digits, given the shape."""
        total = 0.0
        for run in runs:
            if is_mark(run[0]):
                continue
            if count := self._runs[run]:
                total += math.log(count / self._kinds[_kind_of(run)])
            else:
                total -= math.log(self._total) + _CHARACTER_COST * len(run)
        return total
