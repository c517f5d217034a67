"""From the graph to the bytes of an ONNX file."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fluidc._version import __version__
from fluidc.errors import UnsupportedError
from fluidc.graph_compiler.ops.values import Array
from fluidc.onnx.exporting.nodes import Body
from fluidc.onnx.exporting.tensors import Declaration, require

OPSET, IR_VERSION = 17, 8


def _pruned(body: Body, needed: set[str]) -> Body:
    """Without the nodes that no output needs. Adds to `needed` each name that the others read."""
    needed.update(name for name, *_ in body.outputs)
    kept = []
    for node in reversed(body.nodes):
        if needed.intersection(node.outputs):
            needed.update(node.inputs)
            inner = {k: _pruned(v, needed) for k, v in node.attrs.items() if isinstance(v, Body)}
            kept.append(node._replace(attrs=node.attrs | inner))
    return body._replace(nodes=kept[::-1])


def serialized(model: Body, constants: dict[str, Array]) -> bytes:
    try:
        from onnx import helper, numpy_helper
    except ImportError:
        raise UnsupportedError("exporting needs the onnx package: pip install onnx") from None

    def attribute(value: Any) -> Any:
        if isinstance(value, np.dtype):
            return helper.np_dtype_to_tensor_dtype(value)
        return graph(value, "body", []) if isinstance(value, Body) else value

    def declared(declarations: list[Declaration]) -> list[Any]:
        return [helper.make_tensor_value_info(n, attribute(t), s) for n, t, s in declarations]

    def node(kind: str, inputs: Sequence[str], outputs: Sequence[str], attrs: Any) -> Any:
        attrs = {key: attribute(value) for key, value in attrs.items()}
        return helper.make_node(kind, inputs, outputs, name=outputs[0], **attrs)

    def graph(body: Body, name: str, weights: list[Any]) -> Any:
        nodes = [node(*parts) for parts in body.nodes]
        inputs, outputs = declared(body.inputs), declared(body.outputs)
        return helper.make_graph(nodes, name, inputs, outputs, weights)

    needed: set[str] = set()
    model = _pruned(model, needed)
    used = {name: array for name, array in constants.items() if name in needed}
    require(sum(a.nbytes for a in used.values()) < 2**31, "an ONNX file is limited to 2 GiB")
    weights = [numpy_helper.from_array(array, name) for name, array in used.items()]
    return helper.make_model(
        graph(model, "model", weights),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="fluidc",
        producer_version=__version__,
    ).SerializeToString()
