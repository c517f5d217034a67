"""Dividing a loop's work among threads.

The sequences are dealt to parts, which never wait for each other. Each part has a group of sharers,
which cut its products by columns and meet after each. With 64 threads:

    a GRU of width 128, 512 sequences    64 parts x 1    8 rows each
    a GRU of width 512, 16 sequences     16 parts x 4    1 row, and a quarter of the columns
    a GRU of width 1024, 1 sequence      1 part x 64     each thread keeps its weights in its cache

Where a step is too short to cut, two sharers are staggered instead: one takes the steps of a chunk,
while the other does the products that come after the last chunk and before the next.
"""

from libc.math cimport log2

from fluidc._kernels.dispatch cimport fc_format, kernels_of
from fluidc._kernels.formats cimport format_for
from fluidc._kernels.sizes cimport register_size
from fluidc._kernels.tasks cimport MOST_PARTS
from fluidc._kernels.threads cimport configured_count, parts_for

cdef enum:
    # The weights that stay in one core's cache from step to step.
    CACHED_BYTES = 1 << 20
    # Larger ones do not stay in the shared cache either.
    SHARED_CACHE_BYTES = 8 << 20
    # Nanoseconds for two threads to hand over rows and to meet; more meet in a tree's time.
    MEETING = 700

cdef struct Question:
    Work work
    # Up to `loops` of this kind can run side by side. If they are stacked, each trails the last.
    int64_t sequences, tokens, longest, loops, are_stacked

cdef struct Division:
    Py_ssize_t parts, sharers


cdef double time_of(
    const Work *work, double tokens, double longest, Py_ssize_t parts, Py_ssize_t sharers
) noexcept nogil:
    """Rough nanoseconds until the slowest part is done."""
    cdef const fc_format *format = format_for(work.precision, work.itemsize)
    cdef double per_token = work.multiply_adds * format.multiply_add_time
    per_token += work.elements * kernels_of(work.itemsize).element_time
    # A step reads the weights of the time loop, even for one row.
    cdef double per_step = work.weights * format.weight_time / 2
    cdef double weight_bytes = <double>work.weights * format.column_bytes(1024) / 1024
    if weight_bytes >= CACHED_BYTES * sharers:
        per_step *= 2.6 if weight_bytes <= SHARED_CACHE_BYTES else 8
    cdef double alone = per_token * max(tokens / parts, longest) + per_step * longest
    alone += 40 * work.chains * longest
    if sharers == 1:
        return alone
    # Calls that are cut hand their rows from core to core.
    return 1.15 * alone / sharers + MEETING * log2(sharers) * work.chains * longest


cdef double staggered_time(const Work *work, double tokens, double longest, Py_ssize_t parts) noexcept nogil:
    cdef double rows = max(tokens / parts, longest)
    cdef double chunks = max(min(rows / FEWEST_CHUNK_ROWS, longest, <double>CHUNKS), 1)
    cdef double outside = rows * work.outside * format_for(work.precision, work.itemsize).multiply_add_time
    cdef double inside = time_of(work, tokens, longest, parts, 1) - outside
    return 1.1 * max(inside, outside) + min(inside, outside) / chunks + MEETING * chunks


cdef bint should_stagger(
    const Work *work, double tokens, double longest, Py_ssize_t parts, Py_ssize_t sharers
) noexcept nogil:
    if sharers != 2 or not work.outside:
        return False
    cdef double usual = min(time_of(work, tokens, longest, parts, 1), time_of(work, tokens, longest, parts, 2))
    return staggered_time(work, tokens, longest, parts) < usual


cdef Py_ssize_t loops_at_once(const Question *loop) noexcept nogil:
    """As many as leave no thread idle, or too few to matter."""
    cdef Py_ssize_t loops = loop.loops, threads = configured_count()
    # With a whole tile for each thread, a layer uses its weights well enough by itself.
    cdef Py_ssize_t enough_rows = format_for(loop.work.precision, loop.work.itemsize).tile_rows
    if loop.are_stacked and loop.sequences >= enough_rows * threads:
        return 1
    while loops > 1 and threads % loops > threads // 8:
        loops -= 1
    return loops


cdef Division best_division(const Question *loop) noexcept nogil:
    cdef Division best = Division(1, 1)
    cdef double time, least = time_of(&loop.work, loop.tokens, loop.longest, 1, 1)
    cdef double calls = max(<double>loop.longest * loop.work.chains, 1)
    cdef Py_ssize_t loops = loops_at_once(loop)
    cdef Py_ssize_t threads = parts_for(loops * least / 2, MOST_PARTS) // loops
    cdef Py_ssize_t sharers, parts = min(threads, loop.sequences)
    least = -1
    while parts > 0:
        # A call is cut only into pieces that are worth handing over.
        time = time_of(&loop.work, loop.tokens, loop.longest, parts, 1)
        sharers = parts_for(4 * time / calls, threads // parts)
        time = time_of(&loop.work, loop.tokens, loop.longest, parts, sharers)
        if least < 0 or time < least:
            best, least = Division(parts, sharers), time
        if threads >= 2 * parts and should_stagger(&loop.work, loop.tokens, loop.longest, parts, 2):
            time = staggered_time(&loop.work, loop.tokens, loop.longest, parts)
            if time < least:
                best, least = Division(parts, 2), time
        parts = min(parts - 1, threads // (threads // parts + 1))
    return best


cdef int64_t parts_of_loop(const int64_t *arguments) noexcept nogil:
    return best_division(<const Question *>arguments).parts


cdef int64_t sharers_of_loop(const int64_t *arguments) noexcept nogil:
    return best_division(<const Question *>arguments).sharers


cdef int64_t nanoseconds_of_loop(const int64_t *arguments) noexcept nogil:
    """On one thread."""
    cdef const Question *loop = <const Question *>arguments
    return <int64_t>min(time_of(&loop.work, loop.tokens, loop.longest, 1, 1), 1e18)


register_size("parts_of_loop", parts_of_loop)
register_size("sharers_of_loop", sharers_of_loop)
register_size("nanoseconds_of_loop", nanoseconds_of_loop)
