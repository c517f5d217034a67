"""From an inference model to ONNX's graph."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from fluidc._version import __version__
from fluidc.errors import UnsupportedError
from fluidc.graph.dtypes import NUMPY_DTYPES, as_var_type
from fluidc.graph.program import Program
from fluidc.graph.variable import Variable
from fluidc.ir import graph as ir
from fluidc.onnx.graph import CONVERTERS, SLOTS, Call, Graph, Node, Tensor, require
from fluidc.onnx.loops import Loop
from fluidc.ops.values import Item
from fluidc.passes.fusion import drop_identities
from fluidc.passes.lower import lower

OPSET, IR_VERSION = 17, 8
LENGTHS_SUFFIX = "_lengths"
# A name, an element type, and a size or the name of one for each axis.
Declaration = tuple[str, np.dtype[Any], list[int | str | None]]


def onnx_bytes(
    program: Program, feeds: Sequence[str], targets: Sequence[str], weights: Mapping[str, Item]
) -> bytes:
    """The contents of an ONNX file that computes `targets` from `feeds`."""
    ops = [op for block in program.blocks for op in block.ops]
    known = {*CONVERTERS, "recurrence", "recurrent", "feed", "fetch"}
    if missing := sorted({op.type for op in ops} - known):
        raise UnsupportedError(f"cannot export the operators {', '.join(missing)} to ONNX")
    return _serialized(*_converted(program, feeds, targets, weights))


class _Tensors(dict[ir.Value, Tensor]):
    def __missing__(self, value: ir.Value) -> Tensor:
        raise UnsupportedError(f"'{value.name}' is neither fed nor computed")


def _lowered(program: Program, feeds: Sequence[str], targets: Sequence[str]) -> ir.Graph:
    graph = lower(program, feeds, targets).graph
    for value in graph.params:
        # Nothing updates a weight here, so its copies can go too.
        value.in_scope = False
    drop_identities(graph)
    for node in (node for part in graph.walk() for node in part.nodes):
        # Patterns take operands by position, and a file may list Y before X.
        node.inputs = dict(sorted(node.inputs.items()))
    return graph


def _converted(
    program: Program, feeds: Sequence[str], targets: Sequence[str], weights: Mapping[str, Item]
) -> tuple[Graph, list[Declaration], list[Declaration]]:
    g, graph, given = Graph(), _lowered(program, feeds, targets), {}
    for name, (array, _) in weights.items():
        dtype = as_var_type(array.dtype)
        given[name] = Tensor(g.constant(array, dtype), array.shape, dtype, constant=array)
    inputs: list[Declaration] = []
    for name in feeds:
        given[name] = _input(g, program.global_block().var(name), inputs)
    tensors = _Tensors({value: given[value.name] for value in graph.params if value.name in given})
    for node in graph.nodes:
        try:
            if node.type == "scan":
                tensors |= Loop(g, node, tensors, partial(_convert, g)).results
            else:
                tensors |= _convert(g, node, tensors.__getitem__)
        except (UnsupportedError, ValueError, LookupError) as error:
            kind = "recurrence" if node.type == "scan" else node.type
            raise UnsupportedError(f"cannot export {kind} to ONNX: {error}") from None
    outputs: list[Declaration] = []
    for name, value in zip(targets, graph.results, strict=False):
        x = tensors[value]
        g.nodes.append(Node("Identity", [g.filled(x, 0) if x.lengths else x.name], [name], {}))
        outputs.append((name, NUMPY_DTYPES[x.dtype], [None] * x.rank))
    return g, inputs, outputs


def _input(g: Graph, variable: Variable, declarations: list[Declaration]) -> Tensor:
    name, dtype = variable.name, NUMPY_DTYPES[variable.dtype]
    require(variable.lod_level < 2, f"cannot export '{name}' to ONNX: it has nested sequences")
    shape = (-1, -1, *variable.shape[1:]) if variable.lod_level else variable.shape
    sizes = [size if size >= 0 else f"{name}_size_{axis}" for axis, size in enumerate(shape)]
    declarations.append((name, dtype, list(sizes)))
    tensor = Tensor(name, variable.shape, variable.dtype)
    if not variable.lod_level:
        return tensor
    tensor.lengths = name + LENGTHS_SUFFIX
    require(not variable.block.has_var(tensor.lengths), f"the name '{tensor.lengths}' is taken")
    declarations.append((tensor.lengths, np.dtype(np.int64), [sizes[0]]))
    # Whatever is in the padding, it must not be looked up as an id.
    return replace(tensor, _name=g.filled(tensor, 0))


def _convert(
    g: Graph, node: ir.Node, tensor_of: Callable[[ir.Value], Tensor]
) -> dict[ir.Value, Tensor]:
    require(node.type in CONVERTERS, "it has a loop inside its step")
    inputs = {slot: list(map(tensor_of, values)) for slot, values in node.inputs.items()}
    call = Call(node.type, inputs, node.attrs)
    slots, sequence_slots = SLOTS[call.type]
    for slot, given in call.inputs.items():
        require(slot in slots, f"{call.type} has the input {slot}")
        is_plain = not any(x.lengths for x in given)
        require(is_plain or slot in sequence_slots, f"{call.type} has sequences as {slot}")
    specs = [s for group in node.op.infer_outputs(inputs, node.attrs).values() for s in group]
    made = CONVERTERS[call.type](g, call)
    # A result that is given by name alone has its input's sequences, unless it pools them.
    lengths = next((x.lengths for given in call.inputs.values() for x in given if x.lengths), "")
    lengths = "" if call.type == "sequence_pool" else lengths
    results = [
        replace(x if isinstance(x, Tensor) else Tensor(x, s.shape, s.dtype, lengths), origin=call)
        for x, s in zip(made if isinstance(made, list | tuple) else [made], specs, strict=True)
    ]
    return dict(zip(node.writes, results, strict=True))


def _serialized(g: Graph, inputs: list[Declaration], outputs: list[Declaration]) -> bytes:
    try:
        from onnx import helper, numpy_helper
    except ImportError:
        raise UnsupportedError("exporting needs the onnx package: pip install onnx") from None

    def attribute(value: Any) -> Any:
        if isinstance(value, np.dtype):
            return helper.np_dtype_to_tensor_dtype(value)
        return numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value

    def declared(declarations: list[Declaration]) -> list[Any]:
        return [helper.make_tensor_value_info(n, attribute(t), s) for n, t, s in declarations]

    needed, nodes = {name for name, *_ in outputs}, []
    for node in reversed(g.nodes):
        if needed.intersection(node.outputs):
            needed.update(node.inputs)
            attrs = {key: attribute(value) for key, value in node.attrs.items()}
            nodes.append(helper.make_node(node.type, node.inputs, node.outputs, **attrs))
    constants = {name: array for name, array in g.constants.items() if name in needed}
    require(sum(a.nbytes for a in constants.values()) < 2**31, "an ONNX file is limited to 2 GiB")
    weights = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    return helper.make_model(
        helper.make_graph(nodes[::-1], "model", declared(inputs), declared(outputs), weights),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="fluidc",
        producer_version=__version__,
    ).SerializeToString()
