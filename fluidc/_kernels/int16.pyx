# distutils: extra_compile_args = -ftree-vectorize -Wno-psabi -O3
"""The format for factors that are small whole numbers, and the choice of its kernel. See c/int16.h."""

from libc.stddef cimport ptrdiff_t

from fluidc._kernels.choices cimport Choice
from fluidc._kernels.dispatch cimport fc_format, fc_product, kernels_of
from fluidc._kernels.formats cimport INT16

# It builds on "int16_kernel.h".
cdef extern from "int16.h" nogil:
    enum:
        FC_INT16_DEEPEST

    ctypedef struct fc_int16_kernel:
        const char *name
        ptrdiff_t panel
        void (*pack)(char *, const char *, ptrdiff_t, ptrdiff_t, ptrdiff_t, ptrdiff_t) noexcept nogil
        void (*multiply)(const fc_product *) noexcept nogil

    int fc_int16_kernels(fc_int16_kernel *kernels)
    ptrdiff_t fc_int16_column_bytes(ptrdiff_t k) noexcept

cdef fc_int16_kernel kernels[3]
DEEPEST = FC_INT16_DEEPEST


cdef class Int16Choice(Choice):
    cdef fc_format format_of(self, Py_ssize_t kernel) noexcept:
        cdef fc_format format = kernels_of(4).format
        format.tile_rows, format.panel, format.column_bytes = 6, kernels[kernel].panel, fc_int16_column_bytes
        format.pack, format.multiply = kernels[kernel].pack, kernels[kernel].multiply
        format.multiply_unpacked, format.scratch_size = NULL, NULL
        format.multiply_add_time, format.weight_time = format.multiply_add_time / 2, format.weight_time / 2
        format.row_cost, format.exact_cuts_from = 16, 1
        return format

    cdef pack(self, const fc_format *format, b):
        if len(b) > DEEPEST:
            raise ValueError(f"expected a depth of up to {DEEPEST}, but got {len(b)}")
        return Choice.pack(self, format, b)

    cdef tuple trial_factors(self, rng, a_shape, b_shape):
        return rng.integers(-255, 256, a_shape), rng.integers(-255, 256, b_shape)


cdef list names = [kernels[i].name.decode() for i in range(fc_int16_kernels(kernels))]
# The plain kernel is slower than float32.
choice = Int16Choice(INT16, "The 16-bit kernel", names, [*(name for name in names if name != "plain"), "none"])
