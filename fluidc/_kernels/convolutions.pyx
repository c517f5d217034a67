"""Convolution over `[batch, height, width, channels]`, as products with the patches under a window.

A patch is a row of `[window's height, window's width, channels]`. Only a block of them exists at a
time, in the cache. The channels of an image lie together.

The tasks' integers are a `Window`. Those without weights copy the patches, or add them up.
"""

from libc.stddef cimport ptrdiff_t
from libc.stdint cimport int64_t
from libc.string cimport memcpy, memset

from fluidc._kernels.dispatch cimport fc_call, fc_operand, fc_product, kernels_of, row_kernel_index
from fluidc._kernels.formats cimport format_for
from fluidc._kernels.gemm cimport Factor, multiply
from fluidc._kernels.launch cimport register
from fluidc._kernels.sliding cimport Range, Slide, pixel_at, positions_inside, positions_over
from fluidc._kernels.tasks cimport MOST_PARTS, Task, Tensor, is_given, number_in
from fluidc._kernels.threads cimport must_stop, parts_for, share

cdef enum:
    BLOCK_BYTES = 128 << 10
    # The filter's gradient takes this many patches at a time, and up to this many of their columns.
    SUMMED_ROWS = 256
    SUMMED_COLUMNS = 512
    # Behind a maximum over time, one position of each filter has a gradient. With at most one
    # element in this many, it is quicker to visit those.
    SPARSE_ONE_IN = 12

cdef Py_ssize_t add_kernel = row_kernel_index("add")
cdef Py_ssize_t sparse_kernel = row_kernel_index("sparse_matmul")


cdef struct Window:
    Slide down, across
    int64_t precision
    # The row kernel that the results go through, or -1.
    int64_t activation

# Consecutive positions, counted through the batch, and some of the columns of their patches.
cdef struct Block:
    char *data
    ptrdiff_t first, count, left, right


cdef inline const Window *window_of(const Task *task) noexcept nogil:
    return <const Window *>task.integers


cdef inline ptrdiff_t patch_size(const Window *window, const Tensor *image) noexcept nogil:
    return window.down.window * window.across.window * image.shape[3]


cdef inline ptrdiff_t position_count(const Window *window, const Tensor *image) noexcept nogil:
    return image.shape[0] * window.down.positions * window.across.positions


cdef inline ptrdiff_t clamped(ptrdiff_t value, ptrdiff_t low, ptrdiff_t high) noexcept nogil:
    return min(max(value, low), high)


