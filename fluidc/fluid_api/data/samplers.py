"""Datasets whose samples are reached by index, and the order in which a DataLoader takes them."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fluidc.fluid_api.data.readers import check_count, chunks

__all__ = ["BatchSampler", "Dataset"]


class Dataset:
    """Subclasses define `__getitem__`, which gives one value for each variable, and `__len__`."""

    def __getitem__(self, idx: int) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define __getitem__")

    def __len__(self) -> int:
        raise NotImplementedError(f"{type(self).__name__} must define __len__")


class BatchSampler:
    """Yields each batch's indices: those of `dataset`, or else the given `indices`.

    With `shuffle`, each pass has a new order, which `numpy.random.seed` decides.
    """

    def __init__(
        self,
        dataset: Dataset | None = None,
        indices: Sequence[int] | None = None,
        shuffle: bool = False,
        batch_size: int = 1,
        drop_last: bool = False,
    ) -> None:
        if dataset is not None and indices is None:
            indices = range(len(dataset))
        elif dataset is not None or indices is None:
            raise ValueError("BatchSampler needs either a dataset or indices, and not both")
        self.indices = list(indices)
        self.batch_size = check_count(batch_size, "batch_size")
        self.shuffle, self.drop_last = shuffle, drop_last

    def __iter__(self) -> Iterator[list[int]]:
        if self.shuffle:
            np.random.shuffle(self.indices)
        return chunks(list(self.indices), self.batch_size, self.drop_last)

    def __len__(self) -> int:
        whole, rest = divmod(len(self.indices), self.batch_size)
        return whole + 1 if rest and not self.drop_last else whole


def default_collate_fn(batch: Sequence[Any]) -> list[Any]:
    """An array for each field of the samples. A sample that is an array has one field."""
    rows = [[sample] if isinstance(sample, np.ndarray) else sample for sample in batch]
    try:
        return [np.stack(field) for field in zip(*rows, strict=True)]
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"the samples of a batch must have the same fields, of the same shapes: {error}. "
            "For sequences of different lengths, give the DataLoader a collate_fn"
        ) from None
