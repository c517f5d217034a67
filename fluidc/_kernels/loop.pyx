"""Runs a compiled step over every token of a batch, without Python and without the GIL.

The parts of a Schedule never wait for each other. With a single part, each call may be split over
the threads instead.
"""

cimport numpy as cnp
from libc.stddef cimport ptrdiff_t
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from fluidc._kernels.dispatch cimport (
    FC_OPERANDS, FC_SCALARS, fc_call, fc_kernels, fc_product, fc_stream, fc_upcoming,
    kernels_for, row_kernel_index,
)
from fluidc._kernels.gemm cimport Prepared, Weights, multiply, new_bytes
from fluidc._kernels.schedule cimport Schedule
from fluidc._kernels.threads cimport parallel_for, parts_for, share

import numpy as np

cnp.import_array()

# A buffer has a row for each...
cpdef enum:
    STRIP        # row of the strip that a chain is working on
    STEP         # running sequence of a part
    CHUNK        # token in a few steps of a part
    TOKEN        # token
    SEQUENCE     # sequence, in the schedule's order
    SHARED       # (there is only one)
    PARTIAL_SUM  # worker
    OUTER        # token, in the caller's own order

SCRATCH_KINDS = (STRIP, STEP, CHUNK)

cdef enum:
    KINDS = 8
    MOST_STREAMS = 256
    GATHER = -1
    SCATTER = -2
    PRODUCT = -3
    BEFORE = 0
    IN_LOOP = 1
    AFTER = 2


cdef struct Buffer:
    int kind
    ptrdiff_t width, stride, strip
    # For an OUTER buffer, when it is gathered or scattered.
    int phase

cdef struct Operand:
    ptrdiff_t buffer, offset, fold, mid, step

cdef struct Call:
    ptrdiff_t kernel, weight, folds, mids, cols, operand_count
    double scalars[FC_SCALARS]
    Operand operands[FC_OPERANDS]

cdef struct Chain:
    int phase
    ptrdiff_t strip, first, stop, elements

# A buffer in one run. Strides are in bytes; `other` is that of an OUTER array's steps.
cdef struct Memory:
    char *data
    int kind
    ptrdiff_t stride, other

cdef struct Run:
    const fc_kernels *kernels
    Buffer *buffers
    Call *calls
    Chain *chains
    Memory *memory
    Weights *weights
    int64_t *first_sequence
    int64_t *first_step
    int64_t *first_token
    int64_t *places
    ptrdiff_t chain_count, buffer_count, chunk_rows, scratch_size, workers
    bint backward, may_split, weights_are_cached

# The rows that a chain is to work on: the first one in each kind of buffer, and how many.
cdef struct Rows:
    Run *run
    Chain *chain
    ptrdiff_t part, count
    ptrdiff_t first[KINDS]
    fc_upcoming upcoming
    bint is_odd_step


cdef inline char *address(
    Rows *rows, Operand *operand, ptrdiff_t skipped, ptrdiff_t worker, ptrdiff_t fold
) noexcept nogil:
    cdef Run *run = rows.run
    cdef Memory *memory = &run.memory[operand.buffer]
    cdef char *data = memory.data + (operand.offset + fold * operand.fold) * run.kernels.itemsize
    if memory.kind == STRIP:
        return data + worker * run.scratch_size
    if memory.kind == PARTIAL_SUM:
        return data + worker * memory.other
    if memory.kind == STEP or memory.kind == CHUNK:
        data += rows.part * run.scratch_size
    return data + (rows.first[memory.kind] + skipped) * memory.stride


cdef inline char *outer_row(Run *run, Memory *outer, ptrdiff_t token) noexcept nogil:
    cdef int64_t *place = run.places + 2 * token
    return outer.data + place[0] * outer.stride + place[1] * outer.other


