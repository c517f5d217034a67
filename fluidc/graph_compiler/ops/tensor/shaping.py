"""Operators that give the same elements another shape, and those that read a shape."""

import math
from collections.abc import Sequence

import numpy as np

from fluidc.errors import NoCompiledForm
from fluidc.graph_compiler.ops.algebra import moves
from fluidc.graph_compiler.ops.algebra.primitives import Tensor
from fluidc.graph_compiler.ops.algebra.rearrangements import rearrangement
from fluidc.graph_compiler.ops.algebra.terms import Term
from fluidc.graph_compiler.ops.axis_rules import AxesRule
from fluidc.graph_compiler.ops.operands import checked_axis
from fluidc.graph_compiler.ops.registry import Spec, operator
from fluidc.graph_compiler.ops.sizes import (
    hints_in,
    if_known,
    integers_from,
    lod_if_same_rows,
    unify,
)
from fluidc.graph_compiler.ops.values import Array, Lod, Shape
from fluidc.runtime import arrays
from fluidc.runtime.dimensions import has_batch, is_static


def at_least_a_vector(x: Tensor) -> Tensor:
    """Fluid has no tensors of rank 0."""
    return x if x.ndim else moves.insert_axis(x, 0)


def reshaped(shape: Shape, target: Sequence[int]) -> Shape:
    """`target`, where 0 copies a size and -1 takes the rest."""
    with if_known():
        if not target or target.count(-1) > 1 or any(size < -1 for size in target):
            raise ValueError(f"a shape needs sizes, of which one may be -1, but is {list(target)}")
    copied = [axis for axis, size in enumerate(target) if size == 0]
    if copied and copied[-1] >= len(shape):
        raise ValueError(f"a 0 in {list(target)} copies a size that {list(shape)} does not have")
    sizes = [shape[axis] if axis in copied else size for axis, size in enumerate(target)]
    if -1 in target:
        # Copied sizes cancel, so an empty batch leaves the rest to the other axes.
        rest = math.prod(size for axis, size in enumerate(shape) if axis not in copied)
        given = -math.prod(size for axis, size in enumerate(target) if axis not in copied)
        sizes[target.index(-1)] = rest // given
    total = math.prod(shape)
    if not unify(math.prod(sizes), total):
        raise ValueError(f"cannot reshape {list(shape)}, {total} elements, to {list(target)}")
    return tuple(sizes)


def _reshaped_lod(out: Array, x: Array, x_lod: Lod, shape_tensor: list[Array]) -> Lod:
    return () if shape_tensor else lod_if_same_rows(out, x, x_lod)


@rearrangement(
    "reshape2",
    "X Shape#? ShapeTensor#*?",
    lod=_reshaped_lod,
    undecided=lambda x: Spec((), lod_level=x.lod_level),
    spare="XShape",
    reshapes=True,
)
def reshape(
    x: Tensor, shape_: Tensor | None, shape_tensor: list[Tensor], *, shape: Sequence[int] = ()
) -> Tensor:
    target = integers_from(None if shape_tensor else shape_, shape_tensor, shape, hints_in(shape))
    return moves.reshape(x, reshaped(x.shape, target))


@reshape.row_rule(any_dtype=True)
def reshape_rows(x: Term, shape_: Tensor, shape_tensor: list[Tensor], *, shape: Shape) -> Term:
    target = list(integers_from(None if shape_tensor else shape_, shape_tensor, shape))
    # A program with a fixed batch size may spell it out, or a multiple of it.
    if x.has_rows and target and target[0] > 0 and not has_batch(target[0]):
        present = x.region.actual(x.region.batch[0])
        if target[0] % present == 0:
            target[0] = target[0] // present * x.region.batch[0]
    return x.reshape(reshaped(x.shape, target))


@rearrangement("squeeze2", lod=lod_if_same_rows, spare="XShape", reshapes=True)
def squeeze(x: Tensor, *, axes: Sequence[int] = ()) -> Tensor:
    """Without `axes`, every size of 1 goes."""
    if axes:
        dropped = sorted({checked_axis(axis, x.ndim) for axis in axes})
    else:
        dropped = [axis for axis, size in enumerate(x.shape) if size == 1]
    return at_least_a_vector(moves.drop_axes(x, dropped))


def _unless_sizes_decide(rule: AxesRule | None) -> AxesRule:
    """Without `axes`, a size of -1 may turn out to be 1, and go too."""
    return lambda use: rule(use) if rule and use.attrs["axes"] else ()


