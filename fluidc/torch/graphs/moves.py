"""The primitives that make or move elements without computing any. Axes count from the front."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fluidc.graph_compiler.ir.builder import Built
from fluidc.runtime.keys import dropout_mask
from fluidc.torch.graphs.nodes import DTYPES, Lowering, Node, Primitive, Shape


@dataclass(frozen=True)
class Constant(Primitive):
    # As bytes, NaN equals itself, and -0.0 differs from 0.0.
    data: bytes

    def array(self, node: Node) -> Any:
        return np.frombuffer(self.data, DTYPES[node.dtype]).reshape(node.shape)

    def on_pytorch(self, node: Node, *tensors: Tensor) -> Tensor:
        return torch.from_numpy(self.array(node).copy())

    def on_fluidc(self, build: Lowering, node: Node, *values: Built) -> Built:
        return build.constant(np.atleast_1d(self.array(node)))


def is_number(node: Node) -> bool:
    return not node.shape and node.is_a(Constant)


@dataclass(frozen=True, eq=False)
class Draw(Primitive):
    """Numbers from PyTorch's generator, by a method of Tensor that fills one. No two are equal."""

    method: str
    parameters: tuple[float, ...]
    is_of_loop: bool = False
    is_native = False

    def on_pytorch(self, node: Node, *tensors: Tensor) -> Tensor:
        empty = torch.empty(node.shape, dtype=node.dtype, device="cpu")
        if self.method == "bernoulli_" and self.is_of_loop and node.is_real:
            # PyTorch's own would take as long as a small loop. This is seeded by its generator.
            key = int(torch.randint(2**62, (), device="cpu"))
            return torch.from_numpy(dropout_mask(empty.numpy(), 1 - self.parameters[0], 1.0, key))
        return getattr(empty, self.method)(*self.parameters)


def reshaped(build: Lowering, x: Built, before: Shape, after: Shape) -> Built:
    """It never spells out the size that may be the batch's: the first one that is not 1."""
    before, target = before or (1,), list(after or (1,))
    shared = 0
    while shared < min(len(before), len(target)) and before[shared] == target[shared]:
        shared += 1
    if shared == len(before) == len(target):
        return x
    free = next((axis for axis in range(shared, len(target)) if target[axis] != 1), None)
    if free is not None:
        target[free] = -1
    return build("reshape2", x, shape=[0] * shared + target[shared:])


@dataclass(frozen=True)
class Reshape(Primitive):
    is_view = True

    def on_pytorch(self, node: Node, *tensors: Tensor) -> Tensor:
        return tensors[0].reshape(node.shape)

    def on_fluidc(self, build: Lowering, node: Node, *values: Built) -> Built:
        return reshaped(build, values[0], node.operands[0].shape, node.shape)

    def shifted(self) -> Primitive:
        return self

    def rebuilt(self, node: Node, operands: Sequence[Node], shape: Shape) -> Node:
        return operands[0].graph.reshaped(operands[0], shape)


@dataclass(frozen=True)
class Permute(Primitive):
    order: tuple[int, ...]
    is_view = True

    def on_pytorch(self, node: Node, *tensors: Tensor) -> Tensor:
        return tensors[0].permute(self.order)

    def on_fluidc(self, build: Lowering, node: Node, *values: Built) -> Built:
        return build("transpose2", values[0], axis=list(self.order))

    def shifted(self) -> Primitive:
        return Permute((0, *(axis + 1 for axis in self.order)))

    def rebuilt(self, node: Node, operands: Sequence[Node], shape: Shape) -> Node:
        return operands[0].graph.permuted(operands[0], self.order)


