"""The tagger's training data."""

import argparse
import hashlib
import itertools
import re
from collections import Counter
from typing import Any

import numpy as np

from fluidc import distributed
from fluidc.recipes.chunks import has_roles, illegal_transitions, mark_entities
from fluidc.recipes.evaluation import count_chunks, f1_score, unknown_tags
from fluidc.recipes.recipe import (
    PADDING,
    Array,
    Batch,
    Corpus,
    Settings,
    digest_of,
    own_share,
    steps_for,
)
from fluidc.recipes.splitting import usual_contractions
from fluidc.recipes.tables.layouts import layout_of
from fluidc.recipes.tables.options import TableOptions, given_options
from fluidc.recipes.tagged_text import (
    LONGEST_LINE,
    Sentence,
    TaggedFile,
    options_for,
    read_table,
    tagged_file,
)
from fluidc.recipes.tagger import NEIGHBOUR_CLASSES, NewVocabulary, Tagger, check_lengths
from fluidc.recipes.text import read_lines, source_name
from fluidc.recipes.vectors import read_vectors
from fluidc.recipes.word_boundaries import word_counts
from fluidc.recipes.word_inputs import WordFeatures, WordInputs, composed, ragged, usual_tags

# Longer sentences are cut for training, as is a file that has no sentence breaks at all.
LONGEST_SENTENCE = 200
MOST_TAGS = 10_000
COMMON_WORDS = 200
# Version 1 took any other heading, and a title, for words.
_FIRST_HEADING = re.compile(
    r"(words?|tokens?|form|text)\s(.*\s)?(tags?|labels?|[ux]?pos|ner|chunk)", re.I
)


