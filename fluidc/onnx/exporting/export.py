"""From an inference model to ONNX's graph."""

from collections.abc import Mapping, Sequence

import numpy as np

from fluidc.fluid_api.execution.lowering import lower
from fluidc.fluid_api.programs.program import Program
from fluidc.fluid_api.programs.variable import Variable
from fluidc.graph_compiler.dtypes import NUMPY_DTYPES
from fluidc.graph_compiler.ir import graph as ir
from fluidc.graph_compiler.ir.dead_code import drop_dead_code
from fluidc.graph_compiler.ops.values import Item
from fluidc.graph_compiler.passes import normalize
from fluidc.graph_compiler.passes.composites import expand_composites
from fluidc.graph_compiler.passes.fusion import drop_identities
from fluidc.graph_compiler.passes.loops import hoist_invariants, hoist_lookups
from fluidc.onnx.exporting.conversion import convert_graph
from fluidc.onnx.exporting.graph import Graph
from fluidc.onnx.exporting.nodes import Body, Node
from fluidc.onnx.exporting.serialization import serialized
from fluidc.onnx.exporting.tensors import Declaration, Tensor, require

LENGTHS_SUFFIX = "_lengths"


def onnx_bytes(
    program: Program,
    feeds: Sequence[str],
    targets: Sequence[str],
    weights: Mapping[str, Item],
    output_names: Sequence[str] | None = None,
) -> bytes:
    """The contents of an ONNX file that computes `targets` from `feeds`."""
    variables = [program.global_block().var(name) for name in feeds]
    input_names = [*feeds, *(x.name + LENGTHS_SUFFIX for x in variables if x.lod_level)]
    output_names = _output_names(output_names, targets, input_names)
    g, graph = Graph([*input_names, *output_names]), _optimized(program, feeds, targets)
    model = Body([], g.nodes, [])
    given = {name: g.known(array) for name, (array, _) in weights.items()}
    for variable in variables:
        given[variable.name] = _input(g, variable, model.inputs)
    tensors = {value: given[value.name] for value in graph.params if value.name in given}
    for name, x in zip(output_names, convert_graph(g, tensors, graph), strict=True):
        require(not x.is_array, f"cannot export '{name}' to ONNX: it is a tensor array")
        x = g.packed(x) if x.has_lost_lod else x
        g.nodes.append(Node("Identity", [g.filled(x, 0)], [name], {}))
        model.outputs.append(x.declared_as(name))
    return serialized(model, g.constants)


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


def _optimized(program: Program, feeds: Sequence[str], targets: Sequence[str]) -> ir.Graph:
    """After the passes that save work in any runtime. The others make fluidc's own kernels."""
    graph = lower(program, feeds, targets).graph
    graph.results = graph.results[: len(targets)]
    for value in graph.params:
        # Nothing updates a weight here, so its copies can go too.
        value.is_weight = False
    normalize(graph)
    drop_identities(graph)
    for part in graph.walk():
        if part is not graph:
            # So that a step made of `gru_unit` or `lstm_unit` is recognised.
            expand_composites(part)
            copies = [node for node in part.nodes if node.type == "without_lod"]
            part.replace_values({n.output(): n.input() for n in copies if n.input() in part.params})
    for rewrite in (drop_dead_code, _hoist_unguarded, hoist_lookups, drop_dead_code):
        rewrite(graph)
        graph.update_captures()
    for node in (node for part in graph.walk() for node in part.nodes):
        # Patterns take operands by position, and a file may list Y before X.
        node.inputs = dict(sorted(node.inputs.items()))
    return graph


def _hoist_unguarded(root: ir.Graph) -> None:
    """The branch that the pass puts before a `While` would hide constants from the runtime."""
    existing = {node for part in root.walk() for node in part.nodes}
    hoist_invariants(root)
    for part in root.walk():
        for guard in [n for n in part.nodes if n.type == "if" and n not in existing]:
            body, position = guard.bodies[0], part.nodes.index(guard)
            part.nodes[position : position + 1] = body.nodes
            root.replace_values(dict(zip(guard.writes, body.results, strict=True)))


def _input(g: Graph, variable: Variable, declarations: list[Declaration]) -> Tensor:
    name, dtype = variable.name, NUMPY_DTYPES[variable.dtype]
    require(variable.lod_level < 2, f"cannot export '{name}' to ONNX: it has nested sequences")
    shape = (-1, -1, *variable.shape[1:]) if variable.lod_level else variable.shape
    sizes = [size if size >= 0 else f"{name}_size_{axis}" for axis, size in enumerate(shape)]
    declarations.append((name, dtype, list(sizes)))
    if not variable.lod_level:
        return Tensor(name, variable.shape, variable.dtype)
    lengths = name + LENGTHS_SUFFIX
    require(not variable.block.has_var(lengths), f"the name '{lengths}' is taken")
    declarations.append((lengths, np.dtype(np.int64), [sizes[0]]))
    lengths = g.checked_lengths(lengths, name, f"a length in {lengths}")
    return Tensor(name, (-1, *variable.shape[1:]), variable.dtype, lengths)
