"""The table of formats, which says how to multiply in each precision. And packing a matrix."""

from libc.stdint cimport int64_t

from fluidc._kernels.dispatch cimport kernels_of
from fluidc._kernels.launch cimport divide, register
from fluidc._kernels.sizes cimport register_size
from fluidc._kernels.tasks cimport Task, Tensor, step_of
from fluidc._kernels.threads cimport share

cdef enum:
    # A kernel may read this many bytes past the last panel.
    SLACK = 1024

# For float32 and for float64.
cdef fc_format formats[<int>PRECISION_COUNT][2]


cdef const fc_format *format_for(ptrdiff_t precision, ptrdiff_t itemsize) noexcept nogil:
    return &formats[precision][itemsize == 8]


cdef void set_format(ptrdiff_t precision, const fc_format *format) noexcept:
    formats[precision][format.itemsize == 8] = format[0]


def use_own_kernels():
    """Multiply in full precision by the kernels of the instruction set in use."""
    set_format(FULL, &kernels_of(4).format)
    set_format(FULL, &kernels_of(8).format)


cdef inline ptrdiff_t panels_in(ptrdiff_t n, const fc_format *format) noexcept nogil:
    return (n + format.panel - 1) // format.panel


cdef int64_t packed_size(const int64_t *x) noexcept nogil:
    """The bytes for (precision, itemsize, k, n), or too many to allocate if that overflows."""
    cdef const fc_format *format = format_for(x[0], x[1])
    if <double>x[2] * x[3] > 1e17:
        return <int64_t>1 << 62
    return panels_in(x[3], format) * format.panel * format.column_bytes(x[2]) + SLACK


cdef struct Pack:
    Tensor packed, matrix


cdef int prepare_pack(Task *task) noexcept nogil:
    """(packed, matrix), with the precision."""
    cdef Pack *tensors = <Pack *>task.tensors
    cdef Tensor *b = &tensors.matrix
    cdef const fc_format *format = format_for(task.integers[0], b.itemsize)
    return divide(task, 0.2 * b.shape[0] * b.shape[1], panels_in(b.shape[1], format))


cdef int run_pack(Task *task, ptrdiff_t part) noexcept nogil:
    cdef Pack *tensors = <Pack *>task.tensors
    cdef Tensor *b = &tensors.matrix
    cdef const fc_format *format = format_for(task.integers[0], b.itemsize)
    cdef ptrdiff_t k = b.shape[0], n = b.shape[1], panels = panels_in(n, format)
    cdef ptrdiff_t left = share(panels, part, task.parts) * format.panel
    cdef ptrdiff_t right = min(share(panels, part + 1, task.parts) * format.panel, n)
    format.pack(
        tensors.packed.data + left * format.column_bytes(k), b.data + left * b.strides[1], k,
        right - left, step_of(b, 0), step_of(b, 1),
    )
    return 0


register_size("packed_size", packed_size)
register("pack", prepare_pack, run_pack)
