# distutils: extra_compile_args = -ftree-vectorize -fno-trapping-math
"""Arithmetic over each whole sequence of a dense `[rows, width]` matrix: pools and softmax."""

from libc.float cimport DBL_MIN, FLT_MIN
from libc.math cimport INFINITY, exp, sqrt
from libc.stddef cimport ptrdiff_t
from libc.string cimport memcpy

from fluidc._kernels.dispatch cimport fc_call, fc_operand, kernels_of, row_kernel_index
from fluidc._kernels.launch cimport register
from fluidc._kernels.ragged cimport (
    Sequences, divide_unevenly, first_sequence, length_of, memory_of, real, reserve_for_each_part,
    sequences_in,
)
from fluidc._kernels.tasks cimport Task, Tensor, is_given
from fluidc._kernels.threads cimport share

cpdef enum:
    # What "pool_sequences" gives. SQRT is the sum over the square root of the length.
    SUM
    AVERAGE
    SQRT
    MAX

cdef enum:
    # Columns are cut at multiples of this, so that threads share few cache lines.
    GRAIN = 32

cdef Py_ssize_t sum_across = row_kernel_index("sum_lines"), sum_along = row_kernel_index("sum_cols")


# The tensors of "pool_sequences". Its integer is the kind, and its number what an empty sequence gives.
cdef struct Pool:
    Tensor out, x, offsets

# The tensors of "sequence_max_grad".
cdef struct MaxGrad:
    Tensor d_x, x, offsets, out, d_out

# The tensors of "sequence_softmax", which are vectors. With `d_y`, it gives the gradient, and `x` is
# the softmax.
cdef struct Softmax:
    Tensor out, x, offsets, d_y

# What one part works on.
cdef struct Tile:
    ptrdiff_t first, stop, left, columns


