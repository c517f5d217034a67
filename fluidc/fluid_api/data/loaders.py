"""Loaders: readers that yield feeds, or that feed their program themselves.

They read in the caller's thread, since a run already uses every core; `capacity`,
`use_double_buffer` and `use_multiprocess` change nothing. Wrap a slow reader in `buffered`.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

from fluidc.errors import EOFException
from fluidc.fluid_api.data.datasets import DatasetBase
from fluidc.fluid_api.data.feeder import DataFeeder, Feed
from fluidc.fluid_api.data.passes import Loader, Steps, whole_chunks
from fluidc.fluid_api.data.readers import Reader, check_count, map_all
from fluidc.fluid_api.data.samplers import BatchSampler, Dataset, default_collate_fn
from fluidc.fluid_api.data.worker_seeds import WorkerSeeds
from fluidc.fluid_api.data.workers import read_in_processes
from fluidc.fluid_api.execution.attached import LOADERS
from fluidc.fluid_api.execution.conversions import converted
from fluidc.fluid_api.execution.places import CPUPlace, check_place
from fluidc.fluid_api.execution.tensor import LoDTensor
from fluidc.fluid_api.programs.defaults import default_main_program
from fluidc.fluid_api.programs.variable import Variable
from fluidc.graph_compiler.dtypes import NUMPY_DTYPES

__all__ = ["BatchSampler", "DataLoader", "Dataset", "PyReader"]

Places = CPUPlace | Sequence[CPUPlace] | None


def _count_places(places: Places, are_needed: bool = True) -> int:
    listed = places if isinstance(places, list | tuple) else [places]
    if are_needed and (places is None or not listed):
        raise ValueError("an iterable loader needs places, such as fluid.cpu_places(1)")
    for place in listed:
        check_place(place)
    return len(listed)


def _checked_variables(feed_list: Sequence[Variable] | None) -> Sequence[Variable]:
    if not feed_list or not all(isinstance(variable, Variable) for variable in feed_list):
        raise TypeError(f"feed_list must be a list of Variables, but is {feed_list!r}")
    return feed_list


def _tensor(value: Any, name: object, dtype: Any) -> LoDTensor:
    # Copied, since a reader may fill the same arrays again for the next place.
    tensor = LoDTensor()
    try:
        keeps_dtype = dtype is None or hasattr(value, "__array__")
        tensor.set(value if keeps_dtype else converted(value, dtype))
    except (ValueError, TypeError, OverflowError) as error:
        raise ValueError(f"the batch of '{name}' does not make its tensor: {error}") from None
    tensor.offsets = value.offsets if isinstance(value, LoDTensor) else ()
    return tensor


def _feed_of(values: Sequence[Any], names: Sequence[str], dtypes: Sequence[Any]) -> Feed:
    if len(values) != len(names):
        raise ValueError(f"a batch needs {len(names)} values, for {names}, not {len(values)}")
    return dict(zip(names, map(_tensor, values, names, dtypes), strict=True))


class LoaderQueue(NamedTuple):
    """Fluid's view of the batches that wait. None do: each is read when it is needed."""

    limit: int | None

    def size(self) -> int:
        return 0

    def capacity(self) -> int | None:
        return self.limit


