"""A region's list of kernel calls: laying out its scratch memory, and running it on some rows."""

from libc.string cimport memcpy, memset

from fluidc._kernels.dispatch cimport fc_call, fc_operand, fc_product, kernels_of
from fluidc._kernels.division cimport time_of
from fluidc._kernels.formats cimport format_for
from fluidc._kernels.gemm cimport multiply
from fluidc._kernels.launch cimport job_for
from fluidc._kernels.tasks cimport Tensor, step_of
from fluidc._kernels.threads cimport must_stop, parallel_for, parts_for, share

cdef enum:
    # What a chain touches in one strip should stay in the first-level cache, and a chunk of steps
    # in the second.
    STRIP_BYTES = 24 << 10
    CHUNK_BYTES = 256 << 10
    # Below this many elements, a call costs more than the cache misses that it avoids.
    SMALLEST_STRIP = 2048
    # Between the rows of two parts, so that they share no cache line.
    GAP = 128
    # Asking whether to stop reads the clock.
    ELEMENTS_BETWEEN_LOOKS = 1 << 22


cdef inline ptrdiff_t whole_lines(ptrdiff_t size) noexcept nogil:
    return (size + 63) // 64 * 64


cpdef ptrdiff_t spread_width(ptrdiff_t width, ptrdiff_t itemsize) noexcept nogil:
    """The distance for rows that products read: an odd number of cache lines, to spread them out."""
    cdef ptrdiff_t line = 64 // itemsize, lines = (width + line - 1) // line
    if lines == 1:
        # Even, so that a 64-bit key is aligned.
        return width + width % 2
    return (lines | 1 if lines >= 8 else lines) * line


