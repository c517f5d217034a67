"""Frames and chunks give what the whole sequence gives, and all else is refused."""

import itertools
import re
from pathlib import Path

import numpy as np
import pytest
from support import Given, flags

import fluidc as fluid
from fluidc import layers
from fluidc.contrib.layers import basic_gru, basic_lstm

PADDLE_MODELS = Path(__file__).parents[1] / "parity" / "models"
BATCH, LENGTH, WIDTH = 3, 12, 4


def gru(x, **options):
    return layers.rnn(layers.GRUCell(WIDTH), x, **options)[0]


def causal(x, window=3, **options):
    return layers.conv1d(x, WIDTH, window, padding="causal", data_format="NLC", **options)


def swapped(x):
    return layers.transpose(x, [1, 0, 2])


def static_rnn(x):
    x, loop = swapped(x), layers.StaticRNN()
    with loop.step():
        step = loop.step_input(x)
        old = loop.memory(shape=[-1, WIDTH], batch_ref=step, init_value=0.5)
        new = layers.fc([step, old], WIDTH, act="tanh")
        loop.update_memory(old, new)
        loop.output(new + old)
    return swapped(loop())


def channels_first(x):
    x = layers.conv1d(layers.transpose(x, [0, 2, 1]), 6, 2, padding="causal", dilation=3, groups=2)
    return layers.transpose(layers.batch_norm(x, act="relu"), [0, 2, 1])


def spectrogram(x):
    image = layers.conv2d(layers.unsqueeze(x, [1]), 2, 3, padding=[2, 0, 1, 1])
    image = layers.pool2d(image, 2, pool_stride=2)
    return gru(layers.reshape(layers.transpose(image, [0, 2, 1, 3]), [0, 0, WIDTH]))


def frame_by_frame(x):
    first, second = layers.split(layers.layer_norm(gru(x), begin_norm_axis=2), 2, -1)
    both = layers.reduce_max(layers.stack([first, layers.dropout(second, 0.5)], 1), 1)
    return layers.softmax(layers.concat([both, x[:, :, 1:]], 2))


def learnt_start(x):
    ones = layers.fill_constant_batch_size_like(x, [-1, WIDTH], "float32", 1)
    return gru(x, initial_states=ones * layers.create_parameter([WIDTH], "float32"))


def overwritten(x):
    hidden = gru(x)
    return layers.assign(hidden * 2, hidden)


def merged_before_time(x):
    heads = layers.transpose(layers.reshape(gru(x), [0, 0, 2, 2]), [0, 2, 3, 1])
    return layers.transpose(layers.reshape(heads, [0, WIDTH, x.shape[1]]), [0, 2, 1])


def scaled_by_a_parameter(x):
    return x * layers.expand_as(layers.create_parameter([1, 1, WIDTH], "float32"), gru(x))


PADDED = {
    "overwritten": overwritten,
    "merged before time": merged_before_time,
    "expand_as": scaled_by_a_parameter,
    "gru": gru,
    "stacked": lambda x: layers.fc(layers.rnn(layers.LSTMCell(5), gru(x) + x)[0], 2, 2),
    "time major": lambda x: swapped(gru(swapped(x), time_major=True)),
    "StaticRNN": static_rnn,
    "basic_gru": lambda x: basic_gru(x, None, 5, num_layers=2, dropout_prob=0.5)[0],
    "basic_lstm": lambda x: basic_lstm(x, None, None, 5, num_layers=2)[0],
    "convolutions": lambda x: causal(causal(x, act="tanh") + x, dilation=4),
    "channels first": channels_first,
    "convolution and gru": lambda x: causal(gru(causal(x))),
    "frame by frame": frame_by_frame,
    "learnt start": learnt_start,
    "reshaped": lambda x: layers.reshape(gru(x), [-1 if x.shape[1] > 0 else 0, x.shape[1], 2, 2]),
    "strided": lambda x: gru(causal(x, 5, stride=2)),
    "spectrogram": spectrogram,
}


def run_whole(feed, fetches):
    program = fluid.default_main_program().clone(for_test=True)
    return list(map(np.array, fluid.Executor().run(program, feed, fetches, return_numpy=False)))


