"""Padding, dtypes and shapes on which an exported graph could fail to load, or go wrong."""

import numpy as np
import pytest
import saved_models
from onnx_support import EACH_RUNTIME, LENGTHS, compare, expected, in_onnxruntime, onnx_feed
from saved_models import export

import fluidc as fluid
from fluidc import layers


@pytest.fixture
def check(tmp_path):
    def run(build, dtype="float32"):
        return compare(tmp_path, export(build, tmp_path, dtype), tmp_path / "out.onnx")

    return run


def test_a_padding_id_past_the_table(check):
    check(lambda given: [layers.embedding(given.values([[1], [7], [2]]), [3, 2], padding_idx=7)])


def test_what_the_padding_becomes_does_no_harm(check):
    def build(given):
        ids = given.values([[100 + n % 3] for n in range(8)], lod=[LENGTHS])
        x = layers.embedding(ids - 100, [3, 2])
        infinite = layers.log(given.floats(8, 2, low=0.5, lod=[LENGTHS]))
        return [
            layers.dynamic_gru(layers.fc([x, infinite], 6), 2, is_reverse=True),
            layers.sequence_conv(infinite, 2),
            layers.elementwise_mod(ids, ids - 10**9),
            layers.elementwise_floordiv(ids, ids - 10**9),
        ]

    check(build)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "int16", "int32", "float16", "float64"])
def test_sequences_of_any_dtype(check, dtype):
    def build(given):
        x = given.values([[n % 2, 1] for n in range(8)], dtype, [LENGTHS])
        return [layers.sequence_reverse(x), layers.cast(x, "float32"), layers.argmax(x, 1)]

    check(build)


def test_float64(check):
    def build(given):
        x = given.floats(8, 3, lod=[LENGTHS])
        return [
            layers.sequence_conv(x, 2),
            layers.dynamic_gru(layers.fc(x, 6), 2),
            layers.sequence_pool(layers.softplus(layers.erf(layers.elu(x))), "sqrt"),
            layers.rnn(layers.LSTMCell(2, dtype="float64"), given.floats(2, 3, 2))[0],
        ]

    check(build, "float64")


def test_small_numbers_keep_their_digits(check):
    def build(given):
        sizes = [1e-9, 1e-7, 1e-4, 0.018, 0.5]
        x, size = given.values([-n for n in sizes], "float32"), given.values(sizes, "float32")
        return [layers.log1p(x) / size, layers.log1p(size) / size, layers.elu(x) / size]

    check(build)


def test_batch_norm_of_a_state(check):
    class Normalized(layers.GRUCell):
        def call(self, x, state):
            return super().call(x, layers.batch_norm(state))

    check(lambda given: list(layers.rnn(Normalized(2), given.floats(4, 5, 3))))


def test_a_result_without_lod_is_plain_rows(check):
    def build(given):
        x = given.floats(8, 3, lod=[LENGTHS])
        best = layers.argmax(x, 1)
        return [best, best * 2, layers.lod_reset(best, x), layers.reverse(x, [1]), layers.dot(x, x)]

    check(build)


def test_a_nan_wins_argmax_and_argmin(check):
    def build(given):
        x = given.values([[1, float("nan"), 2, 0], [3, 1, 2, float("nan")]], "float32")
        return [layers.argmax(x, 1), layers.argmin(x, 1)]

    check(build)


def test_shapes_of_sequences(check):
    def build(given):
        x = given.floats(8, 2, 3, lod=[LENGTHS])
        return [
            layers.layer_norm(x),
            layers.flatten(x, 1),
            layers.reshape(x, [0, -1]),
            layers.unsqueeze(x, [1, -1]),
            layers.expand(x[:, 1], [1, 2]),
            layers.pad(x, [0, 0, 1, 0, 0, 2]),
            layers.cumsum(x, 1),
            *layers.sequence_pad(x, layers.fill_constant([1], "float32", 2)),
            layers.sequence_pad(x, layers.fill_constant([2, 3], "float32", 2), maxlen=7)[0],
            *layers.topk(x, 2),
        ]

    check(build)


