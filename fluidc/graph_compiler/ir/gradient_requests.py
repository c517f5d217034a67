"""What the `backward` nodes of a graph ask for, which the passes before them must respect."""

from fluidc.graph_compiler.ir.graph import Graph, Node, Value


def gradient_requests(root: Graph) -> list[Node]:
    return [node for graph in root.walk() for node in graph.nodes if node.requests_gradients]


def gradient_sources(root: Graph) -> set[Value]:
    """The gradient of such a value must count all its readers, and no other value's."""
    return {value for node in gradient_requests(root) for value in node.inputs["Sources"]}


def stopped_names(root: Graph) -> set[str]:
    """The variables that some gradient must not pass through, which no fusion may hide."""
    return {name for node in gradient_requests(root) for name in node.attrs["stopped"]}


def changed_before_a_gradient(root: Graph) -> set[Value]:
    """Parameters, and what may be views of them, that differ by the time of a gradient."""
    nodes = list(root.all_nodes())
    while nodes and not nodes[-1].requests_gradients:
        nodes.pop()
    changed = {value for node in nodes for value in node.overwritten}
    for node in nodes:
        if node.reads and node.reads[0] in changed and not node.overwritten:
            changed.update(node.writes)
    return changed
