"""Uniform random numbers for many keys at once."""

from libc.stddef cimport ptrdiff_t
from libc.stdint cimport uint64_t

import numpy as np

cdef extern from "draws.h" nogil:
    void fc_draw(double *out, ptrdiff_t count, uint64_t key)


def uniform(const uint64_t[::1] keys not None, Py_ssize_t count):
    """A row for each key: the first `count` numbers in [0, 1) that its generator gives."""
    out = np.empty((len(keys), count))
    cdef double[:, ::1] rows = out
    cdef Py_ssize_t i
    for i in range(len(keys) if count else 0):
        fc_draw(&rows[i, 0], count, keys[i])
    return out
