"""Pointing a region's calls at the arrays of one batch, and running them."""

cimport numpy as cnp
from libc.math cimport INFINITY
from libc.stddef cimport ptrdiff_t
from libc.stdint cimport int64_t

from fluidc._kernels.calls cimport CallList, Calls
from fluidc._kernels.dispatch cimport kernels_for
from fluidc._kernels.gemm cimport Prepared, Weights, new_bytes
from fluidc._kernels.loop cimport (
    CHUNK, OUTER, PARTIAL_SUM, PRODUCT, SEQUENCE, SHARED, STEP, STRIP, TOKEN,
    Buffer, Call, Memory, Repeat, Run, run_part, run_rows, run_steps,
)
from fluidc._kernels.schedule cimport Schedule
from fluidc._kernels.sizes cimport check_size
from fluidc._kernels.threads cimport interruptible_for, parallel_for_with_help, parts_for

from fluidc._kernels.copies import contiguous
from fluidc._kernels.weights import prepared_blocks

cnp.import_array()

cdef enum:
    MOST_PARTS = 1024


cdef inline char *data_of(cnp.ndarray array) noexcept:
    return <char *>cnp.PyArray_DATA(array)


cdef class Launch:
    """A loop that is ready to run. `arrays` has one for each buffer, or None for scratch."""

    cdef Run run
    cdef Py_ssize_t tokens
    cdef object kept
    cdef readonly list arrays


cdef bint is_brief(Run *run, Py_ssize_t tokens) noexcept:
    """Whether it is over before another Python thread could make use of the GIL."""
    cdef double nanoseconds = 0
    cdef Py_ssize_t i
    cdef Call *call
    for i in range(run.chain_count):
        call = &run.calls[run.chains[i].first]
        if call.kernel == PRODUCT:
            nanoseconds += run.kernels.weight_time * call.folds * call.cols * run.weights[call.weight].k
        else:
            nanoseconds += run.kernels.element_time * run.chains[i].elements
        nanoseconds += 20
    return run.parts * run.sharers == 1 and tokens * nanoseconds < 10e3


cdef void run_part_of_pair(void *job, Py_ssize_t part, Py_ssize_t parts) noexcept nogil:
    cdef Run **runs = <Run **>job
    if part < runs[0].parts:
        run_part(runs[0], part, parts)
    else:
        run_part(runs[1], part - runs[0].parts, parts)


cdef void run_pair(void *job, Py_ssize_t part, Py_ssize_t parts) noexcept nogil:
    cdef Run **runs = <Run **>job
    cdef Py_ssize_t all_parts = runs[0].parts, workers = runs[0].parts * runs[0].sharers
    if runs[1]:
        all_parts, workers = all_parts + runs[1].parts, workers + runs[1].parts * runs[1].sharers
    parallel_for_with_help(run_part_of_pair, runs, all_parts, workers)


cdef void run_whole_map(void *job, Py_ssize_t part, Py_ssize_t parts) noexcept nogil:
    run_rows(<Run *>job, (<Run *>job).chunk_rows)


cdef void run_all_steps(void *job, Py_ssize_t part, Py_ssize_t parts) noexcept nogil:
    run_steps(<Repeat *>job)


def run_loops(Launch first not None, Launch second=None):
    """Run one loop, or two that do not depend on each other side by side."""
    cdef Run *runs[2]
    if first.kept is None or (second is not None and second.kept is None):
        raise ValueError("a launch comes from a binding, and runs once")
    runs[0], runs[1] = &first.run, NULL
    if second is not None:
        runs[1] = &second.run
    if second is None and is_brief(runs[0], first.tokens):
        run_part(runs[0], 0, 1)
    else:
        interruptible_for(run_pair, runs, 1, INFINITY)
    first.kept = None
    if second is not None:
        second.kept = None


