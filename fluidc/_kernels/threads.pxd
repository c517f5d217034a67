# Does part `part` of `parts` of a job.
ctypedef void (*Task)(void *job, Py_ssize_t part, Py_ssize_t parts) noexcept nogil

cdef void parallel_for(Task task, void *job, Py_ssize_t parts) noexcept nogil
cdef void parallel_for_with_help(
    Task task, void *job, Py_ssize_t parts, Py_ssize_t threads
) noexcept nogil
cdef int interruptible_for(Task task, void *job, Py_ssize_t parts, double nanoseconds) except -1
cdef bint must_stop() noexcept nogil
cdef Py_ssize_t parts_for(double nanoseconds, Py_ssize_t most) noexcept nogil
cdef Py_ssize_t helper_count() noexcept nogil


cdef inline Py_ssize_t share(Py_ssize_t total, Py_ssize_t part, Py_ssize_t parts) noexcept nogil:
    """Where part `part` of `range(total)` starts; it ends where the next one starts."""
    return total // parts * part + total % parts * part // parts
