"""Reading arrays of any strides in place."""

from fluidc._kernels.ragged cimport real


cdef inline real *adjacent(real *x, Py_ssize_t step, Py_ssize_t count, real *spare) noexcept nogil:
    """`count` elements side by side, as a vectorised loop needs them: in place, or in `spare`."""
    cdef Py_ssize_t k
    if step == 1:
        return x
    for k in range(count):
        spare[k] = x[k * step]
    return spare