class GeneratorLoader(Loader):
    """What `DataLoader.from_generator` returns."""

    # Older pickles lack these.
    _capacity: int | None = None
    _has_given_data = False

    def __init__(
        self,
        feed_list: Sequence[Variable] | None,
        iterable: bool = True,
        return_list: bool = False,
        drop_last: bool = True,
        capacity: int | None = None,
    ) -> None:
        feed_list = _checked_variables(feed_list)
        if return_list and not iterable:
            raise ValueError("return_list needs iterable=True")
        self.iterable, self._capacity = iterable, capacity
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
        return {**self.__dict__, "_source": None, "_pass": None, "_stepped": None}

    @property
    def queue(self) -> LoaderQueue:
        """An object with `capacity()`, and `size()`, which is always 0."""
        return LoaderQueue(self._capacity)

    @property
    def drops_last(self) -> bool:
        return self._drop_last

    def set_sample_generator(
        self, reader: Reader, batch_size: int, drop_last: bool = True, places: Places = None
    ) -> Self:
        """Take data from a reader of single samples. `drop_last` drops a smaller last batch."""
        size = check_count(batch_size, "batch_size")
        return self.set_sample_list_generator(
            lambda: whole_chunks(reader(), size, drop_last, "samples for a batch"), places
        )

    def set_sample_list_generator(self, reader: Reader, places: Places = None) -> Self:
        """Take data from a reader of lists of samples."""
        return self._set_source(lambda: map_all(self._feeder.feed, reader()), places)

    def set_batch_generator(self, reader: Reader, places: Places = None) -> Self:
        """Take data from a reader of batches: an array or a LoDTensor for each variable."""
        return self._set_source(lambda: map_all(self._named, reader()), places)

    def _set_source(self, source: Reader, places: Places) -> Self:
        self._source, self._place_count = source, _count_places(places, self.iterable)
        self._has_given_data = False
        return self

    def _named(self, values: Sequence[Any]) -> Feed:
        return _feed_of(values, self._feeder.feed_names, self._dtypes)

    def _feeds(self) -> Iterator[Feed]:
        if self._source is None:
            raise RuntimeError("the loader has no data yet: give it a generator first")
        return self._refusing_to_run_dry(iter(self._source()))

    def _refusing_to_run_dry(self, feeds: Iterator[Feed]) -> Iterator[Feed]:
        is_empty = True

        def following() -> Feed | None:
            nonlocal is_empty
            feed = next(feeds, None)
            if feed is not None:
                is_empty, self._has_given_data = False, True
            elif is_empty and self._has_given_data:
                raise RuntimeError(
                    "the loader's reader gave data in an earlier pass, and none in this one. Each "
                    "call of it must start anew: pass the generator function, not one generator"
                )
            return feed

        # Unlike a generator, this goes on after an error that the caller has handled.
        return iter(following, None)

    def _expect_iterable(self, expected: bool, action: str) -> None:
        if bool(self.iterable) != expected:
            raise RuntimeError(f"{action} needs a loader made with iterable={expected}")

    def _steps(self) -> Steps:
        self._expect_iterable(True, "iteration")
        feeds = self._feeds()
        items = (list(feed.values()) for feed in feeds) if self._return_list else feeds
        return Steps(items, self._place_count, self._drop_last)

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


class DatasetLoader(Loader):
    """What `DataLoader.from_dataset` returns."""

    def __init__(self, dataset: DatasetBase, places: Places, drop_last: bool) -> None:
        if not isinstance(dataset, DatasetBase):
            raise TypeError(f"dataset must come from DatasetFactory, but is {dataset!r}")
        self._dataset, self._drop_last = dataset, drop_last
        self._place_count = _count_places(places)

    def _steps(self) -> Steps:
        feeds = self._dataset.feeds(drop_last=self._drop_last)
        return Steps(feeds, self._place_count, self._drop_last)


