"""Passes that move work into and out of loops, and hand them to the loop compiler."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from fluidc.graph_compiler.ir.gradient_requests import gradient_requests, stopped_names
from fluidc.graph_compiler.ir.graph import NOTHING, Graph, Node, Value
from fluidc.graph_compiler.ops.control.branches import branch
from fluidc.graph_compiler.ops.control.scan import scan, sequence_state
from fluidc.graph_compiler.ops.control.walks import PADDED_LAYOUTS
from fluidc.graph_compiler.ops.control.whiles import while_loop
from fluidc.graph_compiler.ops.math.elementwise import elementwise_add
from fluidc.graph_compiler.ops.math.products import fc, mul
from fluidc.graph_compiler.ops.math.scaling import cast
from fluidc.graph_compiler.ops.nn.lookups import lookup_table, lookup_table_v2, one_hot, one_hot_v2
from fluidc.graph_compiler.ops.sequence.sequence_layout import sequence_unpad
from fluidc.graph_compiler.ops.tensor.shaping import reshape, squeeze, unsqueeze


def _scans(graph: Graph) -> Iterator[tuple[Node, Graph]]:
    return ((node, node.bodies[0]) for node in graph.nodes_of(scan))


def _hoist(root: Graph, take_from: Callable[[Node, Graph], list[Node]]) -> None:
    """Put before each loop the nodes that `take_from(loop, body)` takes out of it."""
    for graph in root.walk():
        hoisted = {loop: take_from(loop, body) for loop, body in _scans(graph)}
        graph.insert(before=hoisted, after={})
        for loop in hoisted:
            loop.update_captures()


def _can_move(node: Node) -> bool:
    is_random = node.op.is_random and not node.attrs.get("is_test")
    return not (is_random or node.has_effects or node.op.in_place or node.requests_gradients)


def hoist_invariants(root: Graph) -> None:
    """Compute once, before a loop, what is the same in each of its steps. It lives as long."""
    _hoist(root, lambda loop, body: _take_invariants(body))
    for graph in root.walk():
        graph.insert(before={loop: _guarded(loop, body) for loop, body in _whiles(graph)}, after={})
        for node in graph.nodes:
            node.update_captures()


def _whiles(graph: Graph) -> Iterator[tuple[Node, Graph]]:
    return ((node, node.bodies[0]) for node in graph.nodes_of(while_loop))


def _guarded(loop: Node, body: Graph) -> list[Node]:
    """A branch that computes a `While`'s invariants, unless the loop takes no step."""
    # A gradient within a step must be able to follow them back.
    if gradient_requests(body) or not (invariant := _take_invariants(body)):
        return []
    if loop.outputs.get("Stacked"):
        # Without a step it fails in any case.
        return invariant
    made = [value for node in invariant for value in node.writes]
    outside = {value: value.renamed(value.name) for value in made}
    body.replace_values(outside)
    inputs = {"Condition": list(loop.inputs["Condition"])}
    guard = loop.derived("if", inputs, {"Out": list(outside.values())})
    guard.body, guard.else_body = Graph([], invariant, made), Graph([], [], [NOTHING] * len(made))
    return [guard]


def _take_invariants(body: Graph) -> list[Node]:
    varying, invariant, remaining = set(body.params), _take_constants_of_branches(body), []
    for node in body.nodes:
        if _can_move(node) and varying.isdisjoint(node.reads):
            invariant.append(node)
        else:
            varying.update(node.writes)
            remaining.append(node)
    body.nodes = remaining
    return invariant


def _take_constants_of_branches(graph: Graph) -> list[Node]:
    """Other work stays in its side, since it might fail when that is not taken."""
    constants = []
    for node in graph.nodes_of(branch):
        for side in node.bodies:
            constants += _take_constants_of_branches(side)
            own = [inner for inner in side.nodes if not inner.reads and _can_move(inner)]
            side.nodes = [inner for inner in side.nodes if inner not in own]
            constants += own
        node.update_captures()
    return constants


def _stepped_input(node: Node) -> Value | None:
    """The one input of a lookup or a reshaping that could hold all steps instead of one."""
    values = node.inputs.get("Ids") or node.inputs.get("X")
    return values[0] if values else None


def _over_all_steps(node: Node, step: Value, is_padded: bool) -> dict[str, Any] | None:
    """The attributes with which `node` does to a whole input what it did to each step of it."""
    attrs = dict(node.attrs)
    if node.op in (cast, lookup_table_v2, one_hot_v2):
        return attrs
    if node.op in (lookup_table, one_hot):
        # These drop the last axis, which must not be the batch's.
        return attrs if len(step.static_shape) > 1 else None
    if len(node.reads) > 1:
        # A shape or axes in a tensor are those of one step.
        return None
    if node.op in (unsqueeze, squeeze) and attrs["axes"]:
        rank = len(node.input().static_shape)
        first_from_the_end = -rank - 1 if node.op is unsqueeze else -rank
        if any(axis == 0 or axis <= first_from_the_end for axis in attrs["axes"]):
            return None
        return {**attrs, "axes": [axis + (is_padded and axis > 0) for axis in attrs["axes"]]}
    if node.op is reshape and attrs["shape"][:1] in ([0], [-1]):
        sizes, before = attrs["shape"][1:], node.input().static_shape[1:]
        if all(size == 1 for size in (*sizes, *before)):
            return {**attrs, "shape": [0] * (1 + is_padded) + list(sizes)}
    return None


def hoist_lookups(root: Graph) -> None:
    """Embed or cast the integer inputs of a loop for all steps at once, which stores the result."""
    _hoist(root, _take_lookups)


