"""The row kernels that work along lines, on whole tensors; and sums and extremes over an axis."""

from libc.stddef cimport ptrdiff_t
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from fluidc._kernels.dispatch cimport FC_SCALARS, fc_call, fc_operand, fc_row_kernel, kernels_of
from fluidc._kernels.launch cimport divide, register
from fluidc._kernels.tasks cimport Task, Tensor, is_given, size_of
from fluidc._kernels.threads cimport must_stop, parallel_for, parts_for, share

cdef enum:
    # One long row is reduced in this many blocks first, if it has this many elements.
    BLOCKS = 32
    FEWEST_FOR_BLOCKS = 1 << 15
    # Squares are summed in the tensor's precision over this many elements, and then in double.
    SQUARES_PER_RUN = 4096

cdef double NANOSECONDS_BETWEEN_LOOKS = 1e7


cdef inline fc_row_kernel kernel_of(const Task *task, ptrdiff_t itemsize) noexcept nogil:
    return kernels_of(itemsize).row_kernels[task.integers[0]].run


cdef inline fc_operand operand_of(const Tensor *tensor, ptrdiff_t first_row) noexcept nogil:
    """Axes of size 1 broadcast."""
    cdef fc_operand operand = fc_operand(tensor.data, 0, 0, 0)
    if tensor.shape[0] != 1:
        operand.row = tensor.strides[0]
    if tensor.shape[1] != 1:
        operand.line_stride = tensor.strides[1]
    if tensor.shape[2] != 1:
        operand.step = tensor.strides[2] >> (2 if tensor.itemsize == 4 else 3)
    operand.data += first_row * operand.row
    return operand


cdef int prepare_lines(Task *task) noexcept nogil:
    """(*outputs, *inputs, a limit on the rows or None), each `[rows, lines, cols]`.

    With (the kernel, rows, line_count, cols, the work for an element) and its scalars.
    """
    cdef const int64_t *n = task.integers
    return divide(task, 0.04 * n[4] * n[1] * n[2] * (n[3] + 16), n[1])


cdef int run_lines(Task *task, ptrdiff_t part) noexcept nogil:
    cdef fc_call call
    cdef Tensor *limit = task.tensors + task.tensor_count - 1
    cdef ptrdiff_t k, first, rows = task.integers[1]
    if is_given(limit):
        rows = max(min(rows, (<int64_t *>limit.data)[0]), 0)
    first = share(rows, part, task.parts)
    cdef ptrdiff_t stop = share(rows, part + 1, task.parts)
    cdef ptrdiff_t at_once = <ptrdiff_t>(rows * min(NANOSECONDS_BETWEEN_LOOKS / task.nanoseconds, 1)) + 1
    call.line_count, call.cols = task.integers[2], task.integers[3]
    memcpy(call.scalars, task.numbers, sizeof(call.scalars))
    while first < stop and call.cols:
        call.rows = min(at_once, stop - first)
        for k in range(task.tensor_count - 1):
            call.operands[k] = operand_of(task.tensors + k, first)
        kernel_of(task, task.tensors[0].itemsize)(&call)
        first += call.rows
        if first < stop and must_stop():
            break
    return 0


# The task "reduce" takes (out [rows, 1, cols], x [rows, lines, cols], a limit on the lines or None),
# with the kernels that reduce across lines and along one.

cdef inline bint takes_blocks(const Tensor *x) noexcept nogil:
    return x.shape[0] == 1 and size_of(x) >= FEWEST_FOR_BLOCKS and x.shape[1] >= 4 * BLOCKS


cdef int prepare_reduce(Task *task) noexcept nogil:
    cdef const Tensor *x = task.tensors + 1
    if not takes_blocks(x):
        return divide(task, 0.08 * size_of(x), x.shape[0])
    task.nanoseconds, task.workspace_size = 0.08 * size_of(x), BLOCKS * x.shape[2] * x.itemsize
    task.threads = parts_for(task.nanoseconds, BLOCKS)
    return 0


cdef struct Reduce:
    Tensor out, x, limit


cdef inline ptrdiff_t lines_in_use(const Task *task) noexcept nogil:
    cdef Reduce *tensors = <Reduce *>task.tensors
    if is_given(&tensors.limit):
        return max(min(tensors.x.shape[1], (<int64_t *>tensors.limit.data)[0]), 0)
    return tensors.x.shape[1]


