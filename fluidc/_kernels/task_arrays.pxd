cimport numpy as cnp
from libc.stddef cimport ptrdiff_t
from libc.stdint cimport int64_t

from fluidc._kernels.arenas cimport Block, Gap
from fluidc._kernels.tasks cimport Task, Tensor

# Where a tensor's data is: in which array or block, and how many bytes in.
cdef struct Pointer:
    Tensor *tensor
    ptrdiff_t source, offset_position


cdef class TaskArray:
    cdef list storage
    cdef Task *tasks
    cdef Py_ssize_t count
    # Each of the tasks' integers is the size at some position, and so are some of their numbers.
    cdef int64_t *integers
    cdef double *numbers
    cdef const ptrdiff_t[::1] integer_positions
    cdef const ptrdiff_t[:, ::1] number_positions
    # Those into arrays come first.
    cdef Pointer *pointers
    cdef Py_ssize_t pointer_count, array_pointer_count
    cdef Block *blocks
    cdef Gap *gaps
    cdef const ptrdiff_t[::1] block_size_positions, blocks_by_end
    cdef double *earliest_starts
    cdef void *ready
    cdef const int64_t *sizes
    cdef char *latest_arena
    cdef readonly Py_ssize_t threads, arena_size, scratch_size
    cdef readonly double nanoseconds

    cdef void *allocate(self, Py_ssize_t count, Py_ssize_t itemsize) except NULL
    cdef int prepare(self, const int64_t *sizes, bint in_order) except -1
    cdef Py_ssize_t useful_threads(self) noexcept
    cdef Py_ssize_t run(self, list arrays, observer) except -1
