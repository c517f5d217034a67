"""PyTorch's cells in fluidc's layers. Weights have PyTorch's layout and order of gates."""

from __future__ import annotations

from typing import NamedTuple

from fluidc.fluid_api import layers
from fluidc.fluid_api.programs.variable import Variable


class Weights(NamedTuple):
    of_input: Variable
    of_state: Variable
    input_bias: Variable | None = None
    state_bias: Variable | None = None
    projection: Variable | None = None


def linear(x: Variable, weight: Variable, bias: Variable | None = None) -> Variable:
    product = layers.matmul(x, weight, transpose_y=True)
    return product if bias is None else product + bias


def step(mode: str, x: Variable, states: list[Variable], weights: Weights) -> list[Variable]:
    """The new `[h]`, or `[h, c]`, for one of the modes of `torch.nn.RNNBase`."""
    h = states[0]
    if mode == "GRU":
        x_reset, x_keep, x_new = layers.split(linear(x, weights.of_input, weights.input_bias), 3)
        h_reset, h_keep, h_new = layers.split(linear(h, weights.of_state, weights.state_bias), 3)
        candidate = layers.tanh(x_new + layers.sigmoid(x_reset + h_reset) * h_new)
        keep = layers.sigmoid(x_keep + h_keep)
        return [keep * h + (1 - keep) * candidate]
    biases = [bias for bias in (weights.input_bias, weights.state_bias) if bias is not None]
    total = linear(x, weights.of_input, layers.sums(biases) if biases else None)
    total = total + linear(h, weights.of_state)
    if mode != "LSTM":
        return [layers.relu(total) if mode == "RNN_RELU" else layers.tanh(total)]
    write, forget, candidate, read = layers.split(total, 4)
    c = layers.sigmoid(forget) * states[1] + layers.sigmoid(write) * layers.tanh(candidate)
    h = layers.sigmoid(read) * layers.tanh(c)
    return [h if weights.projection is None else linear(h, weights.projection), c]


def weights_of(variables: list[Variable]) -> Weights:
    """From one direction of one layer, in PyTorch's order: an odd one out is the projection."""
    pairs, projection = variables[: len(variables) // 2 * 2], variables[len(variables) // 2 * 2 :]
    return Weights(*pairs)._replace(projection=next(iter(projection), None))
