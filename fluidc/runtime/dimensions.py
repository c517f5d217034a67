"""Named dimensions: sizes that are known only when something runs.

A `Size` is a polynomial in symbols, and behaves like an int, so an operator's own shape rule
applies to it. While a function is traced, each symbol has an example. A comparison is answered from
the examples, and is kept as a condition:

    length = dimensions.named("source[1]", 7)
    4 * length == 28 * other     # True; the trace now holds only where that is so

Without examples, two sizes are equal only if they always are, and an order that does not always
hold raises `Undecided`.

A region's batch dimensions are different. They equal nothing but themselves, and exceed any other
size, so what is compiled holds for any number of rows.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fluidc._kernels.sizes import NEGATIVE, POSITIVE, ZERO, call_size_function
from fluidc.errors import NoCompiledForm
from fluidc.runtime import polynomials
from fluidc.runtime.polynomials import Monomial, Polynomial

Shape = tuple[int, ...]
Frozen = tuple[tuple[Monomial, float], ...]
_ANY_SIGN = NEGATIVE | ZERO | POSITIVE


class Undecided(NoCompiledForm):
    """The answer depends on a size that has no example."""


def polynomial_of(size: Any) -> Polynomial:
    return size.polynomial if isinstance(size, Size) else polynomials.constant(size)


def frozen(size: Any) -> Frozen:
    """A key that two sizes share if they are always equal."""
    return tuple(sorted(polynomial_of(size).items()))


def is_static(*sizes: Any) -> bool:
    return not any(isinstance(size, Size) for size in sizes)


def example_of(size: Any) -> int:
    """Its value in the run that is being traced. What is decided by this must hold for any
    other.
    """
    return size.dimensions.evaluate(size.polynomial) if isinstance(size, Size) else size


def fixed(size: Any) -> int:
    """Its example, to which the trace is then tied."""
    if has_batch(size):
        raise NoCompiledForm("it mixes the rows of the batch")
    example = example_of(size)
    assert size == example
    return example


def computed(function: str, *arguments: Any) -> int:
    """The result of one of `_kernels.sizes`' functions, which each run works out anew."""
    for argument in arguments:
        if isinstance(argument, Size):
            return argument.dimensions.derived(function, *arguments)
    return call_size_function(function, *arguments)


def smaller(a: Any, b: Any) -> int:
    """`min`, without a condition."""
    signs = possible_signs(a - b)
    return a if not signs & POSITIVE else b if not signs & NEGATIVE else computed("smaller", a, b)


def larger(a: Any, b: Any) -> int:
    """`max`, without a condition."""
    signs = possible_signs(a - b)
    return b if not signs & POSITIVE else a if not signs & NEGATIVE else computed("larger", a, b)


def possible_signs(size: Any) -> int:
    return (
        size.dimensions.possible_signs(size.polynomial) if isinstance(size, Size) else _sign(size)
    )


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
        difference = polynomials.subtract(self.polynomial, polynomial_of(other))
        return self.dimensions.has_sign(difference, signs)

    return compare


def _arithmetic(combine: Callable[[Polynomial, Polynomial], Polynomial]) -> Callable[..., int]:
    def compute(self: Size, other: Any) -> int:
        if not isinstance(other, int | Size):
            return NotImplemented
        return self.dimensions.size_of(combine(self.polynomial, polynomial_of(other)))

    return compute


class Size:
    """It has no hash, since a set or a cache would compare it without keeping the condition."""

    __slots__ = ("dimensions", "polynomial")

    def __init__(self, polynomial: Polynomial, dimensions: Dimensions) -> None:
        self.polynomial, self.dimensions = polynomial, dimensions

    __add__ = __radd__ = _arithmetic(polynomials.add)
    __sub__ = _arithmetic(polynomials.subtract)
    __rsub__ = _arithmetic(lambda own, other: polynomials.subtract(other, own))
    __mul__ = __rmul__ = _arithmetic(polynomials.multiply)
    __eq__ = _comparison(ZERO)
    __lt__, __le__ = _comparison(NEGATIVE), _comparison(NEGATIVE | ZERO)
    __gt__, __ge__ = _comparison(POSITIVE), _comparison(POSITIVE | ZERO)

    def __neg__(self) -> int:
        return self * -1

    def __abs__(self) -> int:
        return larger(self, -self)

    def __floordiv__(self, other: Any) -> int:
        return self.dimensions.quotient(self, other)

    def __rfloordiv__(self, other: Any) -> int:
        return self.dimensions.quotient(other, self)

    def __mod__(self, other: Any) -> int:
        return self - self // other * other

    def __rmod__(self, other: Any) -> int:
        return other - other // self * self

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        if has_batch(self):
            raise NoCompiledForm("it mixes the rows of the batch")
        raise NoCompiledForm(f"it needs the size {self} as a plain number")

    def __repr__(self) -> str:
        terms = []
        for names, coefficient in self.polynomial.items():
            factors = [self.dimensions.name_of(number) for number in names]
            if coefficient != 1 or not factors:
                factors.insert(0, str(coefficient))
            terms.append("*".join(factors))
        return " + ".join(terms)


class Symbol(NamedTuple):
    name: str
    example: int | None
    # No value of it is lower; None if any may be.
    least: int | None
    # The function and the arguments that give it, unless it is read from an array.
    definition: tuple[str, tuple[Any, ...]] | None = None


class SizeInstruction(NamedTuple):
    """As `SizeProgram` takes it."""

    kind: str
    target: int
    arguments: list[Frozen]


