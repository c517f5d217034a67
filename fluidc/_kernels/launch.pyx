"""The kernels by name, and running one of them on arrays right away.

A kernel trusts the shapes and dtypes of its tensors, which the function that launches it checks.
It does not trust their values.
"""

cimport numpy as cnp
from libc.stdint cimport int64_t, intptr_t, uint64_t
from libc.stdlib cimport free, malloc
from libc.string cimport memset

from fluidc._kernels.tasks cimport MOST_PARTS, Tensor
from fluidc._kernels.threads cimport configured_count, execute, handle_signals, parts_for

import numpy as np

cnp.import_array()

cdef enum:
    MOST_KERNELS = 128

# A shorter run is over before another Python thread could make use of the GIL.
cdef double BRIEF = 10e3

cdef Kernel kernels[MOST_KERNELS]
cdef dict kernel_numbers = {}


cdef register(str name, Prepare prepare, RunPart run):
    assert name not in kernel_numbers and len(kernel_numbers) < MOST_KERNELS, name
    kernels[len(kernel_numbers)].prepare = prepare
    kernels[len(kernel_numbers)].run = run
    kernel_numbers[name] = len(kernel_numbers)


def kernel_names():
    return list(kernel_numbers)


cdef const Kernel *kernel_named(str name) except NULL:
    return &kernels[<Py_ssize_t>kernel_numbers[name]]


cdef void *job_for(Task *task, size_t size) noexcept nogil:
    """Memory for what `prepare` works out, which lasts until it is next called. NULL if none is left."""
    if size > task.job_size:
        free(task.job)
        task.job = malloc(size)
        task.job_size = size if task.job else 0
    return task.job


cdef int divide(Task *task, double nanoseconds, Py_ssize_t most) noexcept nogil:
    """Give a task that takes one thread about this long a suitable number of parts, up to `most`."""
    task.nanoseconds, task.parts = nanoseconds, parts_for(nanoseconds, most)
    return 0


cdef int prepare_task(Task *task) noexcept nogil:
    task.parts, task.threads, task.nanoseconds = 1, 1, 0
    task.workspace_size = task.scratch_size = 0
    if task.kernel.prepare and task.kernel.prepare(task):
        return 1
    task.nanoseconds += 30
    task.threads = max(task.threads, task.parts)
    task.scratch_size = (task.scratch_size + 127) // 128 * 128
    return not 0 < task.parts <= MOST_PARTS


cdef int run_tasks(Run *run, double nanoseconds) except -1:
    """Raises what a signal's handler has raised meanwhile."""
    run.handle_signals = handle_signals
    if nanoseconds < BRIEF and run.threads == 1:
        execute(run, True)
    else:
        with nogil:
            execute(run, False)
    return -1 if run.was_interrupted else 0


cdef describe(Tensor *tensor, cnp.ndarray array):
    if not cnp.PyArray_ISBEHAVED_RO(array):
        raise ValueError(f"a kernel takes aligned arrays in native byte order, but got {array.dtype}")
    tensor.data, tensor.rank = <char *>cnp.PyArray_DATA(array), cnp.PyArray_NDIM(array)
    tensor.type, tensor.itemsize = cnp.PyArray_TYPE(array), cnp.PyArray_ITEMSIZE(array)
    tensor.shape = <intptr_t *>cnp.PyArray_DIMS(array)
    tensor.strides = <intptr_t *>cnp.PyArray_STRIDES(array)


def launch_now(str name, arrays, integers, numbers):
    """Run a kernel on arrays, any of which may be None. Returns False if it refuses their values."""
    cdef Task task
    cdef Run run
    cdef uint64_t ready[2]
    cdef Py_ssize_t i, tensor_count = len(arrays), integer_count = len(integers)
    cdef Py_ssize_t size = tensor_count * sizeof(Tensor) + 8 * (integer_count + len(numbers))
    cdef cnp.ndarray arguments = cnp.PyArray_ZEROS(1, <cnp.npy_intp *>&size, cnp.NPY_UINT8, 0), memory
    memset(&task, 0, sizeof(Task))
    task.kernel, task.tensor_count, task.gate = kernel_named(name), tensor_count, -1
    task.tensors = <Tensor *>cnp.PyArray_DATA(arguments)
    task.integers = <int64_t *>(task.tensors + tensor_count)
    task.numbers = <double *>(task.integers + integer_count)
    for i, array in enumerate(arrays):
        if array is not None:
            describe(&task.tensors[i], <cnp.ndarray?>array)
    for i, integer in enumerate(integers):
        (<int64_t *>task.integers)[i] = integer
    for i, number in enumerate(numbers):
        (<double *>task.numbers)[i] = number
    try:
        if prepare_task(&task):
            raise MemoryError
        run.tasks, run.count, run.ready = &task, 1, <void *>ready
        run.threads = configured_count() if task.threads > 1 else 1
        run.scratch_size, run.is_timed, run.part_times = task.scratch_size, False, NULL
        if task.workspace_size or task.scratch_size:
            memory = np.empty(<object>task.workspace_size + run.threads * task.scratch_size, np.uint8)
            run.scratch = <char *>cnp.PyArray_DATA(memory)
            task.workspace = run.scratch + run.threads * task.scratch_size
        run_tasks(&run, task.nanoseconds)
    finally:
        free(task.job)
    return run.failed == 1
