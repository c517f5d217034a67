# distutils: extra_compile_args = -ftree-vectorize -O3
"""Element-wise work on tensors of any strides and types: copies, casts, and the row kernels."""

cimport numpy as cnp
from libc.stddef cimport ptrdiff_t
from libc.string cimport memmove
from libc.stdint cimport int64_t

from fluidc._kernels.dispatch cimport FC_SCALARS, fc_call, fc_operand, kernels_of
from fluidc._kernels.launch cimport divide, job_for, register
from fluidc._kernels.tasks cimport Task, Tensor, size_of
from fluidc._kernels.threads cimport share

cdef extern from "conversions.h" nogil:
    enum:
        FC_BOOL, FC_UINT8, FC_INT8, FC_INT16, FC_INT32, FC_INT64, FC_FLOAT32, FC_FLOAT64

    ctypedef struct Block "fc_block":
        char *data
        ptrdiff_t row, col
        int type, itemsize

    const char *fc_integer_names[]
    void fc_convert_block(Block to, Block source, ptrdiff_t rows, ptrdiff_t cols)
    bint fc_compute_integers(
        int operation, int64_t *out, const int64_t *x, const int64_t *y, const int64_t *z,
        ptrdiff_t count,
    )

cpdef enum:
    MOST_AXES = 64
    # What a task computes in.
    ONLY_COPIES = 0
    IN_INTEGERS = 1
    IN_FLOAT32 = 4
    IN_FLOAT64 = 8

cdef enum:
    MOST_OPERANDS = 4
    # An operand of another type or stride is copied, this many elements at a time.
    STAGED = 1024
    SHORT_COPY = 4096
    # One long line is cut at multiples of this, so that threads do not share a cache line.
    GRAIN = 64

# The number of each operation on integers, by its name.
INTEGER_KERNELS = {}
while fc_integer_names[len(INTEGER_KERNELS)]:
    _number = len(INTEGER_KERNELS)
    INTEGER_KERNELS[fc_integer_names[_number].decode()] = _number


cdef struct Axis:
    ptrdiff_t size
    ptrdiff_t strides[MOST_OPERANDS]

# The axes are in the output's order in memory, and those that all step through alike are merged.
cdef struct Job:
    # If it is a short copy of bytes that lie together, their number.
    ptrdiff_t plain_bytes
    int rank, cut_axis
    bint is_direct
    ptrdiff_t block_cols
    Axis axes[1]


cdef inline int type_of(const Tensor *tensor) noexcept nogil:
    """Any other type can only be copied as it is."""
    if tensor.type == cnp.NPY_FLOAT32 or tensor.type == cnp.NPY_FLOAT64:
        return FC_FLOAT32 if tensor.itemsize == 4 else FC_FLOAT64
    if tensor.itemsize == 1:
        return FC_BOOL if tensor.type == cnp.NPY_BOOL else FC_UINT8 if tensor.type == cnp.NPY_UINT8 else FC_INT8
    return FC_INT16 if tensor.itemsize == 2 else FC_INT32 if tensor.itemsize == 4 else FC_INT64


cdef inline int working_type(int64_t mode) noexcept nogil:
    return FC_INT64 if mode == IN_INTEGERS else FC_FLOAT32 if mode == IN_FLOAT32 else FC_FLOAT64


cdef inline ptrdiff_t magnitude(ptrdiff_t stride) noexcept nogil:
    return -stride if stride < 0 else stride


cdef void order_axes(Job *job, const Task *task) noexcept nogil:
    cdef Axis new
    cdef Axis *axes = job.axes
    cdef int axis, k, place, count = 0
    cdef bint merges
    for axis in range(task.tensors[0].rank):
        new.size, place = task.tensors[0].shape[axis], count
        if new.size == 1:
            continue
        for k in range(MOST_OPERANDS):
            new.strides[k] = task.tensors[k].strides[axis] if k < task.tensor_count else 0
        while place and magnitude(axes[place - 1].strides[0]) < magnitude(new.strides[0]):
            axes[place] = axes[place - 1]
            place -= 1
        axes[place] = new
        count += 1
    job.rank = 0
    for axis in range(count):
        new, merges = axes[axis], job.rank > 0
        for k in range(MOST_OPERANDS):
            merges = merges and axes[job.rank - 1].strides[k] == new.size * new.strides[k]
        if merges:
            job.rank -= 1
            new.size *= axes[job.rank].size
        axes[job.rank] = new
        job.rank += 1
    while job.rank < 2:
        axes[1] = axes[0]
        axes[0].size = 1
        for k in range(MOST_OPERANDS):
            axes[0].strides[k] = 0
        job.rank += 1


