"""Named dimensions: sizes that compiled rows are told only when they run.

A `Size` is a polynomial in them, and behaves like an int, so an operator's own shape rule applies
to it. A comparison is answered from the arrays at hand, and is kept as a condition:

    length = dimensions.named("source[1]", 7)
    4 * length == 28 * other     # True; the result now holds only where that is so

The batch's dimensions are different. They equal nothing but themselves, and exceed any other size,
so what is compiled holds for any number of rows.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from fluidc._kernels.calls import Later
from fluidc._kernels.fit import NEGATIVE, POSITIVE, ZERO, Fit
from fluidc.errors import NoCompiledForm
from fluidc.graph_compiler.ops.values import Array, Shape
from fluidc.runtime import polynomials
from fluidc.runtime.polynomials import Monomial, Polynomial

Frozen = tuple[tuple[Monomial, float], ...]


def _polynomial(size: Any) -> Polynomial:
    return size.polynomial if isinstance(size, Size) else polynomials.constant(size)


def frozen(size: Any) -> Frozen:
    """A key that two sizes share if they are always equal."""
    return tuple(sorted(_polynomial(size).items()))


def has_batch(size: Any) -> bool:
    return isinstance(size, Size) and any(n < 0 for names in size.polynomial for n in names)


def substitute_batch(size: Any, values: Sequence[int] = ()) -> int:
    """`size` with these values for the batch's dimensions; by default, the size in one row."""
    if not has_batch(size):
        return size
    total: Any = 0
    for names, coefficient in size.polynomial.items():
        own = size.dimensions.size_of({tuple(n for n in names if n >= 0): coefficient})
        total += own * math.prod(values[~n] for n in names if n < 0 and values)
    return total


def _comparison(signs: int) -> Callable[[Size, Any], bool]:
    def compare(self: Size, other: Any) -> bool:
        if not isinstance(other, int | float | Size):
            return NotImplemented
        difference = polynomials.subtract(self.polynomial, _polynomial(other))
        return self.dimensions.has_sign(difference, signs)

    return compare


class Size:
    """It has no hash, since a set or a cache would compare it without keeping the condition."""

    __slots__ = ("dimensions", "polynomial")

    def __init__(self, polynomial: Polynomial, dimensions: Dimensions) -> None:
        self.polynomial, self.dimensions = polynomial, dimensions

    def __add__(self, other: Any) -> int:
        return self.dimensions.size_of(polynomials.add(self.polynomial, _polynomial(other)))

    def __mul__(self, other: Any) -> int:
        return self.dimensions.size_of(polynomials.multiply(self.polynomial, _polynomial(other)))

    def __neg__(self) -> int:
        return self * -1

    def __sub__(self, other: Any) -> int:
        return self + -other

    def __rsub__(self, other: Any) -> int:
        return -self + other

    def __floordiv__(self, other: Any) -> int:
        return self.dimensions.quotient(self, other)

    def __rfloordiv__(self, other: Any) -> int:
        return self.dimensions.quotient(other, self)

    def __mod__(self, other: Any) -> int:
        return self - self // other * other

    def __rmod__(self, other: Any) -> int:
        return other - other // self * self

    __radd__, __rmul__ = __add__, __mul__
    __eq__ = _comparison(ZERO)
    __lt__, __le__ = _comparison(NEGATIVE), _comparison(NEGATIVE | ZERO)
    __gt__, __ge__ = _comparison(POSITIVE), _comparison(POSITIVE | ZERO)

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        """The present value, to which the result is then tied."""
        if has_batch(self):
            raise NoCompiledForm("it mixes the rows of the batch")
        value = self.dimensions.present(self.polynomial)
        self.dimensions.has_sign(polynomials.add(self.polynomial, {(): -value}), ZERO)
        return value

    def __repr__(self) -> str:
        terms = []
        for names, coefficient in self.polynomial.items():
            factors = [self.dimensions.name_of(number) for number in names]
            if coefficient != 1 or not factors:
                factors.insert(0, str(coefficient))
            terms.append("*".join(factors))
        return " + ".join(terms)


class Dimensions:
    """The dimensions of one compilation, the conditions on them, and the sizes that a run needs."""

    def __init__(self, sequence_count: int = 1) -> None:
        self._names: list[str] = []
        self._values: list[int] = []
        self._arrays: list[tuple[Any, list[int]]] = []
        self._conditions: dict[Frozen, int] = {}
        self._positions: dict[Frozen, int] = {}
        # The one dimension that is no array's axis.
        self.sequence_count = self.named("sequences", sequence_count)

    def named(self, name: str, value: int) -> int:
        self._names.append(name)
        self._values.append(value)
        return self.size_of(polynomials.unknown(len(self._names) - 1))

    def batch(self, axes: int) -> Shape:
        return tuple(self.size_of(polynomials.unknown(~axis)) for axis in range(axes))

    def shape_of(self, name: str, array: Array, declared: Shape) -> Shape:
        """The next operand's shape, with a dimension for each size that was not declared."""
        if len(declared) != array.ndim:
            declared = (-1,) * array.ndim
        shape, code = [], []
        for axis, size in enumerate(array.shape):
            is_fixed = size in (0, declared[axis])
            code.append(size if is_fixed else ~len(self._names))
            shape.append(size if is_fixed else self.named(f"{name}[{axis}]", size))
        self._arrays.append((array.dtype, code))
        return tuple(shape)

    def name_of(self, number: int) -> str:
        return self._names[number] if number >= 0 else "batch"

    def size_of(self, polynomial: Polynomial) -> Any:
        """An int if it is constant."""
        return Size(polynomial, self) if any(polynomial) else polynomial.get((), 0)

    def present(self, polynomial: Polynomial) -> Any:
        values = self._values
        return sum(c * math.prod(values[n] for n in names) for names, c in polynomial.items())

    def has_sign(self, polynomial: Polynomial, signs: int) -> bool:
        growing = {names: c for names, c in polynomial.items() if names and names[0] < 0}
        if growing:
            return bool(signs & _sign(growing[polynomials.leading(growing)]))
        sign = _sign(self.present(polynomial))
        # No dimension is below 1, so terms that all pull one way can settle it for good.
        least = sum(polynomial.values())
        pulls = (c for names, c in polynomial.items() if names)
        if any(c * least <= 0 for c in pulls):
            key = tuple(sorted(polynomial.items()))
            allowed = signs if sign & signs else ~signs
            self._conditions[key] = self._conditions.get(key, NEGATIVE | ZERO | POSITIVE) & allowed
        return bool(sign & signs)

    def quotient(self, a: Any, b: Any) -> int:
        if not _polynomial(b):
            raise ZeroDivisionError
        exact = polynomials.divide(_polynomial(a), _polynomial(b))
        return a.__index__() // b.__index__() if exact is None else self.size_of(exact)

    def position(self, size: int | Size) -> int:
        """Where a run finds the value of `size` in its list."""
        return self._positions.setdefault(frozen(size), len(self._positions))

    def positions(self, shape: Shape) -> list[int]:
        return [self.position(size) for size in shape]

    def for_kernels(self, number: Any) -> float | Later:
        return Later(self.position(number)) if isinstance(number, Size) else number

    def fit(self) -> Fit:
        """Tells whether other arrays meet the conditions so far, and gives their sizes."""
        conditions: list[Any] = list(self._conditions.items())
        return Fit(len(self._names), self._arrays, conditions, list(self._positions))


def _sign(number: float) -> int:
    return NEGATIVE if number < 0 else POSITIVE if number > 0 else ZERO
