"""A module's weights as 8-bit factors, which are never stale.

No version counter sees a write through `.data`, and comparing the weights in each call would take
longer than a frame. So each gets a copy-on-write twin. Before any write, PyTorch then moves the
weight to other memory: while the two still share theirs, the weight is as it was.
"""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fluidc._kernels.weights import are_same, hold
from fluidc.graph_compiler.ops.values import Array


class _Copy(NamedTuple):
    values: Array
    # Without one, each call compares the values.
    twin: Tensor | None


_copies: weakref.WeakKeyDictionary[nn.Module, list[_Copy | None]] = weakref.WeakKeyDictionary()
_REFUSAL = (
    'a layer with precision="int8" has no gradients: call accelerate(model) again to train it'
)


def in_8_bits(module: nn.Module, weights: list[Tensor]) -> list[Any]:
    """Held copies of the matrices."""
    known = _copies.get(module) or [None] * len(weights)
    _copies[module] = copies = list(map(_current, weights, known))
    return [x if copy is None else copy.values for x, copy in zip(weights, copies, strict=True)]


def _current(weight: Tensor, known: _Copy | None) -> _Copy | None:
    if weight.dim() != 2:
        return None
    if known is not None and known.twin is not None and _place_of(known.twin) == _place_of(weight):
        return known
    twin = _twin_of(weight)
    # `numpy` would count as a write, so the twin is read through a copy.
    values = (weight if twin is None else twin.clone()).numpy(force=True)
    if known is not None and are_same(values, known.values):
        return _Copy(known.values, twin)
    return _Copy(hold(values.copy()), twin)


def _twin_of(weight: Tensor) -> Tensor | None:
    """None if something could write to its memory without asking PyTorch for the address."""
    # One use is the weight's, and one that of this storage object. A NumPy view would add one.
    storage = weight.untyped_storage()
    if torch._C._storage_Use_Count(storage._cdata) > 2 or storage.is_shared():
        return None
    try:
        return weight.detach()._lazy_clone()
    except RuntimeError:
        # The memory is not PyTorch's own, but NumPy's or a file's.
        return None


def _place_of(tensor: Tensor) -> object:
    return torch._C._data_address(tensor), tensor.storage_offset(), tensor.shape, tensor.stride()


class WithoutGradient(torch.autograd.Function):
    """Passes `result` on, and refuses to differentiate it in its sources."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, *sources: Tensor) -> Tensor:
        return result.detach()

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor) -> None:
        raise RuntimeError(_REFUSAL)
