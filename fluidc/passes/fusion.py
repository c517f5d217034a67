"""Merging and dropping neighbouring operators."""

from fluidc.ir.graph import Graph, Node, Value, stopped_names
from fluidc.ops.math.products import FUSED_ACTIVATIONS


def fuse_fc(root: Graph) -> None:
    """mul + elementwise_add of a bias (+ sigmoid, tanh or relu) becomes one `fc`."""
    stopped = stopped_names(root)
    for graph in root.walk():
        uses = graph.use_counts()
        only_reader = {
            value: node
            for node in graph.nodes
            for value in node.reads
            if uses[value] == 1 and value.name not in stopped
        }
        replaced: dict[Node, Node | None] = {}
        for product in (node for node in graph.nodes if node.type == "mul"):
            add = only_reader.get(product.output())
            if add is None or not _adds_bias(add, product):
                continue
            activation = only_reader.get(add.output())
            has_activation = activation is not None and activation.type in FUSED_ACTIVATIONS
            last = activation if activation and has_activation else add
            inputs = {"X": product.inputs["X"], "W": product.inputs["Y"], "Bias": add.inputs["Y"]}
            replaced.update({product: None, add: None})
            replaced[last] = fused = product.derived(
                "fc",
                inputs,
                last.outputs,
                row_axes=product.attrs["x_num_col_dims"],
                activation=last.type if has_activation else "",
            )
            fused.label = "fc"
        graph.nodes = list(filter(None, (replaced.get(node, node) for node in graph.nodes)))


def _adds_bias(add: Node, product: Node) -> bool:
    if add.type != "elementwise_add" or add.input("X") is not product.output():
        return False
    weight, bias = product.input("Y"), add.input("Y")
    return (
        len(weight.shape) == 2
        and bias.in_scope
        and bias.shape == weight.shape[1:]
        and add.attrs["axis"] in (-1, product.attrs["x_num_col_dims"])
    )


def _is_identity(node: Node) -> bool:
    attrs = node.attrs
    if node.type == "scale":
        return len(node.reads) == 1 and attrs["scale"] == 1 and attrs["bias"] == 0
    if node.type == "dropout":
        return attrs["is_test"] and attrs["dropout_implementation"] == "upscale_in_train"
    return node.type in ("assign", "rnn_memory_helper")


def drop_identities(root: Graph) -> None:
    """Remove copies, scalings by 1, and dropout that does nothing at test time."""
    stopped = stopped_names(root)
    requests = [n for graph in root.walk() for n in graph.nodes if n.type == "backward"]
    asked_for = {value for node in requests for value in node.inputs["Sources"]}
    replacements: dict[Value, Value] = {}
    for graph in root.walk():
        for node in filter(_is_identity, graph.nodes):
            source, result = node.input(), node.output()
            # A copy of a parameter must not follow its updates.
            if not source.in_scope and result not in asked_for and result.name not in stopped:
                replacements[result] = source
    for result, source in replacements.items():
        while source in replacements:
            source = replacements[source]
        replacements[result] = source
    root.replace_values(replacements)
    for graph in root.walk():
        graph.nodes = [n for n in graph.nodes if not any(v in replacements for v in n.writes)]
