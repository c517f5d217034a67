"""Passes that move work into and out of loops, and hand them to the loop compiler."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from fluidc.ir.graph import Graph, Node, Value, stopped_names
from fluidc.rows.compiler import LoopCompiler


def _scans(root: Graph) -> Iterator[tuple[Graph, Node]]:
    for graph in root.walk():
        yield from ((graph, node) for node in list(graph.nodes) if node.type == "scan")


def _can_move(node: Node) -> bool:
    is_random = node.op.is_random and not node.attrs.get("is_test")
    return not (is_random or node.has_effects or node.op.in_place or node.type == "backward")


def _insert_before(graph: Graph, node: Node, new: list[Node]) -> None:
    position = graph.nodes.index(node)
    graph.nodes[position:position] = new


def hoist_invariants(root: Graph) -> None:
    """Compute once, before a loop, what is the same in each of its steps. It lives as long."""
    for graph, scan in _scans(root):
        body = scan.attrs["body"]
        varying, hoisted = set(body.params), []
        for node in body.nodes:
            if _can_move(node) and varying.isdisjoint(node.reads):
                hoisted.append(node)
            else:
                varying.update(node.writes)
        body.nodes = [node for node in body.nodes if node not in hoisted]
        _insert_before(graph, scan, hoisted)
        scan.update_captures()


def _over_all_steps(node: Node, is_padded: bool) -> dict[str, Any] | None:
    """The attributes with which `node` does to a whole input what it did to each step of it."""
    attrs = dict(node.attrs)
    if node.type in ("cast", "lookup_table", "lookup_table_v2", "one_hot", "one_hot_v2"):
        return attrs
    if node.type in ("unsqueeze2", "squeeze2") and attrs["axes"]:
        rank = len(node.input().shape)
        if any(axis == 0 or axis <= -rank - (node.type == "unsqueeze2") for axis in attrs["axes"]):
            return None
        return {**attrs, "axes": [axis + (is_padded and axis > 0) for axis in attrs["axes"]]}
    if node.type == "reshape2" and attrs["shape"][:1] in ([0], [-1]):
        sizes, before = attrs["shape"][1:], node.input().shape[1:]
        if all(size == 1 for size in (*sizes, *before)):
            return {**attrs, "shape": [0] * (1 + is_padded) + list(sizes)}
    return None


def hoist_lookups(root: Graph) -> None:
    """Embed or cast the integer inputs of a loop for all steps at once, which stores the result."""
    for graph, scan in _scans(root):
        body, inputs = scan.attrs["body"], scan.inputs["Inputs"]
        is_padded = scan.attrs["layout"] != "sequences"
        for node in list(body.nodes):
            whole = dict(zip(body.params, inputs, strict=False))
            steps = [value for value in node.reads if value in whole]
            others = set(node.reads) - set(steps) - set(scan.inputs["Captured"])
            if len(steps) != 1 or steps[0].is_real or others or len(node.writes) != 1:
                continue
            # Each step of a padded input must have a batch axis, for the axes to line up.
            if len(whole[steps[0]].shape) != len(steps[0].shape) + is_padded:
                continue
            if (attrs := _over_all_steps(node, is_padded)) is None:
                continue
            (result,), source = node.writes, whole[steps[0]]
            joined = result.renamed(result.name)
            joined.shape = source.shape[: 1 + is_padded] + result.shape[1:]
            slots = {
                slot: [whole.get(v, v) for v in values] for slot, values in node.inputs.items()
            }
            moved = node.derived(node.type, slots, {"Out": [joined]}, **attrs)
            _insert_before(graph, scan, [moved])
            body.nodes.remove(node)
            body.params.insert(len(inputs), result)
            inputs.append(joined)


def sink_projections(root: Graph) -> None:
    """Move the `fc` that feeds a recurrent layer into its loop, so its result is never stored."""
    stopped = stopped_names(root)
    for graph, scan in _scans(root):
        body, source = scan.attrs["body"], scan.input("Inputs")
        node = graph.producers().get(source)
        if node is None or node.type not in ("fc", "mul") or scan.attrs["layout"] != "sequences":
            continue
        # These read the LoD alone, which the projection's input has too.
        states = [n for n in graph.nodes if n.type == "sequence_state" and n.input() is source]
        is_private = graph.use_counts()[source] == 1 + len(states) and source.name not in stopped
        if is_private and node.attrs.get("row_axes", node.attrs.get("x_num_col_dims")) == 1:
            step = node.input().renamed(node.input().name + "@step")
            scan.inputs["Inputs"][0] = node.input()
            for state in states:
                state.inputs["X"] = [node.input()]
            node.inputs["X"], node.outputs["Out"] = [step], [body.params[0]]
            graph.nodes.remove(node)
            body.nodes.insert(0, node)
            body.params[0] = step
            scan.update_captures()
            _insert_before(graph, scan, _merged_biases(node, scan, stopped))
            scan.update_captures()


def _merged_biases(fc: Node, scan: Node, stopped: set[str]) -> list[Node]:
    """If the step adds a bias of its own to the fc's result, add the two biases once instead."""
    body = scan.attrs["body"]
    readers = [node for node in body.nodes if fc.output() in node.reads]
    if fc.type != "fc" or fc.attrs["activation"] or body.use_counts()[fc.output()] != 1:
        return []
    if [node.type for node in readers] != ["elementwise_add"] or fc.output().name in stopped:
        return []
    (add,), own = readers, readers[0].input("Y")
    if own not in scan.inputs["Captured"] or own.shape != (1, *fc.input("Bias").shape):
        return []
    total = own.renamed(own.name + "@total")
    inputs = {"X": [own], "Y": fc.inputs["Bias"]}
    fc.inputs["Bias"], fc.outputs["Out"] = [total], add.outputs["Out"]
    body.nodes.remove(add)
    return [add.derived("elementwise_add", inputs, {"Out": [total]})]


def skip_padding(root: Graph) -> None:
    """Stop each row of a padded batch at its length, if nothing reads its outputs past there."""
    for graph, scan in _scans(root):
        if not scan.inputs.get("Lengths"):
            continue
        readers = defaultdict(list)
        for node in graph.nodes:
            for value in node.reads:
                readers[value].append(node)
        scan.attrs["skip_padding"] = all(
            output not in graph.results
            and all(_stops_at_lengths(reader, output, scan) for reader in readers[output])
            for output in scan.outputs["Outputs"]
        )


def _stops_at_lengths(reader: Node, output: Value, scan: Node) -> bool:
    if reader.type == "backward":
        return output not in reader.inputs["Targets"]
    return (
        reader.type == "sequence_unpad"
        and scan.attrs["layout"] == "batch_major"
        and reader.inputs["Length"] == scan.inputs["Lengths"]
    )


def compile_loops(root: Graph) -> None:
    """Run each loop as native code, where its body and its shapes allow."""
    for _, scan in _scans(root):
        scan.attrs["compiler"] = LoopCompiler(scan)
