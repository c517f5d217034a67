"""Parsing slot text: a record a line, and for each slot a count and then that many values."""

from libc.math cimport INFINITY, NAN, isinf, pow
from libc.stdint cimport INT64_MAX, UINT64_MAX, int64_t, uint8_t, uint64_t

import numpy as np

cdef extern from "<strings.h>" nogil:
    int strncasecmp(const char *, const char *, size_t)

cdef enum Problem:
    NONE, LABEL, COUNT, VALUE, CUT_SHORT, PART_OF_A_ROW, SPARE_SLOTS

PROBLEMS = "", "label", "count", "value", "cut short", "part of a row", "spare slots"

cdef union Cell:
    int64_t integer
    float real

cdef struct Cursor:
    const uint8_t *text
    Py_ssize_t size
    # The latest word is text[start:stop].
    Py_ssize_t start
    Py_ssize_t stop
    Py_ssize_t line
    Py_ssize_t slot
    # How many values the latest slot announced, and how many values or spare slots were found.
    int64_t count
    int64_t found
    Py_ssize_t labels
    Py_ssize_t spare_slots
    Py_ssize_t records

# The powers of ten that a double holds exactly.
cdef double[23] POWERS = [float(10**exponent) for exponent in range(23)]


class BadRecord(Exception):
    """`args` are one of PROBLEMS, the line and slot from 0, the word, and two numbers.

    Those are what was expected and what came: values, or for "spare slots" slots.
    """


cdef inline bint is_blank(uint8_t c) noexcept nogil:
    return c == c' ' or c == c'\t'


cdef inline bint ends_line(uint8_t c) noexcept nogil:
    return c == c'\n' or c == c'\r'


cdef inline bint is_digit(uint8_t c) noexcept nogil:
    return c'0' <= c <= c'9'


cdef inline bint next_word(Cursor *at) noexcept nogil:
    """Move to the line's next word, if it has one."""
    cdef Py_ssize_t i = at.stop
    while i < at.size and is_blank(at.text[i]):
        i += 1
    at.start = i
    while i < at.size and not is_blank(at.text[i]) and not ends_line(at.text[i]):
        i += 1
    at.stop = i
    return at.stop > at.start


cdef inline bint skip_sign(const uint8_t **word, const uint8_t *end) noexcept nogil:
    """Whether the sign was a minus."""
    if word[0] == end or (word[0][0] != c'-' and word[0][0] != c'+'):
        return False
    cdef bint is_minus = word[0][0] == c'-'
    word[0] += 1
    return is_minus


cdef inline bint read_integer(const uint8_t *word, const uint8_t *end, int64_t *out) noexcept nogil:
    """Hashed ids go up to 2**64 - 1, and keep their bits."""
    cdef bint is_negative = skip_sign(&word, end)
    cdef uint64_t value = 0, digit
    if word == end:
        return False
    while word < end:
        digit = word[0] - c'0'
        if not is_digit(word[0]) or value > (UINT64_MAX - digit) // 10:
            return False
        value = value * 10 + digit
        word += 1
    out[0] = <int64_t>(0 - value if is_negative else value)
    return not is_negative or value <= <uint64_t>INT64_MAX + 1


cdef inline bint spells(
    const uint8_t *word, const uint8_t *end, const char *name, Py_ssize_t length
) noexcept nogil:
    return end - word == length and strncasecmp(<const char *>word, name, length) == 0


cdef inline bint read_real(const uint8_t *word, const uint8_t *end, float *out) noexcept nogil:
    """Not `strtof`, which follows the locale and needs a terminator."""
    cdef double sign = -1.0 if skip_sign(&word, end) else 1.0
    if spells(word, end, "nan", 3):
        out[0] = NAN
        return True
    if spells(word, end, "inf", 3) or spells(word, end, "infinity", 8):
        out[0] = <float>(sign * INFINITY)
        return True

    # The number is digits * 10**exponent. Digits after the 18th cannot matter to a float.
    cdef uint64_t digits = 0
    cdef double exponent = 0
    cdef bint has_digit = False, has_point = False
    while word < end and (is_digit(word[0]) or (word[0] == c'.' and not has_point)):
        if word[0] == c'.':
            has_point = True
        else:
            has_digit = True
            if digits < 100_000_000_000_000_000ULL:
                digits = digits * 10 + (word[0] - c'0')
            else:
                exponent += 1
            if has_point:
                exponent -= 1
        word += 1
    if not has_digit:
        return False

    cdef int64_t written = 0
    if word < end:
        if (word[0] != c'e' and word[0] != c'E') or not read_integer(word + 1, end, &written):
            return False
        if written < 0 and word[1] != c'-':
            return False
        exponent += written
    cdef double value = <double>digits
    if -22 <= exponent < 0:
        value /= POWERS[<int>-exponent]
    elif digits and exponent:
        value *= pow(10, exponent)
    out[0] = <float>(sign * value)
    return not isinf(out[0])


cdef inline bint read_count(Cursor *at) noexcept nogil:
    at.found = 0
    return read_integer(at.text + at.start, at.text + at.stop, &at.count) and at.count > 0


