"""A copy of a graph, for passes to rewrite while the original stays as it is."""

from dataclasses import replace

from fluidc.graph_compiler.ir.graph import NOTHING, Graph, Node, Value


def copied(root: Graph) -> Graph:
    """Of a graph that has not been differentiated. The passes will type it again."""
    twins = {NOTHING: NOTHING}

    def copy_values(values: list[Value]) -> list[Value]:
        for value in values:
            if value not in twins:
                twins[value] = twin = value.renamed(value.name)
                twin.is_weight, twin.is_derived = value.is_weight, value.is_derived
                twin.is_certain = value.is_certain
        return [twins[value] for value in values]

    def copy_node(node: Node) -> Node:
        assert node.recording is None and not node.is_gradient
        return replace(
            node,
            inputs={slot: copy_values(values) for slot, values in node.inputs.items()},
            outputs={slot: copy_values(values) for slot, values in node.outputs.items()},
            attrs=dict(node.attrs),
            body=node.body and copy_graph(node.body),
            else_body=node.else_body and copy_graph(node.else_body),
        )

    def copy_graph(graph: Graph) -> Graph:
        nodes = list(map(copy_node, graph.nodes))
        return Graph(copy_values(graph.params), nodes, copy_values(graph.results))

    return copy_graph(root)
