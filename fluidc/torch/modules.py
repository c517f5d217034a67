"""The `forward` of PyTorch's recurrent modules, which runs a marked module on fluidc.

An accelerated module differs from another only in one string among its attributes. So it keeps its
type, whatever copies it copies the mark, and its pickle names nothing of fluidc's. Importing this
file wraps the `forward` of PyTorch's three classes, which `super().forward` reaches too.
"""

from __future__ import annotations

import contextvars
import functools
import operator
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from fluidc.runtime.products import IN_8_BITS
from fluidc.torch import autocast, bridge, obstacles
from fluidc.torch.precision import WithoutGradient, in_8_bits
from fluidc.torch.stack import Stack, run_layers, weight_shapes

KINDS = (nn.GRU, nn.LSTM, nn.RNN)
# The attribute whose value is the precision. Pickles have it, so its name must stay.
MARK = "fluidc_precision"
# Of these two marks, only the first gives way to autocast and to FLAGS_precision.
BY_DEFAULT, ONLY_FLOAT32 = "float32", "only float32"
# Why a module's last call ran on PyTorch's code, or None. It is kept here so that no pickle has it.
last_obstacles: weakref.WeakKeyDictionary[nn.Module, str | None] = weakref.WeakKeyDictionary()
# PyTorch's `forward` calls these, and ours does not.
_HELPERS = ("check_input", "check_forward_args", "check_hidden_size", "permute_hidden")
_FEWEST_STEPS = {"GRU": 2, "LSTM": 2, "RNN_TANH": 3, "RNN_RELU": 3}
# Whether `torch.compile` is running a model with fluidc's backend.
is_for_backend = contextvars.ContextVar("is_for_backend", default=False)


def precision_of(module: nn.Module) -> str | None:
    """None if the module is not accelerated."""
    return module.__dict__.get(MARK)


def own_precision(mark: str) -> str | None:
    """None if it follows autocast and FLAGS_precision."""
    return {BY_DEFAULT: None, ONLY_FLOAT32: "float32"}.get(mark, mark)


def kind_of(module: nn.Module) -> Any:
    return next(kind for kind in KINDS if isinstance(module, kind))


def has_own_forward(module: nn.Module, kind: Any) -> bool:
    return "forward" in vars(module) or type(module).forward is not kind.forward


def standing_obstacle(module: nn.RNNBase) -> str | None:
    """Why it needs PyTorch's code, whatever its input."""
    if type(module) not in KINDS:
        kind = kind_of(module)
        for name in _HELPERS:
            if getattr(type(module), name) is not getattr(kind, name):
                return f"it has a {name} of its own"
    return None


def _update_flat_weights(module: nn.RNNBase) -> None:
    """PyTorch's own test takes a quarter of a frame's time, so the usual case is seen first."""
    current = map(module._parameters.get, module._flat_weights_names)
    if not all(map(operator.is_, current, module._flat_weights)):
        module._update_flat_weights()


def _is_too_short(module: nn.RNNBase, x: Any) -> bool:
    """Whether PyTorch is as fast: with few steps, there is no loop to repay the call."""
    if type(x) is not Tensor or x.dim() not in (2, 3):
        return False
    steps = x.shape[module.batch_first and x.dim() == 3]
    if steps >= _FEWEST_STEPS[module.mode]:
        return False
    if module.mode == "LSTM" and (module.hidden_size >= 128 or not torch.is_grad_enabled()):
        # PyTorch's lays out its weights anew in each call.
        return False
    # Under autocast, PyTorch's code would round a layer that must stay in float32.
    precision = own_precision(module.__dict__[MARK]) or autocast.default_precision()
    return precision == "float32" and not autocast.is_on()


def _if_it_pays(module: nn.RNNBase, input: Any, hx: Any) -> Any:
    if _is_too_short(module, input):
        last_obstacles[module] = "it has too few steps to gain from fluidc"
        return None
    return _on_fluidc(module, input, hx)


