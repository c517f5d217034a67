"""Reverse-mode differentiation, of a graph's nodes, of a formula's tape, or of compiled rows."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")
Operation = TypeVar("Operation")


class Sweep(ABC, Generic[Value, Operation]):
    """One walk back over `operations`. A value is active if it depends on one of `sources`."""

    def __init__(self, operations: Sequence[Operation], sources: Iterable[Value]) -> None:
        self.operations = operations
        self.parts: defaultdict[Value, list[Any]] = defaultdict(list)
        self.active = set(sources)
        for operation in operations:
            if not self.active.isdisjoint(self.inputs_of(operation)):
                self.active.update(self.outputs_of(operation))

    @abstractmethod
    def inputs_of(self, operation: Operation) -> Iterable[Value]:
        """Those that get a gradient."""

    @abstractmethod
    def outputs_of(self, operation: Operation) -> Iterable[Value]:
        """Those that pass one on."""

    @abstractmethod
    def pull_back(self, operation: Operation) -> None:
        """`seed` the operation's active inputs, from the `total` of each of its outputs."""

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
        for operation in reversed(self.operations):
            has_gradient = any(self.parts.get(value) for value in self.outputs_of(operation))
            if has_gradient and not self.active.isdisjoint(self.inputs_of(operation)):
                self.pull_back(operation)

    def reached_from(self, results: Iterable[Value]) -> set[Value]:
        """The values that get a gradient if `results` do."""
        reached = self.active.intersection(results)
        for operation in reversed(self.operations):
            if not reached.isdisjoint(self.outputs_of(operation)):
                reached.update(self.active.intersection(self.inputs_of(operation)))
        return reached
