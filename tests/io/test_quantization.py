"""Models with 8-bit weights: written, opened and run like any other."""

import gc
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx_support import in_onnxruntime, onnx_feed
from support import Given, flags, python_nodes, tensor_named

import fluidc as fluid
from fluidc import layers
from fluidc.cli import main
from fluidc.errors import UnsupportedError
from fluidc.runtime.codes import balance_of

FIXTURE = Path(__file__).parent.parent / "fixtures" / "int8-v1"


def tagger(given):
    h = fluid.embedding(given.ints(9, 7, high=500), [500, 64])
    h, _ = layers.rnn(layers.LSTMCell(65), h)
    return layers.fc(layers.rnn(layers.GRUCell(48), h)[0], 40, 2, name="head")


def ragged(given):
    h = layers.embedding(given.ints(12, 1, high=500, lod=[[5, 7]]), [500, 64])
    h = layers.dynamic_gru(layers.fc(layers.sequence_conv(h, 64), 192), 64)
    return layers.sequence_pool(layers.dynamic_lstm(layers.fc(h, 256), 256)[0], "sum")


def tied(given):
    h = fluid.embedding(given.ints(9, 7, high=500), [500, 64], param_attr="table")
    h = layers.conv1d(h, 64, 3, padding="causal", data_format="NLC")
    return layers.matmul(h, fluid.default_main_program().global_block().var("table"), False, True)


def decoder(given):
    def embed(ids):
        return fluid.embedding(ids, [500, 64], param_attr="table")

    helper = layers.GreedyEmbeddingHelper(embed, given.ints(9, high=500), 0)
    basic = layers.BasicDecoder(layers.GRUCell(64), helper, lambda h: layers.fc(h, 500))
    return layers.dynamic_decode(basic, given.floats(9, 64), 0)[0].cell_outputs


def stacked(given):
    x, states = given.floats(7, 9, 40), [given.floats(4, 9, 48) for _ in "hc"]
    normal = fluid.initializer.Normal(0, 0.1)
    return layers.lstm(x, *states, 7, 48, 2, is_bidirec=True, default_initializer=normal)[0]


def wide_filters(given):
    h = layers.conv1d(given.floats(2, 11, 150), 203, 5, padding="causal", data_format="NLC")
    return layers.conv2d(layers.reshape(h, [0, 0, 1, 203]), 270, [3, 1], data_format="NHWC")


def upsampled(given):
    return layers.conv2d_transpose(given.floats(2, 40, 3, 3), 30, filter_size=3)


def saved(build, folder, **files):
    given, exe = Given("float32"), fluid.Executor()
    out = build(given)
    exe.run(fluid.default_startup_program())
    fluid.io.save_inference_model(folder, list(given.feed), [out], exe, **files)
    return given.feed


def opened(folder, **files):
    scope, exe = fluid.Scope(), fluid.Executor()
    with fluid.scope_guard(scope):
        program, _, targets = fluid.io.load_inference_model(folder, exe, **files)
    return lambda feed: exe.run(program, feed, targets, scope=scope)[0]


def size_of(folder):
    return sum(f.stat().st_size for f in folder.rglob("*") if f.is_file() and f.name != "__model__")


@pytest.mark.parametrize("build", [tagger, ragged, tied, decoder, stacked, wide_filters, upsampled])
@pytest.mark.parametrize("files", [{}, {"params_filename": "params"}], ids=["separate", "combined"])
def test_a_quarter_of_the_size_and_nearly_the_same(tmp_path, thread_count, build, files):
    feed = saved(build, tmp_path / "a", **files)
    fluid.io.quantize_model(tmp_path / "a", tmp_path / "b", **files)
    exact, found = (opened(tmp_path / name, **files)(feed) for name in "ab")
    assert 1e-3 < np.linalg.norm(found - exact) / np.linalg.norm(exact) < 0.03
    assert size_of(tmp_path / "b") < 0.29 * size_of(tmp_path / "a")


@pytest.mark.parametrize("build", [tagger, ragged, tied, decoder, stacked, wide_filters])
def test_it_compiles_as_the_float32_model_does_and_agrees_with_the_plain_path(tmp_path, build):
    feed, counts = saved(build, tmp_path / "a"), []
    fluid.io.quantize_model(tmp_path / "a", tmp_path / "b")
    for name in "ab":
        (run := opened(tmp_path / name))(feed)
        with python_nodes() as nodes:
            compiled = run(feed)
        counts.append(len(nodes))
    with flags(disable_passes="all"):
        plain = run(feed)
    # A sum's last bit may tip a code.
    assert counts[1] <= counts[0] and np.linalg.norm(compiled - plain) < 1e-3 * np.linalg.norm(
        plain
    )


