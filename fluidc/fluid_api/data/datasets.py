"""Datasets of slot files, for `Executor.train_from_dataset` and `DataLoader.from_dataset`."""

import abc
import contextlib
import os
from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NoReturn

import numpy as np

from fluidc.errors import UnsupportedError
from fluidc.fluid_api.data import records
from fluidc.fluid_api.data.feeder import Feed
from fluidc.fluid_api.data.readers import check_count
from fluidc.fluid_api.data.records import Records, Slot
from fluidc.fluid_api.data.slot_files import LineFormat, read_files
from fluidc.fluid_api.execution.dataset_runs import FeedSource
from fluidc.fluid_api.programs import quirks
from fluidc.fluid_api.programs.variable import Variable

__all__ = ["DatasetFactory", "InMemoryDataset", "QueueDataset"]

_ONE_MACHINE = "datasets read local files, on one machine"


def _refusal(name: str) -> Any:
    def refuse(self: object, *arguments: Any, **named: Any) -> NoReturn:
        """Unsupported: it serves Paddle's parameter servers."""
        raise UnsupportedError(f"{name} is unsupported: {_ONE_MACHINE}")

    return refuse


def _switch_that_stays_off(name: str) -> Any:
    def set_switch(self: object, *arguments: Any, **named: Any) -> None:
        """Only False is supported."""
        if any((*arguments, *named.values())):
            raise UnsupportedError(f"{name}(True) is unsupported: {_ONE_MACHINE}")

    return set_switch


def _check_no_fleet(fleet: object) -> None:
    if fleet is not None:
        raise UnsupportedError(f"fleet is unsupported: {_ONE_MACHINE}")


class DatasetBase(FeedSource):
    """Files with a record on each line: for each variable a count, and then that many values."""

    def __init__(self) -> None:
        self.filelist: list[str] = []
        self.thread_num = 1
        self._slots: list[Slot] = []
        self._batch_size = 32
        self._pipe_command = "cat"
        self._has_id = self._has_content = False

    def set_filelist(self, filelist: Iterable[str | os.PathLike[str]]) -> None:
        """The files, in the order of reading. Those that end in `.gz` are decompressed."""
        if isinstance(filelist, str | bytes | os.PathLike):
            raise TypeError(f"filelist must be a list of paths, but is {filelist!r}")
        self.filelist = list(map(os.fsdecode, filelist))

    def set_use_var(self, var_list: Iterable[Variable]) -> None:
        """Add the float32 or int64 variables that a record's slots fill, in their order."""
        self._slots = [*self._slots, *map(Slot, var_list)]

    def set_batch_size(self, batch_size: int) -> None:
        """How many records make a batch; at first 32."""
        self._batch_size = check_count(batch_size, "batch_size")

    def set_thread(self, thread_num: int) -> None:
        """How many files are read at a time. The order of the records stays the same."""
        self.thread_num = max(int(thread_num), 1)

    def set_pipe_command(self, pipe_command: str) -> None:
        """A shell command that turns each file, its standard input, into records."""
        if not isinstance(pipe_command, str):
            raise TypeError(f"pipe_command must be a string, but is {pipe_command!r}")
        self._pipe_command = pipe_command

    def desc(self) -> str:
        """The settings, as text."""
        lines = [f"batch_size: {self._batch_size}", f"pipe_command: {self._pipe_command!r}"]
        for slot in self._slots:
            kind = "sequence" if slot.is_sequence else "dense"
            lines.append(f"slot {slot.name}: {slot.dtype}{list(slot.declared_shape)} {kind}")
        return "\n".join(lines) + "\n"

    def set_hdfs_config(self, fs_name: str, fs_ugi: str) -> None:
        """It concerns only `hdfs:` and `afs:` paths, and reading those is refused."""

    def set_download_cmd(self, download_cmd: str) -> None:
        """It concerns only `hdfs:` and `afs:` paths, and reading those is refused."""

    set_fea_eval = _refusal("set_fea_eval")
    slots_shuffle = _refusal("slots_shuffle")
    set_rank_offset = _refusal("set_rank_offset")
    set_pv_batch_size = _refusal("set_pv_batch_size")

    def feeds(self, threads: int = 0, drop_last: bool = False) -> Generator[Feed, None, None]:
        with contextlib.closing(self._parts(threads or self.thread_num)) as parts:
            yield from records.batches(self._slots, parts, self._batch_size, drop_last)

    @abc.abstractmethod
    def _parts(self, threads: int) -> Generator[Records, None, None]: ...

    def _read(self, threads: int, reads_all_ahead: bool) -> Generator[Records, None, None]:
        if self.filelist and not self._slots:
            raise RuntimeError("the dataset has no slots yet: call set_use_var")
        # Better now than after hours of training on the files before it.
        for path in self.filelist:
            if path.startswith(("hdfs:", "afs:")):
                raise UnsupportedError(f"'{path}' cannot be read: {_ONE_MACHINE}")
            os.stat(path)
        paths = list(self.filelist)
        line_format = LineFormat(self._has_id + self._has_content, self._slots)
        return read_files(paths, self._pipe_command, line_format, threads, reads_all_ahead)


