"""The named dimensions of a graph, which have no examples.

What an operator requires is learnt: once `concat` has joined `[a, 8]` and `[b, 4]` along axis 1,
`a` and `b` are one dimension. A broadcast requires less, since either size may be 1.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from fluidc._kernels.sizes import NEGATIVE, POSITIVE, ZERO
from fluidc.runtime import polynomials
from fluidc.runtime.dimensions import (
    Dimensions,
    Frozen,
    Shape,
    Size,
    Undecided,
    frozen,
    is_static,
    larger,
    polynomial_of,
)
from fluidc.runtime.polynomials import Polynomial

# Fluid and ONNX spell "to the end" with a number like this, which no size reaches.
_BEYOND_ANY_SIZE = 2**31 - 1
# A size that takes more factors to write, or a broadcast of more sizes, gets a name of its own.
_MOST_FACTORS = 16


class NamedSizes(Dimensions):
    def __init__(self) -> None:
        super().__init__()
        self._learns = True
        # It grows whenever an answer may be wrong for some sizes. What has been learnt counts,
        # since the operator that requires it may be dropped, or have inputs of other shapes.
        self.assumptions = 0
        self._replacements: dict[int, Polynomial] = {}
        self._broadcasts: dict[frozenset[Frozen], int] = {}
        self._broadcast_from: dict[Frozen, frozenset[Frozen]] = {}

    def new_size(self) -> int:
        return self.named(f"?{len(self.symbols)}")

    def new_integer(self) -> int:
        """An element of a tensor. Unlike a size, it may be negative."""
        return self.named(f"?{len(self.symbols)}", least=None)

    def as_size(self, size: int) -> int:
        """What a rule has given as a size, in the form that a value keeps. -1 gets a new name."""
        if is_static(size):
            return self.new_size() if size < 0 else int(size)
        polynomial = self._resolved(polynomial_of(size))
        if sum(map(len, polynomial)) > _MOST_FACTORS:
            return self.new_size()
        return larger(self.size_of(polynomial), 0)

    def is_newer(self, size: int, count: int) -> bool:
        """Whether it has a symbol other than the first `count`."""
        return any(name >= count for names in polynomial_of(size) for name in names)

    def unify(self, a: int, b: int) -> bool:
        """Whether they can be equal. If so, they are from now on."""
        difference = self._resolved(polynomials.subtract(polynomial_of(a), polynomial_of(b)))
        if not self.possible_signs(difference) & ZERO:
            return False
        if difference and self._learns:
            self._solve(difference)
        return True

    @contextlib.contextmanager
    def without_learning(self) -> Iterator[None]:
        """For operators that may never run, and so require nothing."""
        learns, self._learns = self._learns, False
        try:
            yield
        finally:
            self._learns = learns

    def broadcast(self, a: int, b: int) -> int | None:
        """Of two sizes, either of which may be 1. None if they do not broadcast."""
        if is_static(a, b):
            return b if a in (1, b) else a if b == 1 else None
        if is_static(a) or is_static(b):
            number, named = (a, b) if is_static(a) else (b, a)
            return named if number == 1 else number
        sources = self.broadcast_sources(a) | self.broadcast_sources(b)
        if len(sources) == 1:
            return a
        if len(sources) > _MOST_FACTORS:
            return self.new_size()
        if sources not in self._broadcasts:
            size = self._broadcasts[sources] = self.new_size()
            self._broadcast_from[frozen(size)] = sources
        return self._broadcasts[sources]

    def broadcast_sources(self, size: int) -> frozenset[Frozen]:
        """The sizes that it is a broadcast of; or just itself."""
        key = frozen(self.size_of(polynomial_of(size)))
        return self._broadcast_from.get(key, frozenset([key]))

    def derived(self, function: str, *arguments: Any) -> int:
        """A name that spelt out its arguments could double in length with each operator."""
        count = len(self.symbols)
        size = super().derived(function, *arguments)
        if len(self.symbols) > count:
            self.symbols[count] = self.symbols[count]._replace(name=f"?{count}")
        return size

    def size_of(self, polynomial: Polynomial) -> Any:
        return super().size_of(self._resolved(polynomial))

    def possible_signs(self, polynomial: Polynomial) -> int:
        polynomial = self._resolved(polynomial)
        constant = polynomial.get((), 0)
        if abs(constant) >= _BEYOND_ANY_SIZE:
            return POSITIVE if constant > 0 else NEGATIVE
        return super().possible_signs(polynomial)

    def has_sign(self, polynomial: Polynomial, signs: int) -> bool:
        """Sizes that need not be equal are assumed to differ. No order is assumed."""
        possible = self.possible_signs(polynomial)
        if not possible & signs or not possible & ~signs:
            return bool(possible & signs)
        if signs != ZERO:
            raise Undecided("it depends on a size that only a run can tell")
        self.assumptions += 1
        return False

    def _solve(self, difference: Polynomial) -> None:
        """Write its newest symbol in terms of the older ones, if that gives a size."""
        newest = max(name for names in difference for name in names)
        rest = {names: -factor for names, factor in difference.items() if names != (newest,)}
        if not rest or any(newest in names for names in rest):
            return
        solution = polynomials.divide(rest, polynomials.constant(difference[newest,]))
        if solution is not None and not self.possible_signs(solution) & NEGATIVE:
            self._replacements[newest] = solution
            self.assumptions += 1

    def _resolved(self, polynomial: Polynomial) -> Polynomial:
        """Without the symbols that have been solved for."""
        while solved := [n for names in polynomial for n in names if n in self._replacements]:
            self.assumptions += 1
            polynomial = polynomials.substitute(polynomial, solved[0], self._solution(solved[0]))
        return polynomial

    def _solution(self, symbol: int) -> Polynomial:
        """A long chain of equal sizes is followed only once."""
        passed, solution = [symbol], self._replacements[symbol]
        while len(solution) == 1:
            ((names, factor),) = solution.items()
            if factor != 1 or len(names) != 1 or names[0] not in self._replacements:
                break
            passed.append(names[0])
            solution = self._replacements[names[0]]
        self._replacements.update(dict.fromkeys(passed, solution))
        return solution


class UnnamedSizes(NamedSizes):
    """Fluid's sizes of -1, while one operator's rule is applied to them."""

    def __init__(self) -> None:
        super().__init__()
        self._learns = False

    def name_of(self, number: int) -> str:
        return "-1"


def static_form(shape: Shape) -> Shape:
    """With Fluid's -1 for each named dimension."""
    return tuple(int(size) if is_static(size) else -1 for size in shape)


def named_sizes_of(*sizes: int) -> NamedSizes | None:
    """None if they are plain numbers, or the sizes of a trace."""
    for size in sizes:
        if isinstance(size, Size) and isinstance(size.dimensions, NamedSizes):
            return size.dimensions
    return None
