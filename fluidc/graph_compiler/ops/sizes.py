"""Checks on the shapes and dtypes of inputs, sizes that come in tensors, and when a LoD is kept."""

from collections.abc import Sequence

from fluidc.graph_compiler.ops.operands import check_same_dtype
from fluidc.graph_compiler.ops.registry import Spec
from fluidc.graph_compiler.ops.values import Array, Lod, Shape, describe


def with_size(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def shapes_agree(a: Shape, b: Shape) -> bool:
    """Whether two shapes can be equal once their unknown sizes are known."""
    return len(a) == len(b) and all(p == q or p < 0 or q < 0 for p, q in zip(a, b, strict=True))


def check_shape(name: str, shape: Shape, expected: Shape) -> None:
    if shape != expected and not shapes_agree(shape, expected):
        raise ValueError(f"{name} must have the shape {list(expected)}, but has {list(shape)}")


def check_dtypes(first: Array, *others: Array | None) -> None:
    for other in others:
        if other is not None:
            check_same_dtype(first, other)


def check_floats(first: Array, *others: Array | None) -> None:
    if first.dtype.kind != "f":
        raise ValueError(f"expected floating-point numbers, but got {describe(first)}")
    check_dtypes(first, *others)


def integer_in(tensor: Array) -> int:
    if tensor.size != 1 or tensor.dtype.kind not in "iu":
        raise ValueError(f"expected one integer, but got {describe(tensor)}")
    return tensor.item()


def integers_from(
    tensor: Array | None, scalars: Sequence[Array], attribute: Sequence[int]
) -> Sequence[int]:
    """A list that Fluid gives as one tensor, or else a tensor per entry, or else an attribute."""
    if tensor is None:
        return [integer_in(scalar) for scalar in scalars] if scalars else attribute
    if tensor.dtype.kind not in "iu":
        raise ValueError(f"expected integers, but got {describe(tensor)}")
    return tensor.ravel().tolist()


def lod_if_same_rows(out: Array, x: Array, x_lod: Lod) -> Lod:
    return x_lod if x_lod and out.shape[0] == x.shape[0] else ()


def spec_if_same_rows(shape: Shape, x: Spec) -> Spec:
    """The declared counterpart of `lod_if_same_rows`."""
    return Spec(shape, lod_level=x.lod_level if shape[:1] == x.shape[:1] else 0)
