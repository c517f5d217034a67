"""Reading columns of a step's value as a sum of products with constant weights, however spelt."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fluidc.graph_compiler.ir.graph import Node, Value
from fluidc.graph_compiler.ir.patterns import Values
from fluidc.graph_compiler.ops.values import Array

# The array of a value that is the same in every run; None for any other.
Constants = Callable[[Value], Array | None]


class Affine(NamedTuple):
    """The sum of `value @ weight` over `weights`, and `bias`."""

    weights: dict[Value, Array]
    bias: Array

    def plus(self, other: Affine) -> Affine:
        weights = dict(self.weights)
        for value, weight in other.weights.items():
            weights[value] = weights[value] + weight if value in weights else weight
        return Affine(weights, self.bias + other.bias)

    def times(self, factor: float) -> Affine:
        return Affine({x: w * factor for x, w in self.weights.items()}, self.bias * factor)


def width_of(value: Value) -> int:
    """-1 unless it is a matrix whose columns are known."""
    return value.static_shape[1] if len(value.static_shape) == 2 else -1


def _along_columns(node: Node) -> bool:
    return node.attrs["axis"] in (1, -1) and all(width_of(x) > 0 for x in node.reads + node.writes)


class Columns(NamedTuple):
    step: Values
    constant: Constants

    def source(self, value: Value, start: int = 0) -> tuple[Value, int]:
        """The value that this one is cut from, and where its column `start` lies there."""
        node = self.step.maker(value)
        if node and node.type == "split" and _along_columns(node):
            earlier = node.writes[: node.writes.index(value)]
            return self.source(node.input(), start + sum(map(width_of, earlier)))
        if (
            node
            and node.type == "slice"
            and len(node.reads) == 1
            and not node.attrs["decrease_axis"]
        ):
            whole = node.input("Input")
            if list(node.attrs["axes"]) in ([1], [-1]) and width_of(whole) > 0:
                first = slice(node.attrs["starts"][0], None).indices(width_of(whole))[0]
                return self.source(whole, start + first)
        return value, start

    def affine(self, value: Value, start: int, size: int) -> Affine:
        """`size` columns from `start`. What is not linear is a term, with a weight of ones."""
        value, start = self.source(value, start)
        node, zeros = self.step.maker(value), np.zeros(size, np.float32)
        if node and (terms := self._terms(node, start, size)) is not None:
            total = Affine({}, zeros)
            for term in terms:
                total = total.plus(term)
            return total
        return Affine({value: np.eye(width_of(value), size, -start, np.float32)}, zeros)

    def _terms(self, node: Node, start: int, size: int) -> list[Affine] | None:
        attrs, width, columns = node.attrs, width_of(node.writes[0]), slice(start, start + size)

        def addend(value: Value) -> Affine | None:
            array = self.constant(value)
            if array is None:
                return self.affine(value, start, size) if width_of(value) == width else None
            is_row = array.shape in ((width,), (1, width)) and attrs.get("axis") != 0
            if not is_row and array.size != 1:
                return None
            return Affine({}, np.broadcast_to(array.ravel(), width)[columns])

        if node.type in ("elementwise_add", "sum"):
            terms = [term for value in node.reads if (term := addend(value)) is not None]
            return terms if len(terms) == len(node.reads) else None
        if node.type == "scale" and len(node.reads) == 1:
            shift = attrs["bias"] * (1 if attrs["bias_after_scale"] else attrs["scale"])
            scaled = self.affine(node.input(), start, size).times(attrs["scale"])
            return [scaled, Affine({}, np.full(size, shift, np.float32))]
        if node.type not in ("mul", "matmul") or attrs.get("transpose_x"):
            return None
        weight = self.constant(node.input("Y"))
        if weight is None or weight.ndim != 2 or width_of(node.input()) < 0:
            return None
        weight = (weight.T if attrs.get("transpose_y") else weight)[:, columns]
        parts = self._parts(node.input())
        blocks = np.split(weight * attrs.get("alpha", 1), np.cumsum([*map(width_of, parts)])[:-1])
        zeros = np.zeros(size, np.float32)
        return [Affine({part: block}, zeros) for part, block in zip(parts, blocks, strict=True)]

    def _parts(self, value: Value) -> list[Value]:
        node = self.step.maker(value)
        if node and node.type == "concat" and _along_columns(node):
            return [part for joined in node.reads for part in self._parts(joined)]
        return [value]
