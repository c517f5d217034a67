# distutils: extra_compile_args = -ftree-vectorize -fno-trapping-math
"""Arithmetic within each sequence of a `[rows, width]` matrix: pools, softmax and windows."""

cimport numpy as cnp
from libc.float cimport DBL_MIN, FLT_MIN
from libc.math cimport INFINITY, exp
from libc.stdint cimport int64_t
from libc.string cimport memcpy, memset

from fluidc._kernels.long_sums cimport LONGEST_RUN, spill, sum_in_runs
from fluidc._kernels.ragged cimport (
    Sequences, as_reals, checked_sequences, first_sequence, real, sequence_of, shaped,
)
from fluidc._kernels.threads cimport interruptible_for, must_stop, parts_for, share

import numpy as np

cnp.import_array()


cdef enum Kind:
    # Threads take whole sequences.
    SUM
    MAX
    MAX_GRAD
    SOFTMAX
    SOFTMAX_GRAD
    # Threads take rows, so that even one long sequence is shared.
    FOLD
    FILTER
    FILTER_GRAD


cdef struct Job:
    Kind kind
    Sequences sequences
    bint is_double
    Py_ssize_t width
    # Tap k of row t's window is row t + start + k * direction.
    Py_ssize_t taps, start, direction
    void *out
    void *x
    void *y
    void *pending
    double *totals  # [parts, taps, width], for FILTER_GRAD


cdef inline void add_row(real *out, const real *x, Py_ssize_t width) noexcept nogil:
    cdef Py_ssize_t j
    for j in range(width):
        out[j] += x[j]


cdef inline void add_product(
    real *out, const real *x, const real *y, Py_ssize_t width
) noexcept nogil:
    cdef Py_ssize_t j
    for j in range(width):
        out[j] += x[j] * y[j]


cdef inline void raise_to(real *out, const real *x, Py_ssize_t width) noexcept nogil:
    cdef Py_ssize_t j
    cdef real value, best
    for j in range(width):
        value, best = x[j], out[j]
        out[j] = value if (value > best) | (value != value) else best


cdef inline void claim_gradient(
    real *d_x, const real *x, const real *top, real *pending, Py_ssize_t width
) noexcept nogil:
    """The first row that holds a column's maximum takes its gradient out of `pending`."""
    cdef Py_ssize_t j
    cdef real left, zero = 0
    cdef bint is_top
    for j in range(width):
        left, is_top = pending[j], (x[j] == top[j]) | (x[j] != x[j])
        d_x[j], pending[j] = left if is_top else zero, zero if is_top else left


cdef void normalize(real *out, const real *x, Py_ssize_t length) noexcept nogil:
    cdef Py_ssize_t t
    cdef double top = -INFINITY, total = 0, probability
    # No probability is less, so its logarithm is finite, and its inverse has room for a factor.
    cdef double least = 1024 * (FLT_MIN if real is float else DBL_MIN)
    for t in range(length):
        top = max(top, x[t])
    for t in range(length):
        out[t] = exp(x[t] - top)
        total += out[t]
    for t in range(length):
        probability = out[t] / total
        out[t] = least if probability < least else probability


cdef void normalize_grad(
    real *d_x, const real *y, const real *d_y, Py_ssize_t length
) noexcept nogil:
    cdef Py_ssize_t t
    cdef double mean = 0
    for t in range(length):
        mean += y[t] * d_y[t]
    for t in range(length):
        d_x[t] = y[t] * (d_y[t] - mean)


