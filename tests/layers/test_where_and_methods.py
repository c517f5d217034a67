import numpy as np
import pytest
from recipe_support import run
from support import Given, check_gradients, flags

import fluidc as fluid
from fluidc import layers


def test_product_sum_and_mean_are_numpys():
    given = Given()
    x, w = given.floats(2, 3, 4), given.floats(4, 5)
    results = [x @ w, x.sum(), x.mean(), x.sum(1), x.mean((0, -1), keepdims=True)]
    a, b, *found = given.run(x, w, *results)
    expected = [a @ b, [a.sum()], [a.mean()], a.sum(1), a.mean((0, -1), keepdims=True)]
    for value, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(value, wanted, strict=True)
    with pytest.raises(TypeError):
        x @ 2
    with pytest.raises(TypeError, match="make the array a variable"):
        x @ b
    with pytest.raises(ValueError, match="axis is empty"):
        x.sum(())


def test_integers_and_bools_have_a_true_mean():
    given = Given()
    x = given.values([0, 1, 1, 0, 1])
    of_integers, of_bools, count = given.run(x.mean(), (x == 0).mean(), (x > 0).sum())
    assert (of_integers, of_bools, count) == (np.float32(0.6), np.float32(0.4), 3)


@pytest.mark.parametrize("disabled", ["", "all"])
def test_where_broadcasts_and_keeps_out_what_it_does_not_choose(disabled):
    x, row, ids = fluid.data("x", [-1, 2]), fluid.data("row", [2]), fluid.data("i", [-1], "int64")
    results = [
        layers.where(x > 0, x, row),
        layers.where(x > 0, -np.inf, -x),
        layers.where(ids > 5, x, 0),
        layers.where(ids > 5, ids, -1),
        layers.where(ids > 5, 1, 0),
        layers.where(ids > 5),
    ]
    a, b = np.array([[1, np.nan], [-np.inf, 4]], "float32"), np.array([7, 8], "float32")
    with flags(disable_passes=disabled):
        found = fluid.Executor().run(
            feed={"x": a, "row": b, "i": [3, 2**60 + 1]}, fetch_list=results
        )
    expected = [
        np.where(a > 0, a, b),
        np.where(a > 0, -np.inf, -a),
        np.where([[False], [True]], a, 0),
        [-1, 2**60 + 1],
        [0, 1],
        [[1]],
    ]
    for value, wanted in zip(found, expected, strict=True):
        np.testing.assert_array_equal(value, wanted, strict=True)


def test_where_keeps_the_sequences_of_any_operand():
    x = fluid.data("x", [-1, 1], lod_level=1)
    feed = {"x": fluid.create_lod_tensor(np.float32([[1], [-2], [3]]), [[2, 1]], fluid.CPUPlace())}
    sums = layers.sequence_pool(layers.where(x > 0, 10, x), "sum")
    assert fluid.Executor().run(feed=feed, fetch_list=[sums])[0].tolist() == [[8], [10]]


def test_where_compiles_in_a_cell_and_has_a_gradient():
    class Cell(layers.RNNCell):
        def call(self, x, h):
            return (layers.where(x > h, x * h, layers.where(x[:, :1] > 0, h, 0.5)),) * 2

    given = Given()
    outputs, _ = layers.rnn(Cell(), given.floats(3, 4, 5), given.floats(3, 5))
    assert ": compiled" in fluid.Executor().explain()
    check_gradients(given, [outputs])


def test_where_streams():
    x = fluid.data("x", [-1, -1, 2])
    hidden, _ = layers.rnn(layers.GRUCell(3), layers.where(x > 0, x, -1))
    fluid.Executor().run(fluid.default_startup_program())
    signal = np.random.default_rng(0).normal(size=(2, 4, 2)).astype("float32")
    (whole,) = fluid.Executor().run(feed={"x": signal}, fetch_list=[hidden])
    stream = fluid.Stream(fluid.default_main_program(), [hidden])
    frames = [stream.step({"x": signal[:, time]})[0] for time in range(4)]
    np.testing.assert_allclose(np.stack(frames, 1), whole, atol=1e-6)


def test_where_is_exported(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    x = fluid.data("x", [-1, 2])
    chosen = layers.where(x.sum(1, keepdims=True) > 0, x, -1)
    fluid.io.save_inference_model(tmp_path, ["x"], [chosen], fluid.Executor())
    assert run("export", tmp_path, tmp_path / "model.onnx").status == 0
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert session.run(None, {"x": np.float32([[1, 2], [3, -4]])})[0].tolist() == [[1, 2], [-1, -1]]


def test_where_refuses_what_it_cannot_choose_between():
    x = fluid.data("x", [-1, 2])
    for arguments, message in [
        ((x, x, x), "must be bool"),
        ((x > 0, x), "y must be a Variable or a number"),
        ((x > 0, x, x > 1), "one is bool"),
    ]:
        with pytest.raises(TypeError, match=message):
            layers.where(*arguments)
