"""The operators that may lie in a stream's way, and the axes that each leaves alone.

A link says that position i along an axis of an output reads nothing but position i along an axis
of an input. Time and the batch pass along links only, so whatever is not listed here is refused.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

from fluidc.graph_compiler.ir.graph import Node, Value
from fluidc.graph_compiler.ops.tensor.shaping import unsqueezed


class Axis(NamedTuple):
    value: Value
    number: int

    @property
    def size(self) -> int:
        return self.value.static_shape[self.number]


Links = Iterator[tuple[Axis, Axis]]
Rule = Callable[[Node], Links]

CONVOLUTIONS = ("conv2d", "depthwise_conv2d")
RULES: dict[str, Rule] = {}
# With one of these inputs, only a run can tell what happens to an axis.
_RUN_TIME_SLOTS = ("Axis", "Axes", "Shape", "Starts", "Ends", "Strides", "Paddings", "expand_times")

_ELEMENT_WISE = """
    abs acos asin assign atan brelu cast ceil clip cos dropout elu erf exp fill_any_like
    fill_zeros_like floor gelu hard_shrink hard_sigmoid hard_swish leaky_relu log log1p logical_not
    logsigmoid mish pow reciprocal relu relu6 rnn_memory_helper round rsqrt scale selu sigmoid sign
    sin soft_relu softplus softshrink softsign sqrt square stanh sum swish tanh tanh_shrink
    thresholded_relu
"""
_BROADCASTING = """
    elementwise_add elementwise_div elementwise_floordiv elementwise_max elementwise_min
    elementwise_mod elementwise_mul elementwise_pow elementwise_sub equal greater_equal greater_than
    less_equal less_than logical_and logical_or logical_xor not_equal
"""


def axes_of(value: Value) -> list[Axis]:
    return [Axis(value, number) for number in range(len(value.static_shape))]


def links_of(node: Node) -> list[tuple[Axis, Axis]]:
    """Pairs of an input's axis and an output's."""
    if node.type not in RULES or any(slot.startswith(_RUN_TIME_SLOTS) for slot in node.inputs):
        return []
    # A model file may leave a shape undeclared.
    if not all(value.static_shape for value in node.reads + node.writes):
        return []
    return list(RULES[node.type](node))


def image_of(node: Node) -> Value:
    return node.input("X" if node.type == "pool2d" else "Input")


def image_axes(node: Node) -> tuple[int, int]:
    """The two axes that the window of a convolution or a pool moves along."""
    return (1, 2) if node.attrs["data_format"] == "NHWC" else (2, 3)


def _rule(types: str) -> Callable[[Rule], Rule]:
    def declare(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(types.split(), rule))
        return rule

    return declare


def _counted(axes: Iterable[int], value: Value) -> set[int]:
    return {axis % len(value.static_shape) for axis in axes}


def _without(value: Value, axes: Collection[int]) -> list[Axis]:
    dropped = _counted(axes, value)
    return [axis for axis in axes_of(value) if axis.number not in dropped]


def _in_order(sources: list[Axis], targets: list[Axis]) -> Links:
    return zip(sources, targets, strict=False)


def _all_but(node: Node, mixed: Collection[int], slot: str = "X") -> Links:
    """For results whose axes are where the input's were."""
    for x in node.inputs[slot]:
        for out in node.writes:
            yield from _in_order(_without(x, mixed), _without(out, mixed))


def _leading(node: Node, slot: str, count: int) -> Links:
    for out in node.writes:
        yield from _in_order(axes_of(node.input(slot))[:count], axes_of(out))


def _unless_broadcast(links: Links) -> Links:
    return ((source, target) for source, target in links if source.size != 1 or target.size == 1)


@_rule(_ELEMENT_WISE)
def _element_wise(node: Node) -> Links:
    return _all_but(node, [])


@_rule("choose")
def _choose(node: Node) -> Links:
    for slot in node.inputs:
        yield from _all_but(node, [], slot)


@_rule(_BROADCASTING)
def _broadcasting(node: Node) -> Links:
    targets, axis = axes_of(node.output()), node.attrs["axis"]
    for x in node.reads:
        spare = len(targets) - len(x.static_shape)
        start = axis if spare and axis != -1 else spare
        yield from _unless_broadcast(_in_order(axes_of(x), targets[start:]))


@_rule("argsort concat cumsum log_softmax maxout norm softmax split")
def _along_one_axis(node: Node) -> Links:
    return _all_but(node, [node.attrs["axis"]])


@_rule("cross_entropy cross_entropy2 dot softmax_with_cross_entropy top_k")
def _along_the_classes(node: Node) -> Links:
    for slot in node.inputs.keys() - {"K"}:
        yield from _all_but(node, [node.attrs.get("axis", -1)], slot)


@_rule("flip reverse roll")
def _reordered(node: Node) -> Links:
    return _all_but(node, node.attrs["axis" if node.type == "reverse" else "dims"])


@_rule("expand")
def _tiled(node: Node) -> Links:
    times = node.attrs["expand_times"]
    if "ExpandTimes" not in node.inputs:
        yield from _all_but(node, [axis for axis, count in enumerate(times) if count != 1])


