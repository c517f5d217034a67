"""Checks on the shapes and dtypes of inputs, sizes that come in tensors, and when a LoD is kept.

A size may be a number, a named dimension, or Fluid's -1 for one that is not known.
"""

import contextlib
from collections.abc import Sequence

from fluidc.graph_compiler.ops.algebra.primitives import Symbolic, Tensor
from fluidc.graph_compiler.ops.named_sizes import named_sizes_of
from fluidc.graph_compiler.ops.operands import check_same_dtype
from fluidc.graph_compiler.ops.values import Array, Lod, Shape, describe
from fluidc.runtime.dimensions import Undecided, is_static

# What a program says of the entries of a tensor of sizes. None stands for one that it leaves open.
Hints = Sequence[int | None]


def if_known() -> contextlib.AbstractContextManager[None]:
    """Around a check on sizes. Where only a run can tell, that run makes the check."""
    return contextlib.suppress(Undecided)


def with_size(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def is_one(size: int) -> bool:
    """Whether it is always 1. Unlike `==`, this assumes nothing and ties no trace to the answer."""
    return is_static(size) and size == 1


def unify(a: int, b: int) -> bool:
    """Whether two sizes that must be equal can be. A graph's named ones then become one."""
    if is_static(a, b):
        return a == b or a < 0 or b < 0
    if any(is_static(size) and size < 0 for size in (a, b)):
        return True
    named = named_sizes_of(a, b)
    return a == b if named is None else named.unify(a, b)


def broadcast_size(a: int, b: int) -> int | None:
    """None if they do not broadcast."""
    if is_one(a) or is_one(b):
        return b if is_one(a) else a
    if named := named_sizes_of(a, b):
        return named.broadcast(named.as_size(a), named.as_size(b))
    if a == b or b == 1:
        return a
    if a == 1 or a < 0:
        return b
    return a if b < 0 else None


def broadcast_shapes(*shapes: Shape) -> Shape:
    """By NumPy's rule."""
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            common = broadcast_size(result[axis], size)
            if common is None:
                raise ValueError(f"the shapes {[list(each) for each in shapes]} do not broadcast")
            result[axis] = common
    return tuple(result)


def shapes_agree(a: Shape, b: Shape) -> bool:
    """Whether two shapes that must be equal can be."""
    return len(a) == len(b) and all(map(unify, a, b))


def check_shape(name: str, shape: Shape, expected: Shape) -> None:
    if not shapes_agree(shape, expected):
        raise ValueError(f"{name} must have the shape {list(expected)}, but has {list(shape)}")


def check_dtypes(first: Array, *others: Array | None) -> None:
    for other in others:
        if other is not None:
            check_same_dtype(first, other)


def check_floats(first: Array, *others: Array | None) -> None:
    if first.dtype.kind != "f":
        raise ValueError(f"expected floating-point numbers, but got {describe(first)}")
    check_dtypes(first, *others)


def integer_in(tensor: Tensor, hint: int | None = None) -> int:
    if isinstance(tensor, Symbolic):
        return tensor.as_sizes([hint])[0]
    if tensor.size != 1 or tensor.dtype.kind not in "iuO":
        raise ValueError(f"expected one integer, but got {describe(tensor)}")
    return tensor.item()


def integers_from(
    tensor: Tensor | None, scalars: Sequence[Tensor], attribute: Sequence[int], hints: Hints = ()
) -> Sequence[int]:
    """A list that Fluid gives as one tensor, or else a tensor per entry, or else an attribute."""
    if isinstance(tensor, Symbolic):
        return tensor.as_sizes(hints)
    if tensor is not None:
        if tensor.dtype.kind not in "iuO":
            raise ValueError(f"expected integers, but got {describe(tensor)}")
        return tensor.ravel().tolist()
    if not scalars:
        return attribute
    if len(hints) != len(scalars):
        hints = [None] * len(scalars)
    return list(map(integer_in, scalars, hints))


def hints_in(attribute: Sequence[int], stand_in: int = -1) -> Hints:
    """Beside a list with tensors in it, Fluid has an attribute with `stand_in` for each of them."""
    return [None if entry == stand_in else entry for entry in attribute]


def lod_if_same_rows(out: Array, x: Array, x_lod: Lod) -> Lod:
    return x_lod if x_lod and out.shape[:1] == x.shape[:1] else ()
