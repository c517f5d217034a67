"""Grouping products with the operators around them, so that a small step is one native call."""

from __future__ import annotations

from fluidc.graph_compiler.ir.graph import (
    Graph,
    Node,
    Value,
    changed_before_a_gradient,
    gradient_requests,
    is_quantized,
)
from fluidc.graph_compiler.ir.row_form import obstacle
from fluidc.graph_compiler.ops.registry import Reach, parameters_of
from fluidc.graph_compiler.passes.chains import (
    find_chains,
    general_graphs,
    gradient_sources,
    has_only_tensors,
    replace_by_maps,
    results_by_row,
    signature,
)

# The slot of each product's weight.
_WEIGHTS = {"fc": "W", "mul": "Y", "matmul": "Y"}
_WEIGHTS |= dict.fromkeys(("conv2d", "depthwise_conv2d", "biased_conv2d"), "Filter")


def fuse_steps(root: Graph) -> None:
    """Compile a cell that is called directly, or any small network, as the step of a loop would be.

    In training only gated cells gain: other layers' gradients are a few large calls already.
    """
    trains, asked_for = bool(gradient_requests(root)), gradient_sources(root)
    unsteady, reach = changed_before_a_gradient(root), Reach.ANY if trains else Reach.FORWARD
    is_worth_it = _has_a_gate if trains else _has_a_product
    fixed, known = _fixed_values(root), dict[object, bool]()

    # The two paths round an input to 8 bits differently, so the batch must not choose between them.
    attrs = {"has_products": True, "at_any_size": is_quantized(root)}

    def is_member(node: Node) -> bool:
        leaders = [value for value in node.reads if value not in fixed]
        if not leaders or not unsteady.isdisjoint(node.reads) or not _is_plain(node, reach):
            return False
        leader = max(leaders, key=lambda value: (value.shape[0] < 0, len(value.shape)))
        if (key := (signature(node), node.reads.index(leader))) not in known:
            known[key] = results_by_row(node, leader) is not None
        return known[key]

    def continues(value: Value, reader: Node) -> bool:
        is_stretched = value.shape[0] == 1 and reader.writes[0].shape[0] != 1
        is_weight = value in reader.inputs.get(_WEIGHTS.get(reader.type, ""), ())
        return not (is_stretched or value in asked_for or (is_weight and len(value.shape) != 3))

    for graph in list(general_graphs(root)):
        if is_worth_it(graph.nodes):
            members = set(filter(is_member, graph.nodes))
            # A slice of a long input must cost only what it reads.
            slices = {node for node in members if node.op.partial}
            chains = find_chains(graph, members, continues, slices)
            replace_by_maps(graph, list(filter(is_worth_it, chains)), **attrs)


def _fixed_values(root: Graph) -> set[Value]:
    """Parameters, and what is computed from them alone."""
    fixed = {value for value in root.params if value.in_scope}

    def follow(graph: Graph) -> None:
        for node in graph.nodes:
            if node.body:
                follow(node.body)
            if node.reads and fixed.issuperset(node.reads):
                fixed.update(node.writes)

    follow(root)
    return fixed


def _is_plain(node: Node, reach: Reach) -> bool:
    if obstacle([node], reach) or not has_only_tensors(node):
        return False
    is_random = node.op.is_random and not node.attrs.get("is_test")
    asks_for_lod = any(name.endswith("_lod") for name in parameters_of(node.op.compute)[0])
    counts_sequences = asks_for_lod and node.op.lod_source(node.op.outputs[0].name) is None
    # Each new size of a matrix would cost a compilation.
    weights = node.inputs.get(_WEIGHTS.get(node.type, ""), ())
    varies = any(-1 in weight.shape and len(weight.shape) != 3 for weight in weights)
    return not (is_random or counts_sequences or varies)


def _has_a_product(nodes: list[Node]) -> bool:
    products = [node for node in nodes if node.type in _WEIGHTS]
    return bool(products) and (len(nodes) > 1 or "Filter" in products[0].inputs)


def _has_a_gate(nodes: list[Node]) -> bool:
    types = {node.type for node in nodes} | {node.attrs.get("activation") for node in nodes}
    return _has_a_product(nodes) and {"sigmoid", "elementwise_mul"} <= types
