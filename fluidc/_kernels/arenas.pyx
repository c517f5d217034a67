"""Placing the values of a run in one arena, by when they are live.

A task that reuses memory must wait for the tasks that used it before, whether or not it needs their
results. So on several threads some memory, the slack, rests for a while before it is reused.
"""

from libc.stdint cimport PTRDIFF_MAX
from libc.string cimport memmove


cdef inline ptrdiff_t rounded(ptrdiff_t size) noexcept nogil:
    """An odd number of cache lines, so that a kernel's operands do not all share the same sets."""
    return (size + 63) // 64 * 64 | 64 if size else 0


cdef ptrdiff_t add_gap(Gap *gaps, ptrdiff_t count, Gap new) noexcept nogil:
    """The gaps stay sorted, and neighbours merge. Returns their new count."""
    cdef ptrdiff_t i = count, stop
    while i and gaps[i - 1].offset > new.offset:
        i -= 1
    stop = i
    if i < count and new.offset + new.size == gaps[i].offset:
        new = Gap(new.offset, new.size + gaps[i].size, max(new.gate, gaps[i].gate))
        stop += 1
    if i and gaps[i - 1].offset + gaps[i - 1].size == new.offset:
        i -= 1
        new = Gap(gaps[i].offset, new.size + gaps[i].size, max(new.gate, gaps[i].gate))
    memmove(gaps + i + 1, gaps + stop, (count - stop) * sizeof(Gap))
    gaps[i] = new
    return count + 1 - (stop - i)


cdef ptrdiff_t best_gap(const Gap *gaps, ptrdiff_t count, ptrdiff_t size, ptrdiff_t top) noexcept nogil:
    """The smallest that fits, or else one at the top, which can grow; -1 if there is neither."""
    cdef ptrdiff_t i, best = -1
    for i in range(count):
        if gaps[i].size >= size and (best < 0 or gaps[i].size < gaps[best].size):
            best = i
    if best < 0 and count and gaps[count - 1].offset + gaps[count - 1].size == top:
        return count - 1
    return best


cdef ptrdiff_t place_blocks(
    Block *blocks, const ptrdiff_t *by_end, ptrdiff_t count, Task *tasks, Gap *gaps, ptrdiff_t slack
) noexcept nogil:
    """Set the blocks' offsets and raise the tasks' gates. Returns the arena's size, or -1 if absurd.

    The blocks are sorted by `first`, and `by_end` lists them by `last`. `gaps` has room for `count`.
    """
    cdef ptrdiff_t i, top, largest = 0
    for i in range(count):
        if not 0 <= blocks[i].size < PTRDIFF_MAX // 4 // count:
            return -1
        largest = max(largest, blocks[i].size)
    # The small ones lie apart, or one of them would spoil the gap that a large one has left.
    top = place_sizes(blocks, by_end, count, tasks, gaps, slack, Sizes(0, largest // 32), 0)
    return place_sizes(blocks, by_end, count, tasks, gaps, slack, Sizes(largest // 32, largest + 1), top)


cdef struct Sizes:
    ptrdiff_t least, stop


cdef inline ptrdiff_t room_for(const Block *block, Sizes sizes) noexcept nogil:
    return rounded(block.size) if sizes.least <= block.size < sizes.stop else 0


cdef ptrdiff_t place_sizes(
    Block *blocks, const ptrdiff_t *by_end, ptrdiff_t count, Task *tasks, Gap *gaps, ptrdiff_t slack,
    Sizes sizes, ptrdiff_t top,
) noexcept nogil:
    """Place the blocks of these sizes from `top` on. Returns where they end."""
    cdef ptrdiff_t i, task, found, size, gap_count = 0
    # Of the blocks in `by_end`: how many have ended, and how many of those have been given back.
    cdef ptrdiff_t ended = 0, freed = 0, resting = 0
    cdef Block *block
    for i in range(count):
        while ended < count and blocks[by_end[ended]].last < blocks[i].first:
            resting += room_for(blocks + by_end[ended], sizes)
            ended += 1
        while resting > slack:
            block = blocks + by_end[freed]
            if size := room_for(block, sizes):
                gap_count = add_gap(gaps, gap_count, Gap(block.offset, size, block.last))
            resting -= size
            freed += 1
        block = blocks + i
        if not sizes.least <= block.size < sizes.stop:
            continue
        size = rounded(block.size)
        found = best_gap(gaps, gap_count, size, top) if size else -1
        block.offset = top if found < 0 else gaps[found].offset
        top = max(top, block.offset + size)
        if found < 0:
            continue
        for task in range(block.first, block.last_opener + 1):
            tasks[task].gate = max(tasks[task].gate, gaps[found].gate)
        gaps[found].offset += size
        gaps[found].size -= size
        if gaps[found].size <= 0:
            gap_count -= 1
            memmove(gaps + found, gaps + found + 1, (gap_count - found) * sizeof(Gap))
    return top
