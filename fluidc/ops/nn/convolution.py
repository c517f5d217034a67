"""Convolution and pooling over two axes, by way of a strided view of the windows."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fluidc._kernels import dense
from fluidc.ops.registry import Spec, Wanted, operator
from fluidc.ops.sizes import check_floats, check_shape
from fluidc.ops.tensor.rearranging import padded
from fluidc.ops.values import Array, Shape

# The axes that bring each layout to NCHW, and those that bring it back.
_LAYOUTS = {
    "NCHW": ((0, 1, 2, 3), (0, 1, 2, 3)),
    "AnyLayout": ((0, 1, 2, 3), (0, 1, 2, 3)),
    "NHWC": ((0, 3, 1, 2), (0, 2, 3, 1)),
}
# Larger windows are summed in float64: over strided axes, NumPy adds one term after another.
_LARGEST_NARROW_WINDOW = 256


class Sweep(NamedTuple):
    """How a window moves along one axis. `positions` is -1 if `size` is."""

    size: int
    window: int
    stride: int
    dilation: int
    margin: tuple[int, int]
    positions: int

    @property
    def span(self) -> int:
        return (self.window - 1) * self.dilation + 1


def channels_first(shape: Shape, data_format: str) -> Shape:
    check_shape("the input", shape, (-1,) * 4)
    if data_format not in _LAYOUTS:
        raise ValueError(f"data_format must be NCHW or NHWC, but is {data_format!r}")
    return tuple(shape[axis] for axis in _LAYOUTS[data_format][0])


def _sweep(
    size: int, window: int, stride: int, dilation: int, margin: Sequence[int], rule: str, ceil: bool
) -> Sweep:
    if min(window, stride, dilation) < 1 or min(margin) < 0:
        raise ValueError(
            "windows, strides and dilations must be positive, and padding not negative"
        )
    (before, after), span = margin, (window - 1) * dilation + 1
    if rule == "VALID":
        before = after = 0
    elif rule == "SAME":
        if dilation > 1:
            raise ValueError("SAME padding with a dilation is not supported; give the padding")
        missing = max((math.ceil(size / stride) - 1) * stride + span - size, 0)
        before, after = missing // 2, missing - missing // 2
    elif rule != "EXPLICIT":
        raise ValueError(f"padding must be sizes, SAME or VALID, but is {rule!r}")
    room = size + before + after - span
    overhang = -room % stride if ceil else 0
    if size >= 0 and room + overhang < 0:
        raise ValueError(f"a window of {span} does not fit in a padded size of {room + span}")
    positions = -1 if size < 0 else (room + overhang) // stride + 1
    return Sweep(size, window, stride, dilation, (before, after + overhang), positions)


def _sweeps(
    image: Shape,
    window: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    paddings: Sequence[int],
    rule: str,
    ceil: bool = False,
) -> list[Sweep]:
    if not len(window) == len(strides) == len(dilations) == 2 or len(paddings) not in (2, 4):
        raise ValueError("windows, strides and dilations need 2 sizes, and paddings 2 or 4")
    margins = [paddings[:2], paddings[2:]] if len(paddings) == 4 else [(p, p) for p in paddings]
    axes = zip(image[2:], window, strides, dilations, margins, strict=True)
    return [_sweep(*axis, rule, ceil) for axis in axes]


def _result_spec(batch: int, channels: int, sweeps: list[Sweep], layout: str) -> Spec:
    shape = (batch, channels, *(sweep.positions for sweep in sweeps))
    return Spec(tuple(shape[axis] for axis in _LAYOUTS[layout][1]))


def _windows(x: Array, sweeps: list[Sweep], fill: float) -> Array:
    """`[N, C, H, W]` as a view `[N, C, rows, columns, window height, window width]`."""
    down, across = sweeps
    if any(down.margin + across.margin):
        x = padded(x, [(0, 0), (0, 0), down.margin, across.margin], fill)
    view = sliding_window_view(x, (down.span, across.span), (2, 3))
    return view[:, :, :: down.stride, :: across.stride, :: down.dilation, :: across.dilation]


def _overlap_added(windows: Array, sweep: Sweep) -> Array:
    """`[..., positions, window]` summed into `[..., size]`, looping over the shorter axis."""
    total = np.zeros((*windows.shape[:-2], sweep.size + sum(sweep.margin)), windows.dtype)
    near, far = sweep.stride, sweep.dilation
    if sweep.positions > sweep.window:
        windows, near, far = windows.swapaxes(-1, -2), far, near
    for i in range(windows.shape[-2]):
        total[..., i * near :: far][..., : windows.shape[-1]] += windows[..., i, :]
    return total[..., sweep.margin[0] :][..., : sweep.size]


def _windows_grad(d_windows: Array, sweeps: list[Sweep], data_format: str) -> Array:
    down, across = sweeps
    d_rows = _overlap_added(d_windows.swapaxes(3, 4), across)
    d_x = _overlap_added(np.moveaxis(d_rows, 4, 2), down).swapaxes(2, 3)
    return d_x.transpose(_LAYOUTS[data_format][1])


def _check_groups(image: Shape, filters: Shape, groups: int) -> None:
    check_shape("the filter", filters, (-1,) * 4)
    if groups < 1 or filters[0] % groups or image[1] not in (-1, filters[1] * groups):
        raise ValueError(f"{groups} groups of the filter do not suit {image[1]} channels")


def _conv2d_spec(
    input: Spec,
    filter: Spec,
    *,
    strides: Sequence[int],
    paddings: Sequence[int],
    dilations: Sequence[int],
    groups: int,
    padding_algorithm: str,
    data_format: str,
) -> Spec:
    image = channels_first(input.shape, data_format)
    _check_groups(image, filter.shape, groups)
    sweeps = _sweeps(image, filter.shape[2:], strides, dilations, paddings, padding_algorithm)
    return _result_spec(image[0], filter.shape[0], sweeps, data_format)


def _side_by_side(matrices: list[Array]) -> Array:
    return matrices[0] if len(matrices) == 1 else np.concatenate(matrices, 1)


@operator("conv2d", "Input Filter", "Output saved", infer=_conv2d_spec, lod="Input")
def conv2d(
    input: Array,
    filter: Array,
    *,
    strides: Sequence[int] = (1, 1),
    paddings: Sequence[int] = (0, 0),
    dilations: Sequence[int] = (1, 1),
    groups: int = 1,
    padding_algorithm: str = "EXPLICIT",
    data_format: str = "NCHW",
) -> tuple[Array, tuple[Array, list[Sweep]]]:
    """Saves the patches: a row for each position of the window, with the channels under it."""
    check_floats(input, filter)
    image = channels_first(input.shape, data_format)
    _check_groups(image, filter.shape, groups)
    sweeps = _sweeps(image, filter.shape[2:], strides, dilations, paddings, padding_algorithm)
    windows = np.moveaxis(_windows(input.transpose(_LAYOUTS[data_format][0]), sweeps, 0), 1, 3)
    patches = windows.reshape(math.prod(windows.shape[:3]), math.prod(windows.shape[3:]))
    pairs = zip(
        np.hsplit(patches, groups), np.split(filter.reshape(len(filter), -1), groups), strict=True
    )
    out = _side_by_side([dense.product(group, weights.T) for group, weights in pairs])
    out = np.moveaxis(out.reshape(*windows.shape[:3], len(filter)), 3, 1)
    return out.transpose(_LAYOUTS[data_format][1]), (patches, sweeps)


@conv2d.gradient("Input Filter")
def conv2d_grad(
    filter: Array,
    saved: tuple[Array, list[Sweep]],
    d_output: Array,
    wanted: Wanted,
    *,
    groups: int,
    data_format: str,
) -> tuple[Array | None, Array | None]:
    (patches, sweeps), d_input, d_filter = saved, None, None
    d_out = np.moveaxis(d_output.transpose(_LAYOUTS[data_format][0]), 1, 3)
    d_groups = np.hsplit(d_out.reshape(len(patches), len(filter)), groups)
    if wanted[0]:
        weights = np.split(filter.reshape(len(filter), -1), groups)
        d_patches = _side_by_side(list(map(dense.product, d_groups, weights)))
        d_windows = d_patches.reshape(*d_out.shape[:3], filter.shape[1] * groups, *filter.shape[2:])
        d_input = _windows_grad(np.moveaxis(d_windows, 3, 1), sweeps, data_format)
    if wanted[1]:
        parts = map(dense.product, (d.T for d in d_groups), np.hsplit(patches, groups))
        d_filter = np.concatenate(list(parts)).reshape(filter.shape)
    return d_input, d_filter


conv2d.also_named("depthwise_conv2d")


def _pool2d_spec(
    x: Spec,
    *,
    ksize: Sequence[int],
    global_pooling: bool,
    strides: Sequence[int],
    paddings: Sequence[int],
    ceil_mode: bool,
    padding_algorithm: str,
    data_format: str,
) -> Spec:
    image = channels_first(x.shape, data_format)
    if global_pooling:
        sweeps = _whole((*image[:2], 1, 1))
    else:
        sweeps = _sweeps(image, ksize, strides, (1, 1), paddings, padding_algorithm, ceil_mode)
    return _result_spec(image[0], image[1], sweeps, data_format)


def _whole(image: Shape) -> list[Sweep]:
    return _sweeps(image, image[2:], (1, 1), (1, 1), (0, 0), "VALID")


def _window_sums(windows: Array) -> Array:
    is_large = math.prod(windows.shape[4:]) > _LARGEST_NARROW_WINDOW
    sums: Array = windows.sum((4, 5), np.float64 if is_large else None)
    return sums.astype(windows.dtype, copy=False)


def _divisors(sweeps: list[Sweep], exclusive: bool, like: Array) -> Array:
    """For each position, the window's elements; with `exclusive`, those inside the image."""
    inside = np.ones((1, 1, *(sweep.size for sweep in sweeps)), like.dtype)
    return np.maximum(_window_sums(_windows(inside, sweeps, float(not exclusive))), 1)


