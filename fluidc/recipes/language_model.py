"""A character-level GRU language model."""

import argparse
import math
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import fluidc as fluid
from fluidc import distributed, layers
from fluidc.recipes.recipe import (
    PADDING,
    Array,
    Batch,
    CommonSettings,
    Corpus,
    Feed,
    Model,
    Network,
    Settings,
    Vocabulary,
    cross_entropy,
    dense,
    digest_of,
    dropout,
    own_share,
    steps_for,
    weight,
)
from fluidc.recipes.text import print_json, read_lines, source_name

FEWEST_CHARACTERS = 500
WINDOW, MOST_STRETCHES = 64, 32
UNKNOWN = 0
# The state has forgotten what came earlier than this.
LONGEST_PROMPT = 2000
# The noise for this many characters is drawn at once.
CHARACTERS_PER_RUN = 256
# Logits count for nothing long before this, and the noise still fits in float32.
HIGHEST_TEMPERATURE = 1e30


def read_text(path: str, encoding: str | None) -> str:
    return unicodedata.normalize("NFC", "\n".join(read_lines(path, encoding))).rstrip("\n")


def python_reference() -> str:
    """The prose behind `help()`, which comes with Python."""
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise ValueError("this Python has no pydoc_data.topics, so give a TEXT") from None
    return "\n".join(topics[name] for name in sorted(topics))


def encode(text: str, characters: list[str]) -> Array:
    """The id of each character: its place in `characters`, from 1, or UNKNOWN."""
    points = np.frombuffer(text.encode("utf-32-le"), "<u4")
    ids = np.full(0x110000, UNKNOWN, np.int32)
    ids[list(map(ord, characters))] = np.arange(1, len(characters) + 1)
    return ids[points]


class NoisyHelper(layers.GreedyEmbeddingHelper):
    """Takes the largest logit after adding row t of `noise`, and never finishes."""

    def __init__(
        self, embed: Callable[[fluid.Variable], Any], first: fluid.Variable, noise: fluid.Variable
    ) -> None:
        super().__init__(embed, first, end_token=-1)
        self.noise = noise

    def sample(self, time: fluid.Variable, outputs: Any, states: Any) -> fluid.Variable:
        return layers.argmax(outputs + layers.gather(self.noise, time), axis=-1)


@dataclass
class _Settings(CommonSettings):
    hidden: int = 256
    lr: float = 0.008


@dataclass
class _Vocabulary:
    characters: list[str]

    def __post_init__(self) -> None:
        if {len(character) for character in self.characters} != {1}:
            raise ValueError("'characters' must be a list of single characters")


