"""Runs a region's calls over every token or row of a batch, without Python and without the GIL.

The parts of a Schedule never wait for each other. Each has a group of sharers, threads that
split its calls and meet only each other.
"""

from libc.stdlib cimport calloc, free
from libc.string cimport memcpy

from fluidc._kernels.dispatch cimport (
    fc_call, fc_operand, fc_product, fc_stream, fc_upcoming, row_kernel_index,
)
from fluidc._kernels.gemm cimport multiply
from fluidc._kernels.long_sums cimport LONGEST_RUN, spill
from fluidc._kernels.threads cimport (
    must_stop, parallel_for, parallel_for_with_help, parts_for, share,
)

SCRATCH_KINDS = (STRIP, STEP, CHUNK)

cdef Py_ssize_t ACCUMULATE = row_kernel_index("accumulate")
cdef Py_ssize_t ACCUMULATE_PRODUCT = row_kernel_index("accumulate_product")

cdef enum:
    KINDS = 8
    MOST_STREAMS = 256
    BEFORE = 0
    IN_LOOP = 1
    AFTER = 2
    # Asking whether to stop reads the clock, so it waits for this much work.
    ELEMENTS_BETWEEN_LOOKS = 1 << 18


# The rows that a chain is to work on: the first one in each kind of buffer, and how many.
cdef struct Rows:
    Run *run
    Chain *chain
    ptrdiff_t first_worker, count
    ptrdiff_t first[KINDS]
    fc_upcoming upcoming
    bint is_odd_step, are_idle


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
        data += rows.first_worker * run.scratch_size
    return data + (rows.first[memory.kind] + skipped) * memory.stride


cdef inline char *outer_row(Run *run, Memory *outer, ptrdiff_t token) noexcept nogil:
    cdef int64_t *place = run.places + 2 * token
    return outer.data + place[0] * outer.stride + place[1] * outer.other


cdef inline bint folds_as_rows(Rows *rows, Call *call) noexcept nogil:
    """Whether the folds of all rows are evenly spaced, so that one product can take them all."""
    cdef ptrdiff_t k, size = call.folds * rows.run.kernels.itemsize
    for k in range(call.operand_count if rows.count > 1 else 0):
        if rows.run.memory[call.operands[k].buffer].stride != call.operands[k].fold * size:
            return False
    return call.folds > 1


cdef void run_product(Rows *rows, Call *call) noexcept nogil:
    cdef Run *run = rows.run
    cdef fc_product p
    cdef ptrdiff_t fold, folds = call.folds, shift = 2 if run.kernels.itemsize == 4 else 3
    p.m, p.a_col, p.addend, p.addend_row = rows.count, 1, NULL, 0
    p.upcoming, p.b_is_cached = &rows.upcoming, run.weights_are_cached
    p.last_panel_first = rows.is_odd_step
    p.c_row = run.memory[call.operands[0].buffer].stride >> shift
    p.a_row = run.memory[call.operands[1].buffer].stride >> shift
    if call.operand_count > 2:
        p.addend_row = run.memory[call.operands[2].buffer].stride >> shift
    if folds_as_rows(rows, call):
        p.m, folds = p.m * folds, 1
        p.c_row, p.a_row = call.operands[0].fold, call.operands[1].fold
        p.addend_row = call.operands[2].fold
    for fold in range(folds):
        p.c = address(rows, &call.operands[0], 0, 0, fold)
        p.a = address(rows, &call.operands[1], 0, 0, fold)
        if call.operand_count > 2:
            p.addend = address(rows, &call.operands[2], 0, 0, fold)
        multiply(p, &run.weights[call.weight], run.sharers)


cdef inline void join_rows(fc_call *call, ptrdiff_t operands, ptrdiff_t itemsize) noexcept nogil:
    """Make one long line of rows that follow each other, so that narrow ones fill the vectors."""
    cdef ptrdiff_t k
    cdef fc_operand *operand
    for k in range(operands):
        operand = &call.operands[k]
        if call.cols == 1:
            if operand.row != 0 and operand.row != itemsize:
                return
        elif operand.row != operand.step * call.cols * itemsize:
            return
    for k in range(operands):
        call.operands[k].step = call.operands[k].row != 0
    call.rows, call.cols = 1, call.rows * call.cols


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
    memcpy(arguments.scalars, call.scalars, sizeof(call.scalars))
    for fold in range(call.folds):
        arguments.rows, arguments.mids, arguments.cols = count, call.mids, call.cols
        for k in range(call.operand_count):
            arguments.operands[k].data = address(rows, &call.operands[k], skipped, worker, fold)
            arguments.operands[k].row = run.memory[call.operands[k].buffer].stride
            arguments.operands[k].mid = call.operands[k].mid * size
            arguments.operands[k].step = call.operands[k].step
        if call.is_pointwise and call.mids == 1 and count > 1:
            join_rows(&arguments, call.operand_count, size)
        run.kernels.row_kernels[call.kernel].run(&arguments)


