"""Gathering a run's inputs, which in Python would take longer than a small model's arithmetic."""

cimport numpy as cnp

cnp.import_array()

cdef object ndarray = (<object>cnp.ndarray)


cdef class Pattern:
    """A dtype and a shape, in which -1 fits any size."""

    cdef int type_number, rank
    cdef cnp.npy_intp sizes[64]

    def __init__(self, cnp.dtype dtype not None, shape):
        # No array has more axes, so a longer shape fits none.
        self.type_number, self.rank = dtype.num, len(shape)
        for axis, size in enumerate(shape[:64]):
            self.sizes[axis] = size

    cdef inline bint fits(self, value) noexcept:
        cdef int axis
        if type(value) is not ndarray or not cnp.PyArray_ISBEHAVED_RO(<cnp.ndarray>value):
            return False
        cdef cnp.ndarray array = <cnp.ndarray>value
        if cnp.PyArray_TYPE(array) != self.type_number or cnp.PyArray_NDIM(array) != self.rank:
            return False
        for axis in range(self.rank):
            if 0 <= self.sizes[axis] != cnp.PyArray_DIM(array, axis):
                return False
        return self.rank > 0


def collect(list entries not None, feed, list names not None, dict tensors not None):
    """The fed arrays and then the stored ones, and their LoDs; None if a name has no array here.

    An entry is (name, pattern, convert). A value that fits its pattern needs no converting.
    """
    cdef list values = [], lods = []
    cdef Pattern pattern
    for name, pattern, convert in entries:
        value, lod = feed[name], ()
        if pattern is None or not pattern.fits(value):
            value, lod = convert(value)
        values.append(value)
        lods.append(lod)
    for name in names:
        if (tensor := tensors.get(name)) is None or (value := tensor.array) is None:
            return None
        values.append(value)
        lods.append(tensor.offsets)
    return values, lods
