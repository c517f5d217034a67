"""Python's operators on what stands for an array, so that formulas read as they do in NumPy."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from fluidc.graph_compiler.ops.algebra import pointwise
from fluidc.graph_compiler.ops.algebra.primitives import Symbolic, Tensor
from fluidc.graph_compiler.ops.values import Shape


def _is_number(operand: Any) -> bool:
    return isinstance(operand, int | float)


class Symbol(Symbolic):
    """`==` keeps its usual meaning; formulas call `equal`."""

    __slots__ = ()
    # NumPy must leave `array * symbol` to the reflected methods.
    __array_ufunc__ = None
    shape: Shape
    dtype: np.dtype[Any]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @abstractmethod
    def reshape(self, shape: Sequence[int]) -> Tensor: ...

    @abstractmethod
    def transpose(self, order: Sequence[int]) -> Tensor: ...

    def swapaxes(self, first: int, second: int) -> Tensor:
        order = list(range(self.ndim))
        order[first], order[second] = order[second], order[first]
        return self.transpose(order)

    def __add__(self, other: Any) -> Tensor:
        return pointwise.scale(self, 1, other) if _is_number(other) else pointwise.add(self, other)

    def __sub__(self, other: Any) -> Tensor:
        return self + -other if _is_number(other) else pointwise.subtract(self, other)

    def __rsub__(self, other: Any) -> Tensor:
        if _is_number(other):
            return pointwise.scale(self, -1, other)
        return pointwise.subtract(other, self)

    def __mul__(self, other: Any) -> Tensor:
        if _is_number(other):
            return pointwise.times(self, other)
        return pointwise.multiply(self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Tensor:
        return self * -1

    def __truediv__(self, other: Any) -> Tensor:
        return pointwise.divide(self, other)

    def __rtruediv__(self, other: Any) -> Tensor:
        return pointwise.divide(other, self)

    def __abs__(self) -> Tensor:
        return pointwise.absolute(self)

    def __gt__(self, other: Any) -> Tensor:
        return pointwise.greater(self, other)

    def __lt__(self, other: Any) -> Tensor:
        return pointwise.greater(other, self)

    def __ge__(self, other: Any) -> Tensor:
        return pointwise.greater_equal(self, other)

    def __le__(self, other: Any) -> Tensor:
        return pointwise.greater_equal(other, self)

    def __bool__(self) -> bool:
        raise TypeError("a formula cannot branch on a tensor's values")
