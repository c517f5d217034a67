"""Finding the axis of time and the axis of the batch in each value of a graph.

Recurrences and causal convolutions say which of their own axes those are. From there the roles
spread in both directions, along the links that the operators' `axes` rules give. Nothing is refused
here: `refusals.py` judges the result.
"""

import enum
from collections import defaultdict
from collections.abc import Iterator

from fluidc.graph_compiler.ir.axes import ValueAxis, ValueLink, axes_of, links_of
from fluidc.graph_compiler.ir.graph import Graph, Node, Value
from fluidc.graph_compiler.ops.axis_rules import Kind
from fluidc.graph_compiler.ops.control.scan import scan
from fluidc.graph_compiler.ops.nn.convolution import conv2d
from fluidc.graph_compiler.ops.nn.sliding import image_axes
from fluidc.graph_compiler.ops.sequence.sequence_filters import sequence_pool
from fluidc.graph_compiler.passes.while_arrays import CarriedValue
from fluidc.streaming.windows import causal_window


class AxisRole(enum.Enum):
    BATCH = "the batch"
    TIME = "time"
    # The rows of a LoD tensor are both at once.
    TOKENS = "the sequences"


def memories_of(loop: Node) -> list[CarriedValue]:
    assert loop.body is not None
    initial = loop.inputs.get("InitialStates", [])
    old = loop.body.params[len(loop.inputs["Inputs"]) :]
    new = loop.body.results[len(loop.outputs["Outputs"]) :]
    return list(map(CarriedValue, initial, old, new, loop.outputs["FinalStates"]))


def stepped_axis(loop: Node) -> int:
    return int(loop.attrs.get("layout") == "batch_major")


class Roles:
    """The role of each axis that has one. Values that depend on no feed have none."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.fed = {value for value in graph.params if not value.is_weight}
        self.found: dict[ValueAxis, AxisRole] = {}
        # For each node that only measures an axis: that, and the axis that gets its size.
        self.count_links: dict[Node, ValueLink] = {}
        self._neighbours: defaultdict[ValueAxis, list[ValueAxis]] = defaultdict(list)
        self._counts: defaultdict[ValueAxis, list[ValueAxis]] = defaultdict(list)
        for node in graph.all_nodes():
            if not self.fed.isdisjoint(node.reads):
                self.fed.update(node.writes, *(body.params for body in node.bodies))
        for node in graph.all_nodes():
            for link in _loop_links(node) if node.op is scan else links_of(node):
                source, target, kind = link
                if kind is Kind.COUNT:
                    self.count_links[node] = link
                    self._counts[source].append(target)
                elif kind is not Kind.SAMPLES:
                    self._neighbours[source].append(target)
                    self._neighbours[target].append(source)

    def axis_with(self, role: AxisRole, value: Value) -> int | None:
        return next((a.number for a in axes_of(value) if self.found.get(a) is role), None)

    def time_axis(self, value: Value) -> int | None:
        """The axis along which frames follow each other, in a padded tensor or in sequences."""
        axis = self.axis_with(AxisRole.TIME, value)
        return self.axis_with(AxisRole.TOKENS, value) if axis is None else axis

    def spread(self, start: ValueAxis, role: AxisRole) -> None:
        pending = [(start, role)]
        while pending:
            axis, role = pending.pop()
            if axis not in self.found and axis.value in self.fed:
                self.found[axis] = role
                pending += [(other, role) for other in self._neighbours[axis]]
                counted = AxisRole.BATCH if role is AxisRole.TOKENS else role
                pending += [(other, counted) for other in self._counts[axis]]

    def spread_from_layers(self) -> None:
        for feed in self.graph.params:
            if feed.lod_level:
                self.spread(ValueAxis(feed, 0), AxisRole.TOKENS)
        for node in self.graph.nodes:
            for axis, role in declared_roles(node):
                self.spread(axis, role)
        if self.found:
            return
        for node in (node for node in self.graph.nodes if node.op in conv2d.spellings):
            for number in image_axes(node.attrs["data_format"]):
                window = causal_window(node, number)
                if window and window.before:
                    self.spread(ValueAxis(node.input("Input"), 0), AxisRole.BATCH)
                    self.spread(ValueAxis(node.input("Input"), number), AxisRole.TIME)


def declared_roles(node: Node) -> Iterator[tuple[ValueAxis, AxisRole]]:
    """The roles that a recurrence, or the last step of sequences, gives to its operands."""
    if node.op is sequence_pool:
        yield ValueAxis(node.input(), 0), AxisRole.TOKENS
        yield ValueAxis(node.output(), 0), AxisRole.BATCH
    elif node.op is scan and node.body is not None:
        is_padded = node.attrs["layout"] != "sequences"
        for whole in node.inputs["Inputs"] + node.outputs["Outputs"]:
            yield (
                ValueAxis(whole, stepped_axis(node)),
                AxisRole.TIME if is_padded else AxisRole.TOKENS,
            )
        for step in node.body.params[: len(node.inputs["Inputs"])]:
            yield ValueAxis(step, 0), AxisRole.BATCH


def _loop_links(loop: Node) -> Iterator[ValueLink]:
    assert loop.body is not None
    inputs, outputs = loop.inputs["Inputs"], loop.outputs["Outputs"]
    steps = loop.body.params[: len(inputs)] + loop.body.results[: len(outputs)]
    for whole, step in zip(inputs + outputs, steps, strict=True):
        others = [axis for axis in axes_of(whole) if axis.number != stepped_axis(loop)]
        skipped = 1 if loop.attrs["layout"] == "sequences" else 0
        yield from map(ValueLink, others, axes_of(step)[skipped:])
    memories, statics = memories_of(loop), loop.inputs.get("StaticInputs", [])
    pairs = [(memory.old, value) for memory in memories for value in memory]
    first_static = len(inputs) + len(memories)
    pairs += zip(statics, loop.body.params[first_static : first_static + len(statics)], strict=True)
    for first, second in pairs:
        yield from map(ValueLink, axes_of(first), axes_of(second))
