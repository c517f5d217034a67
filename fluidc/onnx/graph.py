"""An ONNX graph under construction, and the tensors that flow through it."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fluidc.errors import UnsupportedError
from fluidc.graph.dtypes import FLOATS, NUMPY_DTYPES, VarType, as_var_type
from fluidc.ops import OPERATORS
from fluidc.ops.registry import OpDef, Spec
from fluidc.ops.values import Array, Shape

END = 2**62
# onnxruntime has no arithmetic and no `Where` for these, so they are widened to int32.
NARROW = (VarType.BOOL, VarType.INT8, VarType.UINT8, VarType.INT16)
# A name, an element type, and a size or the name of one for each axis.
Declaration = tuple[str, np.dtype[Any], list[int | str | None]]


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
    # An array is its items, stacked; `shape` is that of one. An empty array has no name.
    type: VarType = VarType.LOD_TENSOR
    # Fluid has dropped its LoD, as `argmax` does, so as an output it is plain rows again.
    has_lost_lod: bool = False

    @property
    def name(self) -> str:
        if not self._name and self.is_array:
            raise UnsupportedError("it reads an array that may be empty")
        if not self._name:
            raise UnsupportedError("ONNX's LSTM does not give the cell state of every step")
        return self._name

    @property
    def has_name(self) -> bool:
        return bool(self._name)

    @property
    def is_array(self) -> bool:
        return self.type == VarType.LOD_TENSOR_ARRAY

    @property
    def lod_level(self) -> int:
        return int(bool(self.lengths))

    @property
    def rank(self) -> int:
        """The number of axes in ONNX."""
        return len(self.shape) + self.lod_level + self.is_array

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

    def like(self, name: str) -> "Tensor":
        """Other values in the same form."""
        form = self.shape, self.dtype, self.lengths
        return Tensor(name, *form, type=self.type, has_lost_lod=self.has_lost_lod)

    def declared_as(self, name: str) -> Declaration:
        return name, NUMPY_DTYPES[self.dtype], [None] * self.rank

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

    @property
    def definition(self) -> OpDef:
        return OPERATORS[self.type]

    @property
    def specs(self) -> list[Spec]:
        """One for each output."""
        by_slot = self.definition.infer_outputs(self.inputs, self.attrs)
        return [spec for specs in by_slot.values() for spec in specs]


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


@dataclass
class Graph:
    """`graph("Add", a, b)` appends a node and returns the name of its result."""

    nodes: list[Node] = field(default_factory=list)
    constants: dict[str, Array] = field(default_factory=dict)
    _numbers: Iterator[int] = field(default_factory=itertools.count)

    def __call__(self, type: str, *inputs: str, **attrs: Any) -> str:
        return self.several(1, type, *inputs, **attrs)[0]

    def several(self, count: int, type: str, *inputs: str, **attrs: Any) -> list[str]:
        outputs = [self.new_name(type) for _ in range(count)]
        self.nodes.append(Node(type, inputs, outputs, attrs))
        return outputs

    def new_name(self, kind: str) -> str:
        return f"{kind}:{next(self._numbers)}"

    @contextlib.contextmanager
    def body(self) -> Iterator[Body]:
        """Within this, nodes go to a subgraph, which may read the names outside it."""
        outer, self.nodes = self.nodes, []
        try:
            yield Body([], self.nodes, [])
        finally:
            self.nodes = outer

    def known(self, array: Array) -> Tensor:
        dtype = as_var_type(array.dtype)
        return Tensor(self.constant(array, dtype), array.shape, dtype, constant=array)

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

    def size(self, x: str, axis: int) -> str:
        """A scalar."""
        return self.squeeze(self.sizes(x, axis, axis + 1), [0])

    def positions(self, count: str) -> str:
        return self("Range", self.constant(0), count, self.constant(1))

    def reshape(self, x: str, *sizes: str | Sequence[int]) -> str:
        """A size of 0 means 0 here, so an empty batch keeps its shape."""
        return self("Reshape", x, self.join(*sizes), allowzero=1)

    def full(self, shape: str, value: Any, dtype: int) -> str:
        return self("Expand", self.constant(value, dtype), shape)

    def where(self, condition: str, x: str, y: str, dtype: int) -> str:
        if dtype not in NARROW:
            return self("Where", condition, x, y)
        wide = (self.cast(name, VarType.INT32) for name in (x, y))
        return self.cast(self("Where", condition, *wide), dtype)

    def from_each_row(self, x: str, rank: int, positions: str) -> str:
        """`out[i, k] = x[i, positions[i, k]]`."""
        batch, width = self.size(x, 0), self.sizes(x, 1, 2)
        rest = [self.sizes(x, 2, rank)] if rank > 2 else []
        firsts = self.unsqueeze(self("Mul", self.positions(batch), width), [1])
        rows = self.reshape(x, self("Mul", batch, width), *rest)
        return self("Gather", rows, self("Add", positions, firsts))

    def reversed_within(self, x: str, rank: int, lengths: str) -> str:
        """Each row of `[batch, time, ...]` backwards from its length."""
        last = self.unsqueeze(self("Sub", lengths, self.constant(1)), [1])
        mirrored = self("Sub", last, self.positions(self.size(x, 1)))
        return self.from_each_row(x, rank, self("Max", mirrored, self.constant(0)))

    def below(self, count: str, lengths: str) -> str:
        """`[..., count]`: whether each position is less than its length."""
        return self("Less", self.positions(self.squeeze(count, [0])), self.unsqueeze(lengths, [-1]))

    def within(self, x: str, rank: int, lengths: str, padding: str, dtype: int) -> str:
        """`x`, which is `[batch, time, ...]`, up to each length, and `padding` past it."""
        is_valid = self.unsqueeze(self.below(self.sizes(x, 1, 2), lengths), range(2, rank))
        return self.where(is_valid, x, padding, dtype)

    def filled(self, x: Tensor, value: float) -> str:
        """`x` with `value` as its padding, if it has any."""
        if not x.lengths:
            return x.name
        return self.within(x.name, x.rank, x.lengths, self.constant(value, x.dtype), x.dtype)

    def packed(self, x: Tensor) -> Tensor:
        """Sequences as Fluid holds them: their rows, one after another."""
        places = self("NonZero", self.below(self.sizes(x.name, 1, 2), x.lengths))
        return Tensor(self("GatherND", x.name, self.swap(places, 2)), x.shape, x.dtype)

    def clamped_lengths(self, lengths: Tensor, padded: str) -> str:
        whole = self("Ceil", lengths.name) if lengths.dtype in FLOATS else lengths.name
        flat = self("Reshape", self.cast(whole, VarType.INT64), self.constant([-1]))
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
