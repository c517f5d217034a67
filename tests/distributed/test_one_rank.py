"""fluidc.distributed without a launcher."""

import math
import os
import subprocess
import sys

import pytest

import fluidc as fluid
from fluidc import distributed, layers
from fluidc._kernels import cores
from fluidc.distributed.joined_loss import joined_loss
from fluidc.errors import UnsupportedError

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
        patch.setattr(cores, "cgroup_quota", lambda: quota)
        cores.share_with(processes, 0)
        assert cores.usable_cores() == expected
    cores.follow_environment()


def joins_in(loss):
    """For each join, the axes that its weight counts; None for a plain sum."""
    joined_loss(loss, ())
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
        (lambda x: layers.mean(layers.reduce_sum(x, dim=1)), [[]]),
    ],
)
def test_the_reduction_over_the_batch_axis_decides(shape, build, expected):
    assert joins_in(build(fluid.data("x", shape))) == expected


def test_a_deep_model_of_known_shapes_is_analysed():
    x = fluid.data("x", [4, 5])
    for _ in range(1200):
        x = layers.tanh(x)
    assert joins_in(layers.mean(x)) == [[]]


def after_a_time_major_loop(x):
    steps = fluid.data("steps", [-1, -1, 2])
    outputs, _ = layers.rnn(layers.GRUCell(2), steps, time_major=True)
    return layers.mean(layers.reduce_sum(outputs, dim=0))


@pytest.mark.parametrize(
    "build",
    [
        layers.reduce_max,
        lambda x: layers.reduce_sum(x) / fluid.data("count", [1]),
        lambda x: layers.reduce_sum(layers.square(layers.reduce_mean(x, dim=0))),
        after_a_time_major_loop,
    ],
)
def test_a_loss_that_cannot_be_read_is_refused(build):
    with pytest.raises(UnsupportedError, match="weight=w"):
        joined_loss(build(fluid.data("x", [-1, -1])), ())


def test_gradients_that_were_not_reduced_are_refused():
    pairs = fluid.append_backward(layers.mean(layers.fc(fluid.data("x", [-1, 2]), 1)))
    with pytest.raises(ValueError, match="backward"):
        distributed.DistributedOptimizer(fluid.optimizer.SGD(0.1)).apply_gradients(pairs)


def test_shard_refuses_a_reader_of_samples():
    with pytest.raises(TypeError, match="lists of samples"):
        next(distributed.shard(lambda: [([1, 2], 0)])())
