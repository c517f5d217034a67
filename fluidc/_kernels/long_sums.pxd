"""Adding many rows without losing the small ones."""

from libc.stdint cimport int64_t

from fluidc._kernels.ragged cimport real

cdef enum:
    # At most this many terms are added one after another in a tensor's own precision.
    # `tables` counts up to it in a byte.
    LONGEST_RUN = 256
    # The columns whose totals fit on the stack.
    STRIP = 512


cdef inline void spill(double *totals, real *run, Py_ssize_t width) noexcept nogil:
    """Move the sums of a run into `totals`, and leave zeros for the next run."""
    cdef Py_ssize_t j
    for j in range(width):
        totals[j] += run[j]
        run[j] = 0


cdef inline void sum_in_runs(
    real *out, const real *x, const int64_t *order, Py_ssize_t count, Py_ssize_t width
) noexcept nogil:
    """The sum of the rows `order[:count]` of `x`; of its first `count` rows if `order` is NULL."""
    cdef double totals[STRIP]
    cdef real run[STRIP]
    cdef const real *row
    cdef Py_ssize_t first = 0, columns, j, k
    while first < width:
        columns = min(width - first, <Py_ssize_t>STRIP)
        for j in range(columns):
            totals[j], run[j] = 0, 0
        for k in range(count):
            row = x + (order[k] if order else k) * width + first
            for j in range(columns):
                run[j] += row[j]
            if (k + 1) % LONGEST_RUN == 0:
                spill(totals, run, columns)
        for j in range(columns):
            out[first + j] = totals[j] + run[j]
        first += columns
