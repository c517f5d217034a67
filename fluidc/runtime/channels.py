"""Sums over each channel of `[batch, positions, channels]`, and maps with a factor for each."""

from __future__ import annotations

from typing import Any

import fluidc._kernels.channels  # noqa: F401  # It registers the kernels.
from fluidc.runtime import arrays, lines
from fluidc.runtime.tracing import by_threads, launch


def _checked(x: Any, d: Any, *vectors: Any) -> list[Any]:
    """The inputs of either task. Any but `x` may be None."""
    arrays.check_reals(x, rank=3)
    for given, shape in [(d, x.shape), *((vector, x.shape[2:]) for vector in vectors)]:
        if given is not None and given.dtype != x.dtype:
            raise ValueError(f"expected {x.dtype}, but got {given.dtype}")
        if given is not None:
            arrays.check_shaped(given, shape)
    return [x, d, *(None if vector is None else arrays.contiguous(vector) for vector in vectors)]


def centred_sums(x: Any, centre: Any, d: Any = None) -> Any:
    """The sums of `d` and of `d * (x - centre)`, in float64. `d` defaults to `x - centre`."""
    inputs = _checked(x, d, centre, None, None, None)
    batch, positions, channels = x.shape
    parts = by_threads("parts", batch * positions, 400 * channels)
    totals = arrays.empty((parts, 2, channels), arrays.FLOAT64)
    launch("channel_sums", [totals], inputs)
    return lines.sum_middle(totals.reshape((1, parts, 2 * channels))).reshape((2, channels))


def affine(
    x: Any,
    centre: Any,
    slope: Any,
    shift: Any,
    channels_last: bool,
    d: Any = None,
    d_slope: Any = None,
) -> Any:
    """`(x - centre) * slope + shift`, plus `d * d_slope` if they are given.

    Without `channels_last`, the result is a view of `[batch, channels, positions]`.
    """
    inputs = _checked(x, d, centre, slope, shift, d_slope)
    if (d is None) != (d_slope is None):
        raise ValueError("d and d_slope must be given together")
    batch, positions, channels = x.shape
    if channels_last:
        out = arrays.empty(x.shape, x.dtype)
    else:
        out = arrays.empty((batch, channels, positions), x.dtype).swapaxes(1, 2)
    launch("channel_map", [out], inputs)
    return out