class LanguageModel(Model):
    settings_type, vocabulary_type = _Settings, _Vocabulary
    noun = "a language model"

    def __init__(self, settings: Settings, vocabulary: Vocabulary) -> None:
        super().__init__(settings, vocabulary)
        self._generators = {count: self._generator(count) for count in (16, CHARACTERS_PER_RUN)}

    @property
    def _classes(self) -> int:
        return len(self.vocabulary["characters"]) + 1

    def _embed(self, ids: fluid.Variable) -> fluid.Variable:
        table = weight("embedding", fluid.initializer.Normal(0, 1))
        width = max(self.settings["hidden"] // 8, 4)
        return fluid.embedding(ids, [self._classes, width], param_attr=table)

    def _cell(self) -> layers.GRUCell:
        return layers.GRUCell(self.settings["hidden"], weight("gru"), weight("gru_bias"))

    def _logits(self, outputs: fluid.Variable) -> fluid.Variable:
        return dense(outputs, self._classes, "output")

    def build(self) -> Network:
        ids = fluid.data("characters", [-1, -1], "int64")
        state = fluid.data("state", [-1, self.settings["hidden"]])
        embedded = self._embed(ids)
        outputs, new_state = layers.rnn(self._cell(), embedded, state)
        logits = self._logits(dropout(outputs, 0.1))
        targets = fluid.data("targets", [-1, -1, 1], "int64")
        return Network([ids.name, state.name], [logits, new_state], cross_entropy(logits, targets))

    def predict(
        self, path: str, encoding: str | None = None, json: bool = False, **options: Any
    ) -> None:
        prompt = read_text(path, encoding)
        continuation = self.continuation(prompt, **options)
        if json:
            print_json({"prompt": prompt, "continuation": continuation})
        else:
            print(prompt + continuation)

    def continuation(
        self, prompt: str, length: int = 400, temperature: float = 0.7, seed: int = 0
    ) -> str:
        characters, random = self.vocabulary["characters"], np.random.default_rng(seed)
        ids = encode(
            unicodedata.normalize("NFC", "\n" + prompt)[-LONGEST_PROMPT:], characters
        ).tolist()
        state = np.zeros((1, self.settings["hidden"]), np.float32)
        if ids[:-1]:
            feed = {"characters": np.array([ids[:-1]], np.int64), "state": state}
            (state,) = self.infer(feed, self.network.outputs[1:])
        last, chosen = np.array(ids[-1:], np.int64), []
        for start in range(0, length, CHARACTERS_PER_RUN):
            left = min(length - start, CHARACTERS_PER_RUN)
            count = min(count for count in self._generators if count >= left)
            # The largest logit after Gumbel noise is a draw from the softmax.
            draws = random.gumbel(size=(count, len(characters)))
            noise = np.full((count, self._classes), -np.inf, np.float32)
            noise[:, UNKNOWN + 1 :] = min(temperature, HIGHEST_TEMPERATURE) * draws
            sampled, state = self._generate(last, state, noise)
            chosen += sampled[0].tolist()
            last = sampled[:, -1]
        return "".join(characters[index - 1] for index in chosen[:length])

    def _generate(self, last: Array, state: Array, noise: Array) -> Sequence[Array]:
        """An id for each row of `noise`, as `[1, count]`, and the state to go on from."""
        if self.other_runtime is None:
            program, fetches = self._generators[len(noise)]
            feed = {"last": last, "state": state, "noise": noise}
            return self._executor.run(program, feed, fetches, scope=self.scope)
        sampled = []
        for row in noise:
            feed = {"characters": last[:, None], "state": state}
            logits, state = self.infer(feed, self.network.outputs)
            sampled.append(last := (logits[:, 0] + row).argmax(1))
        return np.stack(sampled, 1), state

    def inference_programs(self) -> list[fluid.Program]:
        return [*super().inference_programs(), *(own for own, _ in self._generators.values())]

    def _generator(self, count: int) -> tuple[fluid.Program, list[fluid.Variable]]:
        """A program that gives the ids of `count` more characters, and the state to go on from."""
        program = fluid.Program()
        with fluid.program_guard(program, fluid.Program()), fluid.unique_name.guard():
            noise = fluid.data("noise", [count, self._classes])
            helper = NoisyHelper(self._embed, fluid.data("last", [1], "int64"), noise)
            decoder = layers.BasicDecoder(self._cell(), helper, self._logits)
            state = fluid.data("state", [1, self.settings["hidden"]])
            outputs, state = layers.dynamic_decode(decoder, state, max_step_num=count - 1)
        return program, [outputs.sample_ids, state]


class Text(Corpus[LanguageModel]):
    model_type = LanguageModel
    unit = "chars"
    usual_epochs = 4
    monitor, is_higher_better = "valid_bits_per_char", False

    def __init__(self, args: argparse.Namespace, settings: Settings) -> None:
        is_given = args.text is not None
        name = source_name(args.text) if is_given else "Python's reference manual"
        text = read_text(args.text, args.encoding) if is_given else python_reference()
        if (count := len(text.strip())) < FEWEST_CHARACTERS:
            raise ValueError(
                f"{name}: training needs at least {FEWEST_CHARACTERS} characters, but got {count}"
            )
        split = len(text) - len(text) // 10
        # Characters seen once count as unknown, which teaches the model to expect some.
        counts = Counter(text[:split])
        characters = sorted({"\n", *(character for character, n in counts.items() if n > 1)})
        self.vocabulary, self.digest = {"characters": characters}, digest_of(text)
        self.summary = f"{name}: {split:,} characters to train on, {len(text) - split:,} held out"
        ids = encode(text, characters)
        self._training, self._held_out = ids[:split], ids[split - 1 :]
        self._unknown_kinds = len(set(text).difference(characters))
        self._hidden = settings["hidden"]
        self._window_count = split // WINDOW - 1
        self.steps_per_epoch = steps_for(self._window_count, settings)
        self.tokens_per_epoch = self._window_count * WINDOW

    def plan(self, random: np.random.Generator) -> list[Array]:
        spare = len(self._training) - self._window_count * WINDOW
        starts = random.permutation(self._window_count) * WINDOW + random.integers(spare)
        return np.array_split(starts, self.steps_per_epoch)

    def batch(self, samples: Array, random: np.random.Generator) -> Batch:
        windows = self._training[own_share(samples)[:, None] + np.arange(WINDOW + 1)]
        feed = self._feed(windows, np.zeros((len(windows), self._hidden), np.float32))
        return Batch(feed, len(windows) * WINDOW)

    @staticmethod
    def _feed(windows: Array, state: Array) -> Feed:
        windows = windows.astype(np.int64)
        inputs = np.maximum(windows[:, :-1], UNKNOWN)
        return {"characters": inputs, "targets": windows[:, 1:, None], "state": state}

    def evaluate(self, model: LanguageModel) -> dict[str, float]:
        """Every held-out character is predicted once, in a few long stretches read side by side."""
        count = len(self._held_out) - 1
        stretches = min(math.ceil(count / 2000), MOST_STRETCHES)
        length = math.ceil(count / stretches)
        ids = np.pad(self._held_out, (0, stretches * length - count), constant_values=PADDING)
        rows = ids[own_share(np.arange(stretches))[:, None] * length + np.arange(length + 1)]
        nats, state = 0.0, np.zeros((len(rows), self._hidden), np.float32)
        for start in range(0, length, WINDOW):
            feed = self._feed(rows[:, start : start + WINDOW + 1], state)
            costs, state = model.infer(feed, [model.network.costs, model.network.outputs[1]])
            nats += float(costs.sum(dtype=np.float64))
        # An unknown character also pays for saying which of them it is.
        unknown = int(np.sum(self._held_out[1:] == UNKNOWN))
        nats = distributed.all_sum(nats) + unknown * math.log(max(self._unknown_kinds, 1))
        return {"valid_bits_per_char": nats / count / math.log(2)}

    def showcase(self, model: LanguageModel) -> str:
        return "Sample:\n" + model.continuation("")
