"""The layers of a `torch.nn.RNNBase`, each of them one native call."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fluidc import layers
from fluidc.graph.variable import Variable
from fluidc.layers.recurrence import Recurrence, unroll
from fluidc.ops.control.walks import PACKED
from fluidc.torch import bridge, equations
from fluidc.torch.precision import WithoutGradient, in_8_bits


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

    def build(self, variables: list[Variable]) -> list[Variable]:
        x, states, weights, lengths = self.parts(variables)
        outputs, finals = [], []
        for direction in range(self.directions):
            own = equations.weights_of(_share(weights, direction, self.directions))

            def call(x: Variable, old: list[Variable], own: Any = own) -> Any:
                new = equations.step(self.mode, x, old, own)
                return new[0], new

            loop = Recurrence(self.mode, PACKED if self.is_packed else "time_major")
            loop.lengths, loop.attrs["reverse"] = lengths, direction == 1
            output, last = unroll(loop, call, x, _share(states, direction, self.directions), {})
            outputs.append(output)
            finals += last
        return [layers.concat(outputs, -1) if outputs[1:] else outputs[0], *finals]

    def on_pytorch(self, *tensors: Tensor) -> list[Tensor]:
        x, states, weights, lengths = self.parts(tensors)
        kinds = [torch.stack(states[kind :: self.state_count]) for kind in range(self.state_count)]
        has_bias = len(weights) // self.directions > 3
        common = (
            kinds if kinds[1:] else kinds[0],
            weights,
            has_bias,
            1,
            0.0,
            True,
            self.directions > 1,
        )
        function = getattr(torch, self.mode.lower())
        if self.is_packed:
            batch_sizes = (lengths > torch.arange(lengths[0])[:, None]).sum(1)
            output, *finals = function(x, batch_sizes, *common)
        else:
            output, *finals = function(x, *common, False)
        return [output, *(final[d] for d in range(self.directions) for final in finals)]


def _share(values: list[Any], index: int, count: int) -> list[Any]:
    size = len(values) // count
    return values[index * size : (index + 1) * size]


@functools.lru_cache(maxsize=256)
def _native(layer: Layer, inputs: tuple[bridge.Input, ...]) -> bridge.Native:
    return bridge.compiled(inputs, layer.build)


def run_layers(
    module: torch.nn.RNNBase, x: Tensor, states: list[Tensor], lengths: Tensor | None
) -> tuple[Tensor, list[Tensor]]:
    """`x` is time-major, or packed with these lengths. A state is `[layers * directions, ...]`."""
    weights = module._flat_weights
    if module.precision != "int8":
        return _run(module, x, states, weights, lengths)
    with torch.no_grad():
        output, finals = _run(module, x, states, in_8_bits(module, weights), lengths)
    if torch.is_grad_enabled():
        output, *finals = (
            WithoutGradient.apply(y, x, *states, *weights) for y in (output, *finals)
        )
    return output, finals


def _run(
    module: torch.nn.RNNBase,
    x: Tensor,
    states: list[Tensor],
    factors: list[Any],
    lengths: Tensor | None,
) -> tuple[Tensor, list[Tensor]]:
    layer = Layer(module.mode, 1 + module.bidirectional, lengths is not None)
    by_direction = [
        state for group in zip(*(s.unbind() for s in states), strict=True) for state in group
    ]
    finals: list[Tensor] = []
    for number in range(module.num_layers):
        if number and module.training and module.dropout:
            x = torch.dropout(x, module.dropout, True)
        own_states = _share(by_direction, number, module.num_layers)
        own_weights = _share(module._flat_weights, number, module.num_layers)
        tensors = [x, *own_states, *_share(factors, number, module.num_layers)]
        inputs = [bridge.declared(x, x.dim() - 1), *(bridge.declared(s, 1) for s in own_states)]
        inputs += map(bridge.declared, own_weights)
        if lengths is not None:
            tensors.append(lengths)
            inputs.append(bridge.declared(lengths, 1))
        x, *last = bridge.run(_native(layer, tuple(inputs)), layer.on_pytorch, tensors)
        finals += last
    return x, [torch.stack(finals[kind :: len(states)]) for kind in range(len(states))]
