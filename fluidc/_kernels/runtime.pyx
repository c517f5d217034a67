"""The conditions that a run computes under, all of which end with it."""

cimport numpy as cnp
from libc.stdint cimport uint64_t

import numpy as np

from fluidc._kernels import backend

cnp.import_array()

cdef extern from "numpy/arrayobject.h":
    object PyDataMem_SetHandler(object handler)

cdef extern from "float_mode.h":
    uint64_t FC_FLUSH_BITS
    uint64_t fc_float_mode()
    uint64_t fc_flush_denormals()
    void fc_set_float_mode(uint64_t mode)

cdef extern from "pool.h":
    object pool_create()
    void pool_begin_run()
    void pool_end_run()

cdef object pooled = pool_create()


def run_isolated(function, *arguments):
    """Call `function` with pooled memory, denormals flushed, NumPy quiet and BLAS on one thread."""
    cdef uint64_t mode
    blas_limit = backend.blas_limit
    if blas_limit is not None:
        blas_limit.acquire()
    allocator = PyDataMem_SetHandler(pooled)
    mode = fc_flush_denormals()
    pool_begin_run()
    try:
        with np.errstate(all="ignore"):
            return function(*arguments)
    finally:
        pool_end_run()
        fc_set_float_mode(mode)
        PyDataMem_SetHandler(allocator)
        if blas_limit is not None:
            blas_limit.release()


def call_user_code(function, *arguments):
    """From inside a run, call `function` with ordinary IEEE arithmetic."""
    cdef uint64_t mode = fc_float_mode()
    fc_set_float_mode(mode & ~FC_FLUSH_BITS)
    try:
        return function(*arguments)
    finally:
        fc_set_float_mode(mode)
