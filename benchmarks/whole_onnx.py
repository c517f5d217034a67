"""The small inference models as ONNX. A builder returns (nodes, sample outputs, feed)."""

import itertools

import numpy as np
import peers
from onnx import helper, numpy_helper
from whole_sizes import reals, voice_layers, words


def declared(samples):
    return [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in samples.items()
    ]


def gru(constant, source, state, target, size, width):
    shapes = (3 * width, size), (3 * width, width), (6 * width,)
    weights = [constant(reals(0, 1, *shape) / 20) for shape in shapes]
    return helper.make_node("GRU", [source, *weights, "", state], ["", target], hidden_size=width)


def stream_step(s, constant):
    feed = {
        "x": reals(0, 1, 1, s.features),
        "a": reals(1, 1, 1, s.width),
        "b": reals(2, 1, 1, s.width),
    }
    nodes = [
        gru(constant, "x", "a", "a2", s.features, s.width),
        gru(constant, "a2", "b", "b2", s.width, s.width),
        helper.make_node("MatMul", ["b2", constant(reals(0, s.width, s.features))], ["m"]),
        helper.make_node("Add", ["m", constant(reals(0, s.features))], ["n"]),
        helper.make_node("Sigmoid", ["n"], ["y"]),
    ]
    return nodes, {"y": feed["x"], "a2": feed["a"], "b2": feed["b"]}, feed


def generate(s, constant):
    node, ids, state = helper.make_node, words(s, 0, 1, 1), reals(0, 1, 1, s.width)
    step = [
        node("Gather", [constant(reals(0, s.vocabulary, s.width)), "ids"], ["x"]),
        gru(constant, "x", "h", "h2", s.width, s.width),
        node("MatMul", ["h2", constant(reals(0, s.width, s.vocabulary))], ["m"]),
        node("Add", ["m", constant(reals(0, s.vocabulary))], ["logits"]),
        node("ArgMax", ["logits"], ["ids2"], axis=2, keepdims=0),
        node("Identity", ["ids2"], ["chosen"]),
        node("Identity", ["go"], ["go2"]),
    ]
    go = np.array(True)
    before = {"i": np.array(0), "go": go, "ids": ids, "h": state}
    after = {"go2": go, "ids2": ids, "h2": state, "chosen": ids}
    body = helper.make_graph(step, "step", declared(before), declared(after))
    loop = node(
        "Loop", [constant(s.steps), constant(go), "first", "state"], ["l", "f", "all"], body=body
    )
    return [loop], {"all": np.zeros((s.steps, 1, 1), "int64")}, {"first": ids, "state": state}


def voice_step(s, constant):
    nodes, bins = [], s.width + 1

    def apply(kind, *inputs, **attributes):
        nodes.append(helper.make_node(kind, inputs, [f"v{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def weights(*shape):
        return constant(reals(0, *shape) / 20)

    def part(x, start, stop, axis):
        return apply("Slice", x, *(constant([number]) for number in (start, stop, axis)))

    x = apply("Pad", "x", constant([0, 0, 0, 0, 0, s.width // 2]), mode="reflect")
    x = apply("Conv", x, weights(2 * bins, 1, 2 * s.width), strides=[s.width])
    halves = part(x, 0, bins, 1), part(x, bins, 2 * bins, 1)
    x = apply("Sqrt", apply("Add", *(apply("Mul", half, half) for half in halves)))
    for inputs, filters, stride in voice_layers(s):
        factors = weights(filters, inputs, 3), weights(filters)
        x = apply("Relu", apply("Conv", x, *factors, strides=[stride], pads=[1, 1]))
    x, gates = apply("Transpose", part(x, 0, 1, 2), perm=[2, 0, 1]), 4 * s.width
    factors = weights(1, gates, s.width), weights(1, gates, s.width), weights(1, 2 * gates)
    inputs = [x, *factors, "", "h", "c"]
    nodes.append(helper.make_node("LSTM", inputs, ["", "h2", "cell"], hidden_size=s.width))
    x = apply("Transpose", apply("Relu", "h2"), perm=[1, 2, 0])
    speech = apply("Sigmoid", apply("Conv", x, weights(1, s.width, 1), weights(1)))
    feed = {
        "x": reals(0, 1, 1, s.features),
        "h": reals(1, 1, 1, s.width),
        "c": reals(2, 1, 1, s.width),
    }
    return nodes, {speech: reals(0, 1, 1, 1), "h2": feed["h"], "cell": feed["c"]}, feed


MODELS = {"stream_step": stream_step, "voice_step": voice_step, "generate": generate}


def onnx_model(s):
    """The serialized model, with its feeds."""
    constants = []

    def constant(value):
        constants.append(numpy_helper.from_array(np.asarray(value), f"c{len(constants)}"))
        return constants[-1].name

    nodes, outputs, feed = MODELS[s.model](s, constant)
    graph = helper.make_graph(nodes, "net", declared(feed), declared(outputs), constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    return model.SerializeToString(), itertools.repeat(feed)


def onnxruntime_step(s, threads):
    # One thread is faster than two at these sizes.
    return peers.onnxruntime_step(*onnx_model(s), 1) if s.model in MODELS else None


def openvino_step(s, threads):
    return peers.openvino_step(*onnx_model(s), threads) if s.model in MODELS else None