class Treebank(Corpus[Tagger]):
    model_type = Tagger
    unit = "words"
    usual_epochs = 10
    is_higher_better = True

    def __init__(self, args: argparse.Namespace, settings: Settings) -> None:
        file, design = _read(args, settings), settings["design"]
        training, self._held_out = _training_and_held_out(file, args, settings)
        if settings["entities"] is None:
            settings["entities"] = _mark_entities(args.train, file, settings["missing"])
        self._words = words = [word for sentence in training for word in sentence.words]
        tags = [tag for sentence in training for tag in sentence.tags]
        counts = Counter(tag for tag in tags if tag != settings["missing"])
        illegal = []
        if settings["crf"] and settings["entities"] and has_roles(counts):
            illegal = illegal_transitions(sorted(counts), [sentence.tags for sentence in training])
        tagged = (pair for pair in zip(words, tags, strict=True) if pair[1] in counts)
        lexicon = usual_tags(tagged) if design > 1 else []
        self.vocabulary = vocabulary = NewVocabulary(
            features=WordFeatures(design, lexicon).chosen(words),
            tags=sorted(counts),
            usual_tags=lexicon,
            characters=_common_characters(words) if design > 1 else [],
            column=file.column,
            columns=file.columns,
            illegal=illegal,
            vector_words=[],
            vector_width=[],
            word_counts=word_counts([sentence.words for sentence in training]),
            contractions=usual_contractions(file.contractions, words),
        )
        self.digest = digest_of([training, self._held_out])
        self.summary = (
            f"{source_name(args.train)}: {file.description}; the commonest tags are "
            f"{', '.join(tag for tag, _ in counts.most_common(5))}\n"
            f"{source_name(args.train)}: {len(words):,} words to train on, with {len(counts)} "
            f"tags; {sum(len(sentence.words) for sentence in self._held_out):,} words held out"
        )
        if settings["entities"] and not has_roles(counts):
            self.summary += "\nThe tags have no prefixes, so each run of one tag is an entity"
        held_out = (tag for sentence in self._held_out for tag in sentence.tags)
        if remark := unknown_tags(held_out, {*counts, settings["missing"]}):
            self.summary += f"\nOf those held out, {remark}"
        if untagged := sum(s.tags.count(settings["missing"]) for s in file.sentences):
            self.summary += (
                f"\n{untagged:,} words have '{settings['missing']}' for no tag"
                + (", and the CRF leaves out their sentences" if settings["crf"] else "")
                + "; --missing '' learns it as a tag"
            )
        if (args.vectors_encoding or args.vectors_binary) and not settings["vectors"]:
            raise ValueError("the options that begin with --vectors- need a file in --vectors")
        if settings["vectors"]:
            self._add_vectors(settings["vectors"], args, vocabulary)
        self._inputs = WordInputs(design, vocabulary)
        if settings["vectors"]:
            covered = np.mean(self._inputs.vector_ids(words) > 0)
            self.summary += f", for {covered:.1%} of the training words"
        self._ids = self._inputs.feature_ids(words)
        # Rare features are often hidden, so that the model learns to do without them.
        self._rarity = 1 / (1 + np.bincount(self._ids.ravel()))
        self._lengths = np.array([len(sentence.words) for sentence in training])
        self._starts = np.cumsum(self._lengths) - self._lengths
        tag_ids = {tag: n for n, tag in enumerate(vocabulary["tags"])}
        targets = np.array([tag_ids.get(tag, PADDING) for tag in tags], np.int64)[:, None]
        self._targets = {"targets": targets}
        if design > 1:
            self._targets |= _neighbour_classes(words, tags, self._lengths)
        self.steps_per_epoch = steps_for(len(training), settings)
        self.tokens_per_epoch = len(words)
        self.monitor = "dev_chunk_f1" if settings["entities"] else "dev_accuracy"

    def _add_vectors(self, path: str, args: argparse.Namespace, vocabulary: NewVocabulary) -> None:
        wanted = set(map(composed, self._words))
        wanted |= set(map(str.lower, wanted))
        listed, vectors, remarks = read_vectors(
            path, wanted, args.vectors_encoding, args.vectors_binary
        )
        vocabulary.update(vector_words=listed, vector_width=[str(vectors.shape[1])])
        vocabulary.vectors = vectors
        self.digest = digest_of([self.digest, listed, hashlib.sha256(vectors.data).hexdigest()])
        facts = [*remarks, f"{len(listed):,} vectors of {vectors.shape[1]} numbers"]
        self.summary += "".join(f"\n{source_name(path)}: {fact}" for fact in facts)

    def plan(self, random: np.random.Generator) -> list[Array]:
        return np.array_split(random.permutation(len(self._lengths)), self.steps_per_epoch)

    def batch(self, samples: Array, random: np.random.Generator) -> Batch:
        # Dealing them out in order of length gives the ranks about as many words each.
        own = own_share(samples[np.argsort(self._lengths[samples], kind="stable")])
        lengths = self._lengths[own]
        shifts = self._starts[own] - (np.cumsum(lengths) - lengths)
        rows = np.repeat(shifts, lengths) + np.arange(lengths.sum())
        ids = self._ids[rows]
        # One draw for a word hides all its rarer features together, as in a word that is new.
        is_hidden = random.random((len(ids), 1)) < self._rarity[ids]
        is_hidden |= random.random(ids.shape) < 0.05
        ids = np.where(is_hidden, np.arange(self._inputs.kinds), ids)
        words = [self._words[row] for row in rows.tolist()]
        feed = self._inputs.feed(words, lengths.tolist(), ids)
        for name, targets in self._targets.items():
            feed[name] = ragged(targets[rows], lengths.tolist())
        return Batch(feed, len(rows))

    def evaluate(self, model: Tagger) -> dict[str, float]:
        own = own_share(self._held_out)
        guesses, labels = model.where_tagged(
            model.tag([sentence.words for sentence in own]), [sentence.tags for sentence in own]
        )
        agreements = list(map(str.__eq__, itertools.chain(*labels), itertools.chain(*guesses)))
        right, words = distributed.all_sum(np.array([sum(agreements), len(agreements)])).tolist()
        scores = {"dev_accuracy": right / max(words, 1)}
        if model.settings["entities"]:
            chunks = count_chunks(model.scored(guesses), model.scored(labels), True)
            counts = np.array([kinds.total() for kinds in chunks])
            scores["dev_chunk_f1"] = f1_score(*distributed.all_sum(counts).tolist())
        return scores