@operator("pool2d", "X", "Out saved", infer=_pool2d_spec, lod="X")
def pool2d(
    x: Array,
    *,
    pooling_type: str,
    ksize: Sequence[int],
    global_pooling: bool = False,
    strides: Sequence[int] = (1, 1),
    paddings: Sequence[int] = (0, 0),
    exclusive: bool = True,
    adaptive: bool = False,
    ceil_mode: bool = False,
    padding_algorithm: str = "EXPLICIT",
    data_format: str = "NCHW",
) -> tuple[Array, list[Sweep]]:
    check_floats(x)
    if adaptive or pooling_type not in ("max", "avg"):
        raise ValueError("only max and avg pooling with a fixed window are supported")
    image = channels_first(x.shape, data_format)
    if global_pooling:
        sweeps = _whole(image)
    else:
        sweeps = _sweeps(image, ksize, strides, (1, 1), paddings, padding_algorithm, ceil_mode)
    x = x.transpose(_LAYOUTS[data_format][0])
    if pooling_type == "max":
        out = _windows(x, sweeps, np.finfo(x.dtype).min).max((4, 5))
    else:
        out = _window_sums(_windows(x, sweeps, 0)) / _divisors(sweeps, exclusive, x)
    return out.transpose(_LAYOUTS[data_format][1]), sweeps


@pool2d.gradient("X")
def pool2d_grad(
    x: Array,
    saved: list[Sweep],
    d_out: Array,
    *,
    pooling_type: str,
    exclusive: bool,
    data_format: str,
) -> Array:
    x, d_out = (array.transpose(_LAYOUTS[data_format][0]) for array in (x, d_out))
    window = tuple(sweep.window for sweep in saved)
    if pooling_type == "max":
        # Of equal elements, the first gets the whole gradient.
        rows = _windows(x, saved, np.finfo(x.dtype).min).reshape(d_out.size, math.prod(window))
        d_rows = np.zeros(rows.shape, d_out.dtype)
        d_rows[np.arange(len(rows)), rows.argmax(1)] = d_out.ravel()
        d_windows = d_rows.reshape(d_out.shape + window)
    else:
        shares = d_out / _divisors(saved, exclusive, x)
        d_windows = np.broadcast_to(shares[..., None, None], d_out.shape + window)
    return _windows_grad(d_windows, saved, data_format)
