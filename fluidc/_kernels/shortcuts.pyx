"""The bookkeeping of a small run, which in Python would take longer than its arithmetic."""

cimport numpy as cnp

from fluidc._kernels import threads

cnp.import_array()

cdef object ndarray = (<object>cnp.ndarray), settings = threads.settings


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


cdef class SameShapes:
    """Recognises arrays that are like those of an earlier run, under the same thread settings."""

    cdef list inputs, outputs
    cdef object settings

    def __init__(self, list inputs not None, list outputs not None):
        self.inputs, self.outputs = (
            [Pattern(array.dtype, array.shape) for array in inputs],
            [Pattern(array.dtype, array.shape) for array in outputs],
        )
        self.settings = settings()

    def new_outputs(self, list arrays not None):
        """Empty arrays like that run's outputs; None if these are not like its inputs."""
        cdef Pattern like
        cdef Py_ssize_t i
        if len(arrays) != len(self.inputs) or settings() != self.settings:
            return None
        for i in range(len(arrays)):
            if not (<Pattern>self.inputs[i]).fits(arrays[i]):
                return None
        return [cnp.PyArray_EMPTY(like.rank, like.sizes, like.type_number, 0) for like in self.outputs]