def _training_and_held_out(
    file: TaggedFile, args: argparse.Namespace, settings: Settings
) -> tuple[list[Sentence], list[Sentence]]:
    train, dev = args.train, args.dev
    if dev is None and (args.dev_encoding or given_options(vars(args), "dev_")):
        raise ValueError("the options that begin with --dev- need a file in --dev")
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
        held_out = _read_dev(args, settings, file.columns).sentences
        check_lengths(source_name(dev), (sentence.words for sentence in held_out))
        if tags.isdisjoint(tag for sentence in held_out for tag in sentence.tags):
            raise ValueError(
                f"{source_name(dev)}: none of its tags is in {source_name(train)}; "
                "choose them with --dev-column and --dev-word-column"
            )
        return training, held_out
    if len(training) == 1:
        raise ValueError(f"{source_name(train)}: one sentence leaves none to hold out; give --dev")
    every_tenth = slice(min(len(training), 10) - 1, None, 10)
    held_out = training[every_tenth]
    del training[every_tenth]
    return training, held_out


def _read(args: argparse.Namespace, settings: Settings) -> TaggedFile:
    lines = read_lines(args.train, args.encoding, LONGEST_LINE)
    return tagged_file(
        read_table(
            args.train, lines, TableOptions(**_defaults(lines, settings) | given_options(settings))
        )
    )


def _read_dev(args: argparse.Namespace, settings: Settings, columns: list[str]) -> TaggedFile:
    encoding = args.dev_encoding or args.encoding
    lines = read_lines(args.dev, encoding, LONGEST_LINE, "--dev-encoding")
    given = _defaults(lines, settings) | given_options(vars(args), "dev_")
    options = options_for(lines, given, given_options(settings), columns)
    return tagged_file(read_table(args.dev, lines, options, "--dev-"))


def _defaults(lines: list[str], settings: Settings) -> dict[str, Any]:
    """The options with which a table is read as it was for a folder of version 1."""
    if settings["design"] > 1 or layout_of(lines, TableOptions()).is_conllu:
        return {}
    return {
        "word_column": "1",
        "column": settings["column"] or "-1",
        "sentence_column": "none",
        "heading": int(bool(_FIRST_HEADING.fullmatch("".join(lines[:1]).strip()))),
    }


def _mark_entities(path: str, file: TaggedFile, missing: str) -> bool:
    tags = (tag for sentence in file.sentences for tag in sentence.tags if tag != missing)
    try:
        return mark_entities(Counter(tags))
    except ValueError as error:
        raise ValueError(f"{source_name(path)}: {error}") from None


def _common_characters(words: list[str]) -> list[str]:
    """Those of several words. The rest teach the model what to do with an unknown one."""
    counts = Counter(character for word in set(words) for character in set(composed(word)))
    return sorted(character for character, count in counts.items() if count > 1)


def _neighbour_classes(words: list[str], tags: list[str], lengths: Array) -> dict[str, Array]:
    """What follows and precedes each word: a common word, or else a common tag, or no word."""
    no_word, other = 0, 1
    lower = [word.lower() for word in words]
    common = {word for word, _ in Counter(lower).most_common(COMMON_WORDS)}
    keys = [(w, "") if w in common else ("", tag) for w, tag in zip(lower, tags, strict=True)]
    ranked = Counter(keys).most_common(NEIGHBOUR_CLASSES - 2)
    numbers = {key: number for number, (key, _) in enumerate(ranked, 2)}
    classes = np.array([numbers.get(key, other) for key in keys], np.int64)[:, None]
    following, preceding = np.roll(classes, -1), np.roll(classes, 1)
    ends = np.cumsum(lengths)
    following[ends - 1] = preceding[ends - lengths] = no_word
    return {"next_class": following, "previous_class": preceding}
