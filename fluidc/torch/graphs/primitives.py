"""The primitives that compute. Each can run on PyTorch and on fluidc, and for all steps at once."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fluidc.errors import NoCompiledForm
from fluidc.graph_compiler.dtypes import as_var_type
from fluidc.graph_compiler.ir.builder import Built
from fluidc.torch.graphs.elementwise import ELEMENTWISE, TAKE_NUMBERS
from fluidc.torch.graphs.moves import AlongAxis, is_number
from fluidc.torch.graphs.nodes import DTYPES, Lowering, Node, Primitive, Shape

# A loop multiplies two of its own matrices with a plain kernel, which larger ones would outgrow.
_LARGEST_PRODUCT_IN_A_LOOP = 1 << 19


class ByElement(Primitive):
    """Its operands are numbers, or have its rank and broadcast."""

    def over_time(self, node: Node, operands: Sequence[Node], count: int) -> Node:
        graph = operands[0].graph
        # A number stays one, and a number for each step gets the rank of the others.
        aligned = [
            graph.reshaped(x, () if is_number(own) else (x.shape[0], *_padded(own.shape, node)))
            for x, own in zip(operands, node.operands, strict=True)
        ]
        shape = (max(x.shape[0] for x in operands), *node.shape)
        return graph.expanded(graph.add(self, aligned, shape, node.dtype), (count, *node.shape))


def _padded(shape: Shape, like: Node) -> Shape:
    return (1,) * (like.rank - len(shape)) + shape


@dataclass(frozen=True)
class Elementwise(ByElement):
    """ATen's operation of this name. Among its arguments, `...` stands for the next operand."""

    name: str
    arguments: tuple[Any, ...]
    options: tuple[tuple[str, Any], ...] = ()

    @property
    def label(self) -> str:
        return self.name

    def _filled(self, operands: Sequence[Any]) -> list[Any]:
        remaining = iter(operands)
        return [next(remaining) if each is ... else each for each in self.arguments]

    def on_pytorch(self, node: Node, *tensors: Tensor) -> Tensor:
        function = getattr(torch, self.name, None) or getattr(torch.ops.aten, self.name)
        return function(*self._filled(tensors), **dict(self.options))

    def on_fluidc(self, build: Lowering, node: Node, *values: Built) -> Built:
        operands: list[Any] = list(values)
        if self.name in TAKE_NUMBERS and not all(map(is_number, node.operands)):
            for position, x in enumerate(node.operands):
                if is_number(x) and x.is_real:
                    operands[position] = x.primitive.array(x).item()
        return ELEMENTWISE[self.name](*self._filled(operands), **dict(self.options))


@dataclass(frozen=True)
class Cast(ByElement):
    def on_pytorch(self, node: Node, *tensors: Tensor) -> Tensor:
        return tensors[0].to(node.dtype)

    def on_fluidc(self, build: Lowering, node: Node, *values: Built) -> Built:
        return build("cast", values[0], out_dtype=as_var_type(DTYPES[node.dtype]))


@dataclass(frozen=True)
class Detach(ByElement):
    is_view = True

    def on_pytorch(self, node: Node, *tensors: Tensor) -> Tensor:
        return tensors[0].detach()

    def on_fluidc(self, build: Lowering, node: Node, *values: Built) -> Built:
        return build.stop_gradient(values[0])

    def rebuilt(self, node: Node, operands: Sequence[Node], shape: Shape) -> Node:
        return operands[0].graph.detached(operands[0])

    def gradient_sources(self, node: Node, sources: Sequence[Any]) -> Any:
        return frozenset()


@dataclass(frozen=True)
class Reduce(Primitive):
    """It keeps its axes. The gradient of an extreme differs at a tie, so its operand has none."""

    name: str
    axes: tuple[int, ...]

    @property
    def label(self) -> str:
        return self.name

    def on_pytorch(self, node: Node, *tensors: Tensor) -> Tensor:
        return getattr(torch, self.name)(tensors[0], self.axes, keepdim=True).to(node.dtype)

    def on_fluidc(self, build: Lowering, node: Node, *values: Built) -> Built:
        name = {"amax": "max", "amin": "min"}.get(self.name, self.name)
        return build("reduce_" + name, values[0], dim=list(self.axes), keep_dim=True)

    def shifted(self) -> Primitive:
        return replace(self, axes=tuple(axis + 1 for axis in self.axes))


@dataclass(frozen=True)
class Along(AlongAxis):
    """`softmax`, `log_softmax` or `cumsum`; or `argmax` or `argmin`, which keep their axis."""

    name: str

    @property
    def label(self) -> str:
        return self.name

    def on_pytorch(self, node: Node, *tensors: Tensor) -> Tensor:
        return getattr(torch, self.name)(tensors[0], self.axis).reshape(node.shape)

    def on_fluidc(self, build: Lowering, node: Node, *values: Built) -> Built:
        (x,) = values
        if self.name.startswith("arg"):
            return build("arg_" + self.name[3:], x, axis=self.axis, keepdims=True)
        result = build(self.name, x, axis=self.axis)
        if self.name == "log_softmax":
            # fluidc's is never below -1e20.
            result = result + build("select", result > -1e20, build.like(0, x), _lowest(x))
        return result


