"""The builder that converters call. It remembers what made each value, so that they can see
through a transpose or fold a factor into a weight.

Pointwise work is done before a transpose rather than after it. So the transposes around
convolutions cancel, and channels stay last.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fluidc.graph_compiler.dtypes import NUMPY_DTYPES
from fluidc.graph_compiler.ir.builder import Builder
from fluidc.graph_compiler.ir.graph import Value
from fluidc.onnx.importing.model import Array, Node
from fluidc.runtime.dimensions import Frozen, Shape, is_static
from fluidc.runtime.size_tensors import MOST_ELEMENTS

# A value of the graph that is being built.
Tensor = Any
_POINTWISE = frozenset(
    """abs acos asin atan cast ceil clip cos elu equal erf exp floor gelu greater_equal greater_than
    hard_shrink hard_sigmoid hard_swish leaky_relu less_equal less_than log log1p logical_and
    logical_not logical_or logical_xor mish not_equal reciprocal relu round rsqrt scale select selu
    sigmoid sign sin softplus softshrink softsign sqrt square stanh swish tanh thresholded_relu
    elementwise_add elementwise_div elementwise_floordiv elementwise_max elementwise_min
    elementwise_mod elementwise_mul elementwise_pow elementwise_sub""".split()  # noqa: SIM905
)


class NotKnown(Exception):
    """The structure of the graph depends on something. The values of `inputs` may settle it."""

    def __init__(self, what: str, inputs: frozenset[str] | None = None) -> None:
        super().__init__(what)
        # None if it is not known which of the small ones would help.
        self.inputs = inputs


class Made(NamedTuple):
    type: str = ""
    arguments: tuple[Any, ...] = ()
    attrs: Any = None


def shape_of(x: Tensor) -> Shape:
    if x.shape is None:
        raise NotKnown("the rank of a tensor")
    return x.shape


def rank(x: Tensor) -> int:
    return len(shape_of(x))


def dtype_of(x: Tensor) -> np.dtype[Any]:
    return NUMPY_DTYPES[x.dtype]


def is_single(x: Tensor) -> bool:
    return all(is_static(size) and size == 1 for size in shape_of(x))


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


class Build(Builder):
    def __init__(self, opset: int, follows_inputs: bool) -> None:
        """With `follows_inputs`, branches are decided by the values of small integer inputs."""
        super().__init__()
        self.opset, self._follows_inputs = opset, follows_inputs
        # The node that is being converted, and the `Scope` that it is in.
        self.node: Node
        self.scope: Any = None
        self.converted_nodes = 0
        # How many of the model's nodes read a value. Only speed depends on it.
        self.reads: Counter[Value] = Counter()
        # For a named dimension, the tensor that reads it from an input.
        self.size_tensors: dict[Frozen, Tensor] = {}
        # See `layers.py`.
        self.layers: dict[Value, Any] = {}
        # For integers that were computed as floats, those floats.
        self.floats: dict[Value, Tensor] = {}
        self.weights: dict[int, Tensor] = {}
        self._made: dict[Value, Made] = {}

    def __call__(self, type: str, *arguments: Any, **attrs: Any) -> Any:
        order = self._common_order(arguments) if type in _POINTWISE else None
        if order is not None:
            moved = [self._before_transpose(x, order) for x in arguments]
            return self.transposed(self._recorded(type, *moved, **attrs), order)
        return self._recorded(type, *arguments, **attrs)

    def _recorded(self, type: str, *arguments: Any, **attrs: Any) -> Any:
        result = super().__call__(type, *arguments, **attrs)
        for value in result if isinstance(result, list | tuple) else [result]:
            self._made[value] = Made(type, arguments, attrs)
        return result

    def made(self, x: Tensor) -> Made:
        return self._made.get(x, Made())

    def forget(self) -> None:
        """The graph's values keep their builder, which must not keep what was folded away."""
        tables = self.reads, self.size_tensors, self.layers, self.floats, self.weights, self._made
        for table in tables:
            table.clear()
        self.scope = None

    def untransposed(self, x: Tensor) -> tuple[Tensor, list[int]]:
        """What `x` is a transpose of, and the order of the axes."""
        made = self.made(x)
        if made.type == "transpose2":
            return made.arguments[0], made.attrs["axis"]
        return x, list(range(rank(x)))

    def transposed(self, x: Tensor, order: Sequence[int]) -> Tensor:
        if sorted(order) != list(range(rank(x))):
            raise ValueError(f"{list(order)} is no order for the axes of {list(x.shape)}")
        source, earlier = self.untransposed(x)
        order = [earlier[axis] for axis in order]
        return source if order == sorted(order) else self("transpose2", source, axis=order)

    def _common_order(self, operands: Sequence[Tensor]) -> list[int] | None:
        """That of the largest operand, if it is a transpose."""
        if any(x.shape is None for x in operands):
            return None

        def weight(x: Tensor) -> tuple[int, int, bool]:
            count = math.prod(size if is_static(size) else 64 for size in x.shape)
            return rank(x), count, self.made(x).type == "transpose2"

        leader = max(operands, key=weight)
        is_transposed = self.made(leader).type == "transpose2" and leader.constant is None
        return self.made(leader).attrs["axis"] if is_transposed else None

    def _before_transpose(self, x: Tensor, order: list[int]) -> Tensor:
        if rank(x) < len(order):
            if is_single(x):
                return self("reshape2", x, shape=[1]) if rank(x) > 1 else x
            x = self("unsqueeze2", x, axes=[0] * (len(order) - rank(x)))
        return self.transposed(x, inverse(order))

    def contents(self, x: Tensor, what: str) -> Array:
        """Of a tensor that the structure of the graph depends on."""
        if x.constant is None:
            raise NotKnown(what, self._inputs_behind(x))
        return x.constant

    def prefer_contents(self, x: Tensor) -> None:
        """Start again, if the values of a few integer inputs would make `x` a constant."""
        if x.constant is not None or not self._follows_inputs:
            return
        names = self._inputs_behind(x)
        if names and not any(param.is_real for param in self.graph.params if param.name in names):
            raise NotKnown("", names)

    def _inputs_behind(self, x: Tensor) -> frozenset[str]:
        """Empty unless its elements follow from those of small inputs alone."""
        small = {
            param
            for param in self.graph.params
            if is_static(*shape_of(param)) and math.prod(shape_of(param)) <= MOST_ELEMENTS
        }
        seen, pending = {x}, [x]
        while pending:
            value = pending.pop()
            if value in small or value.constant is not None:
                continue
            if value not in self._made or self._made[value].type == "shape":
                return frozenset()
            for argument in self._made[value].arguments:
                for source in argument if isinstance(argument, list) else [argument]:
                    if isinstance(source, Value) and source not in seen:
                        seen.add(source)
                        pending.append(source)
        return frozenset(value.name for value in seen & small)
