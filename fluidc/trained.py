"""The models that `fluidc train` writes, for use from Python. Threads can share them."""

import math
import numbers
import os
from collections.abc import Iterable, Mapping, Sequence, Set
from pathlib import Path
from typing import Any

from fluidc.recipes import language_model, tagger
from fluidc.recipes.forecasting import commands, results
from fluidc.recipes.forecasting import model as forecaster
from fluidc.recipes.loading import load_model
from fluidc.recipes.results import Entity, Tagged
from fluidc.trainer.checks import check_count

__all__ = ["Entity", "Forecaster", "LanguageModel", "Tagged", "Tagger"]


class Tagger:
    """A trained tagger, which threads can share.

    Args:
        folder: What `fluidc train tagger` wrote.

    Raises:
        ValueError: If the folder is missing or damaged, or holds a language model.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        model = load_model(Path(folder))
        if not isinstance(model, tagger.Tagger):
            raise ValueError(f"'{folder}' holds {model.noun}, not a tagger")
        self._model = model

    def tag(self, sentence: str | Sequence[str], split: str = "") -> Tagged:
        """Tag one sentence.

        Args:
            sentence: A list of at most 100,000 words, or a string to cut into words.
            split: How to cut a string. By default it is cut as the training words were, and with
                `"punctuation"` also around marks that those had attached. Or only at `"spaces"`,
                at `"tabs"`, or into `"characters"`.

        Returns:
            The words with their tags, confidences and entities. For an empty sentence, all four
            lists are empty.

        Raises:
            ValueError: If the string is in a script without spaces, and its words are not apart.
        """
        return self.tag_all([sentence], split)[0]

    def tag_all(self, sentences: Iterable[str | Sequence[str]], split: str = "") -> list[Tagged]:
        """Tag many sentences, faster than `tag` does one by one.

        Args:
            sentences: Lists of words, or strings to cut into words.
            split: How to cut the strings, as for `tag`.

        Returns:
            A result for each sentence, in order, the empty ones included.
        """
        if isinstance(sentences, str):
            raise TypeError("sentences must be a list of sentences, but is a str; use `tag`")
        word_lists = [self._words(sentence, split) for sentence in sentences]
        tagger.check_lengths("sentences", word_lists)
        results = self._model.tag_in_full([words for words in word_lists if words])
        return [next(results) if words else Tagged([], [], [], []) for words in word_lists]

    def _words(self, sentence: str | Sequence[str], split: str) -> list[str]:
        if isinstance(sentence, str):
            return self._model.splitter.split(sentence, split)
        # A set has no order, and a dict would give its keys.
        if not isinstance(sentence, Iterable) or isinstance(sentence, bytes | Set | Mapping):
            kind = type(sentence).__name__
            raise TypeError(f"a sentence must be a str or a list of words, but is of type {kind}")
        if split:
            raise ValueError("split is for a string, but the sentence is a list of words")
        words = list(sentence)
        for word in words:
            if not isinstance(word, str):
                raise TypeError(f"a word must be a str, but is of type {type(word).__name__}")
        return words


class LanguageModel:
    """A trained character-level language model, which threads can share.

    Args:
        folder: What `fluidc train lm` wrote.

    Raises:
        ValueError: If the folder is missing or damaged, or holds a tagger.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        model = load_model(Path(folder))
        if not isinstance(model, language_model.LanguageModel):
            raise ValueError(f"'{folder}' holds {model.noun}, not a language model")
        self._model = model

    def generate(
        self, prompt: str = "", length: int = 400, temperature: float = 0.7, seed: int = 0
    ) -> str:
        """Continue a text.

        Args:
            prompt: The text so far. Only its last 2,000 characters count.
            length: How many characters to add.
            temperature: 0 takes the likeliest character each time, and 1 draws from the model's
                own probabilities.
            seed: Decides the draws. The same arguments always give the same text.

        Returns:
            The new characters, without the prompt.
        """
        if not isinstance(prompt, str):
            raise TypeError(f"prompt must be a str, but is of type {type(prompt).__name__}")
        for name, count in (("length", length), ("seed", seed)):
            if not isinstance(count, numbers.Integral):
                raise TypeError(f"{name} must be an integer, but is {count!r}")
        if not isinstance(temperature, numbers.Real):
            raise TypeError(f"temperature must be a number, but is {temperature!r}")
        for name, value in (("length", length), ("temperature", temperature), ("seed", seed)):
            if not 0 <= value < math.inf:
                raise ValueError(f"{name} must be finite and at least 0, but is {value}")
        # Training reads every line ending as a line feed.
        prompt = prompt.replace("\r\n", "\n").replace("\r", "\n")
        return self._model.continuation(prompt, length, temperature, seed)


class Forecaster:
    """A trained forecaster, which threads can share. It needs pandas.

    Args:
        folder: What `fluidc train forecaster` wrote.

    Raises:
        ValueError: If the folder is missing or damaged, or holds another kind of model.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        model = load_model(Path(folder))
        if not isinstance(model, forecaster.Forecaster):
            raise ValueError(f"'{folder}' holds {model.noun}, not a forecaster")
        self._model = model

    def predict(self, table: Any, **reading: str) -> Any:
        """Forecast the steps after each series' last reading.

        Args:
            table: A `DataFrame`, or the path of a CSV file, with the columns of training. The
                series may be others.
            reading: `encoding`, `date_format`, `decimal` and `gaps`, as on the command line.

        Returns:
            A `DataFrame` with a row for each series and step: the series, the time, the median
            under the target's name, and the 10% and 90% quantiles under `<target>_p10` and
            `<target>_p90`.
        """
        read = commands.read_table(self._model, table, **reading)
        return read.as_frame(results.forecasts(self._model, read), table)

    def evaluate(self, table: Any, folds: int = 1, **reading: str) -> dict[str, Any]:
        """Backtest: forecast the end of each series from what came before it.

        Args:
            table, reading: As for `predict`.
            folds: How many horizons to forecast, one after another, at the end of each series.

        Returns:
            A dict with `mase` and `mae` under both `forecaster` and `seasonal_naive`, the
            forecaster's `coverage`, the counts of `series` and `readings`, and the `season`.
        """
        check_count(folds, "folds")
        read = commands.read_table(self._model, table, **reading)
        return results.backtest(self._model, read, int(folds))
