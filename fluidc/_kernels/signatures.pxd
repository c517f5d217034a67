cimport numpy as cnp
from libc.stdint cimport int64_t


cdef class Signature:
    cdef cnp.ndarray code
    cdef Py_ssize_t count

    cdef int bind(self, list values, list lods, list arrays, int64_t *symbols) noexcept


cdef enum:
    MISMATCH = -1
