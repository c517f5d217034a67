cimport numpy as cnp
from libc.stddef cimport ptrdiff_t

from fluidc._kernels.dispatch cimport fc_kernels, fc_product

# As fc_kernels.multiply, but b is a plain matrix with these strides.
ctypedef void (*BlasProduct)(
    const fc_product *product, ptrdiff_t b_row, ptrdiff_t b_col, ptrdiff_t itemsize
) noexcept nogil


# The right side of a product, in the form that the chosen implementation reads.
cdef struct Weights:
    const fc_kernels *kernels
    BlasProduct blas
    const char *data
    ptrdiff_t k, n, row, col
    # Once it is packed, it can be split between any two panels of this many columns.
    ptrdiff_t panel, column_bytes
    # The product, if it is packed in 8 bits.
    void (*int8)(const fc_product *) noexcept nogil


cdef class Prepared:
    cdef Weights weights
    cdef object storage


cdef inline cnp.ndarray new_bytes(cnp.npy_intp count):
    return cnp.PyArray_EMPTY(1, &count, cnp.NPY_UINT8, 0)


# Prepares each (target, matrix, part); a part is None or (top, bottom, left, right, transposed).
cdef fill(list requests)
cdef Weights part_in_place(cnp.ndarray matrix, tuple part) except *
cdef void use_blas(BlasProduct product) noexcept
cdef void multiply(fc_product product, const Weights *weights, Py_ssize_t workers) noexcept nogil
