"""The order in which a graph's nodes run, and what can be dropped after each."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from fluidc.graph_compiler.interpreter.invocations import Frame, Invocation
from fluidc.graph_compiler.ir.graph import NOTHING, Graph, Node, Value
from fluidc.graph_compiler.ops.registry import SAVED
from fluidc.runtime import arrays


@dataclass(eq=False)
class Entry:
    invocation: Invocation
    # Its results follow from its inputs alone, and nothing changes them later.
    is_pure: bool
    # And those inputs are constants.
    is_constant: bool
    # These may be views of a weight that it updates, and must keep their values.
    exposed: list[Value] = field(default_factory=list)
    last_values: list[Value] = field(default_factory=list)
    last_lods: list[Value] = field(default_factory=list)

    @property
    def node(self) -> Node:
        return self.invocation.node

    @property
    def needs_python(self) -> bool:
        """Whatever its inputs are."""
        return not self.node.op.native and not self.is_constant

    def protect_views(self, frame: Frame) -> None:
        for value in self.exposed:
            frame.values[value] = arrays.unshared(frame.values[value])

    def drop_unneeded(self, frame: Frame) -> None:
        for value in self.last_values:
            frame.values.pop(value, None)
        for value in self.last_lods:
            frame.lods.pop(value, None)

    def run(self, frame: Frame) -> None:
        self.protect_views(frame)
        self.invocation.run(frame)
        self.drop_unneeded(frame)


class Schedule:
    def __init__(
        self, graph: Graph, params: list[Value], invocations: Sequence[Invocation]
    ) -> None:
        self.params, self.results = params, graph.results
        self.overwritten = {value for node in graph.nodes for value in node.overwritten}
        self.entries = _python_first(self._entries(invocations), params)
        # The position of the last entry that reads a value; and that of the last to read its LoD.
        self.last_read: dict[Value, int] = {}
        self.last_lod_read: dict[Value, int] = {}
        self._find_last_reads()
        self._find_exposed_values()

    def _entries(self, invocations: Sequence[Invocation]) -> list[Entry]:
        entries, constants = [], {NOTHING}
        for invocation in invocations:
            node = invocation.node
            is_pure = not (node.has_effects or node.overwritten or node.draws or node.body)
            is_pure &= not node.op.collective
            is_pure &= SAVED not in node.outputs and self.overwritten.isdisjoint(node.writes)
            is_constant = is_pure and constants.issuperset(node.reads)
            if is_constant:
                constants.update(node.writes)
            entries.append(Entry(invocation, is_pure, is_constant))
        return entries

    def _find_last_reads(self) -> None:
        for position, entry in enumerate(self.entries):
            node = entry.node
            self.last_read.update(dict.fromkeys(node.writes + entry.invocation.operands, position))
            self.last_lod_read.update(dict.fromkeys(node.writes + node.reads, position))
        for table in (self.last_read, self.last_lod_read):
            table.update(dict.fromkeys([NOTHING, *self.results], len(self.entries)))
        for value, position in self.last_read.items():
            if position < len(self.entries):
                self.entries[position].last_values.append(value)
        for value, position in self.last_lod_read.items():
            if position < len(self.entries):
                self.entries[position].last_lods.append(value)

    def _find_exposed_values(self) -> None:
        recent: list[Value] = []
        for position, entry in enumerate(self.entries):
            if entry.node.overwritten:
                alive = (value for value in recent if self.last_read[value] >= position)
                entry.exposed, recent = [value for value in alive if not value.is_weight], []
            recent += entry.node.writes


def _python_first(entries: list[Entry], params: list[Value]) -> list[Entry]:
    """What Python makes of the feeds comes first, so that it does not divide the native tasks."""
    at_hand = {value for value in params if not value.is_weight}
    early, late = [], []
    for entry in entries:
        if entry.is_pure and entry.needs_python and at_hand.issuperset(entry.node.reads):
            early.append(entry)
            at_hand.update(entry.node.writes)
        else:
            late.append(entry)
    return early + late
