"""What convolution and pooling share: the layouts of an image, and how a window moves over it."""

from collections.abc import Iterator, Sequence
from functools import lru_cache

from fluidc.graph_compiler.ops.algebra.primitives import Tensor
from fluidc.graph_compiler.ops.axis_rules import AxesRule, AxisLink, Kind, Use
from fluidc.graph_compiler.ops.registry import Spec
from fluidc.graph_compiler.ops.sizes import check_shape
from fluidc.graph_compiler.ops.values import Array, Shape
from fluidc.runtime.convolutions import Slide

# Down, and across.
Slides = tuple[Slide, Slide]


def channels_first(shape: Shape, data_format: str) -> Shape:
    if len(shape) != 4:
        check_shape("the input", shape, (-1,) * 4)
    if data_format not in ("NCHW", "AnyLayout", "NHWC"):
        raise ValueError(f"data_format must be NCHW or NHWC, but is {data_format!r}")
    return (shape[0], shape[3], shape[1], shape[2]) if data_format == "NHWC" else tuple(shape)


def image_axes(data_format: str) -> tuple[int, int]:
    """The two axes that a window moves along."""
    return (1, 2) if data_format == "NHWC" else (2, 3)


def sliding_over(slot: str) -> AxesRule:
    def rule(use: Use) -> Iterator[AxisLink]:
        (image,), sides = use.inputs[slot], image_axes(use.attrs["data_format"])
        yield from use.links(image, {0: 0})
        yield from use.links(image, {axis: axis for axis in sides}, Kind.WINDOWS)

    return rule


def as_nhwc(x: Array, data_format: str) -> Array:
    """The view that the kernels take."""
    return x if data_format == "NHWC" else x.transpose(0, 2, 3, 1)


def from_nhwc(x: Tensor, data_format: str) -> Tensor:
    """A view, so the channels stay last in memory for the next convolution or pool."""
    return x if data_format == "NHWC" else x.transpose((0, 3, 1, 2))


def result_spec(batch: int, channels: int, slides: Slides, data_format: str) -> Spec:
    rows, columns = (slide.positions for slide in slides)
    if data_format == "NHWC":
        return Spec((batch, rows, columns, channels))
    return Spec((batch, channels, rows, columns))


@lru_cache(maxsize=1024)
def _slide(
    size: int,
    window: int,
    stride: int,
    dilation: int,
    before: int,
    after: int,
    rule: str,
    ceil: bool,
) -> Slide:
    if min(window, stride, dilation) < 1 or min(before, after) < 0:
        raise ValueError(
            "windows, strides and dilations must be positive, and padding not negative"
        )
    span = (window - 1) * dilation + 1
    if rule == "VALID":
        before = after = 0
    elif rule == "SAME":
        if dilation > 1:
            raise ValueError("SAME padding with a dilation is not supported; give the padding")
        missing = max((-(-size // stride) - 1) * stride + span - size, 0)
        before, after = missing // 2, missing - missing // 2
    elif rule != "EXPLICIT":
        raise ValueError(f"padding must be sizes, SAME or VALID, but is {rule!r}")
    room = size + before + after - span
    overhang = -room % stride if ceil else 0
    if size >= 0 and room + overhang < 0:
        raise ValueError(f"a window of {span} does not fit in a padded size of {room + span}")
    positions = -1 if size < 0 else (room + overhang) // stride + 1
    return Slide(size, window, stride, dilation, before, positions)


def slides_over(
    image: Shape,
    window: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    paddings: Sequence[int],
    rule: str,
    ceil: bool = False,
) -> Slides:
    """`image` is `[N, C, H, W]`."""
    if not len(window) == len(strides) == len(dilations) == 2 or len(paddings) not in (2, 4):
        raise ValueError("windows, strides and dilations need 2 sizes, and paddings 2 or 4")
    if len(paddings) == 4:
        top, bottom, left, right = paddings
    else:
        top, left = bottom, right = paddings
    # A compiled region's named sizes cannot be keys of a cache.
    slide = _slide if type(image[2]) is type(image[3]) is int else _slide.__wrapped__
    return (
        slide(image[2], window[0], strides[0], dilations[0], top, bottom, rule, ceil),
        slide(image[3], window[1], strides[1], dilations[1], left, right, rule, ceil),
    )
