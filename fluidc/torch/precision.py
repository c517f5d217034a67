"""A module's weights as 8-bit factors, which are never stale."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from fluidc._kernels.weights import are_same, hold
from fluidc.graph_compiler.ops.values import Array

_copies: weakref.WeakKeyDictionary[nn.Module, list[Array | None]] = weakref.WeakKeyDictionary()
_REFUSAL = (
    'a layer with precision="int8" has no gradients: call accelerate(model) again to train it'
)


def in_8_bits(module: nn.Module, weights: list[Tensor]) -> list[Any]:
    """Held copies of the matrices. Nothing tells when a tensor changes, so each call compares."""
    known = _copies.get(module) or [None] * len(weights)
    _copies[module] = copies = list(map(_current, weights, known))
    return [weight if copy is None else copy for weight, copy in zip(weights, copies, strict=True)]


def _current(weight: Tensor, known: Array | None) -> Array | None:
    if weight.dim() != 2:
        return None
    values = weight.numpy(force=True)
    return known if known is not None and are_same(values, known) else hold(values.copy())


class WithoutGradient(torch.autograd.Function):
    """Passes `result` on, and refuses to differentiate it in its sources."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, *sources: Tensor) -> Tensor:
        return result.detach()

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor) -> None:
        raise RuntimeError(_REFUSAL)
