"""Moving rows of any dtype: packing, padding, reversing, repeating and windows."""

from libc.stddef cimport ptrdiff_t
from libc.stdint cimport int64_t
from libc.string cimport memcpy, memset

from fluidc._kernels.launch cimport divide, register
from fluidc._kernels.ragged cimport Sequences, sequence_of, sequences_in
from fluidc._kernels.tasks cimport Task, Tensor, is_given, size_of
from fluidc._kernels.threads cimport share

cdef enum:
    # A repeated row is copied in blocks of up to about this many bytes, which stay in the cache.
    REPEATED_BLOCK = 4096


# Row `place + k` of the target is row `start + k * step` of the source, for each k below `length`.
cdef struct Run:
    int64_t place, start, length, step

# The tensors of "list_runs": `runs` is [count, 4], and the others are int64 vectors of any stride.
cdef struct ListRuns:
    Tensor runs, places, starts, lengths, steps

# Its integers.
cdef struct Heights:
    int64_t target, source

# The tensors of "copy_runs". The matrices have dense rows, and the target is dense. Its rows that no
# run covers get the filler, which is one element or one row; if that is None, they stay as they are.
cdef struct CopyRuns:
    Tensor target, source, runs, filler

# The tensors of "unfold", all dense: [rows, taps, width] and [rows, width]. Its integer is the
# first tap's distance from its row.
cdef struct Unfold:
    Tensor windows, x, offsets


cdef inline int64_t entry(const Tensor *vector, ptrdiff_t i) noexcept nogil:
    return (<int64_t *>(vector.data + i * vector.strides[0]))[0]


cdef inline bint stays_within(int64_t start, int64_t step, int64_t length, int64_t rows) noexcept nogil:
    if not (length > 0 and 0 <= start < rows and -rows <= step <= rows):
        return False
    return step == 0 or length - 1 <= (rows - 1 - start if step > 0 else start) // max(step, -step)


cdef int prepare_list_runs(Task *task) noexcept nogil:
    task.nanoseconds = 5.0 * task.tensors[0].shape[0]
    return 0


cdef int run_list_runs(Task *task, ptrdiff_t part) noexcept nogil:
    """Refuses runs that leave either tensor, or do not follow one another in the target."""
    cdef const ListRuns *given = <ListRuns *>task.tensors
    cdef const Heights *heights = <Heights *>task.integers
    cdef Run run
    cdef int64_t end = 0
    cdef ptrdiff_t i
    for i in range(given.runs.shape[0]):
        run = Run(
            entry(&given.places, i), entry(&given.starts, i), entry(&given.lengths, i),
            entry(&given.steps, i),
        )
        if run.length == 0:
            run = Run(end, 0, 0, 0)
        elif run.place < end or not stays_within(run.place, 1, run.length, heights.target):
            return 1
        elif not stays_within(run.start, run.step, run.length, heights.source):
            return 1
        (<Run *>given.runs.data)[i], end = run, run.place + run.length
    return 0


cdef void repeat(char *target, ptrdiff_t total, const char *unit, ptrdiff_t size) noexcept nogil:
    """Fill `total` bytes with copies of the `size` bytes at `unit`."""
    cdef ptrdiff_t done = size, block = size
    memcpy(target, unit, size)
    while done < total:
        if block < REPEATED_BLOCK:
            block = done
        memcpy(target + done, target, min(block, total - done))
        done += block


cdef inline bint is_zero(const Tensor *filler) noexcept nogil:
    cdef ptrdiff_t i
    for i in range(size_of(filler) * filler.itemsize):
        if filler.data[i]:
            return False
    return True


cdef inline ptrdiff_t row_bytes(const Tensor *matrix) noexcept nogil:
    return matrix.shape[1] * matrix.itemsize


cdef void fill_rows(const CopyRuns *copy, ptrdiff_t first, ptrdiff_t stop) noexcept nogil:
    cdef ptrdiff_t size = row_bytes(&copy.target)
    if first >= stop or not is_given(&copy.filler):
        return
    cdef char *target = copy.target.data + first * size
    if is_zero(&copy.filler):
        memset(target, 0, (stop - first) * size)
    else:
        repeat(target, (stop - first) * size, copy.filler.data, size_of(&copy.filler) * copy.filler.itemsize)


