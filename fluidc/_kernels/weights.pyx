"""Which arrays are weights, and what has been derived from them, such as their packed copies.

A held array changes only through an operator that declares `in_place`, after which it is forgotten
here. Every other write to a scope replaces the array, and its entry goes with it.
"""

cimport numpy as cnp
from cpython.list cimport PyList_GetItem
from cpython.ref cimport PyObject
from libc.string cimport memcmp

import weakref

import numpy as np

cnp.import_array()

cdef extern from "Python.h":
    Py_ssize_t Py_REFCNT(PyObject *item)

cdef enum:
    MOST_FORMS = 64

cdef dict held = {}
cdef object ndarray = np.ndarray


cdef class Entry:
    cdef object key, watch
    # It is replaced whenever the array changes.
    cdef object stamp
    # For each key: the result, and the stamps of its other sources.
    cdef dict derived

    def __call__(self, watch):
        held.pop(self.key, None)


cdef inline size_t owner_of(cnp.ndarray array) noexcept:
    """The id of the object that owns the memory."""
    cdef PyObject *base = cnp.PyArray_BASE(array)
    return <size_t>(base if base else <PyObject *>array)


cdef inline Entry entry_of(array):
    return held.get(<size_t><PyObject *>array)


def hold(cnp.ndarray array not None):
    """Register an array that nobody else can change; returns the array that should be kept."""
    cdef Entry entry = Entry()
    if cnp.PyArray_BASE(array) or not cnp.PyArray_IS_C_CONTIGUOUS(array):
        array = array.copy()
    entry.key, entry.watch = owner_of(array), weakref.ref(array, entry)
    entry.stamp, entry.derived = object(), {}
    held[entry.key] = entry
    return array


cpdef forget(array):
    """Say that `array` has changed in place."""
    cdef Entry entry = entry_of(array)
    if entry is not None:
        entry.stamp, entry.derived = object(), {}


def forget_all():
    for entry in list(held.values()):
        (<Entry>entry).stamp, (<Entry>entry).derived = object(), {}


cpdef bint is_held(cnp.ndarray array):
    """Whether it is a held array, or a view of one."""
    return owner_of(array) in held


cdef class Derivation:
    """`build(*sources)`, which is kept as long as the sources are held and unchanged.

    The sources are at these positions among a run's arrays. Those with one `key` share a result.
    """

    def __init__(self, list positions not None, str key not None, build):
        self.positions, self.key, self.build = positions, key, build

    cdef list stamps_of_others(self, list arrays):
        """None if one is not held."""
        cdef list stamps = []
        cdef Entry entry
        for position in self.positions[1:]:
            if (entry := entry_of(arrays[position])) is None:
                return None
            stamps.append(entry.stamp)
        return stamps

    cpdef object result_for(self, list arrays):
        cdef Entry entry = entry_of(arrays[self.positions[0]])
        stamps = () if len(self.positions) == 1 else self.stamps_of_others(arrays)
        # If the array changes while the result is being built, this dict is dropped.
        cdef dict derived = {} if entry is None or stamps is None else entry.derived
        cdef tuple known = derived.get(self.key)
        if known is None or known[1] != stamps:
            known = self.build(*[arrays[position] for position in self.positions]), stamps
            if len(derived) >= MOST_FORMS:
                derived.pop(next(iter(derived)), None)
            derived[self.key] = known
        return known[0]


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


cdef bint are_all_new(list values):
    """Whether each is an array that owns its memory, and that only this list refers to."""
    cdef PyObject *item
    cdef Py_ssize_t i
    for i in range(len(values)):
        item = PyList_GetItem(values, i)
        if Py_REFCNT(item) != 1 or type(<object>item) is not ndarray:
            return False
        if cnp.PyArray_BASE(<cnp.ndarray>item) or not cnp.PyArray_NDIM(<cnp.ndarray>item):
            return False
        if not cnp.PyArray_CHKFLAGS(<cnp.ndarray>item, cnp.NPY_ARRAY_OWNDATA | cnp.NPY_ARRAY_CARRAY):
            return False
    return True


def all_detached(list values not None, list fed not None, copy_other):
    """`values`, none of which shares memory with a scope, with `fed` or with another of them."""
    if are_all_new(values):
        return values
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
