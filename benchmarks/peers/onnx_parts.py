"""Writing an ONNX graph, and running it on ONNX Runtime or OpenVINO."""

import itertools
from collections import namedtuple

import numpy as np
from agreement import with_layout
from onnx import helper, numpy_helper

# `to_fluid` takes the list of outputs and the step's number.
Model = namedtuple("Model", "content feeds to_fluid", defaults=[lambda outputs, number: outputs])


class Graph:
    """`apply` adds a node and returns its outputs' names. Inputs are names, or else constants."""

    def __init__(self, prefix="v"):
        self.nodes, self.constants = [], []
        self.names = (f"{prefix}{number}" for number in itertools.count())

    def apply(self, kind, *inputs, outputs=1, **attributes):
        sources = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        results = [next(self.names) for _ in range(outputs)]
        self.nodes.append(helper.make_node(kind, sources, results, **attributes))
        return results[0] if outputs == 1 else results

    def constant(self, value):
        self.constants.append(numpy_helper.from_array(np.asarray(value), next(self.names)))
        return self.constants[-1].name

    def dense(self, x, weight, bias):
        return self.apply("Add", self.apply("MatMul", x, weight), bias)

    def recurrence(self, kind, x, directions, lengths="", states=(), is_last_only=False):
        """All outputs, or else the last states. The gates' order is "urc", or "iofc"."""

        def biases(gates):
            is_single = gates.state_bias is None
            return np.append(
                gates.input_bias, 0 * gates.input_bias if is_single else gates.state_bias
            )

        results = self.apply(
            kind,
            x,
            np.stack([gates.of_input.T for gates in directions]),
            np.stack([gates.of_state.T for gates in directions]),
            np.stack([biases(gates) for gates in directions]),
            lengths,
            *states,
            outputs=1 + len(states) if is_last_only else 1,
            hidden_size=len(directions[0].of_state),
            direction="forward" if len(directions) == 1 else "bidirectional",
        )
        if not is_last_only:
            return results
        self.nodes[-1].output[0] = ""
        return results[1:]

    def finished(self, inputs, outputs):
        """Both map a name to its dtype and shape."""

        def declared(values):
            return [
                helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(d)), s)
                for name, (d, s) in values.items()
            ]

        return helper.make_graph(
            self.nodes, "net", declared(inputs), declared(outputs), self.constants
        )

    def serialized(self, inputs, outputs):
        graph, versions = self.finished(inputs, outputs), [helper.make_opsetid("", 17)]
        return helper.make_model(graph, opset_imports=versions, ir_version=8).SerializeToString()


def types_of(feed):
    return {name: (array.dtype, array.shape) for name, array in feed.items()}


def floats(*names):
    return dict.fromkeys(names, ("float32", None))


def new_session(content, threads):
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])


def on_onnxruntime(model, threads):
    session, feeds = new_session(model.content, threads), itertools.cycle(model.feeds)
    return with_layout(lambda: session.run(None, next(feeds)), model.to_fluid)


def on_openvino(model, threads):
    import openvino

    core, feeds = openvino.Core(), itertools.cycle(model.feeds)
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
    compiled = core.compile_model(core.read_model(model.content), "CPU", settings)
    request = compiled.create_infer_request()
    return with_layout(
        lambda: request.infer(next(feeds), share_inputs=True, share_outputs=True),
        lambda result, number: model.to_fluid(result.to_tuple(), number),
    )
