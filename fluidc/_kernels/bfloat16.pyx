# distutils: extra_compile_args = -ftree-vectorize -Wno-psabi
"""The bfloat16 format, and the choice of its kernel. See c/bfloat16.h.

The portable kernel is the twin of the others: it rounds the factors, and multiplies in float32.
"""

cimport numpy as cnp
from libc.stddef cimport ptrdiff_t
from libc.stdlib cimport free, malloc

from fluidc._kernels.dispatch cimport MustStop, fc_format, fc_product, kernels_of
from fluidc._kernels.formats cimport BFLOAT16, format_for, set_format

import itertools

import numpy as np

cnp.import_array()

# It builds on "bfloat16_blocks.h", "bfloat16_x86.h", "bfloat16_model.h", "bfloat16_arm.h",
# "amx.h" and "upcoming.h".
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
cdef list names = [kernels[i].name.decode() for i in range(fc_bfloat16_kernels(kernels))]
USABLE = (*names, "portable")
# What was asked for, and what is in use. None is the fastest, and not yet known.
cdef object wanted = None, chosen = None


def select(str name):
    """Use this kernel from now on. None picks the fastest, and "none" keeps products in float32."""
    global wanted, chosen
    if name not in (None, "none", *USABLE):
        raise ValueError(f"FLUIDC_BFLOAT16 is '{name}', but this CPU runs {USABLE}")
    wanted, chosen = name, None


def selected():
    """Only a kernel that has run here, and has given what the portable one gives; or "none"."""
    global chosen
    if chosen is not None:
        return chosen
    name = wanted
    if name is None:
        faster = (names[i] for i in range(len(names)) if kernels[i].is_faster)
        name = next(filter(passes_trial, faster), "none")
    elif name in names and not passes_trial(name):
        raise ValueError(f"FLUIDC_BFLOAT16 is '{name}', but that kernel does not work here")
    if name != "none":
        install(name)
    chosen = name
    return name


def passes_trial(str name):
    """Whole numbers, some of which are ties, with exact sums. It meets each size of tile."""
    cdef const fc_bfloat16_kernel *kernel = &kernels[<int>names.index(name)]
    if kernel.is_allowed != NULL and not kernel.is_allowed():
        return False
    rng = np.random.default_rng(0)
    a, b, addend = (
        rng.integers(-300, 300, shape).astype(np.float32) for shape in [(37, 75), (75, 127), (37, 127)]
    )
    a[1, 2], a[2, 74], b[74, 3] = np.nan, np.inf, -np.inf
    expected = multiply_by("portable", a, b, addend)
    sizes = itertools.product([1, 2, 3, 4, 5, 6, 8, 37], [9, 30, 48, 127])
    for (m, n), order in zip(sizes, itertools.cycle("CFF")):
        found = multiply_by(name, a[:m].copy(order), b[:, :n].copy(order), addend[:m, :n])
        if not np.array_equal(found, expected[:m, :n], equal_nan=True):
            return False
    return True


cdef multiply_by(str name, cnp.ndarray a, cnp.ndarray b, addend):
    cdef fc_format format = format_of(name)
    cdef ptrdiff_t m = a.shape[0], k = a.shape[1], n = b.shape[1]
    cdef cnp.ndarray c = addend.copy()
    cdef cnp.ndarray packed = np.zeros((n + format.panel) * format.column_bytes(k), np.uint8)
    format.pack(data_of(packed), data_of(b), k, n, b.strides[0] // 4, b.strides[1] // 4)
    cdef fc_product p = fc_product(
        m, n, k, data_of(a), a.strides[0] // 4, a.strides[1] // 4, data_of(packed), data_of(c), n,
        data_of(c), n, NULL, False, False,
    )
    format.multiply(&p)
    return c


cdef inline char *data_of(cnp.ndarray array) noexcept:
    return <char *>cnp.PyArray_DATA(array)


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


cdef fc_format format_of(str name):
    cdef fc_format format = kernels_of(4).format
    cdef const fc_bfloat16_kernel *kernel
    format.multiply_unpacked, format.scratch_size = multiply_unpacked, scratch_size
    if name == "portable":
        format.pack, format.multiply = pack_portably, multiply_portably
        return format
    kernel = &kernels[<int>names.index(name)]
    format.tile_rows, format.panel = kernel.tile_rows, kernel.panel
    format.column_bytes, format.pack, format.multiply = fc_bfloat16_column_bytes, kernel.pack, kernel.multiply
    format.multiply_add_time /= kernel.gain
    format.weight_time /= kernel.gain_on_weights
    # Each cell of a product that is cut by columns rounds the same rows.
    format.row_cost = 6 * kernel.gain
    return format


cdef install(str name):
    cdef fc_format format = format_of(name)
    set_format(BFLOAT16, &format)


def forget_choice():
    """The format builds on the instruction set in use, so it is made anew after that changes."""
    select(wanted)
