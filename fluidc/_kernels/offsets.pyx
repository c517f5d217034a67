"""The offsets that divide rows into sequences: checking them, and making them of lengths."""

from libc.stddef cimport ptrdiff_t
from libc.stdint cimport int64_t

from fluidc._kernels.launch cimport register
from fluidc._kernels.tasks cimport Task, Tensor


# The tensors of both tasks, dense int64.
cdef struct Vectors:
    Tensor offsets, given

# The integers of both.
cdef struct Bounds:
    int64_t fewest_rows, most_rows, longest


cdef int prepare_offsets(Task *task) noexcept nogil:
    task.nanoseconds = task.tensors[0].shape[0]
    return 0


cdef int run_check(Task *task, ptrdiff_t part) noexcept nogil:
    """Copies the given offsets. Refuses them unless they rise from 0, within the bounds."""
    cdef const Vectors *vectors = <Vectors *>task.tensors
    cdef const Bounds *bounds = <Bounds *>task.integers
    cdef const int64_t *given = <int64_t *>vectors.given.data
    cdef int64_t *offsets = <int64_t *>vectors.offsets.data
    cdef int64_t previous = 0
    cdef ptrdiff_t i
    for i in range(vectors.offsets.shape[0]):
        offsets[i] = given[i]
        if offsets[i] < previous or offsets[i] - previous > bounds.longest:
            return 1
        previous = offsets[i]
    return offsets[0] != 0 or not bounds.fewest_rows <= previous <= bounds.most_rows


cdef int run_add_lengths(Task *task, ptrdiff_t part) noexcept nogil:
    """Refuses the given lengths if one is negative, or if they are not within the bounds."""
    cdef const Vectors *vectors = <Vectors *>task.tensors
    cdef const Bounds *bounds = <Bounds *>task.integers
    cdef int64_t *offsets = <int64_t *>vectors.offsets.data
    cdef int64_t length
    cdef ptrdiff_t i, count = vectors.given.shape[0]
    offsets[0] = 0
    for i in range(count):
        length = (<int64_t *>vectors.given.data)[i]
        if not 0 <= length <= min(bounds.longest, bounds.most_rows - offsets[i]):
            return 1
        offsets[i + 1] = offsets[i] + length
    return offsets[count] < bounds.fewest_rows


register("check_offsets", prepare_offsets, run_check)
register("add_lengths", prepare_offsets, run_add_lengths)
