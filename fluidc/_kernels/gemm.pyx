"""Matrix products: one interface over the packed micro-kernel and SciPy's BLAS."""

from libc.limits cimport INT_MAX

from fluidc._kernels.dispatch cimport fc_call, fc_operand, fc_row_kernel, kernels_for, row_kernel_index
from fluidc._kernels.threads cimport (
    helper_count, interruptible_for, must_stop, parallel_for, parts_for, share,
)

import numpy as np

cnp.import_array()

cdef enum:
    ROW_TILE = 6
    MOST_FACTORS = 8
    # Giving a row its 8-bit codes costs as much as multiplying it by this many columns.
    CODING_COST = 256
    # A product adds its terms in blocks of a hundred or so, and those in its own precision. One
    # that is deeper than this, such as a weight's gradient in a long loop, would lose the late ones.
    DEEPEST_SUM = 1 << 16
    # BLAS may add the terms of a thin product one by one, so its slices are shallower.
    BLAS_SLICE = 1 << 12
    # A long product is done in blocks of at least this many rows, so that Ctrl-C can stop it.
    FEWEST_BLOCK_ROWS = 32 * ROW_TILE

MOST_SHARED = MOST_FACTORS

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
        kernels_for(b).panel, 0, NULL,
    )


cdef struct Packing:
    Weights source
    char *packed


cdef struct Packings:
    Packing *matrices
    ptrdiff_t count


cdef void pack_part(void *job, Py_ssize_t part, Py_ssize_t parts) noexcept nogil:
    cdef Packing *matrix
    cdef Weights *b
    cdef ptrdiff_t i, panel, size, left, right, turn
    for i in range((<Packings *>job).count):
        matrix = (<Packings *>job).matrices + i
        b = &matrix.source
        panel, size = b.kernels.panel, b.kernels.itemsize
        # Parts take turns, since a narrow matrix has fewer panels than there are parts.
        turn = part if count_of(b.n, panel) >= parts else (part + i) % parts
        left = share(count_of(b.n, panel), turn, parts) * panel
        right = min(share(count_of(b.n, panel), turn + 1, parts) * panel, b.n)
        if left < right:
            b.kernels.pack(
                matrix.packed + left * b.k * size, b.data + left * b.col * size,
                b.k, right - left, b.row, b.col,
            )


cdef class Prepared:
    """A matrix made ready to be the right side of many products."""

    def __init__(self, cnp.ndarray matrix not None):
        fill([(self, matrix, None)])


cdef Weights part_of(Weights b, tuple part) except *:
    cdef ptrdiff_t top, bottom, left, right
    top, bottom, left, right, transposed = part
    if not (0 <= top <= bottom <= b.k and 0 <= left <= right <= b.n):
        raise ValueError(f"a matrix of {[b.k, b.n]} has no part {part}")
    b.data += (top * b.row + left * b.col) * b.kernels.itemsize
    b.k, b.n = bottom - top, right - left
    if transposed:
        b.k, b.n, b.row, b.col = b.n, b.k, b.col, b.row
    return b


cdef Weights part_in_place(cnp.ndarray matrix, tuple part) except *:
    return in_place(matrix) if part is None else part_of(in_place(matrix), part)


cdef fill(list requests):
    cdef Prepared target
    cdef Packings job
    cdef Weights b
    cdef ptrdiff_t panels, all_panels = 0, elements = 0
    cdef list kept = [new_bytes(len(requests) * sizeof(Packing))]
    job.matrices, job.count = <Packing *>cnp.PyArray_DATA(kept[0]), 0
    for target, matrix, part in requests:
        kept.append(matrix := as_matrix(<cnp.ndarray?>matrix))
        if blas:
            # A copy, since a cache entry must not keep its own key alive.
            matrix = matrix if part is None else matrix[part[0]:part[1], part[2]:part[3]]
            target.storage = (matrix.T if part and part[4] else matrix).copy()
            target.weights = in_place(target.storage)
            continue
        b = part_in_place(matrix, part)
        panels = count_of(b.n, b.kernels.panel)
        target.storage = new_bytes(panels * b.kernels.panel * b.k * b.kernels.itemsize)
        job.matrices[job.count] = Packing(b, <char *>cnp.PyArray_DATA(target.storage))
        target.weights = b
        target.weights.column_bytes = b.k * b.kernels.itemsize
        target.weights.data = job.matrices[job.count].packed
        job.count, all_panels, elements = job.count + 1, all_panels + panels, elements + b.k * b.n
    with nogil:
        parallel_for(pack_part, &job, parts_for(0.2 * elements, all_panels))


