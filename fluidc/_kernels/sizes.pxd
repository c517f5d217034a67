"""Refusing absurd sizes, which a broadcast array has at no cost, before they can overflow."""


cdef inline int check_size(double size, str what) except -1:
    """Callers multiply in double precision. What passes leaves room for small sums and factors."""
    # No process can address more bytes.
    if size > 2.0 ** 56:
        raise ValueError(f"the input is too large: {what} would have a size of {size:.1e}")
    return 0
