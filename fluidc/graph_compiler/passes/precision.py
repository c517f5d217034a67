"""Giving each node the precision of its products."""

from fluidc.graph_compiler.ir.graph import Graph, Node
from fluidc.graph_compiler.layer_names import is_of_layer
from fluidc.graph_compiler.ops.nn.quantized import is_worth_codes
from fluidc.graph_compiler.options import Options, check_precision
from fluidc.graph_compiler.passes.codes import weight_of
from fluidc.graph_compiler.roles import Role
from fluidc.runtime.products import WHOLE_NUMBERS


def ask_for_precision(root: Graph, options: Options) -> None:
    """This comes before the passes, since what they make of a node inherits its precision."""
    check_precision(options.precision, "precision")
    if options.precision == "float32":
        return
    layers = options.precision_exclude
    # For each value that is made of weights alone: whether one of them is left out.
    weights = {v: is_of_layer(v.name, layers) for v in root.params if v.is_weight}
    for node in root.all_nodes():
        is_named = any(is_of_layer(value.name, layers) for value in node.writes)
        is_left_out = is_named or any(weights.get(value) for value in node.reads)
        if not node.bodies and all(value in weights for value in node.reads):
            weights.update(dict.fromkeys(node.writes, is_left_out))
        if options.precision == "int8" and _has_small_weight(node):
            continue
        is_settled = node.role is Role.OPTIMIZE or node.precision in (WHOLE_NUMBERS, "float32")
        if not is_left_out and not is_settled:
            node.precision = options.precision


def _has_small_weight(node: Node) -> bool:
    shape = weight.static_shape if (weight := weight_of(node)) else ()
    return bool(shape) and -1 not in shape and not is_worth_codes(shape)
