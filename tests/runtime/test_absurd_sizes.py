"""Sizes whose products wrap around 64 bits are refused. A broadcast array has them at no cost."""

import numpy as np
import pytest

import fluidc as fluid
from fluidc import layers


def broadcast(*shape):
    return np.broadcast_to(np.float32(1), shape)


def assert_refused(feed, fetch, match="too large"):
    executor = fluid.Executor()
    executor.run(fluid.default_startup_program())
    with pytest.raises(fluid.core.EnforceNotMet, match=f"(?s){match}.*test_absurd_sizes"):
        executor.run(feed=feed, fetch_list=[fetch], return_numpy=False)


def sequences(array, offsets):
    tensor = fluid.LoDTensor.wrapping(array, ())
    tensor.set_lod([offsets])
    return tensor


# 24 bytes for each of these steps wrap around to a few hundred.
STEPS = 2**61 // 3 + 9


def test_the_steps_of_a_padded_loop():
    _, state = layers.rnn(layers.GRUCell(8), fluid.data("x", [-1, -1, 1]))
    assert_refused({"x": broadcast(1, STEPS, 1)}, state)


def test_the_steps_of_a_sequence():
    x, rnn = fluid.data("x", [-1, 1], lod_level=1), layers.DynamicRNN()
    with rnn.block():
        rnn.output(layers.tanh(rnn.step_input(x)))
    assert_refused({"x": sequences(broadcast(STEPS, 1), [0, STEPS])}, rnn())


def summed_over_pairs(copies):
    """Inside a loop, each row has `copies` times the square of its input's width."""

    class Cell(layers.RNNCell):
        def call(self, x, state):
            pairs = layers.unsqueeze(x, [2]) * layers.unsqueeze(x, [1])
            total = layers.reduce_sum(layers.tanh(layers.expand(pairs, [1, copies, 1])), [1, 2])
            return state, state + layers.unsqueeze(total, [1])

    return layers.rnn(Cell(), fluid.data("x", [-1, -1, -1]), fluid.data("first", [-1, 1]))[1]


@pytest.mark.parametrize(("width", "copies"), [(2**32, 1), (2**20, 2**24), (2**20, 2**22)])
def test_the_width_of_a_compiled_row(width, copies):
    feed = {"x": broadcast(1, 1, width), "first": broadcast(1, 1)}
    assert_refused(feed, summed_over_pairs(copies))


def test_the_scratch_for_many_wide_rows():
    class Cell(layers.RNNCell):
        def call(self, x, state):
            wide = layers.tanh(layers.expand(layers.expand(state, [1, 2**24]), [1, 2**24]))
            return state, state + layers.fc(x, 1) * layers.reduce_sum(wide, 1, keep_dim=True)

    _, state = layers.rnn(Cell(), fluid.data("x", [-1, -1, 1]), fluid.data("first", [-1, 64]))
    assert_refused({"x": broadcast(256, 2, 1), "first": broadcast(256, 64)}, state)


def test_the_beams_of_a_batch():
    tiled = layers.BeamSearchDecoder.tile_beam_merge_with_batch(fluid.data("x", [-1, 1]), 2**62)
    assert_refused({"x": np.ones((4, 1), "float32")}, tiled, "too big")


def test_the_copies_of_a_sequence():
    x, y = (fluid.data(name, [-1, 1], lod_level=1) for name in "xy")
    feed = {
        "x": sequences(broadcast(2**60, 1), [0, 2**60]),
        "y": sequences(broadcast(16, 1), [0, 16]),
    }
    assert_refused(feed, layers.sequence_expand(x, y), "too large")
