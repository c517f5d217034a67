"""The whole models on fluidc. A builder returns what to fetch, and a maker of the i-th feed."""

import itertools

import numpy as np
from whole_sizes import CYCLE, lengths, mask, reals, voice_layers, words

import fluidc as fluid
from fluidc import layers

MODELS = {}


def model(build):
    MODELS[build.__name__] = build
    return build


def fluidc_step(s, threads):
    main, startup, scope = fluid.Program(), fluid.Program(), fluid.Scope()
    with fluid.program_guard(main, startup):
        result, batch = MODELS[s.model](s)
    exe = fluid.Executor(fluid.CPUPlace())
    exe.run(startup, scope=scope)
    feeds = itertools.cycle([batch(i) for i in range(CYCLE)])
    fetches = result if isinstance(result, list) else [result]
    return lambda: exe.run(main, next(feeds), fetches, scope=scope)


def ragged(rows, sizes):
    return fluid.create_lod_tensor(rows, [sizes.tolist()], fluid.CPUPlace())


def word_loss(logits, labels):
    return layers.softmax_with_cross_entropy(logits, layers.unsqueeze(labels, [2]))


@model
def word_lm_train(s):
    x, y = (fluid.data(name, [-1, s.steps], "int64") for name in "xy")
    h = fluid.embedding(x, [s.vocabulary, s.width])
    for _ in range(2):
        h = layers.dropout(h, 0.2, dropout_implementation="upscale_in_train")
        h, _ = layers.rnn(layers.LSTMCell(s.width), h)
    loss = layers.mean(word_loss(layers.fc(h, s.vocabulary, num_flatten_dims=2), y))
    fluid.optimizer.SGD(0.1, grad_clip=fluid.clip.GradientClipByGlobalNorm(5.0)).minimize(loss)
    shape = s.batch, s.steps
    return loss, lambda i: {"x": words(s, i, *shape), "y": words(s, i + 50, *shape)}


def translator(s):
    class Attending(layers.RNNCell):
        def __init__(self):
            self.gru = layers.GRUCell(s.width)

        def call(self, inputs, state, memory, keys, penalty):
            query = layers.unsqueeze(
                layers.fc(state, s.width, param_attr="query", bias_attr=False), [1]
            )
            scores = layers.fc(layers.tanh(keys + query), 1, 2, param_attr="score", bias_attr=False)
            weights = layers.softmax(layers.squeeze(scores, [2]) + penalty)
            context = layers.reduce_sum(layers.elementwise_mul(memory, weights, axis=0), dim=1)
            return self.gru(layers.concat([inputs, context], axis=1), state)

    source, sizes = fluid.data("source", [-1, -1], "int64"), fluid.data("sizes", [-1], "int64")
    embedded = fluid.embedding(source, [s.vocabulary, s.width])
    memory, state = layers.rnn(layers.GRUCell(s.width), embedded, sequence_length=sizes)
    penalty = (layers.sequence_mask(sizes, dtype="float32") - 1.0) * 1e9
    keys = layers.fc(memory, s.width, 2, bias_attr=False)
    context = {"memory": memory, "keys": keys, "penalty": penalty}

    def embed(ids):
        return fluid.embedding(ids, [s.vocabulary, s.width], param_attr="target")

    def project(h):
        return layers.fc(h, s.vocabulary, len(h.shape) - 1, param_attr="out.w", bias_attr="out.b")

    def batch(i):
        n = lengths(s, i)
        return {"source": words(s, i, s.batch, n.max()), "sizes": n}

    return Attending(), state, context, embed, project, batch


@model
def translate_train(s):
    cell, state, context, embed, project, source_batch = translator(s)
    x, y = (fluid.data(name, [-1, -1], "int64") for name in "xy")
    real = fluid.data("real", [-1, -1])
    outputs, _ = layers.rnn(cell, embed(x), state, **context)
    losses = layers.squeeze(word_loss(project(outputs), y), [2])
    loss = layers.reduce_sum(losses * real) / layers.reduce_sum(real)
    fluid.optimizer.Adam(1e-3).minimize(loss)

    def batch(i):
        m = mask(lengths(s, i + 20))
        return dict(source_batch(i), x=words(s, i, *m.shape), y=words(s, i + 9, *m.shape), real=m)

    return loss, batch


@model
def translate_beam(s):
    cell, state, context, embed, project, batch = translator(s)
    decoder = layers.BeamSearchDecoder(cell, 0, 1, s.beam, embedding_fn=embed, output_fn=project)
    tiled = {k: decoder.tile_beam_merge_with_batch(v, s.beam) for k, v in context.items()}
    return layers.dynamic_decode(decoder, state, max_step_num=s.steps - 1, **tiled)[0], batch


@model
def generate(s):
    first, state = fluid.data("first", [-1], "int64"), fluid.data("state", [-1, s.width])
    helper = layers.GreedyEmbeddingHelper(
        lambda ids: fluid.embedding(ids, [s.vocabulary, s.width], param_attr="table"), first, -1
    )
    decoder = layers.BasicDecoder(
        layers.GRUCell(s.width), helper, lambda h: layers.fc(h, s.vocabulary)
    )
    outputs = layers.dynamic_decode(decoder, state, max_step_num=s.steps - 1)[0]
    return outputs.sample_ids, lambda i: {"first": words(s, i, 1), "state": reals(i, 1, s.width)}


