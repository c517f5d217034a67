"""The one OpenMP loop that every kernel's work goes through.

A kernel splits its job into parts by the configured thread count alone. How many threads then run
those parts depends on the load, and changes no result.
"""

import os

from cython.parallel cimport prange
from libc.math cimport log2
from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport free, malloc

cdef extern from "float_mode.h" nogil:
    uint64_t FC_FLUSH_BITS
    uint64_t fc_float_mode()
    uint64_t fc_flush_denormals()
    void fc_set_float_mode(uint64_t mode)

cdef extern from "team.h" nogil:
    bint fc_oversubscribes
    int omp_get_num_procs()
    int omp_get_num_threads()
    int omp_get_proc_bind()
    int omp_get_num_places()
    int omp_get_place_num_procs(int place)
    void omp_get_place_proc_ids(int place, int *cpus)
    int omp_get_max_threads()
    int omp_get_thread_limit()
    int64_t fc_next_part(int64_t *untaken)
    int64_t fc_now()
    bint fc_take_team(int64_t now, int size)
    void fc_return_team(int64_t start, int64_t longest_share)
    void fc_prepare_for_forks()

cdef extern from "watch.h" nogil:
    ctypedef struct fc_watch:
        pass

    fc_watch *fc_watched
    void fc_start_watch(fc_watch *watch)
    bint fc_must_stop()

cdef extern from "crew.h" nogil:
    enum:
        LARGEST_TEAM "FC_LARGEST_TEAM"
    void fc_form_crews(Py_ssize_t leaders, Py_ssize_t threads)
    void fc_start_leading(Py_ssize_t thread)
    int64_t fc_stop_leading()
    bint fc_is_leading()
    Py_ssize_t fc_helper_count()
    void fc_share_out(Task task, void *job, Py_ssize_t parts)
    void fc_help(Py_ssize_t thread, Py_ssize_t leaders, Py_ssize_t threads)

MOST_THREADS = LARGEST_TEAM

cdef Py_ssize_t thread_count = 1, team_size = 1, most_threads_run = 1
# Waking the team costs a microsecond or two, and moving data to another core's cache more.
cdef double smallest_part = 5000

fc_prepare_for_forks()


def requested_count():
    """`OMP_NUM_THREADS`, or 0 if it is not a count."""
    text = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    return int(text) if text.isdecimal() else 0


# What OpenMP's own count is until somebody sets it.
cdef Py_ssize_t initial_openmp_count = min(requested_count(), LARGEST_TEAM)


def get_count():
    return thread_count


def set_count(Py_ssize_t count):
    global thread_count, team_size
    thread_count = max(1, min(count, LARGEST_TEAM))
    # More threads than cores would only wait for each other; the parts stay as they are.
    team_size = max(1, min(thread_count, omp_get_num_procs()))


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
    global smallest_part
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


def settings():
    """All that the division of a job depends on, besides the job."""
    return thread_count, smallest_part


def count_parts(double nanoseconds, Py_ssize_t most):
    return parts_for(nanoseconds, most)


cdef Py_ssize_t parts_for(double nanoseconds, Py_ssize_t most) noexcept nogil:
    """How many parts suit a job that takes one thread about this long."""
    cdef double parts = min(nanoseconds / smallest_part, <double>min(thread_count, most))
    return <Py_ssize_t>parts if parts >= 1 else 1


cdef Py_ssize_t helper_count() noexcept nogil:
    """How many threads now wait on this one. It depends on timing, so it must change no result."""
    return fc_helper_count()


cdef Py_ssize_t allowed_team() noexcept nogil:
    """The team's size under OMP_THREAD_LIMIT, and under the count that `threadpool_limits` sets."""
    cdef Py_ssize_t team = min(team_size, omp_get_thread_limit())
    cdef Py_ssize_t openmp_count = omp_get_max_threads()
    if fc_oversubscribes:
        return min(thread_count, omp_get_thread_limit())
    # OMP_NUM_THREADS is only a default, which `set_num_threads` may exceed.
    if openmp_count == initial_openmp_count:
        return team
    return min(team, openmp_count)


cdef struct Loop:
    Task task
    void *job
    Py_ssize_t parts, threads
    int64_t untaken
    bint offers_help
    fc_watch *watch


cdef int64_t run_thread(Loop *loop, Py_ssize_t thread) noexcept nogil:
    """Run a part, and then whichever are left; returns the time worked. A thread's first part is
    always the same one, so its data stays in that core's cache from call to call."""
    global fc_watched
    cdef int64_t start = fc_now(), worked = 0
    cdef uint64_t mode = fc_flush_denormals()
    cdef Py_ssize_t part = thread
    cdef fc_watch *outer = fc_watched
    fc_watched = loop.watch
    if part < loop.parts:
        if loop.offers_help:
            fc_start_leading(thread)
        while part < loop.parts:
            loop.task(loop.job, part, loop.parts)
            part = fc_next_part(&loop.untaken)
        worked = fc_now() - start - (fc_stop_leading() if loop.offers_help else 0)
    if loop.offers_help:
        fc_help(thread, min(loop.parts, loop.threads), loop.threads)
    fc_set_float_mode(mode)
    fc_watched = outer
    return worked


