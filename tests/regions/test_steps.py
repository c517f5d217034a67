"""Small networks outside any loop, which run as one native call."""

import random

import numpy as np
import pytest
from support import Given, check_gradients, flags, tensor_named

import fluidc as fluid
from fluidc import layers


def assert_paths_agree(given, *fetches):
    report = fluid.Executor().explain(None, given.feed, list(fetches)).partition("After the")[0]
    first, again = given.run(*fetches), given.run(*fetches)
    with flags(disable_passes="all"):
        for got, repeated, expected in zip(first, again, given.run(*fetches), strict=True):
            np.testing.assert_allclose(got, expected, atol=1e-10)
            np.testing.assert_array_equal(got, repeated)
    return report


@pytest.mark.parametrize("batch", [1, 2, 19])
def test_cells_that_are_called_directly(kernel_variant, batch):
    given = Given()
    h, _ = layers.GRUCell(7, dtype="float64")(given.floats(batch, 5), given.floats(batch, 7))
    states = [given.floats(batch, 9), given.floats(batch, 9)]
    out, (_, c) = layers.LSTMCell(9, dtype="float64")(h, states)
    report = assert_paths_agree(given, h, c, layers.fc(out, 3, act="softmax"))
    assert "In Python: nothing" in report
    check_gradients(given, [out, c])


@pytest.mark.parametrize("seed", range(40))
def test_convolutions_along_one_axis(thread_count, seed):
    given, choose = Given(seed=seed), random.Random(seed).choice
    layout, batch, stride = choose(["NCHW", "NHWC"]), choose([1, 3]), choose([1, 2, 3])
    x = given.floats(*((batch, 4, 1, 23) if layout == "NCHW" else (batch, 1, 23, 4)))
    if stride == 1 and choose([False, True]):
        x.shape = tuple(-1 if size == 23 else size for size in x.shape)
    x = layers.pad2d(x, [0, 0, choose([0, 2]), 3], choose(["reflect", "edge"]), data_format=layout)
    for _ in range(2):
        dilation = choose([1, 2])
        padding = choose([[0, 1], [0, 0, 3, 0], "SAME" if dilation == 1 else [0, 2]])
        options = {"act": choose([None, "relu", "elu"]), "bias_attr": choose([None, False])}
        sizes = [1, choose([1, 3])], [1, stride], padding, [1, dilation]
        x = layers.conv2d(x, choose([1, 5]), *sizes, data_format=layout, **options)
    assert_paths_agree(given, x)


def test_a_repeated_step_sees_new_weights_new_shapes_and_bad_feeds():
    x = fluid.layers.data("x", [3])
    out = layers.elu(layers.fc(x, 2, param_attr="w", bias_attr=False))
    exe = fluid.Executor()
    exe.run(fluid.default_startup_program())
    for value, rows in [(1, 2), (2, 2), (3, 5), (4, 1), (5, 1)]:
        tensor_named("w").set(np.full((3, 2), value, "float32"))
        (found,) = exe.run(None, {"x": np.ones((3, rows), "float32").T}, [out])
        np.testing.assert_array_equal(found, np.full((rows, 2), 3 * value))
    with pytest.raises(fluid.core.EnforceNotMet, match="cannot multiply"):
        exe.run(None, {"x": np.ones((1, 4), "float32")}, [out])


def test_a_step_passes_a_lod_on():
    given = Given()
    parts = layers.split(layers.fc(given.floats(5, 3, lod=[[2, 3]]), 4), 2, 1)
    assert_paths_agree(given, layers.sequence_pool(layers.tanh(parts[1]), "sum"))


def test_a_new_batch_or_length_costs_no_compilation(compilations):
    x = fluid.data("x", [-1, 4, -1])
    out = layers.softmax(layers.conv1d(x, 3, 3, padding="causal", act="tanh"))
    exe = fluid.Executor()
    exe.run(fluid.default_startup_program())
    exe.run(None, {"x": np.ones((5, 4, 6), "float32")}, [out])
    compilations.clear()
    for batch, length in [(7, 9), (6, 20), (9, 11)]:
        exe.run(None, {"x": np.ones((batch, 4, length), "float32")}, [out])
    assert not compilations


# Each with the numbers of rows at which it keeps a LoD.
RESHAPINGS = {
    "squeeze": (lambda x: layers.squeeze(x, []), [4]),
    "unsqueeze": (lambda x: layers.unsqueeze(x, [0]), [1]),
    "within rows": (lambda x: layers.reshape(x, [-1, 2, 2]), [1, 4]),
    "there and back": (
        lambda x: layers.reshape(layers.tanh(layers.reshape(x, [-1, 2])), [-1, 4]),
        [],
    ),
}


@pytest.mark.parametrize(("reshape", "keeping"), RESHAPINGS.values(), ids=RESHAPINGS)
def test_a_lod_is_dropped_where_the_rows_change(reshape, keeping):
    y = reshape(layers.fc(fluid.data("x", [-1, 9], lod_level=1), 4))
    executor = fluid.Executor()
    executor.run(fluid.default_startup_program())
    for rows in (1, 4, 1):
        feed = {"x": fluid.create_lod_tensor(np.ones((rows, 9), "float32"), [[rows]], None)}
        (result,) = executor.run(feed=feed, fetch_list=[y], return_numpy=False)
        assert result.lod() == ([[0, rows]] if rows in keeping else [])
