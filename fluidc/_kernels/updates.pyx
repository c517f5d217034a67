"""Optimizer steps and gradient norms, each over a whole list of tensors in one parallel region.

Lamb and LARS take a region more, for the norms that their rates depend on.
A gradient is an array, or a tuple `(rows, values, ...)` whose rows may repeat.
"""

cimport numpy as cnp
from libc.math cimport sqrt
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from fluidc._kernels.dispatch cimport (
    fc_call, fc_named_kernel, fc_operand, fc_row_kernel, kernels_for, row_kernel_index,
)
from fluidc._kernels.long_sums cimport LONGEST_RUN, sum_in_runs
from fluidc._kernels.threads cimport parallel_for, parts_for, share

import numpy as np

cnp.import_array()

cdef enum:
    # A parameter and RMSProp's three moments.
    MOST_STATES = 4
    # A kernel's scalars after the rate.
    SETTINGS = 3
    # Dense tensors are split at multiples of this, so that threads do not share a cache line.
    GRAIN = 64
    # Squares are summed in the tensor's precision over this many elements, and then in double.
    BLOCK = 4096

cdef double ZERO = 0


cdef union Real:
    float float32
    double float64


cdef struct Tensor:
    const fc_named_kernel *kernels
    char *states[MOST_STATES]
    char *gradient
    # Ascending; NULL for a dense gradient.
    const int64_t *rows
    Py_ssize_t row_count, itemsize
    # The work is `units` pieces of `width` elements, and follows `start` elements of other tensors.
    Py_ssize_t size, units, width, start
    double rate


cdef struct Rule:
    # An index into a tensor's kernels.
    Py_ssize_t kernel
    double settings[SETTINGS]


cdef struct Step:
    Tensor *tensors
    Py_ssize_t count, states, elements
    Rule rule
    bint lazy


cdef inline char *data_of(cnp.ndarray array) noexcept:
    return <char *>cnp.PyArray_DATA(array)


cdef inline fc_row_kernel kernel_for(cnp.ndarray array, Py_ssize_t index) except NULL:
    return kernels_for(array).row_kernels[index].run


cdef str brief(cnp.ndarray array):
    return f"{array.dtype}{list((<object>array).shape)}"


cdef int set_rule(Rule *rule, str name, tuple settings) except -1:
    cdef Py_ssize_t k
    if len(settings) > SETTINGS:
        raise ValueError(f"an update takes up to {SETTINGS} settings, not {len(settings)}")
    rule.kernel = row_kernel_index(name)
    for k in range(SETTINGS):
        rule.settings[k] = settings[k] if k < len(settings) else 0
    return 0


cdef void update_span(
    Step *step, Tensor *tensor, Py_ssize_t first, Py_ssize_t count, char *gradient
) noexcept nogil:
    """Update `count` elements from `first` on. A NULL gradient is all zeros."""
    cdef fc_call call
    cdef Py_ssize_t k
    if count <= 0:
        return
    call.rows, call.mids, call.cols, call.scalars[0] = 1, 1, count, tensor.rate
    for k in range(SETTINGS):
        call.scalars[k + 1] = step.rule.settings[k]
    for k in range(step.states):
        call.operands[k] = fc_operand(tensor.states[k] + first * tensor.itemsize, 0, 0, 1)
    call.operands[step.states] = fc_operand(gradient, 0, 0, 1)
    if gradient == NULL:
        call.operands[step.states] = fc_operand(<char *>&ZERO, 0, 0, 0)
    tensor.kernels[step.rule.kernel].run(&call)


cdef Py_ssize_t rows_before(Tensor *tensor, int64_t row) noexcept nogil:
    """How many of a sparse gradient's rows come before `row`."""
    cdef Py_ssize_t middle, low = 0, high = tensor.row_count
    while low < high:
        middle = (low + high) // 2
        if tensor.rows[middle] < row:
            low = middle + 1
        else:
            high = middle
    return low


