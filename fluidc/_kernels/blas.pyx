"""The matrix product on SciPy's BLAS. This module alone knows Fortran's conventions."""

from libc.stddef cimport ptrdiff_t
from libc.string cimport memcpy
from scipy.linalg.cython_blas cimport dgemm, dgemv, sgemm, sgemv

from fluidc._kernels.dispatch cimport fc_product
from fluidc._kernels.gemm cimport use_blas


cdef int leading_size(
    ptrdiff_t row, ptrdiff_t col, ptrdiff_t rows, ptrdiff_t cols, char *order
) noexcept nogil:
    """Fortran sees a row-major matrix as its transpose, which is what the product below wants."""
    if col == 1 and (row >= cols or rows == 1):
        order[0] = b"N"
        return max(row, cols, 1)
    order[0] = b"T"
    return max(col, rows, 1)


cdef void multiply_row(
    const fc_product *p, char order, int ldb, double beta, ptrdiff_t itemsize
) noexcept nogil:
    cdef int rows = p.n, cols = p.k, a_step = p.a_col, c_step = 1
    cdef double one = 1
    cdef float single_one = 1, single_beta = beta
    if order == b"T":
        rows, cols = cols, rows
    if itemsize == 4:
        sgemv(
            &order, &rows, &cols, &single_one, <float *>p.b, &ldb, <float *>p.a, &a_step,
            &single_beta, <float *>p.c, &c_step,
        )
    else:
        dgemv(
            &order, &rows, &cols, &one, <double *>p.b, &ldb, <double *>p.a, &a_step,
            &beta, <double *>p.c, &c_step,
        )


cdef void product(
    const fc_product *p, ptrdiff_t b_row, ptrdiff_t b_col, ptrdiff_t itemsize
) noexcept nogil:
    # c^T = b^T a^T + beta c^T, with the addend copied to c first.
    cdef char a_order, b_order
    cdef int m = p.m, n = p.n, k = p.k, ldc = max(p.c_row, p.n, 1)
    cdef int lda = leading_size(p.a_row, p.a_col, p.m, p.k, &a_order)
    cdef int ldb = leading_size(b_row, b_col, p.k, p.n, &b_order)
    cdef double one = 1, beta = p.addend != NULL
    cdef float single_one = 1, single_beta = beta
    cdef ptrdiff_t i
    if p.addend and p.addend != p.c:
        for i in range(p.m):
            memcpy(
                p.c + i * p.c_row * itemsize, p.addend + i * p.addend_row * itemsize, n * itemsize
            )
    # For one row, gemm would pack all of b to use it once.
    if m == 1 and k and p.a_col > 0:
        multiply_row(p, b_order, ldb, beta, itemsize)
    elif itemsize == 4:
        sgemm(
            &b_order, &a_order, &n, &m, &k, &single_one, <float *>p.b, &ldb, <float *>p.a, &lda,
            &single_beta, <float *>p.c, &ldc,
        )
    else:
        dgemm(
            &b_order, &a_order, &n, &m, &k, &one, <double *>p.b, &ldb, <double *>p.a, &lda,
            &beta, <double *>p.c, &ldc,
        )


def install():
    use_blas(product)
