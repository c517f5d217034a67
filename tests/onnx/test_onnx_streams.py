"""Streams of an ONNX file, and a Stream's step as one."""

import numpy as np
import pytest
from onnx_models import assert_same, floats, model_of
from onnx_support import onnx, onnxruntime_session

import fluidc as fluid
from fluidc import layers
from fluidc.errors import UnsupportedError

STEP = """(float[1, {0}, 3] x, float[1, {0}, 4] h, int64 gain) => (float[1, ?, 4] next, float[] y) {{
    all, next = GRU<hidden_size=4>(x, w, r, "", "", h)
    factor = Cast<to=1>(gain)
    rows = Reshape(next, shape)
    y = Mul(rows, factor)
}}"""  # noqa: E501


def saved(folder, batch="batch", w=(1, 12, 3)):
    path = folder / "step.onnx"
    path.write_bytes(model_of(STEP.format(batch), w=w, r=(1, 12, 4), shape=[-1, 4]))
    return path


def test_streams_come_and_go_in_one_batch(tmp_path):
    stream = fluid.Stream.from_model(saved(tmp_path), states={"h": "next"})
    reference, states = onnxruntime_session(saved(tmp_path)), {}
    for number, keys in enumerate(["ab", "ab", "ab", "c", "cba", "bdca", "a"]):
        x = floats(1, len(keys), 3, seed=number)
        (found,) = stream.step({"x": x, "gain": np.array(2)}, list(keys))
        for row, key in enumerate(keys):
            h = states.get(key, np.zeros((1, 1, 4), "float32"))
            states[key], wanted = reference({"x": x[:, [row]], "h": h, "gain": np.array(2)})
            assert_same([found[[row]]], [wanted])
    with pytest.raises(ValueError, match="2 keys, but the feed has 1 streams"):
        stream.step({"x": x, "gain": 2}, ["a", "b"])


def test_states_can_be_given_and_moved_but_only_between_the_same_weights(tmp_path):
    first, second = (fluid.Stream.from_model(saved(tmp_path), {"h": 0}) for _ in range(2))
    first.reset(["a", "b"], {"h": floats(1, 2, 4)})
    second.set_state("c", first.get_state("b"))
    feed = {"x": floats(1, 1, 3), "gain": np.array(1)}
    wanted = onnxruntime_session(saved(tmp_path))(feed | {"h": floats(1, 2, 4)[:, 1:]})
    assert_same(second.step(feed, ["c"]), wanted[1:])
    other = fluid.Stream.from_model(saved(tmp_path, w=floats(1, 12, 3)), {"h": 0})
    with pytest.raises(ValueError, match="weights"):
        other.set_state("c", first.get_state("b"))


def test_a_model_with_a_fixed_batch_steps_one_stream_at_a_time(tmp_path):
    stream = fluid.Stream.from_model(saved(tmp_path, batch=1), {"h": "next"})
    feed = {"x": floats(1, 1, 3), "gain": 1}
    first, second, other = (stream.step(feed, [key])[0] for key in "aab")
    assert np.array_equal(first, other) and not np.allclose(first, second)


def test_refusals(tmp_path):
    for states, message in [
        (None, "needs states"),
        ({"c": "next"}, "no input 'c'"),
        ({"h": 2}, "no output 2"),
        ({"gain": "y"}, "cannot be followed"),
    ]:
        with pytest.raises(ValueError, match=message):
            fluid.Stream.from_model(saved(tmp_path), states)
    with pytest.raises(UnsupportedError, match="already"):
        fluid.Stream.from_model(saved(tmp_path), {"h": 0}).export_onnx(tmp_path / "again.onnx")


def padded_model():
    x = fluid.data("x", [-1, -1, 3])
    start = layers.fill_constant_batch_size_like(x, [-1, 5], "float32", 0.5)
    y, _ = layers.rnn(
        layers.GRUCell(5), layers.conv1d(x, 4, 3, padding="causal", data_format="NLC"), start
    )
    return [layers.rnn(layers.LSTMCell(2), y)[0]], None


def model_of_one_step():
    x, total = fluid.data("x", [-1, 2, 3]), fluid.data("total", [-1, 4])
    new = layers.fc([x, total], 4, act="tanh")
    return [new], {total: new}


@pytest.mark.parametrize("build", [padded_model, model_of_one_step])
def test_an_exported_step_goes_on_as_the_stream_does(tmp_path, build):
    fetches, given = build()
    fluid.Executor().run(fluid.default_startup_program())
    stream, path = fluid.Stream(fluid.default_main_program(), fetches, given), tmp_path / "s.onnx"
    pairs = stream.export_onnx(path, ["y"])
    onnx.checker.check_model(path, full_check=True)
    again, reference = fluid.Stream.from_model(path, pairs), onnxruntime_session(path)
    session = fluid.onnx.InferenceSession(path)
    # A state that does not start as zeros has its first value as a default.
    states = {x.name: np.zeros([1, *x.shape[1:]], "float32") for x in session.get_inputs()[1:]}
    for number in range(3):
        x = floats(2, 2, 3, seed=number)
        wanted = stream.step({"x": x}, ["a", "b"])
        assert_same(again.step({"x": x}, ["a", "b"]), wanted)
        y, *following = reference({"x": x[:1]} | states)
        states = dict(zip(pairs, following, strict=True))
        assert_same([y], [wanted[0][:1]])


def test_an_exported_step_of_sequences_takes_lengths(tmp_path):
    x = fluid.data("x", [-1, 3], lod_level=1)
    y = layers.dynamic_gru(layers.fc(x, 12), 4)
    fluid.Executor().run(fluid.default_startup_program())
    stream = fluid.Stream(fluid.default_main_program(), [y])
    again = fluid.Stream.from_model(tmp_path / "s.onnx", stream.export_onnx(tmp_path / "s.onnx"))
    for number in range(3):
        frames = floats(2, 1, 3, seed=number)
        (found,) = again.step({"x": frames, "x_lengths": [1, 1]})
        assert_same([found[:, 0]], stream.step({"x": frames[:, 0]}))
