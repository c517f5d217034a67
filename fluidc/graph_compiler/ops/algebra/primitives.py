"""How a primitive is declared.

    tanh = Pointwise("tanh", np.tanh, lambda d, out: tanh_grad(out, d))

The name is that of its C kernel, which is also its rule for compiled rows. The NumPy twin takes the
operands and then the scalars. There is one gradient for each operand, or None, written in
primitives. It asks by name for `d`, the operands `x`, `y` and `z`, the result `out`, a second
result `extra`, the `scalars`, or its operand's `shape`. It may return the result's shape; the
caller sums it over the axes that were broadcast.
"""

from __future__ import annotations

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fluidc.errors import NoCompiledForm
from fluidc.graph_compiler.ops.values import Array, Shape
from fluidc.runtime import arrays, lines

# An array, or a Symbolic that stands for one.
Tensor = Any
Rule = Callable[..., Tensor]
NEVER = math.inf
# Those that have one kernel, by its name.
PRIMITIVES: dict[str, Primitive] = {}


class Symbolic(ABC):
    """Stands for an array, and decides what it means to apply a primitive to it."""

    __slots__ = ()

    @abstractmethod
    def apply(self, primitive: Primitive, operands: Sequence[Any], scalars: Sequence[Any]) -> Any:
        """One of `operands` is this; the others may be plain numbers."""

    @abstractmethod
    def positions(self, count: int) -> Tensor:
        """0, 1, 2 and so on, as a tensor that can be combined with this one."""

    def as_sizes(self, hints: Sequence[int | None]) -> list[int]:
        """Its elements, which are integers. The program's `hints` may say what some will be."""
        raise NoCompiledForm("it takes a size from a tensor that each step computes")


class Primitive:
    def __init__(self, name: str, twin: Callable[..., Any], *gradients: Rule | None) -> None:
        self.name, self.twin, self.gradients = name, twin, gradients
        self.arity = len(gradients)
        self._asked = [tuple(inspect.signature(g).parameters) if g else () for g in gradients]
        # What any of the gradients asks for.
        self.needs = frozenset(name for names in self._asked for name in names)

    def __call__(self, *arguments: Any) -> Tensor:
        return self.apply(arguments[: self.arity], arguments[self.arity :])

    def apply(self, operands: Sequence[Any], scalars: Sequence[Any] = ()) -> Tensor:
        for operand in operands:
            if type(operand) is not np.ndarray and isinstance(operand, Symbolic):
                return operand.apply(self, operands, scalars)
        return self.compute(operands, scalars)

    def compute(self, operands: Sequence[Any], scalars: Sequence[Any] = ()) -> Array:
        return self.twin(*operands, *scalars)

    def compute_with_extra(
        self, operands: Sequence[Any], scalars: Sequence[Any]
    ) -> tuple[Array, Array | None]:
        return self.compute(operands, scalars), None

    def has_gradient(self, position: int) -> bool:
        return self.gradients[position] is not None

    def gradient(self, position: int, **known: Any) -> Tensor:
        rule = self.gradients[position]
        return None if rule is None else rule(*[known[name] for name in self._asked[position]])


class Pointwise(Primitive):
    """Each element comes from the same element of the operands, which broadcast.

    Outside a trace, arrays of fewer than `kernel_from` elements go to the twin.
    """

    def __init__(
        self, name: str, twin: Callable[..., Any], *gradients: Rule | None, kernel_from: float = 0
    ) -> None:
        super().__init__(name, twin, *gradients)
        self.kernel_from = kernel_from
        PRIMITIVES[name] = self

    def compute(self, operands: Sequence[Any], scalars: Sequence[Any] = ()) -> Array:
        if arrays.is_deferred(*operands) or self._suit_the_kernel(operands):
            return arrays.elementwise(self.name, operands, scalars)
        return self.twin(*operands, *scalars)

    def _suit_the_kernel(self, operands: Sequence[Any]) -> bool:
        x = operands[0]
        if type(x) is not np.ndarray or x.size < self.kernel_from or not arrays.is_real(x):
            return False
        return all(type(other) is np.ndarray and other.dtype == x.dtype for other in operands)


class Predicate(Pointwise):
    """Of two operands. Its result is bool, which compiled rows hold as 0 and 1."""

    def __init__(self, name: str, twin: Callable[..., Any]) -> None:
        super().__init__(name, twin, None, None, kernel_from=NEVER)


class AlongLines(Primitive):
    """Works along the last axis. With `has_extra`, it also gives one number for each line."""

    def __init__(
        self, name: str, twin: Callable[..., Any], *gradients: Rule | None, has_extra: bool = False
    ) -> None:
        super().__init__(name, twin, *gradients)
        self.has_extra = has_extra
        PRIMITIVES[name] = self

    def compute(self, operands: Sequence[Any], scalars: Sequence[Any] = ()) -> Array:
        return self.compute_with_extra(operands, scalars)[0]

    def compute_with_extra(
        self, operands: Sequence[Any], scalars: Sequence[Any]
    ) -> tuple[Array, Array | None]:
        x = operands[0]
        if not arrays.is_real(x):
            results = self.twin(*operands, *scalars)
            return results if self.has_extra else (results, None)
        out = arrays.empty(x.shape, x.dtype)
        extras = [arrays.empty((*x.shape[:-1], 1), x.dtype)] if self.has_extra else []
        if out.size:
            outputs, inputs = (list(map(as_lines, group)) for group in ([out, *extras], operands))
            lines.along_lines(self.name, outputs, inputs, scalars)
        return out, extras[0] if extras else None


def as_lines(x: Array) -> Array:
    """A matrix with a line for each of those along the last axis."""
    return arrays.reshaped(x, (math.prod(x.shape[:-1]), x.shape[-1]))


class Reduction(Primitive):
    """Its one scalar is a sorted tuple of axes, which the result keeps with a size of 1.

    Its kernels are `<name>_cols`, along the last axis, and `<name>_lines`, along the one before.
    """


# For each axis of a result, the axis of one operand that it comes from, position by position.
Sources = tuple[int | None, ...]


class Outline(NamedTuple):
    shape: Shape
    # One for each operand.
    sources: Sequence[Sources]


class Structured(Primitive, ABC):
    """Works on whole axes, and has a method for each kind of tensor.

    Each method takes the operands and then the scalars. The first operand gives the dtype.
    """

    def __init__(self, name: str, arity: int = 1) -> None:
        super().__init__(name, self.on_arrays)
        self.arity = arity

    @abstractmethod
    def on_arrays(self, *arguments: Any) -> Array:
        """On NumPy's, and on Deferred ones."""

    @abstractmethod
    def on_terms(self, *arguments: Any) -> Tensor: ...

    @abstractmethod
    def outline(self, *arguments: Any) -> Outline: ...

    @abstractmethod
    def pull_back(self, position: int, d: Array, *arguments: Any) -> Any:
        """The gradient of one operand. It may hold only what was read, as Pieces or rows."""

    def has_gradient(self, position: int) -> bool:
        return position == 0

    def gradient(self, position: int, **known: Any) -> Tensor:
        return self.pull_back(position, known["d"], *known["operands"], *known["scalars"])
