"""Loaders: readers that yield feeds, or that feed their program themselves.

They read in the caller's thread, since a run already uses every core; `capacity`,
`use_double_buffer` and `use_multiprocess` change nothing. Wrap a slow reader in `buffered`.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from fluidc.data.feeder import DataFeeder, Feed
from fluidc.data.readers import Reader, batch, chunks, map_all
from fluidc.errors import EOFException, UnsupportedError
from fluidc.graph.defaults import default_main_program
from fluidc.graph.dtypes import NUMPY_DTYPES
from fluidc.graph.variable import Variable
from fluidc.runtime.attached import LOADERS
from fluidc.runtime.places import CPUPlace, check_place
from fluidc.runtime.tensor import LoDTensor

__all__ = ["DataLoader", "PyReader"]

Places = CPUPlace | Sequence[CPUPlace] | None


class GeneratorLoader:
    """What `DataLoader.from_generator` returns."""

    def __init__(
        self,
        feed_list: Sequence[Variable] | None,
        iterable: bool = True,
        return_list: bool = False,
        drop_last: bool = True,
    ) -> None:
        if not feed_list or not all(isinstance(variable, Variable) for variable in feed_list):
            raise TypeError(f"feed_list must be a list of Variables, but is {feed_list!r}")
        if return_list and not iterable:
            raise ValueError("return_list needs iterable=True")
        self.iterable = iterable
        self._return_list, self._drop_last = return_list, drop_last
        self._feeder = DataFeeder(feed_list, None)
        self._dtypes = [NUMPY_DTYPES[variable.dtype] for variable in feed_list]
        self._place_count = 1
        self._source: Reader | None = None
        self._pass: Iterator[Feed] | None = None
        if not iterable:
            program = default_main_program()
            LOADERS.set(program, (*LOADERS.get(program), self))

    def __getstate__(self) -> dict[str, Any]:
        """Generators cannot be pickled, so a copy has no data until it is given some."""
        return {**self.__dict__, "_source": None, "_pass": None}

    @property
    def drops_last(self) -> bool:
        return self._drop_last

    def set_sample_generator(
        self, reader: Reader, batch_size: int, drop_last: bool = True, places: Places = None
    ) -> Self:
        """Take data from a reader of single samples."""
        return self.set_sample_list_generator(batch(reader, batch_size, drop_last), places)

    def set_sample_list_generator(self, reader: Reader, places: Places = None) -> Self:
        """Take data from a reader of lists of samples."""
        return self._set_source(lambda: map_all(self._feeder.feed, reader()), places)

    def set_batch_generator(self, reader: Reader, places: Places = None) -> Self:
        """Take data from a reader of batches: an array or a LoDTensor for each variable."""
        return self._set_source(lambda: map_all(self._named, reader()), places)

    def _set_source(self, source: Reader, places: Places) -> Self:
        listed = places if isinstance(places, list | tuple) else [places]
        if self.iterable and (places is None or not listed):
            raise ValueError("an iterable loader needs places, such as fluid.cpu_places(1)")
        for place in listed:
            check_place(place)
        self._source, self._place_count = source, len(listed)
        return self

    def _named(self, values: Sequence[Any]) -> Feed:
        names = self._feeder.feed_names
        if len(values) != len(names):
            raise ValueError(f"a batch needs {len(names)} values, for {names}, not {len(values)}")
        feed = {}
        for name, dtype, value in zip(names, self._dtypes, values, strict=True):
            # Copied, since a reader may fill the same arrays again for the next place.
            feed[name] = tensor = LoDTensor()
            try:
                tensor.set(value if hasattr(value, "__array__") else np.array(value, dtype))
            except (ValueError, TypeError) as error:
                raise ValueError(f"the batch of '{name}' is not a tensor: {error}") from None
            tensor.offsets = value.offsets if isinstance(value, LoDTensor) else ()
        return feed

    def _feeds(self) -> Iterator[Feed]:
        if self._source is None:
            raise RuntimeError("the loader has no data yet: give it a generator first")
        return iter(self._source())

    def _expect_iterable(self, expected: bool, action: str) -> None:
        if bool(self.iterable) != expected:
            raise RuntimeError(f"{action} needs a loader made with iterable={expected}")

    def __iter__(self) -> Iterator[list[Any]]:
        """A pass over the data. Each item is a list with one feed for each place."""
        self._expect_iterable(True, "iteration")
        feeds = self._feeds()
        items = (list(feed.values()) for feed in feeds) if self._return_list else feeds
        return chunks(items, self._place_count, self._drop_last)

    __call__ = __iter__

    def start(self) -> None:
        """Start a pass: each run of the program takes a batch, until it raises EOFException."""
        self._expect_iterable(False, "start()")
        self._pass = self._feeds()

    def reset(self) -> None:
        """End the pass."""
        self._expect_iterable(False, "reset()")
        self._pass = None

    def next_feed(self, fed: Mapping[str, object]) -> Feed:
        names = self._feeder.feed_names
        if all(name in fed for name in names):
            return {}
        if self._pass is None:
            raise RuntimeError(f"the loader of {names} has not been started: call start()")
        feed = next(self._pass, None)
        if feed is None:
            raise EOFException("the loader has no more data: call reset(), and start() again")
        return feed


class DataLoader:
    """Makes loaders with `from_generator`."""

    def __init__(self, *arguments: Any, **named: Any) -> None:
        raise UnsupportedError("loaders of datasets are not supported; use from_generator")

    @staticmethod
    def from_generator(
        feed_list: Sequence[Variable] | None = None,
        capacity: int | None = None,
        use_double_buffer: bool = True,
        iterable: bool = True,
        return_list: bool = False,
        use_multiprocess: bool = False,
        drop_last: bool = True,
    ) -> GeneratorLoader:
        """A loader for these variables, which one of its `set_*_generator` methods gives data.

        An iterable loader yields a list of feeds, one for each place: dicts, or lists with
        `return_list`. `drop_last` drops last batches that are too few for the places. Any other
        loader feeds the default main program between `start()` and `reset()`.
        """
        return GeneratorLoader(feed_list, iterable, return_list, drop_last)


class PyReader(GeneratorLoader):
    """A loader, with the older names of its methods."""

    def __init__(
        self,
        feed_list: Sequence[Variable] | None = None,
        capacity: int | None = None,
        use_double_buffer: bool = True,
        iterable: bool = True,
        return_list: bool = False,
    ) -> None:
        super().__init__(feed_list, iterable, return_list)
        self._variables = list(feed_list or ())

    def decorate_sample_generator(
        self,
        sample_generator: Reader,
        batch_size: int,
        drop_last: bool = True,
        places: Places = None,
    ) -> None:
        """As `set_sample_generator`."""
        self.set_sample_generator(sample_generator, batch_size, drop_last, places)

    decorate_sample_list_generator = GeneratorLoader.set_sample_list_generator
    decorate_paddle_reader = GeneratorLoader.set_sample_list_generator
    decorate_batch_generator = GeneratorLoader.set_batch_generator
    decorate_tensor_provider = GeneratorLoader.set_batch_generator
