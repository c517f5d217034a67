"""Layers that the models share. Parameters are named, so that a peer can be given the same."""

from typing import Any

import fluidc as fluid
from fluidc.fluid_api import layers
from fluidc.fluid_api.programs.variable import Variable


def named(name: str) -> dict[str, Any]:
    return {"param_attr": f"{name}.w", "bias_attr": f"{name}.b"}


def dense(name: str, x: Variable, size: int, **options: Any) -> Variable:
    """Over the last axis."""
    return layers.fc(x, size, len(x.shape) - 1, **{**named(name), **options})


class ResetAfterGRUCell(layers.RNNCell):
    """The GRU of PyTorch and Keras, whose reset gate scales the state's product."""

    def __init__(self, name: str, width: int) -> None:
        self.name, self.width = name, width

    @property
    def state_shape(self) -> list[int]:
        return [self.width]

    def call(self, inputs: Any, states: Any, **kwargs: Any) -> tuple[Any, Any]:
        of_input = layers.split(dense(f"{self.name}.input", inputs, 3 * self.width), 3)
        of_state = layers.split(dense(f"{self.name}.state", states, 3 * self.width), 3)
        reset = layers.sigmoid(of_input[0] + of_state[0])
        update = layers.sigmoid(of_input[1] + of_state[1])
        candidate = layers.tanh(of_input[2] + reset * of_state[2])
        new = update * states + (1 - update) * candidate
        return new, new


def gru_cell(name: str, width: int, resets_after: bool) -> layers.RNNCell:
    return ResetAfterGRUCell(name, width) if resets_after else layers.GRUCell(width, **named(name))


def bidirectional_gru(name: str, x: Variable, width: int, resets_after: bool) -> Variable:
    """Over sequences with a LoD."""

    def direction(name: str, is_reverse: bool) -> Variable:
        if not resets_after:
            gates = dense(f"{name}.input", x, 3 * width)
            return layers.dynamic_gru(gates, width, is_reverse=is_reverse, **named(f"{name}.state"))
        if is_reverse:
            return layers.sequence_reverse(
                _reset_after_gru(name, layers.sequence_reverse(x), width)
            )
        return _reset_after_gru(name, x, width)

    return layers.concat([direction(f"{name}.0", False), direction(f"{name}.1", True)], 1)


def _reset_after_gru(name: str, x: Variable, width: int) -> Any:
    loop = layers.DynamicRNN()
    with loop.block():
        row, state = loop.step_input(x), loop.memory(shape=[width])
        new, _ = ResetAfterGRUCell(name, width)(row, state)
        loop.update_memory(state, new)
        loop.output(new)
    return loop()


def ragged(rows: Any, sizes: Any) -> Any:
    return fluid.create_lod_tensor(rows, [sizes.tolist()], fluid.CPUPlace())
