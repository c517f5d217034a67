"""A bidirectional GRU tagger over words and their characters, with a CRF on request."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

import fluidc as fluid
from fluidc import layers
from fluidc.recipes.chunks import chunks_in, has_roles, marks_chunks, with_roles
from fluidc.recipes.recipe import (
    WEIGHTS_FOLDER,
    Array,
    CommonSettings,
    Model,
    Network,
    Settings,
    Vocabulary,
    cross_entropy,
    dense,
    dropout,
    weight,
)
from fluidc.recipes.results import Entity, Tagged
from fluidc.recipes.splitting import Splitter
from fluidc.recipes.tables.options import TABLE_OPTIONS, TableOptions
from fluidc.recipes.word_boundaries import assumed_counts
from fluidc.recipes.word_inputs import FEATURE_KINDS, WordInputs, ragged

WORDS_PER_RUN = 4096
MOST_WORDS = 100_000
# In training, the first layer also guesses each word's neighbours, among this many classes.
NEIGHBOUR_CLASSES, NEIGHBOUR_WEIGHT = 224, 0.2
# Finite, so that a path exists even where the tags allow no legal one.
ILLEGAL_SCORE = -1e4
_VECTORS = f"{WEIGHTS_FOLDER}/vectors"


def check_lengths(source: str, sentences: Iterable[list[str]]) -> None:
    if (longest := max(map(len, sentences), default=0)) > MOST_WORDS:
        raise ValueError(
            f"{source}: a sentence may have {MOST_WORDS:,} words, but one has {longest:,}"
        )


class NewVocabulary(dict[str, list[str]]):
    """Carries the pretrained vectors to a new model. A saved model has them among its variables."""

    vectors: Array | None = None


def _both_ways(x: fluid.Variable, hidden: int, name: str) -> list[fluid.Variable]:
    def one_way(part: str, is_reverse: bool) -> fluid.Variable:
        gates = layers.fc(x, 3 * hidden, param_attr=weight(f"{part}_input"), bias_attr=False)
        return layers.dynamic_gru(gates, hidden, weight(part), weight(f"{part}_bias"), is_reverse)

    return [one_way(f"{name}_forward", False), one_way(f"{name}_backward", True)]


def _ids(name: str, width: int = 1) -> fluid.Variable:
    return fluid.data(name, [-1, width], "int64", lod_level=1)


def _neighbour_cost(forward: fluid.Variable, backward: fluid.Variable) -> fluid.Variable:
    """Guessing what it has not yet read teaches each direction more than the tags alone do."""
    costs = [
        cross_entropy(dense(states, NEIGHBOUR_CLASSES, side), _ids(f"{side}_class"))
        for side, states in (("next", forward), ("previous", backward))
    ]
    return NEIGHBOUR_WEIGHT * layers.reduce_sum(layers.sums(costs))


@dataclass
class _Settings(TableOptions, CommonSettings):
    hidden: int = 128
    lr: float = 0.003
    crf: bool = False
    # Whether the tags mark entities. Unless an option says, the corpus fills it in.
    entities: bool | None = None
    missing: str = "_"
    vectors: str = ""
    # No option sets it. A folder of version 1 has 1, and keeps its features.
    design: int = 2


@dataclass
class _Vocabulary:
    features: list[str]
    tags: list[str]
    usual_tags: list[str]
    characters: list[str]
    column: list[str]
    illegal: list[str]
    vector_words: list[str]
    vector_width: list[str]
    # Versions 1 and 2 have none of these.
    columns: list[str] = field(default_factory=list)
    word_counts: list[str] = field(default_factory=list)
    contractions: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if not self.features or not self.tags:
            raise ValueError("the vocabulary has no features or no tags")


class Tagger(Model):
    settings_type, vocabulary_type = _Settings, _Vocabulary
    noun = "a tagger"
    reading_options = (*TABLE_OPTIONS, "vectors")

    def __init__(self, settings: Settings, vocabulary: Vocabulary) -> None:
        if settings["design"] not in FEATURE_KINDS:
            raise ValueError(f"the settings are damaged: there is no design {settings['design']}")
        if settings["entities"] is None:
            # An older folder keeps the meaning that its scores had.
            settings["entities"] = marks_chunks(vocabulary["tags"])
        self._has_roles = has_roles(vocabulary["tags"])
        self._inputs = WordInputs(settings["design"], vocabulary)
        super().__init__(settings, vocabulary)
        if settings["crf"]:
            self._marginals = self._marginals_program()

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "inner_values" in state:
            self.__dict__.update(state)
            return
        # An earlier release pickled it. It is built again around its weights, as a folder is.
        settings = asdict(_Settings()) | state["settings"]
        Tagger.__init__(self, settings, asdict(_Vocabulary(**state["vocabulary"])))
        self.scope = state.get("scope")

    def set_pretrained_weights(self) -> None:
        if isinstance(self.vocabulary, NewVocabulary) and self.vocabulary.vectors is not None:
            table = fluid.global_scope().var(_VECTORS).get_tensor()
            table.set(np.pad(self.vocabulary.vectors, [(1, 0), (0, 0)]), fluid.CPUPlace())

    def build(self) -> Network:
        hidden = self.settings["hidden"]
        x, inputs = self._embedded_words()
        targets = _ids("targets")
        first_layer = _both_ways(dropout(x, 0.3), hidden, "gru1")
        below = dropout(layers.concat(first_layer, 1), 0.3)
        x = layers.concat(_both_ways(below, hidden, "gru2"), 1)
        side_cost = None
        if self.settings["design"] > 1:
            x, side_cost = x + below, _neighbour_cost(*first_layer)
        scores = dense(dropout(x, 0.3), len(self.vocabulary["tags"]), "output")
        if self.settings["crf"]:
            costs = layers.linear_chain_crf(scores, targets, weight("transitions"))
            transitions = self._legal_transitions()
            best = layers.crf_decoding(scores, transitions.name)
            self.inner_values = [scores, transitions]
        else:
            costs = cross_entropy(scores, targets)
            # With its LoD, an export has the tags as [batch, time].
            best = layers.lod_reset(layers.argmax(scores, 1), scores)
            self.inner_values = [scores]
        return Network(inputs, [best], costs, side_cost)

    def _embedded_words(self) -> tuple[fluid.Variable, list[str]]:
        """A vector for each word, and the names of the inputs that it is made from."""
        hidden, kinds = self.settings["hidden"], self._inputs.kinds
        size = [kinds + len(self.vocabulary["features"]), hidden]
        table = weight("embedding", fluid.initializer.Normal(0, 0.05))
        features = fluid.embedding(_ids("features", kinds), size, is_sparse=True, param_attr=table)
        x, inputs = layers.reduce_sum(features, 1), ["features"]
        if characters := self.vocabulary["characters"]:
            inputs += ["spellings", "spelling_ids"]
            size = [1 + len(characters), math.ceil(hidden / 4)]
            table = weight("characters", fluid.initializer.Normal(0, 0.3))
            spellings = layers.embedding(_ids("spellings"), size, param_attr=table)
            forward, backward = _both_ways(spellings, math.ceil(3 * hidden / 8), "spelling")
            ends = [layers.sequence_last_step(forward), layers.sequence_first_step(backward)]
            # A word is read once, however often a batch has it.
            distinct = dense(layers.concat(ends, 1), hidden, "spelling_projection")
            x = x + layers.gather(distinct, _ids("spelling_ids"))
        if words := self.vocabulary["vector_words"]:
            inputs.append("vector_ids")
            size = [1 + len(words), int("".join(self.vocabulary["vector_width"]))]
            # Frozen, so that words outside the training data stay comparable with those in it.
            table = fluid.ParamAttr(_VECTORS, fluid.initializer.Constant(0), trainable=False)
            vectors = layers.embedding(_ids("vector_ids"), size, param_attr=table)
            x = x + 0.2 * dense(vectors, hidden, "vector_projection")
        return x, inputs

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

    @functools.cached_property
    def splitter(self) -> Splitter:
        if not (counts := self.vocabulary["word_counts"]):
            features = (feature.partition(":") for feature in self.vocabulary["features"])
            counts = assumed_counts([value for kind, _, value in features if kind == "word"])
        return Splitter(counts, self.vocabulary["contractions"])

    def _runs(
        self, sentences: Sequence[list[str]], fetches: list[fluid.Variable]
    ) -> Iterator[tuple[list[int], list[Array]]]:
        ends = itertools.accumulate(map(len, sentences))
        pairs = zip(sentences, ends, strict=True)
        for _, run in itertools.groupby(pairs, lambda pair: pair[1] // WORDS_PER_RUN):
            group = [words for words, _ in run]
            lengths = list(map(len, group))
            words = [word for words in group for word in words]
            feed = self._inputs.feed(words, lengths, self._inputs.feature_ids(words))
            yield lengths, self.infer(feed, fetches)

    def _named(self, best: Array, lengths: list[int]) -> Iterator[list[str]]:
        tags = (self.vocabulary["tags"][n] for n in best.ravel().tolist())
        return (list(itertools.islice(tags, length)) for length in lengths)

    def tag(self, sentences: Sequence[list[str]]) -> Iterator[list[str]]:
        """The tags of each sentence."""
        for lengths, (best,) in self._runs(sentences, self.network.outputs):
            yield from self._named(best, lengths)

    def tag_in_full(self, sentences: Sequence[list[str]]) -> Iterator[Tagged]:
        results = self._with_confidence(sentences)
        for words, (tags, confidences) in zip(sentences, results, strict=True):
            chunks = chunks_in(self.scored([tags]))[0] if self.settings["entities"] else []
            entities = [
                Entity(kind, start, end, words[start:end], min(confidences[start:end]))
                for start, end, kind in chunks
            ]
            yield Tagged(words, tags, confidences, entities)

    def scored(self, sentences: Sequence[list[str]]) -> Sequence[list[str]]:
        """The tags as `chunks_in` needs them, if they mark entities."""
        if self.settings["entities"] and not self._has_roles:
            return with_roles(sentences)
        return sentences

    def _with_confidence(
        self, sentences: Sequence[list[str]]
    ) -> Iterator[tuple[list[str], list[float]]]:
        """The tags of each sentence, and the probability of each tag."""
        fetches = [*self.network.outputs, *self.inner_values]
        for lengths, (best, scores, *transitions) in self._runs(sentences, fetches):
            path = best.reshape(-1, 1)
            if transitions:
                program, gradient = self._marginals
                scope = fluid.Scope()
                scope.var("transitions").get_tensor().set(transitions[0], fluid.CPUPlace())
                feed = {"scores": ragged(scores, lengths), "path": ragged(path, lengths)}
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
