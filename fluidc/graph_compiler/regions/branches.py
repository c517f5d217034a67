"""The branches in a loop's step, as nodes that rows can compute.

A condition from outside the loop is the same in every step. The step is compiled with just the
side that it takes, and again when it takes the other. Any other condition chooses between the
results of both sides.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from fluidc.errors import NoCompiledForm
from fluidc.graph_compiler.ir.graph import NOTHING, Node, Value
from fluidc.graph_compiler.ir.row_form import describe_node, without_maps
from fluidc.graph_compiler.ops.control.branches import branch
from fluidc.runtime import arrays


def outer_conditions(loop: Node) -> list[int]:
    """The positions of the captured values that decide a branch of its step."""
    inner = (node for graph in loop.bodies[0].walk() for node in graph.nodes_of(branch))
    conditions = {node.input("Condition") for node in inner}
    return [i for i, value in enumerate(loop.inputs["Captured"]) if value in conditions]


def decide(loop: Node, captured: Sequence[Any]) -> dict[Value, bool]:
    """Each of those values in this run. The trace is tied to them."""
    decisions = {}
    for position in outer_conditions(loop):
        condition = captured[position]
        # The untaken side of another branch may have left it without a value.
        if arrays.is_tensor(condition) and condition.size == 1 and condition.dtype == bool:
            decisions[loop.inputs["Captured"][position]] = bool(condition.item())
    return decisions


def without_branches(
    nodes: Iterable[Node], decisions: Mapping[Value, bool], has_gradient: bool
) -> Iterator[Node]:
    """And without maps."""
    for node in without_maps(nodes):
        if node.op is not branch:
            yield node
        elif node.input("Condition") in decisions:
            side = node.bodies[0 if decisions[node.input("Condition")] else 1]
            yield from without_branches(side.nodes, decisions, has_gradient)
            for position, output in enumerate(node.outputs["Out"]):
                if side.results[position] is not NOTHING:
                    yield node.derived("assign", {"X": [side.results[position]]}, {"Out": [output]})
        elif has_gradient:
            # The side that is not taken would get a gradient of zero, but zero times NaN is NaN.
            raise NoCompiledForm(
                f"{describe_node(node)} has a gradient, and a condition that may change"
            )
        else:
            for side in node.bodies:
                yield from without_branches(side.nodes, decisions, has_gradient)
            for position, output in enumerate(node.outputs["Out"]):
                options = [side.results[position] for side in reversed(node.bodies)]
                inputs = {"X": options, "Mask": node.inputs["Condition"]}
                yield node.derived("select_input", inputs, {"Out": [output]})
