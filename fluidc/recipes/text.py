"""Lines of text from a file or a pipe, which may be gzipped."""

import contextlib
import gzip
import io
import json
import select
import sys
import zlib
from collections.abc import Iterator
from typing import Any

STANDARD_INPUT = "-"

_LARGEST_GROUP = 1024


def source_name(path: str) -> str:
    return "standard input" if path == STANDARD_INPUT else path


def line_error(path: str, number: int, problem: str) -> ValueError:
    return ValueError(f"{source_name(path)}:{number}: {problem}")


def excerpt(text: str) -> str:
    return repr(text if len(text) <= 60 else text[:57] + "...")


def print_json(entries: Any) -> None:
    print(json.dumps(entries, ensure_ascii=False))


def read_lines(
    path: str, encoding: str | None = None, longest: int | None = None, option: str = "--encoding"
) -> list[str]:
    """Every line, without its ending. An error names `option` as the way to give the encoding."""
    with opened(path) as file:
        return list(_lines(file, path, encoding, longest, option))


def arriving_lines(
    path: str, encoding: str | None = None, longest: int | None = None
) -> Iterator[list[str]]:
    """The lines, without endings, in groups. A group ends when no more input is waiting."""
    with opened(path) as file:
        group = []
        for line in _lines(file, path, encoding, longest, "--encoding"):
            group.append(line)
            if len(group) == _LARGEST_GROUP or not _has_input(file):
                yield group
                group = []
        if group:
            yield group


def opened(path: str) -> contextlib.AbstractContextManager[Any]:
    if path == STANDARD_INPUT:
        return contextlib.nullcontext(sys.stdin.buffer)
    return open(path, "rb")


def _has_input(file: io.BufferedReader) -> bool:
    try:
        ready, _, _ = select.select([file], [], [], 0)
    except (OSError, ValueError):
        return True  # A stream in memory has no descriptor, and never waits.
    return bool(ready)


def _lines(
    file: io.BufferedReader, path: str, encoding: str | None, longest: int | None, option: str
) -> Iterator[str]:
    data: Any = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
    text = io.TextIOWrapper(data, encoding or "utf-8-sig")
    wrong_encoding = (
        f"this is not {encoding or 'UTF-8'} text; name its encoding, as in {option} utf-16 for "
        'Windows\' "Unicode", or gbk or latin-1'
    )
    number, size = 0, -1 if longest is None else longest + 1
    try:
        for number, line in enumerate(iter(lambda: text.readline(size), ""), 1):
            line = line.removesuffix("\n")
            if len(line) == size:
                problem = f"a line may have {longest:,} characters, but this one has more"
                raise line_error(path, number, problem)
            if "\0" in line:
                raise line_error(path, number, wrong_encoding)
            # Files that were joined end to end have a byte-order mark where each began.
            yield line.replace("\ufeff", "")
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):
            # The wrapper decodes a chunk at a time, so the bad byte may be some lines ahead.
            number += error.object.count(b"\n", 0, error.start)
        raise line_error(path, number + 1, wrong_encoding) from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ValueError(f"{source_name(path)}: the gzip data is damaged: {error}") from None
    finally:
        # Or else the wrapper would close standard input.
        if not text.closed:
            text.detach()
