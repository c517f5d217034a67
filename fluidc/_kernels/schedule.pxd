cimport numpy as cnp
from libc.stdint cimport int64_t


cdef class Schedule:
    cdef readonly Py_ssize_t batch, steps, tokens, parts, workers, widest
    # The sequences in the order of SEQUENCE buffers; None if that is their own order.
    cdef readonly object order
    cdef cnp.ndarray table
    cdef bint is_padded
    cdef int batch_axis
    cdef int64_t *first_sequence
    cdef int64_t *first_step
    cdef int64_t *first_token
    # A token's place in an OUTER array: (sequence, step) if padded, else (row, 0).
    cdef int64_t *places

    cdef cnp.ndarray deal(self, const int64_t[::1] lengths)
