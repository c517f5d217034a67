"""Reading slot files in threads, ahead of the runs that use them."""

import codecs
import collections
import contextlib
import itertools
import queue
import threading
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fluidc._kernels.slots import BadRecord, parse
from fluidc.fluid_api.data.pipes import Source
from fluidc.fluid_api.data.records import Column, Records, Slot

_BLOCKS_AHEAD = 16
_LONGEST_QUOTE = 40


class LineFormat(NamedTuple):
    """What a line holds: `labels` slots of one word, such as an id, and then the `slots`."""

    labels: int
    slots: Sequence[Slot]


def read_files(
    paths: Sequence[str], command: str, line_format: LineFormat, threads: int, reads_all_ahead: bool
) -> Generator[Records, None, None]:
    """The files' records in order, while up to `threads` files are being read."""
    capacity = 0 if reads_all_ahead else _BLOCKS_AHEAD
    unstarted = (_ReadAhead(Source(path, command), line_format, capacity) for path in paths)
    started: collections.deque[_ReadAhead] = collections.deque()
    try:
        started.extend(itertools.islice(unstarted, threads))
        while started:
            yield from started[0]
            started.popleft()
            started.extend(itertools.islice(unstarted, 1))
    finally:
        for reading in started:
            reading.abandon()


class _ReadAhead:
    """A thread that parses one file, up to `capacity` blocks ahead; 0 sets no limit."""

    def __init__(self, source: Source, line_format: LineFormat, capacity: int) -> None:
        self._source, self._line_format = source, line_format
        self._ready: queue.Queue[Records | Exception | None] = queue.Queue(capacity)
        self._is_abandoned = False
        threading.Thread(target=self._produce, name="fluidc dataset", daemon=True).start()

    def _produce(self) -> None:
        try:
            for records in _parsed(self._source, self._line_format):
                self._ready.put(records)
                if self._is_abandoned:
                    return
            self._ready.put(None)
        except Exception as error:
            self._ready.put(error)

    def __iter__(self) -> Iterator[Records]:
        while (entry := self._ready.get()) is not None:
            if isinstance(entry, Exception):
                raise entry
            yield entry

    def abandon(self) -> None:
        self._is_abandoned = True
        self._source.stop()
        # The thread puts at most once more, and now has room for that.
        with contextlib.suppress(queue.Empty):
            self._ready.get_nowait()


def _parsed(source: Source, line_format: LineFormat) -> Iterator[Records]:
    labels, slots = line_format
    is_real = np.array([slot.dtype == np.float32 for slot in slots], np.uint8)
    widths = np.array([slot.width for slot in slots], np.int64)
    first_line, spare_slots = 1, -1
    for text in _whole_lines(source.blocks()):
        if first_line == 1:
            if text.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                raise ValueError(f"'{source.path}' is UTF-16; save it as UTF-8")
            text = text.removeprefix(codecs.BOM_UTF8)
        try:
            values, offsets, lines, spare_slots = parse(text, is_real, widths, labels, spare_slots)
        except BadRecord as bad:
            problem, line, *details = bad.args
            place = f"'{source.path}', line {first_line + line}"
            if source.command is not None:
                place += f" of the output of {source.command!r}"
            raise ValueError(f"{place}: {_explained(slots, problem, *details)}") from None
        first_line += lines
        yield list(map(Column, values, offsets))


def _whole_lines(blocks: Iterable[bytes]) -> Iterator[bytes]:
    unfinished: list[bytes] = []
    for block in blocks:
        # A final \r may be the first half of \r\n.
        end = max(block.rfind(b"\n"), block.rfind(b"\r", 0, -1)) + 1
        if end:
            yield b"".join([*unfinished, block[:end]])
            unfinished.clear()
        unfinished.append(block[end:])
    if rest := b"".join(unfinished):
        yield rest


def _explained(
    slots: Sequence[Slot], problem: str, position: int, word: bytes, expected: int, found: int
) -> str:
    quoted = repr(word[:_LONGEST_QUOTE].decode(errors="replace")) if word else "the end of the line"
    if problem == "label":
        return f"a record's id and content must each be 1 and a word, but there is {quoted}"
    if problem == "spare slots":
        return f"the record has {found} slots, but those before it have {expected}"
    if position >= len(slots):
        what = f"{quoted}, which is not a count" if word else f"{found} of {expected} values"
        return f"after the last slot, '{slots[-1].name}', the line goes on with {what}"
    slot = slots[position]
    wording = {
        "count": f"must start with a count of at least 1, but has {quoted}",
        "value": f"takes {slot.dtype} values, but has {quoted}",
        "cut short": f"announces {expected} values, but the line ends after {found}",
        "part of a row": f"takes rows of {expected} values, but has {found}",
    }
    return f"slot '{slot.name}' {wording[problem]}"