class DataLoader:
    """Yields a `Dataset`'s batches: in each step, a list with a feed for each place.

    `from_generator` and `from_dataset` make the other kinds of loader.

    Args:
        dataset: An object with `__getitem__` and `__len__`.
        feed_list: The variables, in the order of a sample's entries.
        places: `fluid.CPUPlace()`, or a list of places. It must be given.
        return_list: Give lists of tensors in place of feeds. Then `feed_list` is optional.
        batch_sampler: What yields each batch's indices, in place of the next three.
        batch_size, shuffle: As for `BatchSampler`.
        drop_last: True drops a smaller last batch, and False drops nothing. Unless it is False,
            last batches that are too few for several places are dropped, as in Fluid.
        collate_fn: Turns a list of samples into a value for each variable. The default stacks them.
        num_workers: How many forked processes prepare the batches, which keep their order.
        timeout: The seconds that a worker has for a batch; 0 sets no limit.
        worker_init_fn: What each worker first calls, with its number.
        use_buffer_reader, use_shared_memory: Hints without effect.
    """

    # Older pickles lack it.
    _fills_all_places = True

    def __init__(
        self,
        dataset: Dataset,
        feed_list: Sequence[Variable] | None = None,
        places: Places = None,
        return_list: bool = False,
        batch_sampler: BatchSampler | None = None,
        batch_size: int = 1,
        shuffle: bool = False,
        drop_last: bool | None = None,
        collate_fn: Callable[[list[Any]], Sequence[Any]] | None = None,
        num_workers: int = 0,
        use_buffer_reader: bool = True,
        use_shared_memory: bool = True,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
    ) -> None:
        if not hasattr(dataset, "__getitem__"):
            raise TypeError(f"dataset must be a Dataset, but is a {type(dataset).__name__}")
        if num_workers < 0 or timeout < 0:
            raise ValueError(
                f"num_workers and timeout cannot be negative, but are {num_workers} and {timeout}"
            )
        if batch_sampler is None:
            batch_sampler = BatchSampler(dataset, None, shuffle, batch_size, bool(drop_last))
        elif batch_size != 1 or shuffle or drop_last:
            raise ValueError("with a batch_sampler, leave out batch_size, shuffle and drop_last")
        self.dataset, self.batch_sampler, self.collate_fn = dataset, batch_sampler, collate_fn
        self.feed_list = () if return_list and not feed_list else _checked_variables(feed_list)
        self.places, self._place_count = places, _count_places(places)
        self.return_list, self.num_workers = return_list, num_workers
        self.timeout, self.worker_init_fn = timeout, worker_init_fn
        self._fills_all_places = drop_last is None or drop_last

    def __len__(self) -> int:
        """The number of batches, for all places together."""
        return len(self.batch_sampler)

    def __iter__(self) -> Steps:
        if self.num_workers:
            indices = list(self.batch_sampler)
            workers = [functools.partial(self._work, n, indices) for n in range(self.num_workers)]
            seeds = WorkerSeeds(reaches_objects=True)
            batches: Iterator[Any] = read_in_processes(
                workers, seeds, "DataLoader: worker", True, self.timeout
            )
        else:
            batches = map_all(self._batch, self.batch_sampler)
        return Steps(batches, self._place_count, self._fills_all_places)

    __call__ = __iter__

    def _work(self, worker: int, indices: Sequence[Sequence[int]]) -> Iterator[Any]:
        if self.worker_init_fn is not None:
            self.worker_init_fn(worker)
        return map_all(self._batch, indices[worker :: self.num_workers])

    def _batch(self, indices: Sequence[int]) -> Feed | list[LoDTensor]:
        collate = self.collate_fn or default_collate_fn
        values = collate([self.dataset[index] for index in indices])
        if not self.feed_list:
            return [_tensor(value, f"field {n}", None) for n, value in enumerate(values)]
        names = [variable.name for variable in self.feed_list]
        feed = _feed_of(values, names, [NUMPY_DTYPES[v.dtype] for v in self.feed_list])
        return list(feed.values()) if self.return_list else feed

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

        `PyReader` describes those methods.

        Args:
            feed_list: The variables, in the order of a sample's entries.
            iterable: Whether iterating yields, in each step, a list with a feed for each place.
                Otherwise it feeds the default main program itself, from `start()` to `reset()`.
            return_list: Give lists of tensors in place of feeds.
            drop_last: Drop last batches that are too few for the places.
            capacity, use_double_buffer, use_multiprocess: Hints without effect.

        Example:
            >>> x = fluid.data("x", [-1, 1])
            >>> loader = fluid.io.DataLoader.from_generator([x])
            >>> samples = [([1],), ([2],), ([3],), ([4],)]
            >>> _ = loader.set_sample_generator(lambda: samples, 2, places=fluid.CPUPlace())
            >>> total = x.sum()
            >>> [fluid.Executor().run(feed=feed, fetch_list=[total])[0].item() for feed in loader]
            [3.0, 7.0]
        """
        return GeneratorLoader(feed_list, iterable, return_list, drop_last, capacity)

    @staticmethod
    def from_dataset(dataset: DatasetBase, places: Places, drop_last: bool = True) -> DatasetLoader:
        """A loader of a dataset's batches, which go to the places in turn.

        `drop_last` drops a last batch that is too small, and those that are too few for the places.
        """
        return DatasetLoader(dataset, places, drop_last)


class PyReader(GeneratorLoader):
    """The loader of `DataLoader.from_generator`, with older names for its methods too."""

    def __init__(
        self,
        feed_list: Sequence[Variable] | None = None,
        capacity: int | None = None,
        use_double_buffer: bool = True,
        iterable: bool = True,
        return_list: bool = False,
    ) -> None:
        super().__init__(feed_list, iterable, return_list, capacity=capacity)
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
