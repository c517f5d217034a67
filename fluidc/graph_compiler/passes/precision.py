"""Finding the products whose weights are stored in 8 bits."""

from fluidc.graph_compiler.ir.graph import Graph, Value


def mark_precision(root: Graph) -> None:
    _mark(root, set())


def _mark(graph: Graph, coded: set[Value]) -> None:
    for node in graph.nodes:
        for body in node.bodies:
            _mark(body, coded)
        if not coded.isdisjoint(node.reads):
            node.precision = "int8"
        is_source = node.type == "dequantize_weight" and node.attrs["is_multiplied"]
        if is_source or (node.reads and node.body is None and coded.issuperset(node.reads)):
            coded.update(node.writes)
            for value in node.writes:
                value.is_derived = True
