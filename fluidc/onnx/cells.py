"""ONNX's GRU and LSTM, and `dynamic_gru` and `dynamic_lstm` in terms of them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fluidc.graph.dtypes import VarType, as_var_type
from fluidc.onnx.graph import Call, Graph, Tensor, converts, require
from fluidc.onnx.sequences import sequences_in
from fluidc.ops.values import Array

ACTIVATIONS = ("sigmoid", "tanh", "relu", "softsign")


class Cell(NamedTuple):
    """Weights whose columns are in ONNX's order of gates: z, r, h or i, o, f, c."""

    kind: str
    input_weight: Array
    state_weight: Array
    bias: Array
    activations: Sequence[str]
    peepholes: Array | None = None

    def run(
        self, g: Graph, x: str, lengths: str, initial: Sequence[str], reverse: bool
    ) -> tuple[str, list[str]]:
        """The hidden states of `[batch, time, width]`, zero past each length, and the final states.

        `lengths` is empty if every row is full, and `initial` if the states start at zero.
        """
        for name in self.activations:
            require(name in ACTIVATIONS, f"it uses the activation {name}")
        dtype, count = as_var_type(self.bias.dtype), 1 + (self.kind == "LSTM")
        biases = np.concatenate([self.bias, np.zeros_like(self.bias)])
        inputs = [
            g.swap(x, 3),
            *(
                g.constant(a[None], dtype)
                for a in (self.input_weight.T, self.state_weight.T, biases)
            ),
            lengths and g.cast(lengths, VarType.INT32),
            *([g.unsqueeze(state, [0]) for state in initial] or [""] * count),
            *([] if self.peepholes is None else [g.constant(self.peepholes[None], dtype)]),
        ]
        attrs: dict[str, Any] = {
            "hidden_size": len(self.state_weight),
            "direction": "reverse" if reverse else "forward",
            "activations": [name.title() for name in self.activations],
        }
        steps, *finals = g.several(1 + count, self.kind, *inputs, **attrs)
        finals = [g.squeeze(state, [0]) for state in finals]
        if lengths and initial:
            # onnxruntime gives an empty sequence zeros, not its initial state.
            is_empty = g.unsqueeze(g("Equal", lengths, g.constant(0)), [1])
            finals = [g("Where", is_empty, *pair) for pair in zip(initial, finals, strict=True)]
        return g.swap(g.squeeze(steps, [1]), 3), finals


def reordered(columns: Array, order: Sequence[int]) -> Array:
    """The gates of `columns`, picked in this order."""
    gates = np.split(columns, len(order), -1)
    return np.concatenate([gates[position] for position in order], -1)


def _projection(x: Tensor) -> tuple[Tensor, Array, Array]:
    """`x` as `source @ weight + bias`, so that the fc before a recurrence moves inside it."""
    width, product, bias = x.shape[1], x, np.zeros(x.shape[1], np.float32)
    add = x.made_by("elementwise_add")
    if add and add("Y").shape == (width,) and add("Y").constant is not None:
        product, bias = add(), add("Y").known
    mul = product.made_by("mul")
    if mul and len(mul().shape) == 2 and mul("Y").constant is not None:
        return mul(), mul("Y").known, bias
    return product, np.eye(width, dtype=np.float32), bias


def _run_projected(g: Graph, call: Call, cell: Cell, source: Tensor) -> Tensor:
    initial = [call(slot).name for slot in ("H0", "C0") if slot in call.inputs]
    steps, _ = cell.run(g, source.name, source.lengths, initial, call.attrs["is_reverse"])
    return Tensor(steps, (-1, len(cell.state_weight)), source.dtype, source.lengths)


@converts("gru", "Input* H0 Weight Bias")
def gru(g: Graph, call: Call) -> Tensor:
    source, weight, bias = _projection(sequences_in(call, "Input"))
    flat, size = call("Weight").known.ravel(), call("Weight").shape[0]
    blocks = np.split(flat, [2 * size * size])
    state_weight = np.concatenate([block.reshape(size, -1) for block in blocks], 1)
    bias = bias + (call("Bias").known.ravel() if "Bias" in call.inputs else 0)
    activations, sign = (
        (call.attrs["gate_activation"], call.attrs["activation"]),
        np.ones_like(flat[: 3 * size]),
    )
    if not call.attrs["origin_mode"]:
        # ONNX keeps z * h where Fluid keeps (1 - u) * h, and 1 - sigmoid(a) = sigmoid(-a).
        require(activations[0] == "sigmoid", "without origin_mode, its gates must be sigmoid")
        sign[:size] = -1
    cell = Cell("GRU", weight * sign, state_weight * sign, bias * sign, activations)
    return _run_projected(g, call, cell, source)


@converts("lstm", "Input* H0 C0 Weight Bias")
def lstm(g: Graph, call: Call) -> tuple[Tensor, Tensor]:
    source, weight, bias = _projection(sequences_in(call, "Input"))
    own_bias, peepholes = np.split(call("Bias").known.ravel(), [len(bias)])
    # Fluid has candidate, input, forget, output; its peepholes are input, forget, output.
    weight, state_weight, bias = (
        reordered(array, [1, 3, 2, 0]) for array in (weight, call("Weight").known, bias + own_bias)
    )
    activations = [call.attrs[f"{role}_activation"] for role in ("gate", "candidate", "cell")]
    cell = Cell("LSTM", weight, state_weight, bias, activations)
    if call.attrs["use_peepholes"]:
        cell = cell._replace(peepholes=reordered(peepholes, [0, 2, 1]))
    hidden = _run_projected(g, call, cell, source)
    return hidden, Tensor("", hidden.shape, hidden.dtype, hidden.lengths)
