"""The small inference models as ONNX."""

import itertools

import weights
from whole_sizes import batches, voice_layers

from peers.onnx_parts import (
    Graph,
    Model,
    floats,
    new_session,
    on_onnxruntime,
    on_openvino,
    types_of,
)


def one_step_feeds(s):
    """ONNX's recurrent layers want a leading axis of steps, or of directions."""
    return [{name: array[None] for name, array in batch.items()} for batch in batches(s)]


def gru_step(graph, name, x, state, inputs, width):
    gates = weights.gru_cell(name, inputs, width, "urc")
    return graph.recurrence("GRU", x, [gates], states=[state], is_last_only=True)[0]


def stream_step(s):
    graph, feeds = Graph(), one_step_feeds(s)
    a = gru_step(graph, "gru.a", "x", "a", s.features, s.width)
    b = gru_step(graph, "gru.b", a, "b", s.width, s.width)
    y = graph.apply("Sigmoid", graph.dense(b, *weights.dense("head", s.width, s.features)))
    return Model(graph.serialized(types_of(feeds[0]), floats(y, a, b)), feeds)


def stream_object(s, threads):
    """The step of `stream_step`, with each frame's new states fed to the next, as a Stream does."""
    model = stream_step(s._replace(model="stream_step"))
    session = new_session(model.content, threads)
    frames = itertools.cycle([feed["x"] for feed in model.feeds])
    a = b = 0 * model.feeds[0]["a"]

    def step():
        nonlocal a, b
        y, a, b = session.run(None, {"x": next(frames), "a": a, "b": b})
        return y

    return step


def generate(s):
    body, graph, feeds = Graph("step"), Graph(), one_step_feeds(s)
    x = body.apply("Gather", weights.weight("table", s.vocabulary, s.width), "ids")
    h = gru_step(body, "gru", x, "h", s.width, s.width)
    logits = body.dense(h, *weights.dense("head", s.width, s.vocabulary))
    ids = body.apply("ArgMax", logits, axis=2, keepdims=0)
    of_flag, of_ids, of_state = ("bool", []), *types_of(feeds[0]).values()
    before = {"i": ("int64", []), "go": of_flag, "ids": of_ids, "h": of_state}
    go, chosen = body.apply("Identity", "go"), body.apply("Identity", ids)
    step = body.finished(before, {go: of_flag, ids: of_ids, h: of_state, chosen: of_ids})
    *_, out = graph.apply("Loop", s.steps, True, "first", "state", outputs=3, body=step)
    content = graph.serialized(types_of(feeds[0]), {out: ("int64", [s.steps, 1, s.batch])})
    return Model(content, feeds, lambda outputs, number: outputs[0].T)


def voice_step(s):
    graph, bins = Graph(), s.width + 1
    apply = graph.apply
    x = apply("Pad", "x", [0, 0, 0, 0, 0, s.width // 2], mode="reflect")
    x = apply("Conv", x, weights.weight("spectrum.w", 2 * bins, 1, 2 * s.width), strides=[s.width])
    halves = [apply("Slice", x, [start], [start + bins], [1]) for start in (0, bins)]
    x = apply("Sqrt", apply("Add", *(apply("Mul", half, half) for half in halves)))
    for i, (inputs, filters, stride) in enumerate(voice_layers(s)):
        factors = weights.convolution(f"filters.{i}", filters, inputs, 3)
        x = apply("Relu", apply("Conv", x, *factors, strides=[stride], pads=[1, 1]))
    x = apply("Transpose", apply("Slice", x, [0], [1], [2]), perm=[2, 0, 1])
    gates = weights.lstm_cell("lstm", s.width, s.width, "iofc")
    h, c = graph.recurrence("LSTM", x, [gates], states=["a", "b"], is_last_only=True)
    x = apply("Transpose", apply("Relu", h), perm=[1, 2, 0])
    speech = apply("Sigmoid", apply("Conv", x, *weights.convolution("head", 1, s.width, 1)))
    feeds = [dict(feed, x=feed["x"].reshape(s.batch, 1, -1)) for feed in one_step_feeds(s)]
    return Model(graph.serialized(types_of(feeds[0]), floats(speech, h, c)), feeds)


MODELS = {"stream_step": stream_step, "voice_step": voice_step, "generate": generate}


def onnxruntime_step(s, threads):
    # One thread is faster than two at these sizes.
    if s.model == "stream_object":
        return stream_object(s, 1)
    return on_onnxruntime(MODELS[s.model](s), 1) if s.model in MODELS else None


def openvino_step(s, threads):
    return on_openvino(MODELS[s.model](s), threads) if s.model in MODELS else None
