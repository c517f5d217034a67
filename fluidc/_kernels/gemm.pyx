"""Matrix products in any format, and how they are cut up for threads."""

from libc.stdint cimport int64_t
from libc.stdlib cimport calloc, free

from fluidc._kernels.dispatch cimport fc_call, fc_operand, kernels_of, row_kernel_index
from fluidc._kernels.formats cimport format_for
from fluidc._kernels.launch cimport job_for, register
from fluidc._kernels.tasks cimport MOST_PARTS, Task, Tensor, is_given, step_of
from fluidc._kernels.threads cimport (
    helpers_at_hand, must_stop, parallel_for, parts_for, share, thread_scratch,
)

cpdef enum:
    # How many products can share one right side.
    MOST_SHARED = 8
    # What a limit that only the run knows applies to.
    LIMITS_ROWS = 0
    LIMITS_DEPTH = 1

cdef enum:
    # A product adds its terms in its own precision. One that is deeper than this, such as a weight's
    # gradient in a long loop, would lose the late ones, so its slices are added up in float64.
    DEEPEST_SUM = 1 << 16
    SLICE_OF_A_SUM = 1 << 12
    # A long product is done in blocks of at least this many rows, so that Ctrl-C can stop it.
    FEWEST_BLOCK_ROWS = 768

cdef double LONGEST_BLOCK = 2e8
cdef Py_ssize_t scale_kernel = row_kernel_index("scale")


# Products that have the same b. Their results are cut into a grid of cells.
cdef struct Job:
    fc_product *products
    ptrdiff_t count
    Factor b
    ptrdiff_t cells, cells_across


cdef inline ptrdiff_t count_of(ptrdiff_t total, ptrdiff_t size) noexcept nogil:
    return (total + size - 1) // size


cdef inline double time_for(ptrdiff_t m, const Factor *b) noexcept nogil:
    """Rough nanoseconds on one core."""
    return <double>b.n * b.k * (m * b.format.multiply_add_time + b.format.weight_time)