def started(fetches, folder=None, feeds=("x",)):
    """A Stream of the default program, or of its saved model, with random weights."""
    Given().start()
    if folder is None:
        return fluid.Stream(fluid.default_main_program(), fetches)
    fluid.io.save_inference_model(folder, feeds, fetches, fluid.Executor())
    return fluid.Stream.from_model(folder)


def reals(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype("float32")


def assert_close(found, expected):
    assert np.shape(found) == np.shape(expected)
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("is_saved", [False, True])
@pytest.mark.parametrize("declared", [-1, LENGTH])
@pytest.mark.parametrize("name", PADDED)
def test_padded_models(name, declared, is_saved, tmp_path):
    out = PADDED[name](fluid.data("x", [-1, declared, WIDTH]))
    stream, x = started([out], tmp_path if is_saved else None), reals(BATCH, LENGTH, WIDTH)
    (whole,) = run_whole({"x": x}, [out])
    chunks = [stream.step({"x": chunk})[0] for chunk in np.split(x, [2, 8], 1)]
    assert_close(np.concatenate(chunks, 1), whole)
    stream.reset()
    if whole.shape[1] == LENGTH:
        assert_close(np.stack([stream.step({"x": x[:, t]})[0] for t in range(LENGTH)], 1), whole)
    else:
        with pytest.raises(ValueError, match="'x' must hold at least 2 frames, or a multiple"):
            stream.step({"x": x[:, :3]})


def dynamic_rnn(x):
    loop = layers.DynamicRNN()
    with loop.block():
        step = loop.step_input(x)
        old = loop.memory(shape=[5], value=0.25)
        new = layers.fc([step, old], 5, act="tanh")
        loop.update_memory(old, new)
        loop.output(layers.fc(new, 2))
    return loop()


RAGGED = {
    "gru": lambda x: layers.dynamic_gru(layers.fc(x, 15), 5),
    "lstm": lambda x: layers.dynamic_lstm(layers.fc(x, 20), 20)[0],
    "lstmp": lambda x: layers.dynamic_lstmp(layers.fc(x, 20), 20, 3)[0],
    "DynamicRNN": dynamic_rnn,
    "stacked": lambda x: dynamic_rnn(layers.concat([x, RAGGED["gru"](x)], 1)),
}


def ragged(sequences):
    return fluid.create_lod_tensor(np.concatenate(sequences), [list(map(len, sequences))], None)


@pytest.mark.parametrize("is_saved", [False, True])
@pytest.mark.parametrize("name", RAGGED)
def test_models_of_sequences(name, is_saved, tmp_path):
    out = RAGGED[name](fluid.data("x", [-1, WIDTH], lod_level=1))
    fetches = [out, layers.sequence_last_step(out)]
    stream, x = started(fetches, tmp_path if is_saved else None), reals(BATCH, LENGTH, WIDTH)
    whole = run_whole({"x": ragged(x)}, fetches)[0].reshape(BATCH, LENGTH, -1)
    cuts = [2, 7, 4]
    steps, last = stream.step({"x": ragged([x[n, :cut] for n, cut in enumerate(cuts)])})
    assert steps.recursive_sequence_lengths() == [cuts]
    assert_close(np.array(steps), np.concatenate([whole[n, :cut] for n, cut in enumerate(cuts)]))
    assert_close(last, whole[range(BATCH), np.subtract(cuts, 1)])
    for ahead in range(3):
        places = range(BATCH), np.add(cuts, ahead)
        assert_close(stream.step({"x": x[places]})[0], whole[places])
    with pytest.raises(ValueError, match=r"none of them empty, but has the lengths \[\[1, 0, 1"):
        stream.step({"x": ragged([x[0, :1], x[1, :0], x[2, :1]])})


def test_final_states_are_those_of_the_frames_so_far_and_lengths_are_not_fed():
    x, lengths = fluid.data("x", [-1, -1, WIDTH]), fluid.data("lengths", [-1], "int64")
    outputs, state = layers.rnn(layers.GRUCell(5), x, sequence_length=lengths)
    fetches = [layers.fc(state, 2), outputs[:, -1]]
    stream, values = started(fetches), reals(BATCH, LENGTH, WIDTH)
    for t in range(4):
        expected = run_whole({"x": values[:, : t + 1], "lengths": np.full(BATCH, t + 1)}, fetches)
        for pair in zip(stream.step({"x": values[:, t]}), expected, strict=True):
            assert_close(*pair)
    with pytest.raises(ValueError, match=r"step takes the feeds \['x'\], but got \['x', 'lengths"):
        stream.step({"x": values, "lengths": np.full(BATCH, 2)})


def test_a_mask_of_the_lengths_is_all_ones():
    x, lengths = fluid.data("x", [-1, -1, WIDTH]), fluid.data("lengths", [-1], "int64")
    mask = layers.sequence_mask(lengths, layers.shape(swapped(x))[0], "float32")
    out = layers.elementwise_mul(gru(x, sequence_length=lengths), mask, axis=0)
    stream, values = started([out]), reals(BATCH, LENGTH, WIDTH)
    (whole,) = run_whole({"x": values, "lengths": np.full(BATCH, LENGTH)}, [out])
    chunks = [stream.step({"x": chunk})[0] for chunk in np.split(values, [5], 1)]
    assert_close(np.concatenate(chunks, 1), whole)


class Attending(layers.RNNCell):
    state_shape = (WIDTH,)

    def call(self, x, state, memory):
        scores = layers.matmul(layers.unsqueeze(state, [1]), memory, transpose_y=True)
        context = layers.squeeze(layers.matmul(layers.softmax(scores), memory), [1])
        new = layers.fc([x, context], WIDTH, act="tanh")
        return new, new


def test_feeds_without_time_and_first_states_from_a_feed():
    x, y = (fluid.data(name, [-1, -1, WIDTH]) for name in "xy")
    memory, start = fluid.data("memory", [-1, -1, WIDTH]), fluid.data("start", [-1, 2])
    out = layers.rnn(Attending(), x, layers.fc(start, WIDTH), memory=memory)[0] * y
    stream, values = started([out]), reals(BATCH, LENGTH, WIDTH)
    fixed, first = {"memory": reals(BATCH, 5, WIDTH)}, {"start": reals(BATCH, 2)}
    (whole,) = run_whole({"x": values, "y": -values, **fixed, **first}, [out])
    frames = [{"x": values[:, t], "y": -values[:, t], **fixed} for t in range(LENGTH)]
    with pytest.raises(ValueError, match=r"need \['start'\]: call reset"):
        stream.step(frames[0])
    stream.reset(feed=first)
    assert_close(np.stack([stream.step(frame)[0] for frame in frames], 1), whole)
    with pytest.raises(ValueError, match="feed 'y' must have the streams, frames and form of 'x'"):
        stream.step({"x": values, "y": values[:, :1], **fixed})


@pytest.mark.parametrize("is_static", [True, False])
def test_a_dynamic_rnn_with_a_row_for_each_sequence(is_static):
    x, speaker = fluid.data("x", [-1, WIDTH], lod_level=1), fluid.data("speaker", [-1, WIDTH])
    loop, first = layers.DynamicRNN(), layers.tanh(speaker)
    with loop.block():
        step, old = loop.step_input(x), loop.memory(first, need_reorder=True)
        new = layers.tanh(step + old * (loop.static_input(speaker) if is_static else speaker))
        loop.update_memory(old, new)
        loop.output(new)
    if not is_static:
        with pytest.raises(ValueError, match="must read 'speaker' through static_input"):
            started([loop()])
        return
    stream, values, fixed = started([loop()]), reals(2, 4, WIDTH), {"speaker": reals(2, WIDTH)}
    (whole,) = run_whole({"x": ragged(values), **fixed}, [loop()])
    stream.step({"x": ragged([values[0, :1], values[1, :3]]), **fixed})
    (rest,) = stream.step({"x": ragged([values[0, 1:], values[1, 3:]]), **fixed})
    assert_close(np.array(rest), whole[[1, 2, 3, 7]])


def test_a_training_program_streams_and_stays_as_it_was():
    out = layers.dropout(gru(fluid.data("x", [-1, LENGTH, WIDTH])), 0.5)
    fluid.optimizer.Adam().minimize(layers.mse_loss(out, fluid.data("y", [-1, LENGTH, WIDTH])))
    before, x = str(fluid.default_main_program()), reals(1, LENGTH, WIDTH)
    stream = started([out])
    (whole,) = run_whole({"x": x}, [out])
    assert_close(stream.step({"x": x[:, :5]})[0], whole[:, :5])
    with flags(disable_passes="all"):
        assert_close(stream.step({"x": x[:, 5:]})[0], whole[:, 5:])
    assert str(fluid.default_main_program()) == before


@pytest.mark.parametrize("name", ["gru_classifier", "dynamic_rnn"])
def test_models_that_paddle_saved(name):
    stream, ids = fluid.Stream.from_model(PADDLE_MODELS / name), np.array([[1, 4, 2], [3, 0, 5]])
    executor = fluid.Executor()
    program, _, targets = fluid.io.load_inference_model(PADDLE_MODELS / name, executor)
    for t in range(3):
        so_far = ids[:, : t + 1]
        if name == "gru_classifier":
            feed, frame = {"ids": so_far, "lengths": np.full(2, t + 1)}, {"ids": ids[:, t]}
        else:
            feed, frame = {"words": ragged(so_far[..., None])}, {"words": ids[:, t, None]}
        assert_close(stream.step(frame)[0], executor.run(program, feed, targets)[0])


@pytest.mark.parametrize(
    ("name", "files", "message"),
    [
        ("crf_tagger", {}, "gru: it runs backwards.*\n  it makes 'gru_1.tmp_0'"),
        (
            "lstm_combined",
            {"model_filename": "model", "params_filename": "params"},
            "recurrent: it runs backwards",
        ),
        ("beam_search_decoder", {"params_filename": "params"}, "while: "),
    ],
)
def test_models_of_paddle_that_cannot_be_streamed(name, files, message):
    with pytest.raises(ValueError, match=f"cannot stream {message}"):
        fluid.Stream.from_model(PADDLE_MODELS / name, **files)


def final(x):
    return layers.rnn(layers.GRUCell(WIDTH), x)[1]


def with_attention(x):
    return layers.rnn(Attending(), x, memory=x)[0]


def positions(x):
    return x + layers.create_parameter([LENGTH, WIDTH], "float32")


def size(number):
    return layers.fill_constant([1], "int32", number)


def lengths_of(x):
    return fluid.data("lengths", [-1], "int64") - 1


class Centring(layers.RNNCell):
    state_shape = (WIDTH,)

    def call(self, x, state):
        return state, state + x - layers.reduce_mean(x, 0)


REFUSED = [
    ("rnn: it runs backwards", lambda x: gru(x, is_reverse=True)),
    ("basic_gru: it runs backwards", lambda x: basic_gru(x, None, 2, bidirectional=True)[0]),
    ("reduce_mean: it works across time", lambda x: layers.reduce_mean(gru(x), 1)),
    ("reduce_max: it works across time", lambda x: gru(x - layers.reduce_max(x, 1, True))),
    ("reduce_mean: it works across the batch", lambda x: layers.rnn(Centring(), x)[0]),
    ("softmax: it works across time", lambda x: layers.softmax(gru(x), axis=1)),
    ("cumsum: it works across time", lambda x: gru(layers.cumsum(x, 1))),
    ("flip: it works across time", lambda x: gru(layers.flip(x, [1]))),
    ("slice: it works across time", lambda x: gru(x)[:, 0]),
    ("slice: it works across time", lambda x: gru(x)[:, -2:]),
    ("slice: it works across time", lambda x: gru(x[:, -1:])),
    ("mul: it works across time", lambda x: layers.fc(gru(x), 2)),
    ("layer_norm: it works across time", lambda x: layers.layer_norm(gru(x))),
    ("concat: it works across time", lambda x: gru(layers.concat([x, x], 1))),
    ("reshape2: it works across time", lambda x: layers.reshape(gru(x), [-1, WIDTH])),
    ("reshape2: it works across time", lambda x: layers.reshape(gru(x), [0, WIDTH, LENGTH])),
    ("matmul: it relates every frame", lambda x: layers.matmul(gru(x), x, transpose_y=True)),
    ("rnn: every step needs 'x'", with_attention),
    ("rnn: every step needs", lambda x: gru(x, initial_states=final(x))),
    ("elementwise_add: every frame needs", lambda x: x + layers.unsqueeze(final(x), [1])),
    ("elementwise_add: '.*' is not fed, but differs along time", lambda x: gru(positions(x))),
    (
        "add_position_encoding: it is not known",
        lambda x: gru(layers.add_position_encoding(x, 1, 1)),
    ),
    ("row_conv: it is not known", lambda x: layers.row_conv(gru(x), 2)),
    ("rnn: its sequence_length must be a feed", lambda x: gru(x, sequence_length=lengths_of(x))),
    ("uniform_random: it draws", lambda x: gru(x) + layers.uniform_random([WIDTH])),
    ("reshape2: it works across time", lambda x: layers.reshape(gru(x), [0, size(LENGTH), 2, 2])),
    ("roll: it works across time", lambda x: layers.roll(gru(x), LENGTH, 1)),
    ("prelu: it works across time", lambda x: layers.prelu(gru(x), "element")),
    ("tril_triu: it works across time", lambda x: layers.tril(gru(x))),
    ("squeeze2: it works across time", lambda x: layers.squeeze(gru(x), [])),
    ("conv2d: it is not causal", lambda x: layers.conv1d(x, 2, 3, padding="same")),
    (
        "conv2d: its window along time is not causal",
        lambda x: gru(layers.conv1d(x, 2, 3, padding="same", data_format="NLC")),
    ),
    (
        "conv2d: its window along time is not causal",
        lambda x: layers.conv1d(causal(x), 2, 3, data_format="NLC"),
    ),
    (
        "pool2d: its window along time is not causal",
        lambda x: layers.pool2d(layers.unsqueeze(gru(x), [1]), global_pooling=True),
    ),
]
REFUSED_SEQUENCES = [
    ("gru: it runs backwards", lambda x: layers.dynamic_gru(layers.fc(x, 6), 2, is_reverse=True)),
    ("sequence_pool: it pools over time", lambda x: layers.sequence_pool(dynamic_rnn(x), "max")),
    ("sequence_conv: it is not known", lambda x: dynamic_rnn(layers.sequence_conv(x, 2))),
    ("sequence_reverse: it is not known", lambda x: dynamic_rnn(layers.sequence_reverse(x))),
    ("reduce_sum: it works across the sequences", lambda x: layers.reduce_sum(dynamic_rnn(x), 0)),
]


@pytest.mark.parametrize(("message", "build"), REFUSED + REFUSED_SEQUENCES)
def test_refusals_name_the_operator_and_the_line(message, build):
    is_padded = (message, build) in REFUSED
    shape = [-1, LENGTH, WIDTH] if is_padded else [-1, WIDTH]
    out = build(fluid.data("x", shape, lod_level=0 if is_padded else 1))
    pattern = f"cannot stream {message}.*\n  built at {re.escape(__file__)}:"
    with pytest.raises(ValueError, match=pattern):
        fluid.Stream(fluid.default_main_program(), out)


def test_a_fetch_must_follow_the_frames():
    x, y = (fluid.data(name, [-1, -1, WIDTH]) for name in "xy")
    with pytest.raises(ValueError, match="no recurrence and no causal convolution"):
        fluid.Stream(fluid.default_main_program(), layers.tanh(x))
    with pytest.raises(ValueError, match="depends on no frame"):
        fluid.Stream(fluid.default_main_program(), [gru(x), layers.cumsum(y, 1)])


def last(x):
    return len(x.shape) - 1


SHUFFLES = {
    "transpose": lambda x, axis: layers.transpose(x, np.roll(range(last(x) + 1), axis).tolist()),
    "softmax": lambda x, axis: layers.softmax(x, axis=axis),
    "reduce": lambda x, axis: layers.reduce_sum(x, axis - last(x) - 1),
    "broadcast": lambda x, axis: x - layers.reduce_mean(x, axis, True),
    "unsqueeze": lambda x, axis: layers.unsqueeze(x, [axis]),
    "stack": lambda x, axis: layers.stack([x, x * 2], axis),
    "index": lambda x, axis: x[(*[slice(None)] * axis, -1)],
    "merge": lambda x, axis: layers.reshape(x, [0] * axis + [-1]),
    "product": lambda x, axis: layers.matmul(x, x, axis == 0, axis != 0),
}


@pytest.mark.parametrize(("first", "second"), list(itertools.product(SHUFFLES, repeat=2)))
def test_whatever_is_accepted_is_right(first, second):
    hidden, x = gru(fluid.data("x", [-1, -1, WIDTH])), reals(BATCH, 5, WIDTH)
    Given().start()
    for axes in itertools.product(range(3), range(2)):
        inner = SHUFFLES[first](hidden, axes[0])
        out = SHUFFLES[second](inner, min(axes[1], last(inner)))
        try:
            stream = fluid.Stream(fluid.default_main_program(), out)
        except ValueError as error:
            assert "cannot stream" in str(error)
            continue
        program = fluid.default_main_program()
        (whole,) = fluid.Executor().run(program, {"x": x}, [out], use_prune=True)
        parts = [stream.step({"x": chunk})[0] for chunk in np.split(x, [2], 1)]
        grown = np.flatnonzero(np.not_equal(parts[0].shape, whole.shape))
        assert_close(np.concatenate(parts, grown[0]) if len(grown) else parts[-1], whole)


def only_at(axis, value, others):
    return [value if each == axis else others for each in range(3)]


ALONG_AN_AXIS = {
    "argmax": lambda x, axis: layers.argmax(x, axis),
    "argsort": lambda x, axis: layers.argsort(x, axis)[1],
    "expand": lambda x, axis: layers.expand(x, only_at(axis, 2, 1)),
    "l2_normalize": lambda x, axis: layers.l2_normalize(x, axis),
    "layer_norm": lambda x, axis: layers.layer_norm(x, begin_norm_axis=max(axis, 1)),
    "pad": lambda x, axis: layers.pad(x, np.ravel(only_at(axis, (1, 0), (0, 0))).tolist()),
    "reverse": lambda x, axis: layers.reverse(x, axis),
    "roll": lambda x, axis: layers.roll(x, 1, axis),
    "strided_slice": lambda x, axis: layers.strided_slice(x, [axis], [0], [3], [2]),
    "unstack": lambda x, axis: layers.unstack(x, axis)[1],
    "split": lambda x, axis: layers.split(x, [1, -1], axis)[1],
}
ON_FEATURES = {
    "topk": lambda x: layers.topk(x, 2)[0],
    "one_hot": lambda x: fluid.one_hot(layers.argmax(x, 2), WIDTH),
    "prelu": lambda x: layers.prelu(x, "all"),
    "comparison": lambda x: layers.cast(x > layers.zeros_like(x), "float32"),
    "matmul": lambda x: layers.matmul(
        x, layers.create_parameter([2, WIDTH], "float32"), False, True
    ),
    "cross entropy": lambda x: layers.softmax_with_cross_entropy(x, layers.softmax(x), True),
    "pad2d": lambda x: layers.pad2d(layers.unsqueeze(x, [3]), [1, 1, 0, 0], "reflect"),
}


def assert_streams(out):
    stream, x = started([out]), reals(BATCH, LENGTH, WIDTH)
    chunks = [stream.step({"x": chunk})[0] for chunk in np.split(x, [5], 1)]
    assert_close(np.concatenate(chunks, 1), run_whole({"x": x}, [out])[0])


@pytest.mark.parametrize("name", ALONG_AN_AXIS)
@pytest.mark.parametrize("axis", range(3))
def test_operators_are_streamed_along_the_features_only(name, axis):
    out = ALONG_AN_AXIS[name](gru(fluid.data("x", [BATCH, LENGTH, WIDTH])), axis)
    if axis == 2:
        assert_streams(out)
    else:
        with pytest.raises(ValueError, match="it works across"):
            started([out])


@pytest.mark.parametrize("name", ON_FEATURES)
def test_operators_on_the_features(name):
    assert_streams(ON_FEATURES[name](gru(fluid.data("x", [-1, -1, WIDTH]))))