def wide(given):
    h = layers.embedding(given.ints(3, 1, high=4000, lod=[[1, 2]]), [4000, 256])
    h = layers.dynamic_gru(layers.fc(layers.sequence_conv(h, 512), 1536), 512)
    h = layers.dynamic_lstm(layers.fc(h, 1024), 1024)[0]
    h = layers.rnn(layers.GRUCell(256), layers.reshape(h, [1, 3, 256]))[0]
    h = layers.conv1d(h, 512, 9, padding="causal", data_format="NLC")
    state = layers.zeros([1, 3, 384], "float32")
    return layers.fc(layers.lstm(h, state, state, 1, 384, 1)[0], 2000, 2)


def test_a_quarter_of_the_memory_when_loaded_and_after_a_run(tmp_path):
    feed, used = saved(wide, tmp_path / "a"), []
    fluid.io.quantize_model(tmp_path / "a", tmp_path / "b")
    for name in "ab":
        tracemalloc.start()
        run = opened(tmp_path / name)
        loaded = tracemalloc.get_traced_memory()[0]
        run(feed)
        gc.collect()
        used.append(np.array([loaded, tracemalloc.get_traced_memory()[0]]))
        tracemalloc.stop()
    assert (used[1] < 0.3 * used[0]).all()


def dense(x):
    return layers.fc(x, 64, 2, param_attr="w", bias_attr=False)


def transposed(x):
    return layers.matmul(x, layers.create_parameter([64, 64], "float32", "w"), transpose_y=True)


def in_a_cell(x):
    return layers.rnn(layers.LSTMCell(32, fluid.ParamAttr("w")), x)[0]


@pytest.mark.parametrize("factor", [1e3, 1e-3])
@pytest.mark.parametrize("layer", [dense, transposed, in_a_cell])
def test_inputs_on_another_scale(tmp_path, layer, factor):
    given = Given("float32")
    out = layer(given.floats(8, 5, 64))
    given.start()
    x, weight = np.array(given.feed["input0"]), np.array(tensor_named("w"))
    x[..., [5, 40]] *= factor
    (weight.T if layer is transposed else weight)[[5, 40]] /= factor
    tensor_named("w").set(weight)
    fluid.io.save_inference_model(tmp_path / "a", ["input0"], [out], fluid.Executor())
    fluid.io.quantize_model(tmp_path / "a", tmp_path / "b")
    exact, found = (opened(tmp_path / name)({"input0": x}) for name in "ab")
    assert np.linalg.norm(found - exact) < 0.02 * np.linalg.norm(exact)


def with_faint_blocks(weight):
    weight[:16, 40:] *= 1e-3
    weight[16:, :40] *= 1e-3
    return weight


def mostly_near_zero(weight):
    weight[4:] *= np.where(np.random.default_rng(0).random((60, 64)) < 0.7, 1e-3, 1)
    return weight


@pytest.mark.parametrize("pruned", [np.tril, np.triu, with_faint_blocks, mostly_near_zero])
def test_a_denser_row_is_not_taken_for_an_input_on_another_scale(pruned):
    weight = pruned(np.random.default_rng(0).normal(size=(64, 64)).astype(np.float32))
    balance = balance_of(weight)
    assert balance is None or balance.max() == 1


def test_large_filters_stay_in_codes_and_give_what_their_floats_do(tmp_path, kernel_variant):
    feed = saved(wide_filters, tmp_path / "a")
    fluid.io.quantize_model(tmp_path / "a", tmp_path / "b")
    fluid.io.export_onnx(tmp_path / "b", tmp_path / "b.onnx")
    program, _, targets = fluid.io.load_inference_model(tmp_path / "b", exe := fluid.Executor())
    assert "750 x 203 in float32 from codes" in exe.explain(program, feed, targets)
    expected = in_onnxruntime(tmp_path / "b.onnx", onnx_feed(feed))[0]
    assert_allclose(exe.run(program, feed, targets)[0], expected, atol=2e-5)


def test_a_layer_is_left_out_though_its_weight_has_another_name(tmp_path):
    def build(given):
        cell = layers.LSTMCell(32, fluid.ParamAttr("w"), name="kept")
        return layers.fc(layers.rnn(cell, given.floats(2, 3, 32))[0], 40, 2)

    saved(build, tmp_path / "a")
    assert fluid.io.quantize_model(tmp_path / "a", tmp_path / "b", "kept") == ["fc_0.w_0"]


