"""The matrix product on SciPy's BLAS. This module alone knows Fortran's conventions."""

from libc.stddef cimport ptrdiff_t
from libc.stdint cimport PTRDIFF_MAX
from libc.string cimport memcpy
from scipy.linalg.cython_blas cimport dgemm, dgemv, sgemm, sgemv

from fluidc._kernels.dispatch cimport MustStop, fc_format, fc_product, kernels_of
from fluidc._kernels.formats cimport FULL, set_format

ctypedef fused real:
    float
    double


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
    if m <= 0 or n <= 0:
        return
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


cdef inline void pack(
    real *packed, const real *b, ptrdiff_t k, ptrdiff_t n, ptrdiff_t b_row, ptrdiff_t b_col
) noexcept nogil:
    """Column after column, so that it can be cut anywhere."""
    cdef ptrdiff_t i, j
    for j in range(n):
        for i in range(k):
            packed[j * k + i] = b[i * b_row + j * b_col]


cdef void pack_32(
    char *packed, const char *b, ptrdiff_t k, ptrdiff_t n, ptrdiff_t b_row, ptrdiff_t b_col
) noexcept nogil:
    pack(<float *>packed, <float *>b, k, n, b_row, b_col)


cdef void pack_64(
    char *packed, const char *b, ptrdiff_t k, ptrdiff_t n, ptrdiff_t b_row, ptrdiff_t b_col
) noexcept nogil:
    pack(<double *>packed, <double *>b, k, n, b_row, b_col)


cdef void multiply_32(const fc_product *p) noexcept nogil:
    product(p, 1, p.k, 4)


cdef void multiply_64(const fc_product *p) noexcept nogil:
    product(p, 1, p.k, 8)


cdef void multiply_unpacked_32(
    const fc_product *products, ptrdiff_t count, ptrdiff_t b_row, ptrdiff_t b_col, char *scratch,
    MustStop must_stop,
) noexcept nogil:
    cdef ptrdiff_t i
    for i in range(count):
        product(products + i, b_row, b_col, 4)


cdef void multiply_unpacked_64(
    const fc_product *products, ptrdiff_t count, ptrdiff_t b_row, ptrdiff_t b_col, char *scratch,
    MustStop must_stop,
) noexcept nogil:
    cdef ptrdiff_t i
    for i in range(count):
        product(products + i, b_row, b_col, 8)


cdef ptrdiff_t no_scratch(ptrdiff_t m, ptrdiff_t n, ptrdiff_t k) noexcept nogil:
    return 0


def install():
    """Make BLAS the format of products in full precision."""
    cdef fc_format single = kernels_of(4).format, wide = kernels_of(8).format
    single.pack, single.multiply, single.multiply_unpacked = pack_32, multiply_32, multiply_unpacked_32
    wide.pack, wide.multiply, wide.multiply_unpacked = pack_64, multiply_64, multiply_unpacked_64
    single.scratch_size = wide.scratch_size = no_scratch
    single.exact_cuts_from = wide.exact_cuts_from = PTRDIFF_MAX
    set_format(FULL, &single)
    set_format(FULL, &wide)
