"""Copying and clearing arrays of any strides, on all threads."""

cimport numpy as cnp
from libc.stddef cimport ptrdiff_t
from libc.stdint cimport uint32_t, uint64_t
from libc.string cimport memcpy, memset

from fluidc._kernels.threads cimport parallel_for, parts_for, share

import numpy as np

cnp.import_array()

cdef enum:
    MOST_AXES = 64
    # NumPy's own call is the cheaper for fewer bytes.
    FEWEST_BYTES = 1 << 16


cdef struct Copy:
    char *target
    const char *source
    # Neighbouring axes that both arrays step through alike are merged. Strides are in bytes.
    int rank
    ptrdiff_t itemsize, size
    ptrdiff_t shape[MOST_AXES]
    ptrdiff_t target_strides[MOST_AXES]
    ptrdiff_t source_strides[MOST_AXES]


cdef inline void copy_run(const Copy *job, char *to, const char *source, ptrdiff_t count) noexcept nogil:
    cdef ptrdiff_t i, to_step = job.target_strides[job.rank - 1], step = job.source_strides[job.rank - 1]
    if to_step == step == job.itemsize:
        memcpy(to, source, count * step)
    elif job.itemsize == 4:
        for i in range(count):
            (<uint32_t *>(to + i * to_step))[0] = (<const uint32_t *>(source + i * step))[0]
    else:
        for i in range(count):
            (<uint64_t *>(to + i * to_step))[0] = (<const uint64_t *>(source + i * step))[0]


cdef void copy_part(void *shared, Py_ssize_t part, Py_ssize_t parts) noexcept nogil:
    cdef const Copy *job = <Copy *>shared
    cdef ptrdiff_t index[MOST_AXES]
    cdef ptrdiff_t rest = share(job.size, part, parts), count
    cdef ptrdiff_t left = share(job.size, part + 1, parts) - rest, to = 0, source = 0
    cdef int axis, last = job.rank - 1
    for axis in range(last, -1, -1):
        index[axis], rest = rest % job.shape[axis], rest // job.shape[axis]
        to += index[axis] * job.target_strides[axis]
        source += index[axis] * job.source_strides[axis]
    while left:
        count = min(left, job.shape[last] - index[last])
        copy_run(job, job.target + to, job.source + source, count)
        left -= count
        # Go to the start of the next run, carrying as an odometer does.
        for axis in range(last, -1, -1):
            if axis < last and index[axis] + 1 < job.shape[axis]:
                index[axis] += 1
                to, source = to + job.target_strides[axis], source + job.source_strides[axis]
                break
            to -= index[axis] * job.target_strides[axis]
            source -= index[axis] * job.source_strides[axis]
            index[axis] = 0


cpdef copy_into(cnp.ndarray target, cnp.ndarray source):
    """`target[...] = source`, for arrays that do not overlap."""
    cdef Copy job
    cdef int axis
    cdef ptrdiff_t size, to, step
    job.itemsize, job.size, job.rank = cnp.PyArray_ITEMSIZE(target), cnp.PyArray_SIZE(target), 0
    if (
        job.size * job.itemsize < FEWEST_BYTES
        or job.itemsize not in (4, 8)
        or not cnp.PyArray_ISNUMBER(target)
        or not cnp.PyArray_EquivArrTypes(target, source)
        or not cnp.PyArray_SAMESHAPE(target, source)
        or not (cnp.PyArray_ISBEHAVED(target) and cnp.PyArray_ISBEHAVED_RO(source))
    ):
        target[...] = source
        return
    for axis in range(cnp.PyArray_NDIM(target)):
        size = cnp.PyArray_DIM(target, axis)
        to, step = cnp.PyArray_STRIDE(target, axis), cnp.PyArray_STRIDE(source, axis)
        if size == 1:
            continue
        if (
            job.rank
            and job.target_strides[job.rank - 1] == size * to
            and job.source_strides[job.rank - 1] == size * step
        ):
            job.rank -= 1
            size *= job.shape[job.rank]
        job.shape[job.rank] = size
        job.target_strides[job.rank], job.source_strides[job.rank] = to, step
        job.rank += 1
    job.target, job.source = <char *>cnp.PyArray_DATA(target), <char *>cnp.PyArray_DATA(source)
    with nogil:
        parallel_for(copy_part, &job, parts_for(0.08 * job.size * job.itemsize, job.size))


cpdef cnp.ndarray contiguous(cnp.ndarray array):
    """`array`, or a copy in C order if it is in another."""
    if cnp.PyArray_IS_C_CONTIGUOUS(array):
        return array
    copy = np.empty((<object>array).shape, array.dtype)
    copy_into(copy, array)
    return copy


cdef struct Bytes:
    char *data
    ptrdiff_t count


cdef void clear_part(void *shared, Py_ssize_t part, Py_ssize_t parts) noexcept nogil:
    cdef const Bytes *job = <Bytes *>shared
    cdef ptrdiff_t first = share(job.count, part, parts)
    memset(job.data + first, 0, share(job.count, part + 1, parts) - first)


def zeros(shape, dtype):
    """As NumPy's, for a numeric dtype."""
    cdef cnp.ndarray array = np.empty(shape, dtype)
    cdef Bytes job = Bytes(<char *>cnp.PyArray_DATA(array), cnp.PyArray_NBYTES(array))
    if not cnp.PyArray_ISNUMBER(array):
        raise ValueError(f"expected a numeric dtype, but got {array.dtype}")
    if job.count < FEWEST_BYTES:
        clear_part(&job, 0, 1)
        return array
    with nogil:
        parallel_for(clear_part, &job, parts_for(0.04 * job.count, job.count))
    return array