cdef inline void count_threads(Py_ssize_t running) noexcept nogil:
    global most_threads_run
    if running > most_threads_run:
        most_threads_run = running


# Not 0 in a rehearsal: the threads that the next loop has. Then the cost of a meeting of two, and
# the time that the threads would have saved so far, in nanoseconds.
cdef Py_ssize_t rehearsed_threads = 0
cdef double meeting_time, time_saved


def rehearse(function, double meeting):
    """Estimate the seconds that `function` would take if each thread had a core of its own.

    Its parts run here, one by one, and each is booked on the thread that would be free first. A
    loop on n threads costs `meeting * log2(n)` nanoseconds more. Nothing else may run meanwhile.
    """
    global rehearsed_threads, meeting_time, time_saved
    rehearsed_threads, meeting_time, time_saved = thread_count, meeting, 0
    cdef int64_t start = fc_now()
    try:
        function()
    finally:
        rehearsed_threads = 0
    return (fc_now() - start - time_saved) / 1e9


cdef inline double rehearsed_time() noexcept nogil:
    return fc_now() - time_saved


cdef void rehearse_loop(Loop *loop) noexcept nogil:
    global rehearsed_threads, time_saved
    cdef double busy[LARGEST_TEAM]
    cdef double start = rehearsed_time(), begun, longest = 0
    cdef Py_ssize_t part, i, idlest, available = rehearsed_threads
    cdef Py_ssize_t threads = min(loop.parts, available)
    rehearsed_threads = max(min(loop.threads, available) // loop.parts, 1)
    for part in range(loop.parts):
        idlest = part if part < threads else 0
        for i in range(threads if part >= threads else 0):
            idlest = i if busy[i] < busy[idlest] else idlest
        begun = rehearsed_time()
        loop.task(loop.job, part, loop.parts)
        busy[idlest] = (busy[idlest] if part >= threads else 0) + rehearsed_time() - begun
        longest = max(longest, busy[idlest])
    rehearsed_threads = available
    time_saved += rehearsed_time() - start - longest - meeting_time * log2(threads)


cdef void run_loop(Loop *loop) noexcept nogil:
    cdef int64_t worked[LARGEST_TEAM]
    cdef int64_t start = fc_now(), longest = 0
    cdef uint64_t mode
    # Always the whole team: libgomp ends the threads that a smaller team leaves out.
    cdef Py_ssize_t thread, team = allowed_team()
    if rehearsed_threads:
        rehearse_loop(loop)
        return
    loop.threads = min(loop.threads, team)
    if loop.threads < 2 or not fc_take_team(start, team):
        loop.untaken, loop.offers_help = 1, False
        run_thread(loop, 0)
        return
    loop.untaken = loop.threads
    if loop.offers_help:
        fc_form_crews(min(loop.parts, loop.threads), loop.threads)
    # A new worker inherits this mode for good, and other libraries may share the workers.
    mode = fc_float_mode()
    fc_set_float_mode(mode & ~FC_FLUSH_BITS)
    for thread in prange(loop.threads, num_threads=team, schedule="static"):
        if thread == 0:
            count_threads(min(loop.threads, omp_get_num_threads()))
        worked[thread] = run_thread(loop, thread)
    fc_set_float_mode(mode)
    for thread in range(loop.threads):
        longest = max(longest, worked[thread])
    fc_return_team(start, longest)


cdef void parallel_for(Task task, void *job, Py_ssize_t parts) noexcept nogil:
    cdef Loop loop
    if parts == 1:
        task(job, 0, 1)
    elif fc_is_leading():
        fc_share_out(task, job, parts)
    else:
        # A caller that offers help handles signals meanwhile. In OpenMP's barrier it could not.
        loop = Loop(task, job, parts, parts, 0, fc_watched != NULL, fc_watched)
        run_loop(&loop)


cdef void parallel_for_with_help(
    Task task, void *job, Py_ssize_t parts, Py_ssize_t threads
) noexcept nogil:
    """Threads that have no part left share the `parallel_for`s of those that have."""
    cdef Loop loop = Loop(task, job, parts, max(parts, threads), 0, True, fc_watched)
    if loop.threads == 1:
        task(job, 0, 1)
    else:
        run_loop(&loop)


cdef int interruptible_for(Task task, void *job, Py_ssize_t parts, double nanoseconds) except -1:
    """`parallel_for` without the GIL, for a job of about this length that may be left half done.

    Raises what a signal's handler has raised meanwhile. Its tasks learn of that from `must_stop`.
    """
    global fc_watched
    cdef fc_watch watch
    cdef bint has_stopped
    if nanoseconds > 1e6:
        fc_start_watch(&watch)
    with nogil:
        parallel_for(task, job, parts)
        has_stopped = fc_must_stop()
    fc_watched = NULL
    return -1 if has_stopped else 0


cdef bint must_stop() noexcept nogil:
    """Whether an `interruptible_for` was interrupted. It may read the clock."""
    return fc_must_stop()
