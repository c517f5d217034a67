"""The parser of slot text, against a plain twin."""

import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fluidc._kernels.slots import BadRecord, parse

IS_REAL, WIDTHS = np.array([0, 1], np.uint8), np.array([1, 1], np.int64)
REAL = rb"(?i)[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf|infinity)"


def integer(word):
    if not re.fullmatch(rb"[-+]?\d+", word) or not -(2**63) <= int(word) < 2**64:
        raise ValueError
    return (int(word) + 2**63) % 2**64 - 2**63


def real(word):
    if not re.fullmatch(REAL, word):
        raise ValueError
    with np.errstate(over="ignore"):
        value = np.float32(float(word))
    if np.isinf(value) and b"inf" not in word.lower():
        raise ValueError
    return value


def twin(text):
    """The records, or the number of the first bad line."""
    records = []
    for number, line in enumerate(text.splitlines()):
        words, record = re.findall(rb"[^ \t]+", line), []
        if not words:
            continue
        try:
            for convert in integer, real:
                count = integer(words.pop(0))
                if not 0 < count <= len(words):
                    return number
                record.append([convert(words.pop(0)) for _ in range(count)])
        except (ValueError, IndexError):
            return number
        if words:
            return number
        records.append(record)
    return records


def check(text):
    expected = twin(text)
    if isinstance(expected, int):
        with pytest.raises(BadRecord) as caught:
            parse(text, IS_REAL, WIDTHS, 0, 0)
        assert caught.value.args[1] == expected
        return
    values, offsets, lines, _ = parse(text, IS_REAL, WIDTHS, 0, 0)
    assert lines == len(text.splitlines())
    for slot in range(2):
        assert np.diff(offsets[slot]).tolist() == [len(record[slot]) for record in expected]
        np.testing.assert_array_equal(
            values[slot], [v for record in expected for v in record[slot]]
        )


@st.composite
def texts(draw):
    reals = st.tuples(st.sampled_from(["{!r}", "{:e}", "{:.30f}", "{:+G}"]), st.floats(width=32))
    lines = []
    for _ in range(draw(st.integers(0, 5))):
        ids = draw(st.lists(st.integers(-(2**63), 2**64 - 1), min_size=1, max_size=4))
        floats = [form.format(x) for form, x in draw(st.lists(reals, min_size=1, max_size=4))]
        gap = draw(st.sampled_from([" ", "\t", "  "]))
        lines.append(gap.join(map(str, [len(ids), *ids, len(floats), *floats])))
        lines.append(draw(st.sampled_from(["\n", "\r\n", "\r", " \n\n"])))
    return "".join(lines).encode()


@settings(max_examples=100)
@given(texts())
def test_records_match_the_twin(text):
    check(text)
    check(text.rstrip())


@settings(max_examples=200)
@given(texts(), st.integers(0, 400), st.sampled_from([*"0 9-.eE,x\n\0", "", "é"]), st.booleans())
def test_damaged_text_is_read_or_refused_as_the_twin_does(text, at, filler, is_cut):
    at %= len(text) + 1
    check(text[:at] + filler.encode() + (b"" if is_cut else text[at + 1 :]))


@pytest.mark.parametrize(
    "line",
    [
        "1 18446744073709551616 1 0",
        "1 -9223372036854775809 1 0",
        "9223372036854775807 1 1 0",
        "1 1 1 1e39",
        "1 1 1 1e-999",
        "1 1 1 0e999",
        "1 1 1 .",
        "1 1 1 1e",
        "1 1 1 0." + "0" * 400 + "25e400",
        "1 1 1 " + "7" * 400 + "e-390",
    ],
)
def test_extremes(line):
    check(line.encode())
