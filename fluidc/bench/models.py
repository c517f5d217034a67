"""The whole models of `sizes.py`. A builder returns what to fetch."""

import itertools
from collections.abc import Callable
from typing import Any

import fluidc as fluid
from fluidc.bench.parts import bidirectional_gru, dense, gru_cell, named, ragged
from fluidc.bench.sizes import FILTER_SIZES, TEXT_CLASSES, Sizes, batches, voice_layers
from fluidc.fluid_api import layers
from fluidc.fluid_api.programs.variable import Variable

Builder = Callable[[Sizes], list[Variable]]
MODELS: dict[str, Builder] = {}


def model(build: Builder) -> Builder:
    MODELS[build.__name__] = build
    return build


def model_step(s: Sizes, first_value: Callable[..., Any] | None = None) -> Callable[[], list[Any]]:
    """A function that runs the next batch. `first_value(name, *shape)` may give the parameters."""
    main, startup, scope = fluid.Program(), fluid.Program(), fluid.Scope()
    with fluid.program_guard(main, startup):
        fetches = MODELS[s.model](s)
    executor = fluid.Executor()
    executor.run(startup, scope=scope)
    if first_value:
        for parameter in main.all_parameters():
            value = first_value(parameter.name, *parameter.shape)
            scope.var(parameter.name).get_tensor().set(value, fluid.CPUPlace())
    feeds = itertools.cycle([_feed(s, batch) for batch in batches(s)])
    if s.model == "stream_object":
        stream = fluid.Stream(main, fetches, scope=scope)
        return lambda: stream.step(next(feeds))
    return lambda: executor.run(main, next(feeds), fetches, scope=scope)


def _feed(s: Sizes, batch: dict[str, Any]) -> dict[str, Any]:
    if s.model not in ("crf_train", "speech_train"):
        return batch
    label_sizes = batch.get("label_sizes", batch["sizes"])
    return {"x": ragged(batch["x"], batch["sizes"]), "y": ragged(batch["y"], label_sizes)}


def _embed(s: Sizes, ids: Variable, name: str = "table") -> Variable:
    return fluid.embedding(ids, [s.vocabulary, s.width], param_attr=name)


def _drop(s: Sizes, x: Variable) -> Variable:
    return layers.dropout(x, s.dropout, dropout_implementation="upscale_in_train")


def _cross_entropy(logits: Variable, labels: Variable) -> Any:
    if len(labels.shape) < len(logits.shape):
        labels = layers.unsqueeze(labels, [2])
    return layers.softmax_with_cross_entropy(logits, labels)


def _trained_by_adam(s: Sizes, loss: Variable) -> list[Variable]:
    fluid.optimizer.Adam(1e-3, epsilon=s.epsilon).minimize(loss)
    return [loss]


@model
def word_lm_train(s: Sizes) -> list[Variable]:
    x, y = (fluid.data(name, [-1, s.steps], "int64") for name in "xy")
    h = _embed(s, x)
    for i in range(2):
        h, _ = layers.rnn(layers.LSTMCell(s.width, **named(f"lstm.{i}")), _drop(s, h))
    loss = layers.mean(_cross_entropy(dense("head", h, s.vocabulary), y))
    fluid.optimizer.SGD(0.1, grad_clip=fluid.clip.GradientClipByGlobalNorm(5.0)).minimize(loss)
    return [loss]


class _AttendingCell(layers.RNNCell):
    def __init__(self, s: Sizes) -> None:
        self.width, self.gru = s.width, gru_cell("decoder", s.width, s.resets_after)

    def call(self, inputs: Any, states: Any, **source: Any) -> tuple[Any, Any]:
        query = layers.unsqueeze(dense("query", states, self.width, bias_attr=False), [1])
        scores = dense("score", layers.tanh(source["keys"] + query), 1, bias_attr=False)
        weights = layers.softmax(layers.squeeze(scores, [2]) + source["penalty"])
        weighted = layers.elementwise_mul(source["memory"], weights, axis=0)
        context = layers.reduce_sum(weighted, dim=1)
        return self.gru(layers.concat([inputs, context], axis=1), states)


