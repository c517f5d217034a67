"""Patterns over the operations that make a value, for `rewriting`.

    gate = Op("sigmoid", Var("sum"))
    gate * Var("a") + (1 - gate) * Var("b")

Sums and products match by algebra: that one also matches `b + gate * (a - b)`.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from fluidc.runtime import polynomials
from fluidc.runtime.polynomials import Polynomial

# A sum is searched this many operations deep, and up to this many operands.
_DEEPEST_SUM, _MOST_OPERANDS = 4, 6


class Operation(Protocol):
    """A graph's node, or a step of compiled rows."""

    @property
    def type(self) -> str: ...
    @property
    def reads(self) -> Sequence[Any]: ...
    @property
    def writes(self) -> Sequence[Any]: ...


class Values(Protocol):
    """What a pattern needs to know of a graph."""

    def maker(self, value: Any) -> Any:
        """The Operation that writes `value`, or None."""

    def arithmetic(self, operation: Any) -> Callable[..., Polynomial] | None:
        """For a sum, a product or a scaling: the same, of a polynomial for each of its reads."""


@dataclass(frozen=True)
class Match:
    named: dict[str, Any] = field(default_factory=dict)
    # How often each operand of a sum is spelt in it.
    mentions: Counter[Any] = field(default_factory=Counter)

    def __getitem__(self, name: str) -> Any:
        return self.named[name]


class Pattern:
    def matches(self, graph: Values, value: Any, found: Match) -> Iterator[Match]:
        """Each way in which `value` matches, given what has been `found` so far."""
        raise NotImplementedError

    def named(self, name: str) -> Pattern:
        return Var(name, self)

    def __add__(self, other: Pattern | float) -> Pattern:
        return _Arithmetic.of(polynomials.add, self, other)

    def __sub__(self, other: Pattern | float) -> Pattern:
        return _Arithmetic.of(polynomials.subtract, self, other)

    def __rsub__(self, other: float) -> Pattern:
        return _Arithmetic.of(polynomials.subtract, other, self)

    def __mul__(self, other: Pattern | float) -> Pattern:
        return _Arithmetic.of(polynomials.multiply, self, other)


def _match_all(
    graph: Values, patterns: Sequence[Pattern], values: Sequence[Any], found: Match
) -> Iterator[Match]:
    if not patterns:
        yield found
        return
    for first in patterns[0].matches(graph, values[0], found):
        yield from _match_all(graph, patterns[1:], values[1:], first)


class Var(Pattern):
    """Any value, or one that matches `inner`; the same one wherever the name comes again."""

    def __init__(self, name: str, inner: Pattern | None = None) -> None:
        self.name, self.inner = name, inner

    def matches(self, graph: Values, value: Any, found: Match) -> Iterator[Match]:
        if found.named.get(self.name, value) is value:
            found = Match({**found.named, self.name: value}, found.mentions)
            yield from self.inner.matches(graph, value, found) if self.inner else [found]


class Op(Pattern):
    """A result of one of these types of operation. Without `operands`, it may read anything."""

    def __init__(
        self, types: str, *operands: Pattern, where: Callable[[Any], bool] | None = None
    ) -> None:
        self.types, self.operands, self.where = types.split(), operands, where

    def matches(self, graph: Values, value: Any, found: Match) -> Iterator[Match]:
        maker = graph.maker(value)
        if maker is None or maker.type not in self.types or (self.where and not self.where(maker)):
            return
        if not self.operands or len(self.operands) == len(maker.reads):
            yield from _match_all(graph, self.operands, maker.reads, found)


class _Arithmetic(Pattern):
    """A polynomial in other patterns, each of which it names by its id."""

    def __init__(self, polynomial: Polynomial, parts: list[Pattern]) -> None:
        self.polynomial, self.parts = polynomial, parts

    @classmethod
    def of(cls, combine: Callable[..., Polynomial], *operands: Pattern | float) -> Pattern:
        terms, parts = [], []
        for operand in operands:
            if isinstance(operand, _Arithmetic):
                terms.append(operand.polynomial)
                parts += operand.parts
            elif isinstance(operand, Pattern):
                terms.append(polynomials.unknown(id(operand)))
                parts.append(operand)
            else:
                terms.append(polynomials.constant(operand))
        return cls(combine(*terms), list(dict.fromkeys(parts)))

    def matches(self, graph: Values, value: Any, found: Match) -> Iterator[Match]:
        for polynomial, operands in _readings(graph, value, _DEEPEST_SUM, len(self.parts)):
            distinct = list(dict.fromkeys(operands))
            if len(distinct) != len(self.parts) or len(polynomial) != len(self.polynomial):
                continue
            for order in itertools.permutations(distinct):
                names = {id(v): id(part) for v, part in zip(order, self.parts, strict=True)}
                renamed = {
                    tuple(sorted(map(names.__getitem__, m))): c for m, c in polynomial.items()
                }
                if renamed == self.polynomial:
                    counted = Match(found.named, found.mentions + Counter(operands))
                    yield from _match_all(graph, self.parts, order, counted)


def _readings(
    graph: Values, value: Any, depth: int, most_distinct: int
) -> list[tuple[Polynomial, list[Any]]]:
    """Each way to read `value` as a polynomial, with its operands as often as they are spelt."""
    readings = [(polynomials.unknown(id(value)), [value])]
    maker = graph.maker(value) if depth else None
    if maker is None or (combine := graph.arithmetic(maker)) is None:
        return readings
    choices = [_readings(graph, read, depth - 1, most_distinct) for read in maker.reads]
    for chosen in itertools.product(*choices):
        operands = [operand for _, spelt in chosen for operand in spelt]
        if len(operands) <= _MOST_OPERANDS and len(set(operands)) <= most_distinct:
            readings.append((combine(*(polynomial for polynomial, _ in chosen)), operands))
    return readings
