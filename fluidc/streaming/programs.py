"""From a Fluid program to the graph that a stream's step is made of."""

from collections.abc import Mapping, Sequence

from fluidc.fluid_api.execution.lowering import lower
from fluidc.fluid_api.io.pruning import pruned_for_inference
from fluidc.fluid_api.programs.program import Program
from fluidc.graph_compiler.ir.graph import Graph
from fluidc.graph_compiler.ops.nn.normalization import batch_norm
from fluidc.streaming.one_step import with_given_states
from fluidc.streaming.refusals import refuse
from fluidc.streaming.stepped import SteppedGraph
from fluidc.streaming.whole_sequences import with_found_states


def needed_part(program: Program, fetches: Sequence[str], pairs: Mapping[str, str]) -> Program:
    """A copy in inference mode. `pairs` maps each state's feed to its next value."""
    for name in (*pairs, *pairs.values()):
        program.global_block().var(name)
    program = pruned_for_inference(program, list(pairs), [*fetches, *pairs.values()])
    for op in (op for block in program.blocks for op in block.ops):
        if op.definition is batch_norm and op.attrs.get("is_test"):
            # It would store its moving statistics as they were.
            op.outputs = {"Y": op.output("Y")}
    return program


def stepped_graph(part: Program, fetches: Sequence[str], pairs: Mapping[str, str]) -> SteppedGraph:
    """Of a `needed_part`. Without `pairs`, it is a program over whole sequences."""
    names = sorted(pairs)
    graph = _graph_of(part, [*fetches, *(pairs[name] for name in names)])
    return with_given_states(graph, names) if names else with_found_states(graph)


def _graph_of(program: Program, results: Sequence[str]) -> Graph:
    lowered = lower(program, (), results)
    graph = lowered.graph
    for name in lowered.stores:
        writer = next(node for node in graph.nodes if any(v.name == name for v in node.writes))
        refuse(writer, f"it changes '{name}' in the scope, which all streams share")
    return graph
