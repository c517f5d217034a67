"""Reverse-mode differentiation, of a graph's nodes, of a formula's tape, or of compiled rows."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")
Step = TypeVar("Step")


class Sweep(ABC, Generic[Value, Step]):
    """One walk back over `steps`. A value is active if it depends on one of `sources`."""

    def __init__(self, steps: Sequence[Step], sources: Iterable[Value]) -> None:
        self.steps = steps
        self.parts: defaultdict[Value, list[Any]] = defaultdict(list)
        self.active = set(sources)
        for step in steps:
            if not self.active.isdisjoint(self.inputs_of(step)):
                self.active.update(self.outputs_of(step))

    @abstractmethod
    def inputs_of(self, step: Step) -> Iterable[Value]:
        """Those that get a gradient."""

    @abstractmethod
    def outputs_of(self, step: Step) -> Iterable[Value]:
        """Those that pass one on."""

    @abstractmethod
    def pull_back(self, step: Step) -> None:
        """`seed` the step's active inputs, from the `total` of each of its outputs."""

    @abstractmethod
    def add_up(self, value: Value, parts: list[Any]) -> Any: ...

    def seed(self, value: Value, part: Any) -> None:
        if value in self.active:
            self.parts[value].append(part)

    def total(self, value: Value) -> Any:
        """The gradient of `value`; None if it is zero."""
        parts = self.parts.get(value)
        if not parts:
            return None
        parts[:] = [self.add_up(value, parts)]
        return parts[0]

    def run(self) -> None:
        for step in reversed(self.steps):
            has_gradient = any(self.parts.get(value) for value in self.outputs_of(step))
            if has_gradient and not self.active.isdisjoint(self.inputs_of(step)):
                self.pull_back(step)

    def reached_from(self, results: Iterable[Value]) -> set[Value]:
        """The values that get a gradient if `results` do."""
        reached = self.active.intersection(results)
        for step in reversed(self.steps):
            if not reached.isdisjoint(self.outputs_of(step)):
                reached.update(self.active.intersection(self.inputs_of(step)))
        return reached