def test_frames_equal_the_whole_sequence_where_inputs_are_joined(tmp_path):
    def build(given):
        x = given.floats(3, 6, 32)
        h = layers.concat([layers.rnn(layers.GRUCell(32), x)[0], 5 * x], 2)
        h = layers.concat([layers.fc(h, 32, 2, act="tanh"), h], 2)
        return layers.fc(layers.concat([layers.rnn(layers.LSTMCell(32), h)[0], h], -1), 32, 2)

    (x,) = map(np.array, saved(build, tmp_path / "a").values())
    fluid.io.quantize_model(tmp_path / "a", tmp_path / "b")
    stream = fluid.Stream.from_model(tmp_path / "b")
    frames = [stream.step({"input0": x[:, t]})[0] for t in range(6)]
    assert_array_equal(np.stack(frames, 1), opened(tmp_path / "b")({"input0": x}))


def test_explain_lists_the_products_in_8_bits(tmp_path):
    feed = saved(tagger, tmp_path / "a")
    fluid.io.quantize_model(tmp_path / "a", tmp_path / "b", exclude="head")
    program, _, targets = fluid.io.load_inference_model(tmp_path / "b", exe := fluid.Executor())
    text = exe.explain(program, feed, targets)
    assert "int8: by the kernel" in text and "65 x 260 in int8" in text and "48 x 40" not in text


@pytest.mark.parametrize("build", [tagger, tied, decoder, stacked])
def test_export_computes_with_the_rounded_weights(tmp_path, build):
    feed = saved(build, tmp_path / "a")
    fluid.io.quantize_model(tmp_path / "a", tmp_path / "b")
    fluid.io.export_onnx(tmp_path / "b", tmp_path / "b.onnx")
    exact = opened(tmp_path / "a")(feed)
    found = in_onnxruntime(tmp_path / "b.onnx", onnx_feed(feed))[0]
    assert 1e-3 < np.linalg.norm(found - exact) / np.linalg.norm(exact) < 0.03


def cell_and_head(given):
    h, _ = layers.GRUCell(64)(given.floats(9000, 64), given.floats(9000, 64))
    return layers.fc(h, 40)


def gru_step(given):
    return layers.GRUCell(64)(given.floats(9, 64), given.floats(9, 64))[0]


def lstm_step(given):
    x, h, c = (given.floats(9, 64) for _ in range(3))
    return layers.LSTMCell(64)(x, [h, c])[0]


def repeated_step(given):
    context, first = given.floats(9, 64), given.floats(9, 64)
    start, end = (layers.fill_constant([1], "int64", count) for count in (0, 4))

    def step(i, h):
        return i + 1, layers.fc(layers.concat([h, context], 1), 64, act="tanh", bias_attr=False) + h

    return layers.while_loop(lambda i, h: i < end, step, [start, first])[1]


def gated_sum(given):
    x, y = given.floats(9, 64), given.floats(9, 64)
    offset = layers.exp(layers.create_parameter([1, 64], "float32"))
    return layers.fc(x, 64) + layers.tanh(y) + x * y + offset


@pytest.mark.parametrize(
    "build", [tagger, cell_and_head, gru_step, lstm_step, repeated_step, gated_sum]
)
def test_a_row_does_not_depend_on_its_batch(tmp_path, kernel_variant, build):
    feed = {name: np.array(value) for name, value in saved(build, tmp_path / "a").items()}
    fluid.io.quantize_model(tmp_path / "a", tmp_path / "b")
    run = opened(tmp_path / "b")
    whole = run(feed)
    for rows in (slice(1, 4), *(slice(row, row + 1) for row in range(9))):
        assert_array_equal(run({name: x[rows] for name, x in feed.items()}), whole[rows])


def test_the_predictor_and_a_stream_open_it(tmp_path):
    (ids,) = map(np.array, saved(tagger, tmp_path / "a").values())
    fluid.io.quantize_model(tmp_path / "a", tmp_path / "b")
    whole = opened(tmp_path / "b")({"input0": ids})
    predictor = fluid.core.create_paddle_predictor(fluid.core.AnalysisConfig(str(tmp_path / "b")))
    assert_array_equal(predictor.run([fluid.core.PaddleTensor(ids)])[0].as_ndarray(), whole)
    stream = fluid.Stream.from_model(tmp_path / "b")
    frames = [stream.step({"input0": ids[:, t : t + 1]})[0] for t in range(7)]
    assert_array_equal(np.concatenate(frames, 1), whole)


