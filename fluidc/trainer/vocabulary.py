"""Numbering the tokens of a text."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from fluidc.fluid_api.io.file_kinds import Kind
from fluidc.fluid_api.io.folders import PathLike, write_files
from fluidc.fluid_api.io.replacing import check_kinds
from fluidc.fluid_api.io.snapshots import Snapshot, read_folder
from fluidc.fluid_api.programs.pickling import State, Versioned
from fluidc.graph_compiler.ops.values import Array, describe
from fluidc.trainer.checks import check_count
from fluidc.trainer.stored import json_writer, parse_json, validated

FORMAT, VERSION = "fluidc vocabulary", 2


@dataclass
class _Stored:
    tokens: list[str]
    unknown: str | None


class Vocabulary(Versioned):
    """Distinct strings, numbered from 0. It supports `len` and `in`.

    Args:
        tokens: The strings, in the order of their numbers.
        unknown: The one of them that stands for any other string. Without it, those are refused.

    Example:
        >>> vocabulary = fluid.Vocabulary.build([["to", "be", "or", "not", "to", "be"]])
        >>> vocabulary.encode(["to", "sleep"])
        array([2, 0])
        >>> vocabulary.decode([2, 0])
        ['to', '<unk>']
    """

    _STORED = ("_tokens", "_unknown")
    _TRANSIENT = ("_ids",)

    def __init__(self, tokens: Iterable[str], unknown: str | None = None) -> None:
        _check_ordered(tokens, "tokens")
        self._ids: dict[str, int] = {}
        for token in tokens:
            if not isinstance(token, str):
                raise TypeError(f"tokens must be strings, but one is {token!r}")
            if token in self._ids:
                raise ValueError(f"tokens must be distinct, but {token!r} comes twice")
            self._ids[str(token)] = len(self._ids)
        if unknown is not None and unknown not in self._ids:
            raise ValueError(f"unknown must be one of the tokens, but is {unknown!r}")
        self._tokens, self._unknown = tuple(self._ids), unknown

    def __setstate__(self, state: State | dict[str, Any]) -> None:
        super().__setstate__(state)
        self._ids = {token: number for number, token in enumerate(self._tokens)}

    def __copy__(self) -> Self:
        return type(self)(self._tokens, self._unknown)

    @classmethod
    def build(
        cls,
        sequences: Iterable[Iterable[str]],
        *,
        min_count: int = 1,
        max_size: int | None = None,
        reserved: Iterable[str] = (),
        unknown: str | None = "<unk>",
    ) -> Self:
        """Make a vocabulary from a corpus.

        Args:
            sequences: Lists of tokens. A string among them gives its characters.
            min_count: Leave out tokens that come fewer times.
            max_size: The most tokens, `reserved` and `unknown` included.
            reserved: Tokens that get the first numbers, such as one for padding.
            unknown: The token that stands for any that is left out, or None.

        Returns:
            `reserved`, `unknown`, and then the other tokens, commonest first and ties in order.
        """
        _check_ordered(reserved, "reserved")
        check_count(min_count, "min_count")
        if isinstance(reserved, str):
            raise TypeError(f"reserved must be a list of tokens, but is the string {reserved!r}")
        tokens = dict.fromkeys([*reserved, *([] if unknown is None else [unknown])])
        if max_size is not None:
            check_count(max_size, "max_size")
            if max_size < len(tokens):
                raise ValueError(f"max_size must leave room for {list(tokens)}, but is {max_size}")
        counts = Counter(token for sequence in sequences for token in sequence)
        ranked = sorted(counts, key=lambda token: (-counts[token], str(token)))
        tokens |= dict.fromkeys(token for token in ranked if counts[token] >= min_count)
        return cls(list(tokens)[:max_size], unknown)

    @property
    def tokens(self) -> tuple[str, ...]:
        """The strings, in the order of their numbers."""
        return self._tokens

    def __len__(self) -> int:
        return len(self._tokens)

    def __contains__(self, token: object) -> bool:
        return token in self._ids

    def encode(self, tokens: Iterable[str]) -> Array:
        """Turn tokens into numbers.

        Args:
            tokens: A list of strings. One string gives its characters, and is refused if a word in
                it is itself a token.

        Returns:
            An int64 vector.
        """
        if isinstance(tokens, str):
            self._check_has_no_words(tokens)
        return np.fromiter(map(self._id_of, tokens), np.int64)

    def _check_has_no_words(self, text: str) -> None:
        for word in text.split():
            if len(word) > 1 and word in self._ids and word != self._unknown:
                raise ValueError(
                    f"a string is encoded by its characters, but {word!r} in it is one token; "
                    "pass text.split() for its words, or list(text) for its characters"
                )

    def _id_of(self, token: str) -> int:
        if token in self._ids:
            return self._ids[token]
        if not isinstance(token, str):
            raise TypeError(f"tokens must be strings, but one is {token!r}")
        if self._unknown is None:
            raise ValueError(f"{token!r} is not in the vocabulary, which has no unknown token")
        return self._ids[self._unknown]

    def decode(self, ids: Iterable[int]) -> list[str]:
        """Turn numbers into tokens.

        Args:
            ids: Integers, as a list, a vector or a column of shape `[N, 1]`.

        Returns:
            A list of strings.
        """
        array = np.asarray(ids if hasattr(ids, "__array__") else list(ids))
        is_flat = array.ndim > 0 and array.shape[1:] in ((), (1,))
        if not is_flat or (array.size and array.dtype.kind not in "iu"):
            raise TypeError(f"ids must be one sequence of integers, but are {describe(array)}")
        numbers = array.ravel().tolist()
        if outside := [number for number in numbers if not 0 <= number < len(self)]:
            raise ValueError(f"ids must be from 0 to {len(self) - 1}, but one is {outside[0]}")
        return [self._tokens[number] for number in numbers]

    def save(self, path: PathLike) -> None:
        """Write one JSON file.

        Args:
            path: The file. Missing folders are made.
        """
        writer = json_writer(FORMAT, VERSION, {"unknown": self._unknown, "tokens": self._tokens})
        check_kinds(Path(path).parent, {Path(path).name: Kind.VOCABULARY})
        write_files(Path(path).parent, {Path(path).name: writer})

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read what `save` wrote.

        Args:
            path: The file.

        Returns:
            The vocabulary.
        """

        def read(files: Snapshot) -> Any:
            with files.open(Path(path).name) as file:
                entries = parse_json(file.read(), FORMAT, VERSION, checksummed_from=2)
                stored = validated(_Stored, entries)
                return cls(stored.tokens, stored.unknown)

        return read_folder(Path(path).parent, read)


def _check_ordered(tokens: Iterable[str], name: str) -> None:
    if isinstance(tokens, set | frozenset):
        raise TypeError(
            f"{name} is a set, whose order changes from one process to the next; use sorted({name})"
        )
