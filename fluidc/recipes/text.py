"""Text as people save it: plain or gzipped, with any byte-order mark and any line ending."""

import codecs
import contextlib
import gzip
import io
import re
import select
import sys
import zlib
from collections.abc import Iterator
from typing import Any

STANDARD_INPUT = "-"

_CHUNK_BYTES = 1 << 16
_LARGEST_GROUP = 1024
# What `grep --color` and its like leave in their output.
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*[mK]")
# UTF-32's mark begins with UTF-16's, so it is tried first.
_MARKS = {
    codecs.BOM_UTF32_LE: "UTF-32-LE",
    codecs.BOM_UTF32_BE: "UTF-32-BE",
    codecs.BOM_UTF16_LE: "UTF-16-LE",
    codecs.BOM_UTF16_BE: "UTF-16-BE",
}


def source_name(path: str) -> str:
    return "standard input" if path == STANDARD_INPUT else path


def line_error(path: str, number: int, problem: str) -> ValueError:
    return ValueError(f"{source_name(path)}:{number}: {problem}")


def excerpt(text: str) -> str:
    return repr(text if len(text) <= 60 else text[:57] + "...")


def read_lines(path: str, longest: int | None = None) -> list[str]:
    """Every line, without its ending."""
    with _opened(path) as file:
        return list(_lines(file, path, longest))


def arriving_lines(path: str, longest: int | None = None) -> Iterator[list[str]]:
    """The lines, without endings, in groups. A group ends when no more input is waiting."""
    with _opened(path) as file:
        group = []
        for line in _lines(file, path, longest):
            group.append(line)
            if len(group) == _LARGEST_GROUP or not _has_input(file):
                yield group
                group = []
        if group:
            yield group


def _opened(path: str) -> contextlib.AbstractContextManager[Any]:
    if path == STANDARD_INPUT:
        return contextlib.nullcontext(sys.stdin.buffer)
    return open(path, "rb")


def _has_input(file: io.BufferedReader) -> bool:
    try:
        ready, _, _ = select.select([file], [], [], 0)
    except (OSError, ValueError):
        return True  # A stream in memory has no descriptor, and never waits.
    return bool(ready)


def _lines(file: io.BufferedReader, path: str, longest: int | None) -> Iterator[str]:
    number = 0
    try:
        text = _as_text(file)
        size = -1 if longest is None else longest + 1
        for number, line in enumerate(iter(lambda: text.readline(size), ""), 1):
            if len(line.removesuffix("\n")) == size:
                problem = f"a line may have {longest:,} characters, but this one has more"
                raise line_error(path, number, problem)
            if "\0" in line:
                problem = "this is binary data, or UTF-16 without a byte-order mark (byte 0x00)"
                raise line_error(path, number, f"{problem}; UTF-8 text is needed")
            # Files that were joined end to end have marks in the middle too.
            line = line.replace("\ufeff", "")
            if line:
                yield _COLOUR_CODE.sub("", line.removesuffix("\n"))
    except UnicodeDecodeError as error:
        # The wrapper decodes a chunk at a time, so the bad byte may be some lines ahead.
        ahead = error.object[: error.start].decode(text.encoding, "ignore").count("\n")
        problem = f"this is not {text.encoding} text (byte {error.object[error.start]:#04x})"
        raise line_error(path, number + 1 + ahead, f"{problem}; save it as UTF-8") from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ValueError(f"{source_name(path)}: the gzip data is damaged: {error}") from None


def _as_text(file: io.BufferedReader) -> io.TextIOWrapper:
    is_gzipped = file.peek(2).startswith(b"\x1f\x8b")
    data = _Previewed(gzip.GzipFile(fileobj=file) if is_gzipped else file)
    encoding = next((name for mark, name in _MARKS.items() if data.head.startswith(mark)), "UTF-8")
    return io.TextIOWrapper(io.BufferedReader(data), encoding)


class _Previewed(io.RawIOBase):
    """A stream whose byte-order mark is in `head`. From a pipe, `peek` may give half of one."""

    def __init__(self, stream: io.BufferedIOBase) -> None:
        self._stream = stream
        self.head = b""
        while any(mark.startswith(self.head) for mark in _MARKS) and (byte := stream.read(1)):
            self.head += byte

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size = min(len(buffer), _CHUNK_BYTES)
        data = self.head[:size] or self._stream.read1(size)
        self.head = self.head[size:]
        buffer[: len(data)] = data
        return len(data)
