# distutils: extra_compile_args = -ftree-vectorize -fno-trapping-math -Wno-psabi -O3
"""The 8-bit format of a packed weight, and the choice of its kernel. See c/int8.h."""

cimport numpy as cnp
from libc.stddef cimport ptrdiff_t
from libc.stdint cimport int8_t

from fluidc._kernels.choices cimport Choice
from fluidc._kernels.dispatch cimport fc_format, fc_product, kernels_of
from fluidc._kernels.formats cimport INT8, INT8_BY_ROWS

import numpy as np

cnp.import_array()

cdef extern from "int8.h" nogil:
    enum:
        PANEL "FC_INT8_PANEL"
        FC_INT8_DEEPEST
        FC_INT8_KERNELS
        FC_LARGEST_WEIGHT

    ctypedef struct fc_int8_kernel:
        const char *name
        void (*multiply)(const fc_product *) noexcept nogil

    int fc_int8_kernels(fc_int8_kernel *kernels)
    ptrdiff_t fc_int8_column_bytes(ptrdiff_t k) noexcept
    ptrdiff_t fc_int8_packed_bytes(ptrdiff_t k, ptrdiff_t n)
    void fc_pack_int8(
        char *, const int8_t *, ptrdiff_t, ptrdiff_t, ptrdiff_t, ptrdiff_t, const float *, const float *
    )

# It builds on "int8_kernel.h", "int8_eights.h", "int8_amx.h", "amx.h" and "unrolling.h".
cdef fc_int8_kernel kernels[FC_INT8_KERNELS]
DEEPEST, LARGEST_CODE = FC_INT8_DEEPEST, FC_LARGEST_WEIGHT


cdef class Int8Choice(Choice):
    cdef fc_format format_of(self, Py_ssize_t kernel) noexcept:
        cdef fc_format format = kernels_of(4).format
        format.panel, format.column_bytes, format.pack = PANEL, fc_int8_column_bytes, NULL
        format.multiply, format.multiply_unpacked, format.scratch_size = kernels[kernel].multiply, NULL, NULL
        format.multiply_add_time, format.weight_time = format.multiply_add_time / 2, format.weight_time / 2
        # Giving a row its codes is not cheap.
        format.row_cost, format.exact_cuts_from = 256, 4
        return format

    cdef tuple trial_factors(self, rng, a_shape, b_shape):
        """Each eight of c/int8_eights.h has the largest code, and room for its others."""
        a = rng.integers(-17, 18, a_shape)
        a[:, 0::16], a[:, 6::16] = 127, -127
        b = rng.integers(-LARGEST_CODE, LARGEST_CODE + 1, b_shape)
        # Once they are balanced, these come close to filling a sum of 16 bits.
        a[:, :16] = [127, -123, 127, -123] + [0] * 12
        b[:4] = rng.choice([-LARGEST_CODE, LARGEST_CODE], b_shape[1])
        return a, b

    cdef pack(self, const fc_format *format, b):
        return pack(b.astype(np.int8), np.resize([1, -1, -1], len(b)), np.ones(b.shape[1]))


cdef list names = [kernels[i].name.decode() for i in range(fc_int8_kernels(kernels))]
choice = Int8Choice(INT8, "FLUIDC_INT8", names, names)
by_rows = Int8Choice(INT8_BY_ROWS, "FLUIDC_INT8", names, [name for name in names if name != "avx2_eights"])


def select(str name):
    """Use this kernel from now on, where its rounding is allowed. None picks the fastest."""
    choice.select(name)
    by_rows.select("avx2" if name == "avx2_eights" else name)


def packed_size(ptrdiff_t k, ptrdiff_t n):
    return fc_int8_packed_bytes(k, n)


def pack(cnp.ndarray codes not None, balance, scales):
    """The bytes of a matrix of codes, with a scale for each column and perhaps one for each row."""
    if codes.dtype != np.int8 or codes.ndim != 2 or codes.shape[0] > FC_INT8_DEEPEST:
        raise ValueError(f"expected a matrix of int8 codes, with up to {DEEPEST} rows")
    if codes.min(initial=0) < -LARGEST_CODE or codes.max(initial=0) > LARGEST_CODE:
        raise ValueError(f"the codes of a product's weight must be within {LARGEST_CODE} of 0")
    cdef ptrdiff_t k = codes.shape[0], n = codes.shape[1]
    cdef cnp.ndarray packed = np.zeros(fc_int8_packed_bytes(k, n), np.uint8)
    cdef cnp.ndarray columns = np.ascontiguousarray(scales, np.float32).reshape(n)
    cdef cnp.ndarray rows = None if balance is None else np.ascontiguousarray(balance, np.float32).reshape(k)
    fc_pack_int8(
        <char *>cnp.PyArray_DATA(packed), <int8_t *>cnp.PyArray_DATA(codes), k, n, codes.strides[0],
        codes.strides[1], NULL if rows is None else <float *>cnp.PyArray_DATA(rows),
        <float *>cnp.PyArray_DATA(columns),
    )
    return packed
