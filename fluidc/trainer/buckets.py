"""Batches of samples of about one length."""

import reprlib
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from typing import Any

import numpy as np

from fluidc.fluid_api.data.readers import Reader, chunks
from fluidc.trainer.checks import check_count

# Sorting all samples at once would make the same batches in every pass.
_BATCHES_SORTED_TOGETHER = 50


def _length_of_first_entry(sample: Any) -> int:
    has_entries = isinstance(sample, tuple | list | np.ndarray) and len(sample) > 0
    if not (has_entries and isinstance(sample[0], Sized)):
        raise TypeError(
            f"a sample must begin with a sequence, but one is {reprlib.repr(sample)}; "
            "pass length, a function that measures a sample"
        )
    return len(sample[0])


def _listed(samples: Any) -> list[Any]:
    if callable(samples):
        return list(samples())
    if isinstance(samples, Iterable):
        return list(samples)
    # A Dataset need not raise IndexError past its end.
    return [samples[index] for index in range(len(samples))]


def batch_by_length(
    samples: Sequence[Any] | Reader,
    batch_size: int,
    *,
    length: Callable[[Any], int] | None = None,
    shuffle: bool = True,
) -> Reader:
    """Batch samples of similar lengths together.

    Args:
        samples: A list, a `Dataset` or a reader of samples. Each pass holds all in memory.
        batch_size: The samples in a batch. One batch of a pass may have fewer.
        length: A function that measures a sample; by default the length of its first entry.
        shuffle: Make new batches in a new order in each pass, as `numpy.random.seed` decides.
            Otherwise they go from short to long.

    Returns:
        A reader of lists of samples, which gives each sample once in a pass.
    """
    check_count(batch_size, "batch_size")
    if not callable(samples) and not hasattr(samples, "__len__"):
        raise TypeError(f"samples must be a list or a reader, but is a {type(samples).__name__}")
    if length is not None and not callable(length):
        raise TypeError(f"length must be a function of a sample, but is {length!r}")

    def cut(pool: list[Any]) -> Iterator[list[Any]]:
        return chunks(sorted(pool, key=length or _length_of_first_entry), batch_size, False)

    def read() -> Iterator[list[Any]]:
        listed = _listed(samples)
        if not shuffle:
            return cut(listed)
        np.random.shuffle(listed)
        pools = chunks(listed, batch_size * _BATCHES_SORTED_TOGETHER, False)
        batches: list[Any] = [batch for pool in pools for batch in cut(pool)]
        np.random.shuffle(batches)
        return iter(batches)

    return read
