from libc.stddef cimport ptrdiff_t
from libc.stdint cimport int64_t

from fluidc._kernels.tasks cimport Run

# Does piece `piece` of `pieces` of a job.
ctypedef void (*Piece)(void *job, Py_ssize_t piece, Py_ssize_t pieces) noexcept nogil

cdef void execute(Run *run, bint is_brief) noexcept nogil
cdef int handle_signals() noexcept nogil
cdef Py_ssize_t parts_for(double nanoseconds, Py_ssize_t most) noexcept nogil
cdef Py_ssize_t configured_count() noexcept nogil
cdef Py_ssize_t settings_version() noexcept nogil

# These are for a task, while it runs.
cdef void parallel_for(Piece function, void *job, Py_ssize_t pieces) noexcept nogil
cdef Py_ssize_t helpers_at_hand() noexcept nogil
cdef char *thread_scratch() noexcept nogil
cdef bint must_stop() noexcept nogil
cdef bint wait_for(const int64_t *counter, int64_t target) noexcept nogil
cdef void count_to(int64_t *counter, int64_t value) noexcept nogil


cdef inline Py_ssize_t share(Py_ssize_t total, Py_ssize_t part, Py_ssize_t parts) noexcept nogil:
    """Where part `part` of `range(total)` starts; it ends where the next one starts."""
    if parts == 1:
        return total * part
    return total // parts * part + total % parts * part // parts