cdef void copy_rows(const CopyRuns *copy, const Run *run, ptrdiff_t first, ptrdiff_t stop) noexcept nogil:
    """The rows of the target from `first` to `stop`, which the run covers."""
    cdef ptrdiff_t k, size = row_bytes(&copy.target), stride = copy.source.strides[0]
    cdef char *target = copy.target.data + first * size
    cdef const char *source = copy.source.data + (run.start + (first - run.place) * run.step) * stride
    if run.step * stride == size:
        memcpy(target, source, (stop - first) * size)
    elif run.step == 0:
        repeat(target, (stop - first) * size, source, size)
    else:
        for k in range(stop - first):
            memcpy(target + k * size, source + k * run.step * stride, size)


cdef ptrdiff_t runs_before(const Run *runs, ptrdiff_t count, ptrdiff_t row) noexcept nogil:
    """How many end at or before this row of the target."""
    cdef ptrdiff_t middle, low = 0, high = count
    while low < high:
        middle = (low + high) // 2
        if runs[middle].place + runs[middle].length <= row:
            low = middle + 1
        else:
            high = middle
    return low


cdef int prepare_copy_runs(Task *task) noexcept nogil:
    cdef const Tensor *target = task.tensors
    return divide(task, target.shape[0] * (2 + 0.04 * row_bytes(target)), target.shape[0])


cdef int run_copy_runs(Task *task, ptrdiff_t part) noexcept nogil:
    cdef const CopyRuns *copy = <CopyRuns *>task.tensors
    cdef const Run *runs = <Run *>copy.runs.data
    cdef ptrdiff_t i, end, count = copy.runs.shape[0]
    cdef ptrdiff_t row = share(copy.target.shape[0], part, task.parts)
    cdef ptrdiff_t stop = share(copy.target.shape[0], part + 1, task.parts)
    if not row_bytes(&copy.target):
        return 0
    for i in range(runs_before(runs, count, row), count):
        if runs[i].place >= stop:
            break
        fill_rows(copy, row, runs[i].place)
        row, end = max(row, runs[i].place), min(runs[i].place + runs[i].length, stop)
        if row < end:
            copy_rows(copy, runs + i, row, end)
            row = end
    fill_rows(copy, row, stop)
    return 0


cdef int prepare_unfold(Task *task) noexcept nogil:
    cdef const Tensor *windows = task.tensors
    cdef double window_bytes = <double>windows.shape[1] * windows.shape[2] * windows.itemsize
    return divide(task, windows.shape[0] * (2 + 0.04 * window_bytes), windows.shape[0])


cdef int run_unfold(Task *task, ptrdiff_t part) noexcept nogil:
    cdef const Unfold *unfold = <Unfold *>task.tensors
    cdef Sequences sequences = sequences_in(&unfold.offsets)
    cdef ptrdiff_t rows = unfold.x.shape[0], size = row_bytes(&unfold.x), taps = unfold.windows.shape[1]
    cdef ptrdiff_t row, first, low, high, i = sequence_of(sequences, share(rows, part, task.parts))
    cdef char *window
    for row in range(share(rows, part, task.parts), share(rows, part + 1, task.parts)):
        while sequences.offsets[i + 1] <= row:
            i += 1
        window, first = unfold.windows.data + row * taps * size, row + task.integers[0]
        low = min(max(sequences.offsets[i] - first, 0), taps)
        high = min(max(sequences.offsets[i + 1] - first, 0), taps)
        memset(window, 0, low * size)
        if low < high:
            memcpy(window + low * size, unfold.x.data + (first + low) * size, (high - low) * size)
        memset(window + high * size, 0, (taps - high) * size)
    return 0


register("list_runs", prepare_list_runs, run_list_runs)
register("copy_runs", prepare_copy_runs, run_copy_runs)
register("unfold", prepare_unfold, run_unfold)
