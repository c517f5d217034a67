"""Reading an ONNX file, and refusing one that is damaged, absurd or not supported."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fluidc.errors import UnsupportedError
from fluidc.onnx.importing.model import DTYPES, MOST_AXES, Array, Graph, Metadata, Model, Node, Port
from fluidc.onnx.importing.table import NEWEST_OPSET, OLDEST_OPSET, obstacles

# The first is protobuf's own limit. Larger weights lie in files of their own.
MOST_BYTES, MOST_NODES, DEEPEST_NESTING = 2**31 - 1, 500_000, 24
_STANDARD_DOMAINS = ("", "ai.onnx")
_CONSTANT_DTYPES = {
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
}

Source = str | os.PathLike[str] | bytes | bytearray | memoryview


def read_model(source: Source) -> Model:
    """Raises UnsupportedError with all that it lacks, or ValueError if the file is at fault."""
    if isinstance(source, bytes | bytearray | memoryview):
        name, path = "the model", None
    elif isinstance(source, str | os.PathLike):
        name, path = f"'{os.fspath(source)}'", Path(source)
    else:
        raise TypeError(f"expected an ONNX file's path or bytes, but got {type(source).__name__}")
    reader = _Reader(path)
    try:
        model = reader.model(name, _parsed(source, path))
    except ValueError as error:
        raise ValueError(f"cannot read {name}: {error}") from None
    if reader.unsupported:
        raise UnsupportedError(
            f"{name} needs what fluidc does not support: {', '.join(sorted(reader.unsupported))}"
        )
    return model


def _onnx() -> Any:
    try:
        import onnx.inliner
        import onnx.numpy_helper
    except ImportError:
        raise ImportError("reading ONNX needs the onnx package: pip install fluidc[onnx]") from None
    return onnx


def _parsed(source: Any, path: Path | None) -> Any:
    from google.protobuf.message import DecodeError

    if path is not None and path.exists() and not path.is_file():
        raise ValueError("it is not a file")
    if (len(source) if path is None else path.stat().st_size) > MOST_BYTES:
        raise ValueError("an ONNX file cannot be larger than 2 GB")
    contents = bytes(source) if path is None else path.read_bytes()
    if contents.startswith(b"version https://git-lfs"):
        raise ValueError("it is only a Git LFS pointer: `git lfs pull` fetches the model")
    try:
        proto = _onnx().ModelProto.FromString(contents)
    except DecodeError:
        raise ValueError("it is not an ONNX model, is damaged, or is nested too deeply") from None
    if not proto.graph.output or not proto.opset_import:
        raise ValueError("it is not an ONNX model, or is cut short")
    if _node_count(proto) > MOST_NODES:
        raise ValueError(f"it has more than {MOST_NODES} nodes")
    try:
        return _onnx().inliner.inline_local_functions(proto) if proto.functions else proto
    except Exception as error:
        raise ValueError(f"its functions are at fault: {error!s:.200}") from None


def _node_count(proto: Any) -> int:
    """Once its functions are inlined."""
    functions = {(f.domain, f.name, f.overload): f for f in proto.functions}

    @functools.cache
    def of_function(key: tuple[str, str, str], depth: int) -> int:
        return of_nodes(functions[key].node, depth)

    def of_nodes(nodes: Any, depth: int) -> int:
        if depth > DEEPEST_NESTING:
            raise ValueError(f"its graphs or functions are nested over {DEEPEST_NESTING} deep")
        count = len(nodes)
        for node in nodes:
            count += sum(of_nodes(a.g.node, depth + 1) for a in node.attribute if a.HasField("g"))
            if (key := (node.domain, node.op_type, node.overload)) in functions:
                count += of_function(key, depth + 1)
        return count

    return of_nodes(proto.graph.node, 0)


class _Reader:
    def __init__(self, path: Path | None) -> None:
        self._path = path
        self.unsupported: set[str] = set()
        # For each file of weights, how many more bytes may be read. Tensors may overlap in it.
        self._allowances: dict[Path, int] = {}

    def model(self, name: str, proto: Any) -> Model:
        versions = [o.version for o in proto.opset_import if o.domain in _STANDARD_DOMAINS]
        opset = max(versions, default=NEWEST_OPSET)
        if not OLDEST_OPSET <= opset <= NEWEST_OPSET:
            self.unsupported.add(f"opset {opset} (it reads {OLDEST_OPSET} to {NEWEST_OPSET})")
        graph = self._graph(proto.graph)
        if graph.free_names:
            raise ValueError(f"nothing makes the value '{graph.free_names[0]:.80}'")
        for port in (*graph.inputs, *graph.outputs):
            is_typed = port.type or port in graph.inputs
            if port.dtype is None and is_typed:
                self.unsupported.add(f"inputs or outputs of {port.type or 'no type'}")
        for each in graph.walk():
            for node in each.nodes:
                self.unsupported.update(obstacles(node, opset))
        metadata = Metadata(
            proto.producer_name,
            proto.graph.name,
            proto.graph.doc_string,
            proto.domain,
            proto.doc_string,
            proto.model_version,
            {entry.key: entry.value for entry in proto.metadata_props},
        )
        return Model(name, graph, opset, metadata)

    def _graph(self, proto: Any) -> Graph:
        if proto.sparse_initializer:
            self.unsupported.add("sparse tensors")
        constants = {t.values.name: np.zeros(0) for t in proto.sparse_initializer}
        constants |= {_text(tensor.name): self._array(tensor) for tensor in proto.initializer}
        nodes = []
        for node in map(self._node, proto.node):
            if node.type == "Constant" and len(node.outputs) == len(node.attrs) == 1:
                constants[node.outputs[0]] = self._constant(node)
            else:
                nodes.append(node)
        inputs, outputs = list(map(_port, proto.input)), list(map(_port, proto.output))
        if len({port.name for port in inputs}) < len(inputs):
            raise ValueError("two of its inputs have the same name")
        return Graph(inputs, outputs, constants, _needed_in_order(nodes, outputs))

    def _node(self, proto: Any) -> Node:
        type = _text(proto.op_type)
        if proto.domain not in _STANDARD_DOMAINS:
            type = f"{_text(proto.domain)}.{type}"
        attrs = {_text(a.name): self._attribute(a) for a in proto.attribute}
        inputs, outputs = list(map(_text, proto.input)), list(map(_text, proto.output))
        for names in (inputs, outputs):
            while names and not names[-1]:
                names.pop()
        return Node(type, _text(proto.name), inputs, outputs, attrs)

    def _attribute(self, proto: Any) -> Any:
        if proto.type == proto.GRAPH:
            return self._graph(proto.g)
        if proto.type == proto.TENSOR:
            return self._array(proto.t)
        if proto.type == proto.STRING:
            return _text(proto.s)
        if proto.type == proto.STRINGS:
            return list(map(_text, proto.strings))
        return _onnx().helper.get_attribute_value(proto)

    def _constant(self, node: Node) -> Array:
        ((kind, value),) = node.attrs.items()
        if kind == "value" and isinstance(value, np.ndarray):
            return value
        if kind in _CONSTANT_DTYPES and np.array(value).dtype.kind in "if":
            return np.array(value, _CONSTANT_DTYPES[kind])
        self.unsupported.add(f"Constant with {kind:.40}")
        return np.zeros(0)

    def _array(self, proto: Any) -> Array:
        if proto.data_type not in DTYPES:
            self.unsupported.add(f"tensors of {_element_name(proto.data_type)}")
            return np.zeros(0)
        shape = tuple(proto.dims)
        problem = f"the tensor '{_text(proto.name):.80}' lacks the elements of {list(shape[:8])}"
        if len(shape) > MOST_AXES or any(size < 0 for size in shape):
            raise ValueError(problem)
        if proto.data_location == proto.EXTERNAL:
            return self._external(proto, DTYPES[proto.data_type], shape)
        try:
            return _onnx().numpy_helper.to_array(proto)
        except (ValueError, OverflowError):
            raise ValueError(problem) from None

    def _external(self, proto: Any, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
        entries = {entry.key: _text(entry.value) for entry in proto.external_data}
        location = entries.get("location", "")
        file, size = self._file_of_weights(location), math.prod(shape) * dtype.itemsize
        offset, length = int(entries.get("offset") or 0), int(entries.get("length") or size)
        available = file.stat().st_size
        if length != size or not 0 <= offset <= available - size:
            raise ValueError(f"'{location:.80}' lacks the elements of '{_text(proto.name):.80}'")
        self._allowances[file] = self._allowances.get(file, 16 * available) - size
        if self._allowances[file] < 0:
            raise ValueError(f"its tensors read '{location:.80}' over and over")
        return np.fromfile(file, dtype, math.prod(shape), offset=offset).reshape(shape)

    def _file_of_weights(self, location: str) -> Path:
        if self._path is None:
            raise ValueError(f"it has weights in '{location:.80}', so open it by its path")
        # A download cache may link both the model and its weights into another folder.
        folders = self._path.parent.resolve(), self._path.resolve().parent
        file = (self._path.parent / location).resolve()
        if not any(file.is_relative_to(folder) for folder in folders):
            raise ValueError(f"its weights in '{location:.80}' lie outside its own folder")
        if not os.path.isfile(file):
            raise ValueError(f"its file of weights '{location:.80}' is missing")
        return file


def _text(value: str | bytes) -> str:
    return value if isinstance(value, str) else value.decode(errors="replace")


def _element_name(number: int) -> str:
    names = _onnx().TensorProto.DataType
    return names.Name(number).lower() if number in names.values() else f"type {number}"


def _port(proto: Any) -> Port:
    kind, name = proto.type.WhichOneof("value"), _text(proto.name)
    if kind != "tensor_type":
        return Port(name, (kind or "").replace("_", " "), [])
    tensor = proto.type.tensor_type
    if len(tensor.shape.dim) > MOST_AXES:
        raise ValueError(f"'{name:.80}' has more than {MOST_AXES} axes")
    shape = [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in tensor.shape.dim
    ]
    type = f"tensor({_element_name(tensor.elem_type)})"
    return Port(name, type, shape, DTYPES.get(tensor.elem_type), tensor.HasField("shape"))


def _needed_in_order(nodes: list[Node], outputs: list[Port]) -> list[Node]:
    """The file's order is kept, unless it has a node ahead of one that it needs."""
    makers: dict[str, Node] = {}
    for node in nodes:
        for name in filter(None, node.outputs):
            if makers.setdefault(name, node) is not node:
                raise ValueError(f"two nodes make the value '{name:.80}'")

    def sources(names: list[str]) -> Iterator[Node]:
        return (makers[name] for name in names if name in makers)

    def in_order(roots: Iterator[Node]) -> dict[Node, None]:
        done: dict[Node, None] = {}
        path: dict[Node | None, Iterator[Node]] = {None: roots}
        while path:
            last = next(reversed(path))
            following = next((node for node in path[last] if node not in done), None)
            if following is None:
                path.popitem()
                done.update({last: None} if last else {})
            elif following in path:
                raise ValueError(f"{following} depends on its own result")
            else:
                path[following] = sources(following.reads)
        return done

    needed = in_order(sources([port.name for port in outputs]))
    return list(in_order(node for node in nodes if node in needed))
