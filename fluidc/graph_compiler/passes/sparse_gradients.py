"""Letting ordinary operators read sparse gradients, and making gradients sparse."""

from dataclasses import replace

from fluidc.graph_compiler.dtypes import VarType
from fluidc.graph_compiler.ir.graph import NOTHING, Graph, Node, Value
from fluidc.graph_compiler.ops import OPERATORS
from fluidc.graph_compiler.ops.control.gradients import accumulate, gradient_of
from fluidc.graph_compiler.ops.control.maps import map_rows
from fluidc.graph_compiler.ops.math.elementwise import (
    elementwise_add,
    elementwise_div,
    elementwise_mul,
)
from fluidc.graph_compiler.ops.math.reductions import reduce_sum
from fluidc.graph_compiler.ops.math.scaling import assign, clip, scale, sum_all
from fluidc.graph_compiler.ops.optim.gradient_edits import (
    clip_by_global_norm,
    get_tensor_from_selected_rows,
    merge_selected_rows,
    weight_decay,
)
from fluidc.graph_compiler.ops.optim.updates import adagrad, adam
from fluidc.graph_compiler.ops.registry import Sparse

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
    if node.op.sparse is Sparse.PASSED_IN or node.is_update:
        sources = node.inputs.get("X", [])
        for given, result in zip(sources, node.writes[: len(sources)], strict=True):
            result.type = given.type
        return [node]
    if node.op in (merge_selected_rows, get_tensor_from_selected_rows):
        return [node]
    if _preserves_rows(node, [value for value in node.reads if _is_sparse(value)]):
        return _applied_to_rows(node)
    dense = {value: _dense_twin(value) for value in node.reads if _is_sparse(value)}
    node.inputs = {slot: [dense.get(v, v) for v in values] for slot, values in node.inputs.items()}
    copies = [node.derived("dense_gradient", {"X": [v]}, {"Out": [d]}) for v, d in dense.items()]
    return [*copies, node]


def _split_before(node: Node) -> Node:
    """Make `node` read just the numbers in its X. Returns the node that provides them."""
    given = node.input()
    merged, values = given.renamed(given.name), _dense_twin(given)
    node.inputs["X"] = [values]
    return node.derived("split_rows", {"X": [given]}, {"Merged": [merged], "Values": [values]})


def _applied_to_rows(node: Node) -> list[Node]:
    split, result = _split_before(node), node.output()
    merged, values = split.output("Merged"), _dense_twin(result)
    node.outputs["Out"], result.type = [values], merged.type
    join = node.derived("join_rows", {"Merged": [merged], "Values": [values]}, {"Out": [result]})
    return [split, node, join]


def _preserves_rows(node: Node, sparse: list[Value]) -> bool:
    """Whether it can work on the rows alone, when `sparse` lists those of its reads that are."""
    if sparse != node.inputs.get("X"):
        return False
    if node.op in (elementwise_mul, elementwise_div):
        return node.input("Y").static_shape == (1,)
    if node.op is scale:
        return node.attrs["bias"] == 0
    return node.op.sparse is Sparse.ROWS_ONLY


def sparsify_tables(root: Graph) -> None:
    """Keep a large table's gradient as rows, if all that follows gives what it would when dense.

    A gradient may still turn out dense in a run, so whatever takes rows here takes arrays too.
    """
    for graph in root.walk():
        made = graph.producers()
        finals = [node for node in graph.nodes if _is_of_a_large_table(node, made)]
        if not finals:
            continue
        flow = _RowFlow(graph, finals)
        # A sum is rows only if all its terms are, so one table that drops out may take others.
        while flow.refused:
            finals = [node for node in finals if node not in flow.refused]
            flow = _RowFlow(graph, finals)
        for final in finals:
            final.attrs["sparse"] = True
        graph.nodes = [new for node in flow.nodes for new in _taking_rows(node, flow.held(node))]


def _is_of_a_large_table(node: Node, made: dict[Value, Node]) -> bool:
    if node.op is not gradient_of or node.attrs["sparse"]:
        return False
    shape = node.output().static_shape
    return bool(shape) and shape[0] >= _LARGE_TABLE and _may_be_rows(node.input("Gradient"), made)


