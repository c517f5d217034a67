cimport numpy as cnp

cpdef forget(array)
cpdef bint is_held(cnp.ndarray array)
cdef bint are_all_new(list values)


cdef class Derivation:
    cdef list positions
    cdef str key
    cdef object build

    cdef list stamps_of_others(self, list arrays)
    cpdef object result_for(self, list arrays)
