"""Exported models against onnxruntime."""

import numpy as np
import pytest
import saved_models
from onnx_support import LENGTHS, compare, onnx
from saved_models import PADDLE_MODELS, export

import fluidc as fluid
from fluidc import layers
from fluidc.errors import UnsupportedError


@pytest.fixture
def check(tmp_path):
    return lambda build: compare(tmp_path, export(build, tmp_path), tmp_path / "out.onnx")


def words(given):
    return layers.embedding(given.ints(8, 1, high=4, lod=[LENGTHS]), [4, 3], padding_idx=2)


def test_dense_layers(check):
    def build(given):
        x = given.floats(2, 3, 4)
        hidden = layers.layer_norm(layers.fc(x, 6, num_flatten_dims=2, act="relu"), 2)
        left, right = layers.split(hidden, [2, 4], 2)
        return [
            *saved_models.dense(given),
            layers.batch_norm(x),
            layers.matmul(right, x, transpose_y=True, alpha=0.5),
            layers.elementwise_mul(left, layers.reduce_mean(x, [1, 2]), axis=0),
            layers.argmax(layers.fc([x, left], 5), 1),
            layers.squeeze(layers.unsqueeze(layers.square(x), [1, 0]), [0]),
            layers.reduce_sum(layers.clip(layers.leaky_relu(x), -0.01, 0.5)),
            layers.stack([x[-1], layers.reverse(x, [1, 2])[0]], 1),
            layers.sequence_mask(given.values([2, 0])),
        ]

    check(build)


def test_convolution_and_pooling(check):
    def build(given):
        x = layers.conv2d(given.floats(2, 2, 7, 5), 3, [3, 2], [2, 1], [1, 0])
        return [
            layers.pool2d(x, 2, "avg", 2, 1),
            layers.pool2d(x, 3, "max", 2, "SAME"),
            layers.pool2d(x, global_pooling=True),
        ]

    check(build)


def test_sequence_layers(check):
    def build(given):
        x = layers.concat([words(given), given.floats(8, 2, lod=[LENGTHS])], 1)
        kinds = ["sum", "average", "sqrt", "max", "first", "last"]
        unpadded = layers.sequence_unpad(given.floats(4, 5, 2), given.values(LENGTHS))
        return [
            *(layers.sequence_pool(layers.fc(x, 2), kind, pad_value=7) for kind in kinds),
            *(layers.sequence_conv(x, 2, 3, padding_start=start) for start in (None, -4, 1)),
            layers.sequence_reverse(x * layers.sequence_softmax(layers.fc(x, 1))),
            layers.sequence_last_step(unpadded),
        ]

    check(build)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("variant", [False, True])
def test_lod_recurrences(check, reverse, variant):
    def build(given):
        x, initial = words(given), given.floats(4, 2) if variant else None
        gru = layers.dynamic_gru(
            layers.fc(x, 6), 2, is_reverse=reverse, h_0=initial, origin_mode=variant
        )
        projected = layers.fc(gru, 8, act="tanh" if variant else None)
        lstm, _ = layers.dynamic_lstm(
            projected, 8, initial, initial, use_peepholes=not variant, is_reverse=reverse
        )
        return [gru, lstm]

    kinds = check(build)
    assert kinds.count("GRU") == 1
    # Peepholes make it a Loop.
    assert kinds.count("LSTM" if variant else "Loop") == 1


@pytest.mark.parametrize("cell", [layers.GRUCell, layers.LSTMCell])
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("has_lengths", [False, True])
@pytest.mark.parametrize("time_major", [False, True])
def test_cells(check, cell, reverse, has_lengths, time_major):
    def build(given):
        x = given.floats(5, 4, 3) if time_major else given.floats(4, 5, 3)
        initial = (
            [given.floats(4, 2) for _ in range(2)]
            if cell is layers.LSTMCell
            else given.floats(4, 2)
        )
        lengths = given.values(LENGTHS) if has_lengths else None
        return layers.utils.flatten(layers.rnn(cell(2), x, initial, lengths, time_major, reverse))

    assert cell.__name__.removesuffix("Cell") in check(build)


class OwnGRU(layers.RNNCell):
    state_shape = (2,)

    def __init__(self, mix):
        self.mix = mix

    def call(self, x, h):
        def affine(state, width):
            weight = layers.assign(layers.create_parameter([5, width], "float32"))
            return layers.matmul(layers.concat([x, state], 1), weight)

        r, z = layers.split(layers.sigmoid(affine(h, 4)), 2, 1)
        return [self.mix(z, h, layers.tanh(affine(h * r, 2)), r)] * 2