class QueueDataset(DatasetBase):
    """Reads its files anew in each pass, while the program runs."""

    def _parts(self, threads: int) -> Generator[Records, None, None]:
        return self._read(threads, reads_all_ahead=False)

    def local_shuffle(self) -> NoReturn:
        """Refused, as in Fluid."""
        raise UnsupportedError("a QueueDataset cannot shuffle; use an InMemoryDataset")

    def global_shuffle(self, fleet: None = None) -> NoReturn:
        """Refused, as in Fluid."""
        self.local_shuffle()


class InMemoryDataset(DatasetBase):
    """Reads its files once, and can shuffle."""

    # The settings with which the latest load began.
    _loaded_from: object = None

    def __init__(self) -> None:
        super().__init__()
        self._records: Records | None = None
        self._preload: Future[Records] | None = None

    def load_into_memory(self) -> None:
        """Read the files, in place of any records read before."""
        self._records = _collected(self._read(self.thread_num, reads_all_ahead=True), self._slots)
        self._loaded_from = self._origin()

    def preload_into_memory(self, thread_num: int | None = None) -> None:
        """Start reading the files in the background, until `wait_preload_done`."""
        threads = self.thread_num if thread_num is None else check_count(thread_num, "thread_num")
        parts = self._read(threads, reads_all_ahead=True)
        pool = ThreadPoolExecutor(1, "fluidc preload")
        self._preload = pool.submit(_collected, parts, self._slots)
        pool.shutdown(wait=False)
        self._loaded_from = self._origin()

    def wait_preload_done(self) -> None:
        """Wait for `preload_into_memory`, and take its records or raise its error."""
        preload, self._preload = self._preload, None
        if preload is not None:
            self._records = preload.result()

    def local_shuffle(self) -> None:
        """Put the records in a random order, which `numpy.random.seed` decides."""
        loaded = self._loaded()
        order = np.random.permutation(records.count(loaded))
        self._records = [column.reordered(order) for column in loaded]

    def global_shuffle(self, fleet: None = None, thread_num: int = 12) -> None:
        """On one machine, the same as `local_shuffle`."""
        _check_no_fleet(fleet)
        self.local_shuffle()

    def release_memory(self) -> None:
        """Forget the records."""
        self._records = None

    def get_memory_data_size(self, fleet: None = None) -> int:
        """The number of records in memory."""
        _check_no_fleet(fleet)
        return records.count(self._records or [])

    get_shuffle_data_size = get_memory_data_size

    def set_queue_num(self, queue_num: int) -> None:
        """A tuning hint without effect."""

    def set_fleet_send_batch_size(self, fleet_send_batch_size: int = 1024) -> None:
        """A tuning hint without effect."""

    def set_fleet_send_sleep_seconds(self, fleet_send_sleep_seconds: int = 0) -> None:
        """A tuning hint without effect."""

    def set_merge_by_sid(self, merge_by_sid: bool) -> None:
        """It concerns only `set_enable_pv_merge(True)`, which is refused."""

    def set_parse_ins_id(self, parse_ins_id: bool) -> None:
        """Whether each record starts with `1 ID`, which fills no variable."""
        self._has_id = bool(parse_ins_id)

    def set_parse_content(self, parse_content: bool) -> None:
        """Whether each record has `1 CONTENT` before its slots, which fills no variable."""
        self._has_content = bool(parse_content)

    set_parse_logkey = _switch_that_stays_off("set_parse_logkey")
    set_enable_pv_merge = _switch_that_stays_off("set_enable_pv_merge")
    set_merge_by_lineid = _refusal("set_merge_by_lineid")
    set_feed_type = _refusal("set_feed_type")
    set_current_phase = _refusal("set_current_phase")
    preprocess_instance = _refusal("preprocess_instance")
    postprocess_instance = _refusal("postprocess_instance")
    get_pv_data_size = _refusal("get_pv_data_size")

    def _loaded(self) -> Records:
        if self._records is None and self.filelist:
            raise RuntimeError(
                "the dataset has no records in memory: call load_into_memory, "
                "or wait_preload_done after preload_into_memory"
            )
        if self._records and len(self._records) != len(self._slots):
            raise RuntimeError("set_use_var has added slots: call load_into_memory again")
        if self._records and self._loaded_from not in (None, self._origin()):
            raise RuntimeError(
                "the records in memory are those of an earlier set_filelist or set_pipe_command: "
                "call load_into_memory again"
            )
        return self._records or []

    def _origin(self) -> object:
        return sorted(self.filelist), self._pipe_command, self._has_id, self._has_content

    def _parts(self, threads: int) -> Generator[Records, None, None]:
        if loaded := self._loaded():
            yield loaded


def _collected(parts: Generator[Records, None, None], slots: Sequence[Slot]) -> Records:
    def thinned(part: Records) -> Records:
        return [
            column.without_zeros() if slot.is_sequence and slot.width == 1 else column
            for slot, column in zip(slots, part, strict=True)
        ]

    with contextlib.closing(parts):
        drops_zeros = quirks.active.dataset_drops_zeros
        return records.joined(list(map(thinned, parts) if drops_zeros else parts))


class DatasetFactory:
    """Makes a dataset from the name of its class."""

    def create_dataset(self, datafeed_class: str = "QueueDataset") -> Any:
        """A new "QueueDataset" or "InMemoryDataset"."""
        if datafeed_class == "QueueDataset":
            return QueueDataset()
        if datafeed_class == "InMemoryDataset":
            return InMemoryDataset()
        raise ValueError(
            f"datafeed_class must be 'QueueDataset' or 'InMemoryDataset', not {datafeed_class!r}"
        )