def _may_be_rows(gradient: Value, made: dict[Value, Node]) -> bool:
    maker = made.get(gradient)
    if maker is None:
        return gradient is NOTHING
    if maker.op is accumulate:
        return all(_may_be_rows(part, made) for part in maker.reads)
    forward = OPERATORS.get(maker.type.removesuffix("_grad"))
    slots = forward.partial if forward and maker.is_gradient else ()
    return any(gradient in maker.outputs.get(slot, ()) for slot in slots)


class _RowFlow:
    """Where the rows would go, if the `gradient_of` nodes in `finals` left them as they are."""

    def __init__(self, graph: Graph, finals: list[Node]) -> None:
        # For each value that would be rows, the finals that it comes from.
        self.origins = {final.output(): {final} for final in finals}
        # The finals whose rows reach a fetch, or a node that needs them whole.
        self.refused: set[Node] = set()
        # The graph's nodes, with each map that reads rows taken apart.
        self.nodes: list[Node] = []
        for node in graph.nodes:
            is_in_the_way = node.op is map_rows and not node.recording and self.held(node)
            for part in _unfused(node) if is_in_the_way else [node]:
                self._follow(part)
        for result in graph.results:
            self.refused.update(self.origins.get(result, ()))

    def held(self, node: Node) -> list[Value]:
        """Those of its reads that would be rows."""
        return [value for value in node.reads if value in self.origins]

    def _follow(self, node: Node) -> None:
        self.nodes.append(node)
        if not (held := self.held(node)):
            return
        origins = {final for value in held for final in self.origins[value]}
        if node.op is clip_by_global_norm:
            for given, result in zip(node.inputs["X"], node.outputs["Out"], strict=True):
                if given in self.origins:
                    self.origins[result] = self.origins[given]
        elif _keeps_zeros(node, held) or _adds_rows(node, held) or node.op is assign:
            self.origins[node.output()] = origins
        elif not _uses_up_rows(node, held):
            self.refused |= origins


def _unfused(region: Node) -> list[Node]:
    """Copies of a map's nodes, which write the map's own results."""
    assert region.body
    outer = dict(zip(region.body.results, region.outputs["Out"], strict=True))

    def outside(slots: dict[str, list[Value]]) -> dict[str, list[Value]]:
        return {slot: [outer.get(v, v) for v in values] for slot, values in slots.items()}

    return [
        replace(node, inputs=outside(node.inputs), outputs=outside(node.outputs))
        for node in region.body.nodes
    ]


def _keeps_zeros(node: Node, held: list[Value]) -> bool:
    # Fluid clips only the rows of a gradient that is declared sparse, whatever the range.
    if node.op is clip and not node.attrs["min"] <= 0 <= node.attrs["max"]:
        return False
    return _preserves_rows(node, held)


def _adds_rows(node: Node, held: list[Value]) -> bool:
    if node.op not in (sum_all, elementwise_add) or held != node.reads:
        return False
    return all(value.static_shape == held[0].static_shape for value in held)


def _sums_all(node: Node) -> bool:
    return node.op is reduce_sum and node.attrs["reduce_all"]


def _uses_up_rows(node: Node, held: list[Value]) -> bool:
    """Whether it makes of rows what it would of the dense gradient, and passes no rows on."""
    if node.op is adagrad and not node.attrs["epsilon"] > 0:
        # It skips the other rows, where a dense step may divide 0 by 0.
        return False
    if node.is_update or node.op is weight_decay:
        return held == node.inputs["Grad"]
    return _sums_all(node)


def _taking_rows(node: Node, held: list[Value]) -> list[Node]:
    """What replaces a node whose reads `held` have become rows."""
    if not held:
        return [node]
    if node.op is adam:
        # The gradient was declared dense, so every row moves even in lazy mode.
        node.attrs = {**node.attrs, "lazy_mode": False}
    elif node.op is elementwise_add:
        return [node.derived("sum", {"X": held}, node.outputs)]
    elif _sums_all(node):
        return [_split_before(node), node]
    elif _keeps_zeros(node, held):
        return _applied_to_rows(node)
    return [node]
