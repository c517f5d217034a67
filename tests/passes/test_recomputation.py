"""Checkpoints trade time for memory, and change no result."""

import tracemalloc

import numpy as np
import pytest
from support import Given, flags

import fluidc as fluid
from fluidc import layers


def test_gradients_stay_the_same_through_loops_maps_and_dropout():
    given, checkpoints = Given(), []
    h = given.floats(3, 5, 4)
    for _ in range(3):
        context = layers.tanh(layers.reduce_mean(h, 1))
        h = layers.rnn(layers.GRUCell(4, dtype="float64"), h, context)[0]
        h = layers.layer_norm(layers.dropout(layers.elu(h * h), 0.3) + h, begin_norm_axis=2)
        checkpoints.append(h := layers.fc(h, 4, 2, act="tanh"))
    pairs = fluid.append_backward(layers.mean(layers.sin(h)), checkpoints=checkpoints[:2])
    fetches = [gradient for _, gradient in pairs]
    fluid.default_main_program().random_seed = 5
    assert "recompute: " in fluid.Executor().explain(None, given.feed, fetches)
    found = given.run(*fetches)
    fluid.global_scope().random_step = 0
    with flags(disable_passes="recompute"):
        np.testing.assert_equal(found, given.run(*fetches))


def test_only_the_checkpoints_and_one_stretch_are_kept():
    given = Given("float32")
    h, checkpoints = given.floats(4096, 32), []
    for layer in range(36):
        h = layers.fc(h, 32, act="tanh")
        if layer % 6 == 5:
            checkpoints.append(h.name)
    optimizer = fluid.optimizer.RecomputeOptimizer(fluid.optimizer.SGD(0.1))
    optimizer._set_checkpoints(checkpoints)
    optimizer.minimize(loss := layers.mean(h))
    given.run(loss)
    tracemalloc.start()
    try:
        given.run(loss)
        assert tracemalloc.get_traced_memory()[1] < 22 * 4096 * 32 * 4
    finally:
        tracemalloc.stop()


def test_a_checkpoint_must_be_a_variable_of_the_program():
    loss = layers.mean(layers.fc(fluid.data("x", [-1, 2]), 2))
    with pytest.raises(ValueError, match="missing"):
        fluid.append_backward(loss, checkpoints=["missing"])
