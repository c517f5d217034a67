cpdef forget(array)


cdef class Derivation:
    cdef list positions
    cdef str key
    cdef object build

    cdef list stamps_of_others(self, list arrays)
    cpdef object result_for(self, list arrays)
