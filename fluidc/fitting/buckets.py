"""Batches of samples of about one length."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from fluidc.data.readers import Reader, chunks
from fluidc.fitting.checks import check_count

# Sorting all samples at once would make the same batches in every pass.
_BATCHES_SORTED_TOGETHER = 50


def _length_of_first_entry(sample: Any) -> int:
    return len(sample[0])


def batch_by_length(
    samples: Sequence[Any] | Reader,
    batch_size: int,
    *,
    length: Callable[[Any], int] = _length_of_first_entry,
    shuffle: bool = True,
) -> Reader:
    """A reader of batches whose samples have a similar `length`, from a list or a reader.

    Each pass holds all samples in memory, and gives each once. With `shuffle` it makes new batches
    in a new order, which `numpy.random.seed` decides. Without, it goes from short to long.
    """
    check_count(batch_size, "batch_size")
    if not callable(samples) and not hasattr(samples, "__len__"):
        raise TypeError(f"samples must be a list or a reader, but is a {type(samples).__name__}")

    def cut(pool: list[Any]) -> Iterator[list[Any]]:
        return chunks(sorted(pool, key=length), batch_size, False)

    def read() -> Iterator[list[Any]]:
        listed = list(samples() if callable(samples) else samples)
        if not shuffle:
            return cut(listed)
        np.random.shuffle(listed)
        pools = chunks(listed, batch_size * _BATCHES_SORTED_TOGETHER, False)
        batches: list[Any] = [batch for pool in pools for batch in cut(pool)]
        np.random.shuffle(batches)
        return iter(batches)

    return read
