"""The one OpenMP loop that every kernel's work goes through.

A kernel splits its job into parts by the configured thread count alone. How many threads then run
those parts depends on the load, and changes no result.
"""

from cython.parallel cimport prange
from libc.stdint cimport int64_t, uint64_t

cdef extern from "float_mode.h" nogil:
    uint64_t FC_FLUSH_BITS
    uint64_t fc_float_mode()
    uint64_t fc_flush_denormals()
    void fc_set_float_mode(uint64_t mode)

cdef extern from "team.h" nogil:
    int omp_get_num_procs()
    int omp_get_proc_bind()
    int64_t fc_next_part(int64_t *untaken)
    int64_t fc_now()
    bint fc_take_team(int64_t now, int size)
    void fc_return_team(int64_t start, int64_t longest_share)
    void fc_prepare_for_forks()

cdef enum:
    LARGEST_TEAM = 1024

MOST_THREADS = LARGEST_TEAM

cdef Py_ssize_t thread_count = 1, team_size = 1
# Waking the team costs a microsecond or two, and moving data to another core's cache more.
cdef double smallest_part = 5000

fc_prepare_for_forks()


def get_count():
    return thread_count


def set_count(Py_ssize_t count):
    global thread_count, team_size
    thread_count = max(1, min(count, LARGEST_TEAM))
    # More threads than cores would only wait for each other; the parts stay as they are.
    team_size = max(1, min(thread_count, omp_get_num_procs()))


def cores_before_binding():
    """If OpenMP has pinned this thread, as with OMP_PROC_BIND, how many cores it had; else 0."""
    return omp_get_num_procs() if omp_get_proc_bind() else 0


def set_smallest_part(double nanoseconds):
    """Tests lower this so that small jobs are split too. Returns the previous value."""
    global smallest_part
    previous, smallest_part = smallest_part, nanoseconds
    return previous


def settings():
    """All that the division of a job depends on, besides the job."""
    return thread_count, smallest_part


def count_parts(double nanoseconds, Py_ssize_t most):
    return parts_for(nanoseconds, most)


cdef Py_ssize_t parts_for(double nanoseconds, Py_ssize_t most) noexcept nogil:
    """How many parts suit a job that takes one thread about this long."""
    cdef double parts = min(nanoseconds / smallest_part, <double>min(thread_count, most))
    return <Py_ssize_t>parts if parts >= 1 else 1


cdef int64_t run_parts(
    Task task, void *job, Py_ssize_t part, int64_t *untaken, Py_ssize_t parts
) noexcept nogil:
    """Run `part`, and then whichever are left. A thread's first is always the same one, so its
    data stays in that core's cache from call to call."""
    cdef int64_t start = fc_now()
    cdef uint64_t mode = fc_flush_denormals()
    while part < parts:
        task(job, part, parts)
        part = fc_next_part(untaken)
    fc_set_float_mode(mode)
    return fc_now() - start


cdef void parallel_for(Task task, void *job, Py_ssize_t parts) noexcept nogil:
    cdef int64_t busy[LARGEST_TEAM]
    cdef int64_t start, longest = 0, untaken = 1
    cdef int64_t *counter = &untaken
    cdef uint64_t mode
    # Always the whole team: libgomp ends the threads that a smaller team leaves out.
    cdef Py_ssize_t thread, team = team_size, sharers = min(parts, team)
    if parts == 1:
        task(job, 0, 1)
        return
    start = fc_now()
    if sharers < 2 or not fc_take_team(start, team):
        run_parts(task, job, 0, &untaken, parts)
        return
    # A new worker inherits this mode for good, and other libraries may share the workers.
    mode = fc_float_mode()
    fc_set_float_mode(mode & ~FC_FLUSH_BITS)
    untaken = sharers
    for thread in prange(sharers, num_threads=team, schedule="static"):
        busy[thread] = run_parts(task, job, thread, counter, parts)
    fc_set_float_mode(mode)
    for thread in range(sharers):
        longest = max(longest, busy[thread])
    fc_return_team(start, longest)
