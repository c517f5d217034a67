"""Reading rows of a table by id, and adding up the rows that have one id.

The ids are dense int64 that have been checked against the table. A negative one names no row.
"""

from libc.stddef cimport ptrdiff_t
from libc.stdint cimport int64_t
from libc.string cimport memcpy, memset

from fluidc._kernels.dispatch cimport fc_call, fc_operand, fc_row_kernel, kernels_of, row_kernel_index
from fluidc._kernels.launch cimport divide, register
from fluidc._kernels.long_sums cimport LONGEST_RUN, sum_in_runs
from fluidc._kernels.tasks cimport Task, Tensor
from fluidc._kernels.threads cimport share

cdef enum:
    DIGIT_BITS = 8
    DIGITS = 1 << DIGIT_BITS
    FEW_IDS = 32

cdef Py_ssize_t add_kernel = row_kernel_index("add")


cdef inline int64_t *integers_in(const Task *task, ptrdiff_t position) noexcept nogil:
    return <int64_t *>task.tensors[position].data


cdef int prepare_gather(Task *task) noexcept nogil:
    """(out [count, width], table [height, width], ids [count]). The rows of both are dense."""
    cdef const Tensor *out = task.tensors
    return divide(task, out.shape[0] * (5 + 0.05 * out.shape[1] * out.itemsize), out.shape[0])


cdef int run_gather(Task *task, ptrdiff_t part) noexcept nogil:
    cdef const Tensor *out = task.tensors
    cdef const Tensor *table = task.tensors + 1
    cdef const int64_t *ids = integers_in(task, 2)
    cdef ptrdiff_t i, size = out.shape[1] * out.itemsize
    for i in range(share(out.shape[0], part, task.parts), share(out.shape[0], part + 1, task.parts)):
        if ids[i] < 0:
            memset(out.data + i * out.strides[0], 0, size)
        else:
            memcpy(out.data + i * out.strides[0], table.data + ids[i] * table.strides[0], size)
    return 0


cdef int prepare_put(Task *task) noexcept nogil:
    """(table [height, width], rows [count, width], ids [count]), with a row kernel or else -1.

    In turn, each row replaces the one that its id names, or is combined with it. Rows are dense.
    """
    cdef const Tensor *rows = task.tensors + 1
    task.nanoseconds = rows.shape[0] * (5 + 0.05 * rows.shape[1] * rows.itemsize)
    return 0


cdef int run_put(Task *task, ptrdiff_t part) noexcept nogil:
    cdef const Tensor *table = task.tensors
    cdef const Tensor *rows = task.tensors + 1
    cdef const int64_t *ids = integers_in(task, 2)
    cdef ptrdiff_t i
    cdef char *target
    cdef fc_call call
    call.rows, call.line_count, call.cols = 1, 1, rows.shape[1]
    for i in range(rows.shape[0]):
        target = table.data + ids[i] * table.strides[0]
        if task.integers[0] < 0:
            memcpy(target, rows.data + i * rows.strides[0], rows.shape[1] * rows.itemsize)
            continue
        call.operands[0] = call.operands[1] = fc_operand(target, 0, 0, 1)
        call.operands[2] = fc_operand(rows.data + i * rows.strides[0], 0, 0, 1)
        kernels_of(rows.itemsize).row_kernels[task.integers[0]].run(&call)
    return 0


cdef struct Group:
    Tensor distinct, order, starts, ids


cdef int prepare_group(Task *task) noexcept nogil:
    """(distinct [count], order [count], starts [count + 1], ids [count]), with the table's height.

    `distinct` ascends, and ends in -1s. Its k-th id is at `order[starts[k]:starts[k + 1]]`.
    """
    cdef Group *tensors = <Group *>task.tensors
    task.nanoseconds, task.workspace_size = 8.0 * tensors.ids.shape[0], 8 * tensors.ids.shape[0]
    return 0


cdef void sort_by_id(
    int64_t *order, int64_t *spare, ptrdiff_t count, const int64_t *ids, int64_t height
) noexcept nogil:
    """Stable, a digit at a time."""
    cdef ptrdiff_t places[DIGITS]
    cdef ptrdiff_t i, j, total, shift = 0
    cdef int64_t position
    if count <= FEW_IDS:
        for i in range(1, count):
            position, j = order[i], i
            while j and ids[order[j - 1]] > ids[position]:
                order[j] = order[j - 1]
                j -= 1
            order[j] = position
        return
    while shift < 63 and (height - 1) >> shift:
        memset(places, 0, sizeof(places))
        for i in range(count):
            places[ids[order[i]] >> shift & DIGITS - 1] += 1
        total = 0
        for i in range(DIGITS):
            places[i], total = total, total + places[i]
        for i in range(count):
            j = ids[order[i]] >> shift & DIGITS - 1
            spare[places[j]] = order[i]
            places[j] += 1
        memcpy(order, spare, 8 * count)
        shift += DIGIT_BITS