cdef Problem read_record(
    Cursor *at, const uint8_t[::1] is_real, const int64_t[::1] widths, Cell **cells
) noexcept nogil:
    """From the record's first word to the end of its line, with a cell for each word in use."""
    cdef Py_ssize_t slots = is_real.shape[0]
    cdef Py_ssize_t _label
    cdef bint is_number
    at.slot = 0
    for _label in range(at.labels):
        if not read_count(at) or at.count != 1 or not next_word(at):
            return LABEL
        next_word(at)
    while at.stop > at.start:
        if not read_count(at):
            return COUNT
        if at.slot < slots:
            cells[0].integer = at.count
            cells[0] += 1
        while at.found < at.count:
            if not next_word(at):
                return CUT_SHORT
            at.found += 1
            if at.slot >= slots:
                continue
            if is_real[at.slot]:
                is_number = read_real(at.text + at.start, at.text + at.stop, &cells[0].real)
            else:
                is_number = read_integer(at.text + at.start, at.text + at.stop, &cells[0].integer)
            if not is_number:
                return VALUE
            cells[0] += 1
        if at.slot < slots and at.count % widths[at.slot]:
            at.count = widths[at.slot]
            return PART_OF_A_ROW
        at.slot += 1
        next_word(at)
    if at.slot < slots:
        return COUNT
    if at.spare_slots >= 0 and at.slot != slots + at.spare_slots:
        at.count, at.found = slots + at.spare_slots, at.slot
        return SPARE_SLOTS
    at.spare_slots = at.slot - slots
    return NONE


cdef Problem read_lines(
    Cursor *at, const uint8_t[::1] is_real, const int64_t[::1] widths, Cell *cells
) noexcept nogil:
    cdef Problem problem
    while at.stop < at.size:
        if next_word(at):
            problem = read_record(at, is_real, widths, &cells)
            if problem != NONE:
                return problem
            at.records += 1
        if at.stop + 1 < at.size and at.text[at.stop] == c'\r' and at.text[at.stop + 1] == c'\n':
            at.stop += 1
        at.stop += 1
        at.line += 1
    return NONE


cdef void find_offsets(const Cell *cell, int64_t[:, ::1] offsets) noexcept nogil:
    cdef Py_ssize_t record, slot
    for record in range(offsets.shape[1] - 1):
        for slot in range(offsets.shape[0]):
            offsets[slot, record + 1] = offsets[slot, record] + cell.integer
            cell += 1 + cell.integer


cdef void deal_values(
    const Cell *cell, Py_ssize_t records, const uint8_t[::1] is_real, int64_t[::1] targets,
    int64_t[::1] integers, float[::1] reals,
) noexcept nogil:
    """`targets` has the place of each slot's next value, in `integers` or in `reals`."""
    cdef Py_ssize_t _record, slot, i
    for _record in range(records):
        for slot in range(is_real.shape[0]):
            for i in range(cell.integer):
                if is_real[slot]:
                    reals[targets[slot] + i] = cell[1 + i].real
                else:
                    integers[targets[slot] + i] = cell[1 + i].integer
            targets[slot] += cell.integer
            cell += 1 + cell.integer


def parse(
    bytes text not None,
    const uint8_t[::1] is_real not None,
    const int64_t[::1] widths not None,
    Py_ssize_t labels,
    Py_ssize_t spare_slots,
):
    """Each slot's values and offsets, the number of lines, and the number of spare slots.

    A slot's values are float32 if it `is_real`, or else int64, and each count is a multiple of
    its width. Every record starts with `labels` slots of one word, and ends with `spare_slots`
    more; both are skipped, and -1 leaves the latter to the first record. Raises BadRecord.
    """
    cdef Py_ssize_t slots = is_real.shape[0]
    if not slots or widths.shape[0] != slots or np.min(widths) < 1:
        raise ValueError("there must be slots, each with a positive width")
    cdef Cursor at = Cursor(
        text=<const uint8_t *><const char *>text, size=len(text), start=0, stop=0, line=0, slot=0,
        count=0, found=0, labels=labels, spare_slots=spare_slots, records=0,
    )
    # A word and what parts it from the next take two bytes at least.
    cdef int64_t[::1] storage = np.empty(at.size // 2 + 1, np.int64)
    cdef Cell *cells = <Cell *>&storage[0]
    cdef Problem problem
    with nogil:
        problem = read_lines(&at, is_real, widths, cells)
    if problem != NONE:
        word = text[at.start : at.stop]
        raise BadRecord(PROBLEMS[<int>problem], at.line, at.slot, word, at.count, at.found)

    offsets = np.zeros((slots, at.records + 1), np.int64)
    cdef int64_t[:, ::1] offset_rows = offsets
    with nogil:
        find_offsets(cells, offset_rows)
    # Indexed by `is_real`, like `pools` below.
    sizes, spans = [0, 0], []
    for slot in range(slots):
        kind = 1 if is_real[slot] else 0
        spans.append((kind, sizes[kind], sizes[kind] + offset_rows[slot, at.records]))
        sizes[kind] += offset_rows[slot, at.records]
    pools = np.empty(sizes[0], np.int64), np.empty(sizes[1], np.float32)
    cdef int64_t[::1] targets = np.array([start for _, start, _ in spans], np.int64)
    cdef int64_t[::1] integers = pools[0]
    cdef float[::1] reals = pools[1]
    with nogil:
        deal_values(cells, at.records, is_real, targets, integers, reals)
    values = [pools[kind][start:stop] for kind, start, stop in spans]
    return values, offsets, at.line, at.spare_slots
