"""How many threads to use."""

import math
import os

from fluidc._kernels import host, threads

_is_chosen = False
# The most cores that fall to this process, when others of its job run on the same host.
_share = math.inf


def set_num_threads(count: int | None) -> None:
    """Use `count` threads in every later run; None goes back to the default."""
    global _is_chosen
    if count is not None and not (
        hasattr(count, "__index__") and 0 < count <= threads.MOST_THREADS
    ):
        raise ValueError(f"the thread count must be 1 to {threads.MOST_THREADS}, but is {count!r}")
    _is_chosen = count is not None
    threads.set_count(default_thread_count() if count is None else count)


def get_num_threads() -> int:
    """The number of threads that a large enough operator is split over."""
    follow_environment()
    return threads.get_count()


def follow_environment() -> None:
    if not _is_chosen:
        threads.set_count(default_thread_count())


def default_thread_count() -> int:
    """`OMP_NUM_THREADS`, or else every usable core."""
    return threads.requested_count() or usable_cores()


def usable_cores() -> int:
    """The physical cores that CPU affinity and any cgroup quota leave to this process."""
    return max(1, int(min(len(allowed_cores()), host.cgroup_quota(), _share)))


def allowed_cores() -> set[int]:
    """Physical cores: two hardware threads share one core's vector units, which one can fill."""
    return {host.core_of(cpu) for cpu in allowed_cpus()}


def allowed_cpus() -> set[int]:
    # With OMP_PROC_BIND, this thread's affinity is only the first of OpenMP's places.
    if cpus := threads.cpus_before_binding():
        return cpus
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def share_with(processes: list[set[int]], own: int) -> None:
    """Default to a fair part of the cores, given those that each process on the host may use."""
    global _share
    part = sum(1 / sum(core in other for other in processes) for core in processes[own])
    _share = min(round(part, 6), host.cgroup_quota() / len(processes))
    follow_environment()


follow_environment()