cdef inline bint stops_after(ptrdiff_t elements, ptrdiff_t *since_last_look) noexcept nogil:
    since_last_look[0] += elements
    if since_last_look[0] < ELEMENTS_BETWEEN_LOOKS:
        return False
    since_last_look[0] = 0
    return must_stop()


cdef void run_strips(void *job, Py_ssize_t piece, Py_ssize_t pieces) noexcept nogil:
    cdef Rows *rows = <Rows *>job
    cdef ptrdiff_t index, count, done = 0, stop = rows.count, elements = 0
    if pieces > 1:
        done, stop = share(rows.count, piece, pieces), share(rows.count, piece + 1, pieces)
    while done < stop:
        count = min(rows.chain.strip, stop - done)
        for index in range(rows.chain.first, rows.chain.stop):
            if not (rows.are_idle and rows.run.calls[index].may_rest):
                run_call(rows, &rows.run.calls[index], done, count, rows.first_worker + piece)
        done += count
        if stops_after(count * rows.chain.elements, &elements):
            return


cdef void run_rows(Run *run, ptrdiff_t count) noexcept nogil:
    """A map: its one chain, on rows that the threads share out."""
    cdef Rows rows
    cdef int kind
    rows.run, rows.chain, rows.first_worker, rows.count = run, run.chains, 0, count
    rows.are_idle = False
    for kind in range(KINDS):
        rows.first[kind] = 0
    parallel_for(run_strips, &rows, run.sharers)


cdef void run_phase(
    Rows *rows, int phase, ptrdiff_t first, ptrdiff_t stop, ptrdiff_t chunk_start
) noexcept nogil:
    cdef Run *run = rows.run
    cdef ptrdiff_t index
    cdef double nanoseconds
    rows.count = stop - first
    rows.first[<int>TOKEN], rows.first[<int>CHUNK] = first, first - chunk_start
    for index in range(run.chain_count):
        rows.chain = &run.chains[index]
        if rows.chain.phase != phase:
            continue
        if run.calls[rows.chain.first].kernel == PRODUCT:
            if not (rows.are_idle and run.calls[rows.chain.first].may_rest):
                run_product(rows, &run.calls[rows.chain.first])
        elif run.sharers > 1 and rows.count > 1:
            # Half, since the rows must travel to the other cores and back.
            nanoseconds = rows.count * rows.chain.elements * run.kernels.element_time / 2
            parallel_for(run_strips, rows, parts_for(nanoseconds, min(rows.count, run.sharers)))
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
    token = tokens[step + 1]
    stops = [min(token + ahead, tokens[run.first_step[part + 1]]), stop, token]
    for i in range(run.buffer_count):
        if run.memory[i].kind == OUTER:
            lines = (run.buffers[i].width * run.kernels.itemsize + 63) // 64
            first = firsts[run.buffers[i].phase]
            stop = min(stops[run.buffers[i].phase], first + MOST_STREAMS - count)
            for token in range(first, stop):
                streams[count] = fc_stream(outer_row(run, &run.memory[i], token), 64, lines)
                count += 1
    return fc_upcoming(streams, streams + count)


cdef inline ptrdiff_t width_of_sum(Run *run, Call *call) noexcept nogil:
    """If the call adds a step's share to a sequence's own gradient, that one's width; else 0."""
    if call.kernel == ACCUMULATE or call.kernel == ACCUMULATE_PRODUCT:
        return run.buffers[call.operands[0].buffer].width
    return 0


cdef double *new_totals(Run *run, ptrdiff_t part) noexcept nogil:
    """Zeros for the sums that a part's sequences take over their steps. NULL if there are none, or
    if they are short enough for their own precision."""
    cdef ptrdiff_t i, width = 0, steps = run.first_step[part + 1] - run.first_step[part]
    if steps <= 2 * LONGEST_RUN or run.kernels.itemsize == sizeof(double):
        return NULL
    for i in range(run.chains[run.chain_count - 1].stop if run.chain_count else 0):
        width += width_of_sum(run, &run.calls[i])
    if not width:
        return NULL
    cdef ptrdiff_t sequences = run.first_sequence[part + 1] - run.first_sequence[part]
    return <double *>calloc(sequences * width, sizeof(double))


