"""The chores of a stream's step, which in Python would outlast a small model's arithmetic."""

cimport numpy as cnp

cnp.import_array()

cdef object ndarray = (<object>cnp.ndarray)


cdef class _Field:
    """An array of a feed: the shape that it has, and the one that the model takes it in."""

    cdef object name
    cdef int rank, model_rank
    cdef cnp.npy_intp sizes[64]
    cdef cnp.npy_intp model_sizes[64]

    def __init__(self, name, cnp.ndarray given not None, cnp.ndarray prepared not None):
        self.name, self.rank, self.model_rank = name, given.ndim, prepared.ndim
        for axis in range(self.rank):
            self.sizes[axis] = cnp.PyArray_DIM(given, axis)
        for axis in range(self.model_rank):
            self.model_sizes[axis] = cnp.PyArray_DIM(prepared, axis)

    cdef object for_model(self, value):
        """None if it has another shape."""
        cdef cnp.PyArray_Dims shape
        cdef int axis
        if type(value) is not ndarray or cnp.PyArray_NDIM(<cnp.ndarray>value) != self.rank:
            return None
        for axis in range(self.rank):
            if cnp.PyArray_DIM(<cnp.ndarray>value, axis) != self.sizes[axis]:
                return None
        if self.rank == self.model_rank:
            return value
        shape.ptr, shape.len = self.model_sizes, self.model_rank
        return cnp.PyArray_Newshape(<cnp.ndarray>value, &shape, cnp.NPY_CORDER)


cdef class FeedForm:
    """The shapes of a feed of arrays that has been checked, and what the checks have found."""

    cdef list fields
    cdef readonly object count, is_frame

    def __init__(self, dict given not None, dict prepared not None, count, is_frame):
        self.fields = [_Field(name, array, prepared[name]) for name, array in given.items()]
        self.count, self.is_frame = count, is_frame

    cpdef dict prepare(self, feed):
        """A new feed as the model takes it, or None if `feed` has another form."""
        cdef dict prepared = {}
        cdef _Field field
        if type(feed) is not dict or len(<dict>feed) != len(self.fields):
            return None
        for field in self.fields:
            if (array := field.for_model((<dict>feed).get(field.name))) is None:
                return None
            prepared[field.name] = array
        return prepared


cdef class Batch:
    """The streams of one step, with their states joined.

    It `is_unnamed` if they were given no keys, and so are all that is open. `stamp` stands for this
    step alone.
    """

    cdef readonly object keys, arrays, is_unnamed, stamp

    def __cinit__(self, keys, arrays, is_unnamed):
        self.keys, self.arrays, self.is_unnamed, self.stamp = keys, arrays, is_unnamed, object()


cpdef dict with_states(dict feed, list names, list states):
    cdef dict whole = feed.copy()
    cdef Py_ssize_t i
    for i in range(len(names)):
        whole[names[i]] = states[i]
    return whole


cpdef Py_ssize_t first_reshaped(list old, list new) except -2:
    """The position of the first array of `new` that has not the shape of `old`'s, or -1."""
    cdef Py_ssize_t i
    for i in range(len(old)):
        if not cnp.PyArray_SAMESHAPE(<cnp.ndarray?>old[i], <cnp.ndarray?>new[i]):
            return i
    return -1


cpdef list indexed(list arrays, list indices):
    """`array[index]` for each pair, or the array itself for None."""
    cdef Py_ssize_t i
    return [arrays[i] if indices[i] is None else arrays[i][indices[i]] for i in range(len(indices))]


cdef class Shortcut:
    """The usual step: for the streams of the last one, on a feed of the same form.

    `run(feed, *context)` gives the fetches and then the next states, and their LoDs, which
    are empty. `fetch_indices` bring the fetches into the feed's form.
    """

    cdef FeedForm form
    cdef list state_feeds, fetch_indices
    cdef object run, scope, seed, acquire, release

    def __init__(
        self, FeedForm form not None, list state_feeds not None, list fetch_indices not None,
        run, context, lock,
    ):
        self.form, self.state_feeds, self.fetch_indices = form, state_feeds, fetch_indices
        self.scope, self.seed = context
        self.run, self.acquire, self.release = run, lock.acquire, lock.release

    def step(self, streams, feed, keys):
        """The fetches; None if this is no usual step; False if another thread has overtaken it."""
        cdef Batch last = streams.last
        if keys is None:
            if not last.is_unnamed:
                return None
        elif last.is_unnamed or type(keys) not in (list, tuple) or tuple(keys) != last.keys:
            return None
        cdef dict prepared = self.form.prepare(feed)
        if prepared is None or len(last.keys) != self.form.count:
            return None
        prepared = with_states(prepared, self.state_feeds, last.arrays)
        cdef list results = self.run(prepared, self.scope, self.seed)[0]
        cdef list new = results[len(self.fetch_indices):]
        if first_reshaped(last.arrays, new) >= 0:
            return None
        results = indexed(results, self.fetch_indices)
        self.acquire()
        try:
            if streams.last is not last:
                return False
            streams.last = Batch.__new__(Batch, last.keys, new, last.is_unnamed)
        finally:
            self.release()
        return results