cdef inline ptrdiff_t grains_of(const Tensor *x) noexcept nogil:
    return max((x.shape[1] + GRAIN - 1) // GRAIN, 1)


cdef void divide_into_tiles(Task *task, const Tensor *x, const Tensor *offsets) noexcept nogil:
    """With fewer sequences than parts, each sequence's columns are shared out."""
    cdef ptrdiff_t count = offsets.shape[0] - 1
    divide_unevenly(task, (4 + 0.2 * x.shape[1]) * x.shape[0], count * grains_of(x))
    if task.parts > count > 0:
        task.parts -= task.parts % count


cdef Tile tile_of(const Task *task, ptrdiff_t part, const Tensor *x, Sequences sequences) noexcept nogil:
    cdef ptrdiff_t groups = max(min(task.parts, sequences.count), 1), strips = task.parts // groups
    cdef ptrdiff_t left = share(grains_of(x), part % strips, strips) * GRAIN
    cdef ptrdiff_t right = min(share(grains_of(x), part % strips + 1, strips) * GRAIN, x.shape[1])
    return Tile(
        first_sequence(sequences, part // strips, groups),
        first_sequence(sequences, part // strips + 1, groups), left, right - left,
    )


cdef inline void raise_to(real *out, const real *x, ptrdiff_t width) noexcept nogil:
    cdef ptrdiff_t j
    cdef real value, best
    for j in range(width):
        value, best = x[j], out[j]
        out[j] = value if (value > best) | (value != value) else best


cdef inline void claim_gradient(
    real *d_x, const real *x, const real *top, real *pending, ptrdiff_t width
) noexcept nogil:
    """The first row that holds a column's maximum takes its gradient out of `pending`."""
    cdef ptrdiff_t j
    cdef real left, zero = 0
    cdef bint is_top
    for j in range(width):
        left, is_top = pending[j], (x[j] == top[j]) | (x[j] != x[j])
        d_x[j], pending[j] = left if is_top else zero, zero if is_top else left


cdef void add_up(real *out, real *x, ptrdiff_t rows, ptrdiff_t width, ptrdiff_t columns) noexcept nogil:
    cdef fc_call call
    call.rows, call.line_count, call.cols, call.scalars[0] = 1, rows, columns, 1
    if width == 1:
        call.line_count, call.cols = 1, rows
    call.operands[0] = fc_operand(<char *>out, 0, 0, 1)
    call.operands[1] = fc_operand(<char *>x, 0, width * sizeof(real), 1)
    kernels_of(sizeof(real)).row_kernels[sum_along if width == 1 else sum_across].run(&call)


cdef void pool_tile(real *pooled, const Task *task, ptrdiff_t part) noexcept nogil:
    cdef const Pool *pool = <Pool *>task.tensors
    cdef Sequences sequences = sequences_in(&pool.offsets)
    cdef Tile tile = tile_of(task, part, &pool.x, sequences)
    cdef ptrdiff_t i, j, t, length, width = pool.x.shape[1], kind = task.integers[0]
    cdef real divisor
    cdef real *out
    cdef real *x
    for i in range(tile.first, tile.stop):
        out, length = pooled + i * width + tile.left, length_of(sequences, i)
        x = <real *>pool.x.data + sequences.offsets[i] * width + tile.left
        if length == 0:
            for j in range(tile.columns):
                out[j] = task.numbers[0]
        elif kind == MAX:
            memcpy(out, x, tile.columns * sizeof(real))
            for t in range(1, length):
                raise_to(out, x + t * width, tile.columns)
        else:
            add_up(out, x, length, width, tile.columns)
            if kind != SUM:
                divisor = sqrt(length) if kind == SQRT else length
                for j in range(tile.columns):
                    out[j] /= divisor


cdef int prepare_pool(Task *task) noexcept nogil:
    cdef const Pool *pool = <Pool *>task.tensors
    divide_into_tiles(task, &pool.x, &pool.offsets)
    return 0


cdef int run_pool(Task *task, ptrdiff_t part) noexcept nogil:
    cdef const Tensor *out = task.tensors
    if out.itemsize == 8:
        pool_tile(<double *>out.data, task, part)
    else:
        pool_tile(<float *>out.data, task, part)
    return 0


cdef void max_grad_tile(real *d_x, const Task *task, ptrdiff_t part) noexcept nogil:
    cdef const MaxGrad *grad = <MaxGrad *>task.tensors
    cdef Sequences sequences = sequences_in(&grad.offsets)
    cdef Tile tile = tile_of(task, part, &grad.x, sequences)
    cdef ptrdiff_t i, t, place, width = grad.x.shape[1]
    cdef real *pending = <real *>memory_of(task, part)
    cdef real *top
    for i in range(tile.first, tile.stop):
        memcpy(pending, <real *>grad.d_out.data + i * width + tile.left, tile.columns * sizeof(real))
        top = <real *>grad.out.data + i * width + tile.left
        for t in range(sequences.offsets[i], sequences.offsets[i + 1]):
            place = t * width + tile.left
            claim_gradient(d_x + place, <real *>grad.x.data + place, top, pending, tile.columns)


cdef int prepare_max_grad(Task *task) noexcept nogil:
    cdef const MaxGrad *grad = <MaxGrad *>task.tensors
    divide_into_tiles(task, &grad.x, &grad.offsets)
    return reserve_for_each_part(task, (grad.x.shape[1] + 1.0) * grad.x.itemsize)


cdef int run_max_grad(Task *task, ptrdiff_t part) noexcept nogil:
    cdef const Tensor *d_x = task.tensors
    if d_x.itemsize == 8:
        max_grad_tile(<double *>d_x.data, task, part)
    else:
        max_grad_tile(<float *>d_x.data, task, part)
    return 0


cdef void normalize(real *out, const real *x, ptrdiff_t length) noexcept nogil:
    cdef ptrdiff_t t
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
    real *d_x, const real *y, const real *d_y, ptrdiff_t length
) noexcept nogil:
    cdef ptrdiff_t t
    cdef double mean = 0
    for t in range(length):
        mean += y[t] * d_y[t]
    for t in range(length):
        d_x[t] = y[t] * (d_y[t] - mean)


cdef void normalize_part(real *out, const Task *task, ptrdiff_t part) noexcept nogil:
    cdef const Softmax *softmax = <Softmax *>task.tensors
    cdef Sequences sequences = sequences_in(&softmax.offsets)
    cdef real *x = <real *>softmax.x.data
    cdef ptrdiff_t i, begin
    for i in range(first_sequence(sequences, part, task.parts), first_sequence(sequences, part + 1, task.parts)):
        begin = sequences.offsets[i]
        if is_given(&softmax.d_y):
            normalize_grad(out + begin, x + begin, <real *>softmax.d_y.data + begin, length_of(sequences, i))
        else:
            normalize(out + begin, x + begin, length_of(sequences, i))


cdef int prepare_softmax(Task *task) noexcept nogil:
    cdef const Softmax *softmax = <Softmax *>task.tensors
    cdef double each = 2 if is_given(&softmax.d_y) else 8
    divide_unevenly(task, each * softmax.x.shape[0], softmax.offsets.shape[0] - 1)
    return 0


cdef int run_softmax(Task *task, ptrdiff_t part) noexcept nogil:
    cdef const Tensor *out = task.tensors
    if out.itemsize == 8:
        normalize_part(<double *>out.data, task, part)
    else:
        normalize_part(<float *>out.data, task, part)
    return 0


register("pool_sequences", prepare_pool, run_pool)
register("sequence_max_grad", prepare_max_grad, run_max_grad)
register("sequence_softmax", prepare_softmax, run_softmax)
