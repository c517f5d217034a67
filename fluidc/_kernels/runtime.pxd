cimport numpy as cnp

cdef void begin_run() noexcept
cdef void end_run() noexcept
cdef bint keeps_much_memory() noexcept
cdef object new_arena(cnp.npy_intp size)
cdef object pooled_array(int rank, cnp.npy_intp *shape, int type)
