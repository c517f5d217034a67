cimport numpy as cnp

from fluidc._kernels.loop cimport Buffer, Call, Chain


cdef class Calls:
    cdef object storage
    cdef Buffer *buffers
    cdef Call *calls
    cdef Chain *chains
    cdef Py_ssize_t buffer_count, chain_count, chunk_rows
    cdef cnp.ndarray constants
    cdef list sizes


cdef class CallList:
    cdef list buffers, chains, constants
    cdef cnp.dtype dtype
    cdef Calls latest

    cdef Calls sized(self, list sizes)
