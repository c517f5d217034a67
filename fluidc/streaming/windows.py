"""How a convolution or a pool moves along one axis, and whether chunks of that axis suit it."""

from typing import NamedTuple

from fluidc.graph_compiler.ir.graph import Node, Value
from fluidc.graph_compiler.ops.nn.convolution import conv2d
from fluidc.graph_compiler.ops.nn.pooling import pool2d
from fluidc.graph_compiler.ops.nn.sliding import image_axes

SLIDING = (*conv2d.spellings, pool2d)


class Window(NamedTuple):
    span: int
    stride: int
    before: int
    after: int

    @property
    def is_causal(self) -> bool:
        """Whether `n * stride` more frames complete exactly n more windows."""
        return self.after == 0 and self.span - self.stride <= self.before < self.span


def image_of(node: Node) -> Value:
    return node.input("X" if node.op is pool2d else "Input")


def paddings_of(node: Node) -> list[int]:
    """`[top, bottom, left, right]`."""
    sizes = list(node.attrs["paddings"])
    if node.attrs["padding_algorithm"] != "EXPLICIT":
        return [0, 0, 0, 0]
    return sizes if len(sizes) == 4 else [sizes[0], sizes[0], sizes[1], sizes[1]]


def causal_window(node: Node, axis: int) -> Window | None:
    """The window along that axis of the image, unless it looks ahead or depends on the length."""
    attrs, sides = node.attrs, image_axes(node.attrs["data_format"])
    if axis not in sides:
        return None
    side = sides.index(axis)
    before, after = paddings_of(node)[2 * side : 2 * side + 2]
    if node.op is pool2d:
        # A pool does not pad with zeros, so no history can stand for its padding.
        if before or attrs["global_pooling"] or attrs["ceil_mode"] or attrs.get("adaptive"):
            return None
        span = attrs["ksize"][side]
    else:
        span = (node.input("Filter").static_shape[2 + side] - 1) * attrs["dilations"][side] + 1
    if attrs["padding_algorithm"] == "SAME" and span > 1:
        return None
    window = Window(span, attrs["strides"][side], before, after)
    return window if window.is_causal else None
