"""Gathering a run's inputs, which in Python would take longer than a small model's arithmetic."""

cimport numpy as cnp

from fluidc._kernels.weights cimport are_all_new, is_held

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


cdef class Inputs:
    """A plan's feeds, each (name, pattern, convert), and the names that it reads from a scope.

    A value that fits its pattern needs no converting.
    """

    cdef list feeds, names

    def __init__(self, list feeds not None, list names not None):
        self.feeds, self.names = feeds, names

    def collect(self, feed, dict tensors not None):
        """The fed arrays and then the stored ones, and their LoDs; None if a name has no array here."""
        cdef list values = [], lods = []
        cdef Pattern pattern
        for name, pattern, convert in self.feeds:
            value, lod = feed[name], ()
            if pattern is None or not pattern.fits(value):
                value, lod = convert(value)
            values.append(value)
            lods.append(lod)
        for name in self.names:
            if (tensor := tensors.get(name)) is None or (value := tensor.array) is None:
                return None
            values.append(value)
            lods.append(tensor.offsets)
        return values, lods

    def run_as_before(self, traced, dict feed not None, dict tensors not None, detached):
        """The usual run, in which nothing needs converting or tracing, and `traced` does it all.

        Returns its results, which are the caller's own, and their LoDs. With None, nothing has run.
        """
        cdef list values = [], outcome
        cdef Pattern pattern
        for name, pattern, _ in self.feeds:
            value = feed.get(name)
            if pattern is None or not pattern.fits(value) or is_held(value):
                return None
            values.append(value)
        for name in self.names:
            tensor = tensors.get(name)
            if tensor is None or tensor.offsets or type(value := tensor.array) is not ndarray:
                return None
            values.append(value)
        outcome = traced.call_as_before(values)
        if outcome is not None and not are_all_new(outcome[0]):
            outcome[0] = detached(outcome[0], values)
        return outcome


cdef class Request:
    """The names of a run's feeds and fetches, its options, and the plan for those."""

    cdef tuple feeds, fetches
    cdef object options, variable_type
    cdef readonly object plan

    def __init__(self, tuple feeds not None, tuple fetches not None, options, variable_type, plan):
        self.feeds, self.fetches, self.options = feeds, fetches, options
        self.variable_type, self.plan = variable_type, plan

    def is_repeated_by(self, feed, fetch_list, options):
        cdef Py_ssize_t i = 0
        if options is not self.options or type(feed) is not dict or type(fetch_list) is not list:
            return False
        if len(<dict>feed) != len(self.feeds) or len(<list>fetch_list) != len(self.fetches):
            return False
        for name in <dict>feed:
            if type(name) is not str or name != self.feeds[i]:
                return False
            i += 1
        for i, item in enumerate(<list>fetch_list):
            name = item.name if type(item) is self.variable_type else item
            if type(name) is not str or name != self.fetches[i]:
                return False
        return True


def are_plain_arrays(list values not None, lods):
    for value in values:
        if type(value) is not ndarray:
            return False
    for lod in lods:
        if lod:
            return False
    return True
