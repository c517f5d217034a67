"""Making one `if` of the two one-sided blocks that a program has for a `cond`.

t = if(p) {a} else {None}
f = if(not p) {b} else {None}          ->    y = if(p) {a} else {b}
y = select_input([f, t], cast(p))
"""

from collections.abc import Mapping

from fluidc.graph_compiler.dtypes import VarType
from fluidc.graph_compiler.ir.gradient_requests import gradient_requests
from fluidc.graph_compiler.ir.graph import Graph, Node, Value
from fluidc.graph_compiler.ops.control.branches import branch, select_input
from fluidc.graph_compiler.ops.control.tensor_arrays import empty_array
from fluidc.graph_compiler.ops.math.elementwise import logical_not
from fluidc.graph_compiler.ops.math.scaling import assign, cast
from fluidc.graph_compiler.ops.registry import OpDef


def merge_branches(root: Graph) -> None:
    for graph in root.walk():
        if graph.nodes_of(branch):
            _merge_pairs(graph)
            _absorb_selections(graph)


def _original(value: Value, makers: Mapping[Value, Node]) -> Value:
    while value in makers and makers[value].op is assign:
        value = makers[value].input()
    return value


def _is_made_from(value: Value, op: OpDef, node: Node, makers: Mapping[Value, Node]) -> bool:
    """Whether `value` is this operator's result for the condition of `node`."""
    maker = makers.get(_original(value, makers))
    if maker is None or maker.op is not op:
        return False
    return _original(maker.input(), makers) is _original(node.input("Condition"), makers)


def _is_one_sided(node: Node) -> bool:
    """And a gradient in it does not follow values back through its neighbour."""
    return node.op is branch and not node.bodies[1].nodes and not gradient_requests(node.bodies[0])


def _merge_pairs(graph: Graph) -> None:
    makers, absorbed, first = graph.producers(), set(), None
    for node in graph.nodes:
        if not _is_one_sided(node):
            first = first if first and _can_pass(first, node) else None
        elif first and _is_made_from(node.input("Condition"), logical_not, first, makers):
            _merge_into(node, first)
            absorbed.add(first)
            first = None
        else:
            first = node
    graph.nodes = [node for node in graph.nodes if node not in absorbed]


def _can_pass(first: Node, node: Node) -> bool:
    """Whether `first` may as well run after `node`."""
    is_harmless = node.op in (logical_not, assign, empty_array)
    is_independent = set(first.writes).isdisjoint(node.reads)
    return is_harmless and is_independent and set(first.overwritten).isdisjoint(node.reads)


def _merge_into(second: Node, first: Node) -> None:
    """`second` runs where `first` does not. It comes to give the outputs of both."""
    (first_taken, first_skipped), (second_taken, second_skipped) = first.bodies, second.bodies
    second.body = _one_after_another(first_taken, first.writes, second_skipped)
    second.else_body = _one_after_another(first_skipped, first.writes, second_taken)
    second.inputs["Condition"] = first.inputs["Condition"]
    second.outputs["Out"] = first.writes + second.writes
    second.update_captures()


def _one_after_another(first: Graph, outputs: list[Value], second: Graph) -> Graph:
    second.replace_values(dict(zip(outputs, first.results, strict=True)))
    return Graph([], first.nodes + second.nodes, first.results + second.results)


def _absorb_selections(graph: Graph) -> None:
    """A choice by an `if`'s own condition between two of its outputs becomes a third."""
    makers, absorbed = graph.producers(), set()
    for choice in graph.nodes_of(select_input):
        options, mask = choice.inputs["X"], choice.input("Mask")
        node = makers.get(options[0])
        if node is None or node.op is not branch or len(options) != 2:
            continue
        is_by_condition = mask.dtype == VarType.INT32 and _is_made_from(mask, cast, node, makers)
        if not is_by_condition or options[1] not in node.writes:
            continue
        for body, option in zip(node.bodies, reversed(options), strict=True):
            body.results.append(body.results[node.writes.index(option)])
        node.outputs["Out"].append(choice.output())
        absorbed.add(choice)
    graph.nodes = [node for node in graph.nodes if node not in absorbed]
