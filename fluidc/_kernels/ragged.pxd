"""What the kernels over sequences share: offsets, and dividing work whose items differ in size."""

from libc.stddef cimport ptrdiff_t
from libc.stdint cimport PTRDIFF_MAX, int64_t

from fluidc._kernels.tasks cimport MOST_PARTS, Task, Tensor
from fluidc._kernels.threads cimport configured_count, parts_for, share, thread_scratch

ctypedef fused real:
    float
    double


# Sequence i is the rows from offsets[i] up to offsets[i + 1].
cdef struct Sequences:
    const int64_t *offsets
    ptrdiff_t count


cdef inline Sequences sequences_in(const Tensor *offsets) noexcept nogil:
    """The tensor is a result of the task "check_offsets"."""
    return Sequences(<int64_t *>offsets.data, offsets.shape[0] - 1)


cdef inline ptrdiff_t rows_of(Sequences sequences) noexcept nogil:
    return sequences.offsets[sequences.count]


cdef inline ptrdiff_t length_of(Sequences sequences, ptrdiff_t i) noexcept nogil:
    return sequences.offsets[i + 1] - sequences.offsets[i]


cdef inline ptrdiff_t sequence_of(Sequences sequences, ptrdiff_t row) noexcept nogil:
    """The sequence that holds `row`; `count` for a row past the end."""
    cdef ptrdiff_t low = 0, high = sequences.count, middle
    while low < high:
        middle = (low + high) // 2
        if sequences.offsets[middle + 1] <= row:
            low = middle + 1
        else:
            high = middle
    return low


cdef inline ptrdiff_t first_sequence(
    Sequences sequences, ptrdiff_t part, ptrdiff_t parts
) noexcept nogil:
    """Where a part starts when whole sequences are shared out by their rows."""
    if part == 0 or parts == sequences.count:
        return part
    cdef ptrdiff_t row = share(rows_of(sequences), part, parts)
    cdef ptrdiff_t i = sequence_of(sequences, row)
    # A sequence that straddles two shares goes to the one that has more of it.
    return i + (i < sequences.count and 2 * row > sequences.offsets[i] + sequences.offsets[i + 1])


cdef inline void divide_unevenly(Task *task, double nanoseconds, ptrdiff_t most) noexcept nogil:
    """Several parts for each thread, so that one which gets long sequences takes fewer."""
    task.nanoseconds, task.parts = nanoseconds, parts_for(nanoseconds, most)
    cdef ptrdiff_t times = <ptrdiff_t>min(max(nanoseconds / (10e3 * task.parts), 1.0), 4.0)
    if task.parts > 1:
        task.parts = min(times * task.parts, most, <ptrdiff_t>MOST_PARTS)


cdef inline int reserve_for_each_part(Task *task, double size) noexcept nogil:
    """Bytes for `memory_of`, for as many parts as can run at once. Not 0 if no machine has them."""
    if size > PTRDIFF_MAX // (8 * MOST_PARTS):
        return 1
    if task.parts <= configured_count():
        task.workspace_size = task.parts * ((<ptrdiff_t>size + 63) // 64 * 64)
    else:
        task.scratch_size = <ptrdiff_t>size
    return 0


cdef inline char *memory_of(const Task *task, ptrdiff_t part) noexcept nogil:
    if task.scratch_size:
        return thread_scratch()
    return task.workspace + part * (task.workspace_size // task.parts)
