"""Choosing the kernel of a lower precision, and entering its format in the table."""

cimport numpy as cnp

from fluidc._kernels.dispatch cimport fc_product
from fluidc._kernels.formats cimport set_format

import itertools

import numpy as np

cnp.import_array()


cdef inline char *data_of(cnp.ndarray array) noexcept:
    return <char *>cnp.PyArray_DATA(array)


cdef class Choice:
    """Among the kernels that this CPU runs, best first. The last is portable, and judges the others.

    Only the `defaults` are taken unasked. `variable` names the choice in the environment.
    """

    def __init__(self, ptrdiff_t precision, str variable, usable, defaults):
        self.precision, self.variable = precision, variable
        self.usable, self.defaults = tuple(usable), tuple(defaults)

    cdef fc_format format_of(self, Py_ssize_t kernel) noexcept:
        pass

    cdef bint is_allowed(self, Py_ssize_t kernel) noexcept:
        return True

    cdef tuple trial_factors(self, rng, a_shape, b_shape):
        """Factors whose sums are exact in every kernel."""

    cdef pack(self, const fc_format *format, b):
        cdef ptrdiff_t k = b.shape[0], n = b.shape[1]
        packed = np.zeros((n + format.panel) * format.column_bytes(k), np.uint8)
        format.pack(data_of(packed), data_of(b), k, n, b.strides[0] // 4, b.strides[1] // 4)
        return packed

    def select(self, str name):
        """Use this kernel from now on. None picks the fastest."""
        if name is not None and name not in self.usable + self.defaults:
            raise ValueError(f"{self.variable} is '{name}', but this CPU runs {self.usable}")
        self.wanted, self.chosen = name, None

    def forget(self):
        """A format builds on the instruction set in use, so it is made anew after that changes."""
        self.chosen = None

    def selected(self):
        """Only a kernel that has passed its trial here. Under "none", products stay in float32."""
        cdef fc_format format
        if self.chosen is not None:
            return self.chosen
        names = self.defaults if self.wanted is None else [self.wanted]
        name = next((name for name in names if name == "none" or self.passes_trial(name)), None)
        if name is None:
            raise ValueError(f"{self.variable} is '{self.wanted}', but that kernel does not work here")
        if name != "none":
            format = self.format_of(self.usable.index(name))
            set_format(self.precision, &format)
        self.chosen = name
        return name

    def passes_trial(self, str name):
        """Whether it gives the bits of the portable kernel, for each size of tile."""
        if not self.is_allowed(self.usable.index(name)):
            return False
        rng = np.random.default_rng(0)
        a, b = (x.astype(np.float32) for x in self.trial_factors(rng, (37, 75), (75, 127)))
        addend = rng.integers(-300, 300, (37, 127))
        expected = self.multiply_by(self.usable[len(self.usable) - 1], a, b, addend)
        sizes = itertools.product([1, 2, 3, 4, 5, 6, 8, 37], [9, 30, 48, 127])
        for (m, n), order in zip(sizes, itertools.cycle("CFF")):
            found = self.multiply_by(name, a[:m].copy(order), b[:, :n].copy(order), addend[:m, :n])
            if not np.array_equal(found, expected[:m, :n], equal_nan=True):
                return False
        return True

    def multiply_by(self, str name, cnp.ndarray a not None, cnp.ndarray b not None, addend=0):
        """`a @ b + addend` for contiguous matrices of float32, by this kernel."""
        if any(x.dtype != np.float32 or x.ndim != 2 or not x.flags.forc for x in (a, b)):
            raise ValueError("expected two contiguous matrices of float32")
        cdef ptrdiff_t m = a.shape[0], k = a.shape[1], n = b.shape[1]
        if b.shape[0] != k:
            raise ValueError(f"expected factors of one depth, but got {k} and {b.shape[0]}")
        cdef fc_format format = self.format_of(self.usable.index(name))
        c, packed = np.full((m, n), addend, np.float32), self.pack(&format, b)
        cdef fc_product p = fc_product(
            m, n, k, data_of(a), a.strides[0] // 4, a.strides[1] // 4, data_of(packed), data_of(c), n,
            data_of(c), n, NULL, False, False,
        )
        format.multiply(&p)
        return c
