"""The models that `fluidc train` writes, for use from Python. Threads can share them."""

import math
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from fluidc.recipes import language_model, tagger
from fluidc.recipes.chunks import chunks_of, marks_chunks
from fluidc.recipes.loading import load_model

__all__ = ["Entity", "LanguageModel", "Tagged", "Tagger"]


class Entity(NamedTuple):
    """The words from `start` up to `end`, and the lowest confidence among their tags."""

    type: str
    start: int
    end: int
    words: list[str]
    confidence: float


class Tagged(NamedTuple):
    """A sentence. It has entities only if the tags mark chunks."""

    words: list[str]
    tags: list[str]
    confidences: list[float]
    entities: list[Entity]


class Tagger:
    """The tagger in a folder from `fluidc train tagger`."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        model = load_model(Path(folder))
        if not isinstance(model, tagger.Tagger):
            raise ValueError(f"'{folder}' holds a language model, not a tagger")
        self._model = model
        self._marks_chunks = marks_chunks(model.vocabulary["tags"])

    def tag(self, sentence: str | Sequence[str], split: str = "") -> Tagged:
        """Tag a list of words, or a string that is cut as by `fluidc predict --split`."""
        return self.tag_all([sentence], split)[0]

    def tag_all(self, sentences: Iterable[str | Sequence[str]], split: str = "") -> list[Tagged]:
        """As `tag` for each sentence, but faster."""
        if isinstance(sentences, str):
            raise TypeError("sentences must be a list of sentences, but is a str; use `tag`")
        word_lists = [self._words(sentence, split) for sentence in sentences]
        tagger.check_lengths("sentences", word_lists)
        results = self._model.tag_with_confidence([words for words in word_lists if words])
        return [
            self._tagged(words, *next(results)) if words else Tagged([], [], [], [])
            for words in word_lists
        ]

    def _words(self, sentence: str | Sequence[str], split: str) -> list[str]:
        if isinstance(sentence, str):
            return self._model.split(sentence, split)
        if split:
            raise ValueError("split is for a string, but the sentence is a list of words")
        for word in (words := list(sentence)):
            if not isinstance(word, str):
                raise TypeError(f"a word must be a str, but got a {type(word).__name__}")
        return words

    def _tagged(self, words: list[str], tags: list[str], confidences: list[float]) -> Tagged:
        entities = [
            Entity(kind, start, end, words[start:end], min(confidences[start:end]))
            for start, end, kind in (chunks_of(tags) if self._marks_chunks else [])
        ]
        return Tagged(words, tags, confidences, entities)


class LanguageModel:
    """The language model in a folder from `fluidc train lm`."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        model = load_model(Path(folder))
        if not isinstance(model, language_model.LanguageModel):
            raise ValueError(f"'{folder}' holds a tagger, not a language model")
        self._model = model

    def generate(
        self, prompt: str = "", length: int = 400, temperature: float = 0.7, seed: int = 0
    ) -> str:
        """The next `length` characters. A temperature of 0 takes the likeliest."""
        for name, value in {"length": length, "temperature": temperature, "seed": seed}.items():
            if not 0 <= value < math.inf:
                raise ValueError(f"{name} must be finite and at least 0, but is {value}")
        return self._model.continuation(prompt, length, temperature, seed)
