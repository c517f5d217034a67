from libc.stddef cimport ptrdiff_t

from fluidc._kernels.dispatch cimport fc_format

# The precisions of a product's factors.
cpdef enum:
    FULL
    BFLOAT16
    INT8
    INT8_BY_ROWS
    INT16
    DECODED
    PRECISION_COUNT

cdef const fc_format *format_for(ptrdiff_t precision, ptrdiff_t itemsize) noexcept nogil
cdef void set_format(ptrdiff_t precision, const fc_format *format) noexcept
