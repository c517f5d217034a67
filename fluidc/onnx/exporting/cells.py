"""ONNX's GRU and LSTM, and `dynamic_gru` and `dynamic_lstm` in terms of them.

What is refused here is exported as a `Loop` instead.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fluidc.graph_compiler.dtypes import NUMPY_DTYPES, VarType
from fluidc.graph_compiler.ops.values import Array
from fluidc.onnx.exporting.along_axes import nan_or
from fluidc.onnx.exporting.graph import Graph
from fluidc.onnx.exporting.sequences import sequences_in
from fluidc.onnx.exporting.tensors import Call, Tensor, converts, require

# ONNX's cells take others too, but OpenVINO's do not.
ACTIVATIONS = ("sigmoid", "tanh", "relu")
# A sum of this size makes a sigmoid exactly 0 or 1.
_SATURATING = 1e6


class Cell(NamedTuple):
    """Weights whose columns are in ONNX's order of gates: z, r, h or i, o, f, c."""

    kind: str
    input_weight: Array
    state_weight: Array
    bias: Array
    activations: Sequence[str]
    # PyTorch's GRU resets the state's product, which therefore has a bias of its own.
    state_bias: Array | None = None

    def run(
        self, g: Graph, x: str, lengths: str, initial: Sequence[str], reverse: bool
    ) -> tuple[str, list[str]]:
        """The hidden states of `[batch, time, width]` up to each length, and the final states.

        `lengths` is empty if every row is full, and `initial` if the states start at zero.
        """
        for name in self.activations:
            require(name in ACTIVATIONS, f"it uses the activation {name}")
        require(self.input_weight.dtype == np.float32, "onnxruntime's cells are float32")
        weights = self.input_weight, self.state_weight, self.bias
        require(all(np.isfinite(array).all() for array in weights), "its weights are not finite")
        # OpenVINO ignores the lengths, so here they only save work, and no result relies on them.
        is_mirrored = reverse and bool(lengths)
        x = g.reversed_within(x, 3, lengths) if is_mirrored else x
        cell = self
        if self.kind == "LSTM" and lengths and initial:
            cell, x = self._closed_in_padding(g, x, lengths)
        steps, finals = cell._run_nonempty(g, x, lengths, initial, reverse and not is_mirrored)
        if initial:
            counts = g.unsqueeze(lengths, [1]) if lengths else g.sizes(x, 1, 2)
            is_empty = g("Equal", counts, g.constant(0))
            finals = [g("Where", is_empty, *pair) for pair in zip(initial, finals, strict=True)]
        return g.reversed_within(steps, 3, lengths) if is_mirrored else steps, finals

    def _closed_in_padding(self, g: Graph, x: str, lengths: str) -> tuple["Cell", str]:
        """With one more input, which in the padding makes the gates keep the cell state."""
        require(self.activations[0] == "sigmoid", "its gates cannot be closed")
        is_valid = g.unsqueeze(g.below(g.sizes(x, 1, 2), lengths), [2])
        tokens = g("Where", is_valid, x, g.constant(0, VarType.FP32))
        closing = np.repeat(np.array([-_SATURATING, 0, _SATURATING, 0]), len(self.state_weight))
        cell = self._replace(input_weight=np.vstack([self.input_weight, closing]))
        return cell, g("Concat", tokens, g.cast(g("Not", is_valid), VarType.FP32), axis=2)

    def _run_nonempty(
        self, g: Graph, x: str, lengths: str, initial: Sequence[str], reverse: bool
    ) -> tuple[str, list[str]]:
        """With at least one row of one step, since onnxruntime ends the process on fewer."""
        batch, time, one = g.sizes(x, 0, 1), g.sizes(x, 1, 2), g.constant(1)
        x = g.nonempty(x, 3, VarType.FP32, [0, 1])
        if lengths:
            lengths = g("Max", g.nonempty(lengths, 1, VarType.INT64, [0]), one)
        starts = [g.nonempty(state, 2, VarType.FP32, [0]) for state in initial]
        count = 2 if self.kind == "LSTM" else 1
        state_bias = np.zeros_like(self.bias) if self.state_bias is None else self.state_bias
        weights = self.input_weight.T, self.state_weight.T, np.hstack([self.bias, state_bias])
        inputs = [
            g.swap(x, 3),
            *(g.constant(array[None], VarType.FP32) for array in weights),
            lengths and g.cast(lengths, VarType.INT32),
            *(g.unsqueeze(state, [0]) for state in starts),
        ]
        attrs: dict[str, Any] = {
            "hidden_size": len(self.state_weight),
            "direction": "reverse" if reverse else "forward",
            "activations": [name.title() for name in self.activations],
        }
        if self.state_bias is not None:
            attrs["linear_before_reset"] = 1
        steps, *finals = g.several(1 + count, self.kind, *inputs, **attrs)
        steps, finals = g.swap(g.squeeze(steps, [1]), 3), [g.squeeze(end, [0]) for end in finals]
        steps = g("Add", steps, _nans_so_far(g, x, starts, reverse))
        if lengths:
            last = g.from_each_row(steps, 3, g.unsqueeze(g("Sub", lengths, one), [1]))
        else:
            last = g.slice(steps, 1, 0, 1) if reverse else g.slice(steps, 1, -1)
        hidden = g.squeeze(last, [1])
        finals = [hidden, *(nan_or(g, state, hidden, [1]) for state in finals[1:])]
        finals = [g.slice(state, 0, 0, batch) for state in finals]
        return g.slice(g.slice(steps, 0, 0, batch), 1, 0, time), finals


def _nans_so_far(g: Graph, x: str, initial: Sequence[str], reverse: bool) -> str:
    """`[batch, time, 1]`: 0 until a row has met a NaN, and then NaN. Runtimes' cells lose it."""
    marks = nan_or(g, g.constant(0, VarType.FP32), x, [2])
    for state in initial:
        marks = nan_or(g, marks, g.unsqueeze(state, [1]), [2])
    return g("CumSum", marks, g.constant(1), reverse=int(reverse))


def _reordered(columns: Array, order: Sequence[int]) -> Array:
    """The gates of `columns`, picked in this order."""
    gates = np.split(columns, len(order), -1)
    return np.concatenate([gates[position] for position in order], -1)


def _projection(x: Tensor) -> tuple[Tensor, Array, Array]:
    """`x` as `source @ weight + bias`, so that the fc before a recurrence moves inside it."""
    width, product, bias = x.shape[1], x, np.zeros(x.shape[1], NUMPY_DTYPES[x.dtype])
    add = x.made_by("elementwise_add")
    if add and add("Y").shape == (width,) and add("Y").constant is not None:
        product, bias = add(), add("Y").known
    mul = product.made_by("mul")
    if mul and len(mul().shape) == 2 and mul("Y").constant is not None:
        return mul(), mul("Y").known, bias
    return product, np.eye(width, dtype=bias.dtype), bias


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
    require(not call.attrs["use_peepholes"], "OpenVINO ignores peepholes")
    bias = bias + call("Bias").known.ravel()
    # Fluid has candidate, input, forget, output.
    weight, state_weight, bias = (
        _reordered(array, [1, 3, 2, 0]) for array in (weight, call("Weight").known, bias)
    )
    activations = [call.attrs[f"{role}_activation"] for role in ("gate", "candidate", "cell")]
    cell = Cell("LSTM", weight, state_weight, bias, activations)
    hidden = _run_projected(g, call, cell, source)
    return hidden, Tensor("", hidden.shape, hidden.dtype, hidden.lengths)
