"""Pooling to a given size: bin i of n spans `floor(i * L / n)` to `ceil((i + 1) * L / n)`."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fluidc.graph_compiler.ops.axis_rules import row_by_row
from fluidc.graph_compiler.ops.registry import Spec, operator
from fluidc.graph_compiler.ops.sizes import check_floats, check_shape
from fluidc.graph_compiler.ops.values import Array, Shape


class Bins(NamedTuple):
    """`[rows, columns, taps]`: places in a flat image, and their shares in their bin's mean."""

    places: Array
    shares: Array


def pooled_shape(image: Shape, counts: Sequence[int]) -> Shape:
    check_shape("the input", image, (-1,) * 4)
    if len(counts) != 2 or min(counts) < 1 or 0 in image[2:]:
        raise ValueError(f"cannot pool a size of {list(image[2:])} to one of {list(counts)}")
    return *image[:2], *counts


def _bins_along(length: int, count: int) -> Bins:
    """A short bin repeats its last place, with a share of 0."""
    edges = np.arange(count + 1)[:, None] * length
    starts, ends = edges[:-1] // count, -(-edges[1:] // count)
    places = starts + np.arange((ends - starts).max())
    return Bins(np.minimum(places, ends - 1), (places < ends) / (ends - starts))


def _bins(image: Shape, counts: Sequence[int]) -> Bins:
    pooled_shape(image, counts)
    down, across = map(_bins_along, image[2:], counts)
    places = down.places[:, None, :, None] * image[3] + across.places[None, :, None, :]
    shares = down.shares[:, None, :, None] * across.shares[None, :, None, :]
    return Bins(places.reshape(*counts, -1), shares.reshape(*counts, -1))


def _taps(x: Array, bins: Bins) -> Array:
    return x.reshape(*x.shape[:2], math.prod(x.shape[2:]))[:, :, bins.places]


def _added_at(image: Shape, places: Array, values: Array) -> Array:
    """Zeros of the shape `image`, plus `values` at these places of their own channels."""
    starts = np.arange(math.prod(image[:2])) * math.prod(image[2:])
    places = places + starts.reshape(*image[:2], *[1] * (values.ndim - 2))
    sums = np.bincount(places.ravel(), values.ravel(), math.prod(image))
    return sums.astype(values.dtype).reshape(image)


def _average_spec(x: Spec, *, ksize: Sequence[int]) -> Spec:
    return Spec(pooled_shape(x.shape, ksize))


@operator("adaptive_average", infer=_average_spec, lod="X", axes=row_by_row(), internal=True)
def adaptive_average(x: Array, *, ksize: Sequence[int]) -> Array:
    """What lowering makes of an adaptive `pool2d`."""
    check_floats(x)
    bins = _bins(x.shape, ksize)
    return (_taps(x, bins) * bins.shares.astype(x.dtype)).sum(-1, where=bins.shares > 0)


@adaptive_average.gradient("X")
def adaptive_average_grad(x_shape: Shape, d_out: Array, *, ksize: Sequence[int]) -> Array:
    bins = _bins(x_shape, ksize)
    return _added_at(x_shape, bins.places, d_out[..., None] * bins.shares.astype(d_out.dtype))


def _maximum_specs(x: Spec, *, ksize: Sequence[int]) -> tuple[Spec, Spec]:
    shape = pooled_shape(x.shape, ksize)
    return Spec(shape), Spec(shape, "int32")


@operator("max_pool2d_with_index", "X", "Out Mask", infer=_maximum_specs, axes=row_by_row())
def adaptive_maximum(
    x: Array,
    *,
    ksize: Sequence[int],
    pooling_type: str = "max",
    adaptive: bool = False,
    global_pooling: bool = False,
    strides: Sequence[int] = (1, 1),
    paddings: Sequence[int] = (0, 0),
) -> tuple[Array, Array]:
    check_floats(x)
    if not adaptive or global_pooling or pooling_type != "max" or any(paddings) or max(strides) > 1:
        raise ValueError("only the form that adaptive_pool2d builds is supported")
    bins = _bins(x.shape, ksize)
    taps = _taps(x, bins)
    winners = np.take_along_axis(bins.places[None, None], taps.argmax(-1)[..., None], -1)
    return taps.max(-1), winners[..., 0].astype(np.int32)


@adaptive_maximum.gradient("X")
def adaptive_maximum_grad(x_shape: Shape, mask: Array, d_out: Array) -> Array:
    return _added_at(x_shape, mask, d_out)
