from libc.stddef cimport ptrdiff_t

from fluidc._kernels.dispatch cimport fc_format


cdef class Choice:
    cdef readonly tuple usable
    cdef ptrdiff_t precision
    cdef object variable, defaults, wanted, chosen

    cdef fc_format format_of(self, Py_ssize_t kernel) noexcept
    cdef bint is_allowed(self, Py_ssize_t kernel) noexcept
    cdef pack(self, const fc_format *format, b)
    cdef tuple trial_factors(self, rng, a_shape, b_shape)
