"""PyTorch's CPU autocast. Only the factors are rounded, and the results get PyTorch's dtypes."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fluidc.graph_compiler import options

_is_set_aside = contextvars.ContextVar("is_set_aside", default=False)


def current_dtype() -> torch.dtype | None:
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None


def is_on() -> bool:
    return current_dtype() is torch.bfloat16


def default_precision() -> str:
    """Of the products that have none of their own."""
    return "bfloat16" if is_on() or _is_set_aside.get() else options.flagged_precision


@contextlib.contextmanager
def set_aside() -> Iterator[None]:
    """Inside, all tensors stay float32, and only fluidc's products follow autocast."""
    token = _is_set_aside.set(True)
    try:
        with torch.autocast("cpu", enabled=False):
            yield
    finally:
        _is_set_aside.reset(token)


def widened(tensors: Sequence[Any]) -> list[Any]:
    """Under autocast, an earlier layer's result may be bfloat16."""
    if not is_on():
        return list(tensors)
    return [x.float() if getattr(x, "dtype", None) is torch.bfloat16 else x for x in tensors]


def state_dtypes(
    module: nn.RNNBase, x: Tensor, states: list[Tensor], is_packed: bool
) -> list[torch.dtype]:
    """Of a float32 layer's last states. Its output has the first one's.

    A product gives bfloat16, and what is mixed with an earlier state takes that one's dtype.
    """
    carried = states[-1].dtype if states else x.dtype
    if module.mode == "GRU":
        return [carried]
    if module.mode != "LSTM":
        return [torch.bfloat16]
    if module.proj_size:
        return [torch.bfloat16, carried]
    return [torch.bfloat16 if not is_packed and _has_fused_lstm(x) else carried] * 2


def _has_fused_lstm(x: Tensor) -> bool:
    """Whether PyTorch would call oneDNN's, which autocast runs in bfloat16 throughout."""
    if not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return False
    return x.dtype is torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported()
