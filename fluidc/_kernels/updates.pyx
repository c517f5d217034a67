"""An optimizer's step for one parameter. The equations are in c/updates.h."""

from libc.math cimport sqrt
from libc.stddef cimport ptrdiff_t
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from fluidc._kernels.dispatch cimport FC_SCALARS, fc_call, fc_operand, kernels_of
from fluidc._kernels.launch cimport register
from fluidc._kernels.tasks cimport MOST_PARTS, Task, Tensor, is_given, number_in, size_of
from fluidc._kernels.threads cimport parts_for, share

cdef enum:
    # Dense tensors are cut at multiples of this, so that threads do not share a cache line.
    GRAIN = 64

cdef double ZERO = 0


cdef inline void multiply(const Tensor *number, double factor) noexcept nogil:
    if number.itemsize == 4:
        (<float *>number.data)[0] *= <float>factor
    else:
        (<double *>number.data)[0] *= factor


cdef int run_begin_update(Task *task, ptrdiff_t part) noexcept nogil:
    """Works out the scalars of a step: the rate, and then the task's three numbers.

    (4 float64, the powers of both betas, the rate, both betas). All but the rate may be None.
    The powers correct the rate, and then advance. A beta replaces its number.
    """
    cdef double *scalars = <double *>task.tensors[0].data
    cdef const Tensor *powers = task.tensors + 1
    cdef ptrdiff_t k
    scalars[0] = number_in(task.tensors + 3)
    for k in range(FC_SCALARS - 1):
        scalars[k + 1] = task.numbers[k]
    if is_given(powers + 1):
        scalars[0] *= sqrt(1 - number_in(powers + 1))
    if is_given(powers):
        scalars[0] /= 1 - number_in(powers)
    for k in range(2):
        if is_given(task.tensors + 4 + k):
            scalars[k + 1] = number_in(task.tensors + 4 + k)
        if is_given(powers + k):
            multiply(powers + k, scalars[k + 1])
    return 0


# The task "update" applies a row kernel in place. All its tensors are dense.
#   tensors   the parameter and its moments, the gradient, its rows or None, the scalars
#   integers  the kernel, and whether rows that a sparse gradient lacks stay as they are
# The rows ascend, and end in any number of -1s.

cdef inline const Tensor *gradient_of(const Task *task) noexcept nogil:
    return task.tensors + task.tensor_count - 3


cdef inline bint is_lazy(const Task *task) noexcept nogil:
    return task.integers[1] and is_given(gradient_of(task) + 1)


cdef int prepare_update(Task *task) noexcept nogil:
    cdef ptrdiff_t size = size_of(gradient_of(task) if is_lazy(task) else task.tensors)
    task.nanoseconds = 0.1 * (task.tensor_count - 2) * size
    task.parts = parts_for(task.nanoseconds, size // GRAIN)
    # It runs beside other tasks, so threads come to it at different times.
    if task.parts > 1 and task.nanoseconds > 100e3 * task.parts:
        task.parts = min(4 * task.parts, <ptrdiff_t>MOST_PARTS)
    return 0


cdef void update_span(const Task *task, ptrdiff_t first, ptrdiff_t count, char *gradient) noexcept nogil:
    """Update `count` elements from `first` on. A NULL gradient is all zeros."""
    cdef fc_call call
    cdef ptrdiff_t k, states = task.tensor_count - 3, size = task.tensors[0].itemsize
    if count <= 0:
        return
    call.rows, call.line_count, call.cols = 1, 1, count
    memcpy(call.scalars, task.tensors[states + 2].data, sizeof(call.scalars))
    for k in range(states):
        call.operands[k] = fc_operand(task.tensors[k].data + first * size, 0, 0, 1)
    call.operands[states] = fc_operand(gradient, 0, 0, 1)
    if gradient == NULL:
        call.operands[states] = fc_operand(<char *>&ZERO, 0, 0, 0)
    kernels_of(size).row_kernels[task.integers[0]].run(&call)


cdef ptrdiff_t rows_before(const Tensor *rows, int64_t row) noexcept nogil:
    cdef const int64_t *ids = <int64_t *>rows.data
    cdef ptrdiff_t middle, low = 0, high = rows.shape[0]
    while low < high:
        middle = (low + high) // 2
        if 0 <= ids[middle] < row:
            low = middle + 1
        else:
            high = middle
    return low


cdef void update_rows(const Task *task, ptrdiff_t part) noexcept nogil:
    cdef const Tensor *values = gradient_of(task)
    cdef const Tensor *rows = values + 1
    cdef ptrdiff_t height = task.tensors[0].shape[0], width = size_of(task.tensors) // height
    cdef ptrdiff_t k, row, top = share(height, part, task.parts), bottom = share(height, part + 1, task.parts)
    cdef ptrdiff_t first = rows_before(rows, top), stop = rows_before(rows, bottom)
    if is_lazy(task):
        first = share(rows_before(rows, height), part, task.parts)
        stop = share(rows_before(rows, height), part + 1, task.parts)
    for k in range(first, stop):
        row = (<int64_t *>rows.data)[k]
        if not is_lazy(task):
            update_span(task, top * width, (row - top) * width, NULL)
        update_span(task, row * width, width, values.data + k * width * values.itemsize)
        top = row + 1
    if not is_lazy(task):
        update_span(task, top * width, (bottom - top) * width, NULL)


cdef int run_update(Task *task, ptrdiff_t part) noexcept nogil:
    cdef const Tensor *gradient = gradient_of(task)
    cdef ptrdiff_t size = size_of(task.tensors), grains = (size + GRAIN - 1) // GRAIN
    cdef ptrdiff_t first = share(grains, part, task.parts) * GRAIN
    cdef ptrdiff_t stop = min(share(grains, part + 1, task.parts) * GRAIN, size)
    if size and is_given(gradient + 1):
        update_rows(task, part)
    else:
        update_span(task, first, stop - first, gradient.data + first * gradient.itemsize)
    return 0


register("begin_update", NULL, run_begin_update)
register("update", prepare_update, run_update)
