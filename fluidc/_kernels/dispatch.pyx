"""The C kernels of the instruction set in use."""

cnp.import_array()

cdef extern from "kernels.h":
    ctypedef struct fc_variant:
        const char *name
        const fc_kernels *float32
        const fc_kernels *float64

    int fc_usable_variants(fc_variant *variants)

cdef fc_variant variants[3]
cdef int variant_count = fc_usable_variants(variants)
cdef fc_variant *current = variants
cdef dict row_kernel_indices = {}

while current.float32.row_kernels[len(row_kernel_indices)].name:
    _index = len(row_kernel_indices)
    row_kernel_indices[current.float32.row_kernels[_index].name.decode()] = _index

# The number of each row kernel, by its name.
ROW_KERNELS = dict(row_kernel_indices)
USABLE_ISAS = tuple([variants[i].name.decode() for i in range(variant_count)])


def get_isa():
    return current.name.decode()


def set_isa(str name):
    global current
    current = &variants[<int>USABLE_ISAS.index(name)]


cdef const fc_kernels *kernels_of(ptrdiff_t itemsize) noexcept nogil:
    return current.float32 if itemsize == 4 else current.float64


cdef Py_ssize_t row_kernel_index(str name) except -1:
    return row_kernel_indices[name]
