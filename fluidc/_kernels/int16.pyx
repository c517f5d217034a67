# distutils: extra_compile_args = -ftree-vectorize -Wno-psabi -O3
"""The format for factors that are small whole numbers, and the choice of its kernel. See c/int16.h."""

cimport numpy as cnp
from libc.stddef cimport ptrdiff_t

from fluidc._kernels.dispatch cimport fc_format, fc_product, kernels_of
from fluidc._kernels.formats cimport INT16, set_format

import numpy as np

cnp.import_array()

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
cdef object is_installed = None
USABLE = tuple([kernels[i].name.decode() for i in range(fc_int16_kernels(kernels))])
DEEPEST = FC_INT16_DEEPEST


def multiply_by(str name, cnp.ndarray a not None, cnp.ndarray b not None, addend=None):
    """`a @ b + addend` for float32 matrices, by this kernel."""
    if a.dtype != np.float32 or b.dtype != np.float32 or a.ndim != 2 or b.ndim != 2:
        raise ValueError("expected two matrices of float32")
    cdef ptrdiff_t m = a.shape[0], k = a.shape[1], n = b.shape[1]
    if b.shape[0] != k or k > FC_INT16_DEEPEST:
        raise ValueError(f"expected factors of one depth, up to {DEEPEST}")
    cdef const fc_int16_kernel *kernel = &kernels[<int>USABLE.index(name)]
    cdef cnp.ndarray c = np.zeros((m, n), np.float32)
    cdef cnp.ndarray packed = np.empty((n + kernel.panel) * fc_int16_column_bytes(k), np.uint8)
    if addend is not None:
        c[...] = addend
    kernel.pack(data_of(packed), data_of(b), k, n, b.strides[0] // 4, b.strides[1] // 4)
    cdef fc_product product = fc_product(
        m, n, k, data_of(a), a.strides[0] // 4, a.strides[1] // 4, data_of(packed), data_of(c), n,
        NULL, n, NULL, False, False,
    )
    if addend is not None:
        product.addend = product.c
    kernel.multiply(&product)
    return c


cdef inline char *data_of(cnp.ndarray array) noexcept:
    return <char *>cnp.PyArray_DATA(array)


cdef bint passes_trial(str name):
    """It meets each size of tile."""
    rng = np.random.default_rng(0)
    a, b = rng.integers(-255, 256, (11, 35)), rng.integers(-255, 256, (35, 69))
    return np.array_equal(multiply_by(name, a.astype(np.float32), b.astype(np.float32)), a @ b)


def install():
    """Whether this CPU has a kernel that beats float32, and that has just given the right result."""
    global is_installed
    cdef fc_format format
    cdef const fc_int16_kernel *kernel
    if is_installed is None:
        name = next((name for name in USABLE if name != "plain" and passes_trial(name)), None)
        if name is not None:
            format, kernel = kernels_of(4).format, &kernels[<int>USABLE.index(name)]
            format.tile_rows, format.panel, format.column_bytes = 6, kernel.panel, fc_int16_column_bytes
            format.pack, format.multiply = kernel.pack, kernel.multiply
            format.multiply_unpacked, format.scratch_size = NULL, NULL
            format.multiply_add_time /= 2
            format.weight_time /= 2
            format.row_cost, format.exact_cuts_from = 16, 1
            set_format(INT16, &format)
        is_installed = name is not None
    return is_installed
