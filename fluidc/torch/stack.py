"""The layers of a `torch.nn.RNNBase`, as one native call, or with gradients as one each."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fluidc.graph_compiler.ir.builder import Builder, Built
from fluidc.graph_compiler.ops.control.walks import PACKED
from fluidc.runtime.products import IN_8_BITS
from fluidc.torch import bridge, equations
from fluidc.torch.obstacles import DTYPES


class Stack(NamedTuple):
    """A module's sizes, which are all that its layers need of it."""

    mode: str
    input_size: int
    hidden_size: int
    proj_size: int
    bias: bool
    num_layers: int
    directions: int

    @staticmethod
    def of(module: torch.nn.RNNBase) -> Stack:
        sizes = module.input_size, module.hidden_size, module.proj_size
        directions = 2 if module.bidirectional else 1
        return Stack(module.mode, *sizes, module.bias, module.num_layers, directions)

    def state_shapes(self, *batch: int) -> list[tuple[int, ...]]:
        count = self.num_layers * self.directions
        h = (count, *batch, self.proj_size or self.hidden_size)
        return [h, (count, *batch, self.hidden_size)] if self.mode == "LSTM" else [h]


def weight_shapes(stack: Stack) -> list[tuple[int, ...]]:
    """In PyTorch's order."""
    gates = stack.hidden_size * {"LSTM": 4, "GRU": 3}.get(stack.mode, 1)
    width = stack.proj_size or stack.hidden_size
    shapes: list[tuple[int, ...]] = []
    for number in range(stack.num_layers):
        input_size = width * stack.directions if number else stack.input_size
        own: list[tuple[int, ...]] = [(gates, input_size), (gates, width)]
        if stack.bias:
            own += [(gates,), (gates,)]
        if stack.proj_size:
            own.append((width, stack.hidden_size))
        shapes += own * stack.directions
    return shapes


class Layer(NamedTuple):
    """Its tensors are the input, each direction's states, each one's weights, and any lengths."""

    mode: str
    directions: int
    is_packed: bool

    @property
    def state_count(self) -> int:
        return 2 if self.mode == "LSTM" else 1

    def parts(self, values: Sequence[Any]) -> tuple[Any, list[Any], list[Any], Any]:
        first_weight, stop = 1 + self.directions * self.state_count, len(values) - self.is_packed
        lengths = values[-1] if self.is_packed else None
        return values[0], list(values[1:first_weight]), list(values[first_weight:stop]), lengths

    def outputs_of(self, build: Builder, given: list[Built]) -> list[Built]:
        x, states, weights, lengths = self.parts(given)
        outputs, finals = [], []
        for direction in range(self.directions):
            own = equations.weights_of(share(weights, direction, self.directions))

            def step(inputs: list[Built], old: list[Built], own: Any = own) -> Any:
                new = equations.step(build, self.mode, inputs[0], old, own)
                return new[:1], new

            first = share(states, direction, self.directions)
            layout = PACKED if self.is_packed else "time_major"
            output, last = bridge.native_scan(
                build, step, [x], first, lengths, layout, direction == 1
            )
            outputs += output
            finals += last
        return [build("concat", outputs, axis=-1) if len(outputs) > 1 else outputs[0], *finals]

    def on_pytorch(self, *tensors: Tensor) -> list[Tensor]:
        x, states, weights, lengths = self.parts(tensors)
        kinds = [torch.stack(states[kind :: self.state_count]) for kind in range(self.state_count)]
        has_bias = len(weights) // self.directions > 3
        common = (
            kinds if len(kinds) > 1 else kinds[0],
            weights,
            has_bias,
            1,
            0.0,
            True,
            self.directions > 1,
        )
        function = getattr(torch, self.mode.lower())
        if self.is_packed:
            batch_sizes = (lengths > torch.arange(lengths[0], device="cpu")[:, None]).sum(1)
            output, *finals = function(x, batch_sizes, *common)
        else:
            output, *finals = function(x, *common, False)
        return [output, *(final[d] for d in range(self.directions) for final in finals)]


def share(values: list[Any], index: int, count: int) -> list[Any]:
    size = len(values) // count
    return values[index * size : (index + 1) * size]


