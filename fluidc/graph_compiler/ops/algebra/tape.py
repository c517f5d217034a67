"""The gradient of a formula on whole arrays."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fluidc.graph_compiler.ops.algebra import pointwise
from fluidc.graph_compiler.ops.algebra.axes import sum_to_shape
from fluidc.graph_compiler.ops.algebra.primitives import Primitive
from fluidc.graph_compiler.ops.algebra.sweep import Sweep
from fluidc.graph_compiler.ops.algebra.symbols import Symbol
from fluidc.graph_compiler.ops.values import Array
from fluidc.runtime import arrays
from fluidc.runtime.traced import Continuation

_reshape = Primitive(
    "reshape", lambda x, shape: arrays.reshaped(x, tuple(shape)), lambda d, shape: d.reshape(shape)
)
_transpose = Primitive(
    "transpose",
    lambda x, order: x.transpose(order),
    lambda d, scalars: d.transpose(np.argsort(scalars[0]).tolist()),
)
_ages = itertools.count()


class Taped(Symbol):
    """An array that knows the primitive and the operands that it came from."""

    __slots__ = ("age", "array", "dtype", "extra", "operands", "primitive", "scalars", "shape")

    def __init__(self, array: Array) -> None:
        self.array, self.shape, self.dtype = array, array.shape, array.dtype
        self.operands: Sequence[Taped] = ()
        self.age = next(_ages)

    def apply(self, primitive: Primitive, operands: Sequence[Any], scalars: Sequence[Any]) -> Taped:
        real = next((o.dtype for o in operands if isinstance(o, Taped) and o.dtype != bool), None)
        taped = [o if isinstance(o, Taped) else Taped(_as_array(o, real)) for o in operands]
        array, extra = primitive.compute_with_extra([t.array for t in taped], scalars)
        result = Taped(array)
        result.primitive, result.scalars, result.extra = primitive, scalars, extra
        result.operands = taped
        return result

    def reshape(self, shape: Sequence[int]) -> Taped:
        return _reshape(self, shape)

    def transpose(self, order: Sequence[int]) -> Taped:
        return _transpose(self, order)

    primitive: Primitive
    scalars: Sequence[Any]
    extra: Array | None


def _as_array(operand: Any, dtype: Any) -> Array:
    if arrays.is_deferred(operand):
        return arrays.as_array(operand, dtype)
    return np.asarray(operand, dtype)


class _TapeSweep(Sweep[Taped, Taped]):
    def inputs_of(self, step: Taped) -> Iterator[Taped]:
        return itertools.compress(step.operands, step.primitive.gradients)

    def outputs_of(self, step: Taped) -> tuple[Taped]:
        return (step,)

    def add_up(self, value: Taped, parts: list[Array]) -> Array:
        return functools.reduce(pointwise.add, parts)

    def pull_back(self, step: Taped) -> None:
        known: dict[str, Any] = dict(zip("xyz", (t.array for t in step.operands), strict=False))
        known.update(d=self.total(step), out=step.array, extra=step.extra, scalars=step.scalars)
        for position, operand in enumerate(step.operands):
            if operand in self.active and step.primitive.gradients[position]:
                part = step.primitive.gradient(position, shape=operand.shape, **known)
                self.seed(operand, sum_to_shape(part, operand.shape))


class Tape(Continuation):
    """How `result` came from `sources`, any of which may be None.

    It is resumed with the result's gradient, and with None for each source that needs none.
    """

    def __init__(self, result: Taped, sources: Sequence[Taped | None]) -> None:
        self._result, self._sources = result, sources
        steps, pending = set(), [result]
        while pending:
            step = pending.pop()
            if step.operands and step not in steps:
                steps.add(step)
                pending += step.operands
        self._steps = sorted(steps, key=lambda step: step.age)

    def held(self) -> list[Any]:
        return [[s.array, s.extra, [operand.array for operand in s.operands]] for s in self._steps]

    def resume(self, values: list[Any], lods: list[Any]) -> list[Array | None]:
        d_result, *wishes = values
        pairs = zip(self._sources, wishes, strict=True)
        sources = [None if wish is None else source for source, wish in pairs]
        sweep = _TapeSweep(self._steps, [source for source in sources if source is not None])
        sweep.seed(self._result, arrays.converted(d_result, self._result.dtype))
        sweep.run()
        return [None if source is None else sweep.total(source) for source in sources]
