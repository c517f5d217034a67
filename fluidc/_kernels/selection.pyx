"""The largest elements of each row."""

cimport numpy as cnp
from libc.stddef cimport ptrdiff_t
from libc.stdint cimport int32_t, int64_t

from fluidc._kernels.launch cimport divide, register
from fluidc._kernels.tasks cimport Task, Tensor
from fluidc._kernels.threads cimport must_stop, share

ctypedef fused number:
    float
    double
    int32_t
    int64_t

cdef enum:
    # Most blocks of a long row hold nothing that enters the heap, and a vector test shows it.
    BLOCK = 64


# The tensors of "top_k", dense matrices. The first two have k columns.
cdef struct TopK:
    Tensor values, indices, x


cdef inline bint is_above(number a, number b) noexcept nogil:
    """NaN is above every number."""
    if number is float or number is double:
        return a > b or (a != a and b == b)
    else:
        return a > b


cdef inline bint ranks_below(number a, int64_t i, number b, int64_t j) noexcept nogil:
    return is_above(b, a) or (i > j and not is_above(a, b))


cdef void sift(
    number *values, int64_t *indices, ptrdiff_t size, ptrdiff_t hole, number value, int64_t index
) noexcept nogil:
    """Put an entry at or under `hole`, in a heap whose root ranks lowest."""
    cdef ptrdiff_t child = 2 * hole + 1
    while child < size:
        if child + 1 < size and ranks_below(
            values[child + 1], indices[child + 1], values[child], indices[child]
        ):
            child += 1
        if not ranks_below(values[child], indices[child], value, index):
            break
        values[hole], indices[hole] = values[child], indices[child]
        hole, child = child, 2 * child + 1
    values[hole], indices[hole] = value, index


cdef inline bint all_at_most(const number *block, number bound) noexcept nogil:
    cdef int count = 0, j
    for j in range(BLOCK):
        count += block[j] <= bound
    return count == BLOCK


cdef void select_row(
    const number *x, ptrdiff_t columns, number *values, int64_t *indices, ptrdiff_t k
) noexcept nogil:
    cdef ptrdiff_t start = k, j
    cdef number value
    cdef int64_t index
    for j in range(k - 1, -1, -1):
        sift(values, indices, k, j, x[j], j)
    while start < columns:
        if start + BLOCK > columns or not all_at_most(x + start, values[0]):
            for j in range(start, min(start + BLOCK, columns)):
                if is_above(x[j], values[0]):
                    sift(values, indices, k, 0, x[j], j)
        start += BLOCK
    for j in range(k - 1, 0, -1):
        value, index = values[j], indices[j]
        values[j], indices[j] = values[0], indices[0]
        sift(values, indices, j, 0, value, index)


cdef void select_rows(number *values, const TopK *top, ptrdiff_t first, ptrdiff_t stop) noexcept nogil:
    cdef const number *x = <number *>top.x.data
    cdef int64_t *indices = <int64_t *>top.indices.data
    cdef ptrdiff_t row, columns = top.x.shape[1], k = top.values.shape[1]
    for row in range(first, stop):
        if (k > 256 or row % 1024 == 1023) and must_stop():
            return
        select_row(x + row * columns, columns, values + row * k, indices + row * k, k)


cdef int prepare_top_k(Task *task) noexcept nogil:
    cdef const TopK *top = <TopK *>task.tensors
    return divide(task, top.x.shape[0] * (0.3 * top.x.shape[1] + 60.0 * top.values.shape[1]), top.x.shape[0])


cdef int run_top_k(Task *task, ptrdiff_t part) noexcept nogil:
    cdef const TopK *top = <TopK *>task.tensors
    cdef ptrdiff_t first = share(top.x.shape[0], part, task.parts)
    cdef ptrdiff_t stop = share(top.x.shape[0], part + 1, task.parts)
    if top.x.type == cnp.NPY_FLOAT32:
        select_rows(<float *>top.values.data, top, first, stop)
    elif top.x.type == cnp.NPY_FLOAT64:
        select_rows(<double *>top.values.data, top, first, stop)
    elif top.x.itemsize == 4:
        select_rows(<int32_t *>top.values.data, top, first, stop)
    else:
        select_rows(<int64_t *>top.values.data, top, first, stop)
    return 0


register("top_k", prepare_top_k, run_top_k)
