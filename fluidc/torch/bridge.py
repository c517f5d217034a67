"""A fluidc program as a node of PyTorch's autograd. Tensors and arrays share their memory."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from fluidc._kernels import threads
from fluidc.graph import unique_name
from fluidc.graph.defaults import program_guard
from fluidc.graph.program import Program
from fluidc.graph.variable import Variable
from fluidc.layers.inputs import checked_data
from fluidc.runtime.functions import Function
from fluidc.training.backward import gradients

Result = TypeVar("Result")
DTYPES = {torch.float32: "float32", torch.float64: "float64"}
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
# Layers build into the default program, of which a process has one.
_building = threading.Lock()


class Input(NamedTuple):
    """A tensor as a program declares it."""

    shape: tuple[int, ...]
    dtype: str
    needs_gradient: bool


class Native(NamedTuple):
    function: Function
    # The positions of the inputs that the function gives gradients for.
    differentiated: list[int]


def declared(tensor: Tensor, open_axes: int = 0) -> Input:
    """Its first `open_axes` sizes may change from call to call."""
    shape = (-1,) * open_axes + tuple(tensor.shape[open_axes:])
    needs_gradient = tensor.requires_grad and torch.is_grad_enabled()
    return Input(shape, DTYPES.get(tensor.dtype, "int64"), needs_gradient)


def compiled(inputs: Sequence[Input], build: Callable[[list[Variable]], list[Variable]]) -> Native:
    """`build` makes the outputs, with layers, from a variable for each input."""
    program = Program()
    with _building, program_guard(program, Program()), unique_name.guard():
        given = [checked_data(f"input{i}", x.shape or [1], x.dtype) for i, x in enumerate(inputs)]
        wanted = [position for position, x in enumerate(inputs) if x.needs_gradient]
        for position in wanted:
            given[position].stop_gradient = False
        outputs = build(given)
        seeds = [checked_data(f"seed{i}", y.shape, y.dtype) for i, y in enumerate(outputs)]
        found = gradients(outputs, [given[p] for p in wanted], seeds) if wanted else []
    reached = {
        p: gradient for p, gradient in zip(wanted, found, strict=True) if gradient is not None
    }
    names = ([v.name for v in group] for group in (given, outputs, seeds, reached.values()))
    return Native(Function(program, *names), list(reached))


def obstacle(tensors: Sequence[Any]) -> str | None:
    """Why these floating-point tensors need PyTorch's own code here and now."""
    if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
        return "a torch.func transform or forward-mode differentiation is active"
    if torch.jit.is_tracing() or torch._C._len_torch_dispatch_stack():
        return "it is being traced"
    if torch.is_autocast_enabled("cpu"):
        return "autocast is on"
    for tensor in tensors:
        if type(tensor) not in _PLAIN_TYPES or tensor.layout != torch.strided or tensor.is_nested:
            return f"it was given a {type(tensor).__name__} that is not a plain dense tensor"
        if not tensor.is_cpu:
            return f"a tensor is on {tensor.device}"
        if tensor.dtype not in DTYPES or tensor.dtype != tensors[0].dtype:
            return f"a tensor is {tensor.dtype}, and all must be float32 or all float64"
        if not tensor.numel():
            return "a tensor is empty"
    return None


def unseen_by_dynamo(function: Callable[..., Result]) -> Callable[..., Result]:
    """`torch.compile` leaves it alone. Asking for that takes seconds, unless dynamo is loaded."""
    disabled = functools.cache(lambda: torch.compiler.disable(function))

    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Result:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(function)(*arguments, **options)
        return (disabled() if "torch._dynamo" in sys.modules else function)(*arguments, **options)

    return call


@contextlib.contextmanager
def _pytorchs_threads() -> Iterator[None]:
    own, wanted = threads.get_count(), torch.get_num_threads()
    if own == wanted:
        yield
        return
    threads.set_count(wanted)
    try:
        yield
    finally:
        threads.set_count(own)


def _arrays(tensors: Sequence[Any]) -> list[Any]:
    arrays = (t.numpy(force=True) if isinstance(t, Tensor) else t for t in tensors)
    return [array if array.ndim else array[None] for array in arrays]


def _forward(native: Native, tensors: Sequence[Tensor]) -> tuple[tuple[Tensor, ...], list[Any]]:
    with _pytorchs_threads():
        outputs, residuals = native.function.forward(_arrays(tensors))
    return tuple(map(torch.from_numpy, outputs)), residuals


def run(
    native: Native, plain: Callable[..., Sequence[Tensor]], tensors: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    """`plain` is the same function in PyTorch, for the gradients that fluidc cannot give."""
    if native.differentiated:
        return _Differentiated.apply(native, plain, *tensors)
    return _forward(native, tensors)[0]


class _Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, native: Native, plain: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        # On a saved tensor, the residuals are freed when PyTorch frees its own.
        carrier: Any = torch.empty(0)
        outputs, carrier.residuals = _forward(native, tensors)
        ctx.native, ctx.plain = native, plain
        ctx.save_for_backward(carrier, *tensors)
        return outputs

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor) -> tuple[Tensor | None, ...]:
        native, (carrier, *tensors) = ctx.native, ctx.saved_tensors
        sources = [tensors[position] for position in native.differentiated]
        is_batched = any(map(torch._C._functorch.is_legacy_batchedtensor, seeds))
        needs_graph = torch.is_grad_enabled()
        if needs_graph or is_batched or obstacle(seeds) or not hasattr(carrier, "residuals"):
            found = _by_pytorch(ctx.plain, tensors, native.differentiated, seeds, needs_graph)
        else:
            with _pytorchs_threads():
                arrays = native.function.backward(_arrays(seeds), carrier.residuals)
            found = [
                torch.from_numpy(a.reshape(s.shape)) for a, s in zip(arrays, sources, strict=True)
            ]
        by_position = dict(zip(native.differentiated, found, strict=True))
        return None, None, *map(by_position.get, range(len(tensors)))


def _by_pytorch(
    plain: Callable[..., Sequence[Tensor]],
    tensors: list[Tensor],
    sources: list[int],
    seeds: Sequence[Tensor],
    needs_graph: bool,
) -> Sequence[Tensor | None]:
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        # A tensor that comes twice, or that another comes from, must count once in each place.
        for position in sources:
            tensor = tensors[position]
            tensors[position] = (
                tensor.view_as(tensor) if tensor.requires_grad else tensor.detach().requires_grad_()
            )
        pairs = [pair for pair in zip(plain(*tensors), seeds, strict=True) if pair[0].requires_grad]
        outputs, seeds = zip(*pairs, strict=True)
        wanted = [tensors[position] for position in sources]
        return torch.autograd.grad(
            outputs, wanted, seeds, create_graph=needs_graph, allow_unused=True
        )
