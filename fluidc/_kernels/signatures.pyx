"""Checking the inputs of a run against those that it was traced for, and reading their sizes."""

import numpy as np

cnp.import_array()

cpdef enum:
    # What no task can read: it is only handed on.
    OTHER
    ABSENT
    # An array in C order, or in any.
    DENSE
    STRIDED

cdef object ndarray = np.ndarray


cpdef int kind_of(value) noexcept:
    if value is None:
        return ABSENT
    if type(value) is not ndarray or not cnp.PyArray_ISBEHAVED_RO(<cnp.ndarray>value):
        return OTHER
    if not (cnp.PyArray_ISNUMBER(<cnp.ndarray>value) or cnp.PyArray_ISBOOL(<cnp.ndarray>value)):
        return OTHER
    return DENSE if cnp.PyArray_IS_C_CONTIGUOUS(<cnp.ndarray>value) else STRIDED


cdef inline bint assign(int64_t *symbol, int64_t value) noexcept:
    """Returns whether that changed it."""
    cdef bint differs = symbol[0] != value
    symbol[0] = value
    return differs


cdef inline int bind_one(const int64_t **cursor, value, int64_t *symbols) noexcept:
    cdef const int64_t *code = cursor[0]
    cdef int axis, rank, kind = kind_of(value), has_changed = False
    cdef int64_t size
    if kind != code[0] and not (kind == DENSE and code[0] == STRIDED):
        return MISMATCH
    if kind < DENSE:
        cursor[0] += 1
        return False
    rank = cnp.PyArray_NDIM(<cnp.ndarray>value)
    if cnp.PyArray_TYPE(<cnp.ndarray>value) != code[1] or rank != code[2]:
        return MISMATCH
    for axis in range(rank):
        size = cnp.PyArray_DIM(<cnp.ndarray>value, axis)
        if code[3 + axis] < 0 and size > 0:
            has_changed |= assign(symbols + ~code[3 + axis], size)
        elif code[3 + axis] != size:
            return MISMATCH
    cursor[0] += 3 + rank
    if code[0] == STRIDED:
        for axis in range(rank):
            size = cnp.PyArray_STRIDE(<cnp.ndarray>value, axis) // cnp.PyArray_ITEMSIZE(<cnp.ndarray>value)
            has_changed |= assign(symbols + ~cursor[0][axis], size)
        cursor[0] += rank
    return has_changed


cdef class Signature:
    """Immutable. It has a list for each value, with a code for the value and each level of its LoD.

    A code is [kind], or [kind, type number, rank, *shape], followed by the strides in elements if
    it is STRIDED. A size of ~n stands for symbol n, which is at least 1.
    """

    def __init__(self, list inputs not None):
        cdef list code = []
        for codes in inputs:
            code.append(len(codes) - 1)
            for each in codes:
                code += each
        self.code, self.count = np.array(code, np.int64), len(inputs)

    cdef int bind(self, list values, list lods, list arrays, int64_t *symbols) noexcept:
        """Append the values and levels to `arrays`. Returns MISMATCH, or whether a symbol changed.

        `lods` may be None if no value has one.
        """
        cdef const int64_t *code = <const int64_t *>cnp.PyArray_DATA(self.code)
        cdef Py_ssize_t i, levels
        cdef int outcome = False
        if len(values) != self.count or (lods is not None and len(lods) != self.count):
            return MISMATCH
        for i in range(self.count):
            levels = code[0]
            code += 1
            if levels != (0 if lods is None else len(lods[i])):
                return MISMATCH
            outcome |= bind_one(&code, values[i], symbols)
            if outcome == MISMATCH:
                return MISMATCH
            arrays.append(values[i])
            if levels:
                for offsets in lods[i]:
                    outcome |= bind_one(&code, offsets, symbols)
                    if outcome == MISMATCH:
                        return MISMATCH
                    arrays.append(offsets)
        return outcome
