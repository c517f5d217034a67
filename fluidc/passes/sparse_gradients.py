"""Letting ordinary operators read sparse gradients, and making gradients sparse."""

from fluidc.graph.dtypes import VarType
from fluidc.ir.graph import Graph, Node, Value

# These handle rows themselves, as the optimizers do.
_ROW_AWARE = frozenset({"backward", "weight_decay", "clip_by_global_norm", "reduce_gradients"})
# These give the same on the rows that there are, so their results stay sparse.
_ROW_PRESERVING = frozenset({"abs", "clip", "clip_by_norm", "sign", "sqrt", "square", "tanh"})
# With fewer rows, filling a dense gradient costs less than sorting the ids.
_LARGE_TABLE = 4096


def adapt_sparse_gradients(graph: Graph) -> None:
    """Apply an operator to a sparse gradient's rows if zeros stay zero; else make it dense."""
    nodes = []
    for node in graph.nodes:
        for body in node.bodies:
            adapt_sparse_gradients(body)
        nodes += _adapted(node) if any(map(_is_sparse, node.reads)) and not node.bodies else [node]
    graph.nodes = nodes


def _is_sparse(value: Value) -> bool:
    return value.type == VarType.SELECTED_ROWS


def _dense_twin(value: Value) -> Value:
    return Value(value.name, value.shape, value.dtype, value.lod_level)


def _adapted(node: Node) -> list[Node]:
    if node.type in _ROW_AWARE or node.is_update:
        for given, result in zip(node.inputs.get("X", ()), node.writes, strict=False):
            result.type = given.type
        return [node]
    if _keeps_zeros(node):
        given, result = node.input(), node.output()
        merged, before, after = given.renamed(given.name), _dense_twin(given), _dense_twin(result)
        node.inputs["X"], node.outputs["Out"], result.type = [before], [after], given.type
        return [
            node.derived("split_rows", {"X": [given]}, {"Merged": [merged], "Values": [before]}),
            node,
            node.derived("join_rows", {"Merged": [merged], "Values": [after]}, {"Out": [result]}),
        ]
    dense = {value: _dense_twin(value) for value in node.reads if _is_sparse(value)}
    node.inputs = {slot: [dense.get(v, v) for v in values] for slot, values in node.inputs.items()}
    copies = [node.derived("dense_gradient", {"X": [v]}, {"Out": [d]}) for v, d in dense.items()]
    return [*copies, node]


def _keeps_zeros(node: Node) -> bool:
    if [value for value in node.reads if _is_sparse(value)] != node.inputs.get("X"):
        return False
    if node.type in ("elementwise_mul", "elementwise_div"):
        return node.input("Y").shape == (1,)
    return node.type in _ROW_PRESERVING or (node.type == "scale" and node.attrs["bias"] == 0)


def sparsify_tables(graph: Graph) -> None:
    """Keep a large table's gradient as rows, if only SGD or Adam reads it: they update it alike."""
    made, uses = graph.producers(), graph.use_counts()
    for update in graph.nodes:
        if update.type != "sgd" and (update.type != "adam" or update.attrs["lazy_mode"]):
            continue
        for gradient in update.inputs["Grad"]:
            final = made.get(gradient)
            if final is None or final.type != "gradient_of" or uses[gradient] > 1:
                continue
            if gradient.shape[0] >= _LARGE_TABLE:
                final.attrs["sparse"] = True