def _encode(s: Sizes) -> tuple[Variable, dict[str, Any]]:
    """The decoder's first state, and what it attends to."""
    source, sizes = fluid.data("source", [-1, -1], "int64"), fluid.data("sizes", [-1], "int64")
    cell = gru_cell("encoder", s.width, s.resets_after)
    memory, state = layers.rnn(cell, _embed(s, source), sequence_length=sizes)
    penalty = (layers.sequence_mask(sizes, dtype="float32") - 1.0) * 1e9
    keys = dense("key", memory, s.width, bias_attr=False)
    return state, {"memory": memory, "keys": keys, "penalty": penalty}


@model
def translate_train(s: Sizes) -> list[Variable]:
    state, source = _encode(s)
    x, y = (fluid.data(name, [-1, -1], "int64") for name in "xy")
    real = fluid.data("real", [-1, -1])
    outputs, _ = layers.rnn(_AttendingCell(s), _embed(s, x, "target_table"), state, **source)
    losses = layers.squeeze(_cross_entropy(dense("head", outputs, s.vocabulary), y), [2])
    return _trained_by_adam(s, layers.reduce_sum(losses * real) / layers.reduce_sum(real))


@model
def translate_beam(s: Sizes) -> list[Variable]:
    state, source = _encode(s)
    decoder = layers.BeamSearchDecoder(
        _AttendingCell(s),
        start_token=0,
        end_token=1,
        beam_size=s.beam,
        embedding_fn=lambda ids: _embed(s, ids, "target_table"),
        output_fn=lambda h: dense("head", h, s.vocabulary),
    )
    tiled: dict[str, Any] = {
        k: decoder.tile_beam_merge_with_batch(v, s.beam) for k, v in source.items()
    }
    return [layers.dynamic_decode(decoder, state, max_step_num=s.steps - 1, **tiled)[0]]


@model
def generate(s: Sizes) -> list[Variable]:
    first, state = fluid.data("first", [-1], "int64"), fluid.data("state", [-1, s.width])
    decoder = layers.BasicDecoder(
        gru_cell("gru", s.width, s.resets_after),
        layers.GreedyEmbeddingHelper(lambda ids: _embed(s, ids), first, -1),
        lambda h: dense("head", h, s.vocabulary),
    )
    return [layers.dynamic_decode(decoder, state, max_step_num=s.steps - 1)[0].sample_ids]


@model
def crf_train(s: Sizes) -> list[Variable]:
    x, y = (fluid.data(name, [-1, 1], "int64", lod_level=1) for name in "xy")
    h = layers.embedding(x, [s.vocabulary, s.width], param_attr="table")
    scores = dense("head", bidirectional_gru("gru.0", h, s.width, s.resets_after), s.tags)
    return _trained_by_adam(s, layers.mean(layers.linear_chain_crf(scores, y, "transitions")))


@model
def speech_train(s: Sizes) -> list[Variable]:
    def direction(name: str, x: Variable, is_reverse: bool) -> Variable:
        gates = dense(f"{name}.input", x, 4 * s.width, bias_attr=False)
        return layers.dynamic_lstm(
            gates, 4 * s.width, use_peepholes=False, is_reverse=is_reverse, **named(f"{name}.state")
        )[0]

    h = fluid.data("x", [-1, s.features], lod_level=1)
    y = fluid.data("y", [-1, 1], "int32", lod_level=1)
    for i in range(2):
        h = layers.concat(
            [direction(f"lstm.{i}.0", h, False), direction(f"lstm.{i}.1", h, True)], 1
        )
    return _trained_by_adam(s, layers.mean(layers.warpctc(dense("head", h, s.tags), y)))


@model
def forecast_train(s: Sizes) -> list[Variable]:
    h, y = fluid.data("x", [-1, s.steps, s.features]), fluid.data("y", [-1, s.horizon])
    for i in range(2):
        h, _ = layers.rnn(layers.LSTMCell(s.width, **named(f"lstm.{i}")), h)
    loss = layers.mse_loss(dense("head", h[:, -1], s.horizon), y)
    # This optimizer adds its epsilon inside the root.
    fluid.optimizer.RMSProp(1e-3, epsilon=s.epsilon**2).minimize(loss)
    return [loss]


