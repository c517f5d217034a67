"""Running a traced function: finding the variant that fits the inputs, and building its results."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t
from libc.string cimport memcmp, memcpy

from fluidc._kernels.runtime cimport begin_run, end_run, keeps_much_memory, pooled_array
from fluidc._kernels.signatures cimport MISMATCH, Signature
from fluidc._kernels.sizes cimport SizeProgram
from fluidc._kernels.task_arrays cimport TaskArray
from fluidc._kernels.threads cimport settings_version
from fluidc._kernels.weights cimport Derivation, forget

import numpy as np

from fluidc._kernels import backend

cnp.import_array()

cdef enum:
    MOST_AXES = 64
    # Smaller arrays come from NumPy's own allocator.
    SMALLEST_POOLED = 1 << 16

cpdef enum:
    # What a `Template` stands for, and what its `value` then is.
    CONSTANT    # the object itself
    ARRAY       # its position among the run's arrays
    VIEW        # a `Shape`
    SIZE        # its position among the sizes
    STATE       # (unused) the symbols and arrays that a later part of the run is given
    LIST        # (unused)
    CALL        # a function, which is given its children

cdef object NO_FIT = object()
cdef object observer = None
cdef object blas_limit = None
cdef Py_ssize_t backend_version = 0


def observe(new_observer):
    """From now on, report the times of all tasks to this object. None stops that."""
    global observer
    observer = new_observer


def _backend_changed():
    global backend_version, blas_limit
    backend_version, blas_limit = backend_version + 1, backend.blas_limit


backend.on_change.append(_backend_changed)
_backend_changed()


@cython.final
cdef class Shape:
    """An array to allocate, or a view of one of the run's arrays. It holds positions of sizes."""

    cdef cnp.dtype dtype
    cdef Py_ssize_t rank, source, offset
    cdef Py_ssize_t sizes[MOST_AXES]
    cdef Py_ssize_t strides[MOST_AXES]

    def __init__(self, cnp.dtype dtype not None, sizes, strides=(), source=-1, offset=-1):
        if len(sizes) > MOST_AXES:
            raise ValueError(f"an array has up to {MOST_AXES} axes")
        self.dtype, self.rank, self.source, self.offset = dtype, len(sizes), source, offset
        for axis, position in enumerate(sizes):
            self.sizes[axis] = position
        for axis, position in enumerate(strides):
            self.strides[axis] = position

    cdef object new_array(self, const int64_t *sizes):
        cdef cnp.npy_intp shape[MOST_AXES]
        cdef double size = self.dtype.itemsize
        for axis in range(self.rank):
            shape[axis] = sizes[self.sizes[axis]]
            size *= shape[axis]
        if size > 2.0 ** 56:
            raise OverflowError("the input is too large: no machine has the memory for a result")
        if size < SMALLEST_POOLED:
            return cnp.PyArray_EMPTY(self.rank, shape, self.dtype.type_num, 0)
        return pooled_array(self.rank, shape, self.dtype.type_num)

    cdef object view(self, list arrays, const int64_t *sizes):
        cdef cnp.npy_intp shape[MOST_AXES]
        cdef cnp.npy_intp strides[MOST_AXES]
        cdef cnp.ndarray source = arrays[self.source], view
        for axis in range(self.rank):
            shape[axis], strides[axis] = sizes[self.sizes[axis]], sizes[self.strides[axis]]
        view = cnp.PyArray_New(
            np.ndarray, self.rank, shape, self.dtype.type_num, strides,
            <char *>cnp.PyArray_DATA(source) + sizes[self.offset], 0,
            cnp.PyArray_FLAGS(source) & cnp.NPY_ARRAY_WRITEABLE, None,
        )
        cnp.set_array_base(view, source)
        return view


@cython.final
cdef class Template:
    """How a result is put together from the arrays and sizes of a run."""

    cdef int kind
    cdef object value
    cdef list children

    def __init__(self, int kind, value=None, list children=None):
        self.kind, self.value, self.children = kind, value, children

    cdef object build(self, list arrays, const int64_t *sizes, state):
        if self.kind == ARRAY:
            return arrays[self.value]
        if self.kind == CONSTANT:
            return self.value
        if self.kind == VIEW:
            return (<Shape>self.value).view(arrays, sizes)
        if self.kind == SIZE:
            return sizes[<Py_ssize_t>self.value]
        if self.kind == STATE:
            return state
        children = [(<Template>child).build(arrays, sizes, state) for child in self.children]
        return children if self.kind == LIST else self.value(*children)


@cython.final
cdef class Instance:
    """A variant's tasks, as they were prepared for the sizes of their latest run."""

    cdef TaskArray tasks
    cdef int64_t[::1] symbols, sizes, new_sizes
    # What the tasks were prepared under. Below 0, their sizes are not those of the symbols.
    cdef Py_ssize_t version


class Refused(Exception):
    """A task has refused its data, and nothing has changed. It has (the variant, the task)."""


