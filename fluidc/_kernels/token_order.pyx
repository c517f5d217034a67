"""The order in which a compiled loop visits the tokens of a batch.

Sequences are dealt to parts, each with its own threads, and sorted by length within a part. A part's
tokens are numbered step by step, so each step is a run of rows that only ever shrinks.

Sequences a, b, c and d of lengths 2, 4, 3 and 1, on two threads:

    part         0               1
    sequences    b d             c a            order = [1, 3, 2, 0]
    step         0     1  2  3   0     1     2  first_step = [0, 4, 7]
    token        0  1  2  3  4   5  6  7  8  9  first_token = [0, 2, 3, 4, 5, 7, 9, 10]
    place        b0 d0 b1 b2 b3  c0 a0 c1 a1 c2
"""

from libc.stdlib cimport qsort
from libc.string cimport memset

from fluidc._kernels.launch cimport register
from fluidc._kernels.tasks cimport Task, is_given
from fluidc._kernels.threads cimport share

cpdef enum:
    # Each sequence has `steps` tokens, of which it may use fewer.
    PADDED
    # There are `steps` rows, which offsets divide into sequences.
    END_TO_END
    # There are `steps` rows: the first token of each sequence, then the second, and so on.
    PACKED

cpdef enum:
    # The rows of the tensor of orders. The sequence at each place of the loop, and its inverse.
    ORDER
    PLACE
    # The sequences from the longest to the shortest, and its inverse.
    RANKED
    RANK
    ORDER_ROWS


cdef struct Sequence:
    int64_t length, number, start, part

# The task's integers.
cdef struct Batch:
    int64_t size, steps, layout, is_reversed, parts


cdef int longest_first(const void *first, const void *second) noexcept nogil:
    cdef const Sequence *a = <const Sequence *>first
    cdef const Sequence *b = <const Sequence *>second
    if a.length != b.length:
        return -1 if a.length > b.length else 1
    return -1 if a.number < b.number else 1


cdef struct OrderTensors:
    Tensor table, orders, lengths


cdef int prepare_order(Task *task) noexcept nogil:
    """(the table, the orders, lengths or offsets). A batch of one length has None for those two."""
    cdef OrderTensors *tensors = <OrderTensors *>task.tensors
    cdef const Batch *batch = <const Batch *>task.integers
    task.nanoseconds = tensors.table.shape[0] + (60.0 * batch.size if is_given(&tensors.lengths) else 0)
    task.workspace_size = 2 * batch.size * sizeof(Sequence) + 16 * batch.parts
    if batch.layout == PACKED:
        task.workspace_size += 8 * (batch.steps + 1)
    return 0


cdef bint read_sequences(Sequence *sequences, const Batch *batch, const int64_t *given) noexcept nogil:
    """False if they do not fill the rows exactly."""
    cdef int64_t i, length, total = 0
    for i in range(batch.size):
        if given == NULL:
            length = batch.steps
        elif batch.layout == PADDED:
            length = min(max(given[i], 0), batch.steps)
        else:
            if batch.layout == END_TO_END and (given[i] != total or given[i + 1] < total):
                return False
            length = given[i + 1] - total if batch.layout == END_TO_END else given[i]
            if not 0 <= length <= batch.steps - total:
                return False
            if batch.layout == PACKED and i and length > sequences[i - 1].length:
                return False
        sequences[i] = Sequence(length, i, total, 0)
        total += length
    return batch.layout == PADDED or total == batch.steps


cdef void deal(
    Sequence *dealt, Sequence *ranked, const Batch *batch, int64_t *first_sequence, int64_t *load
) noexcept nogil:
    """Longest first, each sequence goes to the part that has the least to do so far.

    A part's longest sequence counts twice: its last steps read all weights for a row or two.
    """
    cdef int64_t *count = load + batch.parts
    cdef int64_t i, part, lightest
    memset(load, 0, 16 * batch.parts)
    for i in range(batch.size):
        lightest = 0
        for part in range(1, batch.parts):
            if load[part] < load[lightest]:
                lightest = part
        ranked[i].part = lightest
        load[lightest] += ranked[i].length * (1 if count[lightest] else 2)
        count[lightest] += 1
    for part in range(batch.parts):
        first_sequence[part + 1] = first_sequence[part] + count[part]
        count[part] = first_sequence[part]
    for i in range(batch.size):
        dealt[count[ranked[i].part]] = ranked[i]
        count[ranked[i].part] += 1


cdef void find_packed_starts(int64_t *starts, const Sequence *ranked, int64_t running) noexcept nogil:
    cdef int64_t step
    starts[0] = 0
    for step in range(ranked[0].length):
        while ranked[running - 1].length <= step:
            running -= 1
        starts[step + 1] = starts[step] + running


cdef void list_tokens(
    TokenOrder table, const Sequence *dealt, const Batch *batch, const int64_t *packed_starts
) noexcept nogil:
    cdef int64_t i, part, step, time, first, stop, token = 0, steps_so_far = 0
    for part in range(batch.parts):
        table.first_step[part] = steps_so_far
        first, stop = table.first_sequence[part], table.first_sequence[part + 1]
        for step in range(dealt[first].length if first < stop else 0):
            table.first_token[steps_so_far] = token
            steps_so_far += 1
            while dealt[stop - 1].length <= step:
                stop -= 1
            for i in range(first, stop):
                time = dealt[i].length - 1 - step if batch.is_reversed else step
                if batch.layout == PADDED:
                    table.places[2 * token], table.places[2 * token + 1] = dealt[i].number, time
                elif batch.layout == END_TO_END:
                    table.places[2 * token], table.places[2 * token + 1] = dealt[i].start + time, 0
                else:
                    table.places[2 * token] = packed_starts[time] + dealt[i].number
                    table.places[2 * token + 1] = 0
                token += 1
    table.first_step[batch.parts], table.first_token[steps_so_far] = steps_so_far, token
    table.token_count[0] = token


cdef int run_order(Task *task, ptrdiff_t part) noexcept nogil:
    cdef OrderTensors *tensors = <OrderTensors *>task.tensors
    cdef const Batch *batch = <const Batch *>task.integers
    cdef TokenOrder table = token_order_in(&tensors.table, batch.parts)
    cdef int64_t *orders = <int64_t *>tensors.orders.data
    cdef Sequence *ranked = <Sequence *>task.workspace
    cdef Sequence *dealt = ranked + batch.size
    cdef int64_t *load = <int64_t *>(dealt + batch.size)
    cdef int64_t *packed_starts = load + 2 * batch.parts
    cdef int64_t i, size = batch.size
    if not read_sequences(ranked, batch, <int64_t *>tensors.lengths.data):
        return 1
    if not is_given(&tensors.lengths):
        for i in range(batch.parts + 1):
            table.first_sequence[i] = share(size, i, batch.parts)
        list_tokens(table, ranked, batch, NULL)
        return 0
    qsort(ranked, size, sizeof(Sequence), longest_first)
    table.first_sequence[0] = 0
    deal(dealt, ranked, batch, table.first_sequence, load)
    for i in range(size):
        orders[ORDER * size + i], orders[PLACE * size + dealt[i].number] = dealt[i].number, i
        orders[RANKED * size + i], orders[RANK * size + ranked[i].number] = ranked[i].number, i
    if batch.layout == PACKED:
        find_packed_starts(packed_starts, ranked, size)
    list_tokens(table, dealt, batch, packed_starts)
    return 0


register("order_tokens", prepare_order, run_order)
