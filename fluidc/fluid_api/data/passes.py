"""A loader's passes over its data."""

import abc
from collections.abc import Iterable, Iterator
from typing import Any, Self

from fluidc.fluid_api.data.readers import chunks


def nothing_left(found: int, needed: int, what: str) -> ValueError:
    return ValueError(
        f"drop_last would drop all the data: it takes {needed} {what}, but there are only {found}. "
        "Pass drop_last=False"
    )


def whole_chunks(items: Iterable[Any], size: int, drop_last: bool, what: str) -> Iterator[Any]:
    """As `chunks`, but it is an error if `drop_last` leaves nothing of the items."""
    for position, chunk in enumerate(chunks(items, size)):
        if len(chunk) == size or not drop_last:
            yield chunk
        elif position == 0:
            raise nothing_left(len(chunk), size, what)


class Steps:
    """One pass of a loader. Each item is a list with one feed for each place."""

    def __init__(self, feeds: Iterable[Any], place_count: int, drop_last: bool) -> None:
        self._steps = whole_chunks(feeds, place_count, drop_last, "batches to fill the places")

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> list[Any]:
        return next(self._steps)

    def close(self) -> None:
        """Give up the rest of the pass, and with it the reader's threads and processes."""
        self._steps = iter(())

    # Python 2's spelling, which Fluid's loaders kept.
    next = __next__


class Loader(abc.ABC):
    """As in Fluid, a call gives the loader itself, and each loop over that is a new pass."""

    # The pass that `next(loader)` is in.
    _stepped: Steps | None = None

    @abc.abstractmethod
    def _steps(self) -> Steps: ...

    def __call__(self) -> Self:
        self._stepped = None
        return self

    def __iter__(self) -> Steps:
        """A pass over the data. Each item is a list with one feed for each place."""
        self._stepped = None
        return self._steps()

    def __next__(self) -> list[Any]:
        if self._stepped is None:
            self._stepped = self._steps()
        return next(self._stepped)

    next = __next__