cdef void move_axis(Job *job, int axis, int place) noexcept nogil:
    cdef Axis moved = job.axes[axis]
    while axis < place:
        job.axes[axis] = job.axes[axis + 1]
        axis += 1
    job.axes[place] = moved


cdef inline bint is_direct(const Tensor *tensor, ptrdiff_t stride, bint is_output, int64_t mode) noexcept nogil:
    """Whether a row kernel can take it as it is."""
    if mode == IN_INTEGERS or type_of(tensor) != working_type(mode):
        return False
    return stride == tensor.itemsize or (stride == 0 and not is_output)


cdef int prepare_elementwise(Task *task) noexcept nogil:
    """(out, *inputs), all of one shape; with (what it computes in, the kernel) and its scalars."""
    cdef Job *job = <Job *>job_for(task, sizeof(Job) + (task.tensors[0].rank + 2) * sizeof(Axis))
    cdef int64_t mode = task.integers[0]
    cdef int axis, k, last, nearest
    if job == NULL:
        return 1
    order_axes(job, task)
    last, job.block_cols, job.is_direct = job.rank - 1, STAGED, True
    # A very short line is better crossed than followed.
    if job.axes[last].size < 4 < job.axes[last - 1].size:
        move_axis(job, last - 1, last)
    nearest = last
    for axis in range(last):
        if 0 < magnitude(job.axes[axis].strides[1]) < magnitude(job.axes[nearest].strides[1]):
            nearest = axis
    # A transposed input is read in blocks that use its cache lines whole.
    if nearest != last and magnitude(job.axes[last].strides[1]) > 64:
        move_axis(job, nearest, last - 1)
        job.block_cols = 32
    for k in range(task.tensor_count):
        if mode == ONLY_COPIES:
            job.is_direct = job.block_cols == STAGED
        elif not is_direct(task.tensors + k, job.axes[last].strides[k], k == 0, mode):
            job.is_direct = False
    job.plain_bytes = 0
    if mode == ONLY_COPIES and type_of(task.tensors) == type_of(task.tensors + 1):
        if 0 < job.axes[last].size == size_of(task.tensors) < SHORT_COPY and task.tensors.itemsize == task.tensors[1].itemsize:
            if job.axes[last].strides[0] == job.axes[last].strides[1] == task.tensors.itemsize:
                job.plain_bytes = job.axes[last].size * task.tensors.itemsize
                return 0
    job.cut_axis = 0
    for axis in range(job.rank):
        if job.axes[job.cut_axis].size < min(job.axes[axis].size, 256):
            job.cut_axis = axis
    cdef double each = 0.05 if job.is_direct else 0.4
    cdef ptrdiff_t most = job.axes[job.cut_axis].size // (GRAIN if job.cut_axis == last else 1)
    return divide(task, each * task.tensor_count * size_of(task.tensors), most)


cdef void call_row_kernel(const Task *task, const Block *blocks, ptrdiff_t rows, ptrdiff_t cols) noexcept nogil:
    cdef fc_call call
    cdef int k
    call.rows, call.line_count, call.cols = rows, 1, cols
    for k in range(FC_SCALARS):
        call.scalars[k] = task.numbers[k]
    for k in range(task.tensor_count):
        call.operands[k] = fc_operand(blocks[k].data, blocks[k].row, 0, blocks[k].col != 0)
    kernels_of(task.integers[0]).row_kernels[task.integers[1]].run(&call)


cdef bint compute_staged(const Task *task, const Block *given, ptrdiff_t rows, ptrdiff_t cols) noexcept nogil:
    """Returns whether it has divided an integer by zero."""
    cdef int64_t stages[MOST_OPERANDS][STAGED]
    cdef Block blocks[MOST_OPERANDS]
    cdef int64_t mode = task.integers[0]
    cdef int k, last = task.tensor_count - 1, size = 4 if mode == IN_FLOAT32 else 8
    cdef bint has_failed = False
    for k in range(task.tensor_count):
        blocks[k] = given[k]
        if not is_direct(task.tensors + k, given[k].col, k == 0, mode):
            blocks[k] = Block(<char *>stages[k], cols * size, size, working_type(mode), size)
            if k:
                fc_convert_block(blocks[k], given[k], rows, cols)
    if mode == IN_INTEGERS:
        has_failed = fc_compute_integers(
            task.integers[1], stages[0], stages[1], stages[min(2, last)], stages[last], rows * cols
        )
    else:
        call_row_kernel(task, blocks, rows, cols)
    if blocks[0].data != given[0].data:
        fc_convert_block(given[0], blocks[0], rows, cols)
    return has_failed


