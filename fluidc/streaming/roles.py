"""Finding the axis of time and the axis of the batch in each value of a graph.

Recurrences and causal convolutions say which of their own axes those are. From there the roles
spread along links, in both directions. Nothing is refused here: `refusals.py` judges the result.
"""

import enum
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from fluidc.graph_compiler.ir.graph import Graph, Node, Value
from fluidc.streaming.axis_links import CONVOLUTIONS, Axis, Links, axes_of, image_axes, links_of
from fluidc.streaming.windows import causal_window

LOD_LAYERS = ("gru", "lstm", "lstmp")
RECURRENCES = ("scan", *LOD_LAYERS)
SIZED_LIKE = ("fill_constant_batch_size_like", "sequence_state")


class Role(enum.Enum):
    BATCH = "the batch"
    TIME = "time"
    # The rows of a LoD tensor are both at once.
    TOKENS = "the sequences"


class Memory(NamedTuple):
    """A state of a loop: before the loop, before a step, after a step, and after the loop."""

    initial: Value
    old: Value
    new: Value
    final: Value


def memories_of(loop: Node) -> list[Memory]:
    assert loop.body is not None
    initial = loop.inputs.get("InitialStates", [])
    old = loop.body.params[len(loop.inputs["Inputs"]) :]
    new = loop.body.results[len(loop.outputs["Outputs"]) :]
    return list(map(Memory, initial, old, new, loop.outputs["FinalStates"]))


def stepped_axis(loop: Node) -> int:
    return int(loop.attrs.get("layout") == "batch_major")


def all_nodes(graph: Graph) -> Iterator[Node]:
    """Each node, followed by those of its body."""
    for node in graph.nodes:
        yield node
        for body in node.bodies:
            yield from all_nodes(body)


def counted_axes(node: Node) -> tuple[Axis, Axis]:
    """For an operator of SIZED_LIKE: the axis that it measures, and the one that gets that size."""
    source = Axis(node.reads[0], node.attrs.get("input_dim_idx", 0))
    return source, Axis(node.output(), node.attrs.get("output_dim_idx", 0))


class Roles:
    """The role of each axis that has one. Values that depend on no feed have none."""

    def __init__(self, graph: Graph, feeds: Iterable[Value]) -> None:
        self.graph, self.fed = graph, set(feeds)
        self.found: dict[Axis, Role] = {}
        self._neighbours: defaultdict[Axis, list[Axis]] = defaultdict(list)
        self._counts: defaultdict[Axis, list[Axis]] = defaultdict(list)
        for node in all_nodes(graph):
            if not self.fed.isdisjoint(node.reads):
                self.fed.update(node.writes, *(body.params for body in node.bodies))
        for node in all_nodes(graph):
            if node.type in SIZED_LIKE:
                source, target = counted_axes(node)
                self._counts[source].append(target)
            for source, target in _loop_links(node) if node.type == "scan" else links_of(node):
                self._neighbours[source].append(target)
                self._neighbours[target].append(source)

    def axis_with(self, role: Role, value: Value) -> int | None:
        return next((a.number for a in axes_of(value) if self.found.get(a) is role), None)

    def time_axis(self, value: Value) -> int | None:
        """The axis along which frames follow each other, in a padded tensor or in sequences."""
        axis = self.axis_with(Role.TIME, value)
        return self.axis_with(Role.TOKENS, value) if axis is None else axis

    def spread(self, start: Axis, role: Role) -> None:
        pending = [(start, role)]
        while pending:
            axis, role = pending.pop()
            if axis not in self.found and axis.value in self.fed:
                self.found[axis] = role
                pending += [(other, role) for other in self._neighbours[axis]]
                counted = Role.BATCH if role is Role.TOKENS else role
                pending += [(other, counted) for other in self._counts[axis]]

    def spread_from_layers(self) -> None:
        for feed in self.graph.params:
            if feed.lod_level:
                self.spread(Axis(feed, 0), Role.TOKENS)
        for node in self.graph.nodes:
            for axis, role in declared_roles(node):
                self.spread(axis, role)
        if self.found:
            return
        for node in (node for node in self.graph.nodes if node.type in CONVOLUTIONS):
            for number in image_axes(node):
                window = causal_window(node, number)
                if window and window.before:
                    self.spread(Axis(node.input("Input"), 0), Role.BATCH)
                    self.spread(Axis(node.input("Input"), number), Role.TIME)


def declared_roles(node: Node) -> Iterator[tuple[Axis, Role]]:
    """The roles that a recurrence, or the last step of sequences, gives to its operands."""
    if node.type in LOD_LAYERS:
        yield Axis(node.input("Input"), 0), Role.TOKENS
        for state in node.inputs.get("H0", []) + node.inputs.get("C0", []):
            yield Axis(state, 0), Role.BATCH
    elif node.type == "sequence_pool":
        yield Axis(node.input(), 0), Role.TOKENS
        yield Axis(node.output(), 0), Role.BATCH
    elif node.type == "scan" and node.body is not None:
        is_padded = node.attrs["layout"] != "sequences"
        for whole in node.inputs["Inputs"] + node.outputs["Outputs"]:
            yield Axis(whole, stepped_axis(node)), Role.TIME if is_padded else Role.TOKENS
        for step in node.body.params[: len(node.inputs["Inputs"])]:
            yield Axis(step, 0), Role.BATCH


def _loop_links(loop: Node) -> Links:
    assert loop.body is not None
    inputs = zip(loop.inputs["Inputs"], loop.body.params, strict=False)
    outputs = zip(loop.outputs["Outputs"], loop.body.results, strict=False)
    for whole, step in (*inputs, *outputs):
        others = [axis for axis in axes_of(whole) if axis.number != stepped_axis(loop)]
        skipped = 1 if loop.attrs["layout"] == "sequences" else 0
        yield from zip(others, axes_of(step)[skipped:], strict=False)
    memories, statics = memories_of(loop), loop.inputs.get("StaticInputs", [])
    pairs = [(memory.old, value) for memory in memories for value in memory]
    pairs += zip(
        statics, loop.body.params[len(loop.inputs["Inputs"]) + len(memories) :], strict=False
    )
    for first, second in pairs:
        yield from zip(axes_of(first), axes_of(second), strict=False)
