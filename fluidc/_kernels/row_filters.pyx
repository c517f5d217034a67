# distutils: extra_compile_args = -ftree-vectorize -fno-trapping-math
"""Sums over a window of rows, within each sequence of a dense `[rows, width]` matrix.

Parts take rows, so that even one long sequence is shared.
"""

from libc.stddef cimport ptrdiff_t
from libc.stdint cimport int64_t
from libc.string cimport memset

from fluidc._kernels.launch cimport divide, register
from fluidc._kernels.long_sums cimport LONGEST_RUN, spill
from fluidc._kernels.ragged cimport (
    Sequences, memory_of, real, reserve_for_each_part, sequence_of, sequences_in,
)
from fluidc._kernels.tasks cimport Task, Tensor, is_given
from fluidc._kernels.threads cimport must_stop, share


# The integers of both tasks. Tap k of row t is row `t + start + k * direction`.
cdef struct Window:
    int64_t taps, start, direction

# The tensors of "filter_rows". The weights are [taps, width]. If they are None, `x` is
# [rows, taps, width], and has a row of its own for each tap.
cdef struct Filter:
    Tensor out, x, offsets, weights

# The tensors of "filter_weights_grad". The totals are float64 [parts, taps, width].
cdef struct WeightsGrad:
    Tensor totals, x, offsets, d_out


cdef inline void add_row(real *out, const real *x, ptrdiff_t width) noexcept nogil:
    cdef ptrdiff_t j
    for j in range(width):
        out[j] += x[j]


cdef inline void add_product(
    real *out, const real *x, const real *y, ptrdiff_t width
) noexcept nogil:
    cdef ptrdiff_t j
    for j in range(width):
        out[j] += x[j] * y[j]


cdef inline double time_for(const Task *task) noexcept nogil:
    cdef const Tensor *x = task.tensors + 1
    return (4 + 0.2 * x.shape[x.rank - 1]) * x.shape[0] * (<Window *>task.integers).taps


cdef void filter_part(real *out, const Task *task, ptrdiff_t part) noexcept nogil:
    cdef const Filter *filter = <Filter *>task.tensors
    cdef Window window = (<Window *>task.integers)[0]
    cdef Sequences sequences = sequences_in(&filter.offsets)
    cdef real *x = <real *>filter.x.data
    cdef real *weights = <real *>filter.weights.data
    cdef ptrdiff_t t, k, tapped, rows = filter.out.shape[0], width = filter.out.shape[1]
    cdef ptrdiff_t i = sequence_of(sequences, share(rows, part, task.parts))
    for t in range(share(rows, part, task.parts), share(rows, part + 1, task.parts)):
        if t % 256 == 255 and must_stop():
            return
        while sequences.offsets[i + 1] <= t:
            i += 1
        memset(out + t * width, 0, width * sizeof(real))
        for k in range(window.taps):
            tapped = t + window.start + k * window.direction
            if not sequences.offsets[i] <= tapped < sequences.offsets[i + 1]:
                continue
            if is_given(&filter.weights):
                add_product(out + t * width, x + tapped * width, weights + k * width, width)
            else:
                add_row(out + t * width, x + (tapped * window.taps + k) * width, width)


cdef int prepare_filter(Task *task) noexcept nogil:
    return divide(task, time_for(task), task.tensors[0].shape[0])


cdef int run_filter(Task *task, ptrdiff_t part) noexcept nogil:
    cdef const Tensor *out = task.tensors
    if out.itemsize == 8:
        filter_part(<double *>out.data, task, part)
    else:
        filter_part(<float *>out.data, task, part)
    return 0


cdef void weights_grad_part(real *run, const Task *task, ptrdiff_t part) noexcept nogil:
    """`run` has the sums of the latest rows, in the tensors' own precision."""
    cdef const WeightsGrad *grad = <WeightsGrad *>task.tensors
    cdef Window window = (<Window *>task.integers)[0]
    cdef Sequences sequences = sequences_in(&grad.offsets)
    cdef ptrdiff_t t, k, tapped, rows = grad.x.shape[0], width = grad.x.shape[1], size = window.taps * width
    cdef ptrdiff_t i = sequence_of(sequences, share(rows, part, task.parts))
    cdef double *totals = <double *>grad.totals.data + part * size
    cdef real *x = <real *>grad.x.data
    cdef real *d_out = <real *>grad.d_out.data
    memset(totals, 0, size * sizeof(double))
    memset(run, 0, size * sizeof(real))
    for t in range(share(rows, part, task.parts), share(rows, part + 1, task.parts)):
        if t % LONGEST_RUN == LONGEST_RUN - 1:
            if must_stop():
                return
            spill(totals, run, size)
        while sequences.offsets[i + 1] <= t:
            i += 1
        for k in range(window.taps):
            tapped = t + window.start + k * window.direction
            if sequences.offsets[i] <= tapped < sequences.offsets[i + 1]:
                add_product(run + k * width, x + tapped * width, d_out + t * width, width)
    spill(totals, run, size)


cdef int prepare_weights_grad(Task *task) noexcept nogil:
    cdef const WeightsGrad *grad = <WeightsGrad *>task.tensors
    task.nanoseconds, task.parts = time_for(task), grad.totals.shape[0]
    return reserve_for_each_part(task, (<double>grad.totals.shape[1] * grad.x.shape[1] + 1) * grad.x.itemsize)


cdef int run_weights_grad(Task *task, ptrdiff_t part) noexcept nogil:
    if (<WeightsGrad *>task.tensors).x.itemsize == 8:
        weights_grad_part(<double *>memory_of(task, part), task, part)
    else:
        weights_grad_part(<float *>memory_of(task, part), task, part)
    return 0


register("filter_rows", prepare_filter, run_filter)
register("filter_weights_grad", prepare_weights_grad, run_weights_grad)
