"""The tasks that run a region's calls: over the rows of a map, the tokens of a scan, or the steps
of a while."""

from libc.stddef cimport ptrdiff_t
from libc.stdint cimport int64_t
from libc.string cimport memset

from fluidc._kernels.calls cimport (
    AFTER, BEFORE, IN_LOOP, OUTER, PRODUCT, SEQUENCE, SHARED, STEP, TOKEN, Buffer, Call, Header,
    Memory, Region, Rows, begin_part, operands_of, outer_row, prepare_region, run_chain, run_phase,
)
from fluidc._kernels.dispatch cimport fc_stream, fc_upcoming
from fluidc._kernels.division cimport CHUNKS, FEWEST_CHUNK_ROWS, should_stagger
from fluidc._kernels.launch cimport register
from fluidc._kernels.long_sums cimport LONGEST_RUN, spill
from fluidc._kernels.tasks cimport Task
from fluidc._kernels.threads cimport count_to, must_stop, parallel_for, share, wait_for
from fluidc._kernels.token_order cimport TokenOrder, token_order_in

cdef enum:
    MOST_STREAMS = 256
    # A scan's extras are tensors: its order of tokens, how many steps each of its parts has done,
    # and the same of the scan whose results it reads as they appear.
    TOKEN_ORDER = 0
    OWN_PROGRESS = 1
    AWAITED_PROGRESS = 2
    # A while's are the buffers that say which rows are running, have failed, and are idle; and two
    # tensors, of the steps that each part has taken by the end of this task, and before it.
    RUNNING = 0
    FAILED = 1
    IDLE = 2
    TAKEN = 3
    TAKEN_EARLIER = 4

cdef double NANOSECONDS_BETWEEN_LOOKS = 1e6


cdef inline const Header *header_of(const Task *task) noexcept nogil:
    return <const Header *>task.integers


cdef inline int64_t *counter_of(const Task *task, int extra, ptrdiff_t part) noexcept nogil:
    cdef ptrdiff_t tensor = header_of(task).extras[extra]
    if tensor < 0:
        return NULL
    return <int64_t *>(task.tensors[tensor].data + part * task.tensors[tensor].strides[0])


cdef int prepare_without_chunks(Task *task) noexcept nogil:
    return prepare_region(task, 0, False) == NULL


cdef int run_map(Task *task, ptrdiff_t part) noexcept nogil:
    cdef Rows rows
    cdef ptrdiff_t count = header_of(task).sequences, grain = 1
    # Rows may be single elements, which a cut within a vector would send to the kernels' tails.
    if count >= 16 * task.parts and header_of(task).work.elements < 256:
        grain = 16
    cdef ptrdiff_t grains = (count + grain - 1) // grain, first = share(grains, part, task.parts) * grain
    begin_part(&rows, task, part, first)
    run_phase(&rows, IN_LOOP, first, min(share(grains, part + 1, task.parts) * grain, count), first)
    return 0