cdef void run_product(Rows *rows, Call *call) noexcept nogil:
    cdef Run *run = rows.run
    cdef fc_product p
    cdef ptrdiff_t fold, shift = 2 if run.kernels.itemsize == 4 else 3
    p.m, p.a_col, p.addend, p.addend_row = rows.count, 1, NULL, 0
    p.upcoming, p.b_is_cached = &rows.upcoming, run.weights_are_cached
    p.last_panel_first = rows.is_odd_step
    p.c_row = run.memory[call.operands[0].buffer].stride >> shift
    p.a_row = run.memory[call.operands[1].buffer].stride >> shift
    for fold in range(call.folds):
        p.c = address(rows, &call.operands[0], 0, 0, fold)
        p.a = address(rows, &call.operands[1], 0, 0, fold)
        if call.operand_count > 2:
            p.addend = address(rows, &call.operands[2], 0, 0, fold)
            p.addend_row = run.memory[call.operands[2].buffer].stride >> shift
        multiply(p, &run.weights[call.weight], run.may_split)


cdef void run_call(
    Rows *rows, Call *call, ptrdiff_t skipped, ptrdiff_t count, ptrdiff_t worker
) noexcept nogil:
    cdef Run *run = rows.run
    cdef fc_call arguments
    cdef ptrdiff_t k, fold, size = run.kernels.itemsize
    cdef Memory *outer
    cdef char *near
    cdef char *far
    if call.kernel < 0:
        near = address(rows, &call.operands[0], skipped, worker, 0)
        outer = &run.memory[call.operands[1].buffer]
        for k in range(count):
            far = outer_row(run, outer, rows.first[<int>TOKEN] + skipped + k)
            if call.kernel == GATHER:
                memcpy(near, far, call.cols * size)
            else:
                memcpy(far, near, call.cols * size)
            near += run.memory[call.operands[0].buffer].stride
        return
    arguments.rows, arguments.mids, arguments.cols = count, call.mids, call.cols
    memcpy(arguments.scalars, call.scalars, sizeof(call.scalars))
    for fold in range(call.folds):
        for k in range(call.operand_count):
            arguments.operands[k].data = address(rows, &call.operands[k], skipped, worker, fold)
            arguments.operands[k].row = run.memory[call.operands[k].buffer].stride
            arguments.operands[k].mid = call.operands[k].mid * size
            arguments.operands[k].step = call.operands[k].step
        run.kernels.row_kernels[call.kernel].run(&arguments)


cdef void run_strips(void *job, Py_ssize_t piece, Py_ssize_t pieces) noexcept nogil:
    cdef Rows *rows = <Rows *>job
    cdef ptrdiff_t index, count, done = 0, stop = rows.count
    if pieces > 1:
        done, stop = share(rows.count, piece, pieces), share(rows.count, piece + 1, pieces)
    while done < stop:
        count = min(rows.chain.strip, stop - done)
        for index in range(rows.chain.first, rows.chain.stop):
            run_call(rows, &rows.run.calls[index], done, count, rows.part + piece)
        done += count


cdef void run_phase(
    Rows *rows, int phase, ptrdiff_t first, ptrdiff_t stop, ptrdiff_t chunk_start
) noexcept nogil:
    cdef Run *run = rows.run
    cdef ptrdiff_t index
    rows.count = stop - first
    rows.first[<int>TOKEN], rows.first[<int>CHUNK] = first, first - chunk_start
    for index in range(run.chain_count):
        rows.chain = &run.chains[index]
        if rows.chain.phase != phase:
            continue
        if run.calls[rows.chain.first].kernel == PRODUCT:
            run_product(rows, &run.calls[rows.chain.first])
        elif run.may_split and rows.count > 1:
            parallel_for(
                run_strips, rows,
                parts_for(0.04 * rows.count * rows.chain.elements, min(rows.count, run.workers)),
            )
        else:
            run_strips(rows, 0, 1)


