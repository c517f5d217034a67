"""What must hold of a graph between two passes. The tests check it after each one."""

from collections.abc import Collection

from fluidc.graph_compiler.ir.graph import NOTHING, Graph, Node, Value
from fluidc.graph_compiler.roles import Role


class InvalidGraphError(AssertionError):
    """A pass has a fault."""


def verify(graph: Graph, outer: Collection[Value] = (), changed: Collection[Value] = ()) -> None:
    """`outer` has the values of enclosing graphs that this one may read, and `changed` those of
    them that have been changed in place."""
    defined = {NOTHING, *outer, *graph.params}
    overwritten = set(changed)
    for node in graph.nodes:
        _check_slots(node)
        for value in node.reads:
            _require(value in defined, node, f"reads '{value.name}' before it is written")
            # As in Fluid, a gradient that comes after an update sees the new weights.
            is_late = value in overwritten and node.role is not Role.BACKWARD and not node.body
            _require(not is_late, node, f"reads '{value.name}' after it has changed in place")
        for body in node.bodies:
            captured = [] if node.is_gradient else node.inputs["Captured"]
            verify(body, captured, overwritten.intersection(captured))
        for value in node.writes:
            _require(value not in defined, node, f"writes '{value.name}' a second time")
            defined.add(value)
        overwritten.update(node.overwritten)
    for value in graph.results:
        if value not in defined:
            raise InvalidGraphError(f"the result '{value.name}' is never written")


def _check_slots(node: Node) -> None:
    for given, declared in ((node.inputs, node.op.inputs), (node.outputs, node.op.returns)):
        slots = {slot.name: slot for slot in declared}
        for name, values in given.items():
            _require(name in slots, node, f"has no slot {name}")
            _require(slots[name].many or len(values) < 2, node, f"has several values in {name}")


def _require(condition: bool, node: Node, problem: str) -> None:
    if not condition:
        raise InvalidGraphError(f"{node.type} {problem} (built at {node.origin})")