def own_gru(mix):
    def build(given):
        x, initial, lengths = given.floats(4, 5, 3), given.floats(4, 2), given.values(LENGTHS)
        return list(layers.rnn(OwnGRU(mix), x, initial, lengths))

    return build


@pytest.mark.parametrize(
    "mix",
    [
        lambda z, h, n, r: n + z * (h - n),
        lambda z, h, n, r: h * z - (z - 1) * n,
        lambda z, h, n, r: layers.sums([n, z * h, -1 * (n * z)]),
        lambda z, h, n, r: z * h + layers.scale(z, -1, -1, bias_after_scale=False) * n,
    ],
)
def test_gates_are_found_by_algebra(check, mix):
    assert "GRU" in check(own_gru(mix))


def test_batch_norm_in_a_step_does_not_count_as_overwriting(check):
    class Normalized(layers.GRUCell):
        def call(self, x, state):
            return super().call(layers.batch_norm(x, is_test=True), state)

    check(lambda given: list(layers.rnn(Normalized(2), given.floats(4, 5, 3))))


def test_stacked_cells(check):
    class Stack(layers.RNNCell):
        state_shape = ([2], ([3], [3]))

        def call(self, x, states):
            hidden, lower = layers.GRUCell(2, activation=layers.relu)(x, states[0])
            hidden, upper = layers.LSTMCell(3, bias_attr=False)(
                layers.dropout(hidden, 0.5), states[1]
            )
            return layers.fc(hidden, 2), (lower, tuple(upper))

    def build(given):
        x, lengths = given.floats(4, 5, 3), given.values(LENGTHS)
        basic = fluid.contrib.layers.basic_lstm(x, None, None, 2, 2, lengths, 0.5, True)
        return layers.utils.flatten([layers.rnn(Stack(), x, sequence_length=lengths), basic])

    check(build)


@pytest.mark.parametrize(
    ("name", "filenames"),
    [
        ("gru_classifier", {}),
        ("lstm_combined", {"model_filename": "model", "params_filename": "params"}),
    ],
)
def test_models_that_paddle_saved(tmp_path, name, filenames):
    feed = {"ids": np.arange(20).reshape(4, 5) % 10, "lengths": np.array(LENGTHS)}
    assert {"GRU", "LSTM"} & set(
        compare(PADDLE_MODELS / name, feed, tmp_path / "out.onnx", **filenames)
    )


@pytest.mark.parametrize(
    "mix", [lambda z, h, n, r: n + z * (h + n), lambda z, h, n, r: n + r * (h - n) * z]
)
def test_what_only_resembles_a_gru_is_a_loop(check, mix):
    kinds = check(own_gru(mix))
    assert "Loop" in kinds and "GRU" not in kinds


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda given: [layers.reduce_sum(words(given), 0)], "reduce_sum.*rows"),
        (lambda given: [given.floats(3, 1, lod=[[2], [1, 2]]) * 2], "input0.*nested"),
        (lambda given: [layers.squeeze(given.floats(1, 1, 2), [])], "squeeze.*name the axes"),
        (lambda given: [layers.sampling_id(given.floats(2, 2))], "sampling_id_0.*counterpart"),
        (
            lambda given: [layers.conv2d(layers.cast(given.floats(1, 1, 2, 2), "float64"), 1, 1)],
            "conv2d.*float64",
        ),
    ],
)
def test_what_cannot_be_exported_is_named(tmp_path, build, message):
    export(build, tmp_path)
    with pytest.raises(UnsupportedError, match=message):
        fluid.io.export_onnx(tmp_path, tmp_path / "out.onnx")
    assert not (tmp_path / "out.onnx").exists()


@pytest.mark.parametrize("names", [None, ["scores", "pooled"]])
def test_output_names(tmp_path, names):
    export(saved_models.tagger, tmp_path)
    fluid.io.export_onnx(tmp_path, tmp_path / "out.onnx", output_names=names)
    own = [target.name for target in fluid.io.load_inference_model(tmp_path, None)[2]]
    assert [x.name for x in onnx.load(tmp_path / "out.onnx").graph.output] == (names or own)


@pytest.mark.parametrize(
    ("names", "error", "message"),
    [
        ("ab", TypeError, "list of strings"),
        (["a"], ValueError, "a name for each"),
        (["a", "a"], ValueError, "'a'.*another output"),
        (["a", "input0_lengths"], ValueError, "input0_lengths.*an input"),
        (["a", ""], ValueError, "must be text"),
    ],
)
def test_bad_output_names(tmp_path, names, error, message):
    export(saved_models.tagger, tmp_path)
    with pytest.raises(error, match=message):
        fluid.io.export_onnx(tmp_path, tmp_path / "out.onnx", output_names=names)
