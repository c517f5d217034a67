"""A bidirectional GRU tagger over words and their spelling, with a CRF on request."""

import argparse
import itertools
import math
import sys
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import numpy as np

import fluidc as fluid
from fluidc import distributed, layers
from fluidc.recipes.chunks import count_chunks, marks_chunks
from fluidc.recipes.recipe import (
    Array,
    Batch,
    Corpus,
    Model,
    Network,
    Settings,
    Vocabulary,
    cross_entropy,
    dense,
    digest_of,
    dropout,
    own_share,
    weight,
)
from fluidc.recipes.tagged_text import Sentence, read_tagged
from fluidc.recipes.text import arriving_lines, source_name

FEATURE_KINDS = ("word", "shape", "end1", "end2", "end3", "end4", "start1", "start2", "start3")
SENTENCES_PER_STEP = 32
# Longer sentences are cut for training, as is a file that has no sentence breaks at all.
LONGEST_SENTENCE = 200
WORDS_PER_RUN = 4096


def features_of(word: str) -> list[str]:
    """One feature of each kind, as `kind:value`."""
    word = unicodedata.normalize("NFC", word)
    classes = (
        "A" if c.isupper() else "a" if c.isalpha() else "0" if c.isdigit() else c for c in word
    )
    shape = "".join(key for key, _ in itertools.groupby(classes))[:5]
    lower = word.lower()
    values = [lower, shape, *(lower[-n:] for n in (1, 2, 3, 4)), *(word[:n] for n in (1, 2, 3))]
    return [f"{kind}:{value}" for kind, value in zip(FEATURE_KINDS, values, strict=True)]


class FeatureIndex:
    """Numbers the features. The first ids stand for the unknown feature of each kind."""

    def __init__(self, features: list[str]) -> None:
        self._ids = {feature: n for n, feature in enumerate(features, len(FEATURE_KINDS))}

    def encode(self, words: Sequence[str]) -> Array:
        """`[words, kinds]` ids."""
        places = {word: place for place, word in enumerate(dict.fromkeys(words))}
        rows = [[self._ids.get(f, n) for n, f in enumerate(features_of(word))] for word in places]
        table = np.array(rows, np.int64).reshape(-1, len(FEATURE_KINDS))
        return table[[places[word] for word in words]]


def _ragged(rows: Array, lengths: Sequence[int]) -> fluid.LoDTensor:
    return fluid.create_lod_tensor(rows, [lengths], fluid.CPUPlace())


def _both_ways(x: fluid.Variable, hidden: int, name: str) -> fluid.Variable:
    def one_way(part: str, is_reverse: bool) -> fluid.Variable:
        gates = layers.fc(x, 3 * hidden, param_attr=weight(f"{part}_input"), bias_attr=False)
        return layers.dynamic_gru(gates, hidden, weight(part), weight(f"{part}_bias"), is_reverse)

    return layers.concat([one_way(f"{name}_forward", False), one_way(f"{name}_backward", True)], 1)