squeeze.axes = _unless_sizes_decide(squeeze.axes)


@squeeze.row_rule(any_dtype=True)
def squeeze_rows(x: Term, *, axes: Sequence[int]) -> Term:
    if not axes and any(size != 1 and x.region.actual(size) == 1 for size in x.shape):
        raise NoCompiledForm("it drops the batch axis")
    assert squeeze.formula is not None
    return squeeze.formula(x, axes=axes)


def unsqueezed(shape: Shape, axes: Sequence[int]) -> Shape:
    """`shape` with a 1 inserted at each of `axes` in turn."""
    sizes = list(shape)
    for axis in axes:
        sizes.insert(checked_axis(axis, len(sizes) + 1), 1)
    return tuple(sizes)


def _unsqueezed_lod(out: Array, x: Array, x_lod: Lod, *, axes: Sequence[int]) -> Lod:
    return lod_if_same_rows(out, x, x_lod) if axes else ()


def _with_more_axes(x: Spec, axes_tensor: Spec | None, axes_tensor_list: list[Spec]) -> Spec:
    added = len(axes_tensor_list) if axes_tensor is None else axes_tensor.shape[0]
    if not is_static(added) or added < 1:
        raise ValueError("the number of axes to insert must be known, and at least 1")
    return Spec((-1,) * (len(x.shape) + added))


@rearrangement(
    "unsqueeze2",
    "X AxesTensor#? AxesTensorList#*?",
    lod=_unsqueezed_lod,
    undecided=_with_more_axes,
    spare="XShape",
    reshapes=True,
)
def unsqueeze(
    x: Tensor,
    axes_tensor: Tensor | None,
    axes_tensor_list: list[Tensor],
    *,
    axes: Sequence[int] = (),
) -> Tensor:
    if not (axes := axes or integers_from(axes_tensor, axes_tensor_list, ())):
        raise ValueError("the number of axes to insert must be known, and at least 1")
    for axis in axes:
        x = moves.insert_axis(x, checked_axis(axis, x.ndim + 1))
    return x


def flattened(shape: Shape, axis: int) -> Shape:
    """The matrix whose rows are the axes before `axis`."""
    if not 0 <= axis <= len(shape):
        raise ValueError(f"the axis must be in [0, {len(shape)}], but is {axis}")
    return math.prod(shape[:axis]), math.prod(shape[axis:])


@rearrangement("flatten2", lod=lod_if_same_rows, spare="XShape", reshapes=True)
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return moves.reshape(x, flattened(x.shape, axis))


@rearrangement("transpose2", spare="XShape")
def transpose(x: Tensor, *, axis: Sequence[int]) -> Tensor:
    order = [checked_axis(each, x.ndim) for each in axis]
    if sorted(order) != list(range(x.ndim)):
        raise ValueError(f"perm must name each of the {x.ndim} axes once, but is {list(axis)}")
    return moves.transpose(x, order)


for _current in (reshape, squeeze, unsqueeze, flatten, transpose):
    _current.also_named(_current.type.removesuffix("2"))


@rearrangement("reshape_to", "X Sizes#*?", internal=True)
def reshape_to(x: Tensor, sizes: list[Tensor]) -> Tensor:
    """As NumPy's: one size may be -1, a 0 is a size, and no sizes give rank 0."""
    shape = list(integers_from(None, sizes, ()))
    if -1 in shape:
        shape[shape.index(-1)] = math.prod(x.shape) // -math.prod(shape)
    return moves.reshape(x, tuple(shape))


@rearrangement("drop_axes", internal=True)
def drop_axes(x: Tensor, *, axes: Sequence[int]) -> Tensor:
    """As `squeeze2`, down to rank 0."""
    return moves.drop_axes(x, sorted({checked_axis(axis, x.ndim) for axis in axes}))


def _shape_spec(input: Spec) -> Spec:
    return Spec((len(input.shape),), "int32")


@operator("shape", "Input", infer=_shape_spec, native=True, reads_only_shapes=True)
def sizes_of(input: Array) -> Array:
    return arrays.size_tensor(input.shape, np.int32)


@operator("size", "Input", infer=lambda: Spec((1,), "int64"), native=True, reads_only_shapes=True)
def element_count(input: Array) -> Array:
    return arrays.size_tensor([input.size])
