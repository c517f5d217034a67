"""The workloads on Fluid's API: `engine(workload, threads)` returns one step.

Paddle 1.8 runs them too, so only the GRU that resets after its product comes from `fluidc.bench`.
"""

import importlib
import itertools

import numpy as np
from weights import weight
from workloads import (
    CLASSES,
    SOURCE_STEPS,
    VOCABULARY,
    attended_memory,
    dense_batches,
    initial_states,
    ragged_batches,
)


def named(fluid, name):
    return {"param_attr": fluid.ParamAttr(f"{name}.w"), "bias_attr": fluid.ParamAttr(f"{name}.b")}


def gru_cell(fluid, w):
    if w.resets_after:
        from fluidc.bench.parts import ResetAfterGRUCell

        return ResetAfterGRUCell("cell", w.width)
    return fluid.layers.GRUCell(w.width, **named(fluid, "cell"))


def bidirectional_gru(fluid, w, name, x):
    if w.resets_after:
        from fluidc.bench import parts

        return parts.bidirectional_gru(name, x, w.width, resets_after=True)
    layers, directions = fluid.layers, []
    for way in range(2):
        gates = layers.fc(x, 3 * w.width, **named(fluid, f"{name}.{way}.input"))
        names = named(fluid, f"{name}.{way}.state")
        directions.append(layers.dynamic_gru(gates, w.width, is_reverse=way == 1, **names))
    return layers.concat(directions, axis=1)


def fluid_tagger(fluid, w):
    layers = fluid.layers
    words = fluid.data("words", [-1, 1], "int64", lod_level=1)
    h = layers.embedding(words, [VOCABULARY, w.width], param_attr="table")
    for i in range(2):
        h = bidirectional_gru(fluid, w, f"gru.{i}", h)
    feeds = []
    for ids, tags, lengths in ragged_batches(w):
        feed = {
            "words": fluid.create_lod_tensor(ids[:, None], [lengths.tolist()], fluid.CPUPlace())
        }
        feeds.append(dict(feed, y=tags[:, None]) if w.train else feed)
    return layers.fc(h, CLASSES, **named(fluid, "head")), feeds


def fluid_dense(fluid, w):
    layers = fluid.layers

    class NormalisedCell(layers.RNNCell):
        @property
        def state_shape(self):
            return [w.width]

        def call(self, inputs, states):
            names = {"param_attr": ["mix.w_input", "mix.w_state"], "bias_attr": "mix.b"}
            mixed = layers.fc([inputs, states], 2 * w.width, **names)
            mixed = layers.layer_norm(mixed, **named(fluid, "norm"))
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
            memory = layers.fc(memory, w.width, num_flatten_dims=2, **named(fluid, "memory"))
            scores = layers.matmul(layers.unsqueeze(states, [1]), memory, transpose_y=True)
            context = layers.squeeze(layers.matmul(layers.softmax(scores), memory), [1])
            return gru_cell(fluid, w)(layers.concat([inputs, context], 1), states)

    cells = {
        "gru": lambda: gru_cell(fluid, w),
        "lstm": lambda: layers.LSTMCell(w.width, **named(fluid, "cell")),
        "custom": NormalisedCell,
        # The cell that resets after its product is written by hand as well.
        "hand_gru": lambda: gru_cell(fluid, w) if w.resets_after else HandWrittenGRU(),
        "attending_cell": AttentionDecoder,
    }
    given = initial_states(w)
    states = [fluid.data(name, [-1, w.width], "float32") for name in given]
    initial = states[0] if len(states) == 1 else states or None
    x = fluid.data("x", [-1, w.steps, w.width], "float32")
    outputs, _ = layers.rnn(cells[w.model](), x, initial)
    if w.model == "attending_cell":
        given["memory"] = attended_memory(w)
    if not w.train:
        return outputs, [dict(given, x=x) for x, _ in dense_batches(w)]
    logits = layers.fc(layers.reduce_mean(outputs, dim=1), CLASSES, **named(fluid, "head"))
    return logits, [dict(given, x=x, y=y[:, None]) for x, y in dense_batches(w)]


def fluid_step(module, w, **options):
    fluid = importlib.import_module(module)
    main, startup, scope = fluid.Program(), fluid.Program(), fluid.Scope()
    with fluid.program_guard(main, startup), fluid.unique_name.guard():
        result, feeds = (fluid_tagger if w.model == "tagger" else fluid_dense)(fluid, w)
        if w.train:
            label = fluid.data("y", [-1, 1], "int64")
            result = fluid.layers.mean(fluid.layers.softmax_with_cross_entropy(result, label))
            fluid.optimizer.Adam(1e-3, epsilon=w.epsilon).minimize(result)
    exe = fluid.Executor(fluid.CPUPlace())
    exe.run(startup, scope=scope)
    for parameter in main.all_parameters():
        value = weight(parameter.name, *parameter.shape)
        scope.var(parameter.name).get_tensor().set(value, fluid.CPUPlace())
    options.update(scope=scope, return_numpy=False)
    feeds = itertools.cycle(feeds)

    def step():
        return np.asarray(exe.run(main, next(feeds), [result], **options)[0])

    return step


def fluidc(w, threads):
    return fluid_step("fluidc", w)


def paddle18(w, threads):
    return fluid_step("paddle.fluid", w, use_program_cache=True)
