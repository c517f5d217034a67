"""The built-in layers as ONNX, for inference."""

import numpy as np
import weights
from onnx import TensorProto
from whole_sizes import mask
from workloads import CLASSES, VOCABULARY, dense_batches, initial_states, ragged_batches

from peers.onnx_parts import Graph, Model, floats, on_onnxruntime, on_openvino, types_of


def dense_layer(w):
    graph, n = Graph(), w.width
    if w.model == "lstm":
        gates = weights.lstm_cell("cell", n, n, "iofc")
    else:
        gates = weights.gru_cell("cell", n, n, "urc")
    states = {name: state[None] for name, state in initial_states(w).items()}
    out = graph.recurrence(w.model.upper(), "x", [gates], states=list(states))
    feeds = [{"x": x.swapaxes(0, 1).copy(), **states} for x, _ in dense_batches(w)]
    content = graph.serialized(types_of(feeds[0]), floats(out))
    return Model(content, feeds, lambda outputs, number: outputs[0][:, 0].swapaxes(0, 1))


def both_ways_at_once(graph, x, directions):
    return graph.recurrence("GRU", x, directions, "lengths")


def each_way_forwards(graph, x, directions):
    """OpenVINO's backward direction starts in the padding, whatever lengths it is given."""

    def reverse(rows):
        lengths = graph.apply("Cast", "lengths", to=TensorProto.INT64)
        return graph.apply("ReverseSequence", rows, lengths, batch_axis=1, time_axis=0)

    forward = graph.recurrence("GRU", x, directions[:1], "lengths")
    backward = graph.recurrence("GRU", reverse(x), directions[1:], "lengths")
    backward = graph.apply("Unsqueeze", reverse(graph.apply("Squeeze", backward, [1])), [1])
    return graph.apply("Concat", forward, backward, axis=1)


def tagger(w, bidirectional):
    graph, n = Graph(), w.width
    h = graph.apply("Gather", weights.weight("table", VOCABULARY, n), "words")
    for i, inputs in enumerate([n, 2 * n]):
        directions = [weights.dynamic_gru(f"gru.{i}.{way}", inputs, n, "urc") for way in range(2)]
        h = bidirectional(graph, h, directions)
        h = graph.apply("Reshape", graph.apply("Transpose", h, perm=[0, 2, 1, 3]), [0, 0, 2 * n])
    out = graph.dense(h, *weights.dense("head", 2 * n, CLASSES))
    feeds = []
    for words, _, lengths in ragged_batches(w):
        padded = np.zeros((w.batch, lengths.max()), "int64")
        padded[mask(lengths)] = words
        feeds.append({"words": padded.T.copy(), "lengths": lengths.astype("int32")})

    def real_rows(outputs, number):
        return outputs[0].swapaxes(0, 1)[mask(feeds[number % len(feeds)]["lengths"])]

    inputs = {"words": ("int64", ["steps", w.batch]), "lengths": ("int32", [w.batch])}
    return Model(graph.serialized(inputs, floats(out)), feeds, real_rows)


def step_on(engine, w, threads, bidirectional):
    if w.train or w.model not in ("gru", "lstm", "tagger"):
        return None
    return engine(tagger(w, bidirectional) if w.model == "tagger" else dense_layer(w), threads)


def onnxruntime_step(w, threads):
    return step_on(on_onnxruntime, w, threads, both_ways_at_once)


def openvino_step(w, threads):
    return step_on(on_openvino, w, threads, each_way_forwards)
