"""Pretrained word vectors, as word2vec, GloVe and fastText publish them."""

import bz2
import contextlib
import gzip
import io
import itertools
import lzma
import re
import unicodedata
import zipfile
import zlib
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

import numpy as np

from fluidc.recipes.recipe import Array
from fluidc.recipes.tables.layouts import most
from fluidc.recipes.tagged_text import BLANK_WORD, LONGEST_LINE
from fluidc.recipes.text import excerpt, line_error, opened, source_name

# These files list the commonest words first.
COMMON_WORDS = 50_000

_COUNTS = re.compile(r"([0-9]{1,12})[ \t]+([0-9]{1,6})")
_ENDS_IN_NUMBER = re.compile(rb"[ \t][-+.,0-9eE]+\s*$")
_FRACTION = re.compile(r"-?[0-9]+(\.[0-9]+(e[-+]?[0-9]+)?|e-[0-9]+)", re.I)
_DECOMPRESSORS: dict[bytes, Any] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_DAMAGE = (
    OSError,
    EOFError,
    RuntimeError,
    UnicodeError,
    zlib.error,
    lzma.LZMAError,
    zipfile.BadZipFile,
)
_OTHER_FORMS = {
    rb"(?s).{257}ustar|7z\xbc\xaf|Rar!|\x28\xb5\x2f\xfd": "an archive; unpack it first",
    rb"\xba\x16\x4f\x2f": "a binary model of fastText's; give its .vec file",
    rb"\x80[\x02-\x05]|\x93NUMPY": "a binary file of gensim's or NumPy's; give word2vec's format",
}
_UNDECODED = re.compile("[\udc80-\udcff]")
_WRONG_ENCODING = "the word is cut, or is in an encoding that --vectors-encoding must name"


class _File(NamedTuple):
    # The count in its first line, or 0.
    promised: int
    width: int
    # Each word with its line's number and its numbers, which are not yet checked.
    entries: Iterator[tuple[int, str, Any]]


class Vectors(NamedTuple):
    words: list[str]
    # A row for each, scaled to a mean square of 1.
    table: Array
    # What was odd about the file.
    remarks: list[str]


def read_vectors(
    path: str, wanted: Container[str], encoding: str | None = None, is_binary: bool = False
) -> Vectors:
    """Those of the commonest words, and of the wanted ones."""
    rows: dict[str, Array] = {}
    faults: list[tuple[int, str]] = []
    count = 0
    with _unpacked(path) as file:
        if is_binary:
            promised, width, entries = _binary_file(path, file, encoding or "utf-8")
        elif _looks_binary(file.peek()):
            problem = "this looks like word2vec's binary format; if it is, give --vectors-binary"
            raise ValueError(f"{source_name(path)}: {problem}")
        else:
            promised, width, entries = _text_file(path, file, encoding or "utf-8-sig")
        for count, (number, word, numbers) in enumerate(entries, 1):
            try:
                word = _checked_word(word, len(numbers), width)
                if word not in rows and (count <= COMMON_WORDS or word in wanted):
                    rows[word] = _checked_numbers(numbers)
            except ValueError as error:
                faults.append((number, str(error)))
                # Many show that the file is of another kind.
                if len(faults) > 10 + count / 100:
                    raise line_error(path, *faults[0]) from None
    if faults and len(faults) >= len(rows):
        raise line_error(path, *faults[0])
    if not any(word in wanted for word in rows):
        raise ValueError(f"{source_name(path)}: there is no vector for any of the tagged words")
    remarks = []
    if faults:
        remarks.append(
            f"left out {len(faults):,}, the first at line {faults[0][0]}: {faults[0][1]}"
        )
    if promised and promised != count:
        remarks.append(f"its first line promises {promised:,} vectors, but it has {count:,}")
    table = np.stack(list(rows.values()))
    table /= np.sqrt(np.mean(np.square(table), dtype=np.float64)) or 1
    return Vectors(list(rows), table, remarks)


@contextlib.contextmanager
def _unpacked(path: str) -> Iterator[io.BufferedReader]:
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(opened(path))
        try:
            start = file.peek(8)
            if start.startswith(b"PK\x03\x04"):
                archive = stack.enter_context(zipfile.ZipFile(file))
                file = stack.enter_context(archive.open(_only_member(path, archive)))
            for signature, decompress in _DECOMPRESSORS.items():
                if start.startswith(signature):
                    file = stack.enter_context(decompress(file))
            file = io.BufferedReader(file, 1 << 16)
            for pattern, form in _OTHER_FORMS.items():
                if re.match(pattern, file.peek()):
                    raise ValueError(f"{source_name(path)}: this is {form}")
            yield file
        except _DAMAGE as error:
            raise ValueError(f"{source_name(path)}: cannot read it: {error}") from None