@model
def text_cnn_train(s: Sizes) -> list[Variable]:
    x, y = fluid.data("x", [-1, s.steps], "int64"), fluid.data("y", [-1, 1], "int64")
    h, pooled = layers.unsqueeze(_embed(s, x), [1]), []
    for size in FILTER_SIZES:
        maps = layers.conv2d(h, s.filters, [size, s.width], act="relu", **named(f"filters.{size}"))
        pooled.append(layers.pool2d(maps, pool_type="max", global_pooling=True))
    features = _drop(s, layers.concat(pooled, 1))
    probabilities = layers.fc(features, TEXT_CLASSES, act="softmax", **named("head"))
    loss = layers.mean(layers.cross_entropy(probabilities, y))
    fluid.optimizer.Adagrad(0.01, epsilon=s.epsilon).minimize(loss)
    return [loss]


def _attention_block(s: Sizes, name: str, h: Variable) -> Variable:
    size = s.width // s.heads

    def heads(role: str) -> Variable:
        apart = layers.reshape(dense(f"{name}.{role}", h, s.width), [0, 0, s.heads, size])
        return layers.transpose(apart, [0, 2, 1, 3])

    def normalise(number: int, x: Variable) -> Variable:
        return layers.layer_norm(x, begin_norm_axis=2, **named(f"{name}.norm.{number}"))

    scores = layers.matmul(heads("query"), heads("key"), transpose_y=True, alpha=size**-0.5)
    mixed = layers.transpose(layers.matmul(layers.softmax(scores), heads("value")), [0, 2, 1, 3])
    out = normalise(0, h + dense(f"{name}.out", layers.reshape(mixed, [0, 0, s.width]), s.width))
    wide = dense(f"{name}.up", out, 4 * s.width, act="gelu")
    return normalise(1, out + dense(f"{name}.down", wide, s.width))


@model
def attention_train(s: Sizes) -> list[Variable]:
    x, y = fluid.data("x", [-1, s.steps], "int64"), fluid.data("y", [-1, 1], "int64")
    h = _embed(s, x)
    for i in range(2):
        h = _attention_block(s, f"block.{i}", h)
    logits = dense("head", layers.reduce_mean(h, dim=1), TEXT_CLASSES)
    return _trained_by_adam(s, layers.mean(_cross_entropy(logits, y)))


@model
def stream_step(s: Sizes) -> list[Variable]:
    h, states = fluid.data("x", [-1, s.features]), []
    for name in "ab":
        cell = gru_cell(f"gru.{name}", s.width, s.resets_after)
        h, state = cell(h, fluid.data(name, [-1, s.width]))
        states.append(state)
    return [dense("head", h, s.features, act="sigmoid"), *states]


@model
def stream_object(s: Sizes) -> list[Variable]:
    h = fluid.data("x", [-1, -1, s.features])
    for name in "ab":
        h, _ = layers.rnn(gru_cell(f"gru.{name}", s.width, s.resets_after), h)
    return [dense("head", h, s.features, act="sigmoid")]


@model
def voice_step(s: Sizes) -> list[Variable]:
    x = layers.unsqueeze(fluid.data("x", [-1, s.features]), [1, 2])
    x = layers.squeeze(layers.pad2d(x, [0, 0, 0, s.width // 2], "reflect"), [2])
    bins = s.width + 1
    x = layers.conv1d(x, 2 * bins, 2 * s.width, s.width, param_attr="spectrum.w", bias_attr=False)
    x = layers.sqrt(layers.square(x[:, :bins]) + layers.square(x[:, bins:]))
    for i, (_, filters, stride) in enumerate(voice_layers(s)):
        x = layers.conv1d(x, filters, 3, stride, 1, act="relu", **named(f"filters.{i}"))
    states = [fluid.data(name, [-1, s.width]) for name in "ab"]
    h, states = layers.LSTMCell(s.width, **named("lstm"))(x[:, :, 0], states)
    features = layers.unsqueeze(layers.relu(h), [2])
    return [layers.conv1d(features, 1, 1, act="sigmoid", **named("head")), *states]
