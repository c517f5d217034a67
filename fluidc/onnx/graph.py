"""An ONNX graph under construction, and the tensors that flow through it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fluidc.errors import UnsupportedError
from fluidc.graph.dtypes import NUMPY_DTYPES, VarType
from fluidc.ops.values import Array, Shape

END = 2**62


@dataclass(eq=False)
class Tensor:
    """A Fluid value. If it holds sequences, ONNX has `[batch, time]` in place of its rows."""

    _name: str
    shape: Shape
    dtype: VarType
    # The ONNX name of its sequences' lengths.
    lengths: str = ""
    constant: Array | None = None
    origin: "Call | None" = None
    # An LSTM's cell states have no name, since ONNX gives only the last.
    last_step: "Tensor | None" = None
    type: VarType = VarType.LOD_TENSOR

    @property
    def name(self) -> str:
        if not self._name:
            raise UnsupportedError("ONNX's LSTM does not give the cell state of every step")
        return self._name

    @property
    def lod_level(self) -> int:
        return int(bool(self.lengths))

    @property
    def rank(self) -> int:
        """The number of axes in ONNX."""
        return len(self.shape) + self.lod_level

    @property
    def known(self) -> Array:
        if self.constant is None:
            raise UnsupportedError("its weights must be parameters or constants")
        return self.constant

    def axis(self, axis: int) -> int:
        """ONNX's number for one of Fluid's axes."""
        axis %= len(self.shape)
        if self.lengths and not axis:
            raise UnsupportedError("it works along the rows of sequences")
        return axis + self.lod_level

    def made_by(self, *kinds: str) -> "Call | None":
        return self.origin if self.origin and self.origin.type in kinds else None


class Call(NamedTuple):
    """A Fluid operator, with all its attributes, applied to tensors."""

    type: str
    inputs: dict[str, list[Tensor]]
    attrs: dict[str, Any]

    def __call__(self, slot: str = "X") -> Tensor:
        return self.inputs[slot][0]

    def optional(self, slot: str) -> Tensor | None:
        return self(slot) if slot in self.inputs else None


class Node(NamedTuple):
    type: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    attrs: dict[str, Any]


@dataclass
class Graph:
    """`graph("Add", a, b)` appends a node and returns the name of its result."""

    nodes: list[Node] = field(default_factory=list)
    constants: dict[str, Array] = field(default_factory=dict)

    def __call__(self, type: str, *inputs: str, **attrs: Any) -> str:
        return self.several(1, type, *inputs, **attrs)[0]

    def several(self, count: int, type: str, *inputs: str, **attrs: Any) -> list[str]:
        outputs = [f"{type}:{len(self.nodes)}:{position}" for position in range(count)]
        self.nodes.append(Node(type, inputs, outputs, attrs))
        return outputs

    def constant(self, value: Any, dtype: int = VarType.INT64) -> str:
        name = f"constant:{len(self.constants)}"
        self.constants[name] = np.asarray(value, NUMPY_DTYPES[dtype])
        return name

    def cast(self, x: str, dtype: int) -> str:
        return self("Cast", x, to=NUMPY_DTYPES[dtype])

    def unsqueeze(self, x: str, axes: Sequence[int]) -> str:
        return self("Unsqueeze", x, self.constant(list(axes))) if axes else x

    def squeeze(self, x: str, axes: Sequence[int]) -> str:
        return self("Squeeze", x, self.constant(list(axes))) if axes else x

    def sizes(self, x: str, start: int, stop: int) -> str:
        return self("Shape", x, start=start, end=stop)

    def join(self, *parts: str | Sequence[int]) -> str:
        """A shape made of tensors of sizes and lists of numbers."""
        names = [part if isinstance(part, str) else self.constant(part) for part in parts]
        return self("Concat", *names, axis=0)

    def slice(self, x: str, axis: int, start: int, stop: int, step: int = 1) -> str:
        return self("Slice", x, *(self.constant([n]) for n in (start, stop, axis, step)))

    def swap(self, x: str, rank: int, first: int = 0) -> str:
        """Exchange the axis `first` with the next."""
        return self("Transpose", x, perm=[*range(first), first + 1, first, *range(first + 2, rank)])

    def below(self, count: str, lengths: str) -> str:
        """`[..., count]`: whether each position is less than its length."""
        positions = self("Range", self.constant(0), self.squeeze(count, [0]), self.constant(1))
        return self("Less", positions, self.unsqueeze(lengths, [-1]))

    def within(self, x: str, rank: int, lengths: str, padding: str) -> str:
        """`x`, which is `[batch, time, ...]`, up to each length, and `padding` past it."""
        is_valid = self.unsqueeze(self.below(self.sizes(x, 1, 2), lengths), range(2, rank))
        return self("Where", is_valid, x, padding)

    def filled(self, x: Tensor, value: float) -> str:
        """Sequences with `value` as their padding."""
        return self.within(x.name, x.rank, x.lengths, self.constant(value, x.dtype))

    def clamped_lengths(self, lengths: Tensor, padded: str) -> str:
        flat = self("Reshape", self.cast(lengths.name, VarType.INT64), self.constant([-1]))
        return self("Min", self("Max", flat, self.constant(0)), self.sizes(padded, 1, 2))


# Gives the ONNX name of each output, or a whole Tensor if its LoD or value needs saying.
Converter = Callable[[Graph, Call], Any]
CONVERTERS: dict[str, Converter] = {}
# The input slots that each converter reads, and those in which it can take sequences.
SLOTS: dict[str, tuple[list[str], list[str]]] = {}


def converts(kinds: str, slots: str = "X*") -> Callable[[Converter], Converter]:
    """Declare the converter of these operators. `X*` is a slot that may hold sequences."""

    def declare(converter: Converter) -> Converter:
        words = slots.split()
        for kind in kinds.split():
            CONVERTERS[kind] = converter
            SLOTS[kind] = [w.rstrip("*") for w in words], [w[:-1] for w in words if "*" in w]
        return converter

    return declare


def require(condition: Any, problem: str) -> None:
    if not condition:
        raise UnsupportedError(problem)
