# distutils: extra_compile_args = -ftree-vectorize -fno-trapping-math -Wno-psabi -O3
"""The 8-bit format of a packed weight, and the choice of its kernel. See c/int8.h."""

cimport numpy as cnp
from libc.stddef cimport ptrdiff_t

from fluidc._kernels.dispatch cimport fc_product
from fluidc._kernels.gemm cimport new_bytes
from fluidc._kernels.threads cimport parallel_for, parts_for, share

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
    ptrdiff_t fc_int8_column_bytes(ptrdiff_t k)
    void fc_pack_int8(char *, const float *, ptrdiff_t, ptrdiff_t, ptrdiff_t, ptrdiff_t)

# It builds on "int8_kernel.h" and "int8_amx.h".
cdef fc_int8_kernel kernels[6]
cdef int chosen = -1
USABLE = tuple([kernels[i].name.decode() for i in range(fc_int8_kernels(kernels))])
DEEPEST = FC_INT8_DEEPEST


def select(str name):
    """Use this kernel for weights that are packed from now on; None picks the fastest."""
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
    cdef Weights weights
    weights.data, weights.k, weights.n = <char *>cnp.PyArray_DATA(b), 35, 83
    weights.row, weights.col = 83, 1
    storage = packed(&weights)
    cdef fc_product p = fc_product(
        7, 83, 35, <char *>cnp.PyArray_DATA(a), 35, 1, weights.data, <char *>cnp.PyArray_DATA(c),
        83, NULL, 0, NULL, False, False,
    )
    kernels[index].multiply(&p)
    return c


cdef struct Packing:
    Weights source
    char *packed


cdef void pack_part(void *shared, Py_ssize_t part, Py_ssize_t parts) noexcept nogil:
    cdef Packing *job = <Packing *>shared
    cdef Weights *b = &job.source
    cdef ptrdiff_t panel, left, panels = (b.n + PANEL - 1) // PANEL
    for panel in range(share(panels, part, parts), share(panels, part + 1, parts)):
        left = panel * PANEL
        fc_pack_int8(
            job.packed + left * fc_int8_column_bytes(b.k), <const float *>b.data + left * b.col,
            b.k, min(<ptrdiff_t>PANEL, b.n - left), b.row, b.col,
        )


cdef object packed(Weights *weights):
    cdef ptrdiff_t panels = (weights.n + PANEL - 1) // PANEL
    cdef ptrdiff_t size = panels * PANEL * fc_int8_column_bytes(weights.k)
    cdef cnp.ndarray storage = new_bytes(size + FC_INT8_SLACK)
    cdef Packing job = Packing(weights[0], <char *>cnp.PyArray_DATA(storage))
    with nogil:
        parallel_for(pack_part, &job, parts_for(10.0 * weights.k * weights.n, panels))
    weights.data, weights.blas = job.packed, NULL
    weights.panel, weights.column_bytes = PANEL, fc_int8_column_bytes(weights.k)
    return storage


cdef object pack_int8(Weights *weights):
    """Pack a finite float32 matrix, and point `weights` at that. Returns its memory, or None if
    the matrix is too deep."""
    if weights.k > FC_INT8_DEEPEST:
        return None
    selected()
    weights.int8 = kernels[chosen].multiply
    return packed(weights)