cdef fc_upcoming upcoming_rows(
    Run *run, ptrdiff_t part, ptrdiff_t step, ptrdiff_t chunk_rows, fc_stream *streams
) noexcept nogil:
    """What is needed soon after `step`, and is too much to have stayed in the cache."""
    cdef ptrdiff_t following = step - 1 if run.backward else step + 1
    cdef ptrdiff_t i, token, first = 0, stop = 0, ahead, lines, count = 0
    cdef int64_t *tokens = run.first_token
    cdef ptrdiff_t[3] firsts, stops
    cdef Memory *memory
    if run.first_step[part] <= following < run.first_step[part + 1]:
        first, stop = tokens[following], tokens[following + 1]
    for i in range(run.buffer_count):
        memory = &run.memory[i]
        if memory.kind == TOKEN and count < MOST_STREAMS:
            lines = (stop - first) * memory.stride // 64
            streams[count] = fc_stream(memory.data + first * memory.stride, 64, lines)
            count += 1
    # The caller's rows are next copied for the next chunk, in the next step, or for this chunk.
    ahead = -chunk_rows if run.backward else chunk_rows
    firsts = [max(tokens[step] + ahead, tokens[run.first_step[part]]), first, tokens[step]]
    stops = [min(tokens[step + 1] + ahead, tokens[run.first_step[part + 1]]), stop, tokens[step + 1]]
    for i in range(run.buffer_count):
        if run.memory[i].kind == OUTER:
            lines = (run.buffers[i].width * run.kernels.itemsize + 63) // 64
            first = firsts[run.buffers[i].phase]
            for token in range(first, min(stops[run.buffers[i].phase], first + MOST_STREAMS - count)):
                streams[count] = fc_stream(outer_row(run, &run.memory[i], token), 64, lines)
                count += 1
    return fc_upcoming(streams, streams + count)


cdef void run_part(void *job, Py_ssize_t part, Py_ssize_t parts) noexcept nogil:
    cdef Run *run = <Run *>job
    cdef Rows rows
    cdef int64_t *token = run.first_token
    # The steps still to do are [begin, end), and this chunk's are [low, high).
    cdef ptrdiff_t begin = run.first_step[part], end = run.first_step[part + 1], low, high, i, step
    cdef fc_stream streams[MOST_STREAMS]
    rows.run, rows.part, rows.upcoming = run, part, fc_upcoming(NULL, NULL)
    rows.is_odd_step = False
    rows.first[<int>STEP] = rows.first[<int>SHARED] = 0
    rows.first[<int>SEQUENCE] = run.first_sequence[part]
    while begin < end:
        if run.backward:
            low, high = end - 1, end
            while low > begin and token[high] - token[low - 1] <= run.chunk_rows:
                low -= 1
            end = low
        else:
            low, high = begin, begin + 1
            while high < end and token[high + 1] - token[low] <= run.chunk_rows:
                high += 1
            begin = high
        run_phase(&rows, BEFORE, token[low], token[high], token[low])
        for i in range(high - low):
            step = high - 1 - i if run.backward else low + i
            # Only a product of several rows has the time to prefetch.
            if token[step + 1] - token[step] > 3:
                rows.upcoming = upcoming_rows(run, part, step, token[high] - token[low], streams)
            rows.is_odd_step = not rows.is_odd_step
            run_phase(&rows, IN_LOOP, token[step], token[step + 1], token[low])
        run_phase(&rows, AFTER, token[low], token[high], token[low])


cdef inline void *data_of(cnp.ndarray array) noexcept:
    return cnp.PyArray_DATA(array)


cdef bint has_dense_rows(cnp.ndarray array, int leading_axes, ptrdiff_t width) noexcept:
    cdef ptrdiff_t size = cnp.PyArray_ITEMSIZE(array)
    cdef int axis
    for axis in range(cnp.PyArray_NDIM(array) - 1, leading_axes - 1, -1):
        if cnp.PyArray_DIM(array, axis) > 1 and cnp.PyArray_STRIDE(array, axis) != size:
            return False
        size *= cnp.PyArray_DIM(array, axis)
    return size == width * cnp.PyArray_ITEMSIZE(array)


