cimport numpy as cnp
from libc.stddef cimport ptrdiff_t

ctypedef bint (*MustStop)() noexcept nogil

cdef extern from "kernels.h" nogil:
    enum:
        FC_OPERANDS
        FC_SCALARS

    ctypedef struct fc_operand:
        char *data
        ptrdiff_t row, line_stride, step

    ctypedef struct fc_call:
        ptrdiff_t rows, line_count, cols
        double scalars[FC_SCALARS]
        fc_operand operands[FC_OPERANDS]

    ctypedef void (*fc_row_kernel)(const fc_call *) noexcept nogil

    ctypedef struct fc_named_kernel:
        const char *name
        fc_row_kernel run

    ctypedef struct fc_stream:
        const char *data
        ptrdiff_t stride, lines

    ctypedef struct fc_upcoming:
        fc_stream *next
        fc_stream *end

    ctypedef struct fc_product:
        ptrdiff_t m, n, k
        const char *a
        ptrdiff_t a_row, a_col
        const char *b
        char *c
        ptrdiff_t c_row
        const char *addend
        ptrdiff_t addend_row
        fc_upcoming *upcoming
        bint b_is_cached, last_panel_first

    ctypedef struct fc_format:
        ptrdiff_t itemsize, tile_rows, panel
        double multiply_add_time, weight_time, row_cost
        ptrdiff_t exact_cuts_from
        ptrdiff_t (*column_bytes)(ptrdiff_t) noexcept nogil
        void (*pack)(char *, const char *, ptrdiff_t, ptrdiff_t, ptrdiff_t, ptrdiff_t) noexcept nogil
        void (*multiply)(const fc_product *) noexcept nogil
        void (*multiply_unpacked)(
            const fc_product *, ptrdiff_t, ptrdiff_t, ptrdiff_t, char *, MustStop
        ) noexcept nogil
        ptrdiff_t (*scratch_size)(ptrdiff_t, ptrdiff_t, ptrdiff_t) noexcept nogil

    ctypedef struct fc_kernels:
        ptrdiff_t itemsize
        double element_time
        double (*multiply_adds)(ptrdiff_t, double, double) noexcept nogil
        fc_format format
        void (*multiply_coded)(const fc_product *) noexcept nogil
        const fc_named_kernel *row_kernels

cdef const fc_kernels *kernels_of(ptrdiff_t itemsize) noexcept nogil
cdef Py_ssize_t row_kernel_index(str name) except -1
