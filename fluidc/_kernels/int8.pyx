# distutils: extra_compile_args = -ftree-vectorize -fno-trapping-math -Wno-psabi -O3
"""The 8-bit format of a packed weight, and the choice of its kernel. See c/int8.h."""

cimport numpy as cnp
from libc.stddef cimport ptrdiff_t

from fluidc._kernels.dispatch cimport fc_format, fc_product, kernels_of
from fluidc._kernels.formats cimport INT8, set_format

import numpy as np

cnp.import_array()

cdef extern from "int8.h" nogil:
    enum:
        PANEL "FC_INT8_PANEL"
        FC_INT8_DEEPEST
        FC_INT8_SLACK

    ctypedef struct fc_int8_kernel:
        const char *name
        void (*multiply)(const fc_product *) noexcept nogil

    int fc_int8_kernels(fc_int8_kernel *kernels)
    ptrdiff_t fc_int8_column_bytes(ptrdiff_t k) noexcept
    void fc_pack_int8(char *, const float *, ptrdiff_t, ptrdiff_t, ptrdiff_t, ptrdiff_t)

# It builds on "int8_kernel.h", "int8_amx.h" and "amx.h".
cdef fc_int8_kernel kernels[6]
cdef int chosen = -1
USABLE = tuple([kernels[i].name.decode() for i in range(fc_int8_kernels(kernels))])
DEEPEST = FC_INT8_DEEPEST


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
    cdef cnp.ndarray b = rng.integers(-64, 65, (35, 83)).astype(np.float32)
    cdef cnp.ndarray c = np.zeros((7, 83), np.float32)
    a[:, :8], b[:8] = [127, 125, -127, -125, 0, 0, 0, 0], rng.choice([-64, 64], 83)
    cdef cnp.ndarray packed = np.empty(96 * fc_int8_column_bytes(35) + FC_INT8_SLACK, np.uint8)
    pack(<char *>cnp.PyArray_DATA(packed), <char *>cnp.PyArray_DATA(b), 35, 83, 83, 1)
    cdef fc_product p = fc_product(
        7, 83, 35, <char *>cnp.PyArray_DATA(a), 35, 1, <char *>cnp.PyArray_DATA(packed),
        <char *>cnp.PyArray_DATA(c), 83, NULL, 0, NULL, False, False,
    )
    kernels[index].multiply(&p)
    return c


cdef void pack(
    char *packed, const char *b, ptrdiff_t k, ptrdiff_t n, ptrdiff_t b_row, ptrdiff_t b_col
) noexcept nogil:
    cdef ptrdiff_t left = 0
    while left < n:
        fc_pack_int8(
            packed + left * fc_int8_column_bytes(k), <const float *>b + left * b_col, k,
            min(<ptrdiff_t>PANEL, n - left), b_row, b_col,
        )
        left += PANEL


def install():
    """Fill in the format, which takes a trial of the kernels the first time."""
    cdef fc_format format = kernels_of(4).format
    format.panel, format.column_bytes, format.pack = PANEL, fc_int8_column_bytes, pack
    format.multiply = kernels[<int>USABLE.index(selected())].multiply
    format.multiply_unpacked, format.scratch_size = NULL, NULL
    format.multiply_add_time, format.weight_time = format.multiply_add_time / 2, format.weight_time / 2
    # Giving a row its codes is not cheap.
    format.row_cost, format.exact_cuts_from = 256, 4
    set_format(INT8, &format)
