"""PyTorch's cells in fluidc's operators. Weights have PyTorch's layout and order of gates."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

# A Builder's value, or a program's variable.
Symbol = Any
# Applies an operator, as a Builder does.
Build = Callable[..., Any]


class Weights(NamedTuple):
    of_input: Symbol
    of_state: Symbol
    input_bias: Symbol | None = None
    state_bias: Symbol | None = None
    projection: Symbol | None = None


def linear(build: Build, x: Symbol, weight: Symbol, bias: Symbol | None = None) -> Symbol:
    product = build("matmul", x, weight, transpose_y=True)
    return product if bias is None else product + bias


def step(
    build: Build, mode: str, x: Symbol, states: list[Symbol], weights: Weights
) -> list[Symbol]:
    """The new `[h]`, or `[h, c]`, for one of the modes of `torch.nn.RNNBase`."""
    h = states[0]
    if mode == "GRU":
        from_input = linear(build, x, weights.of_input, weights.input_bias)
        x_reset, x_keep, x_new = build("split", from_input, num=3, axis=-1)
        from_state = linear(build, h, weights.of_state, weights.state_bias)
        h_reset, h_keep, h_new = build("split", from_state, num=3, axis=-1)
        candidate = build("tanh", x_new + build("sigmoid", x_reset + h_reset) * h_new)
        keep = build("sigmoid", x_keep + h_keep)
        return [keep * h + (1 - keep) * candidate]
    biases = [bias for bias in (weights.input_bias, weights.state_bias) if bias is not None]
    total = linear(build, x, weights.of_input, build("sum", biases) if biases else None)
    total = total + linear(build, h, weights.of_state)
    if mode != "LSTM":
        return [build("relu" if mode == "RNN_RELU" else "tanh", total)]
    write, forget, candidate, read = build("split", total, num=4, axis=-1)
    c = build("sigmoid", forget) * states[1] + build("sigmoid", write) * build("tanh", candidate)
    h = build("sigmoid", read) * build("tanh", c)
    return [h if weights.projection is None else linear(build, h, weights.projection), c]


def weights_of(symbols: list[Symbol]) -> Weights:
    """From one direction of one layer, in PyTorch's order: an odd one out is the projection."""
    pairs, projection = symbols[: len(symbols) // 2 * 2], symbols[len(symbols) // 2 * 2 :]
    return Weights(*pairs)._replace(projection=next(iter(projection), None))