def test_the_command_leaves_layers_out_by_name(tmp_path, capsys):
    saved(tagger, source := tmp_path / "a")
    assert (
        main(["quantize", str(source), str(tmp_path / "b"), "--exclude", "head", "LSTMCell"]) == 0
    )
    listed = capsys.readouterr().out
    assert "GRUCell/" in listed and "embedding_0" in listed and "LSTM" not in listed
    assert (tmp_path / "b/head.w_0").read_bytes() == (source / "head.w_0").read_bytes()
    assert main(["quantize", str(source), str(tmp_path / "c"), "--exclude", "hea"]) == 1
    assert (
        "no layer or parameter 'hea'" in capsys.readouterr().err and not (tmp_path / "c").exists()
    )


@pytest.mark.parametrize("edge", [np.nan, np.inf, 3e38])
def test_a_weight_that_codes_cannot_hold_stays_as_it_is(tmp_path, edge):
    given = Given("float32")
    out = layers.fc(layers.fc(given.floats(3, 40), 40), 40, param_attr="w")
    given.start()
    tensor_named("w").set(np.where(np.eye(40), edge, 0).astype("float32"))
    fluid.io.save_inference_model(tmp_path / "a", list(given.feed), [out], fluid.Executor())
    assert fluid.io.quantize_model(tmp_path / "a", tmp_path / "b") == ["fc_0.w_0"]


def test_what_is_refused(tmp_path):
    feed = saved(tagger, tmp_path / "a")
    with pytest.raises(ValueError, match="another folder"):
        fluid.io.quantize_model(tmp_path / "a", tmp_path / "a")
    with pytest.raises(TypeError, match="exclude must be names"):
        fluid.io.quantize_model(tmp_path / "a", tmp_path / "b", exclude=None)
    fluid.io.quantize_model(tmp_path / "a", tmp_path / "b")
    with pytest.raises(ValueError, match="quantized already"):
        fluid.io.quantize_model(tmp_path / "b", tmp_path / "c")
    program, _, (out,) = fluid.io.load_inference_model(tmp_path / "b", fluid.Executor())
    with fluid.program_guard(program):
        bias = program.global_block().var("head.b_0")
        bias.stop_gradient = False
        gradients = fluid.gradients(layers.mean(out), bias)
    with pytest.raises(UnsupportedError, match="a quantized model has no gradients"):
        fluid.Executor().run(program, feed, gradients)


@pytest.mark.parametrize("part", ["int8", "scales"])
@pytest.mark.parametrize("build", [tagger, decoder])
def test_codes_or_scales_of_the_wrong_size_are_refused(tmp_path, build, part):
    feed = saved(build, tmp_path / "a")
    names = fluid.io.quantize_model(tmp_path / "a", tmp_path / "b")
    program, _, targets = fluid.io.load_inference_model(tmp_path / "b", exe := fluid.Executor())
    for tensor in (tensor_named(f"{name}.{part}") for name in names):
        whole = np.array(tensor)
        tensor.set(whole[:3])
        with pytest.raises((ValueError, fluid.core.EnforceNotMet)):
            exe.run(program, feed, targets)
        tensor.set(whole)


def test_version_1_opens_and_a_later_one_is_refused(tmp_path):
    x = np.linspace(-1, 1, 64, dtype=np.float32).reshape(2, 32)
    assert_allclose(
        opened(FIXTURE)({"x": x}), x @ np.sin(np.arange(1024)).reshape(32, 32), atol=0.04
    )
    later = Path(shutil.copytree(FIXTURE, tmp_path / "later"))
    program = fluid.Program.parse_from_string((later / "__model__").read_bytes())
    program.global_block().ops[1].attrs["version"] = 3
    (later / "__model__").write_bytes(program.serialize_to_string())
    with pytest.raises(ValueError, match="version 3, but this fluidc reads up to 2"):
        opened(later)


def test_version_2_opens_with_its_balance():
    x = np.linspace(-1, 1, 64, dtype=np.float32).reshape(2, 32)
    expected = x @ np.sin(np.arange(1024)).reshape(32, 32)
    x[:, 5] *= 1000
    found = opened(FIXTURE.with_name("int8-v2"))({"x": x})
    assert np.linalg.norm(found - expected) < 0.03 * np.linalg.norm(expected)


def test_version_2_opens_with_the_parts_of_a_stacked_lstm():
    folder = FIXTURE.with_name("int8-v2-lstm")
    x, state = np.sin(np.arange(96, dtype="f")).reshape(3, 2, 16), np.zeros((1, 2, 16), "f")
    expected = np.load(folder / "float32_result.npy")
    found = opened(folder)({"x": x, "state": state})
    assert np.linalg.norm(found - expected) < 0.02 * np.linalg.norm(expected)
