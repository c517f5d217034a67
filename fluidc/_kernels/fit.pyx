"""Checking arrays against the shapes that a region was compiled for, and working out its sizes."""

cimport numpy as cnp
from libc.stdint cimport int64_t

from fluidc._kernels.sizes cimport check_size

import numpy as np

cnp.import_array()

cpdef enum:
    NEGATIVE = 1
    ZERO = 2
    POSITIVE = 4

cdef enum:
    FEW_DIMENSIONS = 64


cdef inline int64_t evaluate(const int64_t **cursor, const int64_t *dimensions) except? -1:
    """The polynomial at `cursor`, which moves past it."""
    cdef const int64_t *code = cursor[0]
    cdef int64_t total = 0, term, i, j, terms = code[0], factors
    code += 1
    for i in range(terms):
        term, factors = code[0], code[1]
        for j in range(factors):
            check_size(abs(<double>term * dimensions[code[2 + j]]), "a compiled tensor")
            term *= dimensions[code[2 + j]]
        check_size(abs(<double>total + term), "a compiled tensor")
        total += term
        code += 2 + factors
    cursor[0] = code
    return total


cdef list encoded(polynomial):
    cdef list code = [len(polynomial)]
    for factors, coefficient in polynomial:
        code += [coefficient, len(factors), *factors]
    return code


cdef class Fit:
    """Immutable. A polynomial is a list of (the numbers of its dimensions, a coefficient).

    arrays      (dtype, shape) for each; a size of ~n stands for dimension n, which is at least 1
    conditions  (polynomial, the signs that it may have)
    sizes       the polynomials whose values `measure` returns
    """

    cdef cnp.ndarray code
    cdef Py_ssize_t dimension_count, array_count, condition_count, size_count

    def __init__(self, Py_ssize_t dimension_count, list arrays, list conditions, list sizes):
        cdef list code = []
        for dtype, shape in arrays:
            code += [dtype.num, len(shape), *shape]
        for polynomial, signs in conditions:
            code += [signs, *encoded(polynomial)]
        for polynomial in sizes:
            code += encoded(polynomial)
        self.code, self.dimension_count = np.array(code, np.int64), dimension_count
        self.array_count, self.condition_count = len(arrays), len(conditions)
        self.size_count = len(sizes)

    def measure(self, list arrays not None, int64_t first_dimension):
        """The sizes for these arrays, as a list; None if they do not fit."""
        cdef const int64_t *code = <const int64_t *>cnp.PyArray_DATA(self.code)
        cdef int64_t few[FEW_DIMENSIONS]
        cdef int64_t *dimensions = few
        cdef int64_t size, signs
        cdef Py_ssize_t i, axis
        if len(arrays) != self.array_count:
            return None
        if self.dimension_count > FEW_DIMENSIONS:
            many = np.empty(self.dimension_count, np.int64)
            dimensions = <int64_t *>cnp.PyArray_DATA(many)
        dimensions[0] = first_dimension
        for array in arrays:
            if not isinstance(array, cnp.ndarray):
                return None
            if cnp.PyArray_TYPE(array) != code[0] or cnp.PyArray_NDIM(array) != code[1]:
                return None
            for axis in range(code[1]):
                size = cnp.PyArray_DIM(array, axis)
                if code[2 + axis] < 0 and size > 0:
                    dimensions[~code[2 + axis]] = size
                elif code[2 + axis] != size:
                    return None
            code += 2 + code[1]
        for i in range(self.condition_count):
            signs = code[0]
            code += 1
            size = evaluate(&code, dimensions)
            if not signs & (NEGATIVE if size < 0 else POSITIVE if size > 0 else ZERO):
                return None
        return [evaluate(&code, dimensions) for i in range(self.size_count)]