cdef class Program:
    """Immutable, so any number of threads can run it at once.

    buffers   (kind, width, stride, rows of a strip)
    chains    (phase, rows of a strip, calls)
    a call    (kernel, grid, scalars, operands, the weight's number)
    operand   (buffer, offset, and strides along the grid)
    """

    cdef cnp.ndarray buffers, calls, chains
    cdef Py_ssize_t buffer_count, chain_count, chunk_rows

    def __init__(self, list buffers, list chains, Py_ssize_t chunk_rows):
        cdef Chain *chain
        cdef Call *call
        cdef Py_ssize_t i, k, count = 0
        self.buffer_count, self.chain_count, self.chunk_rows = len(buffers), len(chains), chunk_rows
        self.buffers = np.zeros(len(buffers) * sizeof(Buffer), np.uint8)
        self.chains = np.zeros(len(chains) * sizeof(Chain), np.uint8)
        self.calls = np.zeros(sum([len(entry[2]) for entry in chains]) * sizeof(Call), np.uint8)
        for i, (kind, width, stride, strip) in enumerate(buffers):
            (<Buffer *>data_of(self.buffers))[i] = Buffer(kind, width, stride, strip, 0)
        for i, (phase, strip, calls) in enumerate(chains):
            chain = <Chain *>data_of(self.chains) + i
            chain[0] = Chain(phase, strip, count, count + len(calls), 0)
            for name, grid, scalars, operands, weight in calls:
                call = <Call *>data_of(self.calls) + count
                count += 1
                special = {"gather": GATHER, "scatter": SCATTER, "product": PRODUCT}
                call.kernel = special[name] if name in special else row_kernel_index(name)
                call.folds, call.mids, call.cols = grid
                call.weight, call.operand_count = weight, len(operands)
                chain.elements += call.folds * call.mids * call.cols * call.operand_count
                for k, scalar in enumerate(scalars):
                    call.scalars[k] = scalar
                for k, (buffer, offset, fold, mid, step) in enumerate(operands):
                    call.operands[k] = Operand(buffer, offset, fold, mid, step)
                    (<Buffer *>data_of(self.buffers))[<Py_ssize_t>buffer].phase = phase

    def run(
        self, Schedule schedule not None, list arrays, list weights, cnp.dtype dtype not None,
        bint backward,
    ):
        """`arrays` has an entry per buffer. Those left at None are made here and filled in."""
        cdef Run run
        cdef Py_ssize_t i, rows
        cdef Buffer *buffer
        cdef ptrdiff_t weight_count = 0
        cdef int kind = dtype.type_num
        cdef cnp.npy_intp words = (
            self.buffer_count * sizeof(Memory) + len(weights) * sizeof(Weights)
        ) // 4 + 2
        cdef cnp.ndarray scratch, tables = cnp.PyArray_EMPTY(1, &words, kind, 0)
        if len(arrays) != self.buffer_count:
            raise ValueError(f"expected {self.buffer_count} arrays, but got {len(arrays)}")
        run.kernels, run.memory = kernels_for(tables), <Memory *>data_of(tables)
        run.weights = <Weights *>(run.memory + self.buffer_count)
        for i in range(len(weights)):
            run.weights[i] = (<Prepared?>weights[i]).weights
            weight_count += run.weights[i].k * run.weights[i].n
        run.weights_are_cached = weight_count * run.kernels.itemsize < 512 << 10
        run.buffers, run.buffer_count = <Buffer *>data_of(self.buffers), self.buffer_count
        run.calls, run.chains = <Call *>data_of(self.calls), <Chain *>data_of(self.chains)
        run.chain_count, run.backward, run.scratch_size = self.chain_count, backward, 0
        run.chunk_rows = max(min(self.chunk_rows, schedule.tokens), schedule.widest)
        run.first_sequence, run.first_step = schedule.first_sequence, schedule.first_step
        run.first_token, run.places = schedule.first_token, schedule.places
        run.workers, run.may_split = schedule.workers, schedule.workers > schedule.parts
        for i in range(self.buffer_count):
            buffer = <Buffer *>data_of(self.buffers) + i
            run.memory[i] = Memory(NULL, buffer.kind, buffer.stride * run.kernels.itemsize, 0)
            if buffer.kind > CHUNK:
                arrays[i] = bind(&run.memory[i], buffer, arrays[i], schedule, kind)
                continue
            rows = schedule.widest if buffer.kind == STEP else run.chunk_rows
            rows = min(rows, buffer.strip) if buffer.kind == STRIP else rows
            run.memory[i].other = run.scratch_size
            run.scratch_size += (rows * run.memory[i].stride + 63) // 64 * 64
        scratch = new_bytes(run.scratch_size * schedule.workers)
        for i in range(self.buffer_count):
            if run.memory[i].kind <= CHUNK:
                run.memory[i].data = <char *>data_of(scratch) + run.memory[i].other
        with nogil:
            parallel_for(run_part, &run, schedule.parts)


