"""Diagonals, distances, and the products other than `matmul`."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from fluidc.graph_compiler.ops.algebra.axes import sum_to_shape
from fluidc.graph_compiler.ops.axis_rules import AxisLink, Use
from fluidc.graph_compiler.ops.operands import check_same_dtype, checked_axis, numeric
from fluidc.graph_compiler.ops.registry import Spec, operator
from fluidc.graph_compiler.ops.sizes import check_floats, check_shape
from fluidc.graph_compiler.ops.values import Array, Shape

# What Fluid stores for `cross` without an axis.
ANY_AXIS = 9


def _bmm_spec(x: Spec, y: Spec) -> Spec:
    check_shape("X", x.shape, (-1, -1, -1))
    check_shape("Y", y.shape, (x.shape[0], x.shape[2], -1))
    return Spec((*x.shape[:2], y.shape[2]))


def _bmm_axes(use: Use) -> Iterator[AxisLink]:
    yield from use.links(use.inputs["X"][0], {0: 0, 1: 1})
    yield from use.links(use.inputs["Y"][0], {0: 0, 2: 2})


@operator("bmm", "X Y", infer=_bmm_spec, axes=_bmm_axes, composite=True)
def bmm(build: Any, x: Any, y: Any) -> Any:
    return build("matmul", x, y)


@operator("squared_l2_norm", infer=lambda: Spec((1,)), composite=True)
def squared_l2_norm(build: Any, x: Any) -> Any:
    return build("reduce_sum", build("square", x), reduce_all=True)


@operator("l1_norm", infer=lambda: Spec((1,)), composite=True)
def l1_norm(build: Any, x: Any) -> Any:
    return build("reduce_sum", build("abs", x), reduce_all=True)


def _plane(rank: int, dim1: int, dim2: int) -> tuple[int, int]:
    axes = checked_axis(dim1, rank), checked_axis(dim2, rank)
    if axes[0] == axes[1]:
        raise ValueError(f"dim1 and dim2 must be different axes, but are {dim1} and {dim2}")
    return axes


def _without(shape: Shape, axes: tuple[int, int]) -> Shape:
    return tuple(size for axis, size in enumerate(shape) if axis not in axes)


def _on_diagonal(values: Array, shape: Shape, offset: int, axes: tuple[int, int]) -> Array:
    """Zeros of `shape`, with the last axis of `values` along one diagonal."""
    out = np.zeros(shape, values.dtype)
    steps = np.arange(out.diagonal(offset, *axes).shape[-1])
    np.moveaxis(out, axes, (-2, -1))[..., steps + max(-offset, 0), steps + max(offset, 0)] = values
    return out


def _traced_plane(rank: int, dim1: int, dim2: int) -> tuple[int, int]:
    """In Fluid the offset runs along the later axis, whichever is named first."""
    axes = _plane(rank, dim1, dim2)
    return min(axes), max(axes)


def _trace_spec(input: Spec, *, dim1: int, dim2: int) -> Spec:
    return Spec(_without(input.shape, _plane(len(input.shape), dim1, dim2)) or (1,))


@operator("trace", "Input", infer=_trace_spec)
def trace(input: Array, *, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Array:
    diagonal = numeric(input).diagonal(offset, *_traced_plane(input.ndim, dim1, dim2))
    return np.atleast_1d(diagonal.sum(-1, dtype=input.dtype))


@trace.gradient("Input")
def trace_grad(input_shape: Shape, d_out: Array, *, offset: int, dim1: int, dim2: int) -> Array:
    axes = _traced_plane(len(input_shape), dim1, dim2)
    return _on_diagonal(d_out.reshape(*_without(input_shape, axes), 1), input_shape, offset, axes)


def _embedded_shape(shape: Shape, offset: int, dim1: int, dim2: int) -> Shape:
    sizes, side = list(shape[:-1]), -1 if shape[-1] < 0 else shape[-1] + abs(offset)
    for axis in sorted(_plane(len(shape) + 1, dim1, dim2)):
        sizes.insert(axis, side)
    return tuple(sizes)


def _diag_embed_spec(input: Spec, *, offset: int, dim1: int, dim2: int) -> Spec:
    return Spec(_embedded_shape(input.shape, offset, dim1, dim2))


@operator("diag_embed", "Input", infer=_diag_embed_spec)
def diag_embed(input: Array, *, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Array:
    shape = _embedded_shape(input.shape, offset, dim1, dim2)
    return _on_diagonal(input, shape, offset, _plane(len(shape), dim1, dim2))


@diag_embed.gradient("Input")
def diag_embed_grad(d_out: Array, *, offset: int, dim1: int, dim2: int) -> Array:
    return d_out.diagonal(offset, dim1, dim2).copy()


def _size_pairs(x: Shape, y: Shape) -> list[tuple[int, int]]:
    """The sizes of each axis, once the shorter shape has ones in front."""
    return list(zip((1,) * (len(y) - len(x)) + x, (1,) * (len(x) - len(y)) + y, strict=True))


def _kron_shape(x: Shape, y: Shape) -> Shape:
    return tuple(-1 if min(pair) < 0 else math.prod(pair) for pair in _size_pairs(x, y))


def _interleaved(x: Array, y: Array) -> tuple[Array, Array]:
    """Views in which each axis of `x` comes just before that of `y`."""
    pairs = _size_pairs(x.shape, y.shape)
    return (
        x.reshape([size for outer, _ in pairs for size in (outer, 1)]),
        y.reshape([size for _, inner in pairs for size in (1, inner)]),
    )


@operator("kron", "X Y", infer=lambda x, y: Spec(_kron_shape(x.shape, y.shape)))
def kron(x: Array, y: Array) -> Array:
    check_same_dtype(numeric(x), y)
    outer, inner = _interleaved(x, y)
    return (outer * inner).reshape(_kron_shape(x.shape, y.shape))


@kron.gradient("X Y")
def kron_grad(x: Array, y: Array, d_out: Array) -> tuple[Array, Array]:
    outer, inner = _interleaved(x, y)
    d = d_out.reshape(np.broadcast_shapes(outer.shape, inner.shape))
    d_x = (d * inner).sum(tuple(range(1, d.ndim, 2)))
    d_y = (d * outer).sum(tuple(range(0, d.ndim, 2)))
    return d_x.reshape(x.shape), d_y.reshape(y.shape)


def _cross_axis(shape: Shape, dim: int) -> int:
    axes = range(len(shape)) if dim == ANY_AXIS else [checked_axis(dim, len(shape))]
    for axis in axes:
        if shape[axis] == 3:
            return axis
    raise ValueError(f"a cross product needs an axis of size 3, but the shape is {list(shape)}")


def _cross_spec(x: Spec, y: Spec, *, dim: int) -> Spec:
    check_shape("Y", y.shape, x.shape)
    if -1 not in x.shape:
        _cross_axis(x.shape, dim)
    return Spec(x.shape)


@operator("cross", "X Y", infer=_cross_spec)
def cross(x: Array, y: Array, *, dim: int = ANY_AXIS) -> Array:
    check_same_dtype(numeric(x), y)
    check_shape("Y", y.shape, x.shape)
    return np.cross(x, y, axis=_cross_axis(x.shape, dim))


@cross.gradient("X Y")
def cross_grad(x: Array, y: Array, d_out: Array, *, dim: int) -> tuple[Array, Array]:
    axis = _cross_axis(x.shape, dim)
    return np.cross(y, d_out, axis=axis), np.cross(d_out, x, axis=axis)


@operator("dist", "X Y", infer=lambda: Spec((1,)))
def dist(x: Array, y: Array, *, p: float = 2.0) -> Array:
    check_floats(x, y)
    gaps = np.abs(x - y, dtype=np.float64)
    if p == 0 or not gaps.size:
        return np.array([np.count_nonzero(gaps)], x.dtype)
    if math.isinf(p):
        return np.array([gaps.max() if p > 0 else gaps.min()], x.dtype)
    with np.errstate(divide="ignore"):
        return np.array([(gaps**p).sum() ** (1 / p)], x.dtype)


@dist.gradient("X Y")
def dist_grad(x: Array, y: Array, out: Array, d_out: Array, *, p: float) -> tuple[Array, Array]:
    difference = x - y
    slopes, gaps = np.zeros_like(difference), np.abs(difference)
    if math.isinf(p):
        slopes[gaps == out[0]] = 1
    elif p != 0 and out[0] != 0:
        np.power(gaps / out[0], p - 1, out=slopes, where=gaps != 0)
    d = slopes * np.sign(difference) * d_out[0]

    def summed_to(shape: Shape) -> Array:
        return sum_to_shape(d, (1,) * (d.ndim - len(shape)) + shape).reshape(shape)

    return summed_to(x.shape), -summed_to(y.shape)
