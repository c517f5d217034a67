"""Matrix products: one interface over the packed micro-kernel and SciPy's BLAS."""

from libc.limits cimport INT_MAX

from fluidc._kernels.dispatch cimport kernels_for
from fluidc._kernels.threads cimport parallel_for, parts_for, share

import numpy as np

cnp.import_array()

cdef enum:
    ROW_TILE = 6
    # The block of b that a thread packs at a time, when b is used once.
    PACK_DEPTH = 128
    PACK_COLUMNS = 512

cdef BlasProduct blas = NULL


cdef void use_blas(BlasProduct product) noexcept:
    global blas
    blas = product


def use_packed():
    use_blas(NULL)


cdef inline ptrdiff_t count_of(ptrdiff_t total, ptrdiff_t size) noexcept nogil:
    return (total + size - 1) // size


cdef cnp.ndarray as_matrix(cnp.ndarray x):
    """`x`, or a copy if the implementation cannot read its strides."""
    cdef ptrdiff_t size = cnp.PyArray_ITEMSIZE(x)
    cdef cnp.npy_intp *strides = cnp.PyArray_STRIDES(x)
    cdef cnp.npy_intp *shape = cnp.PyArray_DIMS(x)
    if cnp.PyArray_NDIM(x) != 2:
        raise ValueError(f"a product takes matrices, but got shape {list((<object>x).shape)}")
    if blas and max(shape[0], shape[1], strides[0] // size, strides[1] // size) > INT_MAX:
        raise ValueError(f"BLAS takes sizes up to {INT_MAX}, but got {list((<object>x).shape)}")
    if strides[1] == size and strides[0] >= shape[1] * size:
        return x
    if strides[0] == size and strides[1] >= shape[0] * size:
        return x
    return x.copy()


cdef inline ptrdiff_t stride_of(cnp.ndarray x, int axis) noexcept:
    return cnp.PyArray_STRIDE(x, axis) // cnp.PyArray_ITEMSIZE(x)


cdef Weights in_place(cnp.ndarray b) except *:
    """`b` as it lies in memory."""
    return Weights(
        kernels_for(b), blas, <char *>cnp.PyArray_DATA(b),
        cnp.PyArray_DIM(b, 0), cnp.PyArray_DIM(b, 1), stride_of(b, 0), stride_of(b, 1),
    )


cdef struct Packing:
    Weights source
    char *packed


cdef void pack_part(void *job, Py_ssize_t part, Py_ssize_t parts) noexcept nogil:
    cdef Weights *b = &(<Packing *>job).source
    cdef ptrdiff_t panel = b.kernels.panel, size = b.kernels.itemsize
    cdef ptrdiff_t left = share(count_of(b.n, panel), part, parts) * panel
    cdef ptrdiff_t right = min(share(count_of(b.n, panel), part + 1, parts) * panel, b.n)
    b.kernels.pack(
        (<Packing *>job).packed + left * b.k * size, b.data + left * b.col * size,
        b.k, right - left, b.row, b.col,
    )


cdef class Prepared:
    """A matrix made ready to be the right side of many products."""

    def __init__(self, cnp.ndarray matrix not None):
        cdef cnp.ndarray b = as_matrix(matrix), storage
        cdef Packing job
        cdef ptrdiff_t panels
        if blas:
            # A copy, since a cache entry must not keep its own key alive.
            self.storage = b.copy()
            self.weights = in_place(self.storage)
            return
        self.weights = job.source = in_place(b)
        panels = count_of(job.source.n, job.source.kernels.panel)
        self.storage = storage = np.empty(panels * job.source.kernels.panel * job.source.k, b.dtype)
        self.weights.data = job.packed = <char *>cnp.PyArray_DATA(storage)
        with nogil:
            parallel_for(pack_part, &job, parts_for(0.1 * job.source.k * job.source.n, panels))


cdef struct Job:
    fc_product product
    Weights weights
    ptrdiff_t column_parts
    # Where each part packs its blocks of b; NULL if b is ready as it is.
    char *scratch
    ptrdiff_t scratch_size


cdef Py_ssize_t split(Job *job) noexcept nogil:
    """Cut c into a grid whose largest cell is as cheap as can be; returns the number of cells."""
    cdef fc_product *p = &job.product
    cdef ptrdiff_t panel = job.weights.kernels.panel
    cdef ptrdiff_t panels = count_of(p.n, panel), tiles = count_of(p.m, ROW_TILE)
    # Reading b costs about as much as three rows of arithmetic.
    cdef Py_ssize_t most = parts_for((p.m + 3.0) * p.n * p.k / 100, panels * tiles), parts = 1
    cdef ptrdiff_t across, down
    cdef double cost, best = -1
    job.column_parts = 1
    for across in range(min(most, panels), 0, -1):
        down = min(most // across, tiles)
        cost = (count_of(tiles, down) * ROW_TILE + 12.0) * min(count_of(panels, across) * panel, p.n)
        if best < 0 or cost < best:
            best, parts, job.column_parts = cost, across * down, across
    return parts


cdef void multiply_part(void *shared, Py_ssize_t part, Py_ssize_t parts) noexcept nogil:
    cdef Job *job = <Job *>shared
    cdef Weights *b = &job.weights
    cdef fc_product p = job.product
    cdef ptrdiff_t size = b.kernels.itemsize, panel = b.kernels.panel
    cdef ptrdiff_t across = job.column_parts, down = parts // across
    cdef ptrdiff_t tiles = count_of(p.m, ROW_TILE), panels = count_of(p.n, panel)
    cdef ptrdiff_t top = share(tiles, part // across, down) * ROW_TILE
    cdef ptrdiff_t left = share(panels, part % across, across) * panel
    p.m = min(share(tiles, part // across + 1, down) * ROW_TILE, p.m) - top
    p.n = min(share(panels, part % across + 1, across) * panel, p.n) - left
    p.a += top * p.a_row * size
    p.c += (top * p.c_row + left) * size
    if p.addend:
        p.addend += (top * p.addend_row + left) * size
    p.b = b.data + left * (b.col if b.blas or job.scratch else b.k) * size
    if b.blas:
        b.blas(&p, b.row, b.col, size)
    elif job.scratch:
        pack_and_multiply(&p, b, job.scratch + part * job.scratch_size)
    else:
        b.kernels.multiply(&p)


cdef void pack_and_multiply(const fc_product *whole, const Weights *b, char *scratch) noexcept nogil:
    cdef fc_product p = whole[0]
    cdef ptrdiff_t size = b.kernels.itemsize, slices = max(count_of(whole.k, PACK_DEPTH), 1)
    cdef ptrdiff_t left = 0, index, done
    p.b = scratch
    while left < whole.n:
        p.n = min(whole.n - left, PACK_COLUMNS)
        p.c = whole.c + left * size
        p.addend = whole.addend + left * size if whole.addend else NULL
        p.addend_row = whole.addend_row
        for index in range(slices):
            done = share(whole.k, index, slices)
            p.k = share(whole.k, index + 1, slices) - done
            p.a = whole.a + done * p.a_col * size
            b.kernels.pack(
                scratch, whole.b + (done * b.row + left * b.col) * size, p.k, p.n, b.row, b.col
            )
            b.kernels.multiply(&p)
            p.addend, p.addend_row = p.c, p.c_row
        left += PACK_COLUMNS


cdef void multiply(fc_product product, const Weights *weights, bint may_split) noexcept nogil:
    """Fills in the product's b, k and n from `weights`."""
    cdef Job job
    product.k, product.n = weights.k, weights.n
    job.product, job.weights, job.column_parts, job.scratch = product, weights[0], 1, NULL
    if product.m and product.n:
        parallel_for(multiply_part, &job, split(&job) if may_split else 1)


def product(cnp.ndarray a not None, b, cnp.ndarray addend=None, cnp.ndarray out=None):
    """`a @ b + addend`. `b` is a matrix or is `Prepared`; `addend` is one row, or all of them."""
    cdef Job job
    cdef fc_product *p = &job.product
    cdef cnp.ndarray scratch
    cdef Py_ssize_t parts
    cdef bint is_ready = isinstance(b, Prepared)
    a = as_matrix(a)
    if is_ready:
        job.weights = (<Prepared>b).weights
    else:
        b = as_matrix(<cnp.ndarray?>b)
        job.weights = in_place(b)
    p.m, p.k, p.n = cnp.PyArray_DIM(a, 0), job.weights.k, job.weights.n
    if kernels_for(a).itemsize != job.weights.kernels.itemsize:
        raise ValueError("both factors must have one dtype, but they are float32 and float64")
    if cnp.PyArray_DIM(a, 1) != p.k:
        raise ValueError(f"cannot multiply {list((<object>a).shape)} by {[p.k, p.n]}")
    if out is None:
        out = np.empty((p.m, p.n), a.dtype)
    elif (<object>out).shape != (p.m, p.n) or out.dtype != a.dtype:
        raise ValueError(f"the product is {a.dtype}{[p.m, p.n]}, which its output cannot hold")
    if not p.m or not p.n:
        return out
    if (p.n > 1 and stride_of(out, 1) != 1) or (p.m > 1 and stride_of(out, 0) < p.n):
        raise ValueError("the rows of a product's output must be contiguous")
    p.a, p.a_row, p.a_col = <char *>cnp.PyArray_DATA(a), stride_of(a, 0), stride_of(a, 1)
    p.c, p.c_row = <char *>cnp.PyArray_DATA(out), max(stride_of(out, 0), p.n)
    p.addend, p.addend_row = NULL, 0
    if addend is out:
        p.addend, p.addend_row = p.c, p.c_row
    elif addend is not None:
        shape = (<object>addend).shape
        if addend.dtype != a.dtype or shape not in ((p.n,), (1, p.n), (p.m, p.n)):
            raise ValueError(f"cannot add {addend.dtype}{list(shape)} to {a.dtype}{[p.m, p.n]}")
        addend = cnp.PyArray_GETCONTIGUOUS(addend)
        p.addend = <char *>cnp.PyArray_DATA(addend)
        p.addend_row = p.n if shape == (p.m, p.n) else 0
    parts, job.scratch = split(&job), NULL
    if not is_ready and not job.weights.blas:
        job.scratch_size = max(min(p.k, PACK_DEPTH), 1) * job.weights.kernels.itemsize * min(
            count_of(p.n, job.weights.kernels.panel) * job.weights.kernels.panel, PACK_COLUMNS
        )
        scratch = np.empty(parts * job.scratch_size, np.uint8)
        job.scratch = <char *>cnp.PyArray_DATA(scratch)
    with nogil:
        parallel_for(multiply_part, &job, parts)
    return out
