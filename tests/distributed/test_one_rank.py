"""fluidc.distributed without a launcher."""

import math
import os
import subprocess
import sys

import pytest

import fluidc as fluid
from fluidc import distributed, layers
from fluidc._kernels import cores, host
from fluidc.errors import UnsupportedError
from fluidc.fluid_api.distributed.joined_loss import join_ranks, joined_loss, read_loss
from fluidc.runtime.mpi import launcher

WITHOUT_MPI = """
import sys
sys.modules["mpi4py"] = None
from fluidc import distributed as d
d.barrier()
print(d.rank(), d.world_size(), d.is_primary(), d.all_sum(3), d.any_rank(0), d.broadcast("x"))
"""


def python(source, **variables):
    command = [sys.executable, "-c", source]
    return subprocess.run(command, env={**os.environ, **variables}, capture_output=True, text=True)


def test_one_rank_needs_no_mpi():
    assert python(WITHOUT_MPI).stdout == "0 1 True 3 False x\n"


def test_under_a_launcher_the_error_says_what_to_install():
    assert "pip install mpi4py mpich" in python(WITHOUT_MPI, PMI_SIZE="2").stderr


# An MPI library that does not understand the launcher, and so makes each process a job of its own.
WITH_ANOTHER_MPI = """
import sys
from types import SimpleNamespace

MPI = SimpleNamespace(COMM_WORLD=SimpleNamespace(size=1), Is_initialized=lambda: False)
sys.modules["mpi4py"] = SimpleNamespace(MPI=MPI, rc=SimpleNamespace())
from fluidc import distributed
print(distributed.world_size())
"""


@pytest.mark.parametrize(
    "variables",
    [
        {"PMI_SIZE": "2"},
        {"MPI_LOCALNRANKS": "2", "PMI_ID": "0"},
        {"PMI_ID": "1", "MPI_LOCALNRANKS": "1"},
        {"PMIX_RANK": "1"},
        {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "0"},
        {"SLURM_STEP_NUM_TASKS": "2", "PMIX_RANK": "0"},
        {"SLURM_PROCID": "1"},
        {"PADDLE_TRAINERS_NUM": "2"},
    ],
    ids=str,
)
def test_one_of_several_processes_never_trains_alone(variables):
    name, value = next(iter(variables.items()))
    finished = python(WITH_ANOTHER_MPI, **variables)
    assert finished.returncode == 1
    assert f"{name}={value} says that a launcher started several ranks" in finished.stderr


@pytest.mark.parametrize(
    "variables",
    [
        {"SLURM_NTASKS": "4", "SLURM_PROCID": "0"},  # a batch script
        {"SLURM_STEP_NUM_TASKS": "1", "SLURM_PROCID": "0"},
        {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "3", "PMI_SIZE": "1"},
    ],
    ids=str,
)
def test_a_process_that_is_meant_to_be_alone_needs_no_mpi(variables):
    assert python(WITHOUT_MPI, **variables).stdout == "0 1 True 3 False x\n"


@pytest.mark.parametrize("option", ["", "-m"])
@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ("raise ValueError", True),
        ("raise KeyboardInterrupt", True),
        ("sys.last_value = ValueError()", False),
        ("import code; code.InteractiveInterpreter().runsource('1 / 0')", False),
    ],
)
def test_only_an_uncaught_exception_is_a_crash(tmp_path, option, ending, expected):
    (tmp_path / "script.py").write_text(
        f"import atexit, sys; sys.path.append({os.path.dirname(launcher.__file__)!r})\n"
        "from launcher import has_crashed\n"
        "atexit.register(lambda: print(has_crashed()))\n" + ending
    )
    command = [sys.executable, *([option, "script"] if option else ["script.py"])]
    finished = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert finished.stdout == f"{expected}\n"


def test_importing_does_not_start_mpi():
    source = "import sys, fluidc.distributed; print('mpi4py' in sys.modules)"
    assert python(source, PMI_SIZE="2").stdout == "False\n"


@pytest.mark.parametrize(
    ("processes", "quota", "expected"),
    [
        ([set(range(12))] * 3, math.inf, 4),
        ([set(range(6)), set(range(6, 12))], math.inf, 6),
        ([set(range(6))] * 2 + [set(range(6, 12))] * 2, math.inf, 3),
        ([set(range(12))] * 2, 4, 2),
        ([{0}] * 3, math.inf, 1),
    ],
)
def test_ranks_on_one_host_share_its_cores(monkeypatch, processes, quota, expected):
    with monkeypatch.context() as patch:
        patch.setattr(cores, "_share", math.inf)
        patch.setattr(cores, "allowed_cores", lambda: processes[0])
        patch.setattr(host, "cgroup_quota", lambda: quota)
        cores.share_with(processes, 0)
        assert cores.usable_cores() == expected
    cores.follow_environment()


def joins_in(loss):
    """For each join, the axes that its weight counts; None for a plain sum."""
    joined_loss(read_loss(loss), join_ranks)
    ops = fluid.default_main_program().global_block().ops
    counted = {op.output("Out")[0]: op.attr("axes") for op in ops if op.type == "count_of"}
    return [counted.get("".join(op.input("Weight"))) for op in ops if op.type == "join_ranks"]


@pytest.mark.parametrize("shape", [[-1, -1], [-1, 5], [4, 5]])
@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda x: layers.reduce_sum(layers.reduce_mean(x, dim=0)), [[0]]),
        (lambda x: layers.reduce_sum(layers.reduce_mean(x, dim=1)), [None]),
        (lambda x: layers.mean(layers.reduce_sum(x, dim=0)), [None]),
        (lambda x: layers.mean(layers.reduce_sum(x, dim=1)), [[0]]),
    ],
)
def test_the_reduction_over_the_batch_axis_decides(shape, build, expected):
    assert joins_in(build(fluid.data("x", shape))) == expected


def test_a_deep_model_of_known_shapes_is_analysed():
    x = fluid.data("x", [4, 5])
    for _ in range(1200):
        x = layers.tanh(x)
    assert joins_in(layers.mean(x)) == [[0, 1]]


def test_a_time_major_loop_shows_which_axis_is_the_batch():
    steps = fluid.data("steps", [-1, -1, 2])
    outputs, _ = layers.rnn(layers.GRUCell(2), steps, time_major=True)
    assert joins_in(layers.reduce_sum(layers.reduce_mean(outputs, dim=1))) == [[1]]


@pytest.mark.parametrize(
    "build",
    [
        layers.reduce_max,
        lambda x: layers.reduce_sum(x) / fluid.data("count", [1]),
        lambda x: layers.reduce_sum(layers.square(layers.reduce_mean(x, dim=0))),
        lambda x: layers.mean(layers.square(x - layers.mean(x))),
        lambda x: layers.reduce_sum(x / layers.shape(x)[0].astype("float32")),
    ],
)
def test_a_loss_that_cannot_be_read_is_refused(build):
    with pytest.raises(UnsupportedError, match=r"whole batch|over the batch"):
        joins_in(build(fluid.data("x", [-1, -1])))


def test_gradients_that_were_not_reduced_are_refused():
    pairs = fluid.append_backward(layers.mean(layers.fc(fluid.data("x", [-1, 2]), 1)))
    with pytest.raises(ValueError, match="backward"):
        distributed.DistributedOptimizer(fluid.optimizer.SGD(0.1)).apply_gradients(pairs)


def test_shard_refuses_a_reader_of_samples():
    with pytest.raises(TypeError, match="lists of samples"):
        next(distributed.shard(lambda: [([1, 2], 0)])())