cdef class Variant:
    """The tasks of a function, for inputs that meet some conditions. Threads can share it.

    The arrays of a run are its inputs, those of the state that it continues from, `constants`,
    the results of `derivations`, and a new array for each of `allocations`. It changes those at
    the positions `updated`. If `kept` is not None, those arrays are part of its own state.
    """

    cdef Signature signature
    cdef SizeProgram program
    cdef Template template
    cdef readonly list tasks
    cdef list blocks, constants, derivations, allocations, updated, kept, idle
    cdef Py_ssize_t symbol_count, backend_version
    cdef dict __dict__

    def __init__(
        self, Signature signature not None, SizeProgram program not None, Py_ssize_t symbol_count,
        list tasks not None, list blocks not None, list constants not None,
        list derivations not None, list allocations not None, list updated not None, list kept,
        Template template not None,
    ):
        self.signature, self.program, self.symbol_count = signature, program, symbol_count
        self.tasks, self.blocks, self.template = tasks, blocks, template
        self.constants, self.derivations, self.allocations = constants, derivations, allocations
        self.updated, self.kept = updated, kept
        self.idle, self.backend_version = [], backend_version

    cdef Instance take_instance(self):
        if self.idle:
            return self.idle.pop()
        cdef Instance instance = Instance()
        instance.tasks, instance.version = TaskArray(self.tasks, self.blocks), -1
        instance.symbols = np.zeros(self.symbol_count + 1, np.int64)
        instance.sizes, instance.new_sizes = np.zeros((2, self.program.size_count + 1), np.int64)
        return instance

    cdef list bound_arrays(self, Instance instance, list values, list lods, tuple state):
        """The given arrays, once the instance is prepared for them; None if they do not fit."""
        cdef list arrays = []
        cdef int64_t *symbols = &instance.symbols[0]
        cdef cnp.ndarray earlier
        cdef Py_ssize_t size_bytes = 8 * self.program.size_count
        cdef Py_ssize_t version = 2 * settings_version() + (observer is not None)
        cdef bint was_prepared = instance.version == version
        cdef int has_changed = self.signature.bind(values, lods, arrays, symbols)
        instance.version = -1
        if has_changed == MISMATCH:
            return None
        if state is not None:
            earlier = state[0]
            has_changed |= memcmp(symbols, cnp.PyArray_DATA(earlier), cnp.PyArray_NBYTES(earlier)) != 0
            memcpy(symbols, cnp.PyArray_DATA(earlier), cnp.PyArray_NBYTES(earlier))
            arrays += state[1]
        if has_changed or self.program.reads_data or not was_prepared:
            if not self.program.evaluate(arrays, symbols, &instance.new_sizes[0]):
                return None
            if not was_prepared or memcmp(&instance.sizes[0], &instance.new_sizes[0], size_bytes):
                memcpy(&instance.sizes[0], &instance.new_sizes[0], size_bytes)
                instance.tasks.prepare(&instance.sizes[0], observer is not None and observer.in_order)
        instance.version = version
        return arrays

    cdef object run(self, list values, list lods, tuple state):
        if self.backend_version != backend_version:
            return NO_FIT
        cdef Instance instance = self.take_instance()
        cdef list arrays
        try:
            arrays = self.bound_arrays(instance, values, lods, state)
            return NO_FIT if arrays is None else self.run_bound(instance, arrays)
        finally:
            self.idle.append(instance)

    cdef object run_bound(self, Instance instance, list arrays):
        cdef const int64_t *sizes = &instance.sizes[0]
        cdef Py_ssize_t failed
        cdef bint is_counted = instance.tasks.nanoseconds > 20e3 or keeps_much_memory()
        limit = blas_limit
        if limit is not None:
            limit.acquire()
        if is_counted:
            begin_run()
        try:
            arrays += self.constants
            for derivation in self.derivations:
                arrays.append((<Derivation>derivation).result_for(arrays))
            for shape in self.allocations:
                arrays.append((<Shape>shape).new_array(sizes))
            failed = instance.tasks.run(arrays, None if observer is None else observer.of(self))
        finally:
            for position in self.updated:
                forget(arrays[position])
            if is_counted:
                end_run()
            if limit is not None:
                limit.release()
        if failed < instance.tasks.count:
            raise Refused(self, failed)
        state = None
        if self.kept is not None:
            state = np.array(instance.symbols[:self.symbol_count]), [arrays[i] for i in self.kept]
        return self.template.build(arrays, sizes, state)


cdef class Dispatcher:
    """Calls the first of `variants` that fits. A subclass says what to do if there is none."""

    # Replaced and never changed, since other threads may be reading it.
    cdef public list variants

    def __cinit__(self):
        self.variants = []

    def call_as_before(self, list values not None):
        """The latest variant's result, if that is a list. With None, the call has changed nothing."""
        cdef list variants = self.variants
        if not variants or (<Variant>variants[0]).template.kind != LIST:
            return None
        try:
            result = (<Variant>variants[0]).run(values, None, None)
        except (Refused, OverflowError):
            return None
        return None if result is NO_FIT else result

    cpdef object call(self, list values, list lods=None, tuple state=None):
        cdef list variants = self.variants
        try:
            for variant in variants:
                result = (<Variant>variant).run(values, lods, state)
                if result is not NO_FIT:
                    if variant is not variants[0]:
                        self.variants = [variant, *[other for other in variants if other is not variant]]
                    return result
            result = (<Variant?>self.trace(values, lods, state)).run(values, lods, state)
            if result is NO_FIT:
                raise RuntimeError("an input was changed by another thread while it was being read")
            return result
        except Refused as refusal:
            variant, task = refusal.args
        return self.without(variant, task).call(values, lods, state)