cdef void choose_strip(Region *region, Chain *chain, ptrdiff_t row_bytes) noexcept nogil:
    cdef ptrdiff_t index, k, widest = 1
    cdef const Call *call
    cdef Buffer *buffer
    for index in range(chain.first, chain.stop):
        call = region.calls[index]
        widest = max(widest, call.planes * call.line_count * call.cols)
        chain.elements += call.planes * call.line_count * call.cols * call.operand_count
    chain.strip = max(1, STRIP_BYTES // max(row_bytes, 1), SMALLEST_STRIP // widest)
    if chain.strip > 32:
        chain.strip -= chain.strip % 16
    chain.strip = min(chain.strip, max(region.header.tokens, 1))
    for index in range(chain.first, chain.stop):
        for k in range(region.calls[index].operand_count):
            buffer = &region.buffers[operands_of(region.calls[index])[k].buffer]
            buffer.phase, buffer.strip = chain.phase, max(buffer.strip, chain.strip)


cdef void read_lists(Region *region) noexcept nogil:
    cdef const Header *header = region.header
    cdef const ListedBuffer *buffers = <const ListedBuffer *>(header + 1)
    cdef ptrdiff_t i, stride, count = 0, itemsize = header.work.itemsize
    region.factors = <const ListedFactor *>(buffers + header.buffer_count)
    cdef const ListedChain *chains = <const ListedChain *>(region.factors + header.factor_count)
    cdef const Call *call = <const Call *>(chains + header.chain_count)
    for i in range(header.buffer_count):
        stride = buffers[i].width
        if not buffers[i].is_dense and buffers[i].kind != STRIP:
            stride = spread_width(stride, itemsize)
        memset(region.buffers + i, 0, sizeof(Buffer))
        region.buffers[i].listed, region.buffers[i].stride = buffers[i], stride * itemsize
    for i in range(header.call_count):
        region.calls[i] = call
        call = <const Call *>(operands_of(call) + call.operand_count)
    for i in range(header.chain_count):
        region.chains[i] = Chain(chains[i].phase, 0, count, count + chains[i].call_count, 0)
        choose_strip(region, region.chains + i, chains[i].touched * itemsize)
        count += chains[i].call_count


cdef double lay_out_workspace(Region *region) noexcept nogil:
    """Each part's tables, each thread's strips, and then the larger buffers. Returns its size."""
    cdef const Header *header = region.header
    cdef Buffer *buffer
    cdef ptrdiff_t i
    cdef double rows, size = 0
    region.tables_size = whole_lines(
        header.buffer_count * sizeof(Memory) + header.factor_count * sizeof(Factor)
    )
    for i in range(header.buffer_count):
        buffer = region.buffers + i
        if buffer.listed.kind == STRIP:
            buffer.offset = <ptrdiff_t>size
            size = min(size + whole_lines(buffer.strip * buffer.stride), 1e15)
    region.strips_size = <ptrdiff_t>size
    size = header.parts * (region.tables_size + header.sharers * size)
    for i in range(header.buffer_count):
        buffer = region.buffers + i
        if buffer.listed.kind == CHUNK:
            rows = region.chunks_held * (header.sequences + header.parts * region.chunk_rows)
        elif buffer.listed.kind == STEP:
            rows = header.sequences
        elif buffer.listed.is_sum:
            # Its totals, in double precision.
            rows = 2 * header.sequences
        else:
            continue
        buffer.offset = <ptrdiff_t>min(size, 1e18)
        size += header.parts * GAP + whole_lines(<ptrdiff_t>min(rows * buffer.stride, 1e18))
    return size


cdef Region *prepare_region(Task *task, ptrdiff_t most_chunk_rows, bint is_staggered) noexcept nogil:
    cdef const Header *header = <const Header *>task.integers
    cdef const ListedFactor *factor
    cdef ptrdiff_t i, chunk_bytes = 0, scratch_size
    cdef double weight_bytes = 0, workspace_size
    cdef Region *region = <Region *>job_for(
        task,
        sizeof(Region) + header.buffer_count * sizeof(Buffer) + header.chain_count * sizeof(Chain)
        + header.call_count * sizeof(Call *),
    )
    if region == NULL:
        return NULL
    region.header, region.kernels, region.scalars = header, kernels_of(header.work.itemsize), task.numbers
    region.buffers = <Buffer *>(region + 1)
    region.chains = <Chain *>(region.buffers + header.buffer_count)
    region.calls = <const Call **>(region.chains + header.chain_count)
    region.sharers = 1 if is_staggered else header.sharers
    region.chunks_held = 2 if is_staggered else 1
    read_lists(region)
    for i in range(header.buffer_count):
        chunk_bytes += region.buffers[i].stride if region.buffers[i].listed.kind == CHUNK else 0
    region.chunk_rows = min(max(CHUNK_BYTES // (chunk_bytes + 1), 48), 192, most_chunk_rows)
    for i in range(header.factor_count):
        factor = region.factors + i
        weight_bytes += <double>factor.n * format_for(factor.precision, header.work.itemsize).column_bytes(factor.k)
        if not factor.is_packed:
            scratch_size = format_for(factor.precision, header.work.itemsize).scratch_size(
                1 << 20, factor.n, factor.k
            )
            task.scratch_size = max(task.scratch_size, scratch_size)
    region.weights_are_cached = weight_bytes < 512 << 10
    if (workspace_size := lay_out_workspace(region)) >= 1e15:
        return NULL
    task.workspace_size = <ptrdiff_t>workspace_size
    task.parts, task.threads = header.parts, header.parts * header.sharers
    task.nanoseconds = time_of(&header.work, header.tokens, header.longest, 1, 1)
    return region


cdef void begin_part(Rows *rows, Task *task, ptrdiff_t part, ptrdiff_t first_sequence) noexcept nogil:
    """Point the part's buffers and factors at the task's tensors and workspace."""
    cdef const Region *region = <Region *>task.job
    cdef const Header *header = region.header
    cdef char *strips = task.workspace + header.parts * region.tables_size
    cdef const Buffer *buffer
    cdef const ListedFactor *factor
    cdef const Tensor *tensor
    cdef Memory *memory
    cdef ptrdiff_t i, first_row
    memset(rows, 0, sizeof(Rows))
    rows.region, rows.memory = region, <Memory *>(task.workspace + part * region.tables_size)
    rows.factors = <Factor *>(rows.memory + header.buffer_count)
    rows.first[<int>SEQUENCE] = first_sequence
    for i in range(header.buffer_count):
        buffer, memory = region.buffers + i, rows.memory + i
        memory[0] = Memory(NULL, buffer.listed.kind, buffer.stride, 0)
        if memory.kind == STRIP:
            memory.other = region.strips_size
            memory.data = strips + part * header.sharers * memory.other + buffer.offset
        elif memory.kind == STEP or memory.kind == CHUNK:
            first_row = first_sequence
            if memory.kind == CHUNK:
                first_row = region.chunks_held * (first_sequence + part * region.chunk_rows)
            memory.data = task.workspace + buffer.offset + first_row * buffer.stride + part * GAP
        else:
            tensor = task.tensors + buffer.listed.tensor
            memory.data, memory.stride = tensor.data, 0 if memory.kind == SHARED else tensor.strides[0]
            if memory.kind == OUTER:
                memory.other = tensor.strides[1]
            elif memory.kind == PARTIAL_SUM:
                memory.stride, memory.other = 0, tensor.strides[0]
                memory.data += part * header.sharers * memory.other
                memset(memory.data, 0, header.sharers * memory.other)
    for i in range(header.factor_count):
        factor = region.factors + i
        tensor = task.tensors + factor.tensor
        rows.factors[i] = Factor(
            format_for(factor.precision, header.work.itemsize), tensor.data, factor.k, factor.n, 0, 0,
            factor.is_packed,
        )
        if not factor.is_packed:
            rows.factors[i].row, rows.factors[i].col = step_of(tensor, 0), step_of(tensor, 1)


cdef inline char *address(
    const Rows *rows, const Operand *operand, ptrdiff_t skipped, ptrdiff_t sharer, ptrdiff_t plane
) noexcept nogil:
    cdef const Memory *memory = rows.memory + operand.buffer
    cdef char *data = memory.data + (operand.offset + plane * operand.plane) * rows.region.kernels.itemsize
    if memory.kind == STRIP or memory.kind == PARTIAL_SUM:
        return data + sharer * memory.other
    return data + (rows.first[memory.kind] + skipped) * memory.stride


cdef inline bint planes_as_rows(const Rows *rows, const Call *call) noexcept nogil:
    """Whether the planes of all rows are evenly spaced, so that one product can take them all."""
    cdef ptrdiff_t k, size = call.planes * rows.region.kernels.itemsize
    for k in range(call.operand_count if rows.count > 1 and call.planes > 1 else 0):
        if rows.memory[operands_of(call)[k].buffer].stride != operands_of(call)[k].plane * size:
            return False
    return call.planes > 1


cdef void run_product(Rows *rows, const Call *call) noexcept nogil:
    cdef const Operand *operands = operands_of(call)
    cdef fc_product p
    cdef bint has_addend = call.operand_count > 2
    cdef ptrdiff_t plane, planes = call.planes, shift = 2 if rows.region.kernels.itemsize == 4 else 3
    p.m, p.a_col, p.addend, p.addend_row = rows.count, 1, NULL, 0
    p.upcoming, p.b_is_cached = &rows.upcoming, rows.region.weights_are_cached
    p.last_panel_first = rows.is_odd_step
    p.c_row = rows.memory[operands[0].buffer].stride >> shift
    p.a_row = rows.memory[operands[1].buffer].stride >> shift
    if has_addend:
        p.addend_row = rows.memory[operands[2].buffer].stride >> shift
    if planes_as_rows(rows, call):
        p.m, planes = p.m * planes, 1
        p.c_row, p.a_row = operands[0].plane, operands[1].plane
        p.addend_row = operands[2].plane if has_addend else 0
    for plane in range(planes):
        p.c = address(rows, operands, 0, 0, plane)
        p.a = address(rows, operands + 1, 0, 0, plane)
        if has_addend:
            p.addend = address(rows, operands + 2, 0, 0, plane)
        multiply(p, rows.factors + call.factor, rows.region.sharers)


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


cdef void copy_outer_rows(
    const Rows *rows, const Call *call, ptrdiff_t skipped, ptrdiff_t count, ptrdiff_t sharer
) noexcept nogil:
    cdef const Operand *operands = operands_of(call)
    cdef char *near = address(rows, operands, skipped, sharer, 0)
    cdef char *far
    cdef ptrdiff_t k, size = call.cols * rows.region.kernels.itemsize
    for k in range(count):
        far = outer_row(rows, rows.memory + operands[1].buffer, rows.first[<int>TOKEN] + skipped + k)
        if call.kernel == GATHER:
            memcpy(near, far, size)
        else:
            memcpy(far, near, size)
        near += rows.memory[operands[0].buffer].stride


cdef void run_call(
    const Rows *rows, ptrdiff_t index, ptrdiff_t skipped, ptrdiff_t count, ptrdiff_t sharer
) noexcept nogil:
    cdef const Call *call = rows.region.calls[index]
    cdef const Operand *operands = operands_of(call)
    cdef fc_call arguments
    cdef ptrdiff_t k, plane, size = rows.region.kernels.itemsize
    if call.kernel < 0:
        copy_outer_rows(rows, call, skipped, count, sharer)
        return
    memcpy(arguments.scalars, rows.region.scalars + index * FC_SCALARS, sizeof(arguments.scalars))
    for plane in range(call.planes):
        arguments.rows, arguments.line_count, arguments.cols = count, call.line_count, call.cols
        for k in range(call.operand_count):
            arguments.operands[k].data = address(rows, operands + k, skipped, sharer, plane)
            arguments.operands[k].row = rows.memory[operands[k].buffer].stride
            arguments.operands[k].line_stride = operands[k].line_stride * size
            arguments.operands[k].step = operands[k].step
        if call.is_pointwise and call.line_count == 1 and count > 1:
            join_rows(&arguments, call.operand_count, size)
        rows.region.kernels.row_kernels[call.kernel].run(&arguments)


cdef void run_strips(void *job, Py_ssize_t piece, Py_ssize_t pieces) noexcept nogil:
    cdef const Rows *rows = <Rows *>job
    cdef ptrdiff_t index, count, elements = 0
    cdef ptrdiff_t done = share(rows.count, piece, pieces), stop = share(rows.count, piece + 1, pieces)
    while done < stop:
        count = min(rows.chain.strip, stop - done)
        for index in range(rows.chain.first, rows.chain.stop):
            if not (rows.are_idle and rows.region.calls[index].may_rest):
                run_call(rows, index, done, count, rows.first_sharer + piece)
        done += count
        elements += count * rows.chain.elements
        if elements > ELEMENTS_BETWEEN_LOOKS:
            elements = 0
            if must_stop():
                return


cdef void run_chain(Rows *rows) noexcept nogil:
    cdef const Region *region = rows.region
    cdef const Call *call = region.calls[rows.chain.first]
    cdef ptrdiff_t sharers = region.sharers
    cdef double nanoseconds
    if call.kernel == PRODUCT:
        if not (rows.are_idle and call.may_rest):
            run_product(rows, call)
    elif sharers > 1 and rows.count > 1:
        # Half, since the rows must travel to the other cores and back.
        nanoseconds = rows.count * rows.chain.elements * region.kernels.element_time / 2
        parallel_for(run_strips, rows, parts_for(nanoseconds, min(rows.count, sharers)))
    else:
        run_strips(rows, 0, 1)


cdef void run_phase(
    Rows *rows, int phase, ptrdiff_t first, ptrdiff_t stop, ptrdiff_t chunk_start
) noexcept nogil:
    """Run the chains of a phase on the tokens from `first` to `stop`."""
    cdef ptrdiff_t index
    rows.count = stop - first
    rows.first[<int>TOKEN], rows.first[<int>CHUNK] = first, first - chunk_start
    for index in range(rows.region.header.chain_count):
        rows.chain = rows.region.chains + index
        if rows.chain.phase == phase:
            run_chain(rows)
