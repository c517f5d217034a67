"""Reader decorators. A reader is a function without arguments that returns an iterable."""

import collections
import contextlib
import itertools
import queue
import random
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from fluidc.fluid_api.programs import quirks

__all__ = [
    "ComposeNotAligned",
    "batch",
    "buffered",
    "cache",
    "chain",
    "compose",
    "firstn",
    "map_readers",
    "multiprocess_reader",
    "shuffle",
    "xmap_readers",
]

Reader = Callable[[], Iterable[Any]]
_END = object()


class ComposeNotAligned(ValueError):
    """The readers given to `compose` or `map_readers` differ in length."""


def check_count(value: int, argument: str) -> int:
    if int(value) < 1:
        raise ValueError(f"{argument} must be at least 1, but is {value}")
    return int(value)


def map_all(func: Callable[..., Any], *iterables: Iterable[Any]) -> Iterator[Any]:
    """As `map`, which would take a StopIteration from `func` for the end of the data."""

    def checked(*items: Any) -> Any:
        try:
            return func(*items)
        except StopIteration as error:
            name = getattr(func, "__name__", type(func).__name__)
            raise RuntimeError(f"{name} raised StopIteration before the data ended") from error

    # Unlike a generator, `map` goes on after an error that the caller has handled.
    return map(checked, *iterables)


def chunks(items: Iterable[Any], size: int, drop_last: bool = False) -> Iterator[list[Any]]:
    """Lists of `size` items, and then unless `drop_last` a shorter one."""
    remaining = iter(items)
    while len(chunk := list(itertools.islice(remaining, size))) == size:
        yield chunk
    if chunk and not drop_last:
        yield chunk


def batch(reader: Reader, batch_size: int, drop_last: bool = False) -> Reader:
    """A reader of lists of `batch_size` samples. The last may be shorter, unless `drop_last`.

    Example:
        >>> list(fluid.io.batch(lambda: range(5), 2)())
        [[0, 1], [2, 3], [4]]
    """
    size = check_count(batch_size, "batch_size")
    return lambda: chunks(reader(), size, drop_last)


def shuffle(reader: Reader, buf_size: int) -> Reader:
    """Each run of `buf_size` samples in an order that the module `random` draws."""

    def shuffled() -> Iterator[Any]:
        for chunk in chunks(reader(), max(int(buf_size), 1)):
            random.shuffle(chunk)
            yield from chunk

    return shuffled


def chain(*readers: Reader) -> Reader:
    """The samples of each reader in turn."""

    def chained() -> Iterator[Any]:
        for reader in readers:
            yield from reader()

    return chained


def compose(*readers: Reader, check_alignment: bool = True) -> Reader:
    """One sample of each reader at a time, joined: `(1, 2)` and `3` give `(1, 2, 3)`."""

    def composed() -> Iterator[tuple[Any, ...]]:
        for parts in _side_by_side(readers, check_alignment):
            yield sum((part if isinstance(part, tuple) else (part,) for part in parts), ())

    return composed


def map_readers(func: Callable[..., Any], *readers: Reader) -> Reader:
    """`func` of one sample of each reader at a time. The readers must be equally long."""
    if len(readers) == 1:
        return lambda: map_all(func, readers[0]())
    return lambda: map_all(lambda parts: func(*parts), _side_by_side(readers, True))


def _side_by_side(readers: Sequence[Reader], check_alignment: bool) -> Iterator[tuple[Any, ...]]:
    for parts in itertools.zip_longest(*(reader() for reader in readers), fillvalue=_END):
        if any(part is _END for part in parts):
            if check_alignment:
                raise ComposeNotAligned(
                    "the readers are not aligned: one has ended early. To stop with the shortest, "
                    "use compose(..., check_alignment=False)"
                )
            return
        yield parts


def firstn(reader: Reader, n: int) -> Reader:
    """At most the first `n` samples."""
    return lambda: itertools.islice(reader(), n if n >= 0 else None)


def cache(reader: Reader) -> Reader:
    """Read everything once, now, and from memory afterwards."""
    samples = tuple(reader())
    return lambda: iter(samples)


def buffered(reader: Reader, size: int) -> Reader:
    """The same samples, read up to `size` ahead by a thread; 0 sets no limit."""

    def read_ahead() -> Iterator[Any]:
        ready: queue.Queue[tuple[Any, BaseException | None]] = queue.Queue(size)
        abandoned = threading.Event()

        def produce() -> None:
            try:
                for sample in reader():
                    ready.put((sample, None))
                    if abandoned.is_set():
                        return
                ready.put((_END, None))
            except BaseException as error:
                ready.put((_END, error))

        threading.Thread(target=produce, name="fluidc reader", daemon=True).start()
        try:
            while (entry := ready.get())[0] is not _END:
                yield entry[0]
            if entry[1] is not None:
                raise entry[1]
        finally:
            # The thread puts at most once more, and now has room for that.
            abandoned.set()
            with contextlib.suppress(queue.Empty):
                ready.get_nowait()

    return read_ahead


def xmap_readers(
    mapper: Callable[[Any], Any],
    reader: Reader,
    process_num: int,
    buffer_size: int,
    order: bool = False,
) -> Reader:
    """`mapper` of each sample, computed up to `buffer_size` ahead by `process_num` threads.

    Results always keep the reader's order, which is one that `order=False` allows too.
    """
    workers = check_count(process_num, "process_num")

    def mapped() -> Iterator[Any]:
        from concurrent.futures import Future, ThreadPoolExecutor

        pool = ThreadPoolExecutor(workers, "fluidc mapper")
        pending: collections.deque[Future[Any]] = collections.deque()
        try:
            for sample in reader():
                pending.append(pool.submit(mapper, sample))
                if len(pending) > max(buffer_size, workers):
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    return mapped


def multiprocess_reader(
    readers: Sequence[Reader], use_pipe: bool = True, queue_size: int = 1000
) -> Reader:
    """The samples of all readers as they come, each reader running in a forked process.

    In each process and pass, `random`, `numpy.random` and PyTorch draw other numbers. Readers that
    share out one random order need a generator of their own for it, such as `default_rng(epoch)`.
    Samples are pickled through pipes whatever `use_pipe` and `queue_size` say.
    """
    if not isinstance(readers, list | tuple) or not readers:
        raise ValueError(f"readers must be a list of at least one reader, but is {readers!r}")

    def merged() -> Iterator[Any]:
        from fluidc.fluid_api.data.worker_seeds import WorkerSeeds
        from fluidc.fluid_api.data.workers import read_in_processes

        if quirks.active.readers_inherit_random_state:
            return read_in_processes(readers, None)
        return read_in_processes(readers, WorkerSeeds(reaches_objects=False))

    return merged
