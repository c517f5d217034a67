"""PyTorch's recurrent modules, with a `forward` that runs on fluidc where it can."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.utils.rnn import PackedSequence

from fluidc.torch import bridge
from fluidc.torch.stack import run_layers

# Why a module's last call ran on PyTorch's code. It is kept here so that no pickle has it.
last_obstacles: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
_MISFIT = "its input or its state does not fit"


class Accelerated(nn.RNNBase):
    """Comes before one of PyTorch's three classes among a module's bases."""

    # That of the weights' products. `accelerate` sets it.
    precision = "float32"

    def forward(self, input: Any, hx: Any = None) -> Any:
        if isinstance(input, fx.Proxy) and _is_only_a_layer(self):
            # `symbolic_trace` keeps only PyTorch's own classes whole.
            tracer: Any = input.tracer
            if path := tracer.path_of_module(self):
                return tracer.create_proxy("call_module", path, (input, hx), {})
        result = None if torch.compiler.is_exporting() else _on_fluidc(self, input, hx)
        return super().forward(input, hx) if result is None else result

    def __prepare_scriptable__(self) -> nn.Module:
        """TorchScript gets PyTorch's own class, on the same parameters."""
        plain: Any = object.__new__(type(self).__bases__[-1])
        plain.__dict__.update(self.__dict__)
        return plain


class GRU(Accelerated, nn.GRU):
    """`torch.nn.GRU`, with the same arguments, parameters and results."""

    __module__ = "fluidc.torch"


class LSTM(Accelerated, nn.LSTM):
    """`torch.nn.LSTM`, with the same arguments, parameters and results."""

    __module__ = "fluidc.torch"


class RNN(Accelerated, nn.RNN):
    """`torch.nn.RNN`, with the same arguments, parameters and results."""

    __module__ = "fluidc.torch"


def _is_only_a_layer(module: nn.Module) -> bool:
    """Whether calling it runs nothing of the user's."""
    has_hooks = module._forward_hooks or module._forward_pre_hooks
    return getattr(module.forward, "__func__", None) is Accelerated.forward and not has_hooks


@bridge.unseen_by_dynamo
def _on_fluidc(module: nn.RNNBase, input: Any, hx: Any) -> Any:
    """None if PyTorch must compute it, or say what is wrong with it."""
    is_packed = isinstance(input, PackedSequence)
    x = input.data if is_packed else input
    given = [] if hx is None else list(hx) if isinstance(hx, tuple | list) else [hx]
    reason = bridge.obstacle([x, *given])
    if reason is None:
        module._update_flat_weights()
        reason = bridge.obstacle([x, *module._flat_weights]) or _misfit(module, input, hx, given)
    if reason is not None:
        last_obstacles[module] = reason
        return None
    if last_obstacles:
        last_obstacles.pop(module, None)
    run = _run_packed if is_packed else _run_padded
    output, finals = run(module, input, given)
    return output, tuple(finals) if module.mode == "LSTM" else finals[0]


def _state_shapes(module: nn.RNNBase, *batch: int) -> list[tuple[int, ...]]:
    widths = [module.proj_size or module.hidden_size]
    widths += [module.hidden_size] if module.mode == "LSTM" else []
    return [(module.num_layers * (1 + module.bidirectional), *batch, width) for width in widths]


def _misfit(module: nn.RNNBase, input: Any, hx: Any, given: list[Tensor]) -> str | None:
    if isinstance(input, PackedSequence):
        x, sizes = input.data, input.batch_sizes.tolist()
        is_whole = sizes == sorted(sizes, reverse=True) and sum(sizes) == len(x) and sizes[-1] > 0
        fits, batch = x.dim() == 2 and is_whole, sizes[:1]
    else:
        x, fits = input, input.dim() in (2, 3)
        batch = [x.shape[not module.batch_first]] if x.dim() == 3 else []
    if hx is not None:
        fits &= isinstance(hx, Tensor) != (module.mode == "LSTM")
        fits &= [state.shape for state in given] == _state_shapes(module, *batch)
    return None if fits and x.shape[-1] == module.input_size else _MISFIT


def _run_padded(module: nn.RNNBase, x: Tensor, states: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
    is_batched, swaps = x.dim() == 3, x.dim() == 3 and module.batch_first
    if not is_batched:
        x, states = x.unsqueeze(1), [state.unsqueeze(1) for state in states]
    x = x.transpose(0, 1) if swaps else x
    # PyTorch keeps a copy too, so a script may go on with `x += output`.
    x = x.contiguous() if torch.is_grad_enabled() else x
    states = states or [x.new_zeros(shape) for shape in _state_shapes(module, x.shape[1])]
    output, finals = run_layers(module, x, states, None)
    if not is_batched:
        return output.squeeze(1), [final.squeeze(1) for final in finals]
    # In place, as in PyTorch, since a view would refuse `detach_`.
    return output.transpose_(0, 1) if swaps else output, finals


def _run_packed(
    module: nn.RNNBase, input: PackedSequence, states: list[Tensor]
) -> tuple[PackedSequence, list[Tensor]]:
    x, batch_sizes, order, way_back = input
    count = int(batch_sizes[0])
    lengths = batch_sizes.bincount().flip(0).cumsum(0)[:count].flip(0)
    if order is not None:
        states = [state.index_select(1, order) for state in states]
    states = states or [x.new_zeros(shape) for shape in _state_shapes(module, count)]
    output, finals = run_layers(module, x, states, lengths)
    if way_back is not None:
        finals = [final.index_select(1, way_back) for final in finals]
    return PackedSequence(output, batch_sizes, order, way_back), finals
