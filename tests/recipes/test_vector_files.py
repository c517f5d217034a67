import bz2
import gzip
import io
import lzma
import struct
import zipfile

import numpy as np
import pytest

from fluidc.recipes.vectors import read_vectors

TEXT = "2 2\na 1 -1\né -1 1\n".encode()
BINARY = b"2 2\na " + struct.pack("<2f", 1, -1) + "\né ".encode() + struct.pack("<2f", -1, 1)


def zipped(*members):
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for number, member in enumerate(members):
            archive.writestr(f"{number}.vec", member)
    return data.getvalue()


@pytest.fixture
def saved(tmp_path):
    def save(content):
        (tmp_path / "data").write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(tmp_path / "data")

    return save


@pytest.mark.parametrize("packed", [bytes, gzip.compress, bz2.compress, lzma.compress, zipped])
@pytest.mark.parametrize("content", [TEXT, BINARY], ids=["text", "binary"])
def test_packed_and_binary_files(saved, packed, content):
    words, rows, remarks = read_vectors(saved(packed(content)), {"a"}, is_binary=content is BINARY)
    assert (words, rows.tolist(), remarks) == (["a", "é"], [[1, -1], [-1, 1]], [])


def test_text_is_not_read_as_binary(saved):
    with pytest.raises(ValueError, match="not word2vec's binary format"):
        read_vectors(saved(TEXT), {"a"}, is_binary=True)


@pytest.mark.parametrize("bad", [b"\xe6\xb8 5 5", b"c 5", b"c 5 nan"])
def test_one_bad_word_and_a_wrong_count_are_remarked_on(saved, bad):
    words, rows, remarks = read_vectors(saved(b"9 2\na 1 -1\n" + bad + b"\nb -1 1\n"), {"a"})
    assert (words, rows.tolist()) == (["a", "b"], [[1, -1], [-1, 1]])
    assert remarks[0].startswith("left out 1, the first at line 3")
    assert remarks[1] == "its first line promises 9 vectors, but it has 3"


def test_another_encoding(saved):
    assert read_vectors(saved("北京 1 2\n".encode("gbk")), {"北京"}, "gbk").words == ["北京"]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("a 1 -1\nb -1 1\n", ["a", "b"]),
        ("2 2 \r\na\t1.0 -1e0 \r\n\r\nb -1 1 \r\n", ["a", "b"]),
        ("3 2\na 1 -1\na 5 5\nb -1 1\n", ["a", "b"]),
        (". . . 1 -1\na -1 1\n", [". . .", "a"]),
        ("a 1 -1\nroute 66 -1 1\n", ["a", "route 66"]),
        ("a 1 -1\n\xa0 -1 1\n", ["a", "\xa0"]),
        ("a 1 -1\n  -1 1\n", ["a", " "]),
        ("3.5 1 -1\na -1 1\n", ["3.5", "a"]),
    ],
)
def test_vector_files(saved, content, words):
    listed, rows, _ = read_vectors(saved(content), {"a"})
    assert listed == words
    np.testing.assert_array_equal(rows, [[1, -1], [-1, 1]])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a 1 1\nb 1e-05 1 1\n", ":2: expected a word and 2 numbers, but got 3"),
        ("a,0.5,0.5\n", ":1: expected a word and numbers, with spaces between"),
        ("a 0,5 0,5\n", ":1: expected a word and numbers"),
        ("a 1 nan\n", ":1: expected finite numbers"),
        (
            "a 1 1\n" + "b 1\n" * 11 + "".join(f"c{n} 1 1\n" for n in range(99)),
            ":2: expected a word and 2",
        ),
        ("a 1 1\n".encode("utf-16"), "--vectors-encoding"),
        (BINARY, "word2vec's binary format; if it is, give --vectors-binary"),
        (zipped(TEXT, TEXT), "this zip archive has 2 files"),
        (zipped(TEXT)[:-9], "cannot read it"),
        (lzma.compress(TEXT)[:-30], "cannot read it"),
        (gzip.compress(bytes(257) + b"ustar", mtime=0), "an archive; unpack it first"),
        (b"\xba\x16\x4f\x2f\x0c", "fastText's; give its .vec file"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "bytes",
)
def test_bad_vector_files(saved, content, message):
    with pytest.raises(ValueError, match=message):
        read_vectors(saved(content), {"a"})
