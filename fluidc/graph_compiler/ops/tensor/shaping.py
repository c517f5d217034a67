"""Operators that give the same elements another shape, and those that read a shape."""

import math
from collections.abc import Sequence

import numpy as np

from fluidc.errors import NoCompiledForm
from fluidc.graph_compiler.ops.algebra.terms import Term
from fluidc.graph_compiler.ops.operands import checked_axis
from fluidc.graph_compiler.ops.registry import Spec, operator
from fluidc.graph_compiler.ops.sizes import integers_from, lod_if_same_rows, spec_if_same_rows
from fluidc.graph_compiler.ops.values import Array, Lod, Shape
from fluidc.runtime import arrays


def _with_copied_sizes(shape: Shape, target: Sequence[int]) -> list[int]:
    if 0 in target[len(shape) :]:
        raise ValueError(f"a 0 in {list(target)} copies a size that {list(shape)} does not have")
    return [size or shape[axis] for axis, size in enumerate(target)]


def reshaped(shape: Shape, target: Sequence[int]) -> Shape:
    """`target`, where 0 copies a size and -1 takes the rest; -1 stays if `shape` has unknowns."""
    if not target or any(size < -1 for size in target) or target.count(-1) > 1:
        raise ValueError(f"a shape needs sizes, of which one may be -1, but is {list(target)}")
    sizes = _with_copied_sizes(shape, target) if 0 in target else list(target)
    if -1 in shape:
        return tuple(sizes)
    total = math.prod(shape)
    if -1 in sizes:
        # Copied sizes cancel, so an empty batch leaves the rest to the other axes.
        rest = math.prod(
            size for axis, size in enumerate(shape) if 0 not in target[axis : axis + 1]
        )
        sizes[sizes.index(-1)] = rest // -math.prod(filter(None, target))
    if math.prod(sizes) != total:
        raise ValueError(f"cannot reshape {list(shape)}, {total} elements, to {list(target)}")
    return tuple(sizes)


def squeezed(shape: Shape, axes: Sequence[int]) -> Shape:
    """`shape` without `axes`, or without every size of 1 if there are none; never empty."""
    if not axes:
        return tuple(size for size in shape if size != 1) or (1,)
    dropped = [checked_axis(axis, len(shape)) for axis in axes]
    for axis in dropped:
        if shape[axis] not in (1, -1):
            raise ValueError(f"cannot squeeze axis {axis} of {list(shape)}: its size is not 1")
    return tuple([size for axis, size in enumerate(shape) if axis not in dropped]) or (1,)


def unsqueezed(shape: Shape, axes: Sequence[int]) -> Shape:
    """`shape` with a 1 inserted at each of `axes` in turn."""
    sizes = list(shape)
    for axis in axes:
        sizes.insert(checked_axis(axis, len(sizes) + 1), 1)
    return tuple(sizes)