def _lowest(x: Built) -> Built:
    return x.builder("elementwise_min", x.builder.stop_gradient(x), x.builder.like(0, x))


@dataclass(frozen=True)
class Normalize(AlongAxis):
    """`(x - mean) / deviation`, over the axes from `axis` on."""

    epsilon: float

    def on_pytorch(self, node: Node, *tensors: Tensor) -> Tensor:
        return F.layer_norm(tensors[0], node.shape[self.axis :], eps=self.epsilon)

    def on_fluidc(self, build: Lowering, node: Node, *values: Built) -> Built:
        return build("layer_norm", values[0], begin_norm_axis=self.axis, epsilon=self.epsilon)


@dataclass(frozen=True)
class Linear(Primitive):
    """`x @ matrix`, plus any bias. If it `is_transposed`, the matrix is `[outputs, inputs]`."""

    is_transposed: bool

    def on_pytorch(self, node: Node, *tensors: Tensor) -> Tensor:
        x, matrix, *bias = tensors
        return F.linear(x, matrix if self.is_transposed else matrix.T, *bias)

    def on_fluidc(self, build: Lowering, node: Node, *values: Built) -> Built:
        x, matrix, *bias = values
        if build.is_in_loop:
            product = build("matmul", x, matrix, transpose_y=self.is_transposed)
            return product + bias[0] if bias else product
        # This is the form that merges with a cross-entropy.
        matrix = build("transpose2", matrix, axis=[1, 0]) if self.is_transposed else matrix
        zeros = np.zeros(node.shape[-1:], DTYPES[node.dtype])
        added = bias[0] if bias else build.constant(zeros)
        return build("fc", x, matrix, added, row_axes=node.rank - 1)

    def over_time(self, node: Node, operands: Sequence[Node], count: int) -> Node:
        x, matrix, *bias = operands
        graph = x.graph
        if all(other.shape[0] == 1 for other in (matrix, *bias)):
            fixed = [graph.reshaped(other, other.shape[1:]) for other in (matrix, *bias)]
            result = graph.add(self, [x, *fixed], (x.shape[0], *node.shape), node.dtype)
            return graph.expanded(result, (count, *node.shape))
        rows = graph.reshaped(x, (x.shape[0], -1, x.shape[-1]))
        result = graph.product(rows, graph.flipped(matrix) if self.is_transposed else matrix)
        if bias:
            result = result + graph.reshaped(bias[0], (bias[0].shape[0], 1, -1))
        return graph.reshaped(result, (count, *node.shape))


@dataclass(frozen=True)
class Matmul(Primitive):
    """Of two batches of matrices, of one rank. The flags say which of them are transposed."""

    flips_left: bool
    flips_right: bool

    def on_pytorch(self, node: Node, *tensors: Tensor) -> Tensor:
        x, y = tensors
        return (x.mT if self.flips_left else x) @ (y.mT if self.flips_right else y)

    def on_fluidc(self, build: Lowering, node: Node, *values: Built) -> Built:
        depth = node.operands[0].shape[-2 if self.flips_left else -1]
        if build.is_in_loop and math.prod(node.shape[-2:]) * depth > _LARGEST_PRODUCT_IN_A_LOOP:
            raise NoCompiledForm("it multiplies two large matrices, neither of which is a weight")
        return build("matmul", *values, transpose_x=self.flips_left, transpose_y=self.flips_right)

    def shifted(self) -> Primitive:
        return self


@dataclass(frozen=True)
class Convolve(Primitive):
    """Of `[batch, time, channels]`, with PyTorch's filters."""

    stride: int
    padding: int
    dilation: int
    groups: int

    def on_pytorch(self, node: Node, *tensors: Tensor) -> Tensor:
        x, filters = tensors
        settings = self.stride, self.padding, self.dilation, self.groups
        return F.conv1d(x.mT, filters, None, *settings).mT

    def on_fluidc(self, build: Lowering, node: Node, *values: Built) -> Built:
        x, filters = values
        result = build(
            "conv2d",
            build("unsqueeze2", x, axes=[1]),
            build("unsqueeze2", filters, axes=[2]),
            strides=[1, self.stride],
            paddings=[0, self.padding],
            dilations=[1, self.dilation],
            groups=self.groups,
            data_format="NHWC",
        )
        return build("squeeze2", result, axes=[1])


@dataclass(frozen=True)
class CrossEntropy(Primitive):
    """Of logits `[..., classes]` and labels `[...]`, for each label."""

    ignored: int

    def on_pytorch(self, node: Node, *tensors: Tensor) -> Tensor:
        logits, labels = tensors[0].flatten(0, -2), tensors[1].flatten()
        losses = F.cross_entropy(logits, labels, ignore_index=self.ignored, reduction="none")
        return losses.reshape(node.shape)

    def on_fluidc(self, build: Lowering, node: Node, *values: Built) -> Built:
        return build("softmax_with_cross_entropy", *values, ignore_index=self.ignored)[1]

    def shifted(self) -> Primitive:
        return self
