"""Dropping work that no result needs."""

from fluidc.graph_compiler.ir.graph import Graph, Node, Value
from fluidc.graph_compiler.ir.liveness import read_for_effects, sources_in, values_behind
from fluidc.graph_compiler.ops.control.branches import branch
from fluidc.graph_compiler.ops.control.gradients import backward
from fluidc.graph_compiler.ops.control.scan import scan
from fluidc.graph_compiler.ops.control.whiles import while_loop


def drop_dead_code(graph: Graph) -> None:
    """Remove nodes, gradients and loop outputs that nothing uses."""
    live = set(graph.results)
    kept = []
    for node in reversed(graph.nodes):
        if live.isdisjoint(node.writes) and not node.has_effects:
            continue
        if node.op in _TRIMS and not node.recording:
            _TRIMS[node.op](node, live)
        for body in node.bodies:
            drop_dead_code(body)
        node.update_captures()
        live.update(node.reads)
        kept.append(node)
    graph.nodes = kept[::-1]


def _trim_gradients(node: Node, live: set[Value]) -> None:
    pairs = zip(node.attrs["sources"], node.outputs["Gradients"], strict=True)
    used = {name: gradient for name, gradient in pairs if gradient in live}
    node.attrs["sources"], node.outputs["Gradients"] = list(used), list(used.values())
    node.inputs["Sources"] = [value for value in node.inputs["Sources"] if value.name in used]


def _trim_step_outputs(node: Node, live: set[Value]) -> None:
    (body,), outputs = node.bodies, node.outputs["Outputs"]
    if node.attrs["hold_outputs"] and not live.isdisjoint(outputs):
        # These go with the states by position.
        return
    steps = [body.results[i] for i, out in enumerate(outputs) if out in live]
    body.results = steps + body.results[len(outputs) :]
    node.outputs["Outputs"] = [out for out in outputs if out in live]


def _trim_carried(node: Node, live: set[Value]) -> None:
    """Keep what is read after the loop, and what a later step needs for that or to go on."""
    (body,), outputs = node.bodies, node.outputs["Out"]
    _trim_stacks(node, live)
    results = body.results[: len(outputs)]
    following, sources_of = dict(zip(body.params, results, strict=True)), sources_in(body)
    wanted = [result for result, out in zip(results, outputs, strict=True) if out in live]
    needed = values_behind(
        [*wanted, *body.results[len(outputs) :], *read_for_effects(body)],
        lambda value: [following[value]] if value in following else sources_of(value),
    )
    kept = [i for i, out in enumerate(outputs) if out in live or body.params[i] in needed]
    body.params = [body.params[i] for i in kept]
    body.results = [body.results[i] for i in kept] + body.results[len(outputs) :]
    node.inputs["Carried"] = [node.inputs["Carried"][i] for i in kept]
    node.outputs["Out"] = [outputs[i] for i in kept]
    node.attrs["unread"] = [i for i, out in enumerate(node.outputs["Out"]) if out not in live]


def _trim_stacks(node: Node, live: set[Value]) -> None:
    stacks, first = node.outputs.get("Stacked", []), len(node.outputs["Out"])
    for position in reversed(range(len(stacks))):
        if stacks[position] not in live:
            axes = node.attrs["stack_axes"]
            node.attrs["stack_axes"] = [*axes[:position], *axes[position + 1 :]]
            del stacks[position], node.bodies[0].results[first + position]


def _trim_results(node: Node, live: set[Value]) -> None:
    kept = [i for i, out in enumerate(node.outputs["Out"]) if out in live]
    for body in node.bodies:
        body.results = [body.results[i] for i in kept]
    node.outputs["Out"] = [node.outputs["Out"][i] for i in kept]


_TRIMS = {
    backward: _trim_gradients,
    scan: _trim_step_outputs,
    while_loop: _trim_carried,
    branch: _trim_results,
}