cdef void each_sequence(Job *job, real *out, Py_ssize_t first, Py_ssize_t stop) noexcept nogil:
    cdef real *x = <real *>job.x
    cdef real *y = <real *>job.y
    cdef real *pending = <real *>job.pending
    cdef Py_ssize_t i, t, begin, end, n = job.width
    for i in range(first, stop):
        begin, end = job.sequences.offsets[i], job.sequences.offsets[i + 1]
        if job.kind == SOFTMAX:
            normalize(out + begin, x + begin, end - begin)
        elif job.kind == SOFTMAX_GRAD:
            normalize_grad(out + begin, x + begin, y + begin, end - begin)
        elif job.kind == MAX_GRAD:
            for t in range(begin, end):
                claim_gradient(out + t * n, x + t * n, y + i * n, pending + i * n, n)
        elif begin == end:
            memset(out + i * n, 0, n * sizeof(real))
        elif job.kind == SUM and end - begin > LONGEST_RUN:
            sum_in_runs(out + i * n, x + begin * n, NULL, end - begin, n)
        else:
            memcpy(out + i * n, x + begin * n, n * sizeof(real))
            for t in range(begin + 1, end):
                if job.kind == SUM:
                    add_row(out + i * n, x + t * n, n)
                else:
                    raise_to(out + i * n, x + t * n, n)


cdef void each_window(Job *job, real *out, Py_ssize_t part, Py_ssize_t parts) noexcept nogil:
    cdef real *x = <real *>job.x
    cdef real *y = <real *>job.y
    cdef const int64_t *offsets = job.sequences.offsets
    cdef Py_ssize_t rows = offsets[job.sequences.count], n = job.width, t, k, tapped
    cdef Py_ssize_t i = sequence_of(job.sequences, share(rows, part, parts))
    for t in range(share(rows, part, parts), share(rows, part + 1, parts)):
        if t % 256 == 255 and must_stop():
            return
        while offsets[i + 1] <= t:
            i += 1
        if job.kind != FILTER_GRAD:
            memset(out + t * n, 0, n * sizeof(real))
        elif t % LONGEST_RUN == 0:
            spill(job.totals + part * job.taps * n, out + part * job.taps * n, job.taps * n)
        for k in range(job.taps):
            tapped = t + job.start + k * job.direction
            if not offsets[i] <= tapped < offsets[i + 1]:
                continue
            if job.kind == FOLD:
                add_row(out + t * n, x + (tapped * job.taps + k) * n, n)
            elif job.kind == FILTER:
                add_product(out + t * n, x + tapped * n, y + k * n, n)
            else:
                add_product(out + (part * job.taps + k) * n, x + tapped * n, y + t * n, n)


cdef void typed_part(Job *job, real *out, Py_ssize_t part, Py_ssize_t parts) noexcept nogil:
    if job.kind >= FOLD:
        each_window(job, out, part, parts)
    else:
        each_sequence(
            job,
            out,
            first_sequence(job.sequences, part, parts),
            first_sequence(job.sequences, part + 1, parts),
        )


cdef void run_part(void *shared, Py_ssize_t part, Py_ssize_t parts) noexcept nogil:
    cdef Job *job = <Job *>shared
    if job.is_double:
        typed_part(job, <double *>job.out, part, parts)
    else:
        typed_part(job, <float *>job.out, part, parts)


cdef Job job_for(Kind kind, cnp.ndarray x, cnp.ndarray offsets) except *:
    """`x` comes from `as_reals`; its last axis is the width, unless it is the only one."""
    cdef Job job
    cdef int rank = cnp.PyArray_NDIM(x)
    memset(&job, 0, sizeof(job))
    job.kind, job.sequences, job.x = kind, checked_sequences(offsets, len(x)), cnp.PyArray_DATA(x)
    job.is_double = cnp.PyArray_TYPE(x) == cnp.NPY_DOUBLE
    job.width, job.taps = cnp.PyArray_DIM(x, rank - 1) if rank > 1 else 1, 1
    return job


cdef double time_of(Job *job) noexcept:
    return (4 + 0.2 * job.width) * job.sequences.offsets[job.sequences.count] * job.taps


cdef Py_ssize_t parts_of(Job *job) noexcept:
    cdef Py_ssize_t rows = job.sequences.offsets[job.sequences.count]
    return parts_for(time_of(job), rows if job.kind >= FOLD else job.sequences.count)


