from libc.stddef cimport ptrdiff_t

from fluidc._kernels.tasks cimport Kernel, Run, Task

ctypedef int (*Prepare)(Task *) noexcept nogil
ctypedef int (*RunPart)(Task *, ptrdiff_t) noexcept nogil

cdef register(str name, Prepare prepare, RunPart run)
cdef const Kernel *kernel_named(str name) except NULL
cdef int prepare_task(Task *task) noexcept nogil
cdef int run_tasks(Run *run, double nanoseconds) except -1

# These are for a kernel's `prepare`.
cdef void *job_for(Task *task, size_t size) noexcept nogil
cdef int divide(Task *task, double nanoseconds, Py_ssize_t most) noexcept nogil
