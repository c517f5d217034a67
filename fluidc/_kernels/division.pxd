from libc.stdint cimport int64_t

# The work of a region, as `Layout.work` lists it.
cdef struct Work:
    int64_t itemsize, precision
    # For one token: in products, and in the other kernels.
    int64_t multiply_adds, elements
    # In the time loop.
    int64_t weights, chains
    # The multiply-adds for one token before and after it.
    int64_t outside

cdef enum:
    # The chunks of steps in a loop that another thread waits for, and the fewest rows of one.
    CHUNKS = 12
    FEWEST_CHUNK_ROWS = 6

cdef bint should_stagger(
    const Work *work, double tokens, double longest, Py_ssize_t parts, Py_ssize_t sharers
) noexcept nogil
cdef double time_of(
    const Work *work, double tokens, double longest, Py_ssize_t parts, Py_ssize_t sharers
) noexcept nogil
