"""Reading arrays of any strides in place."""

cimport numpy as cnp

from fluidc._kernels.ragged cimport real


cdef struct Strided:
    void *data
    # In elements; 0 for an axis of size 1.
    Py_ssize_t steps[4]


cdef inline cnp.ndarray aligned_reals(cnp.ndarray array, int rank, cnp.ndarray like):
    """It must have this rank, and be float32 or float64 as `like` is. It is copied if unaligned."""
    if cnp.PyArray_TYPE(like) != cnp.NPY_FLOAT and cnp.PyArray_TYPE(like) != cnp.NPY_DOUBLE:
        raise ValueError(f"expected float32 or float64, but got {like.dtype}")
    if cnp.PyArray_TYPE(array) != cnp.PyArray_TYPE(like):
        raise ValueError(f"expected {like.dtype}, but got {array.dtype}")
    if cnp.PyArray_NDIM(array) != rank:
        raise ValueError(f"expected {rank} axes, but got {list((<object>array).shape)}")
    return cnp.PyArray_FROM_OTF(array, cnp.PyArray_TYPE(like), cnp.NPY_ARRAY_ALIGNED)


cdef inline Strided strided(cnp.ndarray array) noexcept:
    """`array` is aligned and has up to four axes. The caller keeps it alive."""
    cdef Strided view
    cdef int axis
    view.data = cnp.PyArray_DATA(array)
    for axis in range(4):
        view.steps[axis] = 0
        if axis < cnp.PyArray_NDIM(array) and cnp.PyArray_DIM(array, axis) > 1:
            view.steps[axis] = (
                cnp.PyArray_STRIDE(array, axis) // <Py_ssize_t>cnp.PyArray_ITEMSIZE(array)
            )
    return view


cdef inline real *adjacent(real *x, Py_ssize_t step, Py_ssize_t count, real *spare) noexcept nogil:
    """`count` elements side by side, as a vectorised loop needs them: in place, or in `spare`."""
    cdef Py_ssize_t k
    if step == 1:
        return x
    for k in range(count):
        spare[k] = x[k * step]
    return spare
