"""Merging the projection onto a vocabulary with its cross-entropy."""

import itertools

from fluidc.graph_compiler.ir.dead_code import drop_dead_code
from fluidc.graph_compiler.ir.gradient_requests import (
    changed_before_a_gradient,
    gradient_requests,
    stopped_names,
)
from fluidc.graph_compiler.ir.graph import Graph, Node, Value
from fluidc.graph_compiler.ir.patterns import Match, Op, Var
from fluidc.graph_compiler.ir.rewriting import Nodes, Rule, rewrite
from fluidc.graph_compiler.ops.math.elementwise import elementwise_mul
from fluidc.graph_compiler.ops.nn.vocabulary import fc_cross_entropy
from fluidc.graph_compiler.ops.tensor.shaping import reshape, squeeze

# With fewer classes, the logits are too small to be worth hiding.
_FEWEST_CLASSES = 512
_PROJECTED = Op("fc", where=lambda node: not node.attrs["activation"]).named("projected")
_PATTERNS = [
    Op("softmax_with_cross_entropy", logits.named("logits"), Var("label")).named("softmax")
    for logits in (_PROJECTED, Op("reshape2", _PROJECTED))
]


def fuse_vocabulary(graph: Graph) -> None:
    """fc (+ reshape to rows) + softmax_with_cross_entropy becomes one `fc_cross_entropy`."""
    nodes, uses, makers = Nodes(graph), graph.use_counts(), graph.producers()
    stopped, unsteady = stopped_names(graph), changed_before_a_gradient(graph)

    def fused(match: Match) -> list[Node] | None:
        fc, reshaping, loss = (makers[match[name]] for name in ("projected", "logits", "softmax"))
        hidden: set[Value] = {match["projected"], match["logits"]}
        if uses[match["softmax"]] or any(uses[v] > 1 or v.name in stopped for v in hidden):
            return None
        width, classes = fc.input("W").static_shape
        is_along_classes = loss.attrs["axis"] in (-1, len(match["logits"].static_shape) - 1)
        if classes < _FEWEST_CLASSES or loss.attrs["soft_label"] or not is_along_classes:
            return None
        if not unsteady.isdisjoint([*fc.reads, match["label"]]):
            return None
        new, x, row_axes = [], fc.input(), fc.attrs["row_axes"]
        if reshaping is not fc:
            makes_rows = list(reshaping.attrs["shape"]) == [-1, classes]
            if not makes_rows or len(x.static_shape) != row_axes + 1:
                return None
            rows = Value(x.name + "@rows", (-1, width), x.dtype, match["logits"].lod_level)
            new = [fc.derived("reshape2", {"X": [x]}, {"Out": [rows]}, shape=[-1, width])]
            x, row_axes = rows, 1
        inputs = {**fc.inputs, "X": [x], "Label": [match["label"]]}
        attrs = {"row_axes": row_axes, "ignore_index": loss.attrs["ignore_index"]}
        outputs = {"Loss": loss.outputs["Loss"]}
        merged = loss.derived("fc_cross_entropy", inputs, outputs, **attrs)
        merged.precision = fc.precision
        return [*new, merged]

    rewrite(nodes, [Rule(pattern, fused) for pattern in _PATTERNS])
    nodes.finish()
    drop_dead_code(graph)
    _give_masks(graph)


def _give_masks(graph: Graph) -> None:
    """If a loss is only multiplied by a constant, its rows of 0 need not be computed."""
    readers, uses, requests = graph.readers(), graph.use_counts(), gradient_requests(graph)
    stopped = [set(request.attrs["stopped"]) for request in requests]
    updates = itertools.accumulate(bool(node.overwritten) for node in graph.nodes)
    updates_until = dict(zip(graph.nodes, updates, strict=True))
    # For each product, the nodes that move to just before it, where its mask is known.
    chains: dict[Node, list[Node]] = {}

    def only_reader(node: Node) -> Node | None:
        result = node.writes[0]
        return readers[result][0] if uses[result] == 1 == len(readers[result]) else None

    for fused in graph.nodes_of(fc_cross_entropy):
        chain, shape, node = [fused], [], only_reader(fused)
        if node and len(node.reads) == 1 and (shape := _new_shape(node)):
            chain.append(node)
        product = only_reader(chain[-1])
        if product is None or product.op is not elementwise_mul:
            continue
        (mask,) = (value for value in product.reads if value is not chain[-1].writes[0])
        is_constant = all(mask.name in names for names in stopped)
        if is_constant and updates_until[fused] == updates_until[product]:
            fused.inputs["Mask"], fused.attrs["masked_shape"] = [mask], shape
            uses[mask] += 1
            chains[product] = chain
    moved = {node for chain in chains.values() for node in chain}
    graph.nodes = [node for node in graph.nodes if node not in moved]
    graph.insert(before=chains, after={})


def _new_shape(node: Node) -> list[int]:
    """As `reshape2` takes it; empty for any other operator."""
    rank = len(node.reads[0].static_shape)
    if node.op is squeeze and rank > 1 and list(node.attrs["axes"]) in ([-1], [rank - 1]):
        return [0] * (rank - 1)
    return list(node.attrs["shape"]) if node.op is reshape else []
