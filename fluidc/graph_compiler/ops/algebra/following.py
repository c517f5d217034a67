"""The `axes` rule of a formula, found by following its inputs' axes through the primitives.

In `x - total(x, (0,))`, axis 0 of the result runs along axis 0 of x. But the sum has mixed that
axis, so it has no link. The other axes have.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fluidc.errors import NoCompiledForm
from fluidc.graph_compiler.dtypes import as_numpy_dtype
from fluidc.graph_compiler.ops.algebra import moves
from fluidc.graph_compiler.ops.algebra.primitives import Pointwise, Primitive
from fluidc.graph_compiler.ops.algebra.typed import Typed, TypedSizes, dtype_of, outline_of
from fluidc.graph_compiler.ops.axis_rules import AxesRule, Axis, AxisLink, Operand, Use
from fluidc.graph_compiler.ops.named_sizes import NamedSizes
from fluidc.graph_compiler.ops.registry import Function, Slot, parameters_of
from fluidc.graph_compiler.ops.sizes import is_one
from fluidc.graph_compiler.ops.values import Shape
from fluidc.runtime.dimensions import Size, Undecided, polynomial_of
from fluidc.runtime.polynomials import unknown

# The axes of inputs that one axis runs along, place by place. None if it varies in another way.
Along = frozenset[Axis] | None
_CONSTANT: Along = frozenset()


def following(formula: Function, slots: Sequence[Slot]) -> AxesRule:
    """`formula` takes a tensor, or a list of them, for each of `slots`."""

    def rule(use: Use) -> Iterator[AxisLink]:
        trail = _Trail()
        arguments = []
        for slot in slots:
            given = [trail.stand_in(slot, operand) for operand in use.inputs.get(slot.name, ())]
            arguments.append(given if slot.many else next(iter(given), None))
        attrs = {key: use.attrs[key] for key in parameters_of(formula)[1]}
        try:
            made = formula(*arguments, **attrs)
        except NoCompiledForm:
            # It needs a size that only a run can tell.
            return
        results = made if isinstance(made, list) else [made]
        trail.note_requirements()
        for result in results:
            trail.note_sizes(result)
        outputs = [operand for operands in use.outputs.values() for operand in operands]
        if len(outputs) == len(results):
            for result, output in zip(results, outputs, strict=True):
                yield from trail.links(result, output)

    return rule


class _Trail:
    """What one application of a formula has done with its inputs' axes."""

    def __init__(self) -> None:
        self.mixed: set[Axis] = set()
        self._dimensions = NamedSizes()
        self._axis_of_symbol: dict[int, Axis] = {}

    def stand_in(self, slot: Slot, operand: Operand) -> Typed:
        shape = []
        for number, size in enumerate(operand.shape):
            if size < 0:
                self._axis_of_symbol[len(self._dimensions.symbols)] = Axis(operand, number)
            shape.append(self._dimensions.as_size(size))
        if slot.holds_sizes:
            return TypedSizes(tuple(shape), operand.constant, self._dimensions)
        along = [frozenset([Axis(operand, number)]) for number in range(len(shape))]
        return _Followed(tuple(shape), as_numpy_dtype(operand.dtype), along, self)

    def note_number(self, size: Size) -> None:
        """The elements depend on this size, so its axes cannot be cut."""
        symbols = _symbols_in(size)
        if not symbols <= self._axis_of_symbol.keys():
            raise Undecided("it computes with a size that follows from others")
        self.mixed.update(self._axis_of_symbol[symbol] for symbol in symbols)

    def note_requirements(self) -> None:
        """Nor can an axis that turns out to need a certain size. It may have to equal another."""
        for symbol, axis in self._axis_of_symbol.items():
            required = polynomial_of(self._dimensions.size_of(unknown(symbol)))
            if not any(required == unknown(other) for other in self._axis_of_symbol):
                self.mixed.add(axis)

    def note_sizes(self, result: _Followed) -> None:
        """Nor one whose size another axis of a result has."""
        for size, along in zip(result.shape, result.along, strict=True):
            measured = {self._axis_of_symbol.get(symbol) for symbol in _symbols_in(size)}
            self.mixed.update(axis for axis in measured if axis and axis not in (along or ()))

    def links(self, result: _Followed, output: Operand) -> Iterator[AxisLink]:
        seen: set[Axis] = set()
        unusable = set(self.mixed)
        for axes in filter(None, result.along):
            unusable |= seen & axes
            seen |= axes
        for number, along in enumerate(result.along):
            if along and unusable.isdisjoint(along):
                yield from (AxisLink(source, Axis(output, number)) for source in along)


def _symbols_in(size: int | Size) -> set[int]:
    return {symbol for symbols in polynomial_of(size) for symbol in symbols}


class _Followed(Typed):
    __slots__ = ("along", "trail")

    def __init__(
        self, shape: Shape, dtype: np.dtype[Any], along: Sequence[Along], trail: _Trail
    ) -> None:
        super().__init__(shape, dtype)
        self.along, self.trail = along, trail

    def positions(self, count: int) -> _Followed:
        along = _CONSTANT if is_one(count) else None
        return _Followed((count,), np.dtype(np.int64), [along], self.trail)

    def apply(self, primitive: Primitive, operands: Sequence[Any], scalars: Sequence[Any]) -> Typed:
        shape, all_sources = outline_of(primitive, operands, scalars)
        parts: list[list[Along]] = [[] for _ in shape]
        for operand, sources in zip(operands, all_sources, strict=True):
            for number, along in enumerate(_along_of(operand)):
                if number in sources:
                    parts[sources.index(number)].append(along)
                else:
                    self.trail.mixed.update(along or ())
        only_repeats = isinstance(primitive, Pointwise) or primitive is moves.broadcast
        if isinstance(primitive, Pointwise):
            for number in (*operands, *scalars):
                if isinstance(number, Size):
                    self.trail.note_number(number)
        found = [
            self._joined(alongs) if alongs or only_repeats or is_one(size) else None
            for alongs, size in zip(parts, shape, strict=True)
        ]
        return _Followed(shape, dtype_of(primitive, operands), found, self.trail)

    def _joined(self, alongs: list[Along]) -> Along:
        axes = frozenset(axis for along in alongs for axis in along or ())
        if None in alongs:
            self.trail.mixed.update(axes)
            return None
        return axes


def _along_of(operand: Any) -> Sequence[Along]:
    """A formula may also hold numbers and arrays of its own."""
    if isinstance(operand, _Followed):
        return operand.along
    return [_CONSTANT if is_one(size) else None for size in getattr(operand, "shape", ())]
