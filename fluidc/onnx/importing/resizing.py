"""Resizing, one axis after another, by the nearest element or between the two nearest."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from fluidc.onnx.importing.arithmetic import Flag
from fluidc.onnx.importing.building import Build, Tensor, dtype_of, rank
from fluidc.onnx.importing.shapes import Integers
from fluidc.onnx.importing.sizes import (
    Count,
    are_equal,
    as_tensor,
    axes_of,
    cast,
    entries,
    integers,
    only_entry,
    settled,
    size,
    symbol,
)
from fluidc.onnx.importing.table import converter
from fluidc.onnx.importing.views import along, positions

Mode = Literal["nearest", "linear"]
Mapping = Literal["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]


def _real(build: Build, count: Count) -> Tensor:
    return cast(as_tensor(build, count), np.float32)


def _sources(build: Build, old: Count, new: Count, scale: float | None, mapping: str) -> Tensor:
    """For each new element, its place among the old ones. It is rounded as onnxruntime's is."""
    places, before, after = (_real(build, n) for n in (positions(build, new), old, new))
    ratio = after / before if scale is None else build.like(scale, places)
    if mapping == "asymmetric":
        return places / ratio
    if mapping == "align_corners":
        found = places * (before - 1) / (after - 1)
    else:
        found = (places + 0.5) / ratio - 0.5
    return found if mapping == "half_pixel" else build("select", after > 1, found, places)


def _resized(x: Tensor, axis: int, sources: Tensor, rounding: str | None) -> Tensor:
    """Without a `rounding`, it interpolates."""
    build, last = x.builder, _real(x.builder, size(x, axis) - 1)
    whole, order = build.untransposed(x)
    sources = build("elementwise_min", build("relu", sources), last)

    def taken(type: str, places: Tensor) -> Tensor:
        found = build("take", whole, cast(build(type, places), np.int64), axis=order[axis])
        return build.transposed(found, order)

    if rounding == "round_prefer_floor":
        return taken("ceil", sources - 0.5)
    if rounding == "round_prefer_ceil":
        return taken("floor", sources + 0.5)
    if rounding:
        return taken(rounding, sources)
    share = along(cast(sources - build("floor", sources), dtype_of(x)), axis, rank(x))
    return taken("floor", sources) * (1 - share) + taken("ceil", sources) * share


def _scaled(build: Build, length: Count, scale: float) -> Count:
    if not 0 < scale < math.inf:
        raise ValueError(f"a scale must be above 0, but is {scale}")
    if scale == int(scale):
        return settled(length * int(scale))
    return only_entry(cast(_real(build, length) * scale, np.int64))


@converter("Resize", lambda node, opset: "of opset 10" if opset < 11 else "")
def resize(
    build: Build,
    x: Tensor,
    roi: Tensor = None,
    scales_: Tensor = None,
    sizes: Tensor = None,
    *,
    antialias: Literal[0] = 0,
    axes: Integers = (),
    coordinate_transformation_mode: Mapping = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: Flag = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch"] = "stretch",
    mode: Mode = "nearest",
    nearest_mode: Rounding = "round_prefer_floor",
) -> Tensor:
    """What is not used here concerns only the modes that are refused."""
    if mode == "linear" and not x.is_real:
        raise ValueError("only floats can be interpolated")
    axes = axes_of(axes or range(rank(x)), rank(x))
    scales: Sequence[float | None] = integers(scales_, [], "the scales") or [None] * len(axes)
    for position, (axis, scale) in enumerate(zip(axes, scales, strict=True)):
        old = size(x, axis)
        new = entries(sizes)[position] if scale is None else _scaled(build, old, scale)
        if scale == 1 or (scale is None and are_equal(symbol(old), symbol(new))):
            continue
        sources = _sources(build, old, new, scale, coordinate_transformation_mode)
        x = _resized(x, axis, sources, nearest_mode if mode == "nearest" else None)
    return x
