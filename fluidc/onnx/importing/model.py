"""An ONNX model in plain Python values, as `reading.py` gives it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

Array = np.ndarray[Any, Any]
MOST_AXES = 32
# By their numbers in a file.
DTYPES: dict[int, np.dtype[Any]] = {
    1: np.dtype(np.float32),
    2: np.dtype(np.uint8),
    3: np.dtype(np.int8),
    5: np.dtype(np.int16),
    6: np.dtype(np.int32),
    7: np.dtype(np.int64),
    9: np.dtype(np.bool_),
    10: np.dtype(np.float16),
    11: np.dtype(np.float64),
}


class Port(NamedTuple):
    """An input or an output. The fields are named as those of onnxruntime's `NodeArg`."""

    name: str
    # Such as "tensor(float)".
    type: str
    # A number, a name or None for each axis.
    shape: list[int | str | None]
    dtype: np.dtype[Any] | None = None
    has_rank: bool = False

    @property
    def is_static(self) -> bool:
        return self.has_rank and all(type(size) is int for size in self.shape)

    @property
    def described(self) -> str:
        sizes = ", ".join("?" if size is None else str(size) for size in self.shape)
        return f"{self.dtype or self.type}{f'[{sizes}]' if self.has_rank else ''}"


@dataclass(eq=False)
class Node:
    # With its domain in front, unless that is the standard one.
    type: str
    name: str
    # An empty name stands for an input or an output that is left out.
    inputs: list[str]
    outputs: list[str]
    attrs: dict[str, Any]

    @property
    def bodies(self) -> list[Graph]:
        return [value for value in self.attrs.values() if isinstance(value, Graph)]

    @cached_property
    def reads(self) -> list[str]:
        """Its inputs, and the outer values that its bodies use."""
        captured = [name for body in self.bodies for name in body.free_names]
        return [name for name in self.inputs if name] + captured

    @cached_property
    def draws(self) -> bool:
        """Whether it makes random numbers."""
        inner = (node.draws for body in self.bodies for node in body.nodes)
        return self.type.startswith("Random") or any(inner)

    def __str__(self) -> str:
        return f"{self.type} '{self.name or next(filter(None, self.outputs), ''):.80}'"


@dataclass(eq=False)
class Graph:
    inputs: list[Port]
    outputs: list[Port]
    # Its initializers, and the values of its Constant nodes.
    constants: dict[str, Array]
    # Only those that the outputs need, in an order in which they can run.
    nodes: list[Node]

    @cached_property
    def uses(self) -> Counter[str]:
        names = [name for node in self.nodes for name in node.reads]
        return Counter(names + [port.name for port in self.outputs])

    @cached_property
    def makers(self) -> dict[str, Node]:
        return {name: node for node in self.nodes for name in node.outputs if name}

    @cached_property
    def readers(self) -> dict[str, list[Node]]:
        found: dict[str, list[Node]] = {}
        for node in self.nodes:
            for name in node.reads:
                found.setdefault(name, []).append(node)
        return found

    @cached_property
    def free_names(self) -> list[str]:
        own = {*self.makers, *self.constants, *(port.name for port in self.inputs)}
        return [name for name in self.uses if name not in own]

    def walk(self) -> Iterator[Graph]:
        yield self
        for node in self.nodes:
            for body in node.bodies:
                yield from body.walk()


@dataclass
class Metadata:
    """As onnxruntime's `ModelMetadata`."""

    producer_name: str = ""
    graph_name: str = ""
    graph_description: str = ""
    domain: str = ""
    description: str = ""
    version: int = 0
    custom_metadata_map: dict[str, str] = field(default_factory=dict)


class Model(NamedTuple):
    # What errors call it.
    name: str
    graph: Graph
    opset: int
    metadata: Metadata

    @property
    def inputs(self) -> list[Port]:
        """Those that every run must be given."""
        return [port for port in self.graph.inputs if port.name not in self.graph.constants]
