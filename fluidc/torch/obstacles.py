"""Why a call needs PyTorch's own code. Each function gives the reason, or None."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._device import DeviceContext

from fluidc.torch import autocast

DTYPES = {torch.float32: "float32", torch.float64: "float64"}
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def of_transforms() -> str | None:
    """Something changes what PyTorch's operations do."""
    if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
        return "a torch.func transform or forward-mode differentiation is active"
    if autocast.current_dtype() not in (None, torch.bfloat16):
        return f"autocast to {autocast.current_dtype()} is on"
    return None


def of_context() -> str | None:
    """Something is watching or changing PyTorch's operations, and would not see fluidc's."""
    if torch._C._get_tracing_state() or torch._C._len_torch_dispatch_stack():
        return "it is being traced"
    for position in range(torch._C._len_torch_function_stack()):
        # `torch.set_default_device` leaves a mode on, which has no bearing on given tensors.
        if not isinstance(torch._C._get_function_stack_at(position), DeviceContext):
            return "it is being traced"
    return of_transforms()


def of_storage(tensor: Any) -> str | None:
    if type(tensor) not in _PLAIN_TYPES or tensor.layout != torch.strided or tensor.is_nested:
        return f"it was given a {type(tensor).__name__} that is not a plain dense tensor"
    return None if tensor.is_cpu else f"a tensor is on {tensor.device}"


def of_tensors(tensors: Sequence[Any]) -> str | None:
    """fluidc takes dense tensors on the CPU, all float32 or all float64.

    Under autocast, bfloat16 counts as float32: see `autocast.widened`.
    """
    counts_as = {torch.bfloat16: torch.float32} if autocast.is_on() else {}
    first: Any = getattr(tensors[0], "dtype", None)
    dtype = counts_as.get(first, first)
    for tensor in tensors:
        if reason := of_storage(tensor):
            return reason
        if counts_as.get(tensor.dtype, tensor.dtype) is not dtype or dtype not in DTYPES:
            return f"a tensor is {tensor.dtype}, and all must be float32 or all float64"
        if not tensor.numel():
            return "a tensor is empty"
    return None