cdef void reduce_rows(
    const Task *task, fc_operand out, fc_operand x, ptrdiff_t rows, ptrdiff_t line_count
) noexcept nogil:
    """Only a sum may be over no lines."""
    cdef Reduce *tensors = <Reduce *>task.tensors
    cdef fc_call call
    cdef ptrdiff_t size = tensors.out.itemsize, kernel = task.integers[0]
    call.rows, call.line_count, call.cols, call.scalars[0] = rows, line_count, tensors.x.shape[2], 1
    if call.cols == 1 and (x.line_stride == size or x.line_stride == 0):
        kernel, call.line_count, call.cols, x.step, x.line_stride = task.integers[1], 1, line_count, x.line_stride != 0, 0
    call.operands[0], call.operands[1] = out, x
    kernels_of(size).row_kernels[kernel].run(&call)


cdef void reduce_blocks(void *shared, Py_ssize_t piece, Py_ssize_t pieces) noexcept nogil:
    cdef const Task *task = <Task *>shared
    cdef Reduce *tensors = <Reduce *>task.tensors
    cdef fc_operand x
    cdef ptrdiff_t block, first, line_count = lines_in_use(task)
    cdef ptrdiff_t row_bytes = tensors.x.shape[2] * tensors.x.itemsize
    for block in range(share(BLOCKS, piece, pieces), share(BLOCKS, piece + 1, pieces)):
        x, first = operand_of(&tensors.x, 0), share(line_count, block, BLOCKS)
        x.data += first * x.line_stride
        reduce_rows(
            task, fc_operand(task.workspace + block * row_bytes, 0, 0, 1), x, 1,
            share(line_count, block + 1, BLOCKS) - first,
        )


cdef int run_reduce(Task *task, ptrdiff_t part) noexcept nogil:
    cdef const Tensor *x = task.tensors + 1
    cdef ptrdiff_t first = share(x.shape[0], part, task.parts)
    cdef ptrdiff_t rows = share(x.shape[0], part + 1, task.parts) - first
    cdef fc_operand out = operand_of(task.tensors, first)
    if takes_blocks(x):
        parallel_for(reduce_blocks, task, task.threads)
        reduce_rows(task, out, fc_operand(task.workspace, 0, x.shape[2] * x.itemsize, 1), 1, BLOCKS)
    else:
        reduce_rows(task, out, operand_of(x, first), rows, lines_in_use(task))
    return 0


cdef inline ptrdiff_t runs_in(const Task *task) noexcept nogil:
    return (size_of(task.tensors + 1) + SQUARES_PER_RUN - 1) // SQUARES_PER_RUN


cdef int prepare_squares(Task *task) noexcept nogil:
    """(a float64, *dense inputs of one size), with a kernel that sums along a line, and its scalars."""
    task.nanoseconds = 0.08 * size_of(task.tensors + 1) * (task.tensor_count - 1)
    task.threads, task.workspace_size = parts_for(task.nanoseconds, runs_in(task)), 8 * runs_in(task)
    return 0


cdef void sum_runs(void *shared, Py_ssize_t piece, Py_ssize_t pieces) noexcept nogil:
    cdef const Task *task = <Task *>shared
    cdef ptrdiff_t run, k, first, size = task.tensors[1].itemsize
    cdef double *sums = <double *>task.workspace
    cdef float narrow
    cdef fc_call call
    memcpy(call.scalars, task.numbers, sizeof(call.scalars))
    for run in range(share(runs_in(task), piece, pieces), share(runs_in(task), piece + 1, pieces)):
        first = run * SQUARES_PER_RUN
        call.rows, call.line_count = 1, 1
        call.cols = min(size_of(task.tensors + 1) - first, <ptrdiff_t>SQUARES_PER_RUN)
        call.operands[0] = fc_operand(<char *>(sums + run), 0, 0, 1)
        if size == 4:
            call.operands[0].data = <char *>&narrow
        for k in range(1, task.tensor_count):
            call.operands[k] = fc_operand(task.tensors[k].data + first * size, 0, 0, 1)
        kernel_of(task, size)(&call)
        if size == 4:
            sums[run] = narrow


cdef int run_squares(Task *task, ptrdiff_t part) noexcept nogil:
    cdef double total = 0
    cdef ptrdiff_t run
    parallel_for(sum_runs, task, task.threads)
    for run in range(runs_in(task)):
        total += (<double *>task.workspace)[run]
    (<double *>task.tensors[0].data)[0] = total
    return 0


register("lines", prepare_lines, run_lines)
register("reduce", prepare_reduce, run_reduce)
register("sum_squares", prepare_squares, run_squares)