cdef void update_elements(
    Step *step, Tensor *tensor, Py_ssize_t first, Py_ssize_t stop
) noexcept nogil:
    """Update every element of a range, which may begin and end within a row."""
    cdef Py_ssize_t k, row_start, begin, end, width = tensor.width
    cdef char *values
    if tensor.rows == NULL:
        update_span(step, tensor, first, stop - first, tensor.gradient + first * tensor.itemsize)
        return
    for k in range(rows_before(tensor, first // width), tensor.row_count):
        row_start = tensor.rows[k] * width
        if row_start >= stop:
            break
        begin, end = max(row_start, first), min(row_start + width, stop)
        values = tensor.gradient + (k * width + begin - row_start) * tensor.itemsize
        update_span(step, tensor, first, begin - first, NULL)
        update_span(step, tensor, begin, end - begin, values)
        first = end
    update_span(step, tensor, first, stop - first, NULL)


cdef void update_units(
    Step *step, Tensor *tensor, Py_ssize_t first, Py_ssize_t stop
) noexcept nogil:
    cdef Py_ssize_t k, width = tensor.width, stride = width * tensor.itemsize
    if tensor.rows != NULL and step.lazy:
        for k in range(first, stop):
            update_span(step, tensor, tensor.rows[k] * width, width, tensor.gradient + k * stride)
    else:
        update_elements(step, tensor, first * width, min(stop * width, tensor.size))


cdef inline Py_ssize_t unit_at(Tensor *tensor, Py_ssize_t element) noexcept nogil:
    return min(max(element - tensor.start, 0) // tensor.width, tensor.units)


cdef void update_part(void *shared, Py_ssize_t part, Py_ssize_t parts) noexcept nogil:
    cdef Step *step = <Step *>shared
    cdef Py_ssize_t k, first, stop
    for k in range(step.count):
        first = unit_at(step.tensors + k, share(step.elements, part, parts))
        stop = unit_at(step.tensors + k, share(step.elements, part + 1, parts))
        if first < stop:
            update_units(step, step.tensors + k, first, stop)


cdef char *writable(cnp.ndarray array, cnp.ndarray parameter) except NULL:
    if cnp.PyArray_TYPE(array) != cnp.PyArray_TYPE(parameter) or not (
        cnp.PyArray_SAMESHAPE(array, parameter)
    ):
        raise ValueError(f"a parameter is {brief(parameter)}, but its state is {brief(array)}")
    if not cnp.PyArray_ISCARRAY(array):
        raise ValueError("a parameter and its state must be contiguous and writable")
    return data_of(array)


cdef object attach_gradient(Tensor *tensor, cnp.ndarray parameter, gradient, bint lazy):
    """Check the gradient and divide the work. Returns the arrays that `tensor` points into."""
    cdef cnp.ndarray rows = None, values
    cdef Py_ssize_t height
    cdef bint fits
    tensor.size, tensor.rows = cnp.PyArray_SIZE(parameter), NULL
    if isinstance(gradient, tuple):
        height = len(parameter)
        rows, values = merge_rows(gradient[0], gradient[1], height)
        fits = (<object>values).shape[1:] == (<object>parameter).shape[1:]
        tensor.rows, tensor.row_count = <int64_t *>data_of(rows), len(rows)
        tensor.width = tensor.size // height if tensor.size else 1
        tensor.units = 0 if not tensor.size else tensor.row_count if lazy else height
    else:
        values = cnp.PyArray_GETCONTIGUOUS(<cnp.ndarray?>gradient)
        fits = cnp.PyArray_SAMESHAPE(values, parameter)
        tensor.width, tensor.units = GRAIN, (tensor.size + GRAIN - 1) // GRAIN
    if not fits or cnp.PyArray_TYPE(values) != cnp.PyArray_TYPE(parameter):
        raise ValueError(f"a parameter is {brief(parameter)}, but its gradient is {brief(values)}")
    tensor.gradient = data_of(values)
    return rows, values


cdef double number_in(cnp.ndarray array, str what) except? -1:
    if cnp.PyArray_SIZE(array) == 1 and cnp.PyArray_TYPE(array) == cnp.NPY_FLOAT32:
        return (<float *>data_of(array))[0]
    if cnp.PyArray_SIZE(array) == 1 and cnp.PyArray_TYPE(array) == cnp.NPY_FLOAT64:
        return (<double *>data_of(array))[0]
    raise ValueError(f"{what} must be one float32 or float64, but is {brief(array)}")


cdef double power_in(cnp.ndarray array) except? -1:
    if not cnp.PyArray_ISWRITEABLE(array):
        raise ValueError("a power of beta must be writable")
    return number_in(array, "a power of beta")


cdef void multiply(cnp.ndarray number, double factor) noexcept:
    if cnp.PyArray_TYPE(number) == cnp.NPY_FLOAT32:
        (<float *>data_of(number))[0] *= <float>factor
    else:
        (<double *>data_of(number))[0] *= factor


cdef list start_step(Step *step, tuple states, list gradients, list rates, bint lazy):
    """Check everything and fill in all but the rule. Returns the arrays that `step` points into."""
    cdef Tensor *tensor
    cdef cnp.ndarray parameter
    cdef Py_ssize_t k, s
    step.count, step.states, step.elements, step.lazy = len(gradients), len(states), 0, lazy
    if not 0 < step.states <= MOST_STATES:
        raise ValueError(f"an update takes 1 to {MOST_STATES} states, not {step.states}")
    check_lengths(step.count, (rates, *states))
    cdef list kept = [np.empty(step.count * sizeof(Tensor), np.uint8)]
    step.tensors = <Tensor *>data_of(kept[0])
    for k in range(step.count):
        tensor, parameter = step.tensors + k, <cnp.ndarray?>states[0][k]
        tensor.kernels = kernels_for(parameter).row_kernels
        tensor.itemsize = cnp.PyArray_ITEMSIZE(parameter)
        for s in range(step.states):
            tensor.states[s] = writable(<cnp.ndarray?>states[s][k], parameter)
        kept.append(attach_gradient(tensor, parameter, gradients[k], lazy))
        tensor.rate = number_in(<cnp.ndarray?>rates[k], "the learning rate")
        tensor.start = step.elements
        step.elements += tensor.units * tensor.width
    return kept


cdef int check_lengths(Py_ssize_t count, tuple lists) except -1:
    for listed in lists:
        if len(listed) != count:
            raise ValueError(f"{count} gradients do not fit a list of {len(listed)}")
    return 0


cdef void run_step(Step *step) noexcept:
    cdef double nanoseconds = 0.1 * step.states * step.elements
    with nogil:
        parallel_for(update_part, step, parts_for(nanoseconds, step.elements // GRAIN))


def update(
    str name, tuple states, list gradients, list rates, tuple settings=(), bint lazy=True,
    tuple powers=(),
):
    """Apply the row kernel `name` in place. If anything is refused, nothing has changed.

    `states` is a list of parameters and a list for each kind of moment; the kernel's scalars are
    a rate and `settings`. With `lazy`, rows that a sparse gradient lacks stay as they are.
    `powers`, lists of the powers of the first beta or of both, correct the rates and then advance.
    """
    cdef Step step
    cdef Py_ssize_t k, s
    if len(powers) > 2:
        raise ValueError(f"an update takes up to two powers, not {len(powers)}")
    set_rule(&step.rule, name, settings)
    check_lengths(len(gradients), powers)
    kept = start_step(&step, states, gradients, rates, lazy)
    for k in range(step.count):
        if len(powers) == 2:
            step.tensors[k].rate *= sqrt(1 - power_in(<cnp.ndarray?>powers[1][k]))
        if powers:
            step.tensors[k].rate /= 1 - power_in(<cnp.ndarray?>powers[0][k])
    run_step(&step)
    for s in range(len(powers)):
        for power in powers[s]:
            multiply(power, step.rule.settings[s])


def scaled(list arrays, double factor):
    """A new array for each one, times `factor`."""
    results = [np.empty(array.shape, array.dtype) for array in arrays]
    update("scale", (results,), arrays, [np.array(factor)] * len(arrays))
    return results


cdef struct Norms:
    # The sums of squares of a block, or the norms of a whole tensor.
    double parameter, direction


cdef struct Measure:
    Step *step
    # Lamb's: the step that updates the moments, and the rule that sums the squares of the move.
    # Without `moments`, the direction is the gradient.
    Step *moments
    Rule move_squares
    Py_ssize_t sum_squares, block_count
    Norms *blocks


cdef inline Py_ssize_t blocks_in(Py_ssize_t size) noexcept nogil:
    return (size + BLOCK - 1) // BLOCK


cdef inline double summed(
    fc_row_kernel kernel, fc_call *call, Py_ssize_t count, Py_ssize_t itemsize
) noexcept nogil:
    """What a kernel sums over `count` elements of the operands from the second on."""
    cdef Real sum
    call.rows, call.mids, call.cols = 1, 1, count
    call.operands[0] = fc_operand(<char *>&sum, 0, 0, 1)
    kernel(call)
    return sum.float32 if itemsize == 4 else sum.float64


cdef Norms measure_block(Measure *job, Tensor *tensor, Py_ssize_t first) noexcept nogil:
    cdef Norms sums = Norms(0, 0)
    cdef fc_call call
    cdef fc_row_kernel kernel = tensor.kernels[job.sum_squares].run
    cdef Py_ssize_t k, count = min(tensor.size - first, BLOCK), offset = first * tensor.itemsize
    call.scalars[0] = 0
    for k in range(SETTINGS):
        call.scalars[k + 1] = job.move_squares.settings[k]
    for k in range(job.step.states):
        call.operands[k + 1] = fc_operand(tensor.states[k] + offset, 0, 0, 1)
    sums.parameter = summed(kernel, &call, count, tensor.itemsize)
    if job.moments != NULL:
        # The move is measured while the new moments are still in the cache.
        update_elements(job.moments, tensor, first, first + count)
        kernel = tensor.kernels[job.move_squares.kernel].run
    else:
        if tensor.rows != NULL:
            count = min(tensor.row_count * tensor.width - first, count)
        if count <= 0:
            return sums
        call.operands[1] = fc_operand(tensor.gradient + offset, 0, 0, 1)
    sums.direction = summed(kernel, &call, count, tensor.itemsize)
    return sums


cdef void measure_part(void *shared, Py_ssize_t part, Py_ssize_t parts) noexcept nogil:
    cdef Measure *job = <Measure *>shared
    cdef Tensor *tensor
    cdef Py_ssize_t k, block, start = 0
    cdef Py_ssize_t first = share(job.block_count, part, parts)
    cdef Py_ssize_t stop = share(job.block_count, part + 1, parts)
    for k in range(job.step.count):
        tensor = job.step.tensors + k
        for block in range(max(first, start), min(stop, start + blocks_in(tensor.size))):
            job.blocks[block] = measure_block(job, tensor, (block - start) * BLOCK)
        start += blocks_in(tensor.size)


cdef object measure(Measure *job):
    """Sum the squares in each block. Returns the array that holds `job.blocks`."""
    cdef Py_ssize_t k
    cdef double nanoseconds = 0.1 * job.step.states * job.step.elements
    job.sum_squares, job.block_count = row_kernel_index("sum_squares"), 0
    for k in range(job.step.count):
        job.block_count += blocks_in(job.step.tensors[k].size)
    scratch = np.empty(job.block_count * sizeof(Norms), np.uint8)
    job.blocks = <Norms *>data_of(scratch)
    with nogil:
        parallel_for(measure_part, job, parts_for(nanoseconds, job.block_count))
    return scratch


cdef Norms next_norms(Measure *job, Tensor *tensor) noexcept:
    """Use up the blocks of `tensor`. They are added in order, whichever thread measured them."""
    cdef Norms total = Norms(0, 0)
    for _ in range(blocks_in(tensor.size)):
        total.parameter += job.blocks.parameter
        total.direction += job.blocks.direction
        job.blocks += 1
    return Norms(sqrt(total.parameter), sqrt(total.direction))


def lamb(
    list parameters, list first_moments, list second_moments, list gradients, list rates,
    double beta1, double beta2, double epsilon, double weight_decay,
):
    """As `update`, with each rate scaled by the parameter's norm over its move's."""
    cdef Step step, moments
    cdef Measure job
    cdef Norms norms
    cdef Py_ssize_t k
    set_rule(&step.rule, "lamb", (epsilon, weight_decay))
    set_rule(&job.move_squares, "lamb_squares", (epsilon, weight_decay))
    kept = start_step(&step, (parameters, first_moments, second_moments), gradients, rates, False)
    moments = step
    set_rule(&moments.rule, "lamb_moments", (beta1, beta2))
    job.step, job.moments = &step, &moments
    scratch = measure(&job)
    for k in range(step.count):
        norms = next_norms(&job, step.tensors + k)
        if norms.parameter > 0 and norms.direction > 0:
            step.tensors[k].rate *= norms.parameter / norms.direction
    run_step(&step)


def lars_momentum(
    list parameters, list velocities, list gradients, list rates, double mu, double coefficient,
    double weight_decay,
):
    """As `update`, with each rate scaled by the parameter's norm over its gradient's."""
    cdef Step step
    cdef Measure job
    cdef Norms norms
    cdef Py_ssize_t k
    set_rule(&step.rule, "lars_momentum", (mu, weight_decay))
    set_rule(&job.move_squares, "sum_squares", ())
    kept = start_step(&step, (parameters, velocities), gradients, rates, False)
    job.step, job.moments = &step, NULL
    scratch = measure(&job)
    for k in range(step.count):
        norms = next_norms(&job, step.tensors + k)
        if norms.parameter > 0 and norms.direction > 0:
            step.tensors[k].rate *= (
                coefficient * norms.parameter / (norms.direction + weight_decay * norms.parameter)
            )
    run_step(&step)


cdef struct Merge:
    fc_row_kernel add
    char *source
    char *target
    # Target row r is the sum of the source rows order[starts[r]:starts[r + 1]].
    const int64_t *order
    const int64_t *starts
    Py_ssize_t rows, width, stride
    bint is_double


cdef void merge_part(void *shared, Py_ssize_t part, Py_ssize_t parts) noexcept nogil:
    cdef Merge *job = <Merge *>shared
    cdef Py_ssize_t row, k, count, total = job.starts[job.rows]
    cdef Py_ssize_t first = share(total, part, parts), stop = share(total, part + 1, parts)
    cdef char *target
    cdef const int64_t *order
    cdef fc_call call
    call.rows, call.mids, call.cols = 1, 1, job.width
    for row in range(job.rows):
        if not first <= job.starts[row] < stop:
            continue
        target, order = job.target + row * job.stride, job.order + job.starts[row]
        count = job.starts[row + 1] - job.starts[row]
        if count > LONGEST_RUN and job.is_double:
            sum_in_runs(<double *>target, <double *>job.source, order, count, job.width)
        elif count > LONGEST_RUN:
            sum_in_runs(<float *>target, <float *>job.source, order, count, job.width)
        else:
            memcpy(target, job.source + order[0] * job.stride, job.stride)
            call.operands[0] = call.operands[1] = fc_operand(target, 0, 0, 1)
            for k in range(1, count):
                call.operands[2] = fc_operand(job.source + order[k] * job.stride, 0, 0, 1)
                job.add(&call)


def merge_rows(cnp.ndarray rows not None, cnp.ndarray values not None, Py_ssize_t height):
    """Each distinct row, ascending, and the sum of its values. The cost ignores `height`."""
    cdef Merge job
    cdef Py_ssize_t k, count = len(values)
    cdef bint is_merged = True
    if cnp.PyArray_NDIM(rows) != 1 or not cnp.PyArray_ISINTEGER(rows) or len(rows) != count:
        raise ValueError(f"a sparse gradient has the rows {brief(rows)} for {brief(values)}")
    if <double>height * count >= 9e18:
        raise ValueError(f"{count} rows of a table of {height} are too many")
    job.add, values = kernel_for(values, row_kernel_index("add")), cnp.PyArray_GETCONTIGUOUS(values)
    # A private copy: the caller's ids could change while the GIL is released.
    rows = rows.astype(np.int64, order="C")
    cdef int64_t *row = <int64_t *>data_of(rows)
    cdef cnp.ndarray keys = np.empty(count, np.int64), starts = np.empty(count + 1, np.int64)
    cdef int64_t *key = <int64_t *>data_of(keys)
    cdef int64_t *start = <int64_t *>data_of(starts)
    for k in range(count):
        if not 0 <= row[k] < height:
            raise ValueError(f"a sparse gradient has row {row[k]}, but there are {height} rows")
        is_merged = is_merged and (k == 0 or row[k - 1] < row[k])
        key[k] = row[k] * count + k
    if is_merged:
        return rows, values
    # Sorting such keys is a stable argsort, and several times faster than NumPy's.
    keys.sort()
    job.rows = 0
    for k in range(count):
        if k == 0 or key[k] >= (row[job.rows - 1] + 1) * count:
            row[job.rows], start[job.rows] = key[k] // count, k
            job.rows += 1
        key[k] -= row[job.rows - 1] * count
    start[job.rows] = count
    cdef cnp.ndarray merged = np.empty((job.rows, *(<object>values).shape[1:]), values.dtype)
    job.source, job.target, job.order, job.starts = data_of(values), data_of(merged), key, start
    job.width = cnp.PyArray_SIZE(values) // count
    job.stride = job.width * cnp.PyArray_ITEMSIZE(values)
    job.is_double = cnp.PyArray_TYPE(values) == cnp.NPY_FLOAT64
    with nogil:
        parallel_for(merge_part, &job, parts_for(count * (5 + 0.1 * job.width), job.rows))
    return rows[:job.rows], merged


cdef struct Block:
    fc_row_kernel kernel
    char *data
    Py_ssize_t size, itemsize
    double sum


cdef struct Squares:
    Block *blocks
    Py_ssize_t count


cdef void square_part(void *shared, Py_ssize_t part, Py_ssize_t parts) noexcept nogil:
    cdef Squares *job = <Squares *>shared
    cdef Block *block
    cdef fc_call call
    cdef Py_ssize_t k
    for k in range(share(job.count, part, parts), share(job.count, part + 1, parts)):
        block = job.blocks + k
        call.operands[1] = fc_operand(block.data, 0, 0, 1)
        block.sum = summed(block.kernel, &call, block.size, block.itemsize)


def norm(list arrays):
    """The square root of the sum of the squares of all elements."""
    cdef Squares job
    cdef cnp.ndarray array
    cdef Block *block
    cdef Py_ssize_t k, size, itemsize, index = row_kernel_index("sum_squares")
    cdef double total = 0
    arrays = [cnp.PyArray_GETCONTIGUOUS(<cnp.ndarray?>given) for given in arrays]
    job.count = 0
    for array in arrays:
        job.count += blocks_in(cnp.PyArray_SIZE(array))
    scratch = np.empty(job.count * sizeof(Block), np.uint8)
    block = job.blocks = <Block *>data_of(scratch)
    for array in arrays:
        size, itemsize = cnp.PyArray_SIZE(array), cnp.PyArray_ITEMSIZE(array)
        for k in range(0, size, BLOCK):
            block.kernel, block.data = kernel_for(array, index), data_of(array) + k * itemsize
            block.size, block.itemsize = min(size - k, BLOCK), itemsize
            block += 1
    with nogil:
        parallel_for(square_part, &job, parts_for(0.08 * BLOCK * job.count, job.count))
    for k in range(job.count):
        total += job.blocks[k].sum
    return sqrt(total)