def split_sizes(total: int, num: int, sections: Sequence[int]) -> list[int]:
    """`num` equal parts of `total`, or else `sections`, where one -1 takes the rest."""
    if num > 0:
        if total > 0 and total % num:
            raise ValueError(f"cannot split a size of {total} into {num} equal parts")
        return [total // num] * num
    sizes = list(sections)
    if not sizes or any(size < -1 for size in sizes) or sizes.count(-1) > 1:
        raise ValueError(f"sections must be sizes, of which one may be -1, but are {sizes}")
    if total < 0:
        return sizes
    if -1 in sizes:
        sizes[sizes.index(-1)] = max(total - sum(sizes) - 1, 0)
    if sum(sizes) != total:
        raise ValueError(f"cannot split a size of {total} into the sections {list(sections)}")
    return sizes


def _viewed(x: Array, x_lod: Lod, shape: Shape) -> tuple[Array, Lod]:
    out = arrays.reshaped(x, shape)
    return out, lod_if_same_rows(out, x, x_lod)


def _reshape_spec(
    x: Spec, shape_: Spec | None, shape_tensor: list[Spec], *, shape: Sequence[int]
) -> Spec:
    if shape_tensor:
        return Spec(tuple(_with_copied_sizes(x.shape, shape)))
    if shape_ is not None and not shape:
        return Spec((-1,) * math.prod(shape_.shape), lod_level=x.lod_level)
    return spec_if_same_rows(reshaped(x.shape, shape), x)


@operator(
    "reshape2",
    "X Shape? ShapeTensor*?",
    "Out Out.lod",
    infer=_reshape_spec,
    spare="XShape",
    native=True,
)
def reshape(
    x: Array,
    x_lod: Lod,
    shape_: Array | None,
    shape_tensor: list[Array],
    *,
    shape: Sequence[int] = (),
) -> tuple[Array, Lod]:
    if shape_tensor:
        return x.reshape(reshaped(x.shape, integers_from(None, shape_tensor, ()))), ()
    return _viewed(x, x_lod, reshaped(x.shape, integers_from(shape_, (), shape)))


def _squeeze_spec(x: Spec, *, axes: Sequence[int]) -> Spec:
    # Only the fed size has to be 1, since `layers.data` does not hold a feed to its declaration.
    named = [checked_axis(axis, len(x.shape)) for axis in axes]
    shape = tuple(-1 if axis in named else size for axis, size in enumerate(x.shape))
    return spec_if_same_rows(squeezed(shape, axes), x)


@operator("squeeze2", "X", "Out Out.lod", infer=_squeeze_spec, spare="XShape", native=True)
def squeeze(x: Array, x_lod: Lod, *, axes: Sequence[int] = ()) -> tuple[Array, Lod]:
    return _viewed(x, x_lod, squeezed(x.shape, axes))


def _unsqueeze_spec(
    x: Spec, axes_tensor: Spec | None, axes_tensor_list: list[Spec], *, axes: Sequence[int]
) -> Spec:
    if axes:
        return spec_if_same_rows(unsqueezed(x.shape, axes), x)
    added = len(axes_tensor_list) if axes_tensor is None else axes_tensor.shape[0]
    if added < 1:
        raise ValueError("the number of axes to insert must be known, and at least 1")
    return Spec((-1,) * (len(x.shape) + added))


@operator(
    "unsqueeze2",
    "X AxesTensor? AxesTensorList*?",
    "Out Out.lod",
    infer=_unsqueeze_spec,
    spare="XShape",
    native=True,
)
def unsqueeze(
    x: Array,
    x_lod: Lod,
    axes_tensor: Array | None,
    axes_tensor_list: list[Array],
    *,
    axes: Sequence[int] = (),
) -> tuple[Array, Lod]:
    if axes:
        return _viewed(x, x_lod, unsqueezed(x.shape, axes))
    return x.reshape(unsqueezed(x.shape, integers_from(axes_tensor, axes_tensor_list, ()))), ()


def flattened(shape: Shape, axis: int) -> Shape:
    """The matrix whose rows are the axes before `axis`."""
    if not 0 <= axis <= len(shape):
        raise ValueError(f"the axis must be in [0, {len(shape)}], but is {axis}")
    return tuple(-1 if -1 in part else math.prod(part) for part in (shape[:axis], shape[axis:]))


def _flatten_spec(x: Spec, *, axis: int) -> Spec:
    return spec_if_same_rows(flattened(x.shape, axis), x)


@operator("flatten2", "X", "Out Out.lod", infer=_flatten_spec, spare="XShape", native=True)
def flatten(x: Array, x_lod: Lod, *, axis: int = 1) -> tuple[Array, Lod]:
    return _viewed(x, x_lod, flattened(x.shape, axis))


@reshape.gradient("X")
@squeeze.gradient("X")
@unsqueeze.gradient("X")
@flatten.gradient("X")
def reshape_grad(x_shape: Shape, d_out: Array) -> Array:
    return arrays.reshaped(d_out, x_shape)


@reshape.row_rule(any_dtype=True)
def reshape_rows(x: Term, *, shape: Sequence[int]) -> Term:
    target = list(shape)
    # A program with a fixed batch size may spell it out, or a multiple of it.
    if x.has_rows and target and target[0] > 0:
        present = x.region.actual(x.region.batch[0])
        if target[0] % present == 0:
            target[0] = target[0] // present * x.region.batch[0]
    return x.reshape(reshaped(x.shape, target))


@squeeze.row_rule(any_dtype=True)
def squeeze_rows(x: Term, *, axes: Sequence[int]) -> Term:
    if not axes and any(size != 1 and x.region.actual(size) == 1 for size in x.shape):
        raise NoCompiledForm("it drops the batch axis")
    return x.reshape(squeezed(x.shape, axes))


@unsqueeze.row_rule(any_dtype=True)
def unsqueeze_rows(x: Term, *, axes: Sequence[int]) -> Term:
    return x.reshape(unsqueezed(x.shape, axes))


@flatten.row_rule(any_dtype=True)
def flatten_rows(x: Term, *, axis: int) -> Term:
    return x.reshape(flattened(x.shape, axis))


def _transpose_spec(x: Spec, *, axis: Sequence[int]) -> Spec:
    rank = len(x.shape)
    if sorted(checked_axis(a, rank) for a in axis) != list(range(rank)):
        raise ValueError(f"perm must name each of the {rank} axes once, but is {list(axis)}")
    return Spec(tuple(x.shape[a] for a in axis))


@operator("transpose2", infer=_transpose_spec, spare="XShape", native=True)
def transpose(x: Array, *, axis: Sequence[int]) -> Array:
    return x.transpose(axis)


@transpose.gradient("X")
def transpose_grad(d_out: Array, *, axis: Sequence[int]) -> Array:
    rank = len(axis)
    return d_out.transpose(sorted(range(rank), key=lambda position: axis[position] % rank))


@transpose.row_rule(any_dtype=True)
def transpose_rows(x: Term, *, axis: Sequence[int]) -> Term:
    _transpose_spec(Spec(x.shape), axis=axis)
    return x.transpose(axis)


for _current in (reshape, squeeze, unsqueeze, flatten, transpose):
    _current.also_named(_current.type.removesuffix("2"))


@operator("shape", "Input", infer=lambda input: Spec((len(input.shape),), "int32"), native=True)
def sizes_of(input: Array) -> Array:
    return arrays.size_tensor(input.shape, np.int32)


@operator("size", "Input", infer=lambda: Spec((1,), "int64"), native=True)
def element_count(input: Array) -> Array:
    return arrays.size_tensor([input.size])