@pytest.mark.parametrize("size", [(8, 7), (5, 10)])
def test_same_padding_with_a_stride_beyond_the_window(check, size):
    def build(given):
        x = given.floats(1, 2, *size)
        pools = [layers.pool2d(x, 2, kind, 4, "SAME") for kind in ("max", "avg")]
        return [layers.conv2d(x, 2, 1, 4, "SAME"), layers.conv2d(x, 2, [2, 3], 4, "SAME"), *pools]

    check(build)


@pytest.mark.parametrize("padding", ["SAME", "VALID", [1, 0, 0, 1]])
def test_channels_last(check, padding):
    def build(given):
        image, signal, last = (
            given.floats(2, 7, 9, 4),
            given.floats(2, 9, 4),
            {"data_format": "NHWC"},
        )
        return [
            layers.conv2d(image, 6, [3, 2], [2, 3], padding, groups=2, **last),
            layers.pool2d(image, 2, "avg", [2, 3], padding, **last),
            layers.pool2d(image, global_pooling=True, **last),
            layers.conv1d(signal, 3, 2, padding="causal", dilation=2, data_format="NLC"),
            layers.conv1d(signal, 3, 2, 2, "same"),
        ]

    check(build)


def test_tails_keep_their_digits(check):
    def build(given):
        x = given.values([-80, -50, -20, -9, -1e-6, 15], "float32")
        logarithms = [layers.log(f(x)) for f in (layers.sigmoid, layers.softplus, layers.softmax)]
        return [*logarithms, layers.log(-layers.logsigmoid(-x)), layers.log(1 - layers.sigmoid(x))]

    check(build)


def test_a_large_mean_leaves_the_variance_its_digits(check):
    check(lambda given: [layers.layer_norm(given.values([[4096, 4097, 4099, 4100]], "float32"))])


def test_long_sums_keep_their_digits(check):
    def build(given):
        x = given.values(np.full((50_000, 2), 1 + 2**-10), "float32", [[50_000]])
        rows = given.values(np.full((50_000, 2), 1 + 2**-10), "float32")
        return [layers.sequence_pool(x, "sum"), layers.reduce_sum(rows, 0), layers.cumsum(rows, 0)]

    check(build)


def test_a_range_of_floats_has_fluidcs_length(check):
    def build(given):
        return [layers.range(0, given.values([0.3], "float32"), 0.1, "float32")]

    check(build)


@pytest.mark.parametrize(
    ("flaw", "message"),
    [
        ({"input0": np.full((2, 4, 1), -1)}, "embedding's id is out of range"),
        ({"input0": np.full((2, 4, 1), 6)}, "embedding's id is out of range"),
        ({"input0_lengths": np.array([2, 5])}, "length in input0_lengths is out of range"),
        ({"input0_lengths": np.array([-1, 3])}, "length in input0_lengths is out of range"),
    ],
)
@pytest.mark.parametrize("runtime", EACH_RUNTIME)
def test_a_run_that_fails_names_the_cause(tmp_path, runtime, flaw, message):
    feed = export(saved_models.tagger, tmp_path)
    fluid.io.export_onnx(tmp_path, tmp_path / "out.onnx")
    with pytest.raises(Exception, match=message):
        runtime(tmp_path / "out.onnx", onnx_feed(feed) | flaw)


def test_names_like_the_generated_ones(tmp_path):
    names = [f"{kind}:{number}" for kind in ("MatMul", "constant", "Add") for number in range(6)]
    *feeds, output = names
    total = layers.sums([layers.fc(fluid.data(name, [-1, 2]), 2) for name in feeds])
    fluid.Executor().run(fluid.default_startup_program())
    fluid.io.save_inference_model(tmp_path, feeds, [total], None)
    fluid.io.export_onnx(tmp_path, tmp_path / "out.onnx", output_names=[output])
    feed = {name: np.full((1, 2), number, "float32") for number, name in enumerate(feeds)}
    found = in_onnxruntime(tmp_path / "out.onnx", feed)
    np.testing.assert_allclose(found, expected(tmp_path, feed), 1e-5)
