"""How many threads to use."""

import math
import os
from pathlib import Path

from fluidc._kernels import threads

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
    requested = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    return int(requested) if requested.isdecimal() and int(requested) > 0 else usable_cores()


def usable_cores() -> int:
    """The cores that CPU affinity and any cgroup quota leave to this process."""
    cores = threads.cores_before_binding() or len(allowed_cores())
    return max(1, int(min(cores, cgroup_quota(), _share)))


def allowed_cores() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def share_with(processes: list[set[int]], own: int) -> None:
    """Default to a fair part of the cores, given those that each process on the host may use."""
    global _share
    part = sum(1 / sum(core in other for other in processes) for core in processes[own])
    _share = min(round(part, 6), cgroup_quota() / len(processes))
    follow_environment()


def cgroup_quota(root: Path = Path("/")) -> float:
    """The tightest CPU quota, in cores, of this process's cgroup and those above it."""
    quota, mounts = math.inf, root / "sys/fs/cgroup"
    for line in _read(root / "proc/self/cgroup"):
        controllers, _, group = line.partition(":")[2].partition(":")
        if controllers and "cpu" not in controllers.split(","):
            continue
        relative, mount = Path(group.lstrip("/")), mounts / controllers
        if not mount.is_dir():
            mount = mounts / "cpu"
        # In a container the group may be mounted as the root, which `parents` includes.
        for folder in (mount / part for part in (relative, *relative.parents)):
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            numbers = [word for name in files for word in _read(folder / name)]
            if len(numbers) == 2 and all(n.isdecimal() and int(n) for n in numbers):
                quota = min(quota, int(numbers[0]) / int(numbers[1]))
    return quota


def _read(path: Path) -> list[str]:
    try:
        return path.read_text(errors="replace").split()
    except OSError:
        return []


follow_environment()
