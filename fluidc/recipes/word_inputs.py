"""What the tagger is told about a word: its features, its characters and its pretrained vector."""

import itertools
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

import fluidc as fluid
from fluidc.recipes.recipe import Array, Feed, Vocabulary

_FIRST_KINDS = ("word", "shape", "end1", "end2", "end3", "end4", "start1", "start2", "start3")
_LATER_KINDS = ("cased", "end5", "lower4", "lower5", "length", "stem", "longer")
# By the setting `design`. Saved models depend on these, and on the values that they are given.
FEATURE_KINDS = {1: _FIRST_KINDS, 2: _FIRST_KINDS + _LATER_KINDS}
SHORTEST_STEM, LONGEST_ENDING = 3, 4
COMMON_ENDINGS = 6
# Of a longer word, this many characters are read at each end.
CHARACTERS_AT_AN_END = 8


def composed(word: str) -> str:
    return unicodedata.normalize("NFC", word)


def ragged(rows: Array, lengths: Sequence[int]) -> fluid.LoDTensor:
    return fluid.create_lod_tensor(rows, [lengths], fluid.CPUPlace())


def _cuts(word: str) -> Iterator[tuple[str, str]]:
    """The word as a stem and an ending, with the longest stem first."""
    for size in range(1, min(LONGEST_ENDING, len(word) - SHORTEST_STEM) + 1):
        yield word[:-size], word[-size:]


def usual_tags(tagged_words: Iterable[tuple[str, str]]) -> list[str]:
    """For each lower-cased word, `word<TAB>tags`: its commonest tag, and a second if common."""
    counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for (word, tag), count in Counter(tagged_words).items():
        counts[composed(word).lower()][tag.replace("\t", " ")] += count
    entries = []
    for word, tags in sorted(counts.items()):
        (first, _), *others = tags.most_common(2)
        usual = [first, *(tag for tag, count in others if count >= 0.15 * tags.total())]
        entries.append(f"{word}\t{'|'.join(usual)}")
    return entries


class WordFeatures:
    """Describes a word by its spelling, and by the tags of other words that share its stem."""

    def __init__(self, design: int, usual_tags: list[str]) -> None:
        self.kinds = FEATURE_KINDS[design]
        entries = (entry.rpartition("\t") for entry in usual_tags)
        self._tags = {word: tags for word, _, tags in entries}
        cuts = itertools.chain.from_iterable(map(_cuts, self._tags))
        endings = Counter(ending for stem, ending in cuts if stem in self._tags)
        self._endings = [ending for ending, _ in endings.most_common(COMMON_ENDINGS)]

    def of(self, word: str) -> list[str]:
        """One feature of each kind, as `kind:value`."""
        word = composed(word)
        classes = (
            "A" if c.isupper() else "a" if c.isalpha() else "0" if c.isdigit() else c for c in word
        )
        shape = "".join(key for key, _ in itertools.groupby(classes))[:5]
        lower = word.lower()
        values = [lower, shape, *(lower[-n:] for n in (1, 2, 3, 4))]
        values += [word[:n] for n in (1, 2, 3)]
        if self.kinds != _FIRST_KINDS:
            values += [word, lower[-5:], lower[:4], lower[:5], f"{shape[:2]}{min(len(word), 10)}"]
            values += [self._stem(lower), self._longer_words(lower)]
        return [f"{kind}:{value}" for kind, value in zip(self.kinds, values, strict=True)]

    # Neither looks at the word's own tags, so they mean the same for a word that training lacked.

    def _stem(self, word: str) -> str:
        """`walked` gives `ed+VERB|NOUN`, the tags of `walk`."""
        known = ((stem, ending) for stem, ending in _cuts(word) if stem in self._tags)
        return next((f"{ending}+{self._tags[stem]}" for stem, ending in known), "")

    def _longer_words(self, word: str) -> str:
        """`walk` gives `s+NOUN,ed+VERB`, the commonest tags of `walks` and `walked`."""
        found = ((ending, self._tags.get(word + ending)) for ending in self._endings)
        return ",".join(f"{ending}+{tags.partition('|')[0]}" for ending, tags in found if tags)

    def chosen(self, words: Iterable[str]) -> list[str]:
        """Every word, and the other features that occur more than once."""
        counts: Counter[str] = Counter()
        for word, count in Counter(words).items():
            for feature in self.of(word):
                counts[feature] += count
        return sorted(f for f, count in counts.items() if count > 1 or f.startswith("word:"))


def _numbered(entries: list[str], first: int) -> dict[str, int]:
    return {entry: number for number, entry in enumerate(entries, first)}


class WordInputs:
    """Numbers words as a model's vocabulary does."""

    def __init__(self, design: int, vocabulary: Vocabulary) -> None:
        self._features = WordFeatures(design, vocabulary["usual_tags"])
        self.kinds = len(self._features.kinds)
        # The first ids stand for the unknown feature of each kind; elsewhere that is 0.
        self._feature_ids = _numbered(vocabulary["features"], self.kinds)
        self._character_ids = _numbered(vocabulary["characters"], 1)
        self._vector_ids = _numbered(vocabulary["vector_words"], 1)

    def feature_ids(self, words: Sequence[str]) -> Array:
        """`[words, kinds]` ids."""
        places = _numbered(list(dict.fromkeys(words)), 0)
        rows = [
            [self._feature_ids.get(f, kind) for kind, f in enumerate(self._features.of(word))]
            for word in places
        ]
        table = np.array(rows, np.int64).reshape(-1, self.kinds)
        return table[[places[word] for word in words]]

    def vector_ids(self, words: Sequence[str]) -> Array:
        """Each word's row, or else that of its lower case, or else 0."""
        ids = self._vector_ids
        return _column([ids.get(word) or ids.get(word.lower(), 0) for word in map(composed, words)])

    def feed(self, words: Sequence[str], lengths: list[int], feature_ids: Array) -> Feed:
        """The network's inputs for sentences of these lengths."""
        feed = {"features": ragged(feature_ids, lengths)}
        if self._character_ids:
            places = _numbered(list(dict.fromkeys(words)), 0)
            spellings = list(map(_shortened, places))
            ids = [self._character_ids.get(character, 0) for character in "".join(spellings)]
            feed["spellings"] = ragged(_column(ids), list(map(len, spellings)))
            feed["spelling_ids"] = ragged(_column([places[word] for word in words]), lengths)
        if self._vector_ids:
            feed["vector_ids"] = ragged(self.vector_ids(words), lengths)
        return feed


def _shortened(word: str) -> str:
    word = composed(word)
    if len(word) > 2 * CHARACTERS_AT_AN_END:
        return word[:CHARACTERS_AT_AN_END] + word[-CHARACTERS_AT_AN_END:]
    return word


def _column(ids: list[int]) -> Array:
    return np.array(ids, np.int64)[:, None]