@dataclass(frozen=True)
class Expand(Primitive):
    """To a shape of the same rank."""

    is_view = True

    def on_pytorch(self, node: Node, *tensors: Tensor) -> Tensor:
        return tensors[0].expand(node.shape)

    def on_fluidc(self, build: Lowering, node: Node, *values: Built) -> Built:
        pairs = zip(node.operands[0].shape, node.shape, strict=True)
        if build.is_in_loop:
            return build("expand", values[0], expand_times=[size // own for own, size in pairs])
        return build("broadcast_to", values[0], [1 if own == size else size for own, size in pairs])

    def shifted(self) -> Primitive:
        return self

    def rebuilt(self, node: Node, operands: Sequence[Node], shape: Shape) -> Node:
        return operands[0].graph.expanded(operands[0], shape)


@dataclass(frozen=True)
class AlongAxis(Primitive):
    axis: int

    def shifted(self) -> Primitive:
        return replace(self, axis=self.axis + 1)


@dataclass(frozen=True)
class Window(AlongAxis):
    """As many elements as its shape says, `step` apart. The step may be negative."""

    start: int
    step: int
    is_view = True

    def on_pytorch(self, node: Node, *tensors: Tensor) -> Tensor:
        last = self.start + (node.shape[self.axis] - 1) * self.step
        low, high = sorted((self.start, last))
        part = tensors[0][(slice(None),) * self.axis + (slice(low, high + 1, abs(self.step)),)]
        return part if self.step > 0 else part.flip(self.axis)

    def on_fluidc(self, build: Lowering, node: Node, *values: Built) -> Built:
        last = self.start + (node.shape[self.axis] - 1) * self.step
        end = last + 1 if self.step > 0 else last - 1
        bounds = {"starts": [self.start], "ends": [end], "strides": [self.step]}
        return build("strided_slice", values[0], axes=[self.axis], **bounds)

    def rebuilt(self, node: Node, operands: Sequence[Node], shape: Shape) -> Node:
        (x,) = operands
        return x.graph.window(x, self.axis, self.start, shape[self.axis], self.step)


@dataclass(frozen=True)
class Concat(AlongAxis):
    def on_pytorch(self, node: Node, *tensors: Tensor) -> Tensor:
        return torch.cat(tensors, self.axis)

    def on_fluidc(self, build: Lowering, node: Node, *values: Built) -> Built:
        return build("concat", list(values), axis=self.axis)

    def rebuilt(self, node: Node, operands: Sequence[Node], shape: Shape) -> Node:
        return operands[0].graph.joined(operands, self.axis)


@dataclass(frozen=True)
class Overwrite(AlongAxis):
    """The first operand, with the second in place of its elements from `start` on."""

    start: int

    def _runs(self, node: Node) -> list[tuple[int, int]]:
        """The start and the size of what is kept before and after."""
        end = self.start + node.operands[1].shape[self.axis]
        return [(0, self.start), (end, node.shape[self.axis] - end)]

    def on_pytorch(self, node: Node, *tensors: Tensor) -> Tensor:
        before, after = (tensors[0].narrow(self.axis, *run) for run in self._runs(node))
        return torch.cat([before, tensors[1], after], self.axis)

    def on_fluidc(self, build: Lowering, node: Node, *values: Built) -> Built:
        part = functools.partial(build, "slice", values[0], axes=[self.axis])
        before, after = (
            [part(starts=[start], ends=[start + size])] if size else []
            for start, size in self._runs(node)
        )
        return build("concat", [*before, values[1], *after], axis=self.axis)


@dataclass(frozen=True)
class Index(Primitive):
    """`x[i, j, ...]`, for indices of one shape. Unless it `wraps`, a negative one is an error."""

    wraps: bool

    def on_pytorch(self, node: Node, *tensors: Tensor) -> Tensor:
        x, *ids = tensors
        if not self.wraps and any(bool(each.min() < 0) for each in ids):
            raise IndexError("index out of range: it is negative")
        if len(ids) == 1 and not self.wraps:
            return x.index_select(0, ids[0].flatten()).reshape(node.shape)
        return x[tuple(ids)]

    def on_fluidc(self, build: Lowering, node: Node, *values: Built) -> Built:
        x, *ids = values
        if self.wraps:
            pairs = zip(ids, node.operands[0].shape[: len(ids)], strict=True)
            ids = [build("select", each < 0, each + size, each) for each, size in pairs]
        if len(ids) == 1:
            taken = build("take", x, ids[0])
        else:
            taken = build("gather_nd", x, build("stack", ids, axis=-1))
        return reshaped(build, taken, taken.static_shape, node.shape)

    def over_time(self, node: Node, operands: Sequence[Node], count: int) -> Node:
        x, *ids = operands
        graph = x.graph
        if x.shape[0] == 1:
            found = graph.indexed(graph.reshaped(x, x.shape[1:]), ids, self.wraps)
            return graph.expanded(found, (count, *node.shape))
        return graph.indexed(x, [graph.positions(count, 0, ids[0].rank), *ids], self.wraps)


@dataclass(frozen=True)
class Result(Primitive):
    """One of the results of its operand."""

    position: int

    def on_pytorch(self, node: Node, *tensors: Any) -> Any:
        return tensors[0][self.position]

    def on_fluidc(self, build: Lowering, node: Node, *values: Any) -> Any:
        return values[0][self.position]

    def gradient_sources(self, node: Node, sources: Sequence[Any]) -> Any:
        (found,) = sources
        if not node.is_real:
            return frozenset()
        return found[self.position] if isinstance(found, list) else found
