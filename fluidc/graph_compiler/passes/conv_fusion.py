"""Merging a convolution with its bias and its activation."""

from collections.abc import Collection

from fluidc.graph_compiler.ir.dead_code import drop_dead_code
from fluidc.graph_compiler.ir.gradient_requests import stopped_names
from fluidc.graph_compiler.ir.graph import Graph, Node
from fluidc.graph_compiler.ir.patterns import Match, Op, Var
from fluidc.graph_compiler.ir.rewriting import Nodes, Rule, rewrite
from fluidc.graph_compiler.ops.math.products import FUSED_ACTIVATIONS
from fluidc.graph_compiler.ops.nn.convolution import conv2d

_CONVOLVED = Op("conv2d depthwise_conv2d").named("convolved")
_BIASED = Op("elementwise_add", _CONVOLVED, Var("bias")).named("sum")
_ACTIVATED = Op(" ".join(FUSED_ACTIVATIONS), _BIASED)


def fuse_conv(root: Graph) -> None:
    """conv2d + elementwise_add of a bias (+ sigmoid, tanh or relu) becomes one `biased_conv2d`.

    Apart, the sum would first copy the result out of its channels-last memory.
    """
    graphs = [g for g in root.walk() if any(node.op in conv2d.spellings for node in g.nodes)]
    if not graphs:
        return
    stopped = stopped_names(root)
    for graph in graphs:
        _fuse_conv_in(graph, stopped)
    drop_dead_code(root)


def _fuse_conv_in(graph: Graph, stopped: Collection[str]) -> None:
    nodes, uses, makers = Nodes(graph), graph.use_counts(), graph.producers()

    def as_one(match: Match) -> list[Node] | None:
        conv, add, last = (makers[match[name]] for name in ("convolved", "sum", "result"))
        hidden = {match["convolved"], match["sum"]} - {match["result"]}
        if any(uses[value] > 1 or value.name in stopped for value in hidden):
            return None
        bias, filters = match["bias"], conv.input("Filter")
        channel_axes = (3, -1) if conv.attrs["data_format"] == "NHWC" else (1,)
        is_bias = bias.is_fixed and bias.static_shape == filters.static_shape[:1]
        if not is_bias or add.attrs["axis"] not in channel_axes:
            return None
        inputs = {**conv.inputs, "Bias": [bias]}
        activation = "" if last is add else last.type
        outputs = {"Out": [match["result"]]}
        return [conv.derived("biased_conv2d", inputs, outputs, **conv.attrs, activation=activation)]

    rewrite(nodes, [Rule(pattern.named("result"), as_one) for pattern in (_ACTIVATED, _BIASED)])
    nodes.finish()
