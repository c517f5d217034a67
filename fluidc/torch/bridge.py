"""A fluidc graph as a node of PyTorch's autograd. Tensors and arrays share their memory.

The rest of the package builds and runs its graphs only through `compiled` and `run`.
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable, Sequence, Set
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from fluidc._kernels import threads
from fluidc.graph_compiler.compiling import Function, compile, detached
from fluidc.graph_compiler.ir.builder import Builder, Built, ScanStep
from fluidc.torch import obstacles

Result = TypeVar("Result")
# For each output, the positions of the inputs that its gradient reaches.
Reach = Sequence[Set[int]]


class Input(NamedTuple):
    """A tensor as a graph declares it. A size of -1 may change from call to call."""

    shape: tuple[int, ...]
    dtype: str
    needs_gradient: bool
    is_in_8_bits: bool = False


class Native(NamedTuple):
    function: Function
    # The positions of the inputs that the function gives gradients for.
    differentiated: list[int]
    # The same function in PyTorch, for the gradients that fluidc cannot give.
    plain: Callable[..., Sequence[Tensor]]
    # The same without gradients. If it is given, the backward pass computes the residuals again.
    forward_only: Native | None = None


def compiled(
    inputs: Sequence[Input],
    outputs_of: Callable[[Any, list[Built]], list[Built]],
    plain: Callable[..., Sequence[Tensor]],
    precision: str,
    builder: type[Builder] = Builder,
) -> Native:
    """`outputs_of` is given a value for each input. The gradients follow a pause."""
    build, given = builder(), []
    build.precision = "" if precision == "float32" else precision
    for position, x in enumerate(inputs):
        declare = build.weight if x.is_in_8_bits else build.input
        given.append(declare(f"input{position}", x.shape or (1,), x.dtype))
    results = outputs_of(build, given)
    is_reached = build.depends_on(results, given)
    wanted = [p for p, x in enumerate(inputs) if x.needs_gradient and is_reached[p]]
    if wanted:
        pairs = [
            pair for pair in zip(results, build.pause(results), strict=True) if pair[0].is_real
        ]
        targets, seeds = zip(*pairs, strict=True)
        results = build.gradients(targets, [given[p] for p in wanted], seeds)
    return Native(compile(build.finish(results)), wanted, plain)


def native_scan(
    build: Builder,
    step: ScanStep,
    inputs: list[Built],
    states: list[Built],
    lengths: Built | None,
    layout: str,
    reverse: bool,
) -> tuple[list[Built], list[Built]]:
    """A run raises NoCompiledForm unless it is compiled. Past a row's length, it outputs zeros."""
    settings = {"reverse": reverse, "native_only": True, "unread_padding": lengths is not None}
    return build.scan(step, inputs, states, lengths, layout, **settings)


def unseen_by_dynamo(function: Callable[..., Result]) -> Callable[..., Result]:
    """`torch.compile` leaves it alone. Asking for that takes seconds, unless dynamo is loaded."""
    disabled = functools.cache(lambda: torch.compiler.disable(function))

    @functools.wraps(function)
    def call(*arguments: Any) -> Result:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(function)(*arguments)
        return (disabled() if "torch._dynamo" in sys.modules else function)(*arguments)

    return call


def run(
    native: Native, tensors: Sequence[Any], lengths: Tensor | None, reach: Reach | None = None
) -> tuple[Tensor, ...]:
    """The lengths, if any, are the last input. Without `reach`, each output reaches every input."""
    counts = [] if lengths is None else [lengths]
    if native.differentiated:
        return _Differentiated.apply(native, counts, reach, *tensors)
    return _forward(native, [*tensors, *counts])[0]


def _on_pytorchs_threads(function: Callable[..., Result], *arguments: Any) -> Result:
    own, wanted = threads.get_count(), torch.get_num_threads()
    if own == wanted:
        return function(*arguments)
    threads.set_count(wanted)
    try:
        return function(*arguments)
    finally:
        threads.set_count(own)


def _arrays(tensors: Sequence[Any]) -> list[Any]:
    arrays = [t if type(t) is np.ndarray else t.numpy(force=True) for t in tensors]
    return [array if array.ndim else array[None] for array in arrays]


def _forward(native: Native, tensors: Sequence[Any]) -> tuple[tuple[Tensor, ...], Any]:
    """The outputs, and the paused run if it has a gradient."""
    arrays = _arrays(tensors)
    outcome = _on_pytorchs_threads(native.function.run, list(arrays))
    if type(outcome) is list:
        outputs, paused = outcome[0], None
    else:
        outputs, paused = outcome.values, outcome._replace(values=[])
        # The caller may write to an output, so the gradient must not read that very array.
        arrays += paused.rest.held()
    return tuple(map(torch.from_numpy, detached(outputs, arrays))), paused


