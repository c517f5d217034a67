"""Letting products and lookups read a weight's 8-bit codes, so that no copy in floats is needed."""

from __future__ import annotations

from fluidc._kernels.int8 import DEEPEST
from fluidc.errors import UnsupportedError
from fluidc.graph_compiler.ir.dead_code import drop_dead_code
from fluidc.graph_compiler.ir.gradient_requests import gradient_requests
from fluidc.graph_compiler.ir.graph import Graph, Node, Value
from fluidc.graph_compiler.ops.math.products import fc, matmul, mul
from fluidc.graph_compiler.ops.nn.convolution import biased_conv2d, conv2d
from fluidc.graph_compiler.ops.nn.lookups import lookup_table, lookup_table_v2
from fluidc.graph_compiler.ops.nn.quantized import dequantize_weight
from fluidc.graph_compiler.ops.nn.vocabulary import fc_cross_entropy
from fluidc.graph_compiler.ops.sequence.lod_recurrent import gru_weights
from fluidc.graph_compiler.ops.sequence.sequence_filters import sequence_conv
from fluidc.graph_compiler.ops.tensor.joining import concat
from fluidc.graph_compiler.passes.fusion import is_identity
from fluidc.runtime.products import BY_ROWS, FROM_CODES, IN_8_BITS

# The operators that can multiply in 8 bits, and where each has its weight. A convolution is not
# among them, since a signal's quiet parts would be lost.
_WEIGHT_SLOTS = {
    mul: "Y",
    matmul: "Y",
    fc: "W",
    fc_cross_entropy: "W",
    sequence_conv: "Filter",
}
# Each part of a joined input is a product of its own, so that a loop can take x's out of its steps.
# That changes the rounding, so it depends on the graph alone, and is the same outside a loop.
_MOST_PARTS = 4
# What gives the filter of a 1-D convolution its fourth axis.
_RESHAPES = ("unsqueeze", "unsqueeze2")


# A weight's codes and scales, in the slots of `coded_fc` and `coded_lookup`.
_Stored = dict[str, list[Value]]


def weight_of(node: Node) -> Value | None:
    """The factor that could be in 8 bits."""
    return node.input(_WEIGHT_SLOTS[node.op]) if node.op in _WEIGHT_SLOTS else None


def split_coded_grus(root: Graph) -> None:
    """A GRU's weight holds two matrices. Each gets a `dequantize_weight` of its own."""
    replacements: dict[Value, Value] = {}
    added: dict[Node, list[Node]] = {}
    sources = {n.output(): n for n in root.nodes if n.op is dequantize_weight}
    for node in (node for graph in root.walk() for node in graph.nodes):
        source = sources.get(node.input()) if node.op is gru_weights else None
        if source is None or source.attrs["lines"] != "gru":
            continue
        if source not in added:
            added[source] = _two_matrices(source)
        parts = (part.output() for part in added[source][-2:])
        replacements.update(zip(node.writes, parts, strict=True))
    if added:
        root.insert(before={}, after=added)
        root.replace_values(replacements)


def _two_matrices(source: Node) -> list[Node]:
    size = source.input("Codes").static_shape[0]
    widths = [2 * size, size]

    def part_of(value: Value, *shape: int) -> Value:
        return Value(f"{value.name}@part", shape, value.dtype, is_derived=True)

    codes = [part_of(source.input("Codes"), size, width) for width in widths]
    scales = [part_of(source.input("Scales"), width) for width in widths]
    matrices = {"Gates": codes[:1], "Candidate": codes[1:]}
    nodes = [
        source.derived("gru_weights", {"X": source.inputs["Codes"]}, matrices),
        source.derived(
            "split", {"X": source.inputs["Scales"]}, {"Out": scales}, axis=0, sections=widths
        ),
    ]
    for own_codes, own_scales in zip(codes, scales, strict=True):
        inputs = {**source.inputs, "Codes": [own_codes], "Scales": [own_scales]}
        outputs = {"Out": [part_of(source.output(), *own_codes.static_shape)]}
        attrs = {**source.attrs, "lines": "columns"}
        nodes.append(source.derived("dequantize_weight", inputs, outputs, **attrs))
    return nodes


def read_codes(root: Graph) -> None:
    """Also settles which products with weights in floats are in 8 bits."""
    nodes = [node for graph in root.walk() for node in graph.nodes]
    if not any(node.op is dequantize_weight or node.precision in IN_8_BITS for node in nodes):
        return
    if requests := gradient_requests(root):
        raise UnsupportedError(
            f"a quantized model has no gradients (asked for at {requests[0].origin}): "
            "train the float32 model, and quantize it again"
        )
    _read_codes_in(root, {}, set())
    _keep_filters_coded(root)
    if any(node.op is dequantize_weight and node.attrs["version"] == 1 for node in nodes):
        for node in root.all_nodes():
            node.precision = BY_ROWS if node.precision == "int8" else node.precision
    root.update_captures()
    drop_dead_code(root)


