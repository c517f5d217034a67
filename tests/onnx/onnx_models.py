"""Small ONNX models in the `onnx` package's text form, and comparing them with onnxruntime."""

import numpy as np
from onnx_support import onnx, onnxruntime_session

from fluidc.onnx import InferenceSession


def model_of(text, opset=17, **weights):
    """`text` is a graph. A weight is an array, or the shape of a random one."""
    import onnx.parser

    header = f'<ir_version: 8, opset_import: ["": {opset}, "com.microsoft": 1]>\nmodel '
    model, rng = onnx.parser.parse_model(header + text), np.random.default_rng(0)
    for name, given in weights.items():
        array = rng.normal(0, 0.4, given).astype("float32") if type(given) is tuple else given
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return model.SerializeToString()


def floats(*shape, seed=1):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype("float32")


def assert_same(found, wanted, tolerance=2e-5):
    for a, b in zip(found, wanted, strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        np.testing.assert_allclose(a, b, tolerance, tolerance)


def compared(model, *feeds, tolerance=2e-5):
    """A session that has given onnxruntime's results. From the third shape on, sizes are named."""
    session, reference = InferenceSession(model), onnxruntime_session(model)
    for feed in feeds:
        assert_same(session.run(None, feed), reference(feed), tolerance)
    return session


def with_external_weights(model, folder, location="weights.bin"):
    path = folder / "model.onnx"
    options = {"save_as_external_data": True, "location": location, "size_threshold": 0}
    onnx.save(onnx.load_from_string(model), path, **options)
    return path