cdef bint compute_plane(const Task *task, const Block *whole, ptrdiff_t rows, ptrdiff_t cols) noexcept nogil:
    cdef const Job *job = <Job *>task.job
    cdef Block blocks[MOST_OPERANDS]
    cdef ptrdiff_t width = cols if job.is_direct else min(cols, job.block_cols)
    cdef ptrdiff_t height = rows if job.is_direct else STAGED // width, top = 0, left
    cdef int k
    while top < rows:
        left = 0
        while left < cols:
            for k in range(task.tensor_count):
                blocks[k] = whole[k]
                blocks[k].data += top * whole[k].row + left * whole[k].col
            if task.integers[0] == ONLY_COPIES:
                fc_convert_block(blocks[0], blocks[1], min(height, rows - top), min(width, cols - left))
            elif job.is_direct:
                call_row_kernel(task, blocks, rows, cols)
            elif compute_staged(task, blocks, min(height, rows - top), min(width, cols - left)):
                return True
            left += width
        top += height
    return False


cdef int run_elementwise(Task *task, ptrdiff_t part) noexcept nogil:
    cdef Job *job = <Job *>task.job
    if job.plain_bytes:
        memmove(task.tensors[0].data, task.tensors[1].data, job.plain_bytes)
        return 0
    cdef const Axis *axes = job.axes
    cdef ptrdiff_t sizes[<int>MOST_AXES]
    cdef ptrdiff_t index[<int>MOST_AXES]
    cdef Block blocks[MOST_OPERANDS]
    cdef int axis, k, last = job.rank - 1, cut = job.cut_axis
    cdef ptrdiff_t grain = GRAIN if cut == last else 1, grains = (axes[cut].size + grain - 1) // grain
    cdef ptrdiff_t first = share(grains, part, task.parts) * grain
    for axis in range(job.rank):
        sizes[axis], index[axis] = axes[axis].size, 0
        if not sizes[axis]:
            return 0
    sizes[cut] = min(share(grains, part + 1, task.parts) * grain, axes[cut].size) - first
    for k in range(task.tensor_count):
        blocks[k] = Block(
            task.tensors[k].data + first * axes[cut].strides[k], axes[last - 1].strides[k],
            axes[last].strides[k], type_of(task.tensors + k), task.tensors[k].itemsize,
        )
    while not compute_plane(task, blocks, sizes[last - 1], sizes[last]):
        # Go to the next plane, carrying as an odometer does.
        axis = last - 2
        while axis >= 0 and index[axis] + 1 == sizes[axis]:
            for k in range(task.tensor_count):
                blocks[k].data -= index[axis] * axes[axis].strides[k]
            index[axis] = 0
            axis -= 1
        if axis < 0:
            return 0
        index[axis] += 1
        for k in range(task.tensor_count):
            blocks[k].data += axes[axis].strides[k]
    return 1


cdef int prepare_small(Task *task) noexcept nogil:
    task.nanoseconds = size_of(task.tensors)
    return 0


cdef int run_check_range(Task *task, ptrdiff_t part) noexcept nogil:
    """Refuses dense int64 outside [low, high], but for one `special` value, which it replaces.

    (the integers), with (low, high, special, its replacement).
    """
    cdef int64_t *values = <int64_t *>task.tensors[0].data
    cdef int64_t low = task.integers[0], high = task.integers[1], special = task.integers[2]
    cdef ptrdiff_t i
    for i in range(size_of(task.tensors)):
        if values[i] == special:
            values[i] = task.integers[3]
        elif not low <= values[i] <= high:
            return 1
    return 0


cdef int run_positions(Task *task, ptrdiff_t part) noexcept nogil:
    """Fills dense int64 with 0, 1, 2 and so on."""
    cdef ptrdiff_t i
    for i in range(size_of(task.tensors)):
        (<int64_t *>task.tensors[0].data)[i] = i
    return 0


cdef int run_write_sizes(Task *task, ptrdiff_t part) noexcept nogil:
    """Fills dense int64 with the task's integers."""
    cdef ptrdiff_t i
    for i in range(size_of(task.tensors)):
        (<int64_t *>task.tensors[0].data)[i] = task.integers[i]
    return 0


register("elementwise", prepare_elementwise, run_elementwise)
register("check_range", prepare_small, run_check_range)
register("positions", prepare_small, run_positions)
register("write_sizes", prepare_small, run_write_sizes)
