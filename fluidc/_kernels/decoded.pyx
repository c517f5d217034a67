"""The format of a weight that is kept in 8 bits, and multiplied in float32. See c/coded_gemm.h."""

from libc.stddef cimport ptrdiff_t

from fluidc._kernels.dispatch cimport fc_format, kernels_of
from fluidc._kernels.formats cimport DECODED, set_format

import numpy as np


cdef ptrdiff_t column_bytes(ptrdiff_t k) noexcept nogil:
    return sizeof(float) + k


def packed_size(ptrdiff_t k, ptrdiff_t n):
    cdef ptrdiff_t panel = kernels_of(4).format.panel
    return (n + panel - 1) // panel * panel * column_bytes(k)


def pack(codes, scales):
    """The bytes of a matrix of int8 codes, with a float32 scale for each column."""
    (k, n), panel = codes.shape, <object>kernels_of(4).format.panel
    padding = 0, -n % panel
    own_scales = np.pad(scales, padding).reshape(-1, panel)
    own_codes = np.pad(codes, [(0, 0), padding]).reshape(k, -1, panel).swapaxes(0, 1)
    parts = own_scales, own_codes.reshape(len(own_scales), -1)
    return np.hstack([np.ascontiguousarray(part).view(np.uint8) for part in parts]).flatten()


def install():
    """For the instruction set in use."""
    cdef fc_format format = kernels_of(4).format
    format.column_bytes, format.multiply = column_bytes, kernels_of(4).multiply_coded
    format.pack, format.multiply_unpacked, format.scratch_size = NULL, NULL, NULL
    format.weight_time *= 1.5
    set_format(DECODED, &format)