@bridge.unseen_by_dynamo
def _on_fluidc(module: nn.RNNBase, input: Any, hx: Any) -> Any:
    """None if PyTorch must compute it, or say what is wrong with it."""
    is_packed = isinstance(input, PackedSequence)
    x = input.data if is_packed else input
    states = [] if hx is None else list(hx) if isinstance(hx, (tuple, list)) else [hx]
    reason = obstacles.of_context() or standing_obstacle(module)
    if reason is None:
        _update_flat_weights(module)
        stack = Stack.of(module)
        reason = obstacles.of_tensors([x, *states, *module._flat_weights])
        reason = reason or _misfit(module, stack, input, hx, states)
    last_obstacles[module] = reason
    if reason is not None:
        return None
    run = _run_packed if is_packed else _run_padded
    output, finals = run(module, stack, input, autocast.widened(states))
    if autocast.is_on() and x.dtype is not torch.float64:
        dtypes = autocast.state_dtypes(module, x, states, is_packed)
        output = output.to(dtypes[0])
        finals = [final.to(dtype) for final, dtype in zip(finals, dtypes, strict=True)]
    return output, tuple(finals) if stack.mode == "LSTM" else finals[0]


def traces_for_backend() -> bool:
    return is_for_backend.get()


# What `torch.compiler.assume_constant_result` does, without the seconds of importing Dynamo.
vars(traces_for_backend)["_dynamo_marked_constant"] = True


def _under_dynamo(module: nn.RNNBase, input: Any, hx: Any) -> Any:
    """Dynamo traces this. It gives None where PyTorch's operator should be in the graph."""
    if not traces_for_backend():
        return None
    is_autocast = torch.is_autocast_enabled("cpu")
    if isinstance(input, PackedSequence) or precision_of(module) in IN_8_BITS or is_autocast:
        return _on_fluidc(module, input, hx)
    states = [] if hx is None else list(hx) if isinstance(hx, (tuple, list)) else [hx]
    if standing_obstacle(module):
        return None
    module._update_flat_weights()
    stack, tensors = Stack.of(module), [input, *states, *module._flat_weights]
    if obstacles.of_tensors(tensors) or _misfit(module, stack, input, hx, states):
        return None
    output, finals = _run_padded(module, stack, input, states)
    return output, tuple(finals) if stack.mode == "LSTM" else finals[0]


def layers_in_graph(
    sizes: tuple[Any, ...], dropout: float, mark: str, x: Tensor, *others: Tensor
) -> Any:
    """The one operation that Dynamo sees of a stack of layers, with its states and its weights."""
    stack = Stack(*sizes)
    count = len(stack.state_shapes())
    states, weights = list(others[:count]), list(others[count:])
    if obstacles.of_storage(x):
        # Dynamo asks for shapes with fake tensors, on which PyTorch would take every step.
        anchor = sum(tensor.flatten()[0] for tensor in (x, *others))
        width = stack.directions * states[0].shape[2]
        return tuple(
            anchor + x.new_empty(shape)
            for shape in ((*x.shape[:2], width), *(s.shape for s in states))
        )
    if obstacles.of_context():
        settings = stack.bias, stack.num_layers, dropout, True, stack.directions > 1, False
        function = getattr(torch, stack.mode.lower())
        return function(x, states if count > 1 else states[0], weights, *settings)
    precision = own_precision(mark) or autocast.default_precision()
    output, finals = run_layers(stack, x, states, weights, None, dropout, precision)
    return output, *finals


def _misfit(
    module: nn.RNNBase, stack: Stack, input: Any, hx: Any, states: list[Tensor]
) -> str | None:
    if isinstance(input, PackedSequence):
        x, sizes = input.data, input.batch_sizes.tolist()
        is_whole = sizes == sorted(sizes, reverse=True) and sum(sizes) == len(x) and sizes[-1] > 0
        fits, batch = x.dim() == 2 and is_whole, sizes[:1]
    else:
        x, fits = input, input.dim() in (2, 3)
        batch = [x.shape[not module.batch_first]] if x.dim() == 3 else []
    if hx is not None:
        fits &= isinstance(hx, Tensor) != (stack.mode == "LSTM")
        fits &= [state.shape for state in states] == stack.state_shapes(*batch)
    if not fits or x.shape[-1] != stack.input_size:
        return "its input or its state does not fit"
    if [weight.shape for weight in module._flat_weights] != weight_shapes(stack):
        return "its weights do not have the shapes that its sizes imply"
    if autocast.is_on() and any(w.dtype is torch.bfloat16 for w in module._flat_weights):
        return "its weights are torch.bfloat16, and must be float32"
    if precision_of(module) in IN_8_BITS and x.dtype is torch.float64:
        return f"int8 needs float32 weights, but they are {x.dtype}"
    return None


