"""The primitives that stay with PyTorch: a call as Dynamo has listed it, and handing it tensors."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fluidc.torch.graphs.moves import Result
from fluidc.torch.graphs.nodes import Node, Primitive
from fluidc.torch.graphs.programs import Program
from fluidc.torch.graphs.tracing import Layout, Slot, found_in, mapped


@dataclass(frozen=True, eq=False)
class Call(Primitive):
    """Its results are the tensors in what `function` returns. An operand without a slot only
    has to come first.
    """

    function: Callable[..., Any]
    arguments: Any
    options: dict[str, Any]
    reason: str
    is_without_gradients: bool = False
    is_native = False

    def on_pytorch(self, node: Node, *tensors: Any) -> list[Tensor]:
        given = mapped(lambda slot: tensors[slot.number], Slot, (self.arguments, self.options))
        with torch.no_grad() if self.is_without_gradients else contextlib.nullcontext():
            return found_in(Tensor, self.function(*given[0], **given[1]))


@dataclass(eq=False)
class Store(Primitive):
    """Its operand, with the strides that PyTorch would have given it, in memory of its own."""

    layout: Layout
    # Whether a later call writes to it.
    changes: bool
    # Whether its operand is a new tensor that nothing else stores.
    may_keep: bool = False
    is_native = False

    def on_pytorch(self, node: Node, *tensors: Tensor) -> Tensor:
        (x,), (shape, strides, dtype) = tensors, self.layout
        if self.may_keep and _has_strides(x, strides) and not x._is_view():
            return x
        return torch.empty_strided(shape, strides, dtype=dtype, device="cpu").copy_(x)


def spare_copies(program: Program) -> None:
    """Let each Store keep its operand, if that is safe."""
    new = {node for part in program.parts for node in part.results}
    for node in program.on_pytorch:
        is_old = node.primitive.is_view or (node.is_a(Result) and node.operands[0].is_a(Call))
        if node.is_a(Store):
            node.primitive.may_keep = node.operands[0] in new and not node.primitive.changes
            new.discard(node.operands[0])
        elif not is_old:
            new.add(node)


def _has_strides(x: Tensor, strides: Sequence[int]) -> bool:
    triples = zip(x.shape, x.stride(), strides, strict=True)
    return all(size == 1 or own == wanted for size, own, wanted in triples)
