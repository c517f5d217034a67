"""Asking for bfloat16: which products it reaches, and each way to ask."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import Given, bfloat16_kernel, flags, in_bfloat16, python_nodes, tensor_named

import fluidc as fluid
from fluidc import layers
from fluidc.cli import main
from fluidc.contrib import mixed_precision
from fluidc.graph_compiler.compiling import compile
from fluidc.graph_compiler.ir.builder import Builder
from fluidc.graph_compiler.options import Options
from fluidc.graph_compiler.passes import OPTIONAL_PASSES


@pytest.fixture(autouse=True)
def portable_kernel():
    with bfloat16_kernel():
        yield


def error_of(found, exact):
    return np.linalg.norm(found - exact) / np.linalg.norm(exact)


def vocabulary(given):
    logits = layers.fc(given.floats(70, 40), 600, bias_attr=True)
    return layers.softmax_with_cross_entropy(logits, given.ints(70, 1, high=600))


def repeated(given):
    start, end = (layers.fill_constant([1], "int64", count) for count in (0, 3))

    def step(i, h):
        return i + 1, layers.tanh(layers.fc(h, 64, bias_attr=False) / 4)

    return layers.while_loop(lambda i, h: i < end, step, [start, given.floats(40, 64)])[1]


def ragged_gru(given):
    x = given.floats(120, 192, lod=[[3] * 40])
    return layers.dynamic_gru(x, 64, bias_attr=False)


MODELS = {
    "fc": lambda given: layers.fc(given.floats(70, 64), 48, bias_attr=False),
    "lstm": lambda given: layers.rnn(layers.LSTMCell(48), given.floats(35, 3, 40))[0],
    "ragged gru": ragged_gru,
    "one step": lambda given: layers.GRUCell(64)(given.floats(40, 64), given.floats(40, 64))[0],
    "while": repeated,
    "vocabulary": vocabulary,
    "batched": lambda given: layers.matmul(*(given.floats(2, 64, 64) for _ in "ab"), False, True),
    "conv1d": lambda given: layers.conv1d(given.floats(3, 40, 30), 48, 3, bias_attr=False),
    "conv2d": lambda given: layers.conv2d(given.floats(2, 32, 9, 9), 48, 3, bias_attr=False),
    "grouped": lambda given: layers.conv2d(
        given.floats(2, 64, 9, 9), 64, 3, groups=2, bias_attr=False
    ),
    "transposed": lambda given: layers.conv2d_transpose(
        given.floats(2, 32, 9, 9), 48, filter_size=3, bias_attr=False
    ),
    "bilinear": lambda given: layers.bilinear_tensor_product(
        given.floats(70, 32), given.floats(70, 32), 32, bias_attr=False
    ),
    "sequence_conv": lambda given: layers.sequence_conv(
        given.floats(70, 32, lod=[[30, 40]]), 48, bias_attr=False
    ),
}


@pytest.mark.parametrize("kernel", ["portable", "amx_model"])
@pytest.mark.parametrize("model", MODELS)
def test_every_product_and_its_gradients_are_rounded(model, kernel):
    given = Given("float32")
    out = MODELS[model](given)
    seed = given.values(given.rng.normal(size=given.run(out)[0].shape), "float32")
    matrices = [p for p in fluid.default_main_program().all_parameters() if len(p.shape) > 1]
    fetches = [out, *fluid.gradients(out, given.differentiable + matrices, seed)]
    exact = given.run(*fetches)
    with flags(precision="bfloat16"):
        with bfloat16_kernel("none"):
            for found, expected in zip(given.run(*fetches), exact, strict=True):
                assert_array_equal(found, expected)
        with bfloat16_kernel(kernel):
            compiled = given.run(*fetches)
            with flags(disable_passes="all"):
                plain = given.run(*fetches)
    for found, other, expected in zip(compiled, plain, exact, strict=True):
        assert found.dtype == np.float32 and 2e-4 < error_of(found, expected) < 0.02
        assert error_of(found, other) < 0.01


def test_a_loop_rounds_its_factors_and_not_its_state(thread_count):
    given = Given("float32")
    x = given.floats(5, 4, 12)
    loop = layers.StaticRNN()
    with loop.step():
        step = loop.step_input(x)
        state = loop.memory(
            shape=[-1, 12], batch_ref=step, init_batch_dim_idx=0, ref_batch_dim_idx=1
        )
        new = state + step + layers.fc(state, 12, param_attr="w", bias_attr=False)
        loop.update_memory(state, new)
        loop.step_output(new)
    with flags(precision="bfloat16"):
        (found,) = given.run(loop())
    before = np.concatenate([np.zeros_like(found[:1]), found[:-1]])
    products = in_bfloat16(before) @ in_bfloat16(np.array(tensor_named("w")))
    assert_allclose(found, before + np.array(given.feed["input0"]) + products, atol=1e-5)


class TwoLayers:
    """Both read the input, so each shows its own precision."""

    def __init__(self):
        self.given = Given("float32")
        self.x = self.given.floats(3, 1, 40)
        self.outs = [layers.fc(self.x, 40, 2, bias_attr=False, name=name) for name in ("a", "b")]
        self.loss = layers.mean(self.outs[0] * self.outs[1])
        self.feed = {self.x.name: np.array(self.given.feed[self.x.name])}

    def precisions(self, results):
        x, found = self.feed[self.x.name], []
        for name, result in zip("ab", results, strict=True):
            w = np.array(tensor_named(f"{name}.w_0"))
            ways = {"float32": x @ w, "bfloat16": in_bfloat16(x) @ in_bfloat16(w)}
            found += [way for way, expected in ways.items() if error_of(result, expected) < 1e-5]
        return found

    def run(self, program=None):
        return self.precisions(fluid.Executor().run(program, self.feed, self.outs))


def counter():
    """A stream needs a state."""
    return {"count": fluid.data("count", [-1, 1]) + 1}


@pytest.mark.parametrize("names", ["b", ["b.w_0"], "b.tmp_0,other"])
def test_the_flags(names):
    model = TwoLayers()
    model.given.start()
    assert model.run() == ["float32"] * 2
    with flags(precision="bfloat16", precision_exclude=names):
        assert model.run() == ["bfloat16", "float32"]
    assert model.run() == ["float32"] * 2


def test_a_layer_is_left_out_inside_a_loop_a_fusion_and_a_view():
    given = Given("float32")
    h = layers.rnn(layers.GRUCell(16, name="cell"), given.floats(3, 4, 16))[0]
    h = layers.matmul(h, layers.transpose(layers.create_parameter([9, 16], "float32", "w"), [1, 0]))
    logits = layers.fc(h, 600, 2, name="head")
    loss = layers.softmax_with_cross_entropy(logits, given.ints(3, 4, 1, high=600))
    (exact,) = given.run(loss)
    for names in ("cell,w,head", "cell,w", "cell,head", "w,head"):
        with flags(precision="bfloat16", precision_exclude=names):
            assert np.array_equal(given.run(loss)[0], exact) == (names == "cell,w,head")


def test_the_trainer_keeps_float32_weights_and_saves_no_precision(tmp_path):
    model = TwoLayers()
    optimizer = fluid.optimizer.SGD(0.1)
    trainer = fluid.Trainer(
        model.loss, optimizer, [model.x], precision="bfloat16", precision_exclude="a"
    )
    trainer.fit(lambda: [[(row,) for row in model.feed[model.x.name]]], 1, verbose=False)
    assert model.run(trainer.test_program) == ["float32", "bfloat16"]
    weight = np.array(tensor_named("b.w_0"))
    assert weight.dtype == np.float32 and (weight != in_bfloat16(weight)).mean() > 0.99
    ((old, new),) = counter().items()
    fluid.io.save_inference_model(
        tmp_path, [model.x.name, old], [*model.outs, new], fluid.Executor()
    )
    stream = fluid.Stream.from_model(tmp_path, {old: 2})
    assert model.precisions(stream.step(model.feed)) == ["float32"] * 2
    stream = fluid.Stream.from_model(
        tmp_path, {old: 2}, precision="bfloat16", precision_exclude="b"
    )
    assert model.precisions(stream.step(model.feed)) == ["bfloat16", "float32"]


class Unit(layers.RNNCell):
    state_shape = ([64], [64])

    def call(self, x, states):
        h, c = layers.lstm_unit(x, *states, name="kept")
        return h, (h, c)


KEPT = {
    "dynamic_lstm": lambda x: layers.dynamic_lstm(
        x, 256, param_attr="w", bias_attr="b", name="kept"
    ),
    "LSTMCell": lambda x: layers.rnn(layers.LSTMCell(64, fluid.ParamAttr("w"), name="kept"), x),
    "GRUCell": lambda x: layers.rnn(layers.GRUCell(64, fluid.ParamAttr("w"), name="kept"), x),
    "lstm_unit": lambda x: layers.rnn(Unit(), x),
}


@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
@pytest.mark.parametrize("layer", KEPT)
def test_a_stream_leaves_out_a_layer_whose_weights_have_other_names(layer, precision):
    is_ragged = layer == "dynamic_lstm"
    x = fluid.data("x", [-1, 256], lod_level=1) if is_ragged else fluid.data("x", [-1, -1, 256])
    hidden, _ = KEPT[layer](x)
    Given("float32").start()
    frame = {"x": np.random.default_rng(0).normal(size=(40, 256)).astype("float32")}

    def second_step(**options):
        stream = fluid.Stream(x.block.program, hidden, **options)
        stream.step(frame)
        return stream.step(frame)[0]

    exact = second_step()
    assert not np.array_equal(second_step(precision=precision), exact)
    assert_array_equal(second_step(precision=precision, precision_exclude="kept"), exact)


def test_a_streams_own_precision_beats_the_flag_and_leaves_the_program_alone():
    model, program, states = TwoLayers(), fluid.default_main_program(), counter()
    fluid.Executor().run(fluid.default_startup_program())
    stream = fluid.Stream(program, model.outs, states, precision="bfloat16")
    assert model.precisions(stream.step(model.feed)) == ["bfloat16"] * 2
    assert model.run() == ["float32"] * 2
    with flags(precision="bfloat16"):
        stream = fluid.Stream(program, model.outs, states, precision="float32")
        assert model.precisions(stream.step(model.feed)) == ["float32"] * 2


@pytest.mark.parametrize(
    ("lists", "expected"),
    [
        ({}, ["bfloat16"] * 2),
        ({"custom_black_list": ["mul"]}, ["float32"] * 2),
        ({"custom_black_varnames": {"a.w_0"}}, ["float32", "bfloat16"]),
    ],
)
def test_fluids_decorate(lists, expected):
    model, lists = TwoLayers(), mixed_precision.AutoMixedPrecisionLists(**lists)
    optimizer = mixed_precision.decorate(fluid.optimizer.SGD(0.0), lists, init_loss_scaling=8.0)
    optimizer.minimize(model.loss)
    fetches = optimizer.get_scaled_loss(), optimizer.get_loss_scaling(), model.loss
    scaled, scaling, loss = model.given.run(*fetches)
    assert model.run() == expected and scaled / scaling == loss


def test_a_layer_that_is_added_to_one_left_out_is_still_rounded():
    model = TwoLayers()
    layers.elementwise_add(*model.outs)
    model.given.start()
    with flags(precision="bfloat16", precision_exclude="b"):
        assert model.run() == ["bfloat16", "float32"]


def test_a_trainer_that_is_refused_leaves_the_precision_alone():
    model = TwoLayers()
    with pytest.raises((TypeError, AttributeError)):
        fluid.Trainer(model.loss, "adam", [model.x], precision="bfloat16")
    model.given.start()
    assert model.run() == ["float32"] * 2


def test_bad_requests_are_refused():
    model, program = TwoLayers(), fluid.default_main_program()
    with pytest.raises(ValueError, match=r"FLAGS_precision must be one of .* but is 'float16'"):
        fluid.set_flags({"FLAGS_precision": "float16"})
    with pytest.raises(TypeError, match="FLAGS_precision_exclude takes names"):
        fluid.set_flags({"FLAGS_precision_exclude": 3})
    with pytest.raises(ValueError, match=r"precision must be one of .* but is 'int8'"):
        fluid.Trainer(model.loss, fluid.optimizer.SGD(0.1), [model.x], precision="int8")
    with pytest.raises(ValueError, match="no layer or parameter 'c' to exclude, only a, b"):
        fluid.Stream(program, model.outs, precision="bfloat16", precision_exclude="c")
    with pytest.raises(ValueError, match="both the white list and the black list"):
        mixed_precision.AutoMixedPrecisionLists(["mul"], ["mul"])


def test_what_gains_nothing_stays_in_float32_and_is_reported(capsys):
    given = Given("float32")
    x = given.floats(64, 64)
    outs = [layers.fc(x, 64, name="wide"), layers.fc(x, 8, name="narrow")]
    exact, one_row = given.run(*outs), {x.name: np.array(given.feed[x.name])[:1]}
    exact_row = fluid.Executor().run(None, one_row, outs)
    with flags(precision="bfloat16"), bfloat16_kernel("avx512_model"):
        assert list(map(np.array_equal, given.run(*outs), exact)) == [False, True]
        assert all(map(np.array_equal, fluid.Executor().run(None, one_row, outs), exact_row))
        text = fluid.Executor().explain(None, given.feed, outs)
        assert "by the kernel avx512_model" in text and "64 x 64 in bfloat16\n" in text
        assert "64 x 8 in float32, since bfloat16 would gain nothing" in text
    with flags(precision="bfloat16"), bfloat16_kernel("none"):
        assert "every product is in float32" in fluid.Executor().explain(None, given.feed, outs)
        main(["info"])
    assert "bfloat16 product: none, so products stay in float32" in capsys.readouterr().out


def built_gru(options):
    """As an importer writes it: constants that are sliced and transposed, and a small head."""
    build, rng = Builder(), np.random.default_rng(0)

    def constant(name, *shape):
        value = build.constant(rng.uniform(-0.15, 0.15, shape), "float32")
        value.name = name
        return value

    x, first = build.input("x", ["time", "batch", 48]), build.input("h", ["batch", 48])
    w = build("transpose2", build("squeeze2", constant("gru.w", 1, 144, 48), axes=[0]), axis=[1, 0])
    r_gates, r_new = build("split", constant("gru.r", 144, 48), axis=0, sections=[96, 48])

    def step(inputs, states):
        (h,), (gates, new) = states, build("split", inputs[0] @ w, axis=1, sections=[96, 48])
        gates = build("sigmoid", gates + build("matmul", h, r_gates, transpose_y=True))
        keep, reset = build("split", gates, axis=1, num=2)
        new = build("tanh", new + build("matmul", reset * h, r_new, transpose_y=True))
        return [h := keep * h + (1 - keep) * new], [h]

    (outputs,), _ = build.scan(step, [x], [first])
    heads = [x @ constant("dense", 48, 40), x @ constant("small", 48, 3)]
    function = compile(build.finish([outputs, *heads]), options)
    given = [rng.normal(size=shape).astype(np.float32) for shape in [(6, 5, 48), (5, 48)]]
    return lambda: function(*given)


@pytest.mark.parametrize("disabled", [(), OPTIONAL_PASSES], ids=["compiled", "plain"])
@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
def test_a_graph_without_a_program_takes_an_option(precision, disabled):
    options = Options(frozenset(disabled))
    exact = built_gru(options)()
    for excluded, is_rounded in [("", [1, 1]), ("gru", [0, 1]), ("dense", [1, 0])]:
        own = options._replace(precision=precision, precision_exclude=frozenset([excluded]))
        (run := built_gru(own))()
        with python_nodes() as nodes:
            errors = list(map(error_of, run(), exact))
        assert [error > 1e-4 for error in errors] == [*is_rounded, precision == "bfloat16"]
        assert max(errors) < 0.02 and bool(nodes) == bool(disabled)


class SlowAverage(layers.RNNCell):
    """Each step changes its state by less than bfloat16 could hold."""

    def __init__(self, width):
        self.width = width

    @property
    def state_shape(self):
        return [self.width]

    def call(self, x, h):
        return (0.999 * h + 0.001 * layers.sigmoid(layers.fc([x, h], self.width)),) * 2


@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
@pytest.mark.parametrize("cell", [layers.GRUCell, layers.LSTMCell, SlowAverage])
def test_a_stream_does_not_drift_in_10000_steps(cell, precision):
    outputs, _ = layers.rnn(cell(64), fluid.data("x", [-1, -1, 64]))
    fluid.Executor().run(fluid.default_startup_program())
    feed = {"x": np.random.default_rng(0).normal(size=(1, 10000, 64)).astype(np.float32)}
    exact, found = (
        fluid.Stream(fluid.default_main_program(), [outputs], precision=own).step(feed)[0][0]
        for own in ("float32", precision)
    )
    # By the first of these, even the slow average has settled.
    early, late = (error_of(found[t : t + 1000], exact[t : t + 1000]) for t in (3000, 9000))
    assert 1e-5 < late < min(1.2 * early, 0.02)


def test_explain_names_a_filters_gradient_and_a_depthwise_convolution():
    given = Given("float32")
    h = layers.conv2d(given.floats(2, 32, 9, 9), 48, 3)
    loss = layers.mean(layers.conv2d(h, 48, 3, groups=48))
    gradients = [gradient for _, gradient in fluid.backward.append_backward(loss)]
    with flags(precision="bfloat16"):
        text = fluid.Executor().explain(None, given.feed, gradients)
    assert "98 x 288 in bfloat16" in text and "9 x 1 in float32, since" in text


def test_explain_names_the_products_of_each_sequence_in_a_cell():
    class Cell(layers.RNNCell):
        def call(self, x, h):
            return (layers.tanh(layers.matmul(h, x)),) * 2

    given = Given("float32")
    out, _ = layers.rnn(Cell(), given.floats(3, 4, 5, 5), given.floats(3, 2, 5))
    with flags(precision="bfloat16"):
        text = fluid.Executor().explain(None, given.feed, [out])
    assert ": compiled" in text and "5 x 5 in float32, since bfloat16 would gain nothing" in text


def test_the_option_of_the_commands(tmp_path, capsys):
    (text := tmp_path / "text").write_text("the quick brown fox jumps over the lazy dog\n" * 60)
    losses = []
    for name, option in [("a", []), ("b", ["--precision", "bfloat16"])]:
        arguments = ["--output", str(tmp_path / name), "--epochs", "1", "--hidden", "16", "--json"]
        assert main(["train", "lm", str(text), *arguments, *option]) == 0
        losses.append(json.loads(capsys.readouterr().out)["valid_bits_per_char"])
    assert 0 < abs(losses[0] - losses[1]) < 0.01
    assert fluid.get_flags("FLAGS_precision") == {"FLAGS_precision": "float32"}