cdef class Binding:
    """Says where a list of calls finds its arrays.

    picks    for each buffer, its position among the given arrays; -1 if it starts empty
    updated  the buffers that hold states, which get copies to work on
    blocks   for each weight, its position among the given arrays and its part
    """

    cdef CallList calls
    cdef list picks, blocks
    cdef set updated
    cdef bint backward

    def __init__(
        self, CallList calls not None, list picks not None, set updated not None,
        list blocks not None, bint backward,
    ):
        if len(picks) != calls.first.buffer_count:
            raise ValueError(f"expected {calls.first.buffer_count} buffers, but got {len(picks)}")
        self.calls, self.picks, self.updated = calls, picks, updated
        # A string is hashed only once.
        self.blocks = [(position, part, repr(part)) for position, part in blocks]
        self.backward = backward

    cdef object pick(self, Py_ssize_t buffer, Calls tables, list given):
        cdef Py_ssize_t position = self.picks[buffer]
        if buffer == tables.buffer_count - 1:
            return tables.constants
        return given[position] if 0 <= position < len(given) else None

    def prepare_loop(self, Schedule schedule not None, list sizes not None, list given not None):
        cdef Calls tables = self.calls.sized(sizes)
        cdef Launch launch = Launch.__new__(Launch)
        cdef Run *run = &launch.run
        cdef Py_ssize_t i, rows
        cdef list weights = prepared_blocks(given, self.blocks)
        storage = start_run(run, tables, weights)
        run.backward = self.backward
        run.chunk_rows = max(min(tables.chunk_rows, schedule.tokens), schedule.widest)
        run.first_sequence, run.first_step = schedule.first_sequence, schedule.first_step
        run.first_token, run.places = schedule.first_token, schedule.places
        run.parts, run.sharers = schedule.parts, schedule.workers // schedule.parts
        cdef list arrays = [None] * tables.buffer_count
        for i in range(tables.buffer_count):
            if run.buffers[i].kind <= CHUNK:
                continue
            array = self.pick(i, tables, given)
            if run.buffers[i].kind == OUTER:
                arrays[i] = attach_outer(run, i, array, schedule)
                continue
            if array is not None and run.buffers[i].kind == SEQUENCE:
                if schedule.order is not None:
                    array = array.reshape(schedule.batch, -1).take(schedule.order, 0)
                elif i in self.updated:
                    array = cnp.PyArray_NewCopy(<cnp.ndarray?>array, cnp.NPY_CORDER)
            rows = schedule.tokens if run.buffers[i].kind == TOKEN else schedule.batch
            arrays[i] = attach(run, i, array, rows, schedule.workers)
        scratch = attach_scratch(run, schedule.widest, schedule.workers)
        launch.tokens = schedule.tokens
        launch.arrays, launch.kept = arrays, (tables, weights, storage, scratch, schedule)
        return launch

    def run_map(self, Py_ssize_t count, list sizes not None, list given not None):
        """One chain of calls on `count` rows, which are read and written where they lie.

        Returns an array for each buffer, or None for one that is scratch.
        """
        cdef Calls tables = self.calls.sized(sizes)
        cdef Run run
        cdef Py_ssize_t i
        storage = start_run(&run, tables, [])
        if tables.chain_count != 1 or self.blocks:
            raise ValueError("a map is one chain of row kernels")
        run.chunk_rows = count
        cdef double nanoseconds = run.kernels.element_time * count * run.chains.elements
        run.sharers = parts_for(nanoseconds, count)
        cdef list arrays = [None] * tables.buffer_count
        for i in range(tables.buffer_count):
            if run.buffers[i].kind > CHUNK:
                arrays[i] = attach(&run, i, self.pick(i, tables, given), count, run.sharers)
        scratch = attach_scratch(&run, count, run.sharers)
        interruptible_for(run_whole_map, &run, 1, nanoseconds)
        return arrays

    def repeat(
        self, Py_ssize_t count, tuple division not None, list sizes not None, list given not None,
        Py_ssize_t most=1, tuple flags=(-1, -1, -1),
    ):
        """Take up to `most` steps on `count` rows, whose states change in place; returns how many.

        A step's own arrays are `[most, count, ...]`. `flags` has the buffers, or -1, that say which
        rows are running, have failed, and are idle.
        """
        cdef Calls tables = self.calls.sized(sizes)
        cdef Run run
        cdef Py_ssize_t i, workers, rows
        cdef int64_t taken[MOST_PARTS]
        cdef list kept = prepared_blocks(given, self.blocks)
        storage = start_run(&run, tables, kept)
        run.parts, workers = division
        if not (0 < run.parts <= min(count, workers, MOST_PARTS) and most > 0):
            raise ValueError(f"cannot take {most} steps on {count} rows in {run.parts} parts")
        check_size(<double>most * count, "the steps of the loop")
        run.sharers, run.chunk_rows = workers // run.parts, (count + run.parts - 1) // run.parts
        for i in range(tables.buffer_count):
            if run.buffers[i].kind > CHUNK:
                rows = most * count if run.buffers[i].kind == TOKEN else count
                kept.append(attach(&run, i, self.pick(i, tables, given), rows, workers))
        scratch = attach_scratch(&run, run.chunk_rows, workers)
        cdef Repeat repeat = Repeat(
            &run, count, 1, most, &taken[0],
            flags_in(&run, flags[0]), flags_in(&run, flags[1]), flags_in(&run, flags[2]),
        )
        if is_brief(&run, most * count):
            run_steps(&repeat)
        else:
            interruptible_for(run_all_steps, &repeat, 1, INFINITY)
        return repeat.least


