"""The one OpenMP loop that every run of tasks goes through. See c/scheduler.h.

A kernel splits its job into parts by the configured thread count alone. How many threads then run
those parts depends on the load, and changes no result.
"""

import os

from fluidc._kernels import openmp

from cython.parallel cimport prange
from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport free, malloc

cdef extern from "float_mode.h" nogil:
    uint64_t FC_FLUSH_BITS
    uint64_t fc_float_mode()
    uint64_t fc_flush_denormals()
    void fc_set_float_mode(uint64_t mode)

cdef extern from "scheduler.h" nogil:
    enum:
        LARGEST_TEAM "FC_MOST_THREADS"
    bint fc_oversubscribes
    int omp_get_num_procs()
    int omp_get_num_threads()
    int omp_get_proc_bind()
    int omp_get_num_places()
    int omp_get_place_num_procs(int place)
    void omp_get_place_proc_ids(int place, int *cpus)
    int omp_get_max_threads()
    int omp_get_thread_limit()
    int64_t fc_now()
    void fc_enter()
    void fc_leave()
    bint fc_take_team(int64_t now, int size)
    void fc_return_team(int64_t start, int64_t lost)
    void fc_prepare_for_forks(bint is_openmp_new)
    void fc_open_run(Run *run)
    void fc_before_team(Run *run)
    void fc_after_team(Run *run)
    void fc_work_in_team(Run *run, ptrdiff_t index)
    void fc_work_alone(Run *run)
    void fc_share_out(Piece function, void *job, Py_ssize_t pieces)
    Py_ssize_t fc_helpers_at_hand()
    char *fc_scratch()
    bint fc_must_stop()
    bint fc_wait_for(const int64_t *counter, int64_t target)
    void fc_count_to(int64_t *counter, int64_t value)

cdef extern from * nogil:
    "static _Thread_local Py_ssize_t fc_own_limit;"
    Py_ssize_t fc_own_limit

MOST_THREADS = LARGEST_TEAM

cdef Py_ssize_t thread_count = 1, team_size = 1, most_threads_run = 1, version = 0
# Waking the team costs a microsecond or two, and moving data to another core's cache more.
cdef double smallest_part = 5000

fc_prepare_for_forks(openmp.share_pytorchs())


def requested_count():
    """`OMP_NUM_THREADS`, or 0 if it is not a count."""
    text = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    return int(text) if text.isdecimal() else 0


# What OpenMP's own count is until somebody sets it.
cdef Py_ssize_t initial_openmp_count = min(requested_count(), LARGEST_TEAM)


def get_count():
    return thread_count


def set_count(Py_ssize_t count):
    global thread_count, team_size, version
    count = max(1, min(count, LARGEST_TEAM))
    version += count != thread_count
    thread_count = count
    # More threads than cores would only wait for each other; the parts stay as they are.
    team_size = max(1, min(thread_count, omp_get_num_procs()))


def limit_own_runs(Py_ssize_t count):
    """Run what this thread starts on at most so many threads; 0 lifts that. The parts stay."""
    global fc_own_limit
    fc_own_limit = max(count, 0)


def cpus_before_binding():
    """If OpenMP has pinned this thread, as with OMP_PROC_BIND, the CPUs of all its places."""
    cdef int *numbers
    cdef int place, count, i
    cpus = set()
    if not omp_get_proc_bind():
        return cpus
    for place in range(omp_get_num_places()):
        count = omp_get_place_num_procs(place)
        numbers = <int *>malloc((count + 1) * sizeof(int))
        if numbers == NULL:
            raise MemoryError
        try:
            omp_get_place_proc_ids(place, numbers)
            for i in range(count):
                cpus.add(numbers[i])
        finally:
            free(numbers)
    return cpus


def set_smallest_part(double nanoseconds):
    """Tests lower this so that small jobs are split too. Returns the previous value."""
    global smallest_part, version
    version += 1
    previous, smallest_part = smallest_part, nanoseconds
    return previous


def set_oversubscribed(bint allowed):
    """Tests set this to get a real thread for each that they ask for, however few the cores, and
    however much time the team loses. Returns the previous value."""
    global fc_oversubscribes
    previous, fc_oversubscribes = fc_oversubscribes, allowed
    return previous


def take_most_threads_run():
    """The most real threads that one loop has run on since the last call."""
    global most_threads_run
    most, most_threads_run = most_threads_run, 1
    return most


cdef Py_ssize_t configured_count() noexcept nogil:
    return thread_count


