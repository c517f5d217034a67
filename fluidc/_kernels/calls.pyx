"""A region's kernel calls, and the tables that they become once its sizes are known."""

from libc.stddef cimport ptrdiff_t

from fluidc._kernels.dispatch cimport row_kernel_index
from fluidc._kernels.loop cimport CHUNK, GATHER, PRODUCT, SCATTER, STRIP, Operand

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


cdef object known(object number, Calls tables, list sizes):
    if type(number) is not Later:
        return number
    tables.sizes = sizes
    return sizes[(<Later>number).position]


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
        self.buffers, self.chains, self.constants, self.dtype = buffers, chains, constants, dtype

    cdef Calls sized(self, list sizes):
        cdef Calls tables = self.latest
        if tables is None or (tables.sizes is not None and tables.sizes != sizes):
            self.latest = tables = new_tables(self, sizes)
        return tables


cdef Calls new_tables(CallList source, list sizes):
    cdef Calls tables = Calls.__new__(Calls)
    cdef Py_ssize_t i, width, chunk_width = 0, count = 0, itemsize = source.dtype.itemsize
    for _, _, calls in source.chains:
        count += len(calls)
    tables.buffer_count, tables.chain_count = len(source.buffers), len(source.chains)
    cdef cnp.npy_intp size = (
        tables.buffer_count * sizeof(Buffer) + tables.chain_count * sizeof(Chain)
        + count * sizeof(Call)
    )
    tables.storage = cnp.PyArray_ZEROS(1, &size, cnp.NPY_UINT8, 0)
    tables.buffers = <Buffer *>cnp.PyArray_DATA(tables.storage)
    tables.chains = <Chain *>(tables.buffers + tables.buffer_count)
    tables.calls = <Call *>(tables.chains + tables.chain_count)
    for i, (kind, given_width, is_dense) in enumerate(source.buffers):
        width = known(given_width, tables, sizes)
        tables.buffers[i] = Buffer(kind, width, stride_of(kind, width, is_dense, itemsize), 0, 0)
        if kind == CHUNK:
            chunk_width += tables.buffers[i].stride
    tables.chunk_rows = min(max(CHUNK_BYTES // (chunk_width * itemsize + 1), 48), 192)
    count = 0
    for i, (phase, touched, calls) in enumerate(source.chains):
        tables.chains[i] = Chain(phase, 0, count, count + len(calls), 0)
        for call in calls:
            fill_call(&tables.calls[count], call, tables, sizes)
            count += 1
        choose_strip(tables, &tables.chains[i], known(touched, tables, sizes) * itemsize)
    constants = [known(number, tables, sizes) for number in source.constants]
    tables.constants = np.array(constants, np.float64).astype(source.dtype)
    return tables


cdef fill_call(Call *call, tuple given, Calls tables, list sizes):
    cdef Py_ssize_t k
    name, call.is_pointwise, call.may_rest, grid, scalars, operands, call.weight = given
    folds, mids, cols = grid
    call.kernel = special_calls[name] if name in special_calls else row_kernel_index(name)
    call.folds, call.mids = known(folds, tables, sizes), known(mids, tables, sizes)
    call.cols, call.operand_count = known(cols, tables, sizes), len(operands)
    for k, scalar in enumerate(scalars):
        call.scalars[k] = known(scalar, tables, sizes)
    for k, (buffer, offset, fold, mid, step) in enumerate(operands):
        call.operands[k] = Operand(
            buffer, known(offset, tables, sizes), known(fold, tables, sizes),
            known(mid, tables, sizes), known(step, tables, sizes),
        )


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
