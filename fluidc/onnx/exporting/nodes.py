"""ONNX's nodes, their names, and checks that make a run fail."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from fluidc.graph_compiler.dtypes import NUMPY_DTYPES, VarType
from fluidc.graph_compiler.ops.values import Array
from fluidc.onnx.exporting.tensors import Declaration


class Node(NamedTuple):
    type: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    attrs: dict[str, Any]


class Body(NamedTuple):
    """A whole model, or the subgraph of a `Loop` or an `If`."""

    inputs: list[Declaration]
    nodes: list[Node]
    outputs: list[Declaration]


class Builder:
    """`builder("Add", a, b)` appends a node and returns the name of its result."""

    def __init__(self, reserved_names: Iterable[str]) -> None:
        self.nodes: list[Node] = []
        self.constants: dict[str, Array] = {}
        self._reserved, self._numbers = set(reserved_names), itertools.count()

    def __call__(self, type: str, *inputs: str, **attrs: Any) -> str:
        return self.several(1, type, *inputs, **attrs)[0]

    def several(self, count: int, type: str, *inputs: str, **attrs: Any) -> list[str]:
        outputs = [self.new_name(type) for _ in range(count)]
        self.nodes.append(Node(type, inputs, outputs, attrs))
        return outputs

    def new_name(self, kind: str) -> str:
        names = (f"{kind}:{number}" for number in self._numbers)
        return next(name for name in names if name not in self._reserved)

    @contextlib.contextmanager
    def body(self) -> Iterator[Body]:
        """Within this, nodes go to a subgraph, which may read the names outside it."""
        outer, self.nodes = self.nodes, []
        try:
            yield Body([], self.nodes, [])
        finally:
            self.nodes = outer

    def constant(self, value: Any, dtype: int = VarType.INT64) -> str:
        name = self.new_name("constant")
        self.constants[name] = np.asarray(value, NUMPY_DTYPES[dtype])
        return name

    def cast(self, x: str, dtype: int) -> str:
        return self("Cast", x, to=NUMPY_DTYPES[dtype])

    def checked(self, x: str, is_wrong: str, problem: str, dtype: int = VarType.INT64) -> str:
        """`x`, which has an axis or more. The run fails if any element of `is_wrong` is true.

        ONNX has no assertion, but an index past a tensor's end is an error. The node that has it is
        named after `problem`, so the runtime's message quotes that. It scatters, since OpenVINO
        checks no Gather, and cannot fold a GatherElements of constants.
        """
        one, attempt = self.constant([1]), self.new_name(problem)
        faults = self("ReduceSum", self.cast(is_wrong, VarType.INT64), keepdims=0)
        place = self("Min", faults, one)
        self.nodes.append(Node("ScatterElements", [one, place, one], [attempt], {}))
        return self("And" if dtype == VarType.BOOL else "Mul", x, self.cast(attempt, dtype))

    def differs(self, x: str, y: str) -> str:
        return self("Not", self("Equal", x, y))