cdef inline ptrdiff_t rows_of_a_block(ptrdiff_t row_bytes) noexcept nogil:
    return clamped(BLOCK_BYTES // (row_bytes + 1), 48, 384) // 48 * 48


cdef inline void add_run(char *total, const char *terms, ptrdiff_t count, int itemsize) noexcept nogil:
    cdef fc_call call
    cdef ptrdiff_t i
    if count < 8 and itemsize == 4:
        for i in range(count):
            (<float *>total)[i] += (<const float *>terms)[i]
        return
    call.rows, call.line_count, call.cols = 1, 1, count
    call.operands[0] = call.operands[1] = fc_operand(total, 0, 0, 1)
    call.operands[2] = fc_operand(<char *>terms, 0, 0, 1)
    kernels_of(itemsize).row_kernels[add_kernel].run(&call)


cdef inline void move_patches(
    const Window *window, const Tensor *image, Block block, const bint adds_to_image,
    ptrdiff_t first_line, ptrdiff_t stop_line,
) noexcept nogil:
    """Fill the block from the image; or add it to these lines of the image, counted through the batch.

    A patch is made of runs that lie together in the image: single taps, or whole lines of them.
    """
    cdef Slide down = window.down, across = window.across
    cdef ptrdiff_t channels = image.shape[3], size = image.itemsize
    cdef bint are_joined = across.dilation == 1 and image.strides[2] == channels * size
    cdef ptrdiff_t taps = across.window if are_joined else 1, runs = across.window // taps
    cdef ptrdiff_t length = taps * channels, width = block.right - block.left
    cdef ptrdiff_t first_run = block.left // length, stop_run = (block.right + length - 1) // length
    cdef ptrdiff_t column = block.first % across.positions, line = block.first // across.positions
    cdef ptrdiff_t item = line // down.positions, row = line % down.positions
    cdef ptrdiff_t position, run, tap_down, tap_across, y, x, start, low, high, begin, end
    cdef char *patch = block.data - block.left * size
    cdef char *pixels
    for position in range(block.count):
        tap_down, tap_across = 0, 0
        if first_run:
            tap_down, tap_across = first_run // runs, first_run % runs
        for run in range(first_run, stop_run):
            y = row * down.stride + tap_down * down.dilation - down.before
            x = column * across.stride + tap_across * across.dilation - across.before
            start = run * length
            begin, end = max(start, block.left), min(start + length, block.right)
            low = high = begin
            if 0 <= y < down.size and first_line <= item * down.size + y < stop_line:
                low = clamped(start + clamped(-x, 0, taps) * channels, begin, end)
                high = clamped(start + clamped(across.size - x, 0, taps) * channels, low, end)
            if low < high:
                pixels = image.data + item * image.strides[0] + y * image.strides[1]
                pixels += x * image.strides[2] + (low - start) * size
                if adds_to_image:
                    add_run(pixels, patch + low * size, high - low, size)
                else:
                    memcpy(patch + low * size, pixels, (high - low) * size)
            if not adds_to_image and high - low < end - begin:
                memset(patch + begin * size, 0, (low - begin) * size)
                memset(patch + high * size, 0, (end - high) * size)
            tap_across += 1
            if tap_across == runs:
                tap_down, tap_across = tap_down + 1, 0
        patch += width * size
        column += 1
        if column == across.positions:
            column, row = 0, row + 1
            if row == down.positions:
                row, item = 0, item + 1


cdef inline void copy_run(char *to, const char *source, ptrdiff_t size) noexcept nogil:
    """A call of memcpy would take longer than a run of a few channels does."""
    if size > 64:
        memcpy(to, source, size)
    elif size >= 32:
        memcpy(to, source, 32)
        memcpy(to + size - 32, source + size - 32, 32)
    elif size >= 16:
        memcpy(to, source, 16)
        memcpy(to + size - 16, source + size - 16, 16)
    elif size >= 8:
        memcpy(to, source, 8)
        memcpy(to + size - 8, source + size - 8, 8)
    elif size:
        memcpy(to, source, 4)


cdef void copy_inner_patches(const Window *window, const Tensor *image, Block block) noexcept nogil:
    """Whole patches of one row of positions, whose lines of taps lie together, within the width."""
    cdef Slide down = window.down, across = window.across
    cdef ptrdiff_t size = across.window * image.strides[2], step = across.stride * image.strides[2]
    cdef ptrdiff_t line = block.first // across.positions, tap, y, position
    cdef const char *first = image.data + line // down.positions * image.strides[0]
    cdef const char *pixels
    cdef char *run
    first += pixel_at(&across, block.first % across.positions, 0) * image.strides[2]
    for tap in range(down.window):
        y, run = pixel_at(&down, line % down.positions, tap), block.data + tap * size
        if not 0 <= y < down.size:
            for position in range(block.count):
                memset(run + position * down.window * size, 0, size)
            continue
        pixels = first + y * image.strides[1]
        for position in range(block.count):
            copy_run(run + position * down.window * size, pixels + position * step, size)


cdef void fill_block(const Window *window, const Tensor *image, Block block) noexcept nogil:
    cdef const Slide *across = &window.across
    cdef ptrdiff_t depth = patch_size(window, image), lines = image.shape[0] * window.down.size
    cdef ptrdiff_t stop = block.first + block.count, column
    cdef Range inner = positions_inside(across)
    cdef bint are_joined = across.dilation == 1 and image.strides[2] == image.shape[3] * image.itemsize
    if not are_joined or block.right - block.left < depth or inner.stop - inner.first < 4:
        move_patches(window, image, block, False, 0, lines)
        return
    while block.first < stop:
        column = block.first % across.positions
        if inner.first <= column < inner.stop:
            block.count = min(inner.stop - column, stop - block.first)
            copy_inner_patches(window, image, block)
        else:
            block.count = inner.first - column + (across.positions if column >= inner.stop else 0)
            block.count = min(block.count, stop - block.first)
            move_patches(window, image, block, False, 0, lines)
        block.first += block.count
        block.data += block.count * depth * image.itemsize


cdef inline fc_product product_of(ptrdiff_t rows, const char *a, ptrdiff_t a_row, char *c, ptrdiff_t c_row) noexcept nogil:
    cdef fc_product product
    memset(&product, 0, sizeof(fc_product))
    product.m, product.a, product.a_row, product.a_col = rows, a, a_row, 1
    product.c, product.c_row = c, c_row
    return product


cdef double time_for(const Task *task, const Tensor *image, ptrdiff_t filters) noexcept nogil:
    cdef const Window *window = window_of(task)
    cdef double rows = position_count(window, image), elements = patch_size(window, image)
    cdef double per_weight = rows * format_for(window.precision, image.itemsize).multiply_add_time
    per_weight += format_for(window.precision, image.itemsize).weight_time
    return elements * (filters * per_weight + 0.1 * rows) + 5 * rows * window.down.window


cdef int divide_blocks(Task *task, const Tensor *image, ptrdiff_t filters, ptrdiff_t most) noexcept nogil:
    """Each part has a block of the workspace."""
    cdef double row_bytes = <double>patch_size(window_of(task), image) * image.itemsize
    if row_bytes > 1e13:
        return 1
    task.nanoseconds = time_for(task, image, filters)
    task.threads = parts_for(task.nanoseconds, MOST_PARTS)
    task.parts = clamped(most, 1, task.threads)
    cdef ptrdiff_t rows = min(rows_of_a_block(<ptrdiff_t>row_bytes), position_count(window_of(task), image))
    task.workspace_size = task.parts * ((rows * <ptrdiff_t>row_bytes + 127) // 128 * 128) if filters else 0
    return 0


cdef inline char *workspace_of(const Task *task, ptrdiff_t part) noexcept nogil:
    return task.workspace + task.workspace_size // task.parts * part


# "convolve": (results [positions, filters], the image, packed weights or None, a bias or None)

cdef struct Convolve:
    Tensor results, image, weights, bias


cdef int prepare_convolve(Task *task) noexcept nogil:
    cdef Convolve *tensors = <Convolve *>task.tensors
    cdef const Tensor *out = &tensors.results
    cdef ptrdiff_t filters = out.shape[1] if is_given(&tensors.weights) else 0
    # With fewer rows than this for each, threads share out the filters instead.
    return divide_blocks(task, &tensors.image, filters, out.shape[0] // 24)


cdef void activate(const Task *task, char *results, ptrdiff_t rows) noexcept nogil:
    cdef Convolve *tensors = <Convolve *>task.tensors
    cdef const Tensor *out = &tensors.results
    cdef fc_call call
    call.rows, call.line_count, call.cols = rows, 1, out.shape[1]
    if out.strides[0] == call.cols * out.itemsize:
        call.rows, call.cols = 1, rows * call.cols
    call.operands[0] = call.operands[1] = fc_operand(results, out.strides[0], 0, 1)
    kernels_of(out.itemsize).row_kernels[window_of(task).activation].run(&call)


cdef int run_convolve(Task *task, ptrdiff_t part) noexcept nogil:
    cdef Convolve *tensors = <Convolve *>task.tensors
    cdef const Window *window = window_of(task)
    cdef const Tensor *out = &tensors.results
    cdef const Tensor *image = &tensors.image
    cdef ptrdiff_t depth = patch_size(window, image), size = out.itemsize
    cdef ptrdiff_t first = share(out.shape[0], part, task.parts)
    cdef ptrdiff_t count = share(out.shape[0], part + 1, task.parts) - first
    cdef ptrdiff_t index, most = rows_of_a_block(depth * size), blocks = (count + most - 1) // most
    cdef Factor weights = Factor(format_for(window.precision, size), tensors.weights.data, depth, out.shape[1], 0, 0, True)
    cdef Block block = Block(workspace_of(task, part), 0, 0, 0, depth)
    cdef fc_product product
    cdef char *results
    for index in range(blocks):
        if index % 16 == 15 and must_stop():
            break
        block.first = first + share(count, index, blocks)
        block.count = first + share(count, index + 1, blocks) - block.first
        results = out.data + block.first * out.strides[0]
        if not is_given(&tensors.weights):
            block.data = results
            fill_block(window, image, block)
            continue
        fill_block(window, image, block)
        product = product_of(block.count, block.data, depth, results, out.strides[0] // size)
        product.addend = tensors.bias.data
        multiply(product, &weights, task.threads // task.parts)
        if window.activation >= 0:
            activate(task, results, block.count)
    return 0


cdef bint is_mostly_zeros(const Tensor *matrix, ptrdiff_t first, ptrdiff_t count, const Tensor *squares) noexcept nogil:
    """Judged by a few of these rows. Skipping zeros would hide a factor whose `squares` are not finite."""
    cdef ptrdiff_t i, row = first, looked_at = 0, found = 0
    cdef const char *line
    if not is_given(squares) or number_in(squares) - number_in(squares) != 0:
        return False
    while row < first + count:
        line = matrix.data + row * matrix.strides[0]
        for i in range(matrix.shape[1]):
            found += (<float *>line)[i] != 0 if matrix.itemsize == 4 else (<double *>line)[i] != 0
        looked_at += matrix.shape[1]
        row += count // 8 | 1
    return found * SPARSE_ONE_IN < looked_at


cdef void multiply_sparse(fc_product product, const char *b, ptrdiff_t depth, ptrdiff_t width, int size) noexcept nogil:
    """`b` is dense. The addend is none, or c itself."""
    cdef fc_call call
    call.rows, call.line_count, call.cols = product.m, 1, width
    call.scalars[0], call.scalars[2] = depth, product.addend != NULL
    call.operands[0] = fc_operand(product.c, product.c_row * size, 0, 1)
    call.operands[1] = fc_operand(<char *>product.a, product.a_row * size, 0, product.a_col)
    call.operands[2] = fc_operand(<char *>b, 0, width * size, 1)
    kernels_of(size).row_kernels[sparse_kernel].run(&call)


# "convolve_back": (the image's gradient, that of the results, the weights [filters, patch] packed,
# the same dense, the sum of their squares). The last three may be None.
# Each part has its own lines of the image, and computes all the patches that reach them.

cdef struct ConvolveBack:
    Tensor d_image, d_results, packed, weights, squares


cdef int prepare_convolve_back(Task *task) noexcept nogil:
    cdef ConvolveBack *tensors = <ConvolveBack *>task.tensors
    cdef const Tensor *image = &tensors.d_image
    cdef Slide down = window_of(task).down
    cdef ptrdiff_t bands = max(down.size // (4 * down.window * down.dilation), 1)
    cdef ptrdiff_t filters = tensors.d_results.shape[1] if is_given(&tensors.packed) else 0
    return divide_blocks(task, image, filters, image.shape[0] * bands)


cdef inline ptrdiff_t first_line_of(const Task *task, ptrdiff_t part) noexcept nogil:
    cdef ConvolveBack *tensors = <ConvolveBack *>task.tensors
    cdef ptrdiff_t items = tensors.d_image.shape[0], height = window_of(task).down.size
    if items >= 4 * task.parts or items % task.parts == 0:
        return share(items, part, task.parts) * height
    return share(items * height, part, task.parts)


cdef void clear_lines(const Tensor *image, ptrdiff_t first, ptrdiff_t stop) noexcept nogil:
    cdef ptrdiff_t line, x, pixel_bytes = image.shape[3] * image.itemsize
    cdef char *pixels
    for line in range(first, stop):
        pixels = image.data + line // image.shape[1] * image.strides[0] + line % image.shape[1] * image.strides[1]
        if image.strides[2] == pixel_bytes:
            memset(pixels, 0, image.shape[2] * pixel_bytes)
            continue
        for x in range(image.shape[2]):
            memset(pixels + x * image.strides[2], 0, pixel_bytes)


cdef int run_convolve_back(Task *task, ptrdiff_t part) noexcept nogil:
    cdef ConvolveBack *tensors = <ConvolveBack *>task.tensors
    cdef const Window *window = window_of(task)
    cdef const Tensor *image = &tensors.d_image
    cdef const Tensor *d_out = &tensors.d_results
    cdef Slide down = window.down
    cdef ptrdiff_t first_line = first_line_of(task, part), stop_line = first_line_of(task, part + 1)
    if first_line == stop_line:
        return 0
    clear_lines(image, first_line, stop_line)
    # The first row of positions whose window reaches those lines, and the one after the last.
    cdef ptrdiff_t top = positions_over(&down, Range(first_line % down.size, down.size)).first
    cdef ptrdiff_t bottom = positions_over(&down, Range(0, (stop_line - 1) % down.size + 1)).stop
    top = min(top, down.positions)
    top += first_line // down.size * down.positions
    bottom += (stop_line - 1) // down.size * down.positions
    cdef ptrdiff_t first = top * window.across.positions, count = bottom * window.across.positions - first
    cdef ptrdiff_t width = patch_size(window, image), size = image.itemsize, filters = d_out.shape[1]
    cdef ptrdiff_t index, most = rows_of_a_block(width * size), blocks = (count + most - 1) // most
    cdef Factor weights = Factor(format_for(window.precision, size), tensors.packed.data, filters, width, 0, 0, True)
    cdef Block block = Block(workspace_of(task, part), 0, 0, 0, width)
    cdef fc_product product
    for index in range(blocks):
        if index % 16 == 15 and must_stop():
            break
        block.first = first + share(count, index, blocks)
        block.count = first + share(count, index + 1, blocks) - block.first
        product = product_of(
            block.count, d_out.data + block.first * d_out.strides[0], d_out.strides[0] // size, block.data, width
        )
        if not is_given(&tensors.packed):
            block.data = <char *>product.a
        elif is_mostly_zeros(d_out, block.first, block.count, &tensors.squares):
            multiply_sparse(product, tensors.weights.data, filters, width, size)
        else:
            multiply(product, &weights, task.threads // task.parts)
        move_patches(window, image, block, True, first_line, stop_line)
    return 0


# "sum_patches": (partial sums [sums, filters, patch], the image, the results' gradient, the sum of
# the image's squares or None). Each of the sums is the filter's gradient over some of the positions.

cdef struct SumPatches:
    Tensor sums, image, d_results, squares


cdef inline ptrdiff_t strips_of(const Task *task) noexcept nogil:
    """Into how many the columns of a patch are cut."""
    cdef SumPatches *tensors = <SumPatches *>task.tensors
    cdef const Tensor *sums = &tensors.sums
    cdef ptrdiff_t wanted = (task.threads + sums.shape[0] - 1) // sums.shape[0]
    return max(min(wanted, sums.shape[2] // 64), (sums.shape[2] + SUMMED_COLUMNS - 1) // SUMMED_COLUMNS)


cdef int prepare_sum_patches(Task *task) noexcept nogil:
    cdef SumPatches *tensors = <SumPatches *>task.tensors
    cdef const Tensor *sums = &tensors.sums
    task.nanoseconds = time_for(task, &tensors.image, sums.shape[1])
    task.threads = parts_for(task.nanoseconds, MOST_PARTS)
    task.parts = clamped(sums.shape[0] * strips_of(task), 1, task.threads)
    task.workspace_size = task.parts * SUMMED_ROWS * (min(sums.shape[2], SUMMED_COLUMNS) + 16) * sums.itemsize
    task.scratch_size = format_for(window_of(task).precision, sums.itemsize).scratch_size(
        sums.shape[1], SUMMED_COLUMNS + 16, SUMMED_ROWS
    )
    return 0


cdef void sum_strip(const Task *task, ptrdiff_t number, Block block) noexcept nogil:
    cdef SumPatches *tensors = <SumPatches *>task.tensors
    cdef const Tensor *sums = &tensors.sums
    cdef const Tensor *d_out = &tensors.d_results
    cdef ptrdiff_t size = sums.itemsize, width = block.right - block.left
    cdef ptrdiff_t stop = share(d_out.shape[0], number + 1, sums.shape[0])
    cdef Factor patches = Factor(format_for(window_of(task).precision, size), block.data, 0, width, width, 1, False)
    cdef char *total = sums.data + number * sums.strides[0] + block.left * size
    cdef fc_product product = product_of(sums.shape[1], NULL, 1, total, sums.shape[2])
    product.a_col, product.addend_row = d_out.strides[0] // size, product.c_row
    block.first = share(d_out.shape[0], number, sums.shape[0])
    while block.first < stop and not must_stop():
        patches.k = block.count = min(stop - block.first, <ptrdiff_t>SUMMED_ROWS)
        fill_block(window_of(task), &tensors.image, block)
        product.a = d_out.data + block.first * d_out.strides[0]
        if is_mostly_zeros(d_out, block.first, block.count, &tensors.squares):
            multiply_sparse(product, block.data, block.count, width, size)
        else:
            multiply(product, &patches, 1)
        product.addend = total
        block.first += block.count


cdef int run_sum_patches(Task *task, ptrdiff_t part) noexcept nogil:
    cdef SumPatches *tensors = <SumPatches *>task.tensors
    cdef ptrdiff_t strips = strips_of(task), cells = tensors.sums.shape[0] * strips
    cdef ptrdiff_t cell, columns = tensors.sums.shape[2], vectors = (columns + 15) // 16
    cdef Block block = Block(workspace_of(task, part), 0, 0, 0, 0)
    for cell in range(share(cells, part, task.parts), share(cells, part + 1, task.parts)):
        block.left = 16 * share(vectors, cell % strips, strips)
        block.right = min(16 * share(vectors, cell % strips + 1, strips), columns)
        sum_strip(task, cell // strips, block)
    return 0


register("convolve", prepare_convolve, run_convolve)
register("convolve_back", prepare_convolve_back, run_convolve_back)
register("sum_patches", prepare_sum_patches, run_sum_patches)
