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

_reshape = Primitive("reshape", np.reshape, lambda d, shape: d.reshape(shape))
_transpose = Primitive(
    "transpose", np.transpose, lambda d, scalars: d.transpose(np.argsort(scalars[0]))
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
        taped = [o if isinstance(o, Taped) else Taped(np.asarray(o, real)) for o in operands]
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


def gradients(result: Taped, d_result: Array, sources: Sequence[Taped]) -> list[Array | None]:
    steps, pending = set(), [result]
    while pending:
        step = pending.pop()
        if step.operands and step not in steps:
            steps.add(step)
            pending += step.operands
    sweep = _TapeSweep(sorted(steps, key=lambda step: step.age), sources)
    sweep.seed(result, d_result)
    sweep.run()
    return [sweep.total(source) for source in sources]