cdef inline Memory *flags_in(Run *run, Py_ssize_t buffer) noexcept:
    return &run.memory[buffer] if 0 <= buffer < run.buffer_count else NULL


cdef cnp.ndarray start_run(Run *run, Calls tables, list weights):
    """Returns the memory that the run's own tables are in."""
    cdef Py_ssize_t i, elements = 0
    cdef cnp.ndarray storage = new_bytes(
        tables.buffer_count * sizeof(Memory) + len(weights) * sizeof(Weights)
    )
    run.kernels, run.memory = kernels_for(tables.constants), <Memory *>data_of(storage)
    run.weights = <Weights *>(run.memory + tables.buffer_count)
    run.buffers, run.buffer_count = tables.buffers, tables.buffer_count
    run.calls, run.chains, run.chain_count = tables.calls, tables.chains, tables.chain_count
    for i in range(tables.buffer_count):
        run.memory[i] = Memory(
            NULL, run.buffers[i].kind, run.buffers[i].stride * run.kernels.itemsize, 0
        )
    for i in range(len(weights)):
        run.weights[i] = (<Prepared?>weights[i]).weights
        elements += run.weights[i].k * run.weights[i].n
    run.weights_are_cached = elements * run.kernels.itemsize < 512 << 10
    return storage


cdef cnp.ndarray attach_scratch(Run *run, Py_ssize_t widest_step, Py_ssize_t workers):
    cdef Py_ssize_t i, rows
    run.scratch_size = 0
    for i in range(run.buffer_count):
        if run.memory[i].kind <= CHUNK:
            rows = widest_step if run.memory[i].kind == STEP else run.chunk_rows
            rows = min(rows, run.buffers[i].strip) if run.memory[i].kind == STRIP else rows
            check_size(
                workers * (run.scratch_size + <double>rows * run.memory[i].stride),
                "the scratch memory of the compiled rows",
            )
            run.memory[i].other = run.scratch_size
            run.scratch_size += (rows * run.memory[i].stride + 63) // 64 * 64
    cdef cnp.ndarray scratch = new_bytes(run.scratch_size * workers)
    for i in range(run.buffer_count):
        if run.memory[i].kind <= CHUNK:
            run.memory[i].data = data_of(scratch) + run.memory[i].other
    return scratch


cdef inline int type_of(Run *run) noexcept:
    return cnp.NPY_FLOAT32 if run.kernels.itemsize == 4 else cnp.NPY_FLOAT64


cdef refuse(cnp.ndarray array):
    raise ValueError(f"{array.dtype}{list((<object>array).shape)} does not fit the compiled rows")


