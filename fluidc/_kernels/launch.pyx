"""Pointing a compiled step at the arrays of one batch, and running it."""

cimport numpy as cnp
from libc.stddef cimport ptrdiff_t
from libc.stdint cimport int64_t

from fluidc._kernels.dispatch cimport kernels_for, row_kernel_index
from fluidc._kernels.gemm cimport Prepared, Weights, new_bytes
from fluidc._kernels.loop cimport (
    CHUNK, GATHER, OUTER, PARTIAL_SUM, PRODUCT, SCATTER, SEQUENCE, SHARED, STEP, STRIP, TOKEN,
    Buffer, Call, Chain, Memory, Operand, Run, run_part,
)
from fluidc._kernels.schedule cimport Schedule
from fluidc._kernels.threads cimport parallel_for_with_help

import numpy as np

from fluidc._kernels.weights import prepared_blocks

cnp.import_array()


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


cdef class Binding:
    """Says where a program finds its arrays.

    picks    for each buffer, its position among the given arrays; -1 if it starts empty
    updated  the buffers that hold states, which get copies to work on
    blocks   for each weight, its position among the given arrays and its part
    """

    cdef Program program
    cdef list picks, blocks
    cdef set updated
    cdef cnp.dtype dtype
    cdef bint backward

    def __init__(
        self, Program program not None, list picks not None, set updated not None,
        list blocks not None, cnp.dtype dtype not None, bint backward,
    ):
        if len(picks) != program.buffer_count:
            raise ValueError(f"expected {program.buffer_count} buffers, but got {len(picks)}")
        self.program, self.picks, self.updated, self.blocks = program, picks, updated, blocks
        self.dtype, self.backward = dtype, backward

    def run(self, Schedule schedule not None, list given not None):
        """Returns an array for each buffer, or None for one that is scratch."""
        cdef Program program = self.program
        cdef Run run
        cdef Py_ssize_t i, pick, weight_count = 0
        cdef list weights = prepared_blocks(given, self.blocks)
        cdef cnp.npy_intp words = (
            program.buffer_count * sizeof(Memory) + len(weights) * sizeof(Weights)
        ) // 4 + 2
        cdef cnp.ndarray tables = cnp.PyArray_EMPTY(1, &words, self.dtype.type_num, 0)
        run.kernels, run.memory = kernels_for(tables), <Memory *>data_of(tables)
        run.weights = <Weights *>(run.memory + program.buffer_count)
        for i in range(len(weights)):
            run.weights[i] = (<Prepared?>weights[i]).weights
            weight_count += run.weights[i].k * run.weights[i].n
        run.weights_are_cached = weight_count * run.kernels.itemsize < 512 << 10
        run.buffers, run.buffer_count = <Buffer *>data_of(program.buffers), program.buffer_count
        run.calls, run.chains = <Call *>data_of(program.calls), <Chain *>data_of(program.chains)
        run.chain_count, run.backward = program.chain_count, self.backward
        run.chunk_rows = max(min(program.chunk_rows, schedule.tokens), schedule.widest)
        run.first_sequence, run.first_step = schedule.first_sequence, schedule.first_step
        run.first_token, run.places = schedule.first_token, schedule.places
        run.parts, run.sharers = schedule.parts, schedule.workers // schedule.parts
        cdef list arrays = [None] * program.buffer_count
        for i in range(program.buffer_count):
            run.memory[i] = Memory(
                NULL, run.buffers[i].kind, run.buffers[i].stride * run.kernels.itemsize, 0
            )
            if run.buffers[i].kind <= CHUNK:
                continue
            pick = self.picks[i]
            array = given[pick] if 0 <= pick < len(given) else None
            if array is not None and run.buffers[i].kind == SEQUENCE:
                if schedule.order is not None:
                    array = array.take(schedule.order, 0)
                elif i in self.updated:
                    array = cnp.PyArray_NewCopy(<cnp.ndarray?>array, cnp.NPY_CORDER)
            arrays[i] = attach(
                &run.memory[i], &run.buffers[i], array, schedule, self.dtype.type_num
            )
        scratch = attach_scratch(&run, schedule)
        with nogil:
            parallel_for_with_help(run_part, &run, run.parts, schedule.workers)
        return arrays


cdef cnp.ndarray attach_scratch(Run *run, Schedule schedule):
    cdef Py_ssize_t i, rows
    run.scratch_size = 0
    for i in range(run.buffer_count):
        if run.memory[i].kind <= CHUNK:
            rows = schedule.widest if run.memory[i].kind == STEP else run.chunk_rows
            rows = min(rows, run.buffers[i].strip) if run.memory[i].kind == STRIP else rows
            run.memory[i].other = run.scratch_size
            run.scratch_size += (rows * run.memory[i].stride + 63) // 64 * 64
    cdef cnp.ndarray scratch = new_bytes(run.scratch_size * schedule.workers)
    for i in range(run.buffer_count):
        if run.memory[i].kind <= CHUNK:
            run.memory[i].data = <char *>data_of(scratch) + run.memory[i].other
    return scratch


cdef cnp.ndarray attach(Memory *memory, Buffer *buffer, given, Schedule schedule, int kind):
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
