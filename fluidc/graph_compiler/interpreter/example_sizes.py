"""Numbers for a typed graph's named dimensions, since a trace needs an example of each."""

import math
from typing import Any

from fluidc._kernels.sizes import call_size_function
from fluidc.graph_compiler.ir.graph import Value
from fluidc.graph_compiler.ops.values import Shape
from fluidc.runtime.dimensions import Dimensions, Frozen, Size, example_of, frozen
from fluidc.runtime.polynomials import unknown

# Where nothing is fed. What is traced with it holds for other sizes too.
_WITHOUT_A_FEED = 16


class ExampleSizes:
    def __init__(self) -> None:
        self._seen: dict[Frozen, int] = {}

    def note(self, value: Value, array: Any) -> None:
        """Its dimensions take the sizes of `array`, unless they have some already."""
        if value.shape is not None and getattr(array, "ndim", None) == len(value.shape):
            for size, found in zip(value.shape, array.shape, strict=True):
                if isinstance(size, Size):
                    self._seen.setdefault(frozen(size), example_of(found))

    def shape_of(self, value: Value) -> Shape:
        numbers = map(self._number, value.shape or ())
        return tuple(number if number >= 0 else self._usual() for number in numbers)

    def _number(self, size: Any) -> int:
        if not isinstance(size, Size):
            return size
        if frozen(size) in self._seen:
            return self._seen[frozen(size)]
        total = 0
        for symbols, factor in size.polynomial.items():
            total += int(factor) * math.prod(self._of_symbol(s, size.dimensions) for s in symbols)
        return total

    def _of_symbol(self, symbol: int, dimensions: Dimensions) -> int:
        key, definition = (
            frozen(Size(unknown(symbol), dimensions)),
            dimensions.symbols[symbol].definition,
        )
        if key not in self._seen and definition is not None:
            function, arguments = definition
            self._seen[key] = call_size_function(function, *map(self._number, arguments))
        return self._seen.get(key, self._usual())

    def _usual(self) -> int:
        """For a dimension that no array has shown: the first that one has, mostly the batch."""
        return next(iter(self._seen.values()), _WITHOUT_A_FEED)