cdef void cut(Job *job, ptrdiff_t m, Py_ssize_t most) noexcept nogil:
    """Choose the grid of up to `most` cells whose largest cell is cheapest.

    If b is not packed, each cell packs its own operands, which is a cost of its rows and columns.
    """
    cdef const fc_format *format = job.b.format
    cdef ptrdiff_t n = job.b.n, panels = count_of(n, format.panel), across, down
    cdef ptrdiff_t tiles = max(count_of(m, format.tile_rows), 1)
    cdef double cost, best = -1, row_cost = format.row_cost + (0 if job.b.is_packed else 12)
    job.cells = job.cells_across = 1
    for across in range(min(most, panels) if most > 1 else 0, 0, -1):
        down = min(most // across, tiles)
        cost = count_of(tiles, down) * format.tile_rows + 12.0
        cost *= min(count_of(panels, across) * format.panel, n) + row_cost
        if best < 0 or cost < best:
            best, job.cells, job.cells_across = cost, across * down, across


cdef void cut_finer(Job *job, ptrdiff_t m) noexcept nogil:
    """Threads start at different times. With more cells than threads, an earlier one takes more."""
    cdef ptrdiff_t times, cells, panels = count_of(job.b.n, job.b.format.panel)
    # How many rows or columns repay packing the other side once more.
    cdef ptrdiff_t fewest_rows = 96 if job.b.is_packed else 432
    cdef ptrdiff_t fewest_columns = <ptrdiff_t>(8 * job.b.format.row_cost) if job.b.is_packed else 512
    for times in range(4 if job.cells > 1 else 0, 1, -1):
        cells = job.cells * times
        if time_for(m, &job.b) < 50e3 * cells or cells > MOST_PARTS:
            continue
        if job.cells == job.cells_across and job.b.n > fewest_columns * cells and (
            panels % cells == 0 or panels > 8 * cells
        ):
            job.cells = job.cells_across = cells
            return
        if job.cells > job.cells_across and m * job.cells_across >= fewest_rows * cells:
            job.cells = cells
            return


cdef fc_product cell_of(const Job *job, fc_product p, Py_ssize_t cell) noexcept nogil:
    cdef const fc_format *format = job.b.format
    cdef ptrdiff_t size = format.itemsize, across = job.cells_across, down = job.cells // across
    cdef ptrdiff_t tiles = count_of(p.m, format.tile_rows), panels = count_of(p.n, format.panel)
    cdef ptrdiff_t top = share(tiles, cell // across, down) * format.tile_rows
    cdef ptrdiff_t left = share(panels, cell % across, across) * format.panel
    p.m = min(share(tiles, cell // across + 1, down) * format.tile_rows, p.m) - top
    p.n = min(share(panels, cell % across + 1, across) * format.panel, p.n) - left
    p.a += top * p.a_row * size
    p.c += (top * p.c_row + left) * size
    if p.addend:
        p.addend += (top * p.addend_row + left) * size
    p.b += left * (format.column_bytes(p.k) if job.b.is_packed else job.b.col * size)
    p.upcoming = NULL
    return p


cdef inline void multiply_block(fc_product *products, ptrdiff_t count, const Factor *b) noexcept nogil:
    cdef ptrdiff_t i
    if not b.is_packed:
        b.format.multiply_unpacked(products, count, b.row, b.col, thread_scratch(), must_stop)
        return
    for i in range(count):
        if products[i].m > 0:
            b.format.multiply(products + i)


cdef void multiply_in_blocks(const fc_product *p, const Factor *b) noexcept nogil:
    cdef fc_product block = p[0]
    cdef ptrdiff_t i, top, size = b.format.itemsize
    cdef ptrdiff_t blocks = max(<ptrdiff_t>min(time_for(p.m, b) / LONGEST_BLOCK, p.m // FEWEST_BLOCK_ROWS), 1)
    for i in range(blocks):
        if must_stop():
            return
        top = share(p.m, i, blocks)
        block.m = share(p.m, i + 1, blocks) - top
        block.a, block.c = p.a + top * p.a_row * size, p.c + top * p.c_row * size
        if p.addend:
            block.addend = p.addend + top * p.addend_row * size
        multiply_block(&block, 1, b)


cdef void multiply_in_slices(const fc_product *p, const Factor *b) noexcept nogil:
    """For float32, and a b that is not packed."""
    cdef double *totals = <double *>calloc(p.m * p.n + 1, sizeof(double) + sizeof(float))
    if totals == NULL:
        multiply_in_blocks(p, b)
        return
    cdef float *partial = <float *>(totals + p.m * p.n)
    cdef fc_product slice = p[0]
    cdef ptrdiff_t start = 0, i, j
    slice.c, slice.c_row, slice.addend = <char *>partial, p.n, NULL
    while start < p.k and not must_stop():
        slice.k = min(p.k - start, <ptrdiff_t>SLICE_OF_A_SUM)
        slice.a, slice.b = p.a + 4 * start * p.a_col, p.b + 4 * start * b.row
        multiply_block(&slice, 1, b)
        for i in range(p.m * p.n):
            totals[i] += partial[i]
        start += slice.k
    for i in range(p.m):
        for j in range(p.n):
            if p.addend:
                totals[i * p.n + j] += (<const float *>p.addend)[i * p.addend_row + j]
            (<float *>p.c)[i * p.c_row + j] = totals[i * p.n + j]
    free(totals)


cdef inline void multiply_whole(fc_product *products, ptrdiff_t count, const Factor *b) noexcept nogil:
    cdef bint is_deep = products.k > DEEPEST_SUM and b.format.itemsize == 4 and not b.is_packed
    cdef ptrdiff_t i
    if not is_deep and (products.m < 2 * FEWEST_BLOCK_ROWS or time_for(products.m, b) < LONGEST_BLOCK):
        multiply_block(products, count, b)
        return
    for i in range(count):
        if is_deep:
            multiply_in_slices(products + i, b)
        else:
            multiply_in_blocks(products + i, b)


cdef void multiply_cell(void *shared, Py_ssize_t cell, Py_ssize_t cell_count) noexcept nogil:
    cdef const Job *job = <Job *>shared
    cdef fc_product cells[<int>MOST_SHARED]
    cdef ptrdiff_t i
    for i in range(job.count):
        cells[i] = cell_of(job, job.products[i], cell)
    multiply_whole(cells, job.count, &job.b)


cdef void multiply(fc_product product, const Factor *b, Py_ssize_t threads) noexcept nogil:
    """A product within a task that has `threads` for it. Fills in its b, k and n from `b`."""
    cdef Job job = Job(&product, 1, b[0], 1, 1)
    cdef ptrdiff_t helpers
    product.k, product.n, product.b = b.k, b.n, b.data
    if threads > 1:
        cut(&job, product.m, parts_for(2 * time_for(product.m, b), threads))
    elif b.is_packed and product.m >= b.format.exact_cuts_from and (helpers := helpers_at_hand()):
        job.cells = job.cells_across = parts_for(
            2 * time_for(product.m, b), min(helpers + 1, count_of(b.n, b.format.panel))
        )
    if job.cells > 1:
        parallel_for(multiply_cell, &job, job.cells)
    else:
        multiply_whole(&product, 1, b)


# The task "product" computes `scale * (a @ b + addend)` for each of its `count` results.
#   tensors   the results, b, an a for each result, an addend or None for each, a limit or None
#   integers  count, the precision, whether b is packed, what the limit applies to, a factor for it
#   numbers   the scale
# With one result and a b that is not packed, all may have further axes in front.

cdef inline Tensor *tensor_at(Task *task, ptrdiff_t group, ptrdiff_t i) noexcept nogil:
    """Of the a's (group 1), or of the addends (group 2)."""
    return task.tensors + group * task.integers[0] + 1 + i


cdef inline ptrdiff_t batch_size(const Tensor *tensor) noexcept nogil:
    cdef ptrdiff_t size = 1, axis
    for axis in range(tensor.rank - 2):
        size *= tensor.shape[axis]
    return size


cdef inline char *matrix_in(const Tensor *tensor, ptrdiff_t number) noexcept nogil:
    cdef char *data = tensor.data
    cdef ptrdiff_t axis
    for axis in range(tensor.rank - 3, -1, -1):
        data += number % tensor.shape[axis] * tensor.strides[axis]
        number //= tensor.shape[axis]
    return data


cdef int prepare_product(Task *task) noexcept nogil:
    cdef Job *job = <Job *>job_for(task, sizeof(Job))
    cdef Tensor *out = task.tensors
    cdef Tensor *a = tensor_at(task, 1, 0)
    cdef ptrdiff_t i, rows = 0, batch = batch_size(out), threads
    if job == NULL:
        return 1
    job.count, job.b.is_packed = task.integers[0], task.integers[2]
    job.b.format = format_for(task.integers[1], out.itemsize)
    job.b.k, job.b.n = a.shape[a.rank - 1], out.shape[out.rank - 1]
    for i in range(job.count):
        rows += out[i].shape[out.rank - 2]
    if not job.b.is_packed:
        job.b.row, job.b.col = step_of(out + job.count, -2), step_of(out + job.count, -1)
        task.scratch_size = job.b.format.scratch_size(rows, job.b.n, job.b.k)
    task.nanoseconds = batch * (time_for(rows, &job.b) + 50)
    threads = parts_for(task.nanoseconds, MOST_PARTS)
    # With a few matrices for each thread, none is cut.
    cut(job, rows, 1 if batch >= 2 * threads else threads)
    if batch == 1:
        cut_finer(job, rows)
    task.parts = job.cells if batch == 1 else threads
    return 0


cdef void scale_cell(const Job *job, Py_ssize_t cell, double scale) noexcept nogil:
    cdef fc_product p = cell_of(job, job.products[0], cell)
    cdef fc_call call
    call.rows, call.line_count, call.cols, call.scalars[0], call.scalars[1] = p.m, 1, p.n, scale, -0.0
    call.operands[0] = call.operands[1] = fc_operand(p.c, p.c_row * job.b.format.itemsize, 0, 1)
    kernels_of(job.b.format.itemsize).row_kernels[scale_kernel].run(&call)


cdef int run_product(Task *task, ptrdiff_t part) noexcept nogil:
    cdef Job job = (<Job *>task.job)[0]
    cdef fc_product products[<int>MOST_SHARED]
    cdef fc_product *p
    cdef Tensor *out = task.tensors
    cdef Tensor *addend
    cdef Tensor *limit = task.tensors + task.tensor_count - 1
    cdef ptrdiff_t i, item, matrix, items = batch_size(out) * job.cells
    job.products = products
    for item in range(share(items, part, task.parts), share(items, part + 1, task.parts)):
        matrix = item // job.cells
        if item % 64 == 63 and must_stop():
            break
        for i in range(job.count):
            p, addend = products + i, tensor_at(task, 2, i)
            p.m, p.n, p.k = out[i].shape[out.rank - 2], job.b.n, job.b.k
            p.a, p.b = matrix_in(tensor_at(task, 1, i), matrix), matrix_in(out + job.count, matrix)
            p.a_row, p.a_col = step_of(tensor_at(task, 1, i), -2), step_of(tensor_at(task, 1, i), -1)
            p.c, p.c_row = matrix_in(out + i, matrix), max(step_of(out + i, -2), p.n)
            p.addend, p.addend_row = NULL, 0
            if is_given(addend):
                p.addend, p.addend_row = matrix_in(addend, matrix), step_of(addend, -2)
            p.upcoming, p.b_is_cached, p.last_panel_first = NULL, False, False
            if is_given(limit) and task.integers[3] == LIMITS_ROWS:
                p.m = max(min(p.m, (<int64_t *>limit.data)[0] * task.integers[4]), 0)
            elif is_given(limit):
                p.k = max(min(p.k, (<int64_t *>limit.data)[0] * task.integers[4]), 0)
        if job.cells == 1:
            multiply_whole(products, job.count, &job.b)
        else:
            multiply_cell(&job, item % job.cells, job.cells)
        if task.numbers[0] != 1:
            scale_cell(&job, item % job.cells, task.numbers[0])
    return 0


register("product", prepare_product, run_product)