def _only_member(path: str, archive: zipfile.ZipFile) -> str:
    names = [name for name in archive.namelist() if not name.endswith("/")]
    names = [name for name in names if not name.startswith("__MACOSX/")]
    if len(names) != 1:
        raise ValueError(
            f"{source_name(path)}: this zip archive has {len(names)} files "
            f"({excerpt(', '.join(names))}); unpack the one with the vectors"
        )
    return names[0]


def _looks_binary(start: bytes) -> bool:
    """Whether a line of counts is followed by lines that do not end in a number."""
    first, *lines = start.split(b"\n")
    if not _COUNTS.fullmatch(first.decode("latin-1").strip()):
        return False
    return most([not _ENDS_IN_NUMBER.search(line[-40:]) for line in lines if line.strip()])


def _binary_file(path: str, file: io.BufferedReader, encoding: str) -> _File:
    """Each word, a space, its float32 numbers, and perhaps a line feed."""
    counts = _COUNTS.fullmatch(file.readline(100).decode("latin-1").strip())
    if not counts or not _looks_binary(counts[0].encode() + b"\n" + file.peek()):
        raise ValueError(f"{source_name(path)}: this is not word2vec's binary format")
    promised, width = int(counts[1]), int(counts[2])

    def entries() -> Iterator[tuple[int, str, Any]]:
        for number in itertools.count(2):
            word = bytearray()
            while (byte := file.read(1)) not in (b" ", b"") and len(word) < LONGEST_LINE:
                word += byte
            if not (data := file.read(4 * width)):
                return
            text = word.lstrip(b"\n").decode(encoding, "surrogateescape")
            yield number, text, np.frombuffer(data, "<f4", len(data) // 4)

    return _File(promised, width, entries())


def _text_file(path: str, file: io.BufferedReader, encoding: str) -> _File:
    text = io.TextIOWrapper(file, encoding, "surrogateescape")
    numbered = enumerate(iter(lambda: text.readline(LONGEST_LINE), ""), 1)
    lines: Iterator[tuple[int, str]] = (
        (number, line.rstrip("\n")) for number, line in numbered if line.strip()
    )
    number, first = next(lines, (1, ""))
    if counts := _COUNTS.fullmatch(first.strip()):
        promised, width = int(counts[1]), int(counts[2])
    else:
        promised, width = 0, len(list(itertools.takewhile(_is_number, _fields(first)[:0:-1])))
        lines = itertools.chain([(number, first)], lines)
    if not width:
        problem = f"expected a word and numbers, with spaces between, in {excerpt(first)}"
        raise line_error(path, number, _WRONG_ENCODING if "\0" in first else problem)
    return _File(promised, width, ((number, *_parsed(line, width)) for number, line in lines))


def _fields(line: str) -> list[str]:
    # Other kinds of white space may be a word, or part of one.
    return list(filter(None, line.replace("\t", " ").split(" ")))


def _is_number(field: str) -> bool:
    try:
        float(field)
    except ValueError:
        return False
    return True


def _parsed(line: str, width: int) -> tuple[str, list[str]]:
    """The word and the numbers. A few of GloVe's words have spaces in them."""
    fields = _fields(line)
    pieces = fields[:-width]
    # Vectors of characters may have one for the space.
    if len(fields) == width and line[0] in " \t" and _is_number(fields[0]):
        return BLANK_WORD, fields
    if not pieces or (len(pieces) > 1 and _FRACTION.fullmatch(pieces[-1])):
        return fields[0], fields[1:]
    return " ".join(pieces), fields[-width:]


def _checked_word(word: str, count: int, width: int) -> str:
    if count != width:
        raise ValueError(f"expected a word and {width} numbers, but got {count}")
    # word2vec cuts long words at a number of bytes, which may be inside a character.
    if _UNDECODED.search(word):
        raise ValueError(_WRONG_ENCODING)
    return unicodedata.normalize("NFC", word)


def _checked_numbers(numbers: Any) -> Array:
    try:
        row = np.array(numbers, np.float64)
    except ValueError as error:
        raise ValueError(f"expected a word and numbers: {str(error)[:80]}") from None
    if not (np.abs(row) < 1e18).all():
        raise ValueError("expected finite numbers, below 1e18")
    return row.astype(np.float32)
