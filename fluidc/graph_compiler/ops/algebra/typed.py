"""Tensors of which only the types are known. A formula that is given these says what it makes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fluidc.graph_compiler.dtypes import as_numpy_dtype
from fluidc.graph_compiler.ops.algebra import moves, pointwise
from fluidc.graph_compiler.ops.algebra.primitives import (
    Outline,
    Pointwise,
    Predicate,
    Primitive,
    Reduction,
    Sources,
    Structured,
)
from fluidc.graph_compiler.ops.algebra.symbols import Symbol
from fluidc.graph_compiler.ops.named_sizes import NamedSizes
from fluidc.graph_compiler.ops.registry import Slot, Spec
from fluidc.graph_compiler.ops.sizes import Hints, broadcast_shapes, is_one
from fluidc.graph_compiler.ops.values import Array, Shape
from fluidc.runtime.dimensions import Undecided, is_static

_MOST_SIZES = 64


class Typed(Symbol):
    __slots__ = ("dtype", "shape")

    def __init__(self, shape: Shape, dtype: np.dtype[Any]) -> None:
        self.shape, self.dtype = shape, dtype

    def apply(self, primitive: Primitive, operands: Sequence[Any], scalars: Sequence[Any]) -> Typed:
        return Typed(outline_of(primitive, operands, scalars).shape, dtype_of(primitive, operands))

    def positions(self, count: int) -> Typed:
        return Typed((count,), np.dtype(np.int64))

    def reshape(self, shape: Sequence[int]) -> Typed:
        return moves.reshape(self, tuple(shape))

    def transpose(self, order: Sequence[int]) -> Typed:
        return moves.transpose(self, order)


class TypedSizes(Typed):
    """An input that holds sizes. `known` has them, if a graph does."""

    __slots__ = ("_dimensions", "_known")

    def __init__(self, shape: Shape, known: Array | None, dimensions: NamedSizes) -> None:
        super().__init__(shape, np.dtype(np.int64))
        self._known, self._dimensions = known, dimensions

    def as_sizes(self, hints: Hints) -> list[int]:
        if self._known is not None:
            return self._known.ravel().tolist()
        count = math.prod(self.shape)
        if not (self.shape and is_static(count) and 0 < count <= _MOST_SIZES):
            count = len(hints)
        if not count:
            raise Undecided("the number of its sizes is not known")
        if len(hints) != count:
            hints = [None] * count
        self._dimensions.assumptions += any(hint is not None for hint in hints)
        return [self._dimensions.new_integer() if hint is None else hint for hint in hints]


def typed_inputs(slots: Sequence[Slot], specs: Sequence[Any], dimensions: NamedSizes) -> list[Any]:
    """A formula's arguments, from those of a shape rule: a Spec, a list or None for each slot."""

    def typed(slot: Slot, spec: Spec) -> Typed:
        shape = tuple(map(dimensions.as_size, spec.shape))
        if slot.holds_sizes:
            return TypedSizes(shape, getattr(spec, "sizes", None), dimensions)
        return Typed(shape, as_numpy_dtype(spec.dtype))

    operands: list[Any] = []
    for slot, given in zip(slots, specs, strict=True):
        if slot.many:
            operands.append([typed(slot, spec) for spec in given])
        else:
            operands.append(None if given is None else typed(slot, given))
    return operands


def broadcast_sources(own: Shape, result: Shape) -> Sources:
    """An axis that is only repeated is not kept."""
    added = len(result) - len(own)
    stretched = [a for a, size in enumerate(own) if is_one(size) and not is_one(result[a + added])]
    return (None,) * added + moves.all_but(len(own), stretched)


def outline_of(primitive: Primitive, operands: Sequence[Any], scalars: Sequence[Any]) -> Outline:
    if isinstance(primitive, Structured):
        return primitive.outline(*operands, *scalars)
    shapes = [getattr(operand, "shape", ()) for operand in operands]
    if isinstance(primitive, Pointwise):
        result = broadcast_shapes(*shapes)
        return Outline(result, [broadcast_sources(shape, result) for shape in shapes])
    shape = shapes[0]
    if isinstance(primitive, Reduction):
        (axes,) = scalars
        reduced = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
        return Outline(reduced, [moves.all_but(len(shape), axes)])
    return Outline(shape, [moves.all_but(len(shape), [len(shape) - 1])] * len(operands))


def dtype_of(primitive: Primitive, operands: Sequence[Any]) -> np.dtype[Any]:
    if isinstance(primitive, Predicate):
        return np.dtype(bool)
    values = operands[1:] if primitive is pointwise.where else operands
    return next(value.dtype for value in (*values, *operands) if hasattr(value, "dtype"))
