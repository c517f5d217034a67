from fluidc._kernels.gemm cimport Weights


cdef object pack_int8(Weights *weights)
