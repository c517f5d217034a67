"""From a graph to an ONNX file's contents."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from fluidc.graph_compiler.dtypes import NUMPY_DTYPES
from fluidc.graph_compiler.ir import graph as ir
from fluidc.graph_compiler.ir.dead_code import drop_dead_code
from fluidc.graph_compiler.ir.types import infer_types
from fluidc.graph_compiler.ops.tensor.constants import constant
from fluidc.graph_compiler.ops.values import Array
from fluidc.graph_compiler.passes import normalize
from fluidc.graph_compiler.passes.composites import expanded
from fluidc.graph_compiler.passes.fusion import drop_identities
from fluidc.graph_compiler.passes.loops import hoist_invariants, hoist_lookups
from fluidc.onnx.exporting.conversion import convert_graph
from fluidc.onnx.exporting.graph import Graph
from fluidc.onnx.exporting.nodes import Body, Node
from fluidc.onnx.exporting.serialization import serialized
from fluidc.onnx.exporting.tensors import Declaration, Tensor, require

LENGTHS_SUFFIX = "_lengths"


def onnx_bytes(
    graph: ir.Graph,
    weights: Mapping[str, Array],
    output_names: Sequence[str] | None = None,
    defaults: Mapping[str, Array] | None = None,
    axis_names: Mapping[tuple[str, int], str] | None = None,
) -> bytes:
    """The params that `weights` does not name are the inputs. The passes rewrite `graph`.

    By default the outputs keep the names of its results. Inputs may have `defaults`, and their
    open axes names.
    """
    inputs = [value for value in graph.params if value.name not in weights]
    input_names = [x.name for x in inputs] + [
        x.name + LENGTHS_SUFFIX for x in inputs if x.lod_level
    ]
    for name, count in Counter(input_names).items():
        require(count == 1, f"the name '{name}' is taken")
    output_names = _output_names(output_names, [value.name for value in graph.results], input_names)
    g = Graph([*input_names, *output_names])
    model = Body([], g.nodes, [])
    tensors = {value: _input(g, value, model.inputs) for value in inputs}
    for name, _, sizes in model.inputs:
        for axis, size in enumerate(sizes):
            if isinstance(size, str):
                sizes[axis] = (axis_names or {}).get((name, axis), size)
    _optimize(graph, weights)
    for name, x in zip(output_names, convert_graph(g, tensors, graph), strict=True):
        require(not x.is_array, f"cannot export '{name}' to ONNX: it is a tensor array")
        x = g.packed(x) if x.has_lost_lod else x
        g.nodes.append(Node("Identity", [g.filled(x, 0)], [name], {}))
        model.outputs.append(x.declared_as(name))
    return serialized(model, g.constants | dict(defaults or {}))


def _output_names(
    names: Sequence[str] | None, targets: Sequence[str], inputs: list[str]
) -> Sequence[str]:
    names = list(targets) if names is None else names
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"output_names must be a list of strings, but is {names!r}")
    if len(names) != len(targets):
        raise ValueError(
            f"output_names needs a name for each of {list(targets)}, but is {list(names)}"
        )
    for position, name in enumerate(names):
        if not name:
            raise ValueError(f"an output's name must be text, but is {name!r}")
        if name in inputs or name in names[:position]:
            raise ValueError(
                f"'{name}' also names an input or another output: give that output a name of its "
                "own in output_names"
            )
    return names


def _optimize(graph: ir.Graph, weights: Mapping[str, Array]) -> None:
    """The passes that save work in any runtime. The others make fluidc's own kernels."""
    constants = []
    for value in (value for value in graph.params if value.name in weights):
        constants.append(ir.Node(constant, {}, {"Out": [value]}, {"array": weights[value.name]}))
        # Nothing updates a weight here, so its copies can go too.
        value.is_weight = False
    graph.params = [value for value in graph.params if value.name not in weights]
    graph.nodes = constants + graph.nodes
    normalize(graph)
    drop_identities(graph)
    drop_dead_code(graph)
    for value in graph.params:
        # A runtime holds its inputs to their declarations.
        value.is_certain = value.shape is not None
    # Some operators have no counterpart, and can be exported only as constants.
    infer_types(graph, most_new_elements=math.inf)
    for part in graph.walk():
        if part is not graph:
            # So that a step made of `gru_unit` or `lstm_unit` is recognised.
            part.nodes = [new for node in part.nodes for new in expanded(node, graph.dimensions)]
            copies = [node for node in part.nodes if node.type == "without_lod"]
            part.replace_values({n.output(): n.input() for n in copies if n.input() in part.params})
    graph.update_captures()
    for rewrite in (drop_dead_code, _hoist_unguarded, hoist_lookups, drop_dead_code):
        rewrite(graph)
        graph.update_captures()
    for node in (node for part in graph.walk() for node in part.nodes):
        # Patterns take operands by position, and a file may list Y before X.
        node.inputs = dict(sorted(node.inputs.items()))


def _hoist_unguarded(root: ir.Graph) -> None:
    """The branch that the pass puts before a `While` would hide constants from the runtime."""
    existing = {node for part in root.walk() for node in part.nodes}
    hoist_invariants(root)
    for part in root.walk():
        for guard in [n for n in part.nodes if n.type == "if" and n not in existing]:
            body, position = guard.bodies[0], part.nodes.index(guard)
            part.nodes[position : position + 1] = body.nodes
            root.replace_values(dict(zip(guard.writes, body.results, strict=True)))


def _input(g: Graph, value: ir.Value, declarations: list[Declaration]) -> Tensor:
    name, own = value.name, value.static_shape
    require(value.lod_level < 2, f"cannot export '{name}' to ONNX: it has nested sequences")
    shape = (-1, -1, *own[1:]) if value.lod_level else own
    sizes = [size if size >= 0 else f"{name}_size_{axis}" for axis, size in enumerate(shape)]
    declarations.append((name, NUMPY_DTYPES[value.dtype], list(sizes)))
    if not value.lod_level:
        return Tensor(name, own, value.dtype)
    lengths = name + LENGTHS_SUFFIX
    declarations.append((lengths, np.dtype(np.int64), [sizes[0]]))
    lengths = g.checked_lengths(lengths, name, f"a length in {lengths}")
    # Its rows are those of all sequences, whatever it was declared with.
    value.shape = (-1, *own[1:])
    return Tensor(name, value.shape, value.dtype, lengths)
