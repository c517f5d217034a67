"""The workloads on Fluid's API: `engine(workload, threads)` returns one step."""

import importlib
import itertools

import numpy as np
from workloads import (
    CLASSES,
    SOURCE_STEPS,
    VOCABULARY,
    attended_memory,
    dense_batch,
    initial_states,
    ragged_batches,
)


def fluid_tagger(fluid, w):
    layers = fluid.layers
    words = fluid.data("words", [-1, 1], "int64", lod_level=1)
    h = layers.embedding(words, [VOCABULARY, w.width])
    for _ in range(2):
        directions = [
            layers.dynamic_gru(layers.fc(h, 3 * w.width), w.width, is_reverse=reverse)
            for reverse in (False, True)
        ]
        h = layers.concat(directions, axis=1)
    feeds = []
    for ids, tags, lengths in ragged_batches(w):
        feed = {
            "words": fluid.create_lod_tensor(ids[:, None], [lengths.tolist()], fluid.CPUPlace())
        }
        feeds.append(dict(feed, y=tags[:, None]) if w.train else feed)
    return layers.fc(h, CLASSES), feeds


def fluid_dense(fluid, w):
    layers = fluid.layers

    class NormalisedCell(layers.RNNCell):
        @property
        def state_shape(self):
            return [w.width]

        def call(self, inputs, states):
            mixed = layers.layer_norm(layers.fc([inputs, states], 2 * w.width))
            gate, candidate = layers.split(mixed, 2, dim=1)
            gate = layers.sigmoid(gate)
            new = gate * states + (1 - gate) * layers.tanh(candidate)
            return new, new

    class HandWrittenGRU(NormalisedCell):
        def call(self, inputs, states):
            reset = layers.sigmoid(layers.fc([inputs, states], w.width))
            update = layers.sigmoid(layers.fc([inputs, states], w.width))
            candidate = layers.tanh(layers.fc([inputs, reset * states], w.width))
            new = update * states + (1 - update) * candidate
            return new, new

    class AttentionDecoder(NormalisedCell):
        def call(self, inputs, states):
            memory = fluid.data("memory", [-1, SOURCE_STEPS, w.width], "float32")
            memory = layers.fc(memory, w.width, num_flatten_dims=2)
            scores = layers.matmul(layers.unsqueeze(states, [1]), memory, transpose_y=True)
            context = layers.squeeze(layers.matmul(layers.softmax(scores), memory), [1])
            return layers.GRUCell(w.width)(layers.concat([inputs, context], 1), states)

    own = {"custom": NormalisedCell, "hand_gru": HandWrittenGRU, "attending_cell": AttentionDecoder}
    built_in = {"gru": layers.GRUCell, "lstm": layers.LSTMCell}
    cell = own[w.model]() if w.model in own else built_in[w.model](w.width)
    x, y = dense_batch(w)
    feed = {"x": x, "memory": attended_memory(w)} if w.model == "attending_cell" else {"x": x}
    given = initial_states(w)
    feed.update(given)
    states = [fluid.data(name, [-1, w.width], "float32") for name in given]
    initial = states[0] if len(states) == 1 else states or None
    outputs, _ = layers.rnn(cell, fluid.data("x", [-1, w.steps, w.width], "float32"), initial)
    if not w.train:
        return outputs, [feed]
    return layers.fc(layers.reduce_mean(outputs, dim=1), CLASSES), [dict(feed, y=y[:, None])]


def fluid_step(module, w, **options):
    fluid = importlib.import_module(module)
    main, startup, scope = fluid.Program(), fluid.Program(), fluid.Scope()
    with fluid.program_guard(main, startup):
        result, feeds = (fluid_tagger if w.model == "tagger" else fluid_dense)(fluid, w)
        if w.train:
            label = fluid.data("y", [-1, 1], "int64")
            result = fluid.layers.mean(fluid.layers.softmax_with_cross_entropy(result, label))
            fluid.optimizer.Adam(1e-3).minimize(result)
    exe = fluid.Executor(fluid.CPUPlace())
    exe.run(startup, scope=scope)
    options.update(scope=scope, return_numpy=False)
    feeds = itertools.cycle(feeds)

    def step():
        return np.asarray(exe.run(main, next(feeds), [result], **options)[0])

    return step


def fluidc(w, threads):
    return fluid_step("fluidc", w)


def paddle18(w, threads):
    return fluid_step("paddle.fluid", w, use_program_cache=True)
