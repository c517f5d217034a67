"""A bidirectional GRU tagger over words and their spelling, with a CRF on request."""

import argparse
import hashlib
import itertools
import math
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import ClassVar

import numpy as np

import fluidc as fluid
from fluidc import distributed, layers
from fluidc.recipes.chunks import count_chunks, illegal_transitions, marks_chunks
from fluidc.recipes.recipe import (
    PADDING,
    WEIGHTS_FOLDER,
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
from fluidc.recipes.splitting import split_words
from fluidc.recipes.tagged_text import Sentence, TaggedFile, read_tagged_file
from fluidc.recipes.text import source_name
from fluidc.recipes.vectors import read_vectors

FEATURE_KINDS = ("word", "shape", "end1", "end2", "end3", "end4", "start1", "start2", "start3")
SENTENCES_PER_STEP = 32
# Longer sentences are cut for training, as is a file that has no sentence breaks at all.
LONGEST_SENTENCE = 200
WORDS_PER_RUN = 4096
MOST_WORDS, MOST_TAGS = 100_000, 10_000
# Finite, so that a path exists even where the tags allow no legal one.
ILLEGAL_SCORE = -1e4
_VECTORS = f"{WEIGHTS_FOLDER}/vectors"


def check_lengths(source: str, sentences: Iterable[list[str]]) -> None:
    if (longest := max(map(len, sentences), default=0)) > MOST_WORDS:
        raise ValueError(
            f"{source}: a sentence may have {MOST_WORDS:,} words, but one has {longest:,}"
        )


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


def vector_ids(words: Sequence[str], places: dict[str, int]) -> Array:
    """Each word's row, or else that of its lower case, or else 0."""
    composed = (unicodedata.normalize("NFC", word) for word in words)
    return np.array([places.get(w) or places.get(w.lower(), 0) for w in composed], np.int64)[
        :, None
    ]


def _vector_places(vocabulary: Vocabulary) -> dict[str, int]:
    return {word: place for place, word in enumerate(vocabulary["vector_words"], 1)}


class _NewVocabulary(dict[str, list[str]]):
    """Carries the pretrained vectors to a new model. A saved model has them among its variables."""

    vectors: Array | None = None


def _ragged(rows: Array, lengths: Sequence[int]) -> fluid.LoDTensor:
    return fluid.create_lod_tensor(rows, [lengths], fluid.CPUPlace())


def _both_ways(x: fluid.Variable, hidden: int, name: str) -> fluid.Variable:
    def one_way(part: str, is_reverse: bool) -> fluid.Variable:
        gates = layers.fc(x, 3 * hidden, param_attr=weight(f"{part}_input"), bias_attr=False)
        return layers.dynamic_gru(gates, hidden, weight(part), weight(f"{part}_bias"), is_reverse)

    return layers.concat([one_way(f"{name}_forward", False), one_way(f"{name}_backward", True)], 1)


class Tagger(Model):
    default_settings: ClassVar[Settings] = {
        "hidden": 128,
        "seed": 0,
        "crf": False,
        "column": "",
        "word_column": "",
        "missing": "_",
        "vectors": "",
    }
    vocabulary_parts = ("features", "tags", "column", "illegal", "vector_words", "vector_width")
    peak_learning_rate = 0.003

    def __init__(self, settings: Settings, vocabulary: Vocabulary) -> None:
        super().__init__(settings, vocabulary)
        self._index = FeatureIndex(vocabulary["features"])
        self._vector_places = _vector_places(vocabulary)
        features = (feature.partition(":") for feature in vocabulary["features"])
        self._words = {value for kind, _, value in features if kind == "word"}
        self._takes_characters = sum(len(w) == 1 for w in self._words) > 0.95 * len(self._words)
        self._has_spaced_words = any(" " in word.strip() for word in self._words)
        if settings["crf"]:
            self._marginals = self._marginals_program()

    def initialize(self) -> None:
        super().initialize()
        if isinstance(self.vocabulary, _NewVocabulary) and self.vocabulary.vectors is not None:
            table = fluid.global_scope().var(_VECTORS).get_tensor()
            table.set(np.pad(self.vocabulary.vectors, [(1, 0), (0, 0)]), fluid.CPUPlace())

    def build(self) -> Network:
        hidden, kinds = self.settings["hidden"], len(FEATURE_KINDS)
        ids = fluid.data("features", [-1, kinds], "int64", lod_level=1)
        targets = fluid.data("targets", [-1, 1], "int64", lod_level=1)
        size = [kinds + len(self.vocabulary["features"]), hidden]
        table = weight("embedding", fluid.initializer.Normal(0, 0.05))
        x = layers.reduce_sum(fluid.embedding(ids, size, is_sparse=True, param_attr=table), 1)
        inputs = [ids.name]
        if words := self.vocabulary["vector_words"]:
            rows = fluid.data("vector_ids", [-1, 1], "int64", lod_level=1)
            inputs.append(rows.name)
            size = [1 + len(words), int("".join(self.vocabulary["vector_width"]))]
            # Frozen, so that words outside the training data stay comparable with those in it.
            table = fluid.ParamAttr(_VECTORS, fluid.initializer.Constant(0), trainable=False)
            vectors = layers.embedding(rows, size, param_attr=table)
            x = x + 0.2 * dense(vectors, hidden, "vector_projection")
        for name in ("gru1", "gru2"):
            x = _both_ways(dropout(x, 0.3), hidden, name)
        scores = dense(dropout(x, 0.3), len(self.vocabulary["tags"]), "output")
        if self.settings["crf"]:
            costs = layers.linear_chain_crf(scores, targets, weight("transitions"))
            self._transitions = self._legal_transitions()
            best = layers.crf_decoding(scores, self._transitions.name)
        else:
            costs = cross_entropy(scores, targets)
            # With its LoD, an export has the tags as [batch, time].
            best = layers.lod_reset(layers.argmax(scores, 1), scores)
        self._scores = scores
        return Network(inputs, [best], costs)

    def _legal_transitions(self) -> fluid.Variable:
        learnt = fluid.default_main_program().global_block().var(f"{WEIGHTS_FOLDER}/transitions")
        if not self.vocabulary["illegal"]:
            return learnt
        places = {tag: place for place, tag in enumerate(self.vocabulary["tags"])}
        # The rows are for a sentence's start, for its end, and then for each tag before.
        penalties = np.zeros((len(places) + 2, len(places)), np.float32)
        for pair in self.vocabulary["illegal"]:
            before, _, after = pair.partition("\t")
            if not {before, after} - {""} <= places.keys():
                raise ValueError(f"the vocabulary is damaged: {pair!r} is not a pair of tags")
            row = 2 + places[before] if before and after else 1 if before else 0
            penalties[row, places[after or before]] = ILLEGAL_SCORE
        return learnt + layers.assign(penalties)

    def _marginals_program(self) -> tuple[fluid.Program, fluid.Variable]:
        """The gradient of a path's cost is each tag's probability, less 1 on the path."""
        program, count = fluid.Program(), len(self.vocabulary["tags"])
        with fluid.program_guard(program, fluid.Program()), fluid.unique_name.guard():
            scores = fluid.data("scores", [-1, count], lod_level=1)
            scores.stop_gradient = False
            path = fluid.data("path", [-1, 1], "int64", lod_level=1)
            costs = layers.linear_chain_crf(scores, path, fluid.ParamAttr("transitions"))
            (gradient,) = fluid.gradients(layers.reduce_sum(costs), scores)
        assert gradient is not None
        return program, gradient

    def split(self, line: str, how: str = "") -> list[str]:
        """The line's words. Without `how`, they are cut as the training words were."""
        if not how:
            has_tabs = self._has_spaced_words and "\t" in line.strip()
            how = "characters" if self._takes_characters else "tabs" if has_tabs else "spaces"
        return split_words(line, how, self._words)

    def _runs(
        self, sentences: Sequence[list[str]], fetches: list[fluid.Variable]
    ) -> Iterator[tuple[list[int], list[Array]]]:
        ends = itertools.accumulate(map(len, sentences))
        pairs = zip(sentences, ends, strict=True)
        for _, run in itertools.groupby(pairs, lambda pair: pair[1] // WORDS_PER_RUN):
            group = [words for words, _ in run]
            lengths = list(map(len, group))
            words = [word for words in group for word in words]
            feed = {"features": _ragged(self._index.encode(words), lengths)}
            if self._vector_places:
                feed["vector_ids"] = _ragged(vector_ids(words, self._vector_places), lengths)
            yield lengths, self.infer(feed, fetches)

    def _named(self, best: Array, lengths: list[int]) -> Iterator[list[str]]:
        tags = (self.vocabulary["tags"][n] for n in best.ravel().tolist())
        return (list(itertools.islice(tags, length)) for length in lengths)

    def tag(self, sentences: Sequence[list[str]]) -> Iterator[list[str]]:
        """The tags of each sentence."""
        for lengths, (best,) in self._runs(sentences, self.network.outputs):
            yield from self._named(best, lengths)

    def tag_with_confidence(
        self, sentences: Sequence[list[str]]
    ) -> Iterator[tuple[list[str], list[float]]]:
        """The tags of each sentence, and the probability of each tag."""
        fetches = [*self.network.outputs, self._scores]
        if self.settings["crf"]:
            fetches.append(self._transitions)
        for lengths, (best, scores, *transitions) in self._runs(sentences, fetches):
            path = best.reshape(-1, 1)
            if transitions:
                program, gradient = self._marginals
                scope = fluid.Scope()
                scope.var("transitions").get_tensor().set(transitions[0], fluid.CPUPlace())
                feed = {"scores": _ragged(scores, lengths), "path": _ragged(path, lengths)}
                (slopes,) = self._executor.run(
                    program, feed, [gradient], scope=scope, return_numpy=False
                )
                chances = 1 + np.take_along_axis(np.array(slopes), path, 1).ravel()
            else:
                chances = 1 / np.exp(scores - scores.max(1, keepdims=True)).sum(1)
            parts = np.split(chances.clip(0, 1), np.cumsum(lengths)[:-1])
            yield from zip(self._named(best, lengths), (p.tolist() for p in parts), strict=True)

    def where_tagged(
        self, guesses: Iterable[list[str]], labels: Sequence[list[str]]
    ) -> tuple[list[list[str]], list[list[str]]]:
        """Both, less the words whose label is missing."""
        kept = [[tag != self.settings["missing"] for tag in tags] for tags in labels]

        def tagged(sentences: Iterable[list[str]]) -> list[list[str]]:
            return [list(itertools.compress(*pair)) for pair in zip(sentences, kept, strict=True)]

        return tagged(guesses), tagged(labels)


class Treebank(Corpus[Tagger]):
    model_type = Tagger
    unit = "words"
    usual_epochs = 8

    def __init__(self, args: argparse.Namespace, settings: Settings) -> None:
        file = read_tagged_file(args.train, settings["column"], settings["word_column"])
        training, self._held_out = _training_and_held_out(file, args.train, args.dev, settings)
        words = [word for sentence in training for word in sentence.words]
        tags = [tag for sentence in training for tag in sentence.tags]
        counts = Counter(tag for tag in tags if tag != settings["missing"])
        illegal = []
        if settings["crf"] and marks_chunks(list(counts)):
            illegal = illegal_transitions(sorted(counts), [sentence.tags for sentence in training])
        self.vocabulary = vocabulary = _NewVocabulary(
            features=_chosen_features(words),
            tags=sorted(counts),
            column=[file.column] if file.column else [],
            illegal=illegal,
            vector_words=[],
            vector_width=[],
        )
        self.digest = digest_of([training, self._held_out])
        self.summary = (
            f"{source_name(args.train)}: {file.description}; the commonest tags are "
            f"{', '.join(tag for tag, _ in counts.most_common(5))}\n"
            f"{source_name(args.train)}: {len(words):,} words to train on, with {len(counts)} "
            f"tags; {sum(len(sentence.words) for sentence in self._held_out):,} words held out"
        )
        if untagged := sum(s.tags.count(settings["missing"]) for s in file.sentences):
            self.summary += (
                f"\n{untagged:,} words have '{settings['missing']}' for no tag"
                + (", and the CRF leaves out their sentences" if settings["crf"] else "")
                + "; --missing '' learns it as a tag"
            )
        self._vector_ids: Array | None = None
        if settings["vectors"]:
            self._add_vectors(settings["vectors"], words, vocabulary)
        self._ids = FeatureIndex(self.vocabulary["features"]).encode(words)
        tag_ids = {tag: n for n, tag in enumerate(self.vocabulary["tags"])}
        self._targets = np.array([tag_ids.get(tag, PADDING) for tag in tags], np.int64)[:, None]
        # Rare features are often hidden, so that the model learns to do without them.
        self._hiding_chance = 1 / (1 + np.bincount(self._ids.ravel())) + 0.05
        self._lengths = np.array([len(sentence.words) for sentence in training])
        self._starts = np.cumsum(self._lengths) - self._lengths
        per_step = min(max(len(training) // 100, 4), SENTENCES_PER_STEP)
        self.steps_per_epoch = math.ceil(len(training) / per_step)

    def _add_vectors(self, path: str, words: list[str], vocabulary: _NewVocabulary) -> None:
        wanted = {unicodedata.normalize("NFC", word) for word in set(words)}
        listed, vectors = read_vectors(path, wanted | set(map(str.lower, wanted)))
        vocabulary.update(vector_words=listed, vector_width=[str(vectors.shape[1])])
        vocabulary.vectors = vectors
        self._vector_ids = vector_ids(words, _vector_places(vocabulary))
        self.digest = digest_of([self.digest, listed, hashlib.sha256(vectors.data).hexdigest()])
        self.summary += (
            f"\n{source_name(path)}: {len(listed):,} vectors of {vectors.shape[1]} numbers, "
            f"for {np.mean(self._vector_ids > 0):.1%} of the training words"
        )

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
        if self._vector_ids is not None:
            feed["vector_ids"] = _ragged(self._vector_ids[rows], lengths.tolist())
        return Batch(feed, len(rows), int(self._lengths[samples].sum()))

    def evaluate(self, model: Tagger) -> dict[str, float]:
        own = own_share(self._held_out)
        guesses, labels = model.where_tagged(
            model.tag([sentence.words for sentence in own]), [sentence.tags for sentence in own]
        )
        agreements = list(map(str.__eq__, itertools.chain(*labels), itertools.chain(*guesses)))
        right, words = distributed.all_sum(np.array([sum(agreements), len(agreements)])).tolist()
        scores = {"dev_accuracy": right / max(words, 1)}
        if marks_chunks(self.vocabulary["tags"]):
            counts = np.array(count_chunks(guesses, labels))
            guessed, true, matching = distributed.all_sum(counts).tolist()
            scores["dev_chunk_f1"] = 2 * matching / max(guessed + true, 1)
        return scores

    def quality(self, scores: dict[str, float]) -> float:
        return scores.get("dev_chunk_f1", scores["dev_accuracy"])


def _training_and_held_out(
    file: TaggedFile, train: str, dev: str | None, settings: Settings
) -> tuple[list[Sentence], list[Sentence]]:
    training = [
        Sentence(words[start : start + LONGEST_SENTENCE], tags[start : start + LONGEST_SENTENCE])
        for words, tags in file.sentences
        for start in range(0, len(words), LONGEST_SENTENCE)
    ]
    tags = {tag for sentence in training for tag in sentence.tags}
    if len(tags) == 1:
        raise ValueError(
            f"{source_name(train)}: every word has the tag '{tags.pop()}'; "
            "choose the tags with --column"
        )
    if len(tags) > MOST_TAGS:
        raise ValueError(
            f"{source_name(train)}: there may be {MOST_TAGS:,} tags, but there are {len(tags):,}; "
            "choose the tags with --column"
        )
    # A CRF learns from whole paths; a softmax, from any word that has a tag.
    enough = all if settings["crf"] else any
    training = [s for s in training if enough(tag != settings["missing"] for tag in s.tags)]
    if not training:
        raise ValueError(
            f"{source_name(train)}: every sentence has '{settings['missing']}' for no tag; "
            "leave out --crf, or learn it as a tag with --missing ''"
        )
    if dev is not None:
        held_out = read_tagged_file(dev, settings["column"], settings["word_column"]).sentences
        check_lengths(source_name(dev), (sentence.words for sentence in held_out))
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
