"""Proving that a graph over whole sequences gives the same results chunk by chunk."""

import math
from collections import defaultdict
from typing import NoReturn

from fluidc.graph_compiler.ir.axes import ValueAxis, ValueLink, axes_of, links_of
from fluidc.graph_compiler.ir.graph import Graph, Node, Value
from fluidc.graph_compiler.ops.axis_rules import Kind
from fluidc.graph_compiler.ops.control.scan import scan
from fluidc.graph_compiler.ops.sequence.sequence_filters import sequence_pool
from fluidc.graph_compiler.ops.tensor.slicing import plain_slice
from fluidc.streaming.roles import AxisRole, Roles, declared_roles, memories_of
from fluidc.streaming.windows import SLIDING, causal_window, image_of

# Paddle ends an open slice here, and fluidc later still.
_OPEN_END = 10_000_000
_HINTS = {
    "reshape2": "; keep that axis and those before it, with 0 for their sizes",
    "pad": "; conv1d has padding='causal'",
}


def refuse(node: Node, reason: str) -> NoReturn:
    # The final states of Paddle's loops have no names in its files.
    made = node.bodies[0].results if node.outputs.get("Outputs") == [] else node.writes
    place = f"built at {node.origin}" if node.origin else f"it makes '{made[0].name}'"
    raise ValueError(f"cannot stream {node.label}: {reason}\n  {place}")


def check_operators(graph: Graph) -> None:
    """Refuse what cannot be streamed whatever the roles of its axes."""
    outermost = set(graph.nodes)
    for node in graph.all_nodes():
        if node.body is not None and (node.op is not scan or node not in outermost):
            refuse(node, "a stream follows no While, no branch and no loop inside a loop")
        if node.draws and node.body is None:
            refuse(node, "it draws other random numbers in each call")
        if node.op is scan and node.attrs["reverse"]:
            refuse(node, "it runs backwards, from frames that have not come yet")


def _linked_axes(node: Node, links: list[ValueLink]) -> set[ValueAxis]:
    """The axes of results that have a link, and those of inputs that have one to each result."""
    reached: defaultdict[ValueAxis, set[Value]] = defaultdict(set)
    for link in links:
        reached[link.source].add(link.target.value)
    sources = {axis for axis, results in reached.items() if len(results) == len(node.writes)}
    return sources | {link.target for link in links}


