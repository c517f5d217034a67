"""The largest elements of each row."""

cimport numpy as cnp
from libc.stdint cimport int32_t, int64_t

from fluidc._kernels.threads cimport parallel_for, parts_for, share

import numpy as np

cnp.import_array()

ctypedef fused number:
    float
    double
    int32_t
    int64_t

cdef enum:
    # Most blocks of a long row hold nothing that enters the heap, and a vector test shows it.
    BLOCK = 64


cdef struct Job:
    const void *x
    void *values
    int64_t *indices
    Py_ssize_t rows, columns, k, itemsize
    bint is_float


cdef inline bint is_above(number a, number b) noexcept nogil:
    """NaN is above every number."""
    if number is float or number is double:
        return a > b or (a != a and b == b)
    else:
        return a > b


cdef inline bint ranks_below(number a, int64_t i, number b, int64_t j) noexcept nogil:
    return is_above(b, a) or (i > j and not is_above(a, b))


cdef void sift(
    number *values, int64_t *indices, Py_ssize_t size, Py_ssize_t hole, number value, int64_t index
) noexcept nogil:
    """Put an entry at or under `hole`, in a heap whose root ranks lowest."""
    cdef Py_ssize_t child = 2 * hole + 1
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
    const number *x, Py_ssize_t columns, number *values, int64_t *indices, Py_ssize_t k
) noexcept nogil:
    cdef Py_ssize_t start = k, j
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


cdef void select_rows(
    const Job *job, number *values, Py_ssize_t part, Py_ssize_t parts
) noexcept nogil:
    cdef const number *x = <const number *>job.x
    cdef Py_ssize_t row, k = job.k
    for row in range(share(job.rows, part, parts), share(job.rows, part + 1, parts)):
        select_row(x + row * job.columns, job.columns, values + row * k, job.indices + row * k, k)


cdef void select_part(void *shared, Py_ssize_t part, Py_ssize_t parts) noexcept nogil:
    cdef Job *job = <Job *>shared
    if job.is_float:
        if job.itemsize == 4:
            select_rows(job, <float *>job.values, part, parts)
        else:
            select_rows(job, <double *>job.values, part, parts)
    elif job.itemsize == 4:
        select_rows(job, <int32_t *>job.values, part, parts)
    else:
        select_rows(job, <int64_t *>job.values, part, parts)


def top_k(cnp.ndarray x not None, Py_ssize_t k):
    """The `k` largest along the last axis, in falling order, and their int64 positions.

    Of equal elements the first wins. NaN counts as the largest.
    """
    cdef Job job
    cdef cnp.ndarray values, indices
    cdef double nanoseconds
    shape = (<object>x).shape
    job.is_float, job.itemsize = cnp.PyArray_ISFLOAT(x), cnp.PyArray_ITEMSIZE(x)
    if x.dtype not in (np.float32, np.float64, np.int32, np.int64):
        raise ValueError(f"expected float32, float64, int32 or int64, but got {x.dtype}")
    if not shape or not 1 <= k <= shape[len(shape) - 1]:
        raise ValueError(f"k must be between 1 and the last size of {list(shape)}, but is {k}")
    x = cnp.PyArray_GETCONTIGUOUS(x)
    job.columns, job.k = shape[len(shape) - 1], k
    job.rows = cnp.PyArray_SIZE(x) // job.columns
    shape = (*shape[: len(shape) - 1], k)
    values, indices = np.empty(shape, x.dtype), np.empty(shape, np.int64)
    job.x, job.values = cnp.PyArray_DATA(x), cnp.PyArray_DATA(values)
    job.indices = <int64_t *>cnp.PyArray_DATA(indices)
    nanoseconds = job.rows * (0.3 * job.columns + 60.0 * k)
    with nogil:
        parallel_for(select_part, &job, parts_for(nanoseconds, job.rows))
    return values, indices
