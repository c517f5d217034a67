# distutils: extra_compile_args = -ftree-vectorize -Wno-psabi
"""The bfloat16 format, and the choice of its kernel. See c/bfloat16.h.

The portable kernel is the twin of the others: it rounds the factors, and multiplies in float32.
"""

from libc.stddef cimport ptrdiff_t
from libc.stdlib cimport free, malloc

from fluidc._kernels.choices cimport Choice
from fluidc._kernels.dispatch cimport MustStop, fc_format, fc_product, kernels_of
from fluidc._kernels.formats cimport BFLOAT16, format_for

import numpy as np

# It builds on "bfloat16_blocks.h", "bfloat16_x86.h", "bfloat16_model.h", "bfloat16_arm.h",
# "amx.h", "unrolling.h" and "upcoming.h".
cdef extern from "bfloat16.h" nogil:
    enum:
        FC_BFLOAT16_KERNELS
        FC_BLOCK_ROWS

    ctypedef struct fc_bfloat16_kernel:
        const char *name
        bint is_faster
        double gain, gain_on_weights
        ptrdiff_t tile_rows, panel
        void (*pack)(char *, const char *, ptrdiff_t, ptrdiff_t, ptrdiff_t, ptrdiff_t) noexcept nogil
        void (*multiply)(const fc_product *) noexcept nogil
        bint (*is_allowed)() noexcept nogil

    int fc_bfloat16_kernels(fc_bfloat16_kernel *kernels)
    void fc_round_floats(char *to, const char *source, ptrdiff_t count, ptrdiff_t step)
    ptrdiff_t fc_bfloat16_column_bytes(ptrdiff_t k) noexcept
    ptrdiff_t fc_block_of_b_bytes(const fc_format *, ptrdiff_t n, ptrdiff_t k)
    void fc_pack_and_multiply(
        const fc_format *, const fc_product *, ptrdiff_t, ptrdiff_t, ptrdiff_t, char *, MustStop
    )

cdef fc_bfloat16_kernel kernels[FC_BFLOAT16_KERNELS]
cdef Py_ssize_t portable = fc_bfloat16_kernels(kernels)


cdef void pack_portably(
    char *packed, const char *b, ptrdiff_t k, ptrdiff_t n, ptrdiff_t b_row, ptrdiff_t b_col
) noexcept nogil:
    cdef const fc_format *full = &kernels_of(4).format
    cdef ptrdiff_t columns = (n + full.panel - 1) // full.panel * full.panel
    full.pack(packed, b, k, n, b_row, b_col)
    fc_round_floats(packed, packed, columns * full.column_bytes(k) // 4, 1)


cdef void multiply_portably(const fc_product *p) noexcept nogil:
    cdef ptrdiff_t i, top = 0, row = p.k + 16
    cdef char *rounded = <char *>malloc(4 * row * min(p.m, <ptrdiff_t>FC_BLOCK_ROWS))
    cdef fc_product block = p[0]
    if rounded == NULL:
        # Any product may stay in float32.
        kernels_of(4).format.multiply(p)
        return
    block.a, block.a_row, block.a_col = rounded, row, 1
    while top < p.m:
        block.m, block.c = min(p.m - top, <ptrdiff_t>FC_BLOCK_ROWS), p.c + 4 * top * p.c_row
        if p.addend:
            block.addend = p.addend + 4 * top * p.addend_row
        for i in range(block.m):
            if p.a_col == 1:
                fc_round_floats(rounded + 4 * i * row, p.a + 4 * (top + i) * p.a_row, p.k, 1)
            else:
                fc_round_floats(rounded + 4 * i * row, p.a + 4 * (top + i) * p.a_row, p.k, p.a_col)
        kernels_of(4).format.multiply(&block)
        top += block.m
    free(rounded)


cdef void multiply_unpacked(
    const fc_product *products, ptrdiff_t count, ptrdiff_t b_row, ptrdiff_t b_col, char *scratch,
    MustStop must_stop,
) noexcept nogil:
    fc_pack_and_multiply(format_for(BFLOAT16, 4), products, count, b_row, b_col, scratch, must_stop)


cdef ptrdiff_t scratch_size(ptrdiff_t m, ptrdiff_t n, ptrdiff_t k) noexcept nogil:
    return fc_block_of_b_bytes(format_for(BFLOAT16, 4), n, k)


cdef class Bfloat16Choice(Choice):
    cdef fc_format format_of(self, Py_ssize_t index) noexcept:
        cdef fc_format format = kernels_of(4).format
        format.multiply_unpacked, format.scratch_size = multiply_unpacked, scratch_size
        if index == portable:
            format.pack, format.multiply = pack_portably, multiply_portably
            return format
        cdef const fc_bfloat16_kernel *kernel = &kernels[index]
        format.tile_rows, format.panel = kernel.tile_rows, kernel.panel
        format.column_bytes, format.pack, format.multiply = fc_bfloat16_column_bytes, kernel.pack, kernel.multiply
        format.multiply_add_time /= kernel.gain
        format.weight_time /= kernel.gain_on_weights
        # Each cell of a product that is cut by columns rounds the same rows.
        format.row_cost = 6 * kernel.gain
        return format

    cdef bint is_allowed(self, Py_ssize_t index) noexcept:
        return index == portable or kernels[index].is_allowed == NULL or kernels[index].is_allowed()

    cdef tuple trial_factors(self, rng, a_shape, b_shape):
        """Whole numbers, some of which are ties."""
        a, b = (rng.integers(-300, 300, shape).astype(float) for shape in (a_shape, b_shape))
        a[1, 2], a[2, -1], b[-1, 3] = np.nan, np.inf, -np.inf
        return a, b


choice = Bfloat16Choice(
    BFLOAT16,
    "FLUIDC_BFLOAT16",
    [*[kernels[i].name.decode() for i in range(portable)], "portable"],
    [*[kernels[i].name.decode() for i in range(portable) if kernels[i].is_faster], "none"],
)
