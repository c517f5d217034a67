from libc.stddef cimport ptrdiff_t

from fluidc._kernels.tasks cimport Task

# The memory of one value, which the tasks from `first` to `last` use. Those up to `last_opener`
# may be the first to touch it.
cdef struct Block:
    ptrdiff_t first, last_opener, last, size, offset

# Memory that no block has, since the task `gate`.
cdef struct Gap:
    ptrdiff_t offset, size, gate

cdef ptrdiff_t place_blocks(
    Block *blocks, const ptrdiff_t *by_end, ptrdiff_t count, Task *tasks, Gap *gaps, ptrdiff_t slack
) noexcept nogil
