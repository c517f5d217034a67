"""Joining tensors along an axis, and taking them apart."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fluidc.graph_compiler.ops.algebra.terms import Term, concatenate
from fluidc.graph_compiler.ops.operands import checked_axis
from fluidc.graph_compiler.ops.registry import Spec, operator
from fluidc.graph_compiler.ops.sizes import (
    check_dtypes,
    check_shape,
    integer_in,
    integers_from,
    lod_if_same_rows,
    with_size,
)
from fluidc.graph_compiler.ops.tensor.shaping import split_sizes, unsqueezed
from fluidc.graph_compiler.ops.values import Array, Lod, Shape, offsets_of
from fluidc.runtime import arrays


def _chosen_axis(axis_tensor: Array | None, axis: int, rank: int) -> int:
    return checked_axis(axis if axis_tensor is None else integer_in(axis_tensor), rank)


def _pieces(x: Array, axis: int, sizes: list[int]) -> list[Array]:
    start, pieces = 0, []
    for size in sizes:
        pieces.append(arrays.narrowed(x, axis, start, size))
        start += size
    return pieces


def _with_zeros(gradients: list[Array | None], shapes: list[Shape]) -> list[Array]:
    dtype = next(gradient.dtype for gradient in gradients if gradient is not None)
    return [
        arrays.zeros(s, dtype) if g is None else g for g, s in zip(gradients, shapes, strict=True)
    ]


def _chained(lods: list[Lod]) -> Lod:
    """The sequences of each tensor in turn; none unless every tensor has some."""
    if not all(lods):
        return ()
    if any(len(lod) != len(lods[0]) for lod in lods):
        raise ValueError(f"the numbers of LoD levels differ: {[len(lod) for lod in lods]}")
    return tuple(
        offsets_of(np.concatenate([np.diff(offsets) for offsets in level]))
        for level in zip(*lods, strict=True)
    )


def _concat_spec(x: list[Spec], axis_tensor: Spec | None, *, axis: int) -> Spec:
    first = x[0]
    if axis_tensor is not None:
        return Spec((-1,) * len(first.shape), lod_level=first.lod_level)
    axis = checked_axis(axis, len(first.shape))
    for other in x[1:]:
        check_shape("every input", other.shape, with_size(first.shape, axis, -1))
    sizes = [part.shape[axis] for part in x]
    shape = with_size(first.shape, axis, -1 if -1 in sizes else sum(sizes))
    return Spec(shape, lod_level=first.lod_level)


@operator("concat", "X* AxisTensor?", "Out Out.lod", infer=_concat_spec, native=True)
def concat(
    x: list[Array], x_lod: list[Lod], axis_tensor: Array | None, *, axis: int = 0
) -> tuple[Array, Lod]:
    check_dtypes(*x)
    axis = _chosen_axis(axis_tensor, axis, x[0].ndim)
    return arrays.concatenate(x, axis), x_lod[0] if axis else _chained(x_lod)


@concat.gradient("X")
def concat_grad(
    x_shape: list[Shape], axis_tensor: Array | None, d_out: Array, *, axis: int
) -> list[Array]:
    axis = _chosen_axis(axis_tensor, axis, d_out.ndim)
    return _pieces(d_out, axis, [shape[axis] for shape in x_shape])


@concat.row_rule(any_dtype=True)
def concat_rows(x: list[Term], *, axis: int) -> Term:
    return concatenate(x, checked_axis(axis, x[0].ndim))


def _split_specs(
    x: Spec,
    axis_tensor: Spec | None,
    sections_tensor_list: list[Spec],
    *,
    axis: int,
    num: int,
    sections: Sequence[int],
) -> list[Spec]:
    if axis_tensor is not None:
        return [Spec((-1,) * len(x.shape), lod_level=x.lod_level)] * (num or len(sections))
    axis = checked_axis(axis, len(x.shape))
    sizes = sections if sections_tensor_list else split_sizes(x.shape[axis], num, sections)
    level = x.lod_level if axis else 0
    return [Spec(with_size(x.shape, axis, size), lod_level=level) for size in sizes]


@operator(
    "split", "X AxisTensor? SectionsTensorList*?", "Out* Out.lod*", infer=_split_specs, native=True
)
def split(
    x: Array,
    x_lod: Lod,
    axis_tensor: Array | None,
    sections_tensor_list: list[Array],
    *,
    axis: int = 0,
    num: int = 0,
    sections: Sequence[int] = (),
) -> tuple[list[Array], list[Lod]]:
    axis = _chosen_axis(axis_tensor, axis, x.ndim)
    sizes = split_sizes(x.shape[axis], num, integers_from(None, sections_tensor_list, sections))
    return _pieces(x, axis, sizes), [x_lod if axis else ()] * len(sizes)


@split.gradient("X")
def split_grad(
    axis_tensor: Array | None, out_shape: list[Shape], d_out: list[Array | None], *, axis: int
) -> Array:
    axis = _chosen_axis(axis_tensor, axis, len(out_shape[0]))
    return arrays.concatenate(_with_zeros(d_out, out_shape), axis)


@split.row_rule(any_dtype=True)
def split_rows(x: Term, *, axis: int, num: int, sections: Sequence[int]) -> list[Term]:
    axis, start, parts = checked_axis(axis, x.ndim), 0, []
    x.around(axis)
    for size in split_sizes(x.shape[axis], num, sections):
        parts.append(x.part(axis, start, size))
        start += size
    return parts


def _stack_spec(x: list[Spec], *, axis: int) -> Spec:
    shape = x[0].shape
    for other in x[1:]:
        check_shape("every input", other.shape, shape)
    axis = checked_axis(axis, len(shape) + 1)
    return Spec((*shape[:axis], len(x), *shape[axis:]), lod_level=x[0].lod_level)


def _stacked(parts: list[Array], axis: int) -> Array:
    axis = checked_axis(axis, parts[0].ndim + 1)
    for other in parts[1:]:
        check_shape("every input", other.shape, parts[0].shape)
    return arrays.concatenate([part[(*[slice(None)] * axis, None)] for part in parts], axis)


def _along(x: Array, axis: int) -> list[Array]:
    axis = checked_axis(axis, x.ndim)
    before: tuple[Any, ...] = (slice(None),) * axis
    return [x[(*before, index, ...)] for index in range(x.shape[axis])]


@operator("stack", "X*", "Y Y.lod", infer=_stack_spec, native=True)
def stack(x: list[Array], x_lod: list[Lod], *, axis: int = 0) -> tuple[Array, Lod]:
    check_dtypes(*x)
    y = _stacked(x, axis)
    return y, lod_if_same_rows(y, x[0], x_lod[0])


@stack.gradient("X")
def stack_grad(d_y: Array, *, axis: int) -> list[Array]:
    return _along(d_y, axis)


@stack.row_rule(any_dtype=True)
def stack_rows(x: list[Term], *, axis: int) -> Term:
    return concat_rows([term.reshape(unsqueezed(term.shape, [axis])) for term in x], axis=axis)


def _unstacked(shape: Shape, axis: int, num: int) -> Shape:
    axis = checked_axis(axis, len(shape))
    if num < 1 or shape[axis] not in (num, -1):
        raise ValueError(f"cannot unstack axis {axis} of {list(shape)} into {num} tensors")
    return shape[:axis] + shape[axis + 1 :] or (1,)


def _unstack_specs(x: Spec, *, axis: int, num: int) -> list[Spec]:
    return [Spec(_unstacked(x.shape, axis, num))] * num


@operator("unstack", "X", "Y*", infer=_unstack_specs, native=True)
def unstack(x: Array, *, axis: int = 0, num: int) -> list[Array]:
    shape = _unstacked(x.shape, axis, num)
    return [part.reshape(shape) for part in _along(arrays.narrowed(x, axis % x.ndim, 0, num), axis)]


@unstack.gradient("X")
def unstack_grad(x_shape: Shape, d_y: list[Array | None], *, axis: int, num: int) -> Array:
    shapes = [_unstacked(x_shape, axis, num)] * num
    return _stacked(_with_zeros(d_y, shapes), axis).reshape(x_shape)


@unstack.row_rule(any_dtype=True)
def unstack_rows(x: Term, *, axis: int, num: int) -> list[Term]:
    parts = split_rows(x, axis=axis, num=num, sections=())
    return [part.reshape(_unstacked(x.shape, axis, num)) for part in parts]