class Proof:
    """Follows time through a graph, and raises at the first operator that would break it."""

    def __init__(self, roles: Roles) -> None:
        self.roles, self.found = roles, roles.found
        # For each value that runs along time: how many fed frames make one of its own.
        self.strides = {v: 1 for v in roles.graph.params if roles.time_axis(v) is not None}
        # What depends on the latest frame, and is right for a sequence that ends there.
        self.latest: set[Value] = set()
        if not self.found:
            self._refuse_without_states()
        outermost = set(roles.graph.nodes)
        for node in roles.graph.all_nodes():
            self._check_axes(node)
            if node in outermost:
                self._follow_time(node)

    @property
    def stride(self) -> int:
        """A chunk's length must be a multiple of this."""
        return math.lcm(*self.strides.values())

    def _refuse_without_states(self) -> NoReturn:
        for node in self.roles.graph.nodes:
            if node.op in SLIDING:
                refuse(node, "it is not causal, and the model has no recurrence")
        raise ValueError(
            "the fetches depend on no recurrence and no causal convolution. For a program of one "
            "step, give states={state feed: next state}"
        )

    def _check_axes(self, node: Node) -> None:
        for axis, role in declared_roles(node):
            is_constant_state = role is AxisRole.BATCH and axis.value not in self.roles.fed
            if self.found.get(axis) is not role and not is_constant_state:
                refuse(node, f"axis {axis.number} of '{axis.value.name}' must follow {role.value}")
        if node.op is scan:
            self._check_recurrence(node)
        elif link := self.roles.count_links.get(node):
            source, target, _ = link
            measured = self.found.get(source)
            expected = AxisRole.BATCH if measured in (None, AxisRole.TOKENS) else measured
            for axis in axes_of(target.value):
                if axis in self.found and (axis != target or self.found[axis] is not expected):
                    refuse(node, f"its size along {self.found[axis].value} is not the chunk's")
        elif node.op is sequence_pool:
            if not self._takes_last_frame(node):
                refuse(node, "it pools over time; only the last step can be streamed")
        else:
            self._check_links(node)

    def _check_links(self, node: Node) -> None:
        links = links_of(node)
        is_known = node.op.axes and all(link.kind is not Kind.SAMPLES for link in links)
        linked = _linked_axes(node, links)
        for value in node.reads + node.writes:
            roles = [self.found[axis] for axis in axes_of(value) if axis in self.found]
            if len(set(roles)) < len(roles):
                refuse(node, "it relates every frame, or every stream, to every other")
        # Time first, since it makes the better explanation.
        axes = [a for value in node.reads + node.writes for a in axes_of(value) if a in self.found]
        for axis in sorted(axes, key=lambda axis: self.found[axis] is AxisRole.BATCH):
            role = self.found[axis]
            if not is_known:
                refuse(node, "it is not known to treat each frame of each stream on its own")
            if axis not in linked and not (role is AxisRole.TIME and self._takes_last_frame(node)):
                place = f"axis {axis.number} of '{axis.value.name}'"
                refuse(node, f"it works across {role.value}, {place}{_HINTS.get(node.type, '')}")
        for link in links:
            self._check_link(node, link)

    def _check_link(self, node: Node, link: ValueLink) -> None:
        source, target, kind = link
        role = self.found.get(target)
        if source.value in self.roles.fed:
            if self.found.get(source) is not role:
                refuse(node, "its operands have time and the batch on different axes")
        elif role is not None and source.size != 1:
            refuse(node, f"'{source.value.name}' is not fed, but differs along {role.value}")
        if kind is not Kind.WINDOWS or role is None:
            return
        if role is not AxisRole.TIME or causal_window(node, source.number) is None:
            refuse(node, f"its window along {role.value} is not causal")

    def _check_recurrence(self, node: Node) -> None:
        for slot, values in node.inputs.items():
            if slot == "Inputs":
                continue
            for value in values:
                if self.roles.time_axis(value) is not None or value in self.latest:
                    refuse(node, f"every step needs '{value.name}', and so the whole sequence")
                if slot == "Lengths":
                    refuse(node, "its sequence_length must be a feed that nothing else reads")
        if node.inputs.get("Carried"):
            refuse(node, f"its step overwrites '{node.outputs['CarriedOut'][0].name}'")
        if node.attrs["level"] > 0:
            refuse(node, "it steps along an inner level of nested sequences")
        if node.attrs["layout"] == "sequences":
            # Such a loop sorts its rows by length, which differs from chunk to chunk.
            for value in node.inputs["Captured"]:
                if self.roles.axis_with(AxisRole.BATCH, value) is not None:
                    refuse(node, f"its step must read '{value.name}' through static_input")
        for memory in memories_of(node):
            axes = {
                self.roles.axis_with(AxisRole.BATCH, value) for value in (memory.old, memory.new)
            }
            if None in axes or len(axes) > 1:
                refuse(node, f"its state '{memory.initial.name}' has no row for each stream")

    def _takes_last_frame(self, node: Node) -> bool:
        if node.op is sequence_pool:
            return bool(node.attrs["pooltype"] == "LAST")
        if node.op is not plain_slice or len(node.inputs) > 1:
            return False
        x, attrs = node.input("Input"), node.attrs
        for axis, start, end in zip(attrs["axes"], attrs["starts"], attrs["ends"], strict=True):
            if self.found.get(ValueAxis(x, axis % len(x.static_shape))) is AxisRole.TIME:
                reaches_end = end >= _OPEN_END or axis in attrs["decrease_axis"]
                return start == -1 and reaches_end and self.roles.time_axis(node.output()) is None
        return False

    def _follow_time(self, node: Node) -> None:
        reads = node.reads
        if node in self.roles.count_links:
            reads = reads if self.roles.time_axis(node.output()) is not None else []
        strides = {self.strides[value] for value in reads if value in self.strides}
        if len(strides) > 1:
            refuse(node, f"its operands have the different strides {sorted(strides)} in time")
        stride = max(strides, default=1)
        if node.op in SLIDING and (axis := self.roles.axis_with(AxisRole.TIME, image_of(node))):
            window = causal_window(node, axis)
            assert window is not None
            stride *= window.stride
        latest = next((value for value in reads if value in self.latest), None)
        for value in node.writes:
            if self.roles.time_axis(value) is None:
                if strides or latest:
                    self.latest.add(value)
            elif latest:
                refuse(node, f"every frame needs '{latest.name}', and so the whole sequence")
            else:
                self.strides[value] = stride