@_rule("pad")
def _padded(node: Node) -> Links:
    return _all_but(node, [place // 2 for place, size in enumerate(node.attrs["paddings"]) if size])


@_rule("pad2d")
def _padded_image(node: Node) -> Links:
    axes, sizes = image_axes(node), node.attrs["paddings"]
    return _all_but(node, [axes[place // 2] for place, size in enumerate(sizes) if size])


@_rule("prelu")
def _prelu(node: Node) -> Links:
    by_mode = {"all": [], "channel": [1]}
    return _all_but(node, by_mode.get(node.attrs["mode"], range(1, len(node.input().static_shape))))


@_rule("layer_norm")
def _layer_norm(node: Node) -> Links:
    return _leading(node, "X", node.attrs["begin_norm_axis"])


@_rule("batch_norm")
def _batch_norm(node: Node) -> Links:
    if node.attrs["is_test"] or node.attrs["use_global_stats"]:
        yield from _all_but(node, [1 if node.attrs["data_layout"] == "NCHW" else -1])


@_rule("bilinear_tensor_product cos_sim group_norm gru_unit lstm_unit")
def _row_by_row(node: Node) -> Links:
    for slot in node.inputs.keys() - {"Weight", "Scale", "Bias"}:
        yield from _unless_broadcast(_leading(node, slot, 1))


def _reduced(node: Node, axes: Collection[int], keeps_them: bool) -> Links:
    if keeps_them:
        return _all_but(node, axes)
    return _in_order(_without(node.input(), axes), axes_of(node.output()))


@_rule("reduce_all reduce_any reduce_max reduce_mean reduce_min reduce_prod reduce_sum")
def _reduction(node: Node) -> Links:
    if node.attrs["dim"] and not node.attrs["reduce_all"]:
        yield from _reduced(node, node.attrs["dim"], node.attrs["keep_dim"])


@_rule("arg_max arg_min")
def _selection(node: Node) -> Links:
    return _reduced(node, [node.attrs["axis"]], node.attrs["keepdims"])


@_rule("squeeze squeeze2")
def _squeeze(node: Node) -> Links:
    if node.attrs["axes"]:
        yield from _reduced(node, node.attrs["axes"], keeps_them=False)


@_rule("unsqueeze unsqueeze2")
def _unsqueeze(node: Node) -> Links:
    x = node.input()
    is_new = unsqueezed((0,) * len(x.static_shape), node.attrs["axes"])
    return _in_order(axes_of(x), [a for a in axes_of(node.output()) if not is_new[a.number]])


@_rule("stack")
def _stack(node: Node) -> Links:
    for x in node.reads:
        yield from _in_order(axes_of(x), _without(node.output("Y"), [node.attrs["axis"]]))


@_rule("unstack")
def _unstack(node: Node) -> Links:
    for out in node.writes:
        yield from _in_order(_without(node.input(), [node.attrs["axis"]]), axes_of(out))


@_rule("transpose transpose2")
def _transpose(node: Node) -> Links:
    sources = axes_of(node.input())
    return _in_order([sources[axis] for axis in node.attrs["axis"]], axes_of(node.output()))


@_rule("slice strided_slice")
def _slice(node: Node) -> Links:
    x = node.input("Input")
    cut = _counted(node.attrs["axes"], x)
    links = _in_order(_without(x, node.attrs["decrease_axis"]), axes_of(node.output()))
    return ((source, target) for source, target in links if source.number not in cut)


@_rule("reshape reshape2")
def _reshape(node: Node) -> Links:
    """The leading axes, as far as they keep their sizes."""
    shape = node.input().static_shape
    sizes = list(node.attrs["shape"])
    for source, target in _in_order(axes_of(node.input()), axes_of(node.output())):
        size, later = sizes[source.number], source.number + 1
        if size == -1:
            # Sizes that a 0 copies are the same on both sides.
            copied = {axis for axis, each in enumerate(sizes) if each == 0}
            rest = [shape[axis] for axis in range(later, len(shape)) if axis not in copied]
            if -1 in rest or math.prod(rest) != math.prod(filter(None, sizes[later:])):
                return
        elif size not in (0, source.size):
            return
        yield source, target


@_rule("flatten flatten2")
def _flatten(node: Node) -> Links:
    return _leading(node, "X", 1 if node.attrs["axis"] == 1 else 0)


@_rule("lookup_table lookup_table_v2 one_hot one_hot_v2")
def _lookup(node: Node) -> Links:
    return _leading(
        node, "Ids" if "Ids" in node.inputs else "X", len(node.output().static_shape) - 1
    )


@_rule("gather")
def _gather(node: Node) -> Links:
    return _leading(node, "Index", 1)


@_rule("mul")
def _mul(node: Node) -> Links:
    return _leading(node, "X", node.attrs["x_num_col_dims"])


@_rule("matmul")
def _matmul(node: Node) -> Links:
    x, y, out = map(axes_of, (node.input("X"), node.input("Y"), node.output()))
    if min(len(x), len(y)) < 2:
        return
    yield x[-1 if node.attrs["transpose_x"] else -2], out[-2]
    yield y[-2 if node.attrs["transpose_y"] else -1], out[-1]
    for factor in (x, y):
        yield from _unless_broadcast(_in_order(factor[:-2], out[len(out) - len(factor) :]))


@_rule(" ".join([*CONVOLUTIONS, "pool2d"]))
def _sliding(node: Node) -> Links:
    """A window reads its neighbours too. `windows.py` says when a stream can follow that."""
    for number in (0, *image_axes(node)):
        yield Axis(image_of(node), number), Axis(node.writes[0], number)


@_rule("gru lstm lstmp")
def _over_sequences(node: Node) -> Links:
    return _leading(node, "Input", 1)
