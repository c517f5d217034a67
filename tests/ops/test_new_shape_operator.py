"""A shape operator takes one declaration and its builder. All else follows from those."""

import numpy as np
import pytest
from onnx_support import compare
from support import Given, check_gradients

import fluidc as fluid
from fluidc import layers
from fluidc.fluid_api.distributed.joined_loss import UnreadableLoss, read_loss
from fluidc.fluid_api.layers.builder import emit
from fluidc.graph_compiler.ops import OPERATORS
from fluidc.graph_compiler.ops.algebra.moves import concatenate, part
from fluidc.graph_compiler.ops.algebra.rearrangements import rearrangement


@pytest.fixture(autouse=True)
def declaration():
    @rearrangement("odd_first", lod="X")
    def _(x, *, axis: int):
        half = x.shape[axis] // 2
        return concatenate([part(x, axis, 1, half, 2), part(x, axis, 0, half, 2)], axis)

    yield
    del OPERATORS["odd_first"]


def odd_first(x, axis):
    return emit("odd_first", {"X": x}, axis=axis)


class Cell(layers.RNNCell):
    state_shape = (4,)

    def call(self, x, state):
        new = layers.tanh(x + odd_first(state, 1) * 0.5)
        return new, new


def model(given):
    x = given.floats(2, 6, 4)
    values, state, steps = np.array(given.feed[x.name]), np.zeros((2, 4)), []
    for time in range(6):
        state = np.tanh(values[:, time] + state[:, [1, 3, 0, 2]] * 0.5)
        steps.append(state[:, [1, 3, 0, 2]])
    return x, odd_first(layers.rnn(Cell(), x)[0], 2), np.stack(steps, 1)


def test_it_compiles_in_a_cell_and_has_a_gradient():
    _, out, expected = model(given := Given())
    assert out.shape == (-1, 6, 4)
    np.testing.assert_allclose(given.run(out)[0], expected)
    report = fluid.Executor().explain(None, given.feed, [out])
    assert ": compiled" in report and "In Python: nothing" in report
    check_gradients(given, out)


def test_it_streams_unless_it_moves_time():
    x, out, expected = model(given := Given())
    stream, values = fluid.Stream(x.block.program, out), np.array(given.feed[x.name])
    frames = [stream.step({x.name: values[:, time]})[0] for time in range(6)]
    np.testing.assert_allclose(np.stack(frames, 1), expected)
    with pytest.raises(ValueError, match="odd_first: it works across time"):
        fluid.Stream(x.block.program, odd_first(out, 1))


def test_ranks_can_share_it_unless_it_moves_the_batch():
    _, out, _ = model(Given())
    assert read_loss(layers.mean(odd_first(out, 1))).only_term().how == "mean"
    with pytest.raises(UnreadableLoss, match="odd_first"):
        read_loss(layers.mean(odd_first(out, 0)))


def test_it_is_exported(tmp_path):
    x, out, _ = model(given := Given("float32"))
    fluid.io.save_inference_model(tmp_path / "model", [x.name], [out], fluid.Executor())
    compare(tmp_path / "model", given.feed, tmp_path / "model.onnx")
