"""What the kernels over sequences share: checked arguments, and splitting work by tokens."""

cimport numpy as cnp
from libc.stdint cimport int64_t

from fluidc._kernels.threads cimport share

ctypedef fused real:
    float
    double


# Sequence i is the rows from offsets[i] up to offsets[i + 1].
cdef struct Sequences:
    const int64_t *offsets
    Py_ssize_t count


cdef inline cnp.ndarray as_integers(values):
    """`values` as contiguous int64."""
    cdef cnp.ndarray array = cnp.PyArray_FROM_O(values)
    if not cnp.PyArray_ISINTEGER(array):
        raise ValueError(f"expected integers, but got {array.dtype}")
    return cnp.PyArray_FROM_OTF(array, cnp.NPY_INT64, cnp.NPY_ARRAY_IN_ARRAY)


cdef inline cnp.ndarray as_reals(cnp.ndarray array, int rank, cnp.ndarray like):
    """`array`, contiguous. It must have this rank, and be float32 or float64 as `like` is."""
    if cnp.PyArray_TYPE(like) != cnp.NPY_FLOAT and cnp.PyArray_TYPE(like) != cnp.NPY_DOUBLE:
        raise ValueError(f"expected float32 or float64, but got {like.dtype}")
    if cnp.PyArray_TYPE(array) != cnp.PyArray_TYPE(like):
        raise ValueError(f"expected {like.dtype}, but got {array.dtype}")
    if cnp.PyArray_NDIM(array) != rank:
        raise ValueError(f"expected {rank} axes, but got {list((<object>array).shape)}")
    return cnp.PyArray_FROM_OTF(array, cnp.PyArray_TYPE(like), cnp.NPY_ARRAY_IN_ARRAY)


cdef inline cnp.ndarray shaped(cnp.ndarray array, tuple shape):
    if (<object>array).shape != shape:
        raise ValueError(f"expected the shape {list(shape)}, but got {list((<object>array).shape)}")
    return array


cdef inline int64_t *integers(cnp.ndarray array) noexcept:
    return <int64_t *>cnp.PyArray_DATA(array)


cdef inline double *doubles(cnp.ndarray array) noexcept:
    return <double *>cnp.PyArray_DATA(array)


cdef inline Sequences checked_sequences(cnp.ndarray offsets, Py_ssize_t rows) except *:
    """The sequences point into `offsets`, so the caller keeps that array alive."""
    cdef Sequences sequences = Sequences(integers(offsets), cnp.PyArray_SIZE(offsets) - 1)
    cdef Py_ssize_t i
    cdef bint valid = (
        cnp.PyArray_TYPE(offsets) == cnp.NPY_INT64
        and cnp.PyArray_ISCARRAY_RO(offsets)
        and sequences.count >= 0
        and sequences.offsets[0] == 0
        and sequences.offsets[sequences.count] == rows
    )
    for i in range(sequences.count):
        valid = valid and sequences.offsets[i] <= sequences.offsets[i + 1]
    if not valid:
        raise ValueError(f"the offsets must be int64 that rise from 0 to {rows}")
    return sequences


cdef inline int check_range(cnp.ndarray values, int64_t stop, str what) except -1:
    """Raise unless each of `values`, which come from `as_integers`, is in `range(stop)`."""
    cdef const int64_t *data = integers(values)
    cdef Py_ssize_t i
    for i in range(cnp.PyArray_SIZE(values)):
        if not 0 <= data[i] < stop:
            raise ValueError(f"each {what} must be in [0, {stop}), but one is {data[i]}")
    return 0


cdef inline Py_ssize_t longest(Sequences sequences) noexcept nogil:
    cdef Py_ssize_t i, length = 0
    for i in range(sequences.count):
        length = max(length, sequences.offsets[i + 1] - sequences.offsets[i])
    return length


cdef inline Py_ssize_t sequence_of(Sequences sequences, Py_ssize_t row) noexcept nogil:
    """The sequence that holds `row`; `count` for a row past the end."""
    cdef Py_ssize_t low = 0, high = sequences.count, middle
    while low < high:
        middle = (low + high) // 2
        if sequences.offsets[middle + 1] <= row:
            low = middle + 1
        else:
            high = middle
    return low


cdef inline Py_ssize_t first_sequence(
    Sequences sequences, Py_ssize_t part, Py_ssize_t parts
) noexcept nogil:
    """Where a part starts when whole sequences are shared out by their rows."""
    if part == 0:
        return 0
    cdef Py_ssize_t row = share(sequences.offsets[sequences.count], part, parts)
    cdef Py_ssize_t i = sequence_of(sequences, row)
    # A sequence that straddles two shares goes to the one that has more of it.
    return i + (i < sequences.count and 2 * row > sequences.offsets[i] + sequences.offsets[i + 1])