@model
def crf_train(s):
    x, y = (fluid.data(name, [-1, 1], "int64", lod_level=1) for name in "xy")
    h = layers.embedding(x, [s.vocabulary, s.width])
    h = layers.concat(
        [
            layers.dynamic_gru(layers.fc(h, 3 * s.width), s.width, is_reverse=r)
            for r in (False, True)
        ],
        1,
    )
    loss = layers.mean(
        layers.linear_chain_crf(layers.fc(h, s.tags), y, fluid.ParamAttr("transitions"))
    )
    fluid.optimizer.Adam(1e-3).minimize(loss)

    def batch(i):
        n = lengths(s, i)
        ids = words(s, i, n.sum(), 1)
        return {"x": ragged(ids, n), "y": ragged(ids % s.tags, n)}

    return loss, batch


@model
def speech_train(s):
    h = fluid.data("x", [-1, s.features], lod_level=1)
    y = fluid.data("y", [-1, 1], "int32", lod_level=1)
    for _ in range(2):
        gates = [layers.fc(h, 4 * s.width, bias_attr=False) for _ in range(2)]
        ways = [
            layers.dynamic_lstm(g, 4 * s.width, use_peepholes=False, is_reverse=r)[0]
            for g, r in zip(gates, (False, True), strict=True)
        ]
        h = layers.concat(ways, 1)
    loss = layers.mean(layers.warpctc(layers.fc(h, s.tags), y))
    fluid.optimizer.Adam(1e-3).minimize(loss)

    def batch(i):
        n = lengths(s, i)
        labels = (1 + np.arange((n // 6).sum()) % (s.tags - 1)).astype("int32")[:, None]
        frames = reals(i, n.sum(), s.features)
        return {"x": ragged(frames, n), "y": ragged(labels, n // 6)}

    return loss, batch


@model
def forecast_train(s):
    x, y = fluid.data("x", [-1, s.steps, s.features]), fluid.data("y", [-1, s.horizon])
    h, _ = layers.rnn(layers.LSTMCell(s.width), x)
    h, _ = layers.rnn(layers.LSTMCell(s.width), h)
    loss = layers.mse_loss(layers.fc(h[:, -1], s.horizon), y)
    fluid.optimizer.RMSProp(1e-3).minimize(loss)
    shape = s.batch, s.steps, s.features
    return loss, lambda i: {"x": reals(i, *shape), "y": reals(i, s.batch, s.horizon)}


@model
def text_cnn_train(s):
    x, y = fluid.data("x", [-1, s.steps], "int64"), fluid.data("y", [-1, 1], "int64")
    h = layers.unsqueeze(fluid.embedding(x, [s.vocabulary, s.width]), [1])
    maps = [layers.conv2d(h, s.filters, [size, s.width], act="relu") for size in (3, 4, 5)]
    pooled = layers.concat(
        [layers.pool2d(m, pool_type="max", global_pooling=True) for m in maps], 1
    )
    loss = layers.mean(
        layers.cross_entropy(layers.fc(layers.dropout(pooled, 0.5), 4, act="softmax"), y)
    )
    fluid.optimizer.Adagrad(0.01).minimize(loss)
    return loss, lambda i: {"x": words(s, i, s.batch, s.steps), "y": words(s, i, s.batch, 1) % 4}


@model
def attention_train(s):
    x, y = fluid.data("x", [-1, s.steps], "int64"), fluid.data("y", [-1, 1], "int64")
    h, size = fluid.embedding(x, [s.vocabulary, s.width]), s.width // s.heads

    def heads(v):
        return layers.transpose(
            layers.reshape(layers.fc(v, s.width, 2), [0, 0, s.heads, size]), [0, 2, 1, 3]
        )

    for _ in range(2):
        weights = layers.softmax(
            layers.matmul(heads(h), heads(h), transpose_y=True, alpha=size**-0.5)
        )
        mixed = layers.reshape(
            layers.transpose(layers.matmul(weights, heads(h)), [0, 2, 1, 3]), [0, 0, s.width]
        )
        h = layers.layer_norm(h + layers.fc(mixed, s.width, 2), begin_norm_axis=2)
        wide = layers.fc(h, 4 * s.width, 2, act="gelu")
        h = layers.layer_norm(h + layers.fc(wide, s.width, 2), begin_norm_axis=2)
    loss = layers.mean(
        layers.softmax_with_cross_entropy(layers.fc(layers.reduce_mean(h, dim=1), 4), y)
    )
    fluid.optimizer.Adam(1e-3).minimize(loss)
    return loss, lambda i: {"x": words(s, i, s.batch, s.steps), "y": words(s, i, s.batch, 1) % 4}


@model
def stream_step(s):
    h, states = fluid.data("x", [-1, s.features]), []
    for name in "ab":
        h, state = layers.GRUCell(s.width)(h, fluid.data(name, [-1, s.width]))
        states.append(state)
    feed = {"x": reals(0, 1, s.features), "a": reals(1, 1, s.width), "b": reals(2, 1, s.width)}
    return [layers.fc(h, s.features, act="sigmoid"), *states], lambda i: feed


@model
def voice_step(s):
    x = layers.unsqueeze(fluid.data("x", [-1, s.features]), [1, 2])
    x = layers.squeeze(layers.pad2d(x, [0, 0, 0, s.width // 2], "reflect"), [2])
    bins = s.width + 1
    x = layers.conv1d(x, 2 * bins, 2 * s.width, s.width, bias_attr=False)
    x = layers.sqrt(layers.square(x[:, :bins]) + layers.square(x[:, bins:]))
    for _, filters, stride in voice_layers(s):
        x = layers.conv1d(x, filters, 3, stride, 1, act="relu")
    states = [fluid.data(name, [-1, s.width]) for name in "hc"]
    h, states = layers.LSTMCell(s.width)(x[:, :, 0], states)
    speech = layers.conv1d(layers.unsqueeze(layers.relu(h), [2]), 1, 1, act="sigmoid")
    feed = {"x": reals(0, 1, s.features), "h": reals(1, 1, s.width), "c": reals(2, 1, s.width)}
    return [speech, *states], lambda i: feed