cdef Py_ssize_t settings_version() noexcept nogil:
    """It changes with anything that the division of a job depends on, besides the job."""
    return version


def count_parts(double nanoseconds, Py_ssize_t most):
    return parts_for(nanoseconds, most)


cdef Py_ssize_t parts_for(double nanoseconds, Py_ssize_t most) noexcept nogil:
    """How many parts suit a job that takes one thread about this long."""
    cdef double parts = min(nanoseconds / smallest_part, <double>min(thread_count, most))
    return <Py_ssize_t>parts if parts >= 1 else 1


cdef Py_ssize_t helpers_at_hand() noexcept nogil:
    """How many threads could now help this one. It depends on timing, so it must change no result."""
    return fc_helpers_at_hand()


cdef char *thread_scratch() noexcept nogil:
    """The `scratch_size` bytes that a task has asked for, for the thread that is running it."""
    return fc_scratch()


cdef bint must_stop() noexcept nogil:
    """A long kernel asks this now and then, and gives up if so."""
    return fc_must_stop()


cdef bint wait_for(const int64_t *counter, int64_t target) noexcept nogil:
    return fc_wait_for(counter, target)


cdef void count_to(int64_t *counter, int64_t value) noexcept nogil:
    fc_count_to(counter, value)


cdef Py_ssize_t allowed_team() noexcept nogil:
    """The team's size under OMP_THREAD_LIMIT, and under the count that `threadpool_limits` sets."""
    cdef Py_ssize_t team = min(team_size, omp_get_thread_limit(), fc_own_limit or LARGEST_TEAM)
    cdef Py_ssize_t openmp_count = omp_get_max_threads()
    if fc_oversubscribes:
        return min(thread_count, omp_get_thread_limit(), fc_own_limit or LARGEST_TEAM)
    # OMP_NUM_THREADS is only a default, which `set_num_threads` may exceed.
    if openmp_count == initial_openmp_count:
        return team
    return min(team, openmp_count)


cdef inline void count_threads(Py_ssize_t running) noexcept nogil:
    global most_threads_run
    if running > most_threads_run:
        most_threads_run = running


cdef void work_in_team(Run *run, Py_ssize_t thread, int64_t *callers_time) noexcept nogil:
    cdef uint64_t mode = fc_flush_denormals()
    cdef int64_t start = fc_now()
    fc_work_in_team(run, thread)
    if thread == 0:
        count_threads(min(run.threads, omp_get_num_threads()))
        callers_time[0] = fc_now() - start
    fc_set_float_mode(mode)


cdef bint run_in_team(Run *run) noexcept nogil:
    """False if the team is not to be had."""
    cdef int64_t start = fc_now()
    cdef int64_t callers_time[1]
    cdef uint64_t mode = fc_float_mode()
    # Always the whole team: libgomp ends the threads that a smaller team leaves out.
    cdef Py_ssize_t thread, team = allowed_team()
    run.threads = min(run.threads, team)
    if run.threads < 2 or not fc_take_team(start, team):
        return False
    fc_before_team(run)
    # A new worker inherits this mode for good, and other libraries may share the workers.
    fc_set_float_mode(mode & ~FC_FLUSH_BITS)
    for thread in prange(run.threads, num_threads=team, schedule="static"):
        work_in_team(run, thread, callers_time)
    fc_set_float_mode(mode)
    fc_after_team(run)
    fc_return_team(start, fc_now() - start - callers_time[0] + run.time_stalled)
    return True


cdef void execute(Run *run, bint is_brief) noexcept nogil:
    """Run the tasks on up to `run.threads` threads, with denormals flushed."""
    cdef uint64_t mode
    fc_open_run(run)
    if not is_brief:
        fc_enter()
    if run.threads < 2 or run.part_times or not run_in_team(run):
        run.threads = 1
        mode = fc_flush_denormals()
        fc_work_alone(run)
        fc_set_float_mode(mode)
    if not is_brief:
        fc_leave()


cdef extern from "Python.h":
    int check_signals "PyErr_CheckSignals"()


cdef int handle_signals() noexcept nogil:
    """What a handler raises stays the calling thread's pending exception."""
    with gil:
        return check_signals()


cdef void parallel_for(Piece function, void *job, Py_ssize_t pieces) noexcept nogil:
    """For a task, while it runs. Idle threads help with the pieces."""
    if pieces == 1:
        function(job, 0, 1)
    else:
        fc_share_out(function, job, pieces)
