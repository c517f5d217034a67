"""What Linux says of the CPUs: which share a core, and how much of their time a cgroup allows.

`joblib.cpu_count` reads only the root cgroup, which misses the quota of a systemd unit or a batch
job, and counts 1 once OpenMP has pinned the calling thread.
"""

import functools
import math
import re
from pathlib import Path


@functools.cache
def core_of(cpu: int, root: Path = Path("/")) -> int:
    """The lowest number among the hardware threads of this CPU's core; if unknown, its own."""
    siblings = _words(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
    first = re.match(r"\d+", "".join(siblings))
    return int(first[0]) if first else cpu


def cgroup_quota(root: Path = Path("/")) -> float:
    """The tightest CPU quota, in cores, of this process's cgroup and those above it."""
    quota, mounts = math.inf, root / "sys/fs/cgroup"
    for line in _words(root / "proc/self/cgroup"):
        controllers, _, group = line.partition(":")[2].partition(":")
        if not controllers:
            mount, files = mounts, ["cpu.max"]  # version 2
        elif "cpu" in controllers.split(","):
            mount = mounts / controllers if (mounts / controllers).is_dir() else mounts / "cpu"
            files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        own = Path(group.lstrip("/"))
        # In a container the group may be mounted as the root, which `parents` includes.
        for folder in (own, *own.parents):
            numbers = [word for name in files for word in _words(mount / folder / name)]
            if len(numbers) == 2 and all(n.isdecimal() and int(n) for n in numbers):
                quota = min(quota, int(numbers[0]) / int(numbers[1]))
    return quota


def _words(path: Path) -> list[str]:
    try:
        return path.read_text(errors="replace").split()
    except OSError:
        return []
