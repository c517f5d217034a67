"""The gradient of a formula on whole arrays."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fluidc.graph_compiler.ops.algebra import moves, pointwise
from fluidc.graph_compiler.ops.algebra.axes import sum_to_shape
from fluidc.graph_compiler.ops.algebra.primitives import Primitive, Structured, Symbolic, Tensor
from fluidc.graph_compiler.ops.algebra.sweep import Sweep
from fluidc.graph_compiler.ops.algebra.symbols import Symbol
from fluidc.graph_compiler.ops.values import Array, Pieces, SelectedRows
from fluidc.runtime import arrays
from fluidc.runtime.traced import Continuation

_ages = itertools.count()


class Taped(Symbol):
    """An array that knows the primitive and the operands that it came from.

    Where no gradient needs its values, `array` may be just a Typed.
    """

    __slots__ = ("age", "array", "dtype", "extra", "operands", "primitive", "scalars", "shape")

    def __init__(self, array: Tensor) -> None:
        self.array, self.shape, self.dtype = array, array.shape, array.dtype
        self.operands: Sequence[Taped] = ()
        self.age = next(_ages)

    def apply(self, primitive: Primitive, operands: Sequence[Any], scalars: Sequence[Any]) -> Taped:
        real = next((o.dtype for o in operands if isinstance(o, Taped) and o.dtype != bool), None)
        taped = [o if isinstance(o, Taped) else Taped(_as_array(o, real)) for o in operands]
        given = [each.array for each in taped]
        if any(isinstance(array, Symbolic) for array in given):
            array, extra = primitive.apply(given, scalars), None
        else:
            array, extra = primitive.compute_with_extra(given, scalars)
        result = Taped(array)
        result.primitive, result.scalars, result.extra = primitive, scalars, extra
        result.operands = taped
        return result

    def positions(self, count: int) -> Array:
        return arrays.positions(count)

    def reshape(self, shape: Sequence[int]) -> Taped:
        return moves.reshape(self, tuple(shape))

    def transpose(self, order: Sequence[int]) -> Taped:
        return moves.transpose(self, order)

    primitive: Primitive
    scalars: Sequence[Any]
    extra: Array | None


def _as_array(operand: Any, dtype: Any) -> Array:
    if arrays.is_tensor(operand):
        return operand
    if arrays.is_deferred(operand):
        return arrays.as_array(operand, dtype)
    return np.asarray(operand, dtype)


def _history(results: Sequence[Taped]) -> list[Taped]:
    """All that was computed on the way to `results`, oldest first."""
    found, pending = set(), list(results)
    while pending:
        value = pending.pop()
        if value.operands and value not in found:
            found.add(value)
            pending += value.operands
    return sorted(found, key=lambda value: value.age)


class TapeSweep(Sweep[Taped, Taped]):
    """From `results` back to `sources`. Each Taped is also the operation that made it."""

    def __init__(self, results: Sequence[Taped], sources: Sequence[Taped]) -> None:
        super().__init__(_history(results), sources)

    def inputs_of(self, operation: Taped) -> Iterator[Taped]:
        has_gradient = operation.primitive.has_gradient
        return (x for position, x in enumerate(operation.operands) if has_gradient(position))

    def outputs_of(self, operation: Taped) -> tuple[Taped]:
        return (operation,)

    def add_up(self, value: Taped, parts: list[Any]) -> Array:
        # The sweep meets the last reader first.
        pieces = [piece for part in parts[::-1] if isinstance(part, Pieces) for piece in part.parts]
        pieces += [part for part in parts if isinstance(part, SelectedRows)]
        wholes = [part for part in parts if not isinstance(part, Pieces | SelectedRows)]
        if pieces:
            wholes.append(moves.side_by_side(Pieces(value.shape, value.dtype, pieces)))
        return functools.reduce(pointwise.add, wholes)

    def total_in_parts(self, value: Taped) -> Any:
        """As `total`, but the gradient of a single slice or gather holds only what that read."""
        parts = self.parts[value]
        return parts[0] if len(parts) == 1 else self.total(value)

    def pull_back(self, operation: Taped) -> None:
        primitive, operands = operation.primitive, [x.array for x in operation.operands]
        d = self.total_in_parts(operation)
        if not (primitive is moves.reshape and isinstance(d, SelectedRows)):
            d = self.total(operation)
        known: dict[str, Any] = dict(zip("xyz"[: len(operands)], operands[:3], strict=True))
        known.update(d=d, out=operation.array, extra=operation.extra)
        known.update(operands=operands, scalars=operation.scalars)
        for position, operand in enumerate(operation.operands):
            if operand in self.active and primitive.has_gradient(position):
                part = primitive.gradient(position, shape=operand.shape, **known)
                if not isinstance(primitive, Structured):
                    part = sum_to_shape(part, operand.shape)
                self.seed(operand, part)


class Tape(Continuation):
    """How `result` came from `sources`, any of which may be None.

    It is resumed with the result's gradient, and with None for each source that needs none.
    """

    def __init__(self, result: Taped, sources: Sequence[Taped | None]) -> None:
        self._result, self._sources = result, sources

    def held(self) -> list[Any]:
        return [
            [value.array, value.extra, [operand.array for operand in value.operands]]
            for value in _history([self._result])
        ]

    def resume(self, values: list[Any], lods: list[Any]) -> list[Array | None]:
        d_result, *wishes = values
        pairs = zip(self._sources, wishes, strict=True)
        sources = [None if wish is None else source for source, wish in pairs]
        sweep = TapeSweep([self._result], [source for source in sources if source is not None])
        sweep.seed(self._result, arrays.converted(d_result, self._result.dtype))
        sweep.run()
        return [None if source is None else sweep.total(source) for source in sources]
