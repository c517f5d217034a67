"""Working out the sizes of a run from its dimensions, and checking the conditions on them."""

from libc.stdint cimport int8_t, int16_t, int32_t, uint8_t

from fluidc._kernels.threads cimport parts_for

import numpy as np

cnp.import_array()

cdef extern from * nogil:
    bint add_overflows "__builtin_add_overflow"(int64_t a, int64_t b, int64_t *total)
    bint product_overflows "__builtin_mul_overflow"(int64_t a, int64_t b, int64_t *product)

cpdef enum:
    NEGATIVE = 1
    ZERO = 2
    POSITIVE = 4

cdef enum:
    # The first number of a step, unless it is that of a function.
    CONDITION = -1
    LARGEST_ELEMENT = -2
    MOST_ARGUMENTS = 16
    MOST_FUNCTIONS = 16

cdef SizeFunction functions[MOST_FUNCTIONS]
cdef dict function_numbers = {}


cdef register_size(str name, SizeFunction function):
    assert len(function_numbers) < MOST_FUNCTIONS
    functions[len(function_numbers)] = function
    function_numbers[name] = len(function_numbers)


cdef int64_t quotient(const int64_t *x) noexcept nogil:
    """Rounded down. A condition has ruled out a divisor of 0."""
    if x[1] == -1:
        return -x[0]
    return x[0] // x[1] - (x[0] % x[1] != 0 and (x[0] < 0) != (x[1] < 0))


cdef int64_t smaller(const int64_t *x) noexcept nogil:
    return min(x[0], x[1])


cdef int64_t larger(const int64_t *x) noexcept nogil:
    return max(x[0], x[1])


cdef int64_t parts(const int64_t *x) noexcept nogil:
    """For (items, the picoseconds that each takes)."""
    return parts_for(1e-3 * x[0] * x[1], x[0])


register_size("quotient", quotient)
register_size("smaller", smaller)
register_size("larger", larger)
register_size("parts", parts)


def call_size_function(str name, *arguments):
    cdef int64_t given[MOST_ARGUMENTS]
    cdef Py_ssize_t i
    if len(arguments) > MOST_ARGUMENTS:
        raise ValueError(f"a size depends on up to {MOST_ARGUMENTS} others")
    for i, argument in enumerate(arguments):
        if not -2**63 <= argument < 2**63:
            too_large()
        given[i] = argument
    return functions[<Py_ssize_t>function_numbers[name]](given)


cdef int too_large() except -1:
    raise OverflowError("the input is too large: a size does not fit in 64 bits")


cdef inline int64_t polynomial_at(const int64_t **cursor, const int64_t *symbols) except? -1:
    """Moves `cursor` past it."""
    cdef const int64_t *code = cursor[0] + 1
    cdef int64_t total = 0, term, i, j
    cdef bint has_overflowed = False
    for i in range(cursor[0][0]):
        term = code[0]
        for j in range(code[1]):
            has_overflowed |= product_overflows(term, symbols[code[2 + j]], &term)
        has_overflowed |= add_overflows(total, term, &total)
        code += 2 + code[1]
    cursor[0] = code
    return too_large() if has_overflowed else total


cdef int64_t largest_element(cnp.ndarray array, const int64_t *arguments) noexcept:
    """For (the first byte, the count, the stride), among integers or bools."""
    cdef const char *data = <char *>cnp.PyArray_DATA(array) + arguments[0]
    cdef int64_t i, number, largest = 0, itemsize = cnp.PyArray_ITEMSIZE(array)
    for i in range(arguments[1]):
        if itemsize == 8:
            number = (<int64_t *>data)[0]
        elif itemsize == 4:
            number = (<int32_t *>data)[0]
        elif itemsize == 2:
            number = (<int16_t *>data)[0]
        elif cnp.PyArray_ISSIGNED(array):
            number = (<int8_t *>data)[0]
        else:
            number = (<uint8_t *>data)[0]
        largest = max(largest, number) if i else number
        data += arguments[2]
    return largest


def read_largest(cnp.ndarray array not None, int64_t start, int64_t count, int64_t stride):
    cdef int64_t[3] arguments = [start, count, stride]
    return largest_element(array, arguments)


cdef list encoded(polynomial):
    cdef list code = [len(polynomial)]
    for factors, coefficient in polynomial:
        if not -2**63 <= coefficient < 2**63:
            too_large()
        code += [coefficient, len(factors), *factors]
    return code


cdef class SizeProgram:
    """Immutable. A polynomial is a sequence of (the numbers of its symbols, a coefficient).

    A step is ("condition", the signs that it allows, [polynomial]), or defines a symbol as
    (a function's name, the symbol, its arguments). The first argument of "largest_element" is the
    position of an array.
    """

    def __init__(self, list steps not None, list sizes not None):
        cdef list code = []
        kinds = {"condition": CONDITION, "largest_element": LARGEST_ELEMENT, **function_numbers}
        for kind, target, arguments in steps:
            code += [kinds[kind], target, len(arguments)]
            for polynomial in arguments:
                code += encoded(polynomial)
            self.reads_data |= kind == "largest_element"
        for polynomial in sizes:
            code += encoded(polynomial)
        self.code, self.step_count, self.size_count = np.array(code, np.int64), len(steps), len(sizes)

    cdef bint evaluate(self, list arrays, int64_t *symbols, int64_t *sizes) except -1:
        """False if a condition fails."""
        cdef const int64_t *code = <const int64_t *>cnp.PyArray_DATA(self.code)
        cdef int64_t arguments[MOST_ARGUMENTS]
        cdef int64_t kind, target, count, i, j
        for i in range(self.step_count):
            kind, target, count = code[0], code[1], code[2]
            code += 3
            for j in range(count):
                arguments[j] = polynomial_at(&code, symbols)
            if kind == LARGEST_ELEMENT:
                symbols[target] = largest_element(arrays[arguments[0]], &arguments[1])
            elif kind != CONDITION:
                symbols[target] = functions[kind](arguments)
            elif not target & (NEGATIVE if arguments[0] < 0 else POSITIVE if arguments[0] else ZERO):
                return False
        for i in range(self.size_count):
            sizes[i] = polynomial_at(&code, symbols)
        return True
