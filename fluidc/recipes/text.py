"""Text as people save it: plain or gzipped, with any byte-order mark and any line ending."""

import codecs
import contextlib
import gzip
import io
import itertools
import re
import sys
import zlib
from collections.abc import Iterator
from typing import Any

STANDARD_INPUT = "-"

_CHUNK_BYTES = 1 << 16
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


def read_lines(path: str) -> list[str]:
    """Every line, without its ending."""
    return [line for lines in arriving_lines(path) for line in lines]


def arriving_lines(path: str) -> Iterator[list[str]]:
    """The lines, without endings, in groups: each has those that came without waiting for more."""
    unfinished: list[str] = []
    for text in _decoded(path):
        *lines, rest = text.split("\n")
        if lines:
            lines[0] = "".join([*unfinished, lines[0]])
            unfinished.clear()
            yield [_COLOUR_CODE.sub("", line) for line in lines]
        unfinished.append(rest)
    if last := "".join(unfinished):
        yield [_COLOUR_CODE.sub("", last)]


def _decoded(path: str) -> Iterator[str]:
    chunks = _chunks(path)
    head = b""
    for chunk in chunks:
        head += chunk
        if not any(mark.startswith(head) for mark in _MARKS):
            break
    encoding = next((name for mark, name in _MARKS.items() if head.startswith(mark)), "UTF-8")
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    line = 1
    for data in itertools.chain([head], chunks, [b""]):
        try:
            text = decoder.decode(data, final=not data)
        except UnicodeDecodeError as error:
            line += error.object[: error.start].decode(encoding, "ignore").count("\n")
            problem = f"this is not {encoding} text (byte {error.object[error.start]:#04x})"
            raise line_error(path, line, f"{problem}; save it as UTF-8") from None
        if "\0" in text:
            line += text.count("\n", 0, text.index("\0"))
            problem = "this is binary data, or UTF-16 without a byte-order mark (byte 0x00)"
            raise line_error(path, line, f"{problem}; UTF-8 text is needed")
        line += text.count("\n")
        # Files that were joined end to end have marks in the middle too.
        yield text.replace("\ufeff", "")


def _chunks(path: str) -> Iterator[bytes]:
    with contextlib.ExitStack() as stack:
        stream: Any = (
            sys.stdin.buffer if path == STANDARD_INPUT else stack.enter_context(open(path, "rb"))
        )
        if stream.peek(2).startswith(b"\x1f\x8b"):
            stream = stack.enter_context(gzip.GzipFile(fileobj=stream))
        try:
            while chunk := stream.read1(_CHUNK_BYTES):
                yield chunk
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ValueError(f"{source_name(path)}: the gzip data is damaged: {error}") from None
