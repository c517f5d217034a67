"""Which arrays a scope holds, and their packed copies.

A held array changes only through an operator that declares `in_place`, after which the plan calls
`forget_packed`. Every other write to a scope replaces the array, and its entry goes with it.
"""

cimport numpy as cnp
from cpython.ref cimport PyObject
from libc.string cimport memcmp

from fluidc._kernels.gemm cimport Prepared, fill, part_in_place
from fluidc._kernels.int8 cimport pack_int8

import weakref

import numpy as np

cnp.import_array()

cdef enum:
    MOST_FORMS = 32

cdef dict held = {}
cdef object ndarray = np.ndarray


cdef class Entry:
    cdef object key, watch
    cdef dict packed
    cdef bint is_int8

    def __call__(self, watch):
        held.pop(self.key, None)


cdef inline size_t owner_of(cnp.ndarray array) noexcept:
    """The id of the object that owns the memory."""
    cdef PyObject *base = cnp.PyArray_BASE(array)
    return <size_t>(base if base else <PyObject *>array)


def hold(cnp.ndarray array not None, bint as_int8=False):
    """Register an array that only a scope refers to; returns the array that it should keep.

    With `as_int8`, products with it or with its views are in 8 bits, if it is finite float32.
    """
    cdef Entry entry = Entry()
    if cnp.PyArray_BASE(array) or not cnp.PyArray_IS_C_CONTIGUOUS(array):
        array = array.copy()
    entry.key, entry.packed, entry.watch = owner_of(array), {}, weakref.ref(array, entry)
    entry.is_int8 = as_int8 and array.dtype == np.float32 and np.isfinite(array).all()
    held[entry.key] = entry
    return array


def forget_packed(*arrays):
    cdef Entry entry
    for array in arrays:
        entry = held.get(<size_t><PyObject *>array)
        if entry is not None and entry.packed:
            entry.packed = {}


def forget_all_packed():
    for entry in list(held.values()):
        (<Entry>entry).packed = {}


cpdef bint is_held(cnp.ndarray array):
    return owner_of(array) in held


def is_int8(cnp.ndarray array not None):
    cdef Entry entry = held.get(owner_of(array))
    return entry is not None and entry.is_int8


def derived(cnp.ndarray source not None, other, build):
    """`build()`, which is kept while the held `source` is unchanged and `other` is the same."""
    cdef Entry entry = held.get(<size_t><PyObject *>source)
    cdef dict cache = {} if entry is None else entry.packed
    known = cache.get("derived")
    if known is None or known[0] is not other:
        cache["derived"] = known = other, build()
    return known[1]


cdef bint fill_int8(Prepared target, cnp.ndarray matrix, tuple part) except -1:
    target.weights = part_in_place(matrix, part)
    target.storage = pack_int8(&target.weights)
    return target.storage is not None


def prepared_blocks(list matrices, list blocks):
    """For each (index, part, a name for the part), that part of a matrix as the right side of products.

    A parameter, or a view of one, is packed only once. A part is None for the whole, or
    (top, bottom, left, right, transposed). A convolution's filters count as a row each.
    """
    cdef cnp.ndarray matrix
    cdef Entry entry
    cdef dict cache
    cdef list found = [], requests = [], places = []
    for index, part, key in blocks:
        matrix = <cnp.ndarray?>matrices[index]
        entry = held.get(owner_of(matrix))
        cache = {} if entry is None else entry.packed
        if cnp.PyArray_BASE(matrix):
            view = <object>matrix
            key = <size_t>cnp.PyArray_DATA(matrix), view.shape, view.strides, key
        if (target := cache.get(key)) is None:
            if cnp.PyArray_NDIM(matrix) > 2:
                matrix = matrix.reshape(len(matrix), -1)
            target = Prepared.__new__(Prepared)
            if entry is None or not entry.is_int8 or not fill_int8(target, matrix, part):
                requests.append((target, matrix, part))
            places.append((cache, key, target))
        found.append(target)
    if requests:
        fill(requests)
    for cache, key, target in places:
        if len(cache) >= MOST_FORMS:
            del cache[next(iter(cache))]
        cache[key] = target
    return found


def prepared(matrix):
    return prepared_blocks([matrix], [(0, None, None)])[0]


def unshared(value):
    """`value`, or a copy if it is part of an array that an optimizer might update."""
    return value.copy() if isinstance(value, cnp.ndarray) and is_held(value) else value


cdef dict by_owner(list values):
    """The arrays among `values`, keyed by the owner of their memory."""
    return {owner_of(value): value for value in values if isinstance(value, cnp.ndarray)}


cdef bint is_private(cnp.ndarray array):
    owner = <object><PyObject *>owner_of(array)
    return (
        type(owner) is ndarray
        and cnp.PyArray_NDIM(array) > 0
        and cnp.PyArray_CHKFLAGS(owner, cnp.NPY_ARRAY_OWNDATA)
        and cnp.PyArray_ISCARRAY(array)
        and cnp.PyArray_NBYTES(array) == cnp.PyArray_NBYTES(owner)
        and not is_held(array)
    )


cdef detached(value, dict taken):
    """`value` as an array that shares no memory with a scope or with `taken`, which it joins."""
    if type(value) is not ndarray or owner_of(value) in taken or not is_private(value):
        return np.array(value, order="C", ndmin=1)
    taken[owner_of(value)] = value
    return value


def all_detached(list values not None, list fed not None, copy_other):
    """`values`, none of which shares memory with a scope, with `fed` or with another of them."""
    cdef dict taken = by_owner(fed)
    return [
        detached(value, taken)
        if type(value) is ndarray or isinstance(value, (ndarray, np.generic))
        else copy_other(value)
        for value in values
    ]


def are_same(cnp.ndarray array not None, cnp.ndarray other not None):
    """Whether two arrays have one dtype, one shape and the same bytes."""
    if array.dtype != other.dtype or not cnp.PyArray_SAMESHAPE(array, other):
        return False
    array, other = cnp.PyArray_GETCONTIGUOUS(array), cnp.PyArray_GETCONTIGUOUS(other)
    return not memcmp(cnp.PyArray_DATA(array), cnp.PyArray_DATA(other), cnp.PyArray_NBYTES(array))