cdef cnp.ndarray bind(Memory *memory, Buffer *buffer, given, Schedule schedule, int kind):
    """Point `memory` at an array that is checked to hold the buffer; returns that array."""
    cdef cnp.ndarray array
    cdef cnp.npy_intp shape[2]
    cdef int leading = 1 + (buffer.kind == OUTER and schedule.is_padded)
    cdef int axis = schedule.batch_axis if leading == 2 else 0
    cdef ptrdiff_t rows = schedule.batch, width = buffer.width
    if buffer.kind == TOKEN:
        rows, width = schedule.tokens, buffer.stride
    elif buffer.kind == PARTIAL_SUM:
        # Padded to a cache line, so that workers do not share one.
        rows, width = schedule.workers, (width + 15) // 16 * 16
    elif buffer.kind == SHARED:
        leading = 0
    elif buffer.kind == OUTER and not schedule.is_padded:
        rows = schedule.steps
    if given is None:
        shape[0], shape[1] = rows, width
        if buffer.kind == TOKEN:
            given = cnp.PyArray_EMPTY(2, shape, kind, 0)
        else:
            given = cnp.PyArray_ZEROS(2, shape, kind, 0)
    array = <cnp.ndarray?>given
    if not has_dense_rows(array, leading, width) or (
        buffer.kind != OUTER and not cnp.PyArray_IS_C_CONTIGUOUS(array)
    ):
        array = array.copy()
    if (
        cnp.PyArray_TYPE(array) != kind
        or cnp.PyArray_NDIM(array) < leading
        or (rows and schedule.steps and not has_dense_rows(array, leading, width))
        or (leading and cnp.PyArray_DIM(array, axis) != rows)
        or (leading == 2 and cnp.PyArray_DIM(array, 1 - axis) != schedule.steps)
    ):
        raise ValueError(f"{array.dtype}{list((<object>array).shape)} does not fit the loop")
    memory.data = <char *>data_of(array)
    if buffer.kind == OUTER:
        memory.stride = cnp.PyArray_STRIDE(array, axis)
        memory.other = cnp.PyArray_STRIDE(array, 1 - axis) if leading == 2 else 0
    elif buffer.kind == PARTIAL_SUM or buffer.kind == SHARED:
        memory.stride, memory.other = 0, width * cnp.PyArray_ITEMSIZE(array)
    return array


def fingerprint(list arrays, Py_ssize_t ragged):
    """Bytes that tell dtypes and shapes apart, but not the row counts of the first `ragged` arrays.

    None if they are too many, or one is not an array.
    """
    cdef int64_t words[512]
    cdef Py_ssize_t i, axis, rank, count = 0
    for i in range(len(arrays)):
        array = arrays[i]
        if not isinstance(array, cnp.ndarray) or count + cnp.PyArray_NDIM(array) >= 512:
            return None
        rank = cnp.PyArray_NDIM(array)
        words[count] = cnp.PyArray_TYPE(array) << 8 | rank
        count += 1
        for axis in range(i < ragged, rank):
            words[count] = cnp.PyArray_DIM(array, axis)
            count += 1
    return (<char *>words)[:8 * count]
