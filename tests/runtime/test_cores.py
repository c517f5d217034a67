"""The default number of threads."""

import functools
import math
import os

import pytest
from serving import linux_only, run_python

import fluidc as fluid
from fluidc._kernels import cores, host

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
    assert host.cgroup_quota(tmp_path) == expected


@pytest.mark.parametrize(
    ("allowed", "quota", "requested", "expected"),
    [(64, math.inf, "", 64), (64, 2.5, "", 2), (64, 0.1, "", 1), (3, 8, "x", 3), (2, 1, "6,2", 6)],
)
def test_the_default_count(monkeypatch, allowed, quota, requested, expected):
    monkeypatch.setattr(cores, "allowed_cores", lambda: set(range(allowed)))
    monkeypatch.setattr(host, "cgroup_quota", lambda: quota)
    monkeypatch.setenv("OMP_NUM_THREADS", requested)
    assert cores.default_thread_count() == expected


@pytest.mark.parametrize(
    ("siblings", "allowed", "expected"),
    [
        (["0,2", "1,3", "0,2", "1,3"], {0, 1, 2, 3}, 2),
        (["0-1", "0-1", "2-3", "2-3"], {0, 1}, 1),
        (["0-1", "0-1", "2-3", "2-3"], {1, 3}, 2),
        (["0-1", "0-1", "2", "3"], {0, 1, 2, 3}, 3),
        ([], {0, 1, 2, 3}, 4),
    ],
)
def test_hardware_threads_of_a_core_count_once(monkeypatch, tmp_path, siblings, allowed, expected):
    for cpu, text in enumerate(siblings):
        folder = tmp_path / f"sys/devices/system/cpu/cpu{cpu}/topology"
        folder.mkdir(parents=True)
        (folder / "thread_siblings_list").write_text(text + "\n")
    monkeypatch.setattr(host, "core_of", functools.partial(host.core_of, root=tmp_path))
    monkeypatch.setattr(host, "cgroup_quota", lambda: math.inf)
    monkeypatch.setattr(cores, "allowed_cpus", lambda: allowed)
    assert cores.usable_cores() == expected


@linux_only
@pytest.mark.parametrize("binding", [{"OMP_PROC_BIND": "true"}, {"OMP_PLACES": "cores"}])
def test_openmps_binding_takes_no_cores_from_a_process_or_a_lone_rank(binding):
    source = """
        from fluidc._kernels import cores
        print(cores.get_num_threads())
        cores.share_with([cores.allowed_cores()], 0)
        print(cores.get_num_threads())
    """
    printed = run_python(source, OMP_NUM_THREADS="", **binding)
    assert printed.split() == [str(cores.usable_cores())] * 2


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