cdef int run_group(Task *task, ptrdiff_t part) noexcept nogil:
    cdef Group *tensors = <Group *>task.tensors
    cdef int64_t *distinct = integers_in(task, 0)
    cdef int64_t *order = integers_in(task, 1)
    cdef int64_t *starts = integers_in(task, 2)
    cdef const int64_t *ids = integers_in(task, 3)
    cdef ptrdiff_t i, count = tensors.ids.shape[0], used = 0, found = 0
    for i in range(count):
        if ids[i] >= 0:
            order[used] = i
            used += 1
    sort_by_id(order, <int64_t *>task.workspace, used, ids, task.integers[0])
    for i in range(used):
        if not found or ids[order[i]] != distinct[found - 1]:
            distinct[found], starts[found] = ids[order[i]], i
            found += 1
    for i in range(found, count):
        distinct[i], starts[i] = -1, used
    starts[count] = used
    return 0


cdef int prepare_add_groups(Task *task) noexcept nogil:
    """(out, values [count, width], distinct, order, starts), all dense, with whether `out` is the table.

    If it is, the sums go to the rows that their ids name. If not, row k gets that of the k-th id.
    Other rows get zeros.
    """
    cdef const Tensor *values = task.tensors + 1
    cdef double rows = values.shape[0] + 0.3 * task.tensors[0].shape[0]
    return divide(task, rows * (5 + 0.025 * values.shape[1] * values.itemsize), values.shape[0])


cdef void add_group(char *out, const Tensor *values, const int64_t *order, ptrdiff_t count) noexcept nogil:
    cdef ptrdiff_t k, width = values.shape[1], size = width * values.itemsize
    cdef fc_row_kernel add = kernels_of(values.itemsize).row_kernels[add_kernel].run
    cdef fc_call call
    # A frequent id is summed in runs, or its total would soon be too large to notice a term.
    if count > LONGEST_RUN and values.itemsize == 8:
        sum_in_runs(<double *>out, <double *>values.data, order, count, width)
    elif count > LONGEST_RUN:
        sum_in_runs(<float *>out, <float *>values.data, order, count, width)
    else:
        memcpy(out, values.data + order[0] * size, size)
        call.rows, call.line_count, call.cols = 1, 1, width
        call.operands[0] = call.operands[1] = fc_operand(out, 0, 0, 1)
        for k in range(1, count):
            call.operands[2] = fc_operand(values.data + order[k] * size, 0, 0, 1)
            add(&call)


cdef inline ptrdiff_t groups_before(const int64_t *starts, ptrdiff_t count, int64_t position) noexcept nogil:
    cdef ptrdiff_t middle, low = 0, high = count
    while low < high:
        middle = (low + high) // 2
        if starts[middle] < position:
            low = middle + 1
        else:
            high = middle
    return low


cdef int run_add_groups(Task *task, ptrdiff_t part) noexcept nogil:
    """A part takes the groups that start in its share of the values."""
    cdef const Tensor *out = task.tensors
    cdef const Tensor *values = task.tensors + 1
    cdef const int64_t *distinct = integers_in(task, 2)
    cdef const int64_t *starts = integers_in(task, 4)
    cdef ptrdiff_t count = values.shape[0], used = starts[count], size = values.shape[1] * values.itemsize
    cdef ptrdiff_t groups = groups_before(starts, count, used), k, row, written
    cdef bint is_table = task.integers[0]
    for k in range(
        groups_before(starts, count, share(used, part, task.parts)),
        groups_before(starts, count, share(used, part + 1, task.parts)),
    ):
        row = distinct[k] if is_table else k
        if is_table:
            written = distinct[k - 1] + 1 if k else 0
            memset(out.data + written * size, 0, (row - written) * size)
        add_group(out.data + row * size, values, integers_in(task, 3) + starts[k], starts[k + 1] - starts[k])
    written = distinct[groups - 1] + 1 if is_table and groups else groups
    row = share(out.shape[0] - written, part, task.parts)
    k = share(out.shape[0] - written, part + 1, task.parts)
    memset(out.data + (written + row) * size, 0, (k - row) * size)
    return 0


cdef struct Choice:
    Tensor chosen, places, count, flags


cdef int prepare_choice(Task *task) noexcept nogil:
    cdef Choice *tensors = <Choice *>task.tensors
    return divide(task, 2.0 * tensors.chosen.shape[0], 1)


cdef int run_choice(Task *task, ptrdiff_t part) noexcept nogil:
    """(the chosen rows, the place of each row, their number, a bool for each row), all dense."""
    cdef Choice *tensors = <Choice *>task.tensors
    cdef int64_t *chosen = <int64_t *>tensors.chosen.data
    cdef int64_t *places = <int64_t *>tensors.places.data
    cdef const char *flags = tensors.flags.data
    cdef ptrdiff_t row, count = 0, rows = tensors.chosen.shape[0]
    cdef bint takes_all = True
    for row in range(rows):
        takes_all &= not flags[row]
    for row in range(rows):
        chosen[row] = places[row] = -1
        if takes_all or flags[row]:
            chosen[count], places[row] = row, count
            count += 1
    (<int64_t *>tensors.count.data)[0] = count
    return 0


register("choose_rows", prepare_choice, run_choice)
register("gather_rows", prepare_gather, run_gather)
register("group_ids", prepare_group, run_group)
register("add_groups", prepare_add_groups, run_add_groups)
register("put_rows", prepare_put, run_put)