def _take_lookups(loop: Node, body: Graph) -> list[Node]:
    inputs, captured = loop.inputs["Inputs"], set(loop.inputs["Captured"])
    whole = dict(zip(body.params[: len(inputs)], inputs, strict=True))
    is_padded = loop.attrs["layout"] in PADDED_LAYOUTS
    moved, taken = [], set()
    for node in body.nodes:
        step = _stepped_input(node)
        if step is None or step not in whole or step.is_real or len(node.writes) != 1:
            continue
        if [value for value in node.reads if value not in captured] != [step]:
            continue
        # Each step of a padded input must have a batch axis, for the axes to line up.
        if len(whole[step].static_shape) != len(step.static_shape) + is_padded:
            continue
        if (attrs := _over_all_steps(node, step, is_padded)) is None:
            continue
        (result,), source = node.writes, whole[step]
        whole[result] = joined = result.renamed(result.name)
        if source.shape is not None and result.shape is not None:
            joined.shape = source.shape[: 1 + is_padded] + result.shape[1:]
        slots = {slot: [whole.get(v, v) for v in values] for slot, values in node.inputs.items()}
        moved.append(node.derived(node.type, slots, {"Out": [joined]}, **attrs))
        taken.add(node)
        body.params.insert(len(inputs), result)
        inputs.append(joined)
    body.nodes = [node for node in body.nodes if node not in taken]
    return moved


def sink_projections(root: Graph) -> None:
    """Move the `fc` that feeds a recurrent layer into its loop, so its result is never stored."""
    stopped = stopped_names(root)
    for graph in root.walk():
        makers, readers, uses = graph.producers(), graph.readers(), graph.use_counts()
        overwritten, positions = graph.overwrite_positions(), _positions(graph)
        sunk, added = set(), {}
        for loop, body in _scans(graph):
            source, position = loop.input("Inputs"), positions[loop]
            node = makers.get(source)
            if node is None or not _projects_rows(node) or loop.attrs["layout"] != "sequences":
                continue
            # These read the LoD alone, which the projection's input has too.
            states = [reader for reader in readers[source] if reader.op is sequence_state]
            if uses[source] > 1 + len(states) or source.name in stopped:
                continue
            if any(overwritten.get(value, math.inf) <= position for value in node.reads):
                continue
            step = node.input().renamed(node.input().name + "@step")
            loop.inputs["Inputs"][0] = node.input()
            for state in states:
                state.inputs["X"] = [node.input()]
            node.inputs["X"], node.outputs["Out"] = [step], [body.params[0]]
            sunk.add(node)
            body.nodes.insert(0, node)
            body.params[0] = step
            added[loop] = _merged_biases(node, loop, body, stopped)
            loop.update_captures()
        graph.nodes = [node for node in graph.nodes if node not in sunk]
        graph.insert(before=added, after={})


def _positions(graph: Graph) -> dict[Node, int]:
    return {node: position for position, node in enumerate(graph.nodes)}


def _projects_rows(node: Node) -> bool:
    row_axes = {fc: "row_axes", mul: "x_num_col_dims"}.get(node.op)
    return row_axes is not None and node.attrs[row_axes] == 1


def _merged_biases(projection: Node, loop: Node, body: Graph, stopped: set[str]) -> list[Node]:
    """If the step adds a bias of its own to the fc's result, add the two biases once instead."""
    projected = projection.output()
    readers = [node for node in body.nodes if projected in node.reads]
    if projection.op is not fc or projection.attrs["activation"]:
        return []
    if body.use_counts()[projected] != 1 or projected.name in stopped:
        return []
    if [node.op for node in readers] != [elementwise_add]:
        return []
    (add,) = readers
    own = add.input("Y")
    if own not in loop.inputs["Captured"]:
        return []
    bias = projection.input("Bias")
    if own.static_shape != (1, *bias.static_shape):
        return []
    total = own.renamed(own.name + "@total")
    projection.inputs["Bias"], projection.outputs["Out"] = [total], add.outputs["Out"]
    body.nodes.remove(add)
    return [add.derived("elementwise_add", {"X": [own], "Y": [bias]}, {"Out": [total]})]


def find_unread_padding(root: Graph) -> None:
    """Mark the loops whose outputs nothing reads past a row's length."""
    for graph in root.walk():
        readers, results = graph.readers(), set(graph.results)
        for loop, _ in _scans(graph):
            if loop.inputs.get("Lengths") and not loop.inputs.get("Carried"):
                loop.attrs["unread_padding"] |= not loop.has_effects and all(
                    output not in results
                    and all(_stops_at_lengths(reader, output, loop) for reader in readers[output])
                    for output in loop.outputs["Outputs"]
                )


def _stops_at_lengths(reader: Node, output: Value, loop: Node) -> bool:
    if reader.requests_gradients:
        return output not in (*reader.inputs["Targets"], *reader.inputs["Seeds"])
    return (
        reader.op is sequence_unpad
        and loop.attrs["layout"] == "batch_major"
        and reader.inputs["Length"] == loop.inputs["Lengths"]
    )


def skip_padding(root: Graph) -> None:
    """Stop each row of a compiled loop at its length, if nothing reads its outputs past there."""
    for graph in root.walk():
        for loop, _ in _scans(graph):
            loop.attrs["skip_padding"] = loop.attrs["unread_padding"]


def compile_loops(root: Graph) -> None:
    """Run each loop as native code, where its body and its shapes allow."""
    for graph in root.walk():
        for node in graph.nodes:
            node.is_compiled = node.op.compiler is not None
