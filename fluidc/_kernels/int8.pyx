# distutils: extra_compile_args = -ftree-vectorize -fno-trapping-math -Wno-psabi -O3
"""The 8-bit format of a packed weight, and the choice of its kernel. See c/int8.h."""

cimport numpy as cnp
from libc.stddef cimport ptrdiff_t
from libc.stdint cimport int8_t

from fluidc._kernels.dispatch cimport fc_format, fc_product, kernels_of
from fluidc._kernels.formats cimport INT8, set_format

import numpy as np

cnp.import_array()

cdef extern from "int8.h" nogil:
    enum:
        PANEL "FC_INT8_PANEL"
        FC_INT8_DEEPEST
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

# It builds on "int8_kernel.h", "int8_amx.h" and "amx.h".
cdef fc_int8_kernel kernels[6]
cdef int chosen = -1
USABLE = tuple([kernels[i].name.decode() for i in range(fc_int8_kernels(kernels))])
DEEPEST, LARGEST_CODE = FC_INT8_DEEPEST, FC_LARGEST_WEIGHT


def select(str name):
    """Use this kernel from now on; None picks the fastest."""
    global chosen
    if name is not None and name not in USABLE:
        raise ValueError(f"FLUIDC_INT8 is '{name}', but this CPU runs {USABLE}")
    chosen = -1 if name is None else USABLE.index(name)


def selected():
    """By default the fastest kernel that has run here, and has given what the plain one gives."""
    global chosen
    if chosen < 0:
        expected = trial(USABLE.index("plain"))
        chosen = next(i for i in range(len(USABLE)) if np.array_equal(trial(i), expected))
    return USABLE[chosen]


cdef trial(int index):
    """A product of whole numbers, with every size of tile and the largest codes."""
    rng = np.random.default_rng(0)
    cdef cnp.ndarray a = rng.integers(-63, 64, (7, 35)).astype(np.float32)
    cdef cnp.ndarray b = rng.integers(-64, 65, (35, 83)).astype(np.int8)
    cdef cnp.ndarray c = np.zeros((7, 83), np.float32)
    a[:, :8], b[:8] = [127, 125, -127, -125, 0, 0, 0, 0], rng.choice([-64, 64], 83)
    cdef cnp.ndarray packed = pack(b, rng.choice([-1, 1], 35), np.ones(83, np.float32))
    cdef fc_product p = fc_product(
        7, 83, 35, <char *>cnp.PyArray_DATA(a), 35, 1, <char *>cnp.PyArray_DATA(packed),
        <char *>cnp.PyArray_DATA(c), 83, NULL, 0, NULL, False, False,
    )
    kernels[index].multiply(&p)
    return c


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


def install():
    """Fill in the format, which takes a trial of the kernels the first time."""
    cdef fc_format format = kernels_of(4).format
    format.panel, format.column_bytes, format.pack = PANEL, fc_int8_column_bytes, NULL
    format.multiply = kernels[<int>USABLE.index(selected())].multiply
    format.multiply_unpacked, format.scratch_size = NULL, NULL
    format.multiply_add_time, format.weight_time = format.multiply_add_time / 2, format.weight_time / 2
    # Giving a row its codes is not cheap.
    format.row_cost, format.exact_cuts_from = 256, 4
    set_format(INT8, &format)
