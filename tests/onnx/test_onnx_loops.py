"""Recurrences, decoders and control flow, in onnxruntime and, if it is installed, in OpenVINO."""

import importlib.util
from pathlib import Path

import numpy as np
import pytest
import saved_models
from onnx_support import EACH_RUNTIME, LENGTHS, compare
from recipe_support import record_of, run, write_corpus
from saved_models import PADDLE_MODELS, export

import fluidc as fluid
from fluidc import layers
from fluidc.recipes.word_inputs import WordInputs


@pytest.fixture(params=EACH_RUNTIME)
def runtime(request):
    return request.param


@pytest.fixture
def check(tmp_path, runtime):
    return lambda build: compare(tmp_path, export(build, tmp_path), tmp_path / "out.onnx", runtime)


def sequences(given, width=3, lengths=LENGTHS):
    return given.floats(sum(lengths), width, lod=[lengths])


class TorchGRU(layers.RNNCell):
    def call(self, x, h):
        x_r, x_z, x_n = layers.split(layers.fc(x, 6), 3, 1)
        h_r, h_z, h_n = layers.split(layers.fc(h, 6), 3, 1)
        r, z = layers.sigmoid(x_r + h_r), layers.sigmoid(x_z + h_z)
        h = (1 - z) * layers.tanh(x_n + r * h_n) + z * h
        return h, h


class TorchLSTM(layers.RNNCell):
    def call(self, x, states):
        h, c = states
        recurrent = layers.matmul(h, layers.create_parameter([8, 2], "float32"), transpose_y=True)
        gates = layers.fc(x, 8) + recurrent
        i, f, g, o = (gates[:, start : start + 2] for start in range(0, 8, 2))
        c = layers.sigmoid(f) * c + layers.sigmoid(i) * layers.tanh(g)
        h = layers.sigmoid(o) * layers.tanh(c)
        return h, [h, c]


class UnitGRU(layers.RNNCell):
    def call(self, x, h):
        return [layers.gru_unit(layers.fc(x, 6), h, 6)[0]] * 2


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(
    ("cell", "kind"), [(TorchGRU, "GRU"), (TorchLSTM, "LSTM"), (UnitGRU, "GRU")]
)
def test_other_forms_become_onnx_cells(check, cell, kind, reverse):
    def build(given):
        x, lengths, h = given.floats(4, 5, 3), given.values(LENGTHS), given.floats(4, 2)
        initial = [h, given.floats(4, 2)] if kind == "LSTM" else h
        return layers.utils.flatten(layers.rnn(cell(), x, initial, lengths, is_reverse=reverse))

    kinds = check(build)
    assert kind in kinds and "Loop" not in kinds


@pytest.mark.parametrize("reverse", [False, True])
def test_lod_layers(check, reverse):
    def build(given):
        x = sequences(given)
        return [
            layers.dynamic_gru(layers.fc(x, 6), 2, is_reverse=reverse),
            layers.dynamic_lstm(layers.fc(x, 8), 8, is_reverse=reverse, use_peepholes=False)[0],
            *layers.dynamic_lstm(layers.fc(x, 8), 8, is_reverse=reverse, use_peepholes=False),
            *layers.dynamic_lstmp(layers.fc(x, 12), 12, 2, is_reverse=reverse, cell_clip=0.2),
        ]

    assert check(build).count("Loop") == 2


@pytest.mark.parametrize("name", ["softsign", "relu"])
def test_other_activations_in_cells(check, name):
    def build(given):
        x, activation = given.floats(4, 5, 3), getattr(layers, name)
        cells = [
            layers.GRUCell(2, activation=activation),
            layers.LSTMCell(2, activation=activation),
        ]
        cells.append(layers.GRUCell(2, gate_activation=activation))
        return [layers.rnn(cell, x)[0] for cell in cells]

    assert ("Loop" in check(build)) == (name == "softsign")


def test_a_state_that_grows(check):
    class Growing(layers.RNNCell):
        def call(self, x, seen):
            seen = layers.concat([seen, x], 1)
            return layers.reduce_sum(seen, 1, keep_dim=True), seen

    def build(given):
        x, seen = given.floats(4, 3, 2), given.floats(4, 2)
        x.shape, seen.shape = (-1, -1, 2), (-1, -1)
        return list(layers.rnn(Growing(), x, seen))

    check(build)


def test_static_rnn(check):
    def build(given):
        x, loop = layers.transpose(given.floats(4, 5, 3), [1, 0, 2]), layers.StaticRNN()
        initial = given.floats(4, 2)
        with loop.step():
            step, state = loop.step_input(x), loop.memory(initial)
            loop.update_memory(
                state, new := layers.layer_norm(layers.fc([step, state], 2), epsilon=0.1)
            )
            loop.step_output(layers.gelu(new))
        return [loop()]

    check(build)


def test_dynamic_rnn_sees_only_running_sequences(check):
    def build(given):
        x, source = sequences(given), sequences(given, 2, [1, 2, 3, 2])
        initial, loop = given.floats(4, 2), layers.DynamicRNN()
        with loop.block():
            step, memory = loop.step_input(x), loop.static_input(source)
            state = loop.memory(initial, need_reorder=True)
            scores = layers.fc(layers.tanh(memory + layers.sequence_expand(state, memory)), 1)
            context = layers.sequence_pool(memory * layers.sequence_softmax(scores), "sum")
            centred = step - layers.reduce_mean(step, 0, keep_dim=True)
            loop.update_memory(state, new := layers.fc([centred, context], 2, act="tanh"))
            loop.output(new)
        return [loop()]

    check(build)


