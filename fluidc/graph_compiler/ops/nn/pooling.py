"""The maximum or the average of each window of an image."""

from collections.abc import Sequence

import numpy as np

from fluidc.graph_compiler.ops.nn.adaptive_pooling import pooled_shape
from fluidc.graph_compiler.ops.nn.sliding import (
    Slides,
    as_nhwc,
    channels_first,
    from_nhwc,
    result_spec,
    slides_over,
    sliding_over,
)
from fluidc.graph_compiler.ops.registry import Spec, operator
from fluidc.graph_compiler.ops.sizes import check_floats
from fluidc.graph_compiler.ops.values import Array, Shape
from fluidc.runtime import pools

# How the window moved, and for a maximum, which of its elements won.
Pooled = tuple[Slides, Array | None]


def _whole(image: Shape) -> Slides:
    return slides_over(image, image[2:], (1, 1), (1, 1), (0, 0), "VALID")


def _for_kernel(x: Array, data_format: str) -> Array:
    return as_nhwc(x.astype(np.float32) if x.dtype.char == "e" else x, data_format)


def _pool2d_spec(
    x: Spec,
    *,
    ksize: Sequence[int],
    global_pooling: bool,
    adaptive: bool,
    strides: Sequence[int],
    paddings: Sequence[int],
    ceil_mode: bool,
    padding_algorithm: str,
    data_format: str,
) -> Spec:
    if adaptive and not global_pooling:
        return Spec(pooled_shape(x.shape, ksize))
    image = channels_first(x.shape, data_format)
    if global_pooling:
        slides = _whole((*image[:2], 1, 1))
    else:
        slides = slides_over(image, ksize, strides, (1, 1), paddings, padding_algorithm, ceil_mode)
    return result_spec(image[0], image[1], slides, data_format)


@operator(
    "pool2d", "X", "Out saved", infer=_pool2d_spec, lod="X", axes=sliding_over("X"), native=True
)
def pool2d(
    x: Array,
    training: bool,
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
) -> tuple[Array, Pooled]:
    check_floats(x)
    if adaptive or pooling_type not in ("max", "avg"):
        raise ValueError("only max and avg pooling with a fixed window are supported")
    image = channels_first(x.shape, data_format)
    if global_pooling:
        slides = _whole(image)
    else:
        slides = slides_over(image, ksize, strides, (1, 1), paddings, padding_algorithm, ceil_mode)
    values, winners = _for_kernel(x, data_format), None
    if pooling_type == "avg":
        out = pools.average_pool(values, *slides, exclusive)
    else:
        if training:
            out, winners = pools.max_pool(values, *slides)
        else:
            out = pools.maxima(values, *slides)
        if out.dtype != x.dtype:
            # Padding is the least number of the input's own dtype.
            out[out == np.finfo(out.dtype).min] = np.finfo(x.dtype).min
    return from_nhwc(out.astype(x.dtype, copy=False), data_format), (slides, winners)


@pool2d.gradient("X")
def pool2d_grad(saved: Pooled, d_out: Array, *, exclusive: bool, data_format: str) -> Array:
    """Of equal maxima, the first gets the whole gradient."""
    (slides, winners), d = saved, _for_kernel(d_out, data_format)
    d_x = pools.pool_grad(d, winners, *slides, exclusive)
    return from_nhwc(d_x.astype(d_out.dtype, copy=False), data_format)