def _read_codes_in(graph: Graph, stored: dict[Value, _Stored], on_grid: set[Value]) -> None:
    """`on_grid` has the decoded weights of products, and what is made of those alone."""
    makers = graph.producers()
    for position, node in enumerate(graph.nodes):
        for body in node.bodies:
            _read_codes_in(body, stored, on_grid)
        is_source = node.op is dequantize_weight
        if is_source and (found := _stored_by(node)):
            stored[node.output()] = found
        is_made_of_them = node.reads and not node.bodies and on_grid.issuperset(node.reads)
        if is_made_of_them or (is_source and node.attrs["is_multiplied"]):
            on_grid.update(node.writes)
            for value in node.writes:
                value.is_derived = True
        weight = weight_of(node)
        if weight in on_grid:
            node.precision = "int8"
        elif node.precision in IN_8_BITS and not (weight and _is_matrix(weight)):
            node.precision = ""
        if node.op in (lookup_table, lookup_table_v2) and node.input("W") in stored:
            graph.nodes[position] = _coded_lookup(node, stored[node.input("W")])
        elif weight and node.precision in IN_8_BITS:
            is_coded = weight in stored and weight in on_grid
            given = stored[weight] if is_coded else {"Weight": [weight]}
            graph.nodes[position] = _coded_fc(node, given, makers) or node


def _keep_filters_coded(root: Graph) -> None:
    decoded: set[Value] = set()
    for node in root.all_nodes():
        if node.op is dequantize_weight or (node.type in _RESHAPES and node.input() in decoded):
            decoded.add(node.output())
        elif node.op in (conv2d, biased_conv2d) and node.input("Filter") in decoded:
            node.precision = node.precision or FROM_CODES


def _is_matrix(weight: Value) -> bool:
    return len(weight.static_shape) == 2 and 1 not in weight.static_shape


def _stored_by(source: Node) -> _Stored | None:
    slots = {"columns": ("Balance", "Scales"), "rows": ("Scales", "Balance")}
    shape = source.input("Codes").static_shape
    if source.attrs["lines"] not in slots or len(shape) != 2 or min(shape) < 2:
        return None
    names = zip(
        ("Weight", "Rows", "Columns"), ("Codes", *slots[source.attrs["lines"]]), strict=True
    )
    return {new: list(source.inputs[old]) for new, old in names if source.inputs.get(old)}


def _coded_lookup(node: Node, table: _Stored) -> Node:
    return node.derived(
        "coded_lookup",
        {**table, "Ids": node.inputs["Ids"]},
        node.outputs,
        padding_idx=node.attrs["padding_idx"],
        drops_last_axis=node.op is lookup_table,
    )


def _coded_fc(node: Node, weight: _Stored, makers: dict[Value, Node]) -> Node | None:
    given, rank = node.attrs, len(node.input().static_shape)
    if node.op is fc:
        attrs = {"row_axes": given["row_axes"], "activation": given["activation"]}
    elif node.op is mul and given["y_num_col_dims"] == 1:
        attrs = {"row_axes": given["x_num_col_dims"]}
    elif node.op is matmul and rank > 1 and not given["transpose_x"]:
        attrs = {"row_axes": rank - 1, "transposed": given["transpose_y"], "alpha": given["alpha"]}
    else:
        return None
    if weight["Weight"][0].static_shape[1 if attrs.get("transposed") else 0] > DEEPEST:
        return None
    parts = _parts_of(node.input(), makers)
    is_split = attrs["row_axes"] == rank - 1 and len(parts) <= _MOST_PARTS
    inputs = {"X": parts if is_split else [node.input()], **weight}
    if "Bias" in node.inputs:
        inputs["Bias"] = node.inputs["Bias"]
    return node.derived("coded_fc", inputs, node.outputs, **attrs)


def _parts_of(x: Value, makers: dict[Value, Node]) -> list[Value]:
    """The values that were joined along their last axis to make it."""
    maker = makers.get(x)
    if (
        maker is not None
        and is_identity(maker)
        and len(parts := _parts_of(maker.input(), makers)) > 1
    ):
        return parts
    if maker is None or maker.op is not concat or maker.inputs.get("AxisTensor"):
        return [x]
    is_last_axis = maker.attrs["axis"] in (-1, len(x.static_shape) - 1)
    if not is_last_axis or any(part.lod_level != x.lod_level for part in maker.reads):
        return [x]
    return [part for each in maker.reads for part in _parts_of(each, makers)]