def test_crf_decoding(check):
    def build(given):
        x, padded, lengths = sequences(given), given.floats(4, 5, 3), given.values(LENGTHS)
        label = given.ints(8, 1, high=3, lod=[LENGTHS])
        moves = fluid.ParamAttr("moves")
        layers.create_parameter([5, 3], "float32", attr=moves)
        return [
            layers.crf_decoding(x, moves),
            layers.crf_decoding(x, moves, label),
            layers.crf_decoding(padded, moves, length=lengths),
        ]

    check(build)


def embed(ids):
    return fluid.embedding(ids, [5, 2], param_attr="table")


@pytest.mark.parametrize(("impute", "is_varied"), [(False, False), (True, False), (False, True)])
@pytest.mark.parametrize("searches", [False, True])
def test_decoders(check, searches, impute, is_varied):
    def build(given):
        cell, initial = layers.GRUCell(3), given.floats(6, 3)

        def logits(x):
            return layers.fc(x * 8, 5, num_flatten_dims=len(x.shape) - 1)

        if searches:
            decoder = layers.BeamSearchDecoder(cell, 0, 1, 3, embed, logits, 1.5 * is_varied)
        else:
            helper = layers.GreedyEmbeddingHelper(embed, given.ints(6, high=5), 1)
            decoder = layers.BasicDecoder(cell, helper, logits)
        options = {"max_step_num": 5, "impute_finished": impute, "return_length": True}
        options["pad_finished"] = is_varied and not searches
        return layers.utils.flatten(layers.dynamic_decode(decoder, initial, **options))

    check(build)


def test_the_g2p_example(check):
    path = Path(__file__).parents[2] / "examples" / "g2p.py"
    spec = importlib.util.spec_from_file_location("g2p", path)
    spec.loader.exec_module(g2p := importlib.util.module_from_spec(spec))

    def build(given):
        given.feed["word"] = given.rng.integers(0, 3, (4, 6))
        return [g2p.Transcriber("abc", "ABCDE", 16).search(beam_size=3, longest=7)]

    check(build)


@pytest.mark.parametrize("limit", [-9.0, 9.0])
def test_branches(check, limit):
    def build(given):
        x = given.floats(2, 2)
        return [layers.cond(layers.reduce_sum(x) < limit, lambda: layers.fc(x, 2), lambda: x * 2)]

    check(build)


def test_while_with_an_array_that_it_reads(check):
    def build(given):
        x, count = given.floats(2, 3), given.values([3])
        step = layers.fill_constant([1], "int64", 0)
        items, running = layers.array_write(x, step), step < count
        with layers.While(running).block():
            new = layers.fc(layers.array_read(items, step), 3, act="tanh")
            layers.array_write(new, layers.increment(step), items)
            layers.less_than(step, count, cond=running)
        return [*layers.tensor_array_to_tensor(items, 1), layers.array_length(items)]

    check(build)


def test_paddles_beam_search(tmp_path, runtime):
    feed = {"context": np.linspace(-1, 1, 12, dtype="float32").reshape(4, 3)}
    folder = PADDLE_MODELS / "beam_search_decoder"
    compare(folder, feed, tmp_path / "out.onnx", runtime, params_filename="params")


@pytest.mark.parametrize("model", ["crf_tagger", "dynamic_rnn"])
def test_paddles_models_of_sequences(tmp_path, runtime, model):
    folder = PADDLE_MODELS / model
    (name,) = fluid.io.load_inference_model(folder, None)[1]
    words = fluid.create_lod_tensor(np.arange(8)[:, None], [LENGTHS], fluid.CPUPlace())
    compare(folder, {name: words}, tmp_path / "out.onnx", runtime)


@pytest.mark.parametrize("build", [saved_models.recurrent, saved_models.decoder])
def test_an_empty_batch(tmp_path, build):
    feed = {name: np.array(x)[:0] for name, x in export(build, tmp_path).items()}
    compare(tmp_path, feed, tmp_path / "out.onnx")


@pytest.mark.parametrize("lengths", [[], [0, 0]])
def test_no_tokens(tmp_path, lengths):
    def build(given):
        x = sequences(given, lengths=lengths)
        hidden = layers.dynamic_gru(layers.fc(x, 6), 2, is_reverse=True)
        hidden, _ = layers.dynamic_lstm(layers.fc(hidden, 8), 8)
        layers.create_parameter([4, 2], "float32", attr="moves")
        path = layers.crf_decoding(hidden, fluid.ParamAttr("moves"))
        return [path, layers.sequence_last_step(hidden), layers.sequence_pool(hidden, "max")]

    compare(tmp_path, export(build, tmp_path), tmp_path / "out.onnx")


def test_no_steps(tmp_path):
    def build(given):
        return list(layers.rnn(layers.GRUCell(2), given.floats(2, 0, 3), given.floats(2, 2)))

    compare(tmp_path, export(build, tmp_path), tmp_path / "out.onnx")


def test_the_tagger_with_a_crf(tmp_path, runtime):
    corpus, folder = write_corpus("tagger", tmp_path, 20), tmp_path / "tagger"
    options = ["--crf", "--epochs", 1, "--hidden", 8, "--out", folder]
    assert run("train", "tagger", corpus, *options).status == 0
    inputs = WordInputs(2, record_of(folder)["vocabulary"])
    words = ["Mary", "Ann", "saw", "Paris", "Ada", "left", "for", "Paris"]
    feed = inputs.feed(words, LENGTHS, inputs.feature_ids(words))
    compare(folder, feed, tmp_path / "out.onnx", runtime)
