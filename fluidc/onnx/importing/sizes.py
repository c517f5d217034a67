"""Sizes as converters handle them: a number if it is known, or else an int64 tensor of one."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from fluidc.graph_compiler.ops.operands import checked_axis
from fluidc.onnx.importing.building import (
    Build,
    NotKnown,
    Tensor,
    dtype_of,
    is_single,
    rank,
    shape_of,
)
from fluidc.runtime.dimensions import Shape, frozen, is_static

Count = Any
# Of a list of sizes, or of tensors. Each entry makes nodes of its own.
MOST_ENTRIES = 20_000
# These repeat or rearrange the elements of their first input.
_MOVES = ("broadcast_to", "expand", "reshape2", "reshape_to", "cast")


def cast(x: Tensor, dtype: Any) -> Tensor:
    if dtype_of(x) == dtype:
        return x
    if np.dtype(dtype).kind == "f":
        x = x.builder.floats.get(x, x)
    return x if dtype_of(x) == dtype else x.builder("cast", x, out_dtype=np.dtype(dtype).name)


def symbol(count: Count) -> Any:
    """It as a number or in named dimensions; None if the graph cannot tell."""
    if isinstance(count, int):
        return count
    return None if count.sizes is None else count.sizes.item()


def settled(count: Count) -> Count:
    known = symbol(count)
    return int(known) if known is not None and is_static(known) else count


def are_equal(a: Any, b: Any) -> bool:
    """Whether two sizes of shapes always are. Either may be None."""
    return a is not None and b is not None and frozen(a) == frozen(b)


def are_alike(a: Shape, b: Sequence[Any]) -> bool:
    return len(a) == len(b) and all(map(are_equal, a, b))


def size(x: Tensor, axis: int) -> Count:
    axis = checked_axis(axis, rank(x))
    build, own = x.builder, x.shape[axis]
    if is_static(own):
        return int(own)
    # Read from an input, it does not keep alive work that is needed only for its shape.
    if x.is_certain and frozen(own) in build.size_tensors:
        return build.size_tensors[frozen(own)]
    return _entry(build("shape", x), axis)


def sizes(x: Tensor) -> list[Count]:
    return [size(x, axis) for axis in range(rank(x))]


def static(count: Count) -> int:
    if not isinstance(count := settled(count), int):
        raise NotKnown("a size")
    return count


def _entry(vector: Tensor, position: int) -> Tensor:
    if not is_single(vector):
        vector = vector.builder("slice", vector, axes=[0], starts=[position], ends=[position + 1])
    return cast(vector, np.int64)


def entries(x: Tensor) -> list[Count]:
    """Those of a vector of integers, or of one integer."""
    if static(product(sizes(x))) > MOST_ENTRIES:
        raise ValueError(f"expected a list of up to {MOST_ENTRIES} sizes, but got {list(x.shape)}")
    if x.constant is not None:
        return [int(number) for number in x.constant.ravel().tolist()]
    if rank(x) != 1:
        x = x.builder("reshape2", x, shape=[-1])
    return [settled(_entry(x, position)) for position in range(static(size(x, 0)))]


def only_entry(x: Tensor) -> Count:
    if not is_single(x):
        raise ValueError(f"expected one integer, but got {list(shape_of(x))}")
    return entries(x)[0]


def integers(x: Tensor | None, default: Any = None, what: str = "a list of axes") -> Any:
    """The numbers in an input that must be known; or else an attribute's."""
    return default if x is None else x.builder.contents(x, what).ravel().tolist()


def axes_of(given: Sequence[int], count: int) -> list[int]:
    axes = [checked_axis(axis, count) for axis in given]
    if len(set(axes)) < len(axes):
        raise ValueError(f"the axes {list(given)} name one twice")
    return axes


def as_tensor(build: Build, count: Count) -> Tensor:
    return build.constant([count], np.int64) if isinstance(count, int) else count


def vector(build: Build, counts: Sequence[Count]) -> Tensor:
    if all(isinstance(count, int) for count in counts):
        return build.constant(counts, np.int64)
    parts = [as_tensor(build, count) for count in counts]
    return parts[0] if len(parts) == 1 else build("concat", parts)


def product(counts: Sequence[Count]) -> Count:
    return settled(functools.reduce(operator.mul, counts)) if counts else 1


def _combined(type: str, function: Any, a: Count, b: Count) -> Count:
    if isinstance(a, int) and isinstance(b, int):
        return function(a, b)
    build = (b if isinstance(a, int) else a).builder
    return settled(build(type, as_tensor(build, a), as_tensor(build, b)))


quotient = functools.partial(_combined, "elementwise_floordiv", operator.floordiv)
least = functools.partial(_combined, "elementwise_min", min)
most = functools.partial(_combined, "elementwise_max", max)


def common_element(x: Tensor) -> Any:
    """The size that all elements of `x` are, if the graph can tell."""
    while x.constant is None and x.sizes is None and x.builder.made(x).type in _MOVES:
        x = x.builder.made(x).arguments[0]
    items = x.sizes if x.constant is None else x.constant
    if items is None or not items.size or dtype_of(x).kind != "i":
        return None
    first, *others = items.ravel().tolist()
    return first if all(are_equal(first, other) for other in others) else None
