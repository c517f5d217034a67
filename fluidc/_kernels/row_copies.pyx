"""Moving rows of any dtype: packing, padding, reversing, repeating and windows."""

cimport numpy as cnp
from libc.stdint cimport int64_t
from libc.string cimport memcpy, memset

from fluidc._kernels.ragged cimport (
    Sequences, as_integers, checked_sequences, integers, sequence_of, shaped,
)
from fluidc._kernels.threads cimport Piece, parallel_for, parts_for, share

import numpy as np

cnp.import_array()


cdef struct Job:
    char *target
    const char *source
    Py_ssize_t row_bytes
    Sequences runs
    # For copy_runs.
    const int64_t *target_starts
    const int64_t *source_starts
    const int64_t *steps
    # For unfold.
    Py_ssize_t window_start, window_length


cdef void copy_part(void *shared, Py_ssize_t part, Py_ssize_t parts) noexcept nogil:
    cdef Job *job = <Job *>shared
    cdef const int64_t *offsets = job.runs.offsets
    cdef Py_ssize_t total = offsets[job.runs.count], size = job.row_bytes, done, count, k
    cdef Py_ssize_t row = share(total, part, parts), stop = share(total, part + 1, parts)
    cdef Py_ssize_t run = sequence_of(job.runs, row), step
    cdef char *target
    cdef const char *source
    while row < stop:
        done, count, step = row - offsets[run], min(offsets[run + 1], stop) - row, job.steps[run]
        if count:
            target = job.target + (job.target_starts[run] + done) * size
            source = job.source + (job.source_starts[run] + done * step) * size
            if step == 1:
                memcpy(target, source, count * size)
            else:
                for k in range(count):
                    memcpy(target + k * size, source + k * step * size, size)
        row, run = row + count, run + 1


cdef void unfold_part(void *shared, Py_ssize_t part, Py_ssize_t parts) noexcept nogil:
    cdef Job *job = <Job *>shared
    cdef const int64_t *offsets = job.runs.offsets
    cdef Py_ssize_t total = offsets[job.runs.count], size = job.row_bytes, row, first, low, high
    cdef Py_ssize_t length = job.window_length, i = sequence_of(job.runs, share(total, part, parts))
    cdef char *window
    for row in range(share(total, part, parts), share(total, part + 1, parts)):
        while offsets[i + 1] <= row:
            i += 1
        window, first = job.target + row * length * size, row + job.window_start
        low = min(max(offsets[i] - first, 0), length)
        high = min(max(offsets[i + 1] - first, 0), length)
        memset(window, 0, low * size)
        if low < high:
            memcpy(window + low * size, job.source + (first + low) * size, (high - low) * size)
        memset(window + high * size, 0, (length - high) * size)


cdef void run_job(Piece task, Job *job, Py_ssize_t bytes_per_row) noexcept:
    cdef Py_ssize_t rows = job.runs.offsets[job.runs.count]
    with nogil:
        parallel_for(task, job, parts_for(rows * (2 + 0.04 * bytes_per_row), rows))


cdef bint stays_within(int64_t start, int64_t step, int64_t length, int64_t rows) noexcept:
    if length <= 0:
        return length == 0
    if not (0 <= start < rows and -rows <= step <= rows):
        return False
    return step == 0 or length - 1 <= (rows - 1 - start if step > 0 else start) // max(step, -step)


def copy_runs(
    cnp.ndarray target not None, target_starts, cnp.ndarray source not None, source_starts,
    lengths, steps=1,
):
    """`target[target_starts[i] + k] = source[source_starts[i] + k * steps[i]]`, `k < lengths[i]`.

    One step may stand for all. The runs must not overlap in `target`, which is returned.
    """
    cdef cnp.ndarray sizes = as_integers(lengths)
    cdef Py_ssize_t i, count = cnp.PyArray_SIZE(sizes), rows = len(target), available = len(source)
    cdef cnp.ndarray into = shaped(as_integers(target_starts), (count,))
    cdef cnp.ndarray out_of = shaped(as_integers(source_starts), (count,))
    cdef cnp.ndarray strides = np.empty(count, np.int64), offsets = np.zeros(count + 1, np.int64)
    cdef Job job
    strides[...] = steps
    if source.dtype != target.dtype or (<object>source).shape[1:] != (<object>target).shape[1:]:
        raise ValueError(
            f"expected rows of {target.dtype}{list((<object>target).shape[1:])}, "
            f"but got {source.dtype}{list((<object>source).shape[1:])}"
        )
    if not cnp.PyArray_ISCARRAY(target):
        raise ValueError("the target must be contiguous and writable")
    job.target_starts, job.source_starts = integers(into), integers(out_of)
    job.steps, job.runs = integers(strides), Sequences(integers(offsets), count)
    for i in range(count):
        if not (
            stays_within(job.target_starts[i], 1, integers(sizes)[i], rows)
            and stays_within(job.source_starts[i], job.steps[i], integers(sizes)[i], available)
        ):
            raise ValueError(f"sequence {i} reaches outside its tensor")
        integers(offsets)[i + 1] = integers(offsets)[i] + integers(sizes)[i]
    if cnp.PyArray_SIZE(target):
        source = cnp.PyArray_GETCONTIGUOUS(source)
        job.target, job.source = cnp.PyArray_BYTES(target), cnp.PyArray_BYTES(source)
        job.row_bytes = cnp.PyArray_NBYTES(target) // rows
        run_job(copy_part, &job, job.row_bytes)
    return target


def unfold(cnp.ndarray x not None, cnp.ndarray offsets not None, int start, int length):
    """`out[t, k] = x[t + start + k]` for `k < length`, and zero outside the sequence of row t."""
    cdef cnp.ndarray out = np.empty((len(x), length, *(<object>x).shape[1:]), x.dtype)
    cdef Job job
    job.runs = checked_sequences(offsets, len(x))
    if cnp.PyArray_SIZE(out):
        x = cnp.PyArray_GETCONTIGUOUS(x)
        job.target, job.source = cnp.PyArray_BYTES(out), cnp.PyArray_BYTES(x)
        job.row_bytes = cnp.PyArray_NBYTES(x) // len(x)
        job.window_start, job.window_length = start, length
        run_job(unfold_part, &job, job.row_bytes * length)
    return out