cdef void spill_sums(Run *run, ptrdiff_t part, double *totals, bint are_final) noexcept nogil:
    """Move a part's running sums into `totals`. Final totals go back to where the sums were."""
    cdef ptrdiff_t i, sequence, j, width
    cdef Memory *memory
    cdef float *sums
    for i in range(run.chains[run.chain_count - 1].stop):
        width = width_of_sum(run, &run.calls[i])
        if not width:
            continue
        memory = &run.memory[run.calls[i].operands[0].buffer]
        for sequence in range(run.first_sequence[part], run.first_sequence[part + 1]):
            sums = <float *>(memory.data + sequence * memory.stride)
            spill(totals, sums, width)
            if are_final:
                for j in range(width):
                    sums[j] = totals[j]
            totals += width


cdef void run_part(void *job, Py_ssize_t part, Py_ssize_t parts) noexcept nogil:
    cdef Run *run = <Run *>job
    cdef Rows rows
    cdef int64_t *token = run.first_token
    # The steps still to do are [begin, end), and this chunk's are [low, high).
    cdef ptrdiff_t begin = run.first_step[part], end = run.first_step[part + 1], low, high, i, step
    cdef fc_stream streams[MOST_STREAMS]
    cdef double *totals = new_totals(run, part)
    cdef ptrdiff_t steps_in_sums = 0
    rows.run, rows.first_worker, rows.upcoming = run, part * run.sharers, fc_upcoming(NULL, NULL)
    rows.is_odd_step = rows.are_idle = False
    rows.first[<int>STEP] = rows.first[<int>SHARED] = 0
    rows.first[<int>SEQUENCE] = run.first_sequence[part]
    while begin < end and not must_stop():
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
        steps_in_sums += high - low
        if totals and (steps_in_sums >= LONGEST_RUN or begin == end):
            spill_sums(run, part, totals, begin == end)
            steps_in_sums = 0
    free(totals)


cdef inline bint is_set(Run *run, Memory *flags, ptrdiff_t row) noexcept nogil:
    if flags == NULL:
        return False
    cdef char *flag = flags.data + row * flags.stride
    return (<float *>flag)[0] != 0 if run.kernels.itemsize == 4 else (<double *>flag)[0] != 0


cdef inline bint is_any_set(Run *run, Memory *flags, ptrdiff_t row, ptrdiff_t stop) noexcept nogil:
    while row < stop and not is_set(run, flags, row):
        row += 1
    return row < stop


cdef void repeat_part(void *job, Py_ssize_t part, Py_ssize_t parts) noexcept nogil:
    cdef Repeat *repeat = <Repeat *>job
    cdef Run *run = repeat.run
    cdef Rows rows
    cdef ptrdiff_t first = share(repeat.rows, part, parts), stop = share(repeat.rows, part + 1, parts)
    cdef ptrdiff_t low, high, token, step = repeat.taken[part], i, per_row = 0, elements = 0
    for i in range(run.chain_count):
        per_row += run.chains[i].elements
    rows.run, rows.first_worker, rows.upcoming = run, part * run.sharers, fc_upcoming(NULL, NULL)
    rows.first[<int>SHARED] = 0
    while step < repeat.most and not is_any_set(run, repeat.failed, first, stop):
        if step >= repeat.least and not is_any_set(run, repeat.running, first, stop):
            break
        rows.is_odd_step, token, high = step % 2, step * repeat.rows, first
        # Neighbours that are all idle, or all not, run together.
        while high < stop:
            low, rows.are_idle = high, is_set(run, repeat.idle, high)
            while high < stop and is_set(run, repeat.idle, high) == rows.are_idle:
                high += 1
            rows.first[<int>STEP], rows.first[<int>SEQUENCE] = low - first, low
            run_phase(&rows, IN_LOOP, token + low, token + high, token + low)
        step += 1
        if stops_after((stop - first) * per_row, &elements):
            break
    repeat.taken[part] = step


cdef void run_steps(Repeat *repeat) noexcept nogil:
    """Parts never wait for each other: one whose rows finish early catches up afterwards."""
    cdef Run *run = repeat.run
    cdef ptrdiff_t part, fewest = -1
    repeat.least = 1
    for part in range(run.parts):
        repeat.taken[part] = 0
    while fewest < repeat.least and not is_any_set(run, repeat.failed, 0, repeat.rows):
        parallel_for_with_help(repeat_part, repeat, run.parts, run.parts * run.sharers)
        if must_stop():
            return
        fewest = repeat.most
        for part in range(run.parts):
            fewest = min(fewest, repeat.taken[part])
            repeat.least = max(repeat.least, repeat.taken[part])