cdef struct Job:
    # Products that have the same b.
    fc_product *products
    ptrdiff_t count
    Weights weights
    ptrdiff_t column_parts
    # Where each part packs its blocks; NULL if b is ready as it is.
    char *scratch
    ptrdiff_t scratch_size


cdef inline double time_for(ptrdiff_t m, const Weights *b) noexcept nogil:
    """Rough nanoseconds on one core."""
    cdef double each = m * b.kernels.multiply_add_time + b.kernels.weight_time
    return (each / 2 if b.int8 else each) * b.n * b.k


cdef Py_ssize_t split(Job *job, ptrdiff_t m, Py_ssize_t most, bint packs) noexcept nogil:
    """Cut c into a grid whose largest cell is as cheap as can be; returns the number of cells.

    If each cell `packs` its own operands, that is a cost of its rows and of its columns. In 8 bits,
    each cell codes its own rows.
    """
    cdef ptrdiff_t i, n = job.weights.n, panel = job.weights.panel, parts = 1
    cdef ptrdiff_t panels = count_of(n, panel), tiles = max(count_of(m, ROW_TILE), 1), across, down
    cdef double cost, best = -1, nanoseconds = time_for(m, &job.weights)
    cdef ptrdiff_t row_cost = CODING_COST if job.weights.int8 else 12 if packs else 0
    job.column_parts = 1
    if most == 1:
        return 1
    for across in range(min(most, panels), 0, -1):
        down = min(most // across, tiles)
        cost = count_of(tiles, down) * ROW_TILE + 12.0
        cost *= min(count_of(panels, across) * panel, n) + row_cost
        if best < 0 or cost < best:
            best, parts, job.column_parts = cost, across * down, across
    if packs:
        return parts
    # Cores are not always equally fast. With more cells than threads, a faster one takes more.
    for i in range(4, 1, -1):
        if nanoseconds < 50e3 * parts * i:
            continue
        if parts == job.column_parts and panels % (parts * i) == 0 and n > 8 * row_cost * parts * i:
            job.column_parts *= i
            return parts * i
        if parts > job.column_parts and m * job.column_parts >= 96 * parts * i:
            return parts * i
    return parts


cdef fc_product cell_of(Job *job, fc_product p, Py_ssize_t part, Py_ssize_t parts) noexcept nogil:
    cdef Weights *b = &job.weights
    cdef ptrdiff_t size = b.kernels.itemsize, panel = b.panel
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
    p.b = b.data + left * (b.col * size if b.blas or job.scratch else b.column_bytes)
    p.upcoming = NULL
    return p


cdef inline void multiply_block(fc_product *p, const Weights *b) noexcept nogil:
    if p.m <= 0:
        return
    if b.int8:
        b.int8(p)
    elif b.blas:
        b.blas(p, b.row, b.col, b.kernels.itemsize)
    else:
        b.kernels.multiply(p)


cdef inline void multiply_whole(fc_product *p, const Weights *b) noexcept nogil:
    cdef double nanoseconds = time_for(p.m, b)
    if nanoseconds < 20e3:
        multiply_block(p, b)
        return
    cdef fc_product block = p[0]
    cdef ptrdiff_t i, top, size = b.kernels.itemsize
    cdef ptrdiff_t blocks = max(<ptrdiff_t>min(nanoseconds / 1e8, p.m // FEWEST_BLOCK_ROWS), 1)
    for i in range(blocks):
        if must_stop():
            return
        top = share(p.m, i, blocks)
        block.m = share(p.m, i + 1, blocks) - top
        block.a, block.c = p.a + top * p.a_row * size, p.c + top * p.c_row * size
        if p.addend:
            block.addend = p.addend + top * p.addend_row * size
        multiply_block(&block, b)


cdef void multiply_part(void *shared, Py_ssize_t part, Py_ssize_t parts) noexcept nogil:
    cdef Job *job = <Job *>shared
    cdef fc_product cells[MOST_FACTORS]
    cdef ptrdiff_t i
    for i in range(job.count):
        cells[i] = cell_of(job, job.products[i], part, parts)
        if not job.scratch:
            multiply_whole(&cells[i], &job.weights)
    if job.scratch:
        job.weights.kernels.multiply_large(
            cells, job.count, job.weights.row, job.weights.col,
            job.scratch + part * job.scratch_size, must_stop,
        )


cdef void multiply(fc_product product, const Weights *weights, Py_ssize_t workers) noexcept nogil:
    """A product within a loop. Fills in its b, k and n from `weights`."""
    cdef Job job
    cdef Py_ssize_t parts = 1
    cdef double nanoseconds = time_for(product.m, weights)
    product.k, product.n, product.b = weights.k, weights.n, weights.data
    job.products, job.count, job.weights, job.scratch = &product, 1, weights[0], NULL
    if workers > 1:
        parts = split(&job, product.m, parts_for(nanoseconds, workers), False)
    elif product.m > 3 and not weights.blas:
        # From four rows on, a panel's sums are the same bits whichever panels come with it.
        job.column_parts = parts = parts_for(
            2 * nanoseconds, min(helper_count() + 1, count_of(weights.n, weights.panel))
        )
    if parts > 1:
        parallel_for(multiply_part, &job, parts)
    else:
        multiply_whole(&product, weights)


cdef object attach(fc_product *p, cnp.ndarray a, Weights *b, cnp.ndarray addend, cnp.ndarray out):
    """Check the operands and point `p` at them. Returns the arrays that it points into."""
    cdef int kind = cnp.PyArray_TYPE(out)
    a = as_matrix(a)
    p.m, p.k, p.n = cnp.PyArray_DIM(a, 0), b.k, b.n
    if kernels_for(a).itemsize != b.kernels.itemsize:
        raise ValueError("both factors must have one dtype, but they are float32 and float64")
    if cnp.PyArray_DIM(a, 1) != p.k:
        raise ValueError(f"cannot multiply {list((<object>a).shape)} by {[p.k, p.n]}")
    if (<object>out).shape != (p.m, p.n) or kind != cnp.PyArray_TYPE(a):
        raise ValueError(f"the product is {a.dtype}{[p.m, p.n]}, which its output cannot hold")
    has_gaps = (p.n > 1 and stride_of(out, 1) != 1) or (p.m > 1 and stride_of(out, 0) < p.n)
    if p.m and p.n and has_gaps:
        raise ValueError("the rows of a product's output must be contiguous")
    p.a, p.a_row, p.a_col = <char *>cnp.PyArray_DATA(a), stride_of(a, 0), stride_of(a, 1)
    p.c, p.c_row = <char *>cnp.PyArray_DATA(out), max(stride_of(out, 0), p.n)
    p.addend, p.addend_row, p.b_is_cached, p.last_panel_first = NULL, 0, False, False
    if addend is out:
        p.addend, p.addend_row = p.c, p.c_row
    elif addend is not None:
        shape = (<object>addend).shape
        if cnp.PyArray_TYPE(addend) != kind or shape not in ((p.n,), (1, p.n), (p.m, p.n)):
            raise ValueError(f"cannot add {addend.dtype}{list(shape)} to {a.dtype}{[p.m, p.n]}")
        addend = cnp.PyArray_GETCONTIGUOUS(addend)
        p.addend = <char *>cnp.PyArray_DATA(addend)
        p.addend_row = p.n if shape == (p.m, p.n) else 0
    return a, addend


cdef products(factors, b):
    cdef Job job
    cdef fc_product attached[MOST_FACTORS]
    cdef Weights *weights = &job.weights
    cdef Py_ssize_t i, parts, rows = 0
    cdef bint is_ready = isinstance(b, Prepared)
    if is_ready:
        job.weights = (<Prepared>b).weights
    else:
        b = as_matrix(<cnp.ndarray?>b)
        job.weights = in_place(b)
    job.products, job.count, job.scratch = attached, len(factors), NULL
    if job.count > MOST_FACTORS:
        raise ValueError(f"up to {MOST_FACTORS} products can share a factor")
    cdef list kept = []
    for i, (a, addend, out) in enumerate(factors):
        kept.append(attach(&attached[i], <cnp.ndarray?>a, weights, addend, <cnp.ndarray?>out))
        rows += attached[i].m
    if not weights.n or not job.count:
        return
    if not is_ready and weights.k > DEEPEST_SUM and weights.kernels.itemsize == 4:
        deep_products(factors, b)
        return
    parts = split(&job, rows, parts_for(time_for(rows, weights), INT_MAX), not is_ready)
    if not is_ready and not weights.blas:
        job.scratch_size = weights.kernels.large_scratch(rows, weights.n, weights.k)
        kept.append(new_bytes(parts * job.scratch_size))
        job.scratch = <char *>cnp.PyArray_DATA(kept[job.count])
    interruptible_for(multiply_part, &job, parts, time_for(rows, weights))


cdef deep_products(factors, cnp.ndarray b):
    """Slice by slice of the depth, whose products are added up in float64."""
    totals = [np.zeros(out.shape) for _, _, out in factors]
    partials = [np.empty(out.shape, out.dtype) for _, _, out in factors]
    size = BLAS_SLICE if blas else DEEPEST_SUM
    for start in range(0, len(b), size):
        depth = slice(start, start + size)
        slices = [(a[:, depth], None, partial) for (a, _, _), partial in zip(factors, partials)]
        products(slices, b[depth])
        for total, partial in zip(totals, partials):
            total += partial
    for (_, addend, out), total in zip(factors, totals):
        if addend is not None:
            total += addend
        out[...] = total


def product(cnp.ndarray a not None, b, cnp.ndarray addend=None, cnp.ndarray out=None):
    """`a @ b + addend`. `b` is a matrix or is `Prepared`; `addend` is one row, or all of them."""
    cdef cnp.npy_intp shape[2]
    if out is None:
        shape[0] = len(a)
        shape[1] = (<Prepared>b).weights.n if isinstance(b, Prepared) else b.shape[b.ndim - 1]
        out = cnp.PyArray_EMPTY(2, shape, cnp.PyArray_TYPE(a), 0)
    products(((a, addend, out),), b)
    return out


def shared_products(list factors, cnp.ndarray b not None):
    """`product(a, b, addend, out)` for each `(a, addend, out)`, packing `b` once for them all."""
    products(factors, b)


cdef struct Batches:
    fc_product first
    Weights b
    fc_row_kernel scale
    double alpha
    # Two batch axes, and the strides of a and of b along them, in bytes.
    ptrdiff_t outer, inner, a_outer, a_inner, b_outer, b_inner
    char *scratch
    ptrdiff_t scratch_size


cdef void multiply_batches(void *shared, Py_ssize_t part, Py_ssize_t parts) noexcept nogil:
    cdef Batches *job = <Batches *>shared
    cdef const fc_kernels *kernels = job.b.kernels
    cdef fc_product p = job.first
    cdef fc_call scaling
    cdef char *packed = job.scratch + part * job.scratch_size
    cdef ptrdiff_t i, count = job.outer * job.inner
    scaling.rows, scaling.mids, scaling.cols = 1, 1, p.m * p.n
    scaling.scalars[0], scaling.scalars[1] = job.alpha, -0.0
    for i in range(share(count, part, parts), share(count, part + 1, parts)):
        if i % 64 == 63 and must_stop():
            return
        p.a = job.first.a + i // job.inner * job.a_outer + i % job.inner * job.a_inner
        p.b = job.b.data + i // job.inner * job.b_outer + i % job.inner * job.b_inner
        p.c = job.first.c + i * p.m * p.n * kernels.itemsize
        if not job.b.blas:
            kernels.pack(packed, p.b, p.k, p.n, job.b.row, job.b.col)
            p.b = packed
        multiply_whole(&p, &job.b)
        if job.alpha != 1:
            scaling.operands[0] = scaling.operands[1] = fc_operand(p.c, 0, 0, 1)
            job.scale(&scaling)


cdef cnp.ndarray as_matrices(cnp.ndarray x):
    """As `as_matrix`, for the last two of four axes."""
    first = x[0, 0]
    return x if as_matrix(first) is first else x.copy()


def batched_product(cnp.ndarray a not None, cnp.ndarray b not None, double alpha):
    """`alpha * a[i, j] @ b[i, j]` for arrays of four axes, with whole products for each thread."""
    cdef Batches job
    a_shape, b_shape = (<object>a).shape, (<object>b).shape
    if len(a_shape) != 4 or len(b_shape) != 4 or a_shape[:2] != b_shape[:2] or not a.size * b.size:
        raise ValueError(f"cannot multiply {list(a_shape)} by {list(b_shape)}")
    a, b = as_matrices(a), as_matrices(b)
    out = np.empty((*a_shape[:3], b_shape[3]), a.dtype)
    job.b, job.alpha = in_place(b[0, 0]), alpha
    attach(&job.first, a[0, 0], &job.b, None, out[0, 0])
    job.first.b_is_cached, job.first.upcoming = True, NULL
    job.scale = job.b.kernels.row_kernels[row_kernel_index("scale")].run
    job.outer, job.inner = a_shape[:2]
    job.a_outer, job.a_inner = (<object>a).strides[:2]
    job.b_outer, job.b_inner = (<object>b).strides[:2]
    cdef ptrdiff_t count = job.outer * job.inner, panel = job.b.kernels.panel
    cdef double nanoseconds = count * time_for(job.first.m, &job.b)
    cdef Py_ssize_t parts = parts_for(nanoseconds, count)
    job.scratch_size = count_of(job.b.n, panel) * panel * job.b.k * job.b.kernels.itemsize
    scratch = new_bytes(parts * job.scratch_size)
    job.scratch = <char *>cnp.PyArray_DATA(scratch)
    interruptible_for(multiply_batches, &job, parts, nanoseconds)
    return out
