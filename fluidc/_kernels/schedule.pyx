"""The order in which a compiled loop visits the tokens of a batch.

Sequences are dealt to parts, each with its own threads, and sorted by length within a part. A part's
tokens are numbered step by step, so each step is a run of rows that only ever shrinks.

Sequences a, b, c and d of lengths 2, 4, 3 and 1, on two threads:

    part         0               1
    sequences    b d             c a            order = [1, 3, 2, 0]
    step         0     1  2  3   0     1     2  first_step = [0, 4, 7]
    token        0  1  2  3  4   5  6  7  8  9  first_token = [0, 2, 3, 4, 5, 7, 9, 10]
    place        b0 d0 b1 b2 b3  c0 a0 c1 a1 c2
"""

from fluidc._kernels.gemm cimport new_bytes
from fluidc._kernels.sizes cimport check_size
from fluidc._kernels.threads cimport share

import numpy as np

cnp.import_array()


cdef inline int64_t *integers(cnp.ndarray array) noexcept:
    return <int64_t *>cnp.PyArray_DATA(array)


cdef class Schedule:
    """Which token is computed where and when.

    A padded batch has `steps` tokens a row, of which `lengths` are used. With `starts`, sequence
    i is instead `lengths[i]` of `steps` rows from row `starts[i]`. With a `batch_axis` of -1 the
    rows are packed step by step: token t of sequence i is row `starts[t] + i`.
    """

    def __init__(
        self, Py_ssize_t batch, Py_ssize_t steps, const int64_t[::1] lengths,
        const int64_t[::1] starts, int batch_axis, bint reverse, Py_ssize_t parts,
        Py_ssize_t workers,
    ):
        cdef Py_ssize_t i, part, rows, step, time, length, sequence, position, row, longest = steps
        cdef Py_ssize_t token = 0, steps_so_far = 0
        cdef bint is_ragged = lengths is not None
        cdef bint is_packed = starts is not None and batch_axis < 0
        cdef bint is_by_sequence = starts is not None and not is_packed
        cdef cnp.ndarray order = None
        self.batch, self.steps, self.batch_axis = batch, steps, batch_axis
        check_size(<double>batch * steps if starts is None else steps, "the loop's tokens")
        self.is_padded, self.tokens = starts is None, 0 if is_ragged else batch * steps
        self.parts = parts = max(1, min(parts, batch))
        self.workers = parts * max(workers // parts, 1)
        if is_ragged:
            if len(lengths) != batch or (is_by_sequence and len(starts) < batch):
                raise ValueError(f"expected {batch} sequence lengths, but got {len(lengths)}")
            longest = 0
            for i in range(batch):
                position = starts[i] if is_by_sequence else 0
                if position < 0 or position > steps or not 0 <= lengths[i] <= steps - position:
                    raise ValueError(f"sequence {i} does not lie within {steps} rows")
                self.tokens += lengths[i]
                longest = max(longest, lengths[i])
        if is_packed and (not is_ragged or len(starts) < longest):
            raise ValueError(f"expected a start for each of {longest} steps")
        check_size(<double>parts * longest + self.tokens, "the loop's tokens")
        self.table = new_bytes(
            8 * (2 * (parts + 1) + 1 + min(parts * longest, self.tokens) + 2 * self.tokens)
        )
        self.first_sequence = integers(self.table)
        self.first_step = self.first_sequence + parts + 1
        self.places = self.first_step + parts + 1
        self.first_token = self.places + 2 * self.tokens
        for part in range(parts + 1):
            self.first_sequence[part] = share(batch, part, parts)
        if is_ragged and batch > 1:
            self.order = order = self.deal(lengths)
        self.widest = 0
        for part in range(parts):
            self.first_step[part] = steps_so_far
            rows = self.first_sequence[part + 1] - self.first_sequence[part]
            self.widest = max(self.widest, rows)
            for step in range(longest):
                position = token
                for i in range(self.first_sequence[part], self.first_sequence[part + 1]):
                    sequence = i if order is None else integers(order)[i]
                    length = lengths[sequence] if is_ragged else steps
                    if step >= length:
                        break
                    time = length - 1 - step if reverse else step
                    row = starts[sequence] + time if is_by_sequence else sequence
                    if is_packed:
                        row += starts[time]
                        if not 0 <= row < steps:
                            raise ValueError(f"step {time} does not lie within {steps} rows")
                    self.places[2 * token] = row
                    self.places[2 * token + 1] = time if self.is_padded else 0
                    token += 1
                if token == position:
                    break
                self.first_token[steps_so_far] = position
                steps_so_far += 1
        self.first_step[parts], self.first_token[steps_so_far] = steps_so_far, token

    cdef cnp.ndarray deal(self, const int64_t[::1] lengths):
        """Longest first, each sequence goes to the part that has the least to do so far.

        A part's longest sequence counts twice: its last steps read all weights for a row or two.
        """
        cdef cnp.ndarray ranked = np.argsort(np.negative(lengths), kind="stable").astype(np.int64)
        cdef cnp.ndarray work = np.zeros(self.batch + 2 * self.parts, np.int64)
        cdef cnp.ndarray order = np.empty(self.batch, np.int64)
        cdef int64_t *owner = integers(work)
        cdef int64_t *load = owner + self.batch
        cdef int64_t *count = load + self.parts
        cdef Py_ssize_t i, part, lightest
        for i in range(self.batch):
            lightest = 0
            for part in range(1, self.parts):
                if load[part] < load[lightest]:
                    lightest = part
            owner[i] = lightest
            load[lightest] += lengths[integers(ranked)[i]] * (1 if count[lightest] else 2)
            count[lightest] += 1
        for part in range(self.parts):
            self.first_sequence[part + 1] = self.first_sequence[part] + count[part]
            count[part] = self.first_sequence[part]
        for i in range(self.batch):
            integers(order)[count[owner[i]]] = integers(ranked)[i]
            count[owner[i]] += 1
        return order

    def work_per_part(self):
        """(tokens, steps) for each part."""
        edges = [(self.first_step[part], self.first_step[part + 1]) for part in range(self.parts)]
        return [(self.first_token[stop] - self.first_token[i], stop - i) for i, stop in edges]
