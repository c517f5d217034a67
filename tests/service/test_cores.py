"""The default number of threads."""

import math
import os

import pytest
from serving import linux_only, run_python

import fluidc as fluid
from fluidc._kernels import cores

V1 = "5:memory:/other\n4:cpu,cpuacct:/pod/job\n3:cpuset:/\n"


def v1_quota(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": f"{quota}\n", f"{folder}/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/\n", {"cpu.max": "250000 100000\n"}, 2.5),
        ("0::/\n", {"cpu.max": "max 100000\n"}, math.inf),
        ("0::/a/b\n", {"a/cpu.max": "100000 50000\n", "a/b/cpu.max": "400000 100000\n"}, 2),
        ("0::/a/b\n", {"a/b/cpu.max": "50000 100000\n", "a/c/cpu.max": "1000 100000\n"}, 0.5),
        ("0::/seen/from/the/host\n", {"cpu.max": "300000 100000\n"}, 3),
        ("0::/\n", {"cpu.max": "100000 0\n"}, math.inf),
        ("", {}, math.inf),
        (V1, v1_quota("cpu,cpuacct/pod/job", 150000), 1.5),
        (V1, v1_quota("cpu,cpuacct/pod/job", -1) | v1_quota("cpu,cpuacct/pod", 200000), 2),
        (V1, v1_quota("cpu,cpuacct", 400000), 4),
        (V1, v1_quota("cpu,cpuacct", -1), math.inf),
        ("2:cpuacct,cpu:/docker/1\n", v1_quota("cpu", 200000), 2),
    ],
)
def test_cgroup_quotas(tmp_path, membership, files, expected):
    in_place = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": membership, **in_place}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cores.cgroup_quota(tmp_path) == expected


@pytest.mark.parametrize(
    ("allowed", "quota", "requested", "expected"),
    [(64, math.inf, "", 64), (64, 2.5, "", 2), (64, 0.1, "", 1), (3, 8, "x", 3), (2, 1, "6,2", 6)],
)
def test_the_default_count(monkeypatch, allowed, quota, requested, expected):
    monkeypatch.setattr(cores, "allowed_cores", lambda: set(range(allowed)))
    monkeypatch.setattr(cores, "cgroup_quota", lambda: quota)
    monkeypatch.setenv("OMP_NUM_THREADS", requested)
    assert cores.default_thread_count() == expected


@linux_only
def test_a_pinned_process_starts_no_worker():
    source = f"""
        import os
        os.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}])
        from serving import Model, batch, fluid, status
        before = status("Threads")
        Model(128).infer(batch(64, 50))
        print(status("Threads") - before, fluid.get_num_threads())
    """
    assert run_python(source, OMP_NUM_THREADS="").split() == ["0", "1"]


@pytest.mark.parametrize("count", [0, -1, 1.5, "2", 10**6])
def test_a_bad_count_is_refused(count):
    with pytest.raises(ValueError, match="thread count"):
        fluid.set_num_threads(count)