@functools.lru_cache(maxsize=256)
def _native(
    stack: Stack,
    is_first: bool,
    is_packed: bool,
    dtype: torch.dtype,
    needs: tuple[bool, ...],
    precision: str,
) -> bridge.Native:
    """One layer. `needs` says which of its tensors need gradients."""
    weights = share(weight_shapes(stack), 0 if is_first else 1, stack.num_layers)
    x = (-1, weights[0][1]) if is_packed else (-1, -1, weights[0][1])
    states = [shape[1:] for shape in stack.state_shapes(-1)] * stack.directions
    shapes = [x, *states, *weights]
    inputs = [
        bridge.Input(shape, DTYPES[dtype], need) for shape, need in zip(shapes, needs, strict=True)
    ]
    for position in range(1 + len(states), len(inputs) if precision in IN_8_BITS else 0):
        inputs[position] = inputs[position]._replace(is_in_8_bits=len(shapes[position]) == 2)
    if is_packed:
        inputs.append(bridge.Input((-1,), "int64", False))
    layer = Layer(stack.mode, stack.directions, is_packed)
    return bridge.compiled(inputs, layer.outputs_of, layer.on_pytorch, precision)


@functools.lru_cache(maxsize=256)
def _whole(stack: Stack, is_packed: bool, dtype: torch.dtype, precision: str) -> bridge.Native:
    """All layers, without gradients. It takes and gives the states as `run_layers` does."""
    layer = Layer(stack.mode, stack.directions, is_packed)
    x = (-1, stack.input_size) if is_packed else (-1, -1, stack.input_size)
    inputs = [bridge.Input(shape, DTYPES[dtype], False) for shape in (x, *stack.state_shapes(-1))]
    for shape in weight_shapes(stack):
        is_in_8_bits = precision in IN_8_BITS and len(shape) == 2
        inputs.append(bridge.Input(shape, DTYPES[dtype], False, is_in_8_bits))
    if is_packed:
        inputs.append(bridge.Input((-1,), "int64", False))

    def outputs_of(build: Builder, given: list[Built]) -> list[Built]:
        kinds, stop = layer.state_count, len(given) - is_packed
        count = stack.num_layers * stack.directions
        apart = [build("unstack", state, num=count) for state in given[1 : 1 + kinds]]
        states = [state for group in zip(*apart, strict=True) for state in group]
        x, finals = given[0], []
        for number in range(stack.num_layers):
            own = share(states, number, stack.num_layers)
            weights = share(given[1 + kinds : stop], number, stack.num_layers)
            x, *last = layer.outputs_of(build, [x, *own, *weights, *given[stop:]])
            finals += last
        return [x, *(build("stack", finals[kind::kinds]) for kind in range(kinds))]

    return bridge.compiled(inputs, outputs_of, layer.on_pytorch, precision)


def run_layer(
    stack: Stack, is_first: bool, tensors: Sequence[Any], lengths: Tensor | None, precision: str
) -> tuple[Tensor, ...]:
    has_gradients = torch.is_grad_enabled()
    needs = tuple([has_gradients and tensor.requires_grad for tensor in tensors])
    native = _native(stack, is_first, lengths is not None, tensors[0].dtype, needs, precision)
    return bridge.run(native, tensors, lengths)


def run_layers(
    stack: Stack,
    x: Tensor,
    states: list[Tensor],
    weights: list[Any],
    lengths: Tensor | None,
    dropout: float,
    precision: str,
) -> tuple[Tensor, list[Tensor]]:
    """`x` is time-major, or packed with these lengths. A state is `[layers * directions, ...]`.

    In int8, which has no gradients, each matrix is an array that is held.
    """
    if not dropout and not torch.is_grad_enabled():
        whole = _whole(stack, lengths is not None, x.dtype, precision)
        output, *lasts = bridge.run(whole, [x, *states, *weights], lengths)
        return output, lasts
    by_direction = [
        state for group in zip(*(s.unbind() for s in states), strict=True) for state in group
    ]
    finals: list[Tensor] = []
    for number in range(stack.num_layers):
        if number and dropout:
            x = torch.dropout(x, dropout, True)
        own_states = share(by_direction, number, stack.num_layers)
        tensors = [x, *own_states, *share(weights, number, stack.num_layers)]
        x, *last = run_layer(stack, number == 0, tensors, lengths, precision)
        finals += last
    return x, [torch.stack(finals[kind :: len(states)]) for kind in range(len(states))]