def _run_padded(
    module: nn.RNNBase, stack: Stack, x: Tensor, states: list[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    (x,), is_batched = autocast.widened([x]), x.dim() == 3
    swaps = is_batched and module.batch_first
    if not is_batched:
        x, states = x.unsqueeze(1), [state.unsqueeze(1) for state in states]
    x = x.transpose(0, 1) if swaps else x
    # PyTorch keeps a copy too, so a script may go on with `x += output`.
    x = x.contiguous() if torch.is_grad_enabled() else x
    states = states or [x.new_zeros(shape) for shape in stack.state_shapes(x.shape[1])]
    output, finals = _run(module, stack, x, states, None)
    if not is_batched:
        return output.squeeze(1), [final.squeeze(1) for final in finals]
    if swaps and torch.compiler.is_dynamo_compiling():
        return output.transpose(0, 1), finals
    # In place, as in PyTorch, since a view would refuse `detach_`.
    return output.transpose_(0, 1) if swaps else output, finals


def _run_packed(
    module: nn.RNNBase, stack: Stack, input: PackedSequence, states: list[Tensor]
) -> tuple[PackedSequence, list[Tensor]]:
    x, batch_sizes, order, way_back = input
    (x,), count = autocast.widened([x]), int(batch_sizes[0])
    lengths = batch_sizes.bincount().flip(0).cumsum(0)[:count].flip(0)
    if order is not None:
        states = [state.index_select(1, order) for state in states]
    states = states or [x.new_zeros(shape) for shape in stack.state_shapes(count)]
    output, finals = _run(module, stack, x, states, lengths)
    if way_back is not None:
        finals = [final.index_select(1, way_back) for final in finals]
    return PackedSequence(output, batch_sizes, order, way_back), finals


def _run(
    module: nn.RNNBase, stack: Stack, x: Tensor, states: list[Tensor], lengths: Tensor | None
) -> tuple[Tensor, list[Tensor]]:
    weights, dropout = module._flat_weights, module.dropout if module.training else 0
    mark = precision_of(module) or BY_DEFAULT
    if torch.compiler.is_dynamo_compiling():
        output, *finals = layers_in_graph(tuple(stack), dropout, mark, x, *states, *weights)
        return output, finals
    if mark not in IN_8_BITS:
        precision = own_precision(mark) or autocast.default_precision()
        return run_layers(stack, x, states, weights, lengths, dropout, precision)
    with torch.no_grad():
        output, finals = run_layers(
            stack, x, states, in_8_bits(module, weights), lengths, dropout, mark
        )
    if torch.is_grad_enabled():
        output, *finals = (
            WithoutGradient.apply(y, x, *states, *weights) for y in (output, *finals)
        )
    return output, finals


def _switching(plain: Callable[..., Any]) -> Callable[..., Any]:
    mark, ours, traced = MARK, _if_it_pays, _under_dynamo
    in_graph = torch.compiler.is_dynamo_compiling

    def forward(self: Any, input: Any, hx: Any = None) -> Any:
        if in_graph():
            result = traced(self, input, hx)
        else:
            result = ours(self, input, hx) if self.__dict__.get(mark) else None
        return plain(self, input, hx) if result is None else result

    # PyTorch's tools must take the wrapper for PyTorch's own. Dynamo goes by its file. TorchScript
    # compiles the wrapped source with the wrapper's globals, so our names are in the closure.
    place = plain.__code__
    code = forward.__code__.replace(
        co_filename=place.co_filename, co_firstlineno=place.co_firstlineno - 2
    )
    wrapper = types.FunctionType(code, plain.__globals__, None, (None,), forward.__closure__)
    return functools.update_wrapper(wrapper, plain)


for _kind in KINDS:
    _kind.forward = _switching(_kind.forward)
