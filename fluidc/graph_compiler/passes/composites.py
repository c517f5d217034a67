"""Expanding operators that are declared in terms of others."""

from fluidc.errors import EnforceNotMet
from fluidc.graph_compiler.ir.builder import Builder
from fluidc.graph_compiler.ir.graph import Graph, Node
from fluidc.graph_compiler.ops.named_sizes import NamedSizes, named_sizes_of
from fluidc.graph_compiler.ops.registry import call_by_name


def expand_composites(root: Graph) -> None:
    """Replace `gru`, `lstm` and the like with the operators and loops that define them."""
    for graph in root.walk():
        graph.nodes = [new for node in graph.nodes for new in expanded(node, root.dimensions)]
    root.update_captures()


def expanded(node: Node, dimensions: NamedSizes | None = None) -> list[Node]:
    """The nodes that make the same values. `dimensions` are those of the whole graph."""
    if not node.op.composite:
        return [node]
    sizes = [size for value in node.reads for size in value.shape or ()]
    build = Builder(dimensions or named_sizes_of(*sizes), replaced=node)
    given = {**node.op.by_name(node.inputs), "build": build, "entropy": None}
    try:
        node.op.infer_outputs(
            {s: [v.spec for v in vs] for s, vs in node.inputs.items()}, node.attrs
        )
        results = call_by_name(node.op.compute, given, node.attrs)
    except (ValueError, IndexError) as error:
        where = f"\n  built at {node.origin}" if node.origin else ""
        raise EnforceNotMet(f"{node.label}: {error}{where}") from None
    results = results if isinstance(results, tuple) else (results,)
    renamed = {
        result: node.output(slot.name)
        for slot, result in zip(node.op.outputs, results, strict=True)
        if slot.name in node.outputs
    }
    for result, value in renamed.items():
        value.constant = result.constant
    for new in build.graph.nodes:
        new.outputs = {s: [renamed.get(v, v) for v in vs] for s, vs in new.outputs.items()}
    build.graph.replace_values(renamed)
    return build.graph.nodes