cdef int prepare_scan(Task *task) noexcept nogil:
    cdef const Header *header = header_of(task)
    cdef ptrdiff_t most_chunk_rows = header.tokens
    cdef bint is_staggered = should_stagger(
        &header.work, header.tokens, header.longest, header.parts, header.sharers
    )
    # A layer can begin once the one below it has done a chunk.
    if is_staggered or header.extras[OWN_PROGRESS] >= 0 or header.extras[AWAITED_PROGRESS] >= 0:
        most_chunk_rows = max(header.tokens // (CHUNKS * header.parts), FEWEST_CHUNK_ROWS)
    return prepare_region(task, most_chunk_rows, is_staggered) == NULL


cdef fc_upcoming upcoming_rows(
    const Rows *rows, const TokenOrder *order, ptrdiff_t part, ptrdiff_t step, ptrdiff_t chunk_rows,
    fc_stream *streams,
) noexcept nogil:
    """What is needed soon after `step`, and is too much to have stayed in the cache."""
    cdef const Region *region = rows.region
    cdef bint is_backward = region.header.is_backward
    cdef ptrdiff_t following = step - 1 if is_backward else step + 1
    cdef ptrdiff_t i, token, first = 0, stop = 0, ahead, lines, count = 0
    cdef const int64_t *tokens = order.first_token
    cdef ptrdiff_t[3] firsts, stops
    cdef const Memory *memory
    if order.first_step[part] <= following < order.first_step[part + 1]:
        first, stop = tokens[following], tokens[following + 1]
    for i in range(region.header.buffer_count):
        memory = rows.memory + i
        if memory.kind == TOKEN and count < MOST_STREAMS:
            lines = (stop - first) * memory.stride // 64
            streams[count] = fc_stream(memory.data + first * memory.stride, 64, lines)
            count += 1
    # The caller's rows are next copied for the next chunk, in the next step, or for this chunk.
    ahead = -chunk_rows if is_backward else chunk_rows
    firsts = [max(tokens[step] + ahead, tokens[order.first_step[part]]), first, tokens[step]]
    token = tokens[step + 1]
    stops = [min(token + ahead, tokens[order.first_step[part + 1]]), stop, token]
    for i in range(region.header.buffer_count):
        if rows.memory[i].kind == OUTER:
            lines = (region.buffers[i].listed.width * region.kernels.itemsize + 63) // 64
            first = firsts[region.buffers[i].phase]
            stop = min(stops[region.buffers[i].phase], first + MOST_STREAMS - count)
            for token in range(first, stop):
                streams[count] = fc_stream(outer_row(rows, rows.memory + i, token), 64, lines)
                count += 1
    return fc_upcoming(streams, streams + count)


cdef void spill_sums(
    const Rows *rows, char *workspace, ptrdiff_t sequences, bint is_first, bint is_last
) noexcept nogil:
    """Move a long loop's float32 sums into their totals, or a sum would round its late terms away.

    The last time, the totals come back.
    """
    cdef const Buffer *buffer
    cdef ptrdiff_t i, j, row, width, first = rows.first[<int>SEQUENCE]
    cdef double *totals
    cdef float *sums
    for i in range(rows.region.header.buffer_count):
        buffer, width = rows.region.buffers + i, rows.region.buffers[i].listed.width
        if not buffer.listed.is_sum or rows.region.kernels.itemsize == 8:
            continue
        for row in range(first, first + sequences):
            totals = <double *>(workspace + buffer.offset) + row * width
            sums = <float *>(rows.memory[i].data + row * rows.memory[i].stride)
            if is_first:
                memset(totals, 0, 8 * width)
            spill(totals, sums, width)
            for j in range(width if is_last else 0):
                sums[j] = totals[j]


# The steps from `low` to `high`, after `earlier` others. Row 0 of the CHUNK buffers is the token `origin`.
cdef struct Chunk:
    ptrdiff_t low, high, earlier, origin

# One part's way through its steps.
cdef struct Walk:
    Task *task
    TokenOrder order
    ptrdiff_t part, sequences
    Chunk previous, current, following
    # Of the thread that takes the steps, and of the one that is staggered with it.
    Rows *rows
    Rows *other_rows


cdef Chunk chunk_after(const Walk *walk, Chunk last) noexcept nogil:
    """It is empty if no step is left."""
    cdef const Region *region = walk.rows.region
    cdef const int64_t *token = walk.order.first_token
    cdef ptrdiff_t begin = walk.order.first_step[walk.part], end = walk.order.first_step[walk.part + 1]
    cdef ptrdiff_t low, high, origin
    if region.header.is_backward:
        low, high = max(last.low - 1, begin), last.low
        while low > begin and token[high] - token[low - 1] <= region.chunk_rows:
            low -= 1
    else:
        low, high = last.high, min(last.high + 1, end)
        while high < end and token[high + 1] - token[low] <= region.chunk_rows:
            high += 1
    origin = token[low]
    if region.chunks_held == 2 and last.origin == token[last.low]:
        origin -= walk.sequences + region.chunk_rows
    return Chunk(low, high, last.earlier + last.high - last.low, origin)


cdef void open_chunk(const Walk *walk, Rows *rows, Chunk chunk) noexcept nogil:
    cdef const int64_t *token = walk.order.first_token
    cdef int64_t *awaited = counter_of(walk.task, AWAITED_PROGRESS, walk.part)
    if chunk.low < chunk.high and (not awaited or wait_for(awaited, chunk.earlier + chunk.high - chunk.low)):
        run_phase(rows, BEFORE, token[chunk.low], token[chunk.high], chunk.origin)


cdef void close_chunk(const Walk *walk, Rows *rows, Chunk chunk) noexcept nogil:
    cdef const int64_t *token = walk.order.first_token
    cdef int64_t *progress = counter_of(walk.task, OWN_PROGRESS, walk.part)
    if chunk.low < chunk.high:
        run_phase(rows, AFTER, token[chunk.low], token[chunk.high], chunk.origin)
        if progress:
            count_to(progress, chunk.earlier + chunk.high - chunk.low)


cdef void take_steps(const Walk *walk) noexcept nogil:
    cdef const int64_t *token = walk.order.first_token
    cdef Chunk chunk = walk.current
    cdef Rows *rows = walk.rows
    cdef ptrdiff_t i, step, done, tokens = token[chunk.high] - token[chunk.low]
    cdef fc_stream streams[MOST_STREAMS]
    for i in range(chunk.high - chunk.low):
        step = chunk.high - 1 - i if rows.region.header.is_backward else chunk.low + i
        # Only a product of several rows has the time to prefetch.
        if token[step + 1] - token[step] > 3:
            rows.upcoming = upcoming_rows(rows, &walk.order, walk.part, step, tokens, streams)
        rows.is_odd_step = not rows.is_odd_step
        run_phase(rows, IN_LOOP, token[step], token[step + 1], chunk.origin)
        done = chunk.earlier + i + 1
        if done % LONGEST_RUN == 0:
            spill_sums(rows, walk.task.workspace, walk.sequences, done == LONGEST_RUN, False)
    rows.upcoming = fc_upcoming(NULL, NULL)


cdef void run_staggered(void *job, Py_ssize_t piece, Py_ssize_t pieces) noexcept nogil:
    cdef const Walk *walk = <Walk *>job
    if piece == 0:
        take_steps(walk)
    else:
        close_chunk(walk, walk.other_rows, walk.previous)
        open_chunk(walk, walk.other_rows, walk.following)


cdef int run_scan(Task *task, ptrdiff_t part) noexcept nogil:
    cdef Rows rows, other_rows
    cdef Walk walk
    cdef TokenOrder order = token_order_in(task.tensors + header_of(task).extras[TOKEN_ORDER], task.parts)
    cdef ptrdiff_t start = order.first_step[part + header_of(task).is_backward]
    cdef bint may_stop = task.nanoseconds > NANOSECONDS_BETWEEN_LOOKS or counter_of(task, AWAITED_PROGRESS, part)
    begin_part(&rows, task, part, order.first_sequence[part])
    rows.places = order.places
    other_rows = rows
    other_rows.first_sharer = 1
    walk.task, walk.order, walk.part, walk.rows, walk.other_rows = task, order, part, &rows, &other_rows
    walk.sequences = order.first_sequence[part + 1] - order.first_sequence[part]
    walk.previous = Chunk(start, start, 0, order.first_token[start])
    walk.current = chunk_after(&walk, walk.previous)
    open_chunk(&walk, &rows, walk.current)
    while walk.current.low < walk.current.high:
        if may_stop and must_stop():
            return 0
        walk.following = chunk_after(&walk, walk.current)
        if rows.region.chunks_held == 2:
            parallel_for(run_staggered, &walk, 2)
            walk.previous = walk.current
        else:
            take_steps(&walk)
            close_chunk(&walk, &rows, walk.current)
            open_chunk(&walk, &rows, walk.following)
        walk.current = walk.following
    close_chunk(&walk, &rows, walk.previous)
    if walk.current.earlier >= LONGEST_RUN:
        spill_sums(&rows, task.workspace, walk.sequences, False, True)
    return 0


cdef inline bint is_set(const Rows *rows, int extra, ptrdiff_t row) noexcept nogil:
    cdef ptrdiff_t buffer = rows.region.header.extras[extra]
    if buffer < 0:
        return False
    cdef char *flag = rows.memory[buffer].data + row * rows.memory[buffer].stride
    return (<float *>flag)[0] != 0 if rows.region.kernels.itemsize == 4 else (<double *>flag)[0] != 0


cdef inline bint is_any_set(const Rows *rows, int extra, ptrdiff_t row, ptrdiff_t stop) noexcept nogil:
    while row < stop and not is_set(rows, extra, row):
        row += 1
    return row < stop


cdef bint is_product_in_scratch(const Rows *rows, const Call *call) noexcept nogil:
    cdef ptrdiff_t k, kind
    for k in range(call.operand_count):
        kind = rows.memory[operands_of(call)[k].buffer].kind
        if kind != STEP and kind != SHARED:
            return False
    return call.kernel == PRODUCT


cdef void run_step_with_idle_rows(
    Rows *rows, ptrdiff_t first, ptrdiff_t stop, ptrdiff_t first_token
) noexcept nogil:
    """In scratch the busy rows come first, so that a product reads its weight once for them all.

    Any other chain takes neighbours that are all idle, or all not. Only the last writes the flags.
    """
    cdef const Region *region = rows.region
    cdef const Call *call
    cdef ptrdiff_t index, low, high, busy = 0
    # The next place in scratch for a busy row, and for an idle one.
    cdef ptrdiff_t places[2]
    for low in range(first, stop):
        busy += not is_set(rows, IDLE, low)
    for index in range(region.header.chain_count):
        rows.chain = region.chains + index
        call = region.calls[rows.chain.first]
        if is_product_in_scratch(rows, call):
            rows.are_idle, rows.first[<int>STEP] = False, 0
            rows.count = busy if call.may_rest else stop - first
            if rows.count:
                run_chain(rows)
            continue
        places[0], places[1], high = 0, busy, first
        while high < stop:
            low, rows.are_idle = high, is_set(rows, IDLE, high)
            while high < stop and is_set(rows, IDLE, high) == rows.are_idle:
                high += 1
            rows.count, rows.first[<int>STEP] = high - low, places[rows.are_idle]
            rows.first[<int>SEQUENCE], rows.first[<int>TOKEN] = low, first_token + low
            run_chain(rows)
            places[rows.are_idle] += high - low


cdef int run_while(Task *task, ptrdiff_t part) noexcept nogil:
    """Take steps until none of the part's rows is running, but at least one and at most `longest`.

    Parts never wait for each other. In a second task, each catches up with the one that took most.
    """
    cdef const Header *header = header_of(task)
    cdef ptrdiff_t count = header.sequences, first = share(count, part, task.parts)
    cdef ptrdiff_t stop = share(count, part + 1, task.parts), other
    cdef ptrdiff_t step = 0, least = 1, most = header.longest
    cdef Rows rows
    if header.extras[TAKEN_EARLIER] >= 0:
        step = counter_of(task, TAKEN_EARLIER, part)[0]
        for other in range(task.parts):
            most = least = max(least, counter_of(task, TAKEN_EARLIER, other)[0])
    begin_part(&rows, task, part, first)
    while step < most and (step < least or is_any_set(&rows, RUNNING, first, stop)):
        rows.is_odd_step = step % 2
        if is_any_set(&rows, IDLE, first, stop):
            run_step_with_idle_rows(&rows, first, stop, step * count)
        else:
            rows.are_idle, rows.first[<int>STEP], rows.first[<int>SEQUENCE] = False, 0, first
            run_phase(&rows, IN_LOOP, step * count + first, step * count + stop, step * count + first)
        step += 1
        if is_any_set(&rows, FAILED, first, stop):
            return 1
        if task.nanoseconds > NANOSECONDS_BETWEEN_LOOKS * header.longest / 20 and must_stop():
            return 0
    counter_of(task, TAKEN, part)[0] = step
    return 0


register("map", prepare_without_chunks, run_map)
register("scan", prepare_scan, run_scan)
register("while", prepare_without_chunks, run_while)
