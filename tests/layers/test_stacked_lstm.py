"""`layers.lstm` against cuDNN's documented equations, since Paddle cannot run it on a CPU."""

from pathlib import Path

import numpy as np
import pytest
from support import Given, tensor_named

import fluidc as fluid
from fluidc import layers


def reference(x, first_h, first_c, weight, directions):
    count, _, size = first_h.shape
    biases = weight[-8 * size * count :].reshape(count, 2, 4 * size).sum(1)
    position, last_h, last_c = 0, [], []
    for layer in range(count // directions):
        outputs = np.zeros((len(x), x.shape[1], directions, size))
        for direction in range(directions):
            matrices = []
            for width in (x.shape[2], size):
                matrices.append(weight[position : position + 4 * size * width].reshape(-1, width))
                position += 4 * size * width
            own = layer * directions + direction
            h, c = first_h[own], first_c[own]
            for step in range(len(x))[:: -1 if direction else 1]:
                gates = x[step] @ matrices[0].T + h @ matrices[1].T + biases[own]
                admit, keep, _, show = np.hsplit(1 / (1 + np.exp(-gates)), 4)
                c = keep * c + admit * np.tanh(np.hsplit(gates, 4)[2])
                outputs[step, :, direction] = h = show * np.tanh(c)
            last_h.append(h)
            last_c.append(c)
        x = outputs.reshape(*x.shape[:2], -1)
    return x, np.array(last_h), np.array(last_c)


@pytest.mark.parametrize(("depth", "directions"), [(1, 1), (3, 1), (2, 2)])
def test_it_reads_the_weights_in_cudnn_order(depth, directions):
    given = Given()
    inputs = [given.floats(5, 2, 3), *(given.floats(depth * directions, 2, 4) for _ in range(2))]
    results = layers.lstm(*inputs, 5, 4, depth, 0.5, directions == 2, is_test=True)
    expected = reference(*given.run(*inputs, "cudnn_lstm_0.w_0"), directions)
    for found, wanted in zip(given.run(*results), expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-12)
    assert ": compiled" in fluid.Executor().explain(fetch_list=list(results))


def test_dropout_lies_between_layers_and_varies():
    given = Given()
    x, state = given.floats(5, 2, 3), given.floats(2, 2, 4)
    last_h = layers.lstm(x, state, state, 5, 4, 2, 0.5)[1]
    first, second = given.run(last_h) + given.run(last_h)
    assert (first[0] == second[0]).all() and (first[1] != second[1]).any()


def test_a_batch_major_input_is_named():
    given = Given()
    x, state = given.floats(2, 5, 3), given.floats(1, 2, 4)
    with pytest.raises(ValueError, match=r"time, batch, D\], init_h"):
        given.run(layers.lstm(x, state, state, 5, 4, 1)[0])


def test_a_model_that_paddle_saved_runs():
    exe, folder = fluid.Executor(), Path(__file__).parents[1] / "parity/models/stacked_lstm"
    program, _, targets = fluid.io.load_inference_model(str(folder), exe)
    rng = np.random.default_rng(0)
    x, state = (rng.random((steps, 2, 3), np.float32) for steps in (5, 2))
    (found,) = exe.run(program, {"x": x, "state": state}, targets)
    weight = np.array(tensor_named("cudnn_lstm_0.w_0"))
    np.testing.assert_allclose(found, reference(x, state, state, weight, 1)[0], atol=1e-5)
