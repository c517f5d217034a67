cimport numpy as cnp
from libc.stdint cimport int64_t

ctypedef int64_t (*SizeFunction)(const int64_t *arguments) noexcept nogil

cdef register_size(str name, SizeFunction function)


cdef class SizeProgram:
    cdef cnp.ndarray code
    cdef Py_ssize_t step_count, size_count
    cdef bint reads_data

    cdef bint evaluate(self, list arrays, int64_t *symbols, int64_t *sizes) except -1
