"""Named dimensions in an export: each stands for a size that the ONNX graph can read."""

from __future__ import annotations

import functools
from collections.abc import Callable
from functools import partial
from typing import Any

from fluidc.graph_compiler.ops.named_sizes import NamedSizes
from fluidc.onnx.exporting.nodes import Builder
from fluidc.onnx.exporting.tensors import require
from fluidc.runtime.dimensions import frozen, is_static, polynomial_of

# A number, or the name of an int64 tensor of shape [1].
Integer = int | str


class ReadableSizes(NamedSizes):
    def __init__(self, g: Builder) -> None:
        super().__init__()
        self._g, self._learns = g, False
        self._readers: dict[int, Callable[[], str]] = {}
        # Those of all sequences. ONNX has `[batch, time]` in their place.
        self.rows = self.named("rows")
        # Pairs that a formula needs to be equal, which only a run can check.
        self.required: list[tuple[int, int]] = []

    def bind(self, size: int, read: Callable[[], str]) -> None:
        """If it is a symbol that cannot be read yet, `read` appends the nodes that do so."""
        if not is_static(size) and frozen(size) != frozen(self.rows):
            (names, factor), *others = polynomial_of(size).items()
            if len(names) == factor == 1 and not others:
                self._readers.setdefault(names[0], read)

    def unify(self, a: int, b: int) -> bool:
        if frozen(a - b) and super().unify(a, b):
            self.required.append((a, b))
            return True
        return not frozen(a - b)

    def integer(self, size: int) -> Integer:
        return size if is_static(size) else self.tensor(size)

    def tensor(self, size: Any) -> str:
        g, terms = self._g, []
        for names, factor in polynomial_of(size).items():
            factors = list(map(self._symbol, names))
            if factor != 1 or not names:
                factors.append(g.constant([factor]))
            terms.append(functools.reduce(partial(g, "Mul"), factors))
        return functools.reduce(partial(g, "Add"), terms) if terms else g.constant([0])

    def _symbol(self, number: int) -> str:
        g, definition = self._g, self.symbols[number].definition
        if definition is None:
            require(number in self._readers, "it works along the rows of sequences")
            return self._readers[number]()
        function, arguments = definition
        a, b = map(self.tensor, arguments)
        if function == "quotient":
            # Div rounds toward zero, and Mod takes the divisor's sign.
            return g("Div", g("Sub", a, g("Mod", a, b)), b)
        return g({"smaller": "Min", "larger": "Max"}[function], a, b)