class Dimensions:
    """The symbols of a graph or of a trace. `steps` has what a run must compute and check."""

    def __init__(self) -> None:
        self.symbols: list[Symbol] = []
        self.steps: list[SizeInstruction] = []
        self._conditions: dict[Frozen, int] = {}
        self._defined: dict[object, int] = {}

    def restart(self, symbols: Sequence[Symbol], examples: Sequence[int]) -> None:
        """Begin a trace that goes on from one which had these symbols, and has given them
        values.
        """
        self.symbols = [s._replace(example=e) for s, e in zip(symbols, examples, strict=True)]
        self.steps, self._conditions, self._defined = [], {}, {}
        for number, symbol in enumerate(self.symbols):
            if symbol.definition:
                self._defined[_key_of(*symbol.definition)] = number

    def named(self, name: str, example: int | None = None, least: int | None = 0) -> int:
        self.symbols.append(Symbol(name, example, least))
        return self.size_of(polynomials.unknown(len(self.symbols) - 1))

    def derived(self, function: str, *arguments: Any) -> int:
        """A symbol for the result of one of `_kernels.sizes`' functions."""
        if any(map(has_batch, arguments)):
            raise NoCompiledForm("it mixes the rows of the batch")
        key = _key_of(function, arguments)
        if key not in self._defined:
            self._defined[key] = len(self.symbols)
            examples = [self._example_or_none(polynomial_of(argument)) for argument in arguments]
            example = None if None in examples else call_size_function(function, *examples)
            name = f"{function}({', '.join(map(str, arguments))})"
            least = _least_result(function, arguments)
            self.steps.append(
                SizeInstruction(function, len(self.symbols), list(map(frozen, arguments)))
            )
            self.symbols.append(Symbol(name, example, least, (function, arguments)))
        return self.size_of(polynomials.unknown(self._defined[key]))

    def read(self, summary: str, name: str, example: int, arguments: Sequence[Any]) -> int:
        """A symbol for one of `_kernels.sizes`' summaries of integers in a run's arrays."""
        key = _key_of(summary, arguments)
        if key not in self._defined:
            self._defined[key] = len(self.symbols)
            self.steps.append(
                SizeInstruction(summary, len(self.symbols), list(map(frozen, arguments)))
            )
            self.symbols.append(Symbol(name, example, None))
        return self.size_of(polynomials.unknown(self._defined[key]))

    def batch(self, axes: int) -> Shape:
        return tuple(self.size_of(polynomials.unknown(~axis)) for axis in range(axes))

    def name_of(self, number: int) -> str:
        return self.symbols[number].name if number >= 0 else "batch"

    def size_of(self, polynomial: Polynomial) -> Any:
        """An int if it is constant."""
        return Size(polynomial, self) if any(polynomial) else polynomial.get((), 0)

    def _example_or_none(self, polynomial: Polynomial) -> Any:
        total: Any = 0
        for names, term in polynomial.items():
            for name in names:
                example = self.symbols[name].example
                if example is None:
                    return None
                term *= example
            total += term
        return total

    def evaluate(self, polynomial: Polynomial) -> int:
        example = self._example_or_none(polynomial)
        if example is None:
            raise Undecided(f"the size {self.size_of(polynomial)} is not known")
        return example

    def possible_signs(self, polynomial: Polynomial) -> int:
        """If all its terms pull one way, the symbols' least values may settle it for good."""
        growing = {names: c for names, c in polynomial.items() if names and names[0] < 0}
        if growing:
            return _sign(growing[polynomials.leading(growing)])
        start, pulls = 0.0, 0
        for names, term in polynomial.items():
            pulls |= _sign(term) if names else 0
            for name in names:
                least = self.symbols[name].least
                if least is None:
                    return _ANY_SIGN
                term *= least
            start += term
        signs = _sign(start) | pulls
        return _ANY_SIGN if signs & NEGATIVE and signs & POSITIVE else signs

    def has_sign(self, polynomial: Polynomial, signs: int) -> bool:
        possible = self.possible_signs(polynomial)
        if not possible & signs or not possible & ~signs:
            return bool(possible & signs)
        if signs == ZERO and self._example_or_none(polynomial) is None:
            return False
        holds = bool(_sign(self.evaluate(polynomial)) & signs)
        self._require(polynomial, signs if holds else _ANY_SIGN & ~signs)
        return holds

    def _require(self, polynomial: Polynomial, signs: int) -> None:
        # No size comes near a bound such as `sys.maxsize`, and subtracting that could overflow.
        if not abs(polynomial.get((), 0)) < 2**62:
            polynomial = {**polynomial, (): int(math.copysign(2**62, polynomial[()]))}
        key = tuple(sorted(polynomial.items()))
        if any(type(coefficient) is not int for _, coefficient in key):
            raise NoCompiledForm("it compares a size with a fraction")
        if key in self._conditions:
            earlier = self.steps[self._conditions[key]]
            self.steps[self._conditions[key]] = earlier._replace(target=earlier.target & signs)
        else:
            self._conditions[key] = len(self.steps)
            self.steps.append(SizeInstruction("condition", signs, [key]))

    def quotient(self, a: Any, b: Any) -> int:
        if not isinstance(a, int | Size) or not isinstance(b, int | Size):
            return NotImplemented
        if b == 0:
            raise ZeroDivisionError
        exact = polynomials.divide(polynomial_of(a), polynomial_of(b))
        return self.derived("quotient", a, b) if exact is None else self.size_of(exact)


def _key_of(function: str, arguments: Sequence[Any]) -> object:
    return function, *map(frozen, arguments)


def _least_result(function: str, arguments: Sequence[Any]) -> int | None:
    are_counts = [not possible_signs(argument) & NEGATIVE for argument in arguments]
    if function == "larger":
        return 0 if any(are_counts) else None
    if function in ("smaller", "quotient"):
        return 0 if all(are_counts) else None
    return 0


def _sign(number: float) -> int:
    return NEGATIVE if number < 0 else POSITIVE if number > 0 else ZERO
