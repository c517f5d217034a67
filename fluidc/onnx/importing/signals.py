"""Fourier transforms, as products with a table of sines and cosines; their windows; and noise.

Those products are never rounded, since the loud bins would drown the quiet ones.
"""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from fluidc.graph_compiler.ops.operands import checked_axis
from fluidc.onnx.importing import views, windows
from fluidc.onnx.importing.arithmetic import Flag
from fluidc.onnx.importing.building import Build, Tensor, dtype_of, rank
from fluidc.onnx.importing.model import DTYPES, Array
from fluidc.onnx.importing.products import matmul
from fluidc.onnx.importing.shapes import Integers
from fluidc.onnx.importing.sizes import (
    Count,
    as_tensor,
    cast,
    integers,
    only_entry,
    size,
    sizes,
    static,
)
from fluidc.onnx.importing.table import Element, converter
from fluidc.onnx.importing.views import moved_axis, reshaped, sliced

# The table grows with the square of this.
LONGEST_TRANSFORM = 4096
Real = Literal[1, 10, 11]


def _table(length: int, points: int, parts: int, bins: int, is_inverse: bool) -> Array:
    """`[points, parts, bins, 2]`: what the real or imaginary part of a point adds to each bin."""
    if not 0 < length <= LONGEST_TRANSFORM or parts not in (1, 2):
        raise ValueError(f"expected 1 to {LONGEST_TRANSFORM} real or complex points")
    roots = np.exp((2j if is_inverse else -2j) * np.pi * np.arange(length) / length)
    by_part = np.stack([roots, 1j * roots][:parts]) / (length if is_inverse else 1)
    pairs = np.stack([by_part.real, by_part.imag], -1)
    return pairs[:, np.outer(np.arange(points), np.arange(bins)) % length].swapaxes(0, 1)


@converter("DFT")
def dft(
    build: Build,
    x: Tensor,
    length_: Tensor = None,
    axis_: Tensor = None,
    *,
    axis: int | None = None,
    inverse: Flag = 0,
    onesided: Flag = 0,
) -> Tensor:
    default = (1 if build.opset < 20 else -2) if axis is None else axis
    own = checked_axis(integers(axis_, [default])[0], rank(x))
    given, parts, gives_reals = static(size(x, own)), static(size(x, -1)), inverse and onesided
    (length,) = integers(length_, [2 * given - 2 if gives_reals else given], "a transform's length")
    points = min(given, length // 2 + 1 if gives_reals else length)
    bins = length // 2 + 1 if onesided and not inverse else length
    table = _table(length, points, parts, bins, bool(inverse))
    if gives_reals:
        # Each of these stands for its mirror image too.
        table[1 : (length + 1) // 2] *= 2
        table = table[..., :1]
    lines = moved_axis(sliced(x, own, 0, points), own, -2)
    outer, matrix = sizes(lines)[:-2], table.reshape(points * parts, -1)
    with build.in_precision("float32"):
        y = matmul(build, reshaped(lines, [*outer, points * parts]), build.like(matrix, x))
    return moved_axis(reshaped(y, [*outer, *table.shape[2:]]), -2, own)


@converter("STFT")
def stft(
    build: Build,
    x: Tensor,
    hop: Tensor,
    window: Tensor = None,
    length_: Tensor = None,
    *,
    onesided: Flag = 1,
) -> Tensor:
    x = views.unsqueezed(x, [2]) if rank(x) == 2 else x
    (length,) = integers(length_, None, "a frame's length") or [
        static(size(x, 1) if window is None else size(window, 0))
    ]
    bins, parts = length // 2 + 1 if onesided else length, static(size(x, 2))
    table = _table(length, length, parts, bins, is_inverse=False)
    filters = build.like(table.reshape(length, parts, 2 * bins).T, x)
    filters = filters if window is None else filters * window
    strides = integers(hop, what="the step between frames")
    with build.in_precision("float32"):
        frames = windows.conv(build, moved_axis(x, 2, 1), filters, strides=strides)
    frames = moved_axis(frames, 1, 2)
    return reshaped(frames, [*sizes(frames)[:2], bins, 2])


def _cosines(build: Build, count: Tensor, weights: Sequence[float], periodic: int) -> Tensor:
    length = only_entry(count)
    period = cast(as_tensor(build, length - (not periodic)), np.float64)
    angles = cast(views.positions(build, length), np.float64) * (2 * math.pi) / period
    return sum(build("cos", angles * turns) * weight for turns, weight in enumerate(weights))


def _window(type: str, *weights: float) -> None:
    @converter(type)
    def convert(
        build: Build, count: Tensor, *, output_datatype: Element = 1, periodic: Flag = 1
    ) -> Tensor:
        return cast(_cosines(build, count, weights, periodic), DTYPES[output_datatype])


_window("HannWindow", 0.5, -0.5)
_window("BlackmanWindow", 0.42, -0.5, 0.08)


@converter("HammingWindow")
def hamming_window(
    build: Build,
    count: Tensor,
    *,
    output_datatype: Element = 1,
    periodic: Flag = 1,
    alpha: float = 0.54,
    beta: float = 0.46,
) -> Tensor:
    weights = (alpha, -beta) if build.opset >= 29 else (25 / 46, -21 / 46)
    return cast(_cosines(build, count, weights, periodic), DTYPES[output_datatype])


def _noise(
    build: Build, type: str, shape: Sequence[Count], dtype: object, **attrs: float
) -> Tensor:
    """Each run draws new numbers. A `seed` is refused, since no other runtime would repeat it."""
    drawn = build(type, None, list(shape) or [1], dtype=dtype, **attrs)
    return reshaped(drawn, shape)


@converter("RandomNormal")
def normal(
    build: Build, *, shape: Integers, dtype: Real = 1, mean: float = 0.0, scale: float = 1.0
) -> Tensor:
    return _noise(build, "gaussian_random", shape, DTYPES[dtype], mean=mean, std=scale)


@converter("RandomNormalLike")
def normal_like(
    build: Build, x: Tensor, *, dtype: Real | None = None, mean: float = 0.0, scale: float = 1.0
) -> Tensor:
    own = dtype_of(x) if dtype is None else DTYPES[dtype]
    return _noise(build, "gaussian_random", sizes(x), own, mean=mean, std=scale)


@converter("RandomUniform")
def uniform(
    build: Build, *, shape: Integers, dtype: Real = 1, low: float = 0.0, high: float = 1.0
) -> Tensor:
    return _noise(build, "uniform_random", shape, DTYPES[dtype], min=low, max=high)


@converter("RandomUniformLike")
def uniform_like(
    build: Build, x: Tensor, *, dtype: Real | None = None, low: float = 0.0, high: float = 1.0
) -> Tensor:
    own = dtype_of(x) if dtype is None else DTYPES[dtype]
    return _noise(build, "uniform_random", sizes(x), own, min=low, max=high)