cdef cnp.ndarray filled(cnp.ndarray out, Job *job, Py_ssize_t parts=0):
    job.out, parts = cnp.PyArray_DATA(out), parts or parts_of(job)
    interruptible_for(run_part, job, parts, time_of(job))
    return out


def pool(cnp.ndarray x not None, cnp.ndarray offsets not None, bint maximum=False):
    """The sum, or the maximum, of each sequence's rows; zeros for an empty one."""
    x = as_reals(x, 2, x)
    cdef Job job = job_for(MAX if maximum else SUM, x, offsets)
    return filled(np.empty((job.sequences.count, job.width), x.dtype), &job)


def max_pool_grad(
    cnp.ndarray x not None, cnp.ndarray offsets not None, cnp.ndarray out not None,
    cnp.ndarray d_out not None,
):
    x = as_reals(x, 2, x)
    cdef Job job = job_for(MAX_GRAD, x, offsets)
    out = shaped(as_reals(out, 2, x), (job.sequences.count, job.width))
    d_out = shaped(as_reals(d_out, 2, x), (job.sequences.count, job.width)).copy()
    job.y, job.pending = cnp.PyArray_DATA(out), cnp.PyArray_DATA(d_out)
    return filled(np.empty((len(x), job.width), x.dtype), &job)


def softmax(cnp.ndarray x not None, cnp.ndarray offsets not None):
    """The softmax of each sequence of a vector."""
    x = as_reals(x, 1, x)
    cdef Job job = job_for(SOFTMAX, x, offsets)
    return filled(np.empty(len(x), x.dtype), &job)


def softmax_grad(
    cnp.ndarray out not None, cnp.ndarray offsets not None, cnp.ndarray d_out not None
):
    out = as_reals(out, 1, out)
    d_out = shaped(as_reals(d_out, 1, out), (len(out),))
    cdef Job job = job_for(SOFTMAX_GRAD, out, offsets)
    job.y = cnp.PyArray_DATA(d_out)
    return filled(np.empty(len(out), out.dtype), &job)


def fold(cnp.ndarray windows not None, cnp.ndarray offsets not None, int start):
    """The transpose of `unfold`: `[rows, taps, width]`, summed onto the rows that were tapped."""
    windows = as_reals(windows, 3, windows)
    cdef Job job = job_for(FOLD, windows, offsets)
    job.taps, job.start, job.direction = cnp.PyArray_DIM(windows, 1), -<Py_ssize_t>start, -1
    return filled(np.empty((len(windows), job.width), windows.dtype), &job)


def filter_rows(
    cnp.ndarray x not None, cnp.ndarray offsets not None, cnp.ndarray weights not None,
    bint backwards=False,
):
    """`out[t] = sum(x[t + k] * weights[k])` within each sequence; `x[t - k]` if `backwards`."""
    x = as_reals(x, 2, x)
    cdef Job job = job_for(FILTER, x, offsets)
    weights = shaped(as_reals(weights, 2, x), (len(weights), job.width))
    job.y, job.taps, job.direction = cnp.PyArray_DATA(weights), len(weights), -1 if backwards else 1
    return filled(np.empty((len(x), job.width), x.dtype), &job)


def filter_weights_grad(
    cnp.ndarray x not None, cnp.ndarray offsets not None, cnp.ndarray d_out not None, int taps
):
    x = as_reals(x, 2, x)
    cdef Job job = job_for(FILTER_GRAD, x, offsets)
    d_out = shaped(as_reals(d_out, 2, x), (len(x), job.width))
    job.y, job.taps, job.direction = cnp.PyArray_DATA(d_out), taps, 1
    cdef Py_ssize_t parts = parts_of(&job)
    cdef cnp.ndarray totals = np.zeros((parts, taps, job.width))
    job.totals = <double *>cnp.PyArray_DATA(totals)
    totals += filled(np.zeros((parts, taps, job.width), x.dtype), &job, parts)
    return totals.sum(0).astype(x.dtype, copy=False)
