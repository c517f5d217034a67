from libc.stdint cimport int64_t

# The work of a region, as `Layout.work` lists it.
cdef struct Work:
    int64_t itemsize, precision
    # For one token: in products, and in the other kernels.
    int64_t multiply_adds, elements
    # In the time loop.
    int64_t weights, chains

cdef double time_of(
    const Work *work, double tokens, double longest, Py_ssize_t parts, Py_ssize_t sharers
) noexcept nogil
