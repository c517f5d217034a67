"""Numbering the tokens of a text."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

import numpy as np

from fluidc.fitting.checks import check_count
from fluidc.fitting.stored import json_writer, parse_json
from fluidc.io.folders import PathLike, write_files
from fluidc.io.snapshots import Snapshot, read_folder
from fluidc.ops.values import Array

FORMAT, VERSION = "fluidc vocabulary", 1


class Vocabulary:
    """Distinct strings, numbered from 0 in the given order.

    Any other string is encoded as the token `unknown`, or refused if that is None.
    """

    def __init__(self, tokens: Iterable[str], unknown: str | None = None) -> None:
        self._ids: dict[str, int] = {}
        for token in tokens:
            if not isinstance(token, str):
                raise TypeError(f"tokens must be strings, but one is {token!r}")
            if token in self._ids:
                raise ValueError(f"tokens must be distinct, but {token!r} comes twice")
            self._ids[token] = len(self._ids)
        if unknown is not None and unknown not in self._ids:
            raise ValueError(f"unknown must be one of the tokens, but is {unknown!r}")
        self._tokens, self._unknown = tuple(self._ids), unknown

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
        """Number `reserved`, `unknown`, and then the tokens of `sequences`, commonest first.

        Ties go in alphabetical order. A sequence that is a string gives its characters.
        """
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
        return self._tokens

    def __len__(self) -> int:
        return len(self._tokens)

    def __contains__(self, token: object) -> bool:
        return token in self._ids

    def encode(self, tokens: Iterable[str]) -> Array:
        """The tokens' numbers, as an int64 vector."""
        return np.fromiter(map(self._id_of, tokens), np.int64)

    def _id_of(self, token: str) -> int:
        if token in self._ids:
            return self._ids[token]
        if not isinstance(token, str):
            raise TypeError(f"tokens must be strings, but one is {token!r}")
        if self._unknown is None:
            raise ValueError(f"{token!r} is not in the vocabulary, which has no unknown token")
        return self._ids[self._unknown]

    def decode(self, ids: Iterable[int]) -> list[str]:
        """The tokens that have these numbers."""
        numbers = list(ids)
        if outside := [number for number in numbers if not 0 <= number < len(self)]:
            raise ValueError(f"ids must be from 0 to {len(self) - 1}, but one is {outside[0]}")
        return [self._tokens[number] for number in numbers]

    def save(self, path: PathLike) -> None:
        """Write one JSON file."""
        writer = json_writer(FORMAT, VERSION, {"unknown": self._unknown, "tokens": self._tokens})
        write_files(Path(path).parent, {Path(path).name: writer})

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read what `save` wrote."""

        def read(files: Snapshot) -> Any:
            with files.open(Path(path).name) as file:
                entries = parse_json(file.read(), FORMAT, VERSION)
                try:
                    return cls(entries["tokens"], entries["unknown"])
                except (KeyError, TypeError) as error:
                    raise ValueError(f"it is damaged: {error}") from None

        return read_folder(Path(path).parent, read)
