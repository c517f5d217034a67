"""Working out the sizes of a run from its dimensions, and checking the conditions on them."""

from libc.stdint cimport INT64_MAX, int8_t, int16_t, int32_t, uint8_t

from fluidc._kernels.threads cimport parts_for

import numpy as np

cnp.import_array()

cdef extern from * nogil:
    bint add_overflows "__builtin_add_overflow"(int64_t a, int64_t b, int64_t *total)
    bint difference_overflows "__builtin_sub_overflow"(int64_t a, int64_t b, int64_t *difference)
    bint product_overflows "__builtin_mul_overflow"(int64_t a, int64_t b, int64_t *product)

cpdef enum:
    NEGATIVE = 1
    ZERO = 2
    POSITIVE = 4

cdef enum:
    # The first number of a step, unless it is that of a function.
    CONDITION = -1
    LARGEST_ELEMENT = -2
    SUM_OF_ELEMENTS = -3
    LONGEST_SEQUENCE = -4
    EXPANDED_ROWS = -5
    MOST_ARGUMENTS = 16
    MOST_FUNCTIONS = 16

# What can be read from vectors of integers or bools. The last two take offsets: the length of the
# longest sequence, and the rows of the first's sequences, each repeated as often as the second says.
cdef dict SUMMARIES = {
    "largest_element": LARGEST_ELEMENT, "sum_of_elements": SUM_OF_ELEMENTS,
    "longest_sequence": LONGEST_SEQUENCE, "expanded_rows": EXPANDED_ROWS,
}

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


cdef struct Vector:
    const char *data
    int64_t count, stride, itemsize
    bint is_signed


cdef inline Vector vector_in(list arrays, const int64_t *place) noexcept:
    """For (the array's position, the first byte, the count, the stride)."""
    cdef cnp.ndarray array = <cnp.ndarray>arrays[place[0]]
    return Vector(
        <char *>cnp.PyArray_DATA(array) + place[1], place[2], place[3], cnp.PyArray_ITEMSIZE(array),
        cnp.PyArray_ISSIGNED(array),
    )


cdef inline int64_t element(const Vector *vector, int64_t i) noexcept:
    cdef const char *data = vector.data + i * vector.stride
    if vector.itemsize == 8:
        return (<int64_t *>data)[0]
    if vector.itemsize == 4:
        return (<int32_t *>data)[0]
    if vector.itemsize == 2:
        return (<int16_t *>data)[0]
    return <int64_t>(<int8_t *>data)[0] if vector.is_signed else <int64_t>(<uint8_t *>data)[0]


cdef inline int64_t length_at(const Vector *offsets, int64_t i) noexcept:
    cdef int64_t length
    return INT64_MAX if difference_overflows(element(offsets, i + 1), element(offsets, i), &length) else length


cdef int64_t summary(int64_t kind, list arrays, const int64_t *places) noexcept:
    """It is 0 of no elements, and the largest int64 if it would overflow."""
    cdef Vector other, vector = vector_in(arrays, places)
    cdef int64_t i, term, result = 0
    if kind == LARGEST_ELEMENT:
        for i in range(vector.count):
            result = max(result, element(&vector, i)) if i else element(&vector, i)
    elif kind == SUM_OF_ELEMENTS:
        for i in range(vector.count):
            if add_overflows(result, element(&vector, i), &result):
                return INT64_MAX
    elif kind == LONGEST_SEQUENCE:
        for i in range(vector.count - 1):
            result = max(result, length_at(&vector, i))
    else:
        other = vector_in(arrays, places + 4)
        for i in range(min(vector.count, other.count) - 1):
            if product_overflows(length_at(&vector, i), length_at(&other, i), &term):
                return INT64_MAX
            if add_overflows(result, term, &result):
                return INT64_MAX
    return result


def read_summary(str name, list arrays not None, places):
    """`places` has the first byte, the count and the stride of a vector in each array."""
    cdef int64_t arguments[8]
    cdef Py_ssize_t i
    assert len(arrays) == len(places) == (2 if name == "expanded_rows" else 1)
    for i, place in enumerate(places):
        arguments[4 * i] = i
        arguments[4 * i + 1], arguments[4 * i + 2], arguments[4 * i + 3] = place
    return summary(SUMMARIES[name], arrays, arguments)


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
    (a function's name, the symbol, its arguments). The function may be one of SUMMARIES, whose
    arguments are as `vector_in` takes them.
    """

    def __init__(self, list steps not None, list sizes not None):
        cdef list code = []
        kinds = {"condition": CONDITION, **SUMMARIES, **function_numbers}
        for kind, target, arguments in steps:
            code += [kinds[kind], target, len(arguments)]
            for polynomial in arguments:
                code += encoded(polynomial)
            self.reads_data |= kind in SUMMARIES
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
            if kind < CONDITION:
                symbols[target] = summary(kind, arrays, arguments)
            elif kind != CONDITION:
                symbols[target] = functions[kind](arguments)
            elif not target & (NEGATIVE if arguments[0] < 0 else POSITIVE if arguments[0] else ZERO):
                return False
        for i in range(self.size_count):
            sizes[i] = polynomial_at(&code, symbols)
        return True
