"""Batches that come as feeds, as those of a `DataLoader` do, taken apart into samples.

Ranks divide a batch by its samples, and a resumed run counts them and compares them.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

import numpy as np

from fluidc.fluid_api.data.loaders import DataLoader
from fluidc.fluid_api.data.passes import Loader
from fluidc.fluid_api.data.readers import Reader
from fluidc.fluid_api.execution.tensor import LoDTensor


def reader_of_samples(reader: Reader, names: Sequence[str]) -> Reader:
    """`names` are those of a sample's entries. Lists of samples pass as they are."""
    is_loader = isinstance(reader, DataLoader | Loader)

    def samples_in(batch: Any) -> Any:
        if isinstance(batch, Mapping):
            return _samples_of(batch, names)
        if is_loader or _is_step_of_a_loader(batch):
            # The feeds of all places make one batch.
            return [sample for feed in batch for sample in _samples_of(feed, names)]
        return batch

    def read() -> Iterable[Any]:
        batches = reader()
        converted = map(samples_in, batches)
        return _Counted(converted, len(batches)) if isinstance(batches, Sized) else converted

    return read


class _Counted:
    """Keeps the length of a pass, for the progress bar."""

    def __init__(self, batches: Iterator[Any], count: int) -> None:
        self._batches, self._count = batches, count

    def __iter__(self) -> Iterator[Any]:
        return self._batches

    def __len__(self) -> int:
        return self._count


def _is_step_of_a_loader(batch: Any) -> bool:
    if not (isinstance(batch, list) and batch and isinstance(batch[0], Mapping)):
        return False
    return all(isinstance(value, LoDTensor) for value in batch[0].values())


def _samples_of(feed: Mapping[str, Any] | Sequence[Any], names: Sequence[str]) -> list[Any]:
    if not isinstance(feed, Mapping):
        if len(feed) != len(names):
            raise ValueError(f"a batch needs {len(names)} values, for {names}, not {len(feed)}")
        feed = dict(zip(names, feed, strict=True))
    if set(feed) != set(names):
        raise ValueError(f"a batch needs the values of feed_list, {names}, but has {list(feed)}")
    columns = [_entries(name, feed[name]) for name in names]
    counts = {name: len(column) for name, column in zip(names, columns, strict=True)}
    if len(set(counts.values())) > 1:
        raise ValueError(f"a batch's values must have a row for each sample, but have {counts}")
    return list(zip(*columns, strict=True))


def _entries(name: str, value: Any) -> Any:
    """The rows of an array, or the sequences of a LoDTensor."""
    if isinstance(value, list):
        return value
    # Copied, since a reader may fill the same array again.
    entries: Any = np.array(value)
    if not entries.ndim:
        raise ValueError(f"a batch's '{name}' must have a row for each sample, but is {value!r}")
    for offsets in reversed(value.offsets if isinstance(value, LoDTensor) else ()):
        entries = [entries[start:end] for start, end in itertools.pairwise(offsets)]
    return entries
