"""Fluid's values and operators as the export sees them, and the converter of each operator."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fluidc.errors import UnsupportedError
from fluidc.graph_compiler.dtypes import NUMPY_DTYPES, VarType
from fluidc.graph_compiler.ops import OPERATORS
from fluidc.graph_compiler.ops.registry import OpDef, Spec
from fluidc.graph_compiler.ops.values import Array, Shape

# A name, an element type, and a size or the name of one for each axis.
Declaration = tuple[str, np.dtype[Any], list[int | str | None]]


@dataclass(eq=False)
class Tensor:
    """A Fluid value. If it holds sequences, ONNX has `[batch, time]` in place of its rows."""

    # An LSTM's cell states have no name, since ONNX gives only the last.
    _name: str
    shape: Shape
    dtype: VarType
    # The ONNX name of its sequences' lengths.
    lengths: str = ""
    constant: Array | None = None
    origin: "Call | None" = None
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


# Takes the Graph and a Call. Gives the ONNX name of each output, or a whole Tensor if its LoD or
# value needs saying.
Converter = Callable[[Any, Call], Any]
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
