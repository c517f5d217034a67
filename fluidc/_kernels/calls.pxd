cimport numpy as cnp

from fluidc._kernels.loop cimport Buffer, Call, Chain


cdef class Calls:
    cdef cnp.ndarray storage
    cdef Buffer *buffers
    cdef Call *calls
    cdef Chain *chains
    cdef Py_ssize_t buffer_count, chain_count, chunk_rows
    cdef cnp.ndarray constants
    cdef list sizes


cdef class CallList:
    cdef list constants, patches
    cdef cnp.ndarray patch_table
    cdef cnp.dtype dtype
    cdef Calls first, latest

    cdef Calls sized(self, list sizes)
