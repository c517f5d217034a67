"""Running an exported model in other runtimes, against fluidc."""

import importlib.util

import numpy as np
import pytest
from saved_models import run_saved

import fluidc as fluid
from fluidc.onnx import InferenceSession

# Without the package, plain "onnx" would find the folder tests/onnx.
pytest.importorskip("onnx.checker")
onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
HAS_OPENVINO = importlib.util.find_spec("openvino") is not None
LENGTHS = [3, 0, 4, 1]


def padded(tensor, padding, time=None):
    """Unless `time` is given, even the longest sequence has padding."""
    (lengths,), rows = tensor.recursive_sequence_lengths(), np.array(tensor)
    time = max(lengths, default=0) + 1 if time is None else time
    batch = np.full((len(lengths), time, *rows.shape[1:]), padding).astype(rows.dtype)
    batch[np.arange(batch.shape[1]) < np.array(lengths)[:, None]] = rows
    return batch


def onnx_feed(feed, time=None):
    """With padding that would do harm if it were read."""
    inputs = {}
    for name, x in feed.items():
        inputs[name] = np.array(x)
        if isinstance(x, fluid.LoDTensor) and x.lod():
            inputs[name] = padded(x, np.nan if inputs[name].dtype.kind == "f" else 10**9, time)
            inputs[name + "_lengths"] = np.array(x.recursive_sequence_lengths()[0], np.int64)
    return inputs


def onnxruntime_session(model):
    """A function from inputs to outputs. `model` is a path, or a file's contents."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    return lambda inputs: session.run(None, inputs)


def openvino_session(model):
    import openvino

    # With INFERENCE_NUM_THREADS at 1, a run that fails would raise nothing.
    core, options = openvino.Core(), {"INFERENCE_PRECISION_HINT": "f32"}
    compiled = core.compile_model(core.read_model(model), "CPU", options)
    # It drops the inputs that it does not need.
    names = {name for port in compiled.inputs for name in port.names}
    return lambda inputs: list(compiled({n: x for n, x in inputs.items() if n in names}).to_tuple())


def fluidc_session(model):
    session = InferenceSession(model)
    return lambda inputs: session.run(None, inputs)


RUNTIMES = {
    "onnxruntime": onnxruntime_session,
    "openvino": openvino_session,
    "fluidc": fluidc_session,
}


def in_onnxruntime(path, inputs):
    return onnxruntime_session(path)(inputs)


def in_openvino(path, inputs):
    return openvino_session(path)(inputs)


_NEEDS_OPENVINO = pytest.mark.skipif(not HAS_OPENVINO, reason="needs openvino")
EACH_RUNTIME = [in_onnxruntime, pytest.param(in_openvino, marks=_NEEDS_OPENVINO)]


def expected(folder, feed, **filenames):
    results = run_saved(folder, feed, **filenames)
    return [padded(x, 0) if x.lod() else np.array(x) for x in results]


def compare(folder, feed, path, runtime=in_onnxruntime, **filenames):
    """Check all outputs, and return the exported graph's operators."""
    fluid.io.export_onnx(folder, path, **filenames)
    onnx.checker.check_model(path, full_check=True)
    results = runtime(path, onnx_feed(feed))
    for found, wanted in zip(results, expected(folder, feed, **filenames), strict=True):
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
        np.testing.assert_allclose(found, wanted, rtol=1e-6, atol=1e-5)
    return [node.op_type for node in onnx.load(path).graph.node]
