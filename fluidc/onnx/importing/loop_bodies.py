"""Reading the body of a Loop: what it keeps, counts and collects, and how often it runs.

Its inputs are the step's number, the condition and the carried values. Its outputs are the next
condition, the carried values and the items to stack.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from fluidc.onnx.importing.building import Build, Tensor, dtype_of, is_single, rank
from fluidc.onnx.importing.model import DTYPES, Graph, Node
from fluidc.onnx.importing.scopes import Scope
from fluidc.onnx.importing.sequences import TensorList
from fluidc.onnx.importing.sizes import Count, are_equal, cast, most, only_entry, settled
from fluidc.onnx.importing.views import reshaped

# An expression for a counter or a condition is followed through this many nodes.
_DEEPEST = 12
# (the last states, a stack for each appended tensor and each item, the number of steps)
Ending = tuple[list[Any], list[Tensor], Count]


class Changes(Exception):
    """A step gives states other sizes. It has the (position, axis) of each."""


def changed_axes(old: Sequence[Tensor], new: Sequence[Tensor]) -> set[tuple[int, int]]:
    found = set()
    for position, (before, after) in enumerate(zip(old, new, strict=True)):
        if rank(before) != rank(after) or before.dtype != after.dtype:
            raise ValueError(f"a step turns the carried value {before} into {after}")
        pairs = enumerate(zip(before.shape, after.shape, strict=True))
        found |= {(position, axis) for axis, (a, b) in pairs if not are_equal(a, b)}
    return found


class LoopBody:
    """Its dicts are keyed by the positions of carried values."""

    def __init__(self, build: Build, graph: Graph, initial: Sequence[Any]) -> None:
        count = len(initial)
        if len(graph.inputs) != count + 2 or len(graph.outputs) < count + 1:
            raise ValueError(f"its body does not suit {count} carried values")
        self.build, self.graph, self.initial = build, graph, initial
        self.number, self._condition, *self.old = (port.name for port in graph.inputs)
        self.goes_on, *results = (port.name for port in graph.outputs)
        self.new, self.items = results[:count], results[count:]
        self.kept = [i for i in range(count) if self._source(self.new[i]) == self.old[i]]
        # What is the same in each step is converted once, ahead of the loop.
        given = {self.old[i]: initial[i] for i in self.kept}
        self.fixed = Scope(build, graph, given | {self._condition: build.constant(True)})
        self._varying = {self.number, *self.old} - set(given)
        for node in graph.nodes:
            if node.draws or not self._varying.isdisjoint(node.reads):
                self._varying.update(filter(None, node.outputs))
        self.fixed.convert(node for node in graph.nodes if self._varying.isdisjoint(node.outputs))
        # What each counter starts from. It goes up by one in each step.
        self.counters = {i: start for i in range(count) if (start := self._start_of(i)) is not None}
        self._offsets = {self.number: 0} | {self.old[i]: n for i, n in self.counters.items()}
        # For each sequence that only grows, what a step appends.
        self.appended = {i: name for i in range(count) if (name := self._appended_to(i))}
        special = {*self.kept, *self.counters, *self.appended}
        self.states = [i for i in range(count) if i not in special]
        # The names of the new states, and of what is stacked.
        self.results = [*(self.new[i] for i in self.states), *self.appended.values(), *self.items]

    def _source(self, name: str) -> str:
        while (maker := self.graph.makers.get(name)) and maker.type == "Identity":
            name = maker.inputs[0]
        return name

    def _fixed_value(self, name: str) -> Any:
        return None if name in self._varying else self.fixed[name]

    def _integer(self, name: str) -> int | None:
        return _integer_in(self._fixed_value(name))

    def _start_of(self, position: int) -> int | None:
        step = self._offset(self.new[position], {self.old[position]: 0}, ("Identity",))
        return _integer_in(self.initial[position]) if step == 1 else None

    def _appended_to(self, position: int) -> str:
        old, new = self.old[position], self._source(self.new[position])
        maker, uses = self.graph.makers.get(new), self.graph.uses
        if not maker or maker.type != "SequenceInsert" or maker.inputs[:-1] != [old]:
            return ""
        is_unread = uses[old] == uses[new] == uses[self.new[position]] == 1
        return maker.inputs[1] if is_unread else ""

    def offset(self, name: str) -> int | None:
        """By how much a value exceeds the step's number, if it has one element that does."""
        return self._offset(name, self._offsets, ("Identity", "Cast", "Unsqueeze", "Squeeze"))

    def _offset(self, name: str, known: dict[str, int], passed: Collection[str]) -> int | None:
        total = 0
        for _ in range(_DEEPEST):
            if name in known:
                return known[name] + total
            maker = self.graph.makers.get(name)
            if maker is None or (maker.type == "Cast" and DTYPES[maker.attrs["to"]].itemsize < 4):
                return None
            if maker.type in passed:
                name = maker.inputs[0]
            elif maker.type == "Add":
                name, other = sorted(maker.inputs, key=lambda each: each not in self._varying)
                if (number := self._integer(other)) is None:
                    return None
                total += number
            else:
                return None
        return None

    def limits(self, name: str, depth: int = 0) -> list[Count] | None:
        """The condition `name` ends the loop after the least of these numbers of steps.

        None if it depends on anything but counting.
        """
        name = self._source(name)
        if (value := self._fixed_value(name)) is not None:
            return None if value.constant is None else [] if value.constant.all() else [1]
        maker = self.graph.makers.get(name)
        if maker is None or depth > _DEEPEST // 2:
            return None
        if maker.type == "And" and len(maker.inputs) == 2:
            first, second = (self.limits(each, depth + 1) for each in maker.inputs)
            return None if first is None or second is None else first + second
        if maker.type == "Cast" and DTYPES[maker.attrs["to"]].kind == "b":
            return self.limits(maker.inputs[0], depth + 1)
        if maker.type not in ("Less", "Greater"):
            return None
        counter, bound = maker.inputs if maker.type == "Less" else maker.inputs[::-1]
        offset, end = self.offset(counter), _whole_bound(self._fixed_value(bound))
        if offset is None or end is None:
            return None
        return [most(settled(end + (1 - offset)), 1)]

    def step_inputs(self) -> dict[Node, tuple[Tensor, int, int]]:
        """For each node that reads a step of a fixed tensor: that, its axis, and the start."""
        found = {}
        for node in self.graph.nodes:
            if node.type not in ("Gather", "SequenceAt", "Slice") or len(node.inputs) < 2:
                continue
            whole, start = self._fixed_value(node.inputs[0]), self.offset(node.inputs[1])
            axis = (
                self._sliced_axis(node, start)
                if node.type == "Slice"
                else node.attrs.get("axis", 0)
            )
            if whole is not None and start is not None and start >= 0 and axis is not None:
                is_list = isinstance(whole, TensorList)
                found[node] = whole.stacked() if is_list else whole, axis, start
        return found

    def _sliced_axis(self, node: Node, start: int | None) -> int | None:
        """If it is `x[t : t + 1]` along one axis."""
        _, _, end, axes, steps = [*node.inputs, "", "", ""][:5]
        if start is None or self.offset(end) != start + 1 or (steps and self._integer(steps) != 1):
            return None
        return self._integer(axes) if axes else 0

    def needed_for(self, names: Sequence[str], given: Collection[Node] = ()) -> list[Node]:
        """The varying nodes that these values need, apart from those that are `given`."""
        wanted, found = set(names), []
        for node in reversed(self.graph.nodes):
            is_varying = not self._varying.isdisjoint(node.outputs)
            if is_varying and node not in given and not wanted.isdisjoint(node.outputs):
                wanted.update(node.reads)
                found.append(node)
        return found[::-1]

    def scope(self, given: dict[str, Any]) -> Scope:
        return Scope(self.build, self.graph, self.fixed.values | given)

    def step(
        self,
        given: dict[str, Any],
        states: Sequence[Any],
        names: list[str],
        read: Sequence[Node] = (),
    ) -> list[Any]:
        """The values of these names. The outputs of the nodes in `read` are among the `given`."""
        old = {self.old[i]: x for i, x in zip(self.states, states, strict=True)}
        scope = self.scope(given | old)
        scope.convert(self.needed_for(names, read))
        return [scope[name] for name in names]

    def counted(self, number: Tensor) -> dict[str, Tensor]:
        """The step's number and the counters, from a vector with the first."""
        values = {self.number: reshaped(number, [1] if self.graph.inputs[0].shape else [])}
        for position, start in self.counters.items():
            like = self.initial[position]
            values[self.old[position]] = cast(reshaped(number + start, like.shape), dtype_of(like))
        return values


def _integer_in(x: Any) -> int | None:
    array = getattr(x, "constant", None)
    is_one = array is not None and array.size == 1 and array.dtype.kind == "i"
    return array.item() if array is not None and is_one else None


def _whole_bound(x: Tensor) -> Count:
    """An integer is less than `x` just if it is less than this. None if that is not known."""
    if x is None or x.shape is None or not is_single(x):
        return None
    if x.constant is not None:
        return math.ceil(np.clip(np.nan_to_num(float(x.constant.item())), -1, 2**62))
    if x.is_real and x.builder.made(x).type == "cast":
        x = x.builder.made(x).arguments[0]
    return only_entry(x) if dtype_of(x).kind == "i" else None