cdef bint has_even_rows(cnp.ndarray array, ptrdiff_t width, ptrdiff_t *stride) noexcept:
    """Whether `array` is dense rows of `width` elements, a constant `stride` apart."""
    cdef int axis = cnp.PyArray_NDIM(array) - 1
    cdef ptrdiff_t size, elements = 1, rows = 1, itemsize = cnp.PyArray_ITEMSIZE(array)
    stride[0] = width * itemsize
    if cnp.PyArray_IS_C_CONTIGUOUS(array):
        return True
    while axis >= 0 and elements < width:
        size = cnp.PyArray_DIM(array, axis)
        if size > 1 and cnp.PyArray_STRIDE(array, axis) != elements * itemsize:
            return False
        elements *= size
        axis -= 1
    while axis >= 0:
        size = cnp.PyArray_DIM(array, axis)
        if size > 1 and rows == 1:
            stride[0] = cnp.PyArray_STRIDE(array, axis)
        elif size > 1 and cnp.PyArray_STRIDE(array, axis) != rows * stride[0]:
            return False
        rows *= size
        axis -= 1
    # Narrow rows are worth a copy, after which a kernel takes many at once. Products need theirs
    # in order and apart.
    return elements == width and width >= 8 and stride[0] >= width * itemsize


cdef cnp.ndarray attach(Run *run, Py_ssize_t index, given, ptrdiff_t rows, ptrdiff_t workers):
    """Point a buffer at an array that is checked to hold it; returns that array."""
    cdef Memory *memory = &run.memory[index]
    cdef ptrdiff_t width = run.buffers[index].stride
    cdef cnp.npy_intp shape[2]
    cdef cnp.ndarray array
    if memory.kind == PARTIAL_SUM:
        # Padded to a cache line, so that workers do not share one.
        shape[0], shape[1] = workers, (width + 7) // 8 * 8
        array = cnp.PyArray_ZEROS(2, shape, cnp.NPY_FLOAT64, 0)
        memory.data, memory.stride, memory.other = data_of(array), 0, 8 * shape[1]
        return array
    shape[0], shape[1] = 1 if memory.kind == SHARED else rows, width
    if given is None and memory.kind == TOKEN:
        given = cnp.PyArray_EMPTY(2, shape, type_of(run), 0)
    elif given is None:
        given = cnp.PyArray_ZEROS(2, shape, type_of(run), 0)
    array = <cnp.ndarray?>given
    if cnp.PyArray_TYPE(array) != type_of(run) or cnp.PyArray_SIZE(array) != shape[0] * width:
        refuse(array)
    if not has_even_rows(array, width, &memory.stride):
        array = contiguous(array)
        memory.stride = width * run.kernels.itemsize
    memory.data = data_of(array)
    if memory.kind == SHARED:
        memory.stride = 0
    return array


cdef bint has_dense_rows(cnp.ndarray array, int leading_axes, ptrdiff_t width) noexcept:
    cdef ptrdiff_t size = cnp.PyArray_ITEMSIZE(array)
    cdef int axis
    for axis in range(cnp.PyArray_NDIM(array) - 1, leading_axes - 1, -1):
        if cnp.PyArray_DIM(array, axis) > 1 and cnp.PyArray_STRIDE(array, axis) != size:
            return False
        size *= cnp.PyArray_DIM(array, axis)
    return size == width * cnp.PyArray_ITEMSIZE(array)


cdef cnp.ndarray attach_outer(Run *run, Py_ssize_t index, given, Schedule schedule):
    """As `attach`, for an array whose tokens are in the caller's order."""
    cdef cnp.ndarray array = <cnp.ndarray?>given
    cdef int leading = 2 if schedule.is_padded else 1
    cdef int axis = schedule.batch_axis if schedule.is_padded else 0
    cdef ptrdiff_t rows = schedule.batch if schedule.is_padded else schedule.steps
    cdef ptrdiff_t width = run.buffers[index].width
    if not has_dense_rows(array, leading, width):
        array = contiguous(array)
    if (
        cnp.PyArray_TYPE(array) != type_of(run)
        or cnp.PyArray_NDIM(array) < leading
        or (rows and schedule.steps and not has_dense_rows(array, leading, width))
        or cnp.PyArray_DIM(array, axis) != rows
        or (leading == 2 and cnp.PyArray_DIM(array, 1 - axis) != schedule.steps)
    ):
        refuse(array)
    run.memory[index].data = data_of(array)
    run.memory[index].stride = cnp.PyArray_STRIDE(array, axis)
    run.memory[index].other = cnp.PyArray_STRIDE(array, 1 - axis) if leading == 2 else 0
    return array
