"""Running the C row kernels on whole arrays."""

cimport numpy as cnp
from libc.stddef cimport ptrdiff_t

from fluidc._kernels.dispatch cimport (
    FC_OPERANDS, FC_SCALARS, fc_call, fc_kernels, fc_operand, fc_row_kernel, kernels_for,
    row_kernel_index,
)
from fluidc._kernels.threads cimport interruptible_for, must_stop, parallel_for, parts_for, share

import numpy as np

from fluidc._kernels.copies import contiguous

cnp.import_array()

cdef enum:
    # Columns are split at multiples of this, so that threads do not share a cache line.
    GRAIN = 64


cdef struct Job:
    fc_row_kernel kernel
    fc_call call
    Py_ssize_t operands
    # Not 0 if columns are split instead of rows.
    ptrdiff_t itemsize


cdef void run_part(void *shared, Py_ssize_t part, Py_ssize_t parts) noexcept nogil:
    cdef Job *job = <Job *>shared
    cdef fc_call call = job.call
    cdef ptrdiff_t first, k, grains = (call.cols + GRAIN - 1) // GRAIN
    if job.itemsize:
        first = share(grains, part, parts) * GRAIN
        call.cols = min(share(grains, part + 1, parts) * GRAIN, call.cols) - first
        for k in range(job.operands):
            call.operands[k].data += first * call.operands[k].step * job.itemsize
    else:
        first = share(call.rows, part, parts)
        call.rows = share(call.rows, part + 1, parts) - first
        for k in range(job.operands):
            call.operands[k].data += first * call.operands[k].row
    job.kernel(&call)


cdef void run_product_part(void *shared, Py_ssize_t part, Py_ssize_t parts) noexcept nogil:
    """A few million multiply-adds at a time, so that Ctrl-C can stop it."""
    cdef fc_call *call = &(<Job *>shared).call
    cdef double work = call.scalars[0] * call.rows * call.mids * call.cols
    cdef ptrdiff_t i, pieces = max(<ptrdiff_t>min(work / 1e7, call.rows) // parts, 1)
    for i in range(pieces):
        if must_stop():
            return
        run_part(shared, part * pieces + i, parts * pieces)


cdef const fc_kernels *start_job(Job *job, str name, operands, scalars) except NULL:
    cdef const fc_kernels *kernels = kernels_for(<cnp.ndarray?>operands[0])
    cdef Py_ssize_t k
    job.kernel, job.operands = kernels.row_kernels[row_kernel_index(name)].run, len(operands)
    if job.operands > FC_OPERANDS:
        raise ValueError(f"a kernel takes up to {FC_OPERANDS} operands")
    for k in range(FC_SCALARS):
        job.call.scalars[k] = scalars[k] if k < len(scalars) else 0
    return kernels


cdef void run_job(Job *job) noexcept:
    cdef fc_call *call = &job.call
    cdef double nanoseconds = 0.04 * job.operands * call.rows * call.mids * (call.cols + 16)
    cdef ptrdiff_t most = call.cols // GRAIN if job.itemsize else call.rows
    if nanoseconds < 500:
        job.kernel(call)
        return
    with nogil:
        parallel_for(run_part, job, parts_for(nanoseconds, most))


def elementwise(str name, tuple inputs, tuple scalars=(), tuple outputs=None):
    """A pointwise kernel's result on inputs of one shape and dtype.

    With `outputs`, which must be contiguous, it writes to those instead of a new array.
    """
    cdef Job job
    cdef cnp.ndarray first = inputs[0], array
    cdef list operands = list(outputs or (np.empty((<object>first).shape, first.dtype),))
    cdef Py_ssize_t k
    for array in inputs:
        operands.append(array if cnp.PyArray_IS_C_CONTIGUOUS(array) else contiguous(array))
    job.itemsize = start_job(&job, name, operands, scalars).itemsize
    for k in range(job.operands):
        array = operands[k]
        if (
            not cnp.PyArray_SAMESHAPE(array, first)
            or cnp.PyArray_TYPE(array) != cnp.PyArray_TYPE(first)
            or not cnp.PyArray_ISCARRAY_RO(array)
        ):
            raise ValueError(
                f"expected {first.dtype}{list((<object>first).shape)}, "
                f"but got {array.dtype}{list((<object>array).shape)}"
            )
        job.call.operands[k] = fc_operand(<char *>cnp.PyArray_DATA(array), 0, 0, 1)
    job.call.rows, job.call.mids, job.call.cols = 1, 1, cnp.PyArray_SIZE(first)
    run_job(&job)
    return operands[0]


def apply(str name, tuple operands, tuple scalars=()):
    """Run a row kernel on its outputs and inputs, each `[rows, cols]` or `[rows, mids, cols]`.

    Sizes of 1 broadcast. Labels and keys have 64 bits and one column. An output that the kernel
    writes whole lines to must have them at full width, and contiguous.
    """
    cdef Job job
    cdef const fc_kernels *kernels = start_job(&job, name, operands, scalars)
    cdef cnp.ndarray array
    cdef list arrays = list(operands)
    cdef ptrdiff_t[3] sizes = [1, 1, 1], strides
    cdef ptrdiff_t size
    cdef double nanoseconds
    cdef int k, axis, rank, place
    cdef bint is_product = name in ("matmul", "sparse_matmul")
    for k in range(job.operands):
        array = <cnp.ndarray?>arrays[k]
        rank = cnp.PyArray_NDIM(array)
        if rank not in (2, 3):
            raise ValueError(f"operand {k} of {name} has rank {rank}")
        size = cnp.PyArray_DIM(array, rank - 1)
        if cnp.PyArray_TYPE(array) != cnp.PyArray_TYPE(<cnp.ndarray>arrays[0]) and not (
            cnp.PyArray_ISINTEGER(array) and cnp.PyArray_ITEMSIZE(array) == 8 and size == 1
            and name in ("cross_entropy", "cross_entropy_grad", "dropout_mask")
        ):
            raise ValueError(f"expected {arrays[0].dtype}, but got {array.dtype}")
        if size > 1 and not is_product and cnp.PyArray_STRIDE(array, rank - 1) not in (
            0, kernels.itemsize
        ):
            arrays[k] = array = array.copy()
        strides = [0, 0, 0]
        for axis in range(rank):
            place, size = axis if axis + 1 < rank else 2, cnp.PyArray_DIM(array, axis)
            if size == 1:
                continue
            strides[place] = cnp.PyArray_STRIDE(array, axis)
            # The inner size of a product is in none of its result's axes.
            if is_product and k + place == 3:
                continue
            if sizes[place] not in (1, size):
                raise ValueError(f"the shapes {[list(a.shape) for a in operands]} do not fit")
            sizes[place] = size
        job.call.operands[k] = fc_operand(
            <char *>cnp.PyArray_DATA(array), strides[0], strides[1], strides[2] // kernels.itemsize
        )
    job.call.rows, job.call.mids, job.call.cols, job.itemsize = sizes[0], sizes[1], sizes[2], 0
    if is_product:
        nanoseconds = 0.06 * sizes[0] * sizes[1] * sizes[2] * job.call.scalars[0]
        interruptible_for(run_product_part, &job, parts_for(nanoseconds, sizes[0]), nanoseconds)
    else:
        run_job(&job)
