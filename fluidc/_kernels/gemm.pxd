from libc.stddef cimport ptrdiff_t

from fluidc._kernels.dispatch cimport fc_format, fc_product


# The right side of a product. Unless it is packed, `row` and `col` are its strides in elements.
cdef struct Factor:
    const fc_format *format
    const char *data
    ptrdiff_t k, n, row, col
    bint is_packed


cdef void multiply(fc_product product, const Factor *b, Py_ssize_t threads) noexcept nogil
