# distutils: extra_compile_args = -ftree-vectorize
"""The sums behind `ModelAverage`, which change in place. All tensors are dense."""

from libc.stddef cimport ptrdiff_t
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memset

from fluidc._kernels.launch cimport divide, register
from fluidc._kernels.ragged cimport real
from fluidc._kernels.tasks cimport Task, Tensor, size_of
from fluidc._kernels.threads cimport share

cdef enum:
    # Recent values move to a second sum this often, before rounding would swallow new ones.
    SPILL_PERIOD = 16384

cdef enum:
    # What becomes of the recent sum in a step.
    KEEP
    SPILL
    CLOSE


# The tensors of "advance_window", one int64 each. Its number is the window's share of all updates.
cdef struct Counts:
    Tensor action, open_length, closed_length, updates

# Its integers.
cdef struct Window:
    int64_t shortest, longest

# The tensors of "add_to_window".
cdef struct Sums:
    Tensor recent, earlier, closed, x, action


cdef inline int64_t count_on(const Tensor *count) noexcept nogil:
    (<uint64_t *>count.data)[0] += 1
    return (<int64_t *>count.data)[0]


cdef int run_advance(Task *task, ptrdiff_t part) noexcept nogil:
    cdef const Counts *counts = <Counts *>task.tensors
    cdef const Window *window = <Window *>task.integers
    cdef int64_t length = count_on(&counts.open_length), updates = count_on(&counts.updates)
    cdef int64_t *action = <int64_t *>counts.action.data
    # In single precision, as in Fluid. A length is enough if it reaches the whole part of this.
    cdef float wanted = <float>updates * <float>task.numbers[0]
    action[0] = SPILL if updates % SPILL_PERIOD == 0 else KEEP
    if length >= window.shortest and (length >= window.longest or length + 1.0 > wanted):
        action[0] = CLOSE
        (<int64_t *>counts.open_length.data)[0], (<int64_t *>counts.closed_length.data)[0] = 0, length
    return 0


cdef void add_span(real *recent, const Sums *sums, ptrdiff_t first, ptrdiff_t stop) noexcept nogil:
    cdef int64_t action = (<int64_t *>sums.action.data)[0]
    cdef const real *x = <real *>sums.x.data
    cdef real *earlier = <real *>sums.earlier.data
    cdef real *target = <real *>sums.closed.data if action == CLOSE else earlier
    cdef ptrdiff_t i
    if action == KEEP:
        for i in range(first, stop):
            recent[i] += x[i]
        return
    for i in range(first, stop):
        target[i] = earlier[i] + (recent[i] + x[i])
    memset(recent + first, 0, (stop - first) * sizeof(real))
    if action == CLOSE:
        memset(earlier + first, 0, (stop - first) * sizeof(real))


cdef int prepare_add(Task *task) noexcept nogil:
    return divide(task, 0.2 * size_of(task.tensors), size_of(task.tensors) // 64)


cdef int run_add(Task *task, ptrdiff_t part) noexcept nogil:
    cdef const Sums *sums = <Sums *>task.tensors
    cdef ptrdiff_t first = share(size_of(&sums.x), part, task.parts)
    cdef ptrdiff_t stop = share(size_of(&sums.x), part + 1, task.parts)
    if sums.x.itemsize == 8:
        add_span(<double *>sums.recent.data, sums, first, stop)
    else:
        add_span(<float *>sums.recent.data, sums, first, stop)
    return 0


register("advance_window", NULL, run_advance)
register("add_to_window", prepare_add, run_add)