class Tagger(Model):
    default_settings: ClassVar[Settings] = {"hidden": 128, "seed": 0, "crf": False, "column": ""}
    vocabulary_parts = ("features", "tags")
    peak_learning_rate = 0.003

    def __init__(self, settings: Settings, vocabulary: Vocabulary) -> None:
        super().__init__(settings, vocabulary)
        self._index = FeatureIndex(vocabulary["features"])

    def build(self) -> Network:
        hidden, kinds = self.settings["hidden"], len(FEATURE_KINDS)
        ids = fluid.data("features", [-1, kinds], "int64", lod_level=1)
        targets = fluid.data("targets", [-1, 1], "int64", lod_level=1)
        size = [kinds + len(self.vocabulary["features"]), hidden]
        table = weight("embedding", fluid.initializer.Normal(0, 0.05))
        x = layers.reduce_sum(fluid.embedding(ids, size, is_sparse=True, param_attr=table), 1)
        for name in ("gru1", "gru2"):
            x = _both_ways(dropout(x, 0.3), hidden, name)
        scores = dense(dropout(x, 0.3), len(self.vocabulary["tags"]), "output")
        if self.settings["crf"]:
            costs = layers.linear_chain_crf(scores, targets, weight("transitions"))
            best = layers.crf_decoding(scores, weight("transitions"))
        else:
            costs = cross_entropy(scores, targets)
            # With its LoD, an export has the tags as [batch, time].
            best = layers.lod_reset(layers.argmax(scores, 1), scores)
        return Network([ids.name], [best], costs)

    def predict(self, path: str, **options: Any) -> None:
        if options:
            raise ValueError(f"--{next(iter(options))} is for a language model, not a tagger")
        for lines in arriving_lines(path):
            sentences = [words for words in map(str.split, lines) if words]
            for words, tags in zip(sentences, self.tag(sentences), strict=True):
                rows = (f"{word}\t{tag}\n" for word, tag in zip(words, tags, strict=True))
                sys.stdout.write("".join(rows) + "\n")
            sys.stdout.flush()

    def tag(self, sentences: Sequence[list[str]]) -> Iterator[list[str]]:
        """The tags of each sentence."""
        ends = itertools.accumulate(map(len, sentences))
        pairs = zip(sentences, ends, strict=True)
        for _, run in itertools.groupby(pairs, lambda pair: pair[1] // WORDS_PER_RUN):
            group = [words for words, _ in run]
            lengths = list(map(len, group))
            ids = self._index.encode([word for words in group for word in words])
            (best,) = self.infer({"features": _ragged(ids, lengths)}, self.network.outputs)
            tags = (self.vocabulary["tags"][n] for n in best.ravel().tolist())
            yield from (list(itertools.islice(tags, length)) for length in lengths)


class Treebank(Corpus[Tagger]):
    model_type = Tagger
    unit = "words"
    usual_epochs = 8

    def __init__(self, args: argparse.Namespace, settings: Settings) -> None:
        training, self._held_out = _training_and_held_out(args.train, args.dev, settings["column"])
        words = [word for sentence in training for word in sentence.words]
        tags = [tag for sentence in training for tag in sentence.tags]
        self.vocabulary = {"features": _chosen_features(words), "tags": sorted(set(tags))}
        self.digest = digest_of([training, self._held_out])
        self.summary = (
            f"{source_name(args.train)}: {len(words):,} words to train on, with {len(set(tags))} "
            f"tags; {sum(len(sentence.words) for sentence in self._held_out):,} words held out"
        )
        self._ids = FeatureIndex(self.vocabulary["features"]).encode(words)
        tag_ids = {tag: n for n, tag in enumerate(self.vocabulary["tags"])}
        self._targets = np.array([tag_ids[tag] for tag in tags], np.int64)[:, None]
        # Rare features are often hidden, so that the model learns to do without them.
        self._hiding_chance = 1 / (1 + np.bincount(self._ids.ravel())) + 0.05
        self._lengths = np.array([len(sentence.words) for sentence in training])
        self._starts = np.cumsum(self._lengths) - self._lengths
        per_step = min(max(len(training) // 100, 4), SENTENCES_PER_STEP)
        self.steps_per_epoch = math.ceil(len(training) / per_step)

    def plan(self, random: np.random.Generator) -> list[Array]:
        return np.array_split(random.permutation(len(self._lengths)), self.steps_per_epoch)

    def batch(self, samples: Array, random: np.random.Generator) -> Batch:
        # Dealing them out in order of length gives the ranks about as many words each.
        own = own_share(samples[np.argsort(self._lengths[samples], kind="stable")])
        lengths = self._lengths[own]
        shifts = self._starts[own] - (np.cumsum(lengths) - lengths)
        rows = np.repeat(shifts, lengths) + np.arange(lengths.sum())
        ids = self._ids[rows]
        is_hidden = random.random(ids.shape) < self._hiding_chance[ids]
        ids = np.where(is_hidden, np.arange(len(FEATURE_KINDS)), ids)
        feed = {
            "features": _ragged(ids, lengths.tolist()),
            "targets": _ragged(self._targets[rows], lengths.tolist()),
        }
        return Batch(feed, len(rows), int(self._lengths[samples].sum()))

    def evaluate(self, model: Tagger) -> dict[str, float]:
        own = own_share(self._held_out)
        labels = [sentence.tags for sentence in own]
        guesses = list(model.tag([sentence.words for sentence in own]))
        agreements = list(map(str.__eq__, itertools.chain(*labels), itertools.chain(*guesses)))
        right, words = distributed.all_sum(np.array([sum(agreements), len(agreements)])).tolist()
        scores = {"dev_accuracy": right / words}
        if marks_chunks(self.vocabulary["tags"]):
            counts = np.array(count_chunks(guesses, labels))
            guessed, true, matching = distributed.all_sum(counts).tolist()
            scores["dev_chunk_f1"] = 2 * matching / max(guessed + true, 1)
        return scores


def _training_and_held_out(
    train: str, dev: str | None, column: str
) -> tuple[list[Sentence], list[Sentence]]:
    training = [
        Sentence(words[start : start + LONGEST_SENTENCE], tags[start : start + LONGEST_SENTENCE])
        for words, tags in read_tagged(train, column)
        for start in range(0, len(words), LONGEST_SENTENCE)
    ]
    tags = {tag for sentence in training for tag in sentence.tags}
    if len(tags) == 1:
        raise ValueError(
            f"{source_name(train)}: every word has the tag '{tags.pop()}'; "
            "choose the tags with --column"
        )
    if len(tags) > 2 * len({word for sentence in training for word in sentence.words}):
        raise ValueError(
            f"{source_name(train)}: there are far more tags ({len(tags):,}) than distinct words; "
            "the word must come first, and the tag last or in --column"
        )
    if dev is not None:
        held_out = read_tagged(dev, column)
        if tags.isdisjoint(tag for sentence in held_out for tag in sentence.tags):
            raise ValueError(f"{source_name(dev)}: none of its tags is in {source_name(train)}")
        return training, held_out
    if len(training) == 1:
        raise ValueError(f"{source_name(train)}: one sentence leaves none to hold out; give --dev")
    every_tenth = slice(min(len(training), 10) - 1, None, 10)
    held_out = training[every_tenth]
    del training[every_tenth]
    return training, held_out


def _chosen_features(words: list[str]) -> list[str]:
    """Every word, and the other features that occur more than once."""
    counts: Counter[str] = Counter()
    for word, count in Counter(words).items():
        for feature in features_of(word):
            counts[feature] += count
    return sorted(f for f, count in counts.items() if count > 1 or f.startswith("word:"))
