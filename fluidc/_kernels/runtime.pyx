"""The conditions that a run computes under, all of which end with it."""

cimport numpy as cnp
from libc.stdint cimport uint64_t

import contextvars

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
    object pool_create(bint for_arenas)
    void pool_begin_run()
    void pool_end_run()
    bint pool_has_surplus()

cdef object pool = pool_create(False), pool_of_arenas = pool_create(True)
cdef object callers_context = contextvars.ContextVar("callers_context")


def _enter_quiet_pool():
    PyDataMem_SetHandler(pool)
    np.seterr(all="ignore")


# NumPy 2 keeps its allocator and its error state in context variables, and entering a ready-made
# context is several times as quick as setting them. NumPy 1 keeps the error state per thread.
cdef object run_context = contextvars.Context()
cdef bint errors_are_per_thread = np.__version__.startswith("1.")
with np.errstate(**np.geterr()):
    run_context.run(_enter_quiet_pool)


cdef void begin_run() noexcept:
    pool_begin_run()


cdef void end_run() noexcept:
    pool_end_run()


cdef bint keeps_much_memory() noexcept:
    """If so, even the smallest runs must be counted, for the pool to shrink again."""
    return pool_has_surplus()


cdef object array_from(handler, int rank, cnp.npy_intp *shape, int type):
    previous = PyDataMem_SetHandler(handler)
    try:
        return cnp.PyArray_EMPTY(rank, shape, type, 0)
    finally:
        PyDataMem_SetHandler(previous)


cdef object pooled_array(int rank, cnp.npy_intp *shape, int type):
    return array_from(pool, rank, shape, type)


cdef object new_arena(cnp.npy_intp size):
    try:
        return array_from(pool_of_arenas, 1, &size, cnp.NPY_UINT8)
    except MemoryError:
        raise MemoryError(f"cannot allocate {size / 2**30:.3g} GiB for the values of a run") from None


def _call_quietly(function, *arguments):
    with np.errstate(all="ignore"):
        return function(*arguments)


def run_isolated(function, *arguments):
    """Call `function` with pooled memory, denormals flushed, NumPy quiet and BLAS on one thread."""
    cdef uint64_t mode
    context = run_context.copy()
    context.run(callers_context.set, contextvars.copy_context())
    blas_limit = backend.blas_limit
    if blas_limit is not None:
        blas_limit.acquire()
    mode = fc_flush_denormals()
    pool_begin_run()
    try:
        if errors_are_per_thread:
            return context.run(_call_quietly, function, *arguments)
        return context.run(function, *arguments)
    finally:
        pool_end_run()
        fc_set_float_mode(mode)
        if blas_limit is not None:
            blas_limit.release()


def call_user_code(function, *arguments):
    """From inside a run, call `function` in the caller's context, with ordinary IEEE arithmetic."""
    cdef uint64_t mode = fc_float_mode()
    fc_set_float_mode(mode & ~FC_FLUSH_BITS)
    try:
        return callers_context.get().run(function, *arguments)
    finally:
        fc_set_float_mode(mode)
