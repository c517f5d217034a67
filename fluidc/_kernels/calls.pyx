"""A region's kernel calls, and the tables that they become once its sizes are known."""

from libc.stddef cimport ptrdiff_t

from fluidc._kernels.dispatch cimport row_kernel_index
from fluidc._kernels.loop cimport CHUNK, GATHER, PRODUCT, SCATTER, STRIP
from fluidc._kernels.sizes cimport check_size

import numpy as np

cnp.import_array()

cdef enum:
    # What a chain touches in one strip should stay in the first-level cache, and a chunk of steps
    # in the second.
    STRIP_BYTES = 24 << 10
    CHUNK_BYTES = 256 << 10
    # Below this many elements, a call costs more than the cache misses that it avoids.
    SMALLEST_STRIP = 2048

cdef dict special_calls = {"gather": GATHER, "scatter": SCATTER, "product": PRODUCT}


cdef class Later:
    """A size that only a run knows: the one at this position in its list of sizes."""

    cdef Py_ssize_t position

    def __init__(self, Py_ssize_t position):
        self.position = position


# Where a size goes: a byte of the tables, and its position among the sizes.
cdef struct Patch:
    ptrdiff_t offset, position, is_real


cdef put(CallList source, void *field, object number, bint is_real=False):
    """Write a number into the first tables, or note where later ones get it."""
    if type(number) is Later:
        offset = <char *>field - <char *>cnp.PyArray_DATA(source.first.storage)
        source.patches += [offset, (<Later>number).position, is_real]
    elif is_real:
        (<double *>field)[0] = number
    else:
        (<ptrdiff_t *>field)[0] = number


cdef ptrdiff_t stride_of(int kind, ptrdiff_t width, bint is_dense, ptrdiff_t itemsize) noexcept:
    """In elements. Rows that products read get an odd number of cache lines, to spread them out."""
    cdef ptrdiff_t line = 64 // itemsize, lines = (width + line - 1) // line
    if is_dense or kind == STRIP:
        return width
    if lines == 1:
        # Even, so that a 64-bit key is aligned.
        return width + width % 2
    return (lines | 1 if lines >= 8 else lines) * line


cdef class Calls:
    """Immutable tables for `loop.pyx`. `sizes` is None if they hold for any sizes."""


cdef class CallList:
    """Any number of threads can run it at once. Each size or scalar may be a `Later`.

    buffers    (kind, width, whether its rows must follow each other without a gap)
    chains     (phase, the elements that it touches in a row, calls)
    a call     (kernel, whether it is pointwise, whether idle rows skip it, grid,
               scalars, operands, the weight's number)
    operand    (buffer, offset, and strides along the grid)
    constants  the numbers in the array that the last buffer stands for
    """

    def __init__(self, list buffers, list chains, list constants, cnp.dtype dtype not None):
        cdef Py_ssize_t i, count = 0
        for _, _, calls in chains:
            count += len(calls)
        cdef Py_ssize_t size = (
            len(buffers) * sizeof(Buffer) + len(chains) * sizeof(Chain) + count * sizeof(Call)
        )
        cdef Calls tables = laid_out(np.zeros(size, np.uint8), len(buffers), len(chains))
        self.first, self.patches, self.constants, self.dtype = tables, [], constants, dtype
        # Until the sizes are known, a stride says whether the rows are dense, and a strip has the
        # elements that its chain touches.
        for i, (kind, width, is_dense) in enumerate(buffers):
            tables.buffers[i].kind, tables.buffers[i].stride = kind, is_dense
            put(self, &tables.buffers[i].width, width)
        count = 0
        for i, (phase, touched, calls) in enumerate(chains):
            tables.chains[i] = Chain(phase, 0, count, count + len(calls), 0)
            put(self, &tables.chains[i].strip, touched)
            for call in calls:
                fill_call(self, &tables.calls[count], call)
                count += 1
        self.patch_table = np.array(self.patches, np.intp)
        if Later not in map(type, constants):
            tables.constants = constants_for(self, [])

    cdef Calls sized(self, list sizes):
        cdef Calls tables = self.latest
        if tables is None or (tables.sizes is not None and tables.sizes != sizes):
            self.latest = tables = new_tables(self, sizes)
        return tables


