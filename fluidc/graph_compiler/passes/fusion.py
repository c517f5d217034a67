"""Merging and dropping neighbouring operators."""

from collections.abc import Collection

from fluidc.graph_compiler.ir.dead_code import drop_dead_code
from fluidc.graph_compiler.ir.gradient_requests import gradient_sources, stopped_names
from fluidc.graph_compiler.ir.graph import Graph, Node, Value
from fluidc.graph_compiler.ir.patterns import Match, Op, Var
from fluidc.graph_compiler.ir.rewriting import Nodes, Rule, rewrite
from fluidc.graph_compiler.ops.math.products import FUSED_ACTIVATIONS
from fluidc.graph_compiler.ops.math.scaling import scale
from fluidc.graph_compiler.ops.nn.dropout import dropout

_PRODUCT = Op("mul").named("product")
_AFFINE = Op("elementwise_add", _PRODUCT, Var("bias")).named("sum")
_ACTIVATED = Op(" ".join(FUSED_ACTIVATIONS), _AFFINE)


def fuse_fc(root: Graph) -> None:
    """mul + elementwise_add of a bias (+ sigmoid, tanh or relu) becomes one `fc`."""
    stopped = stopped_names(root)
    for graph in root.walk():
        _fuse_fc_in(graph, stopped)
    drop_dead_code(root)


def _fuse_fc_in(graph: Graph, stopped: Collection[str]) -> None:
    nodes, uses, makers = Nodes(graph), graph.use_counts(), graph.producers()

    def as_fc(match: Match) -> list[Node] | None:
        product, add, last = (makers[match[name]] for name in ("product", "sum", "result"))
        hidden = {match["product"], match["sum"]} - {match["result"]}
        if any(uses[value] > 1 or value.name in stopped for value in hidden):
            return None
        weight, bias, row_axes = product.input("Y"), match["bias"], product.attrs["x_num_col_dims"]
        is_bias = (
            bias.is_fixed
            and len(weight.static_shape) == 2
            and bias.static_shape == weight.static_shape[1:]
        )
        if not is_bias or add.attrs["axis"] not in (-1, row_axes):
            return None
        inputs = {"X": product.inputs["X"], "W": [weight], "Bias": [bias]}
        activation = "" if last is add else last.type
        fused = product.derived(
            "fc", inputs, last.outputs, row_axes=row_axes, activation=activation
        )
        fused.label = "fc"
        return [fused]

    rewrite(nodes, [Rule(pattern.named("result"), as_fc) for pattern in (_ACTIVATED, _AFFINE)])
    nodes.finish()


def is_identity(node: Node) -> bool:
    attrs = node.attrs
    if node.op is scale:
        return len(node.reads) == 1 and attrs["scale"] == 1 and attrs["bias"] == 0
    if node.op is dropout:
        return attrs["is_test"] and attrs["dropout_implementation"] == "upscale_in_train"
    return node.op.copies


def drop_identities(root: Graph) -> None:
    """Remove copies, scalings by 1, and dropout that does nothing at test time."""
    stopped = stopped_names(root)
    asked_for = gradient_sources(root)
    replacements: dict[Value, Value] = {}
    for graph in root.walk():
        for node in filter(is_identity, graph.nodes):
            source, result = node.input(), node.output()
            # A copy of a parameter must not follow its updates.
            if not source.is_weight and result not in asked_for and result.name not in stopped:
                replacements[result] = replacements.get(source, source)
    # A body is visited first, so its source may be an outer copy that was found later.
    for result, source in replacements.items():
        while source in replacements:
            source = replacements[source]
        replacements[result] = source
    root.replace_values(replacements)
    for graph in root.walk():
        graph.nodes = [n for n in graph.nodes if not any(v in replacements for v in n.writes)]
