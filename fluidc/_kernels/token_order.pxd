from libc.stddef cimport ptrdiff_t
from libc.stdint cimport int64_t

from fluidc._kernels.tasks cimport Tensor

# A view of the table that the task "order_tokens" writes.
cdef struct TokenOrder:
    int64_t *token_count
    int64_t *first_sequence
    int64_t *first_step
    # A token's place in the caller's arrays: (sequence, step) if they are padded, else (row, 0).
    int64_t *places
    int64_t *first_token


cdef inline TokenOrder token_order_in(const Tensor *table, ptrdiff_t parts) noexcept nogil:
    """For up to t tokens, the table has 2 * parts + 3 * t + 4 integers."""
    cdef int64_t *start = <int64_t *>table.data
    cdef int64_t *places = start + 2 * parts + 3
    cdef ptrdiff_t most_tokens = (table.shape[0] - 2 * parts - 4) // 3
    return TokenOrder(start, start + 1, start + parts + 2, places, places + 2 * most_tokens)