cdef Calls laid_out(cnp.ndarray storage, Py_ssize_t buffer_count, Py_ssize_t chain_count):
    cdef Calls tables = Calls.__new__(Calls)
    tables.storage, tables.buffer_count, tables.chain_count = storage, buffer_count, chain_count
    tables.buffers = <Buffer *>cnp.PyArray_DATA(storage)
    tables.chains = <Chain *>(tables.buffers + buffer_count)
    tables.calls = <Call *>(tables.chains + chain_count)
    return tables


cdef fill_call(CallList source, Call *call, tuple given):
    cdef Py_ssize_t k
    name, call.is_pointwise, call.may_rest, grid, scalars, operands, call.weight = given
    call.kernel = special_calls[name] if name in special_calls else row_kernel_index(name)
    call.operand_count = len(operands)
    put(source, &call.folds, grid[0])
    put(source, &call.mids, grid[1])
    put(source, &call.cols, grid[2])
    for k, scalar in enumerate(scalars):
        put(source, &call.scalars[k], scalar, True)
    for k, (buffer, offset, fold, mid, step) in enumerate(operands):
        call.operands[k].buffer = buffer
        put(source, &call.operands[k].offset, offset)
        put(source, &call.operands[k].fold, fold)
        put(source, &call.operands[k].mid, mid)
        put(source, &call.operands[k].step, step)


cdef cnp.ndarray constants_for(CallList source, list sizes):
    numbers = [sizes[(<Later>n).position] if type(n) is Later else n for n in source.constants]
    return np.array(numbers, np.float64).astype(source.dtype)


cdef Calls new_tables(CallList source, list sizes):
    cdef Calls first = source.first, tables = laid_out(
        cnp.PyArray_NewCopy(first.storage, cnp.NPY_CORDER), first.buffer_count, first.chain_count
    )
    cdef Py_ssize_t i, chunk_width = 0, itemsize = source.dtype.itemsize
    cdef Patch *patches = <Patch *>cnp.PyArray_DATA(source.patch_table)
    cdef Buffer *buffer
    cdef char *field
    for i in range(len(source.patches) // 3):
        field = <char *>tables.buffers + patches[i].offset
        if patches[i].is_real:
            (<double *>field)[0] = sizes[patches[i].position]
        else:
            (<ptrdiff_t *>field)[0] = sizes[patches[i].position]
    for i in range(tables.buffer_count):
        buffer = &tables.buffers[i]
        check_size(buffer.width, "a compiled row")
        buffer.stride = stride_of(buffer.kind, buffer.width, buffer.stride, itemsize)
        chunk_width += buffer.stride if buffer.kind == CHUNK else 0
    tables.chunk_rows = min(max(CHUNK_BYTES // (chunk_width * itemsize + 1), 48), 192)
    for i in range(tables.chain_count):
        choose_strip(tables, &tables.chains[i], tables.chains[i].strip * itemsize)
    tables.constants = constants_for(source, sizes) if first.constants is None else first.constants
    tables.sizes = sizes if source.patches or first.constants is None else None
    return tables


cdef void choose_strip(Calls tables, Chain *chain, ptrdiff_t row_bytes) noexcept:
    cdef ptrdiff_t index, k, widest = 1
    cdef Call *call
    cdef Buffer *buffer
    for index in range(chain.first, chain.stop):
        call = &tables.calls[index]
        widest = max(widest, call.folds * call.mids * call.cols)
        chain.elements += call.folds * call.mids * call.cols * call.operand_count
    chain.strip = max(1, STRIP_BYTES // max(row_bytes, 1), SMALLEST_STRIP // widest)
    for index in range(chain.first, chain.stop):
        for k in range(tables.calls[index].operand_count):
            buffer = &tables.buffers[tables.calls[index].operands[k].buffer]
            buffer.phase, buffer.strip = chain.phase, max(buffer.strip, chain.strip)