class _Keeper(np.ndarray):
    """The memory of a saved tensor. The residuals that it keeps are freed when that tensor is.

    A saved-tensor hook sees only an ordinary number. If it gives back the same memory, or what
    `checkpoint` has computed again, the residuals are found by the address.
    """

    residuals: Any


_keepers: weakref.WeakValueDictionary[int, _Keeper] = weakref.WeakValueDictionary()


def _carrying(residuals: Any) -> Tensor:
    keeper = np.ones(1, np.float32).view(_Keeper)
    keeper.residuals = residuals
    carrier = torch.from_numpy(keeper)
    _keepers[carrier.data_ptr()] = keeper
    return carrier


class _Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, native: Native, counts: list[Tensor], reach: Reach | None, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        outputs, residuals = _forward(native.forward_only or native, [*tensors, *counts])
        # Lengths are not saved as tensors, since a hook might round them.
        ctx.native, ctx.counts, ctx.reach = native, counts, reach
        ctx.save_for_backward(_carrying(residuals), *tensors)
        if reach is not None:
            ctx.set_materialize_grads(False)
            ctx.layouts = [(output.shape, output.dtype) for output in outputs]
            pairs = zip(outputs, reach, strict=True)
            ctx.mark_non_differentiable(*(output for output, found in pairs if not found))
        return outputs

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
        native, (carrier, *tensors) = ctx.native, ctx.saved_tensors
        found = None
        if not _needs_pytorch([seed for seed in seeds if seed is not None], tensors):
            found = _by_fluidc(ctx, carrier, tensors, seeds)
        if found is None:
            found = _by_pytorch(native, tensors + ctx.counts, seeds)
        by_position = dict(zip(native.differentiated, found, strict=True))
        if ctx.reach is not None:
            pairs = zip(ctx.reach, seeds, strict=True)
            reached = set().union(*(sources for sources, seed in pairs if seed is not None))
            by_position = {position: by_position.get(position) for position in reached}
        return None, None, None, *map(by_position.get, range(len(tensors)))


def _by_fluidc(
    ctx: Any, carrier: Tensor, tensors: list[Tensor], seeds: Sequence[Tensor | None]
) -> Sequence[Tensor | None] | None:
    """None if the zeros that stand for a missing seed may have met an infinite derivative."""
    native, keeper = ctx.native, _keepers.get(carrier.data_ptr())
    residuals = None if keeper is None else keeper.residuals
    if residuals is None:
        residuals = _forward(native, tensors + ctx.counts)[1]
    filled = [
        _zeros(*ctx.layouts[position]) if seed is None else seed
        for position, seed in enumerate(seeds)
    ]
    given = _arrays(filled)
    arrays = detached(_on_pytorchs_threads(native.function.resume, residuals, given)[0], given)
    is_unused = any(seed is None and ctx.reach[position] for position, seed in enumerate(seeds))
    if is_unused and any(np.isnan(array.max()) for array in arrays):
        return None
    pairs = zip(native.differentiated, arrays, strict=True)
    return [torch.from_numpy(array.reshape(tensors[position].shape)) for position, array in pairs]


def _zeros(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.zeros(shape, dtype=dtype, device="cpu")


def _needs_pytorch(seeds: list[Tensor], tensors: list[Tensor]) -> bool:
    if torch.is_grad_enabled() or any(map(torch._C._functorch.is_legacy_batchedtensor, seeds)):
        return True
    return bool(obstacles.of_context() or any(map(obstacles.of_storage, tensors + seeds)))


def _by_pytorch(
    native: Native, tensors: list[Tensor], seeds: Sequence[Tensor | None]
) -> Sequence[Tensor | None]:
    needs_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        # A tensor that comes twice, or that another comes from, must count once in each place.
        for position in native.differentiated:
            tensor = tensors[position]
            tensors[position] = (
                tensor.view_as(tensor) if tensor.requires_grad else tensor.detach().requires_grad_()
            )
        pairs = zip(native.plain(*tensors), seeds, strict=True)
        seeded = [(y, seed) for y, seed in pairs if seed is not None and y.requires_grad]
        outputs, seeds = [y for y, _ in seeded], [seed for _, seed in seeded]
        wanted = [tensors[position] for position in native.differentiated]
        return torch.autograd.grad(
            outputs, wanted, seeds, create_graph=needs_graph, allow_unused=True
        )
