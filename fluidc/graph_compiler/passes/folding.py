"""Computing before any run what every run would compute alike, and nothing twice in a run."""

from collections.abc import Hashable

from fluidc._kernels.weights import hold
from fluidc.graph_compiler.ir.gradient_requests import gradient_sources, stopped_names
from fluidc.graph_compiler.ir.graph import Graph, Node, Value
from fluidc.graph_compiler.ops.nn.quantized import dequantize_weight


def fold_constants(root: Graph) -> None:
    """Replace what follows from constants, and from sizes that are certain, by its result."""
    varying = gradient_sources(root)
    changed = {value for graph in root.walk() for node in graph.nodes for value in node.overwritten}
    constants: list[Node] = []

    def fold(graph: Graph) -> None:
        kept = []
        for node in graph.nodes:
            # A product must see that its weight is stored in 8 bits.
            if node.op is dequantize_weight or not varying.isdisjoint(node.reads):
                varying.update(value for value in node.writes if value.is_real)
            is_known = all(value.constant is not None for value in node.writes)
            is_free = varying.isdisjoint(node.writes) and changed.isdisjoint(node.writes)
            if node.reads and node.writes and is_known and is_free:
                constants.extend(_constant(node, value) for value in node.writes)
                continue
            for body in node.bodies:
                fold(body)
            kept.append(node)
        graph.nodes = kept

    fold(root)
    read = {value for graph in root.walk() for value in graph.use_counts()}
    root.nodes = [_held(node) for node in constants if node.output() in read] + root.nodes


def _constant(replaced: Node, value: Value) -> Node:
    return replaced.derived("constant", {}, {"Out": [value]}, array=value.constant)


def _held(node: Node) -> Node:
    """So that a product packs it once."""
    value = node.output()
    value.constant = node.attrs["array"] = hold(node.attrs["array"].copy())
    value.is_derived = True
    return node


def merge_duplicates(root: Graph) -> None:
    """Of the nodes of one graph that apply an operator to the same values, keep the first."""
    stopped, sources = stopped_names(root), gradient_sources(root)
    replacements: dict[Value, Value] = {}

    def can_merge(node: Node) -> bool:
        is_named = any(value in sources or value.name in stopped for value in node.writes)
        return bool(node.reads) and node.is_pure and not is_named

    def merge(graph: Graph) -> None:
        changed = graph.overwrite_positions()
        firsts: dict[Hashable, Node] = {}
        kept = []
        for node in graph.nodes:
            for body in node.bodies:
                merge(body)
            if node.overwritten:
                firsts.clear()
            is_mergeable = can_merge(node) and changed.keys().isdisjoint(node.writes)
            first = firsts.setdefault(_work_of(node, replacements), node) if is_mergeable else node
            if first is node:
                kept.append(node)
            else:
                for slot, values in node.outputs.items():
                    replacements.update(zip(values, first.outputs[slot], strict=True))
        graph.nodes = kept

    merge(root)
    if replacements:
        root.replace_values(replacements)


def _work_of(node: Node, replacements: dict[Value, Value]) -> Hashable:
    inputs = tuple(
        (slot, *(replacements.get(value, value) for value in values))
        for slot, values in node.inputs.items()
    )
    return node.op, inputs, frozenset(node.outputs), repr(node.attrs), node.precision, node.role
