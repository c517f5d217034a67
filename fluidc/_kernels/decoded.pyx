# distutils: extra_compile_args = -ftree-vectorize -O3
"""The format of a weight that is kept in 8 bits, and multiplied in float32. See c/decoded.h."""

from libc.stddef cimport ptrdiff_t

from fluidc._kernels.dispatch cimport fc_format, fc_product, kernels_of
from fluidc._kernels.formats cimport DECODED, set_format

import numpy as np

cdef extern from "decoded.h" nogil:
    enum:
        PANEL "FC_DECODED_PANEL"

    ptrdiff_t fc_coded_column_bytes(ptrdiff_t k) noexcept
    void fc_decode_and_multiply(const fc_product *, const fc_format *full)


cdef void multiply(const fc_product *p) noexcept nogil:
    fc_decode_and_multiply(p, &kernels_of(4).format)


def packed_size(ptrdiff_t k, ptrdiff_t n):
    return (n + PANEL - 1) // PANEL * PANEL * fc_coded_column_bytes(k)


def pack(codes, scales):
    """The bytes of a matrix of int8 codes, with a float32 scale for each column."""
    k, n = codes.shape
    padding = 0, (PANEL - n % PANEL) % PANEL
    own_scales = np.pad(scales, padding).reshape(-1, PANEL)
    own_codes = np.pad(codes, [(0, 0), padding]).reshape(k, -1, PANEL).swapaxes(0, 1)
    parts = own_scales, own_codes.reshape(len(own_scales), -1)
    return np.hstack([np.ascontiguousarray(part).view(np.uint8) for part in parts]).flatten()


def install():
    """It builds on the instruction set in use."""
    cdef fc_format format = kernels_of(4).format
    format.panel, format.column_bytes, format.pack = PANEL, fc_coded_column_bytes, NULL
    format.multiply, format.multiply_unpacked, format.scratch_size = multiply, NULL, NULL
    format.weight_time *= 2
    set_format(DECODED, &format)
