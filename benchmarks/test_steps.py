"""Whole steps, from the feed to the fetch."""

import fluid_models
import numpy as np
import pytest
from workloads import WORKLOADS, flops

import fluidc as fluid
from fluidc import layers

# Real tokens grow tenfold from the first to the next two. The last has as many as the second.
RAGGED = {
    "400 x 10": [10] * 400,
    "4000 x 10": [10] * 4000,
    "400 x 100": [100] * 400,
    "3600 x 10 and one of 4000": [10] * 3600 + [4000],
}


@pytest.mark.benchmark(group="steps")
@pytest.mark.parametrize("name", WORKLOADS)
def test_workload(measure, name):
    step = fluid_models.fluidc(WORKLOADS[name], fluid.get_num_threads())
    assert np.isfinite(measure(step, flops(WORKLOADS[name]))).all()


def training_step(loss, optimizer, feed):
    optimizer.minimize(loss)
    exe = fluid.Executor()
    exe.run(fluid.default_startup_program())
    return lambda: exe.run(feed=feed, fetch_list=[loss])[0]


def ragged_step(lengths):
    x = fluid.data("x", [-1, 64], lod_level=1)
    hidden = layers.dynamic_gru(layers.fc(layers.sequence_conv(x, 64), 3 * 64), 64)
    weights = layers.sequence_softmax(layers.fc(hidden, 1))
    loss = layers.mean(layers.sequence_pool(hidden * weights, "sum"))
    rows = np.random.default_rng(0).random((sum(lengths), 64), "float32")
    feed = {"x": fluid.create_lod_tensor(rows, [lengths], fluid.CPUPlace())}
    return training_step(loss, fluid.optimizer.Adam(), feed)


@pytest.mark.benchmark(group="linear in tokens")
@pytest.mark.parametrize("name", RAGGED)
def test_ragged_batch(measure, name):
    assert np.isfinite(measure(ragged_step(RAGGED[name])))


@pytest.mark.benchmark(group="sparse updates")
@pytest.mark.parametrize("rows", [10_000, 1_000_000])
@pytest.mark.parametrize("name", ["SGD", "Adagrad", "Adam"])
def test_sparse_step(measure, name, rows):
    words = fluid.embedding(fluid.data("ids", [-1], "int64"), [rows, 32], is_sparse=True)
    optimizer = getattr(fluid.optimizer, name)(
        0.1, **({"lazy_mode": True} if name == "Adam" else {})
    )
    feed = {"ids": np.random.default_rng(0).integers(0, rows, 1000)}
    assert np.isfinite(measure(training_step(layers.mean(layers.fc(words, 8)), optimizer, feed)))


@pytest.mark.benchmark(group="sparse updates")
@pytest.mark.parametrize("rows", [10_000, 1_000_000])
@pytest.mark.parametrize("clipped", [False, True], ids=["plain", "clipped"])
@pytest.mark.parametrize("name", ["SGD", "Adagrad", "Adam"])
def test_dense_table_read_three_times(measure, name, clipped, rows):
    rng = np.random.default_rng(0)
    feed = {ids: rng.integers(0, rows, 1000) for ids in ("before", "word", "after")}
    words = [
        fluid.embedding(fluid.data(ids, [-1], "int64"), [rows, 32], param_attr="table")
        for ids in feed
    ]
    clip = fluid.clip.GradientClipByGlobalNorm(0.01) if clipped else None
    optimizer = getattr(fluid.optimizer, name)(0.1, grad_clip=clip)
    loss = layers.mean(layers.fc(layers.concat(words, 1), 8))
    assert np.isfinite(measure(training_step(loss, optimizer, feed)))
