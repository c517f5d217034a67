"""RNN, GRU and LSTM, as scans of their equations."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from fluidc.onnx.importing import views
from fluidc.onnx.importing.arithmetic import Flag
from fluidc.onnx.importing.building import Build, Tensor, dtype_of, rank
from fluidc.onnx.importing.layers import affine
from fluidc.onnx.importing.model import Node
from fluidc.onnx.importing.scanning import scanned
from fluidc.onnx.importing.sizes import are_equal, cast, common_element, size, sizes, static
from fluidc.onnx.importing.table import converter
from fluidc.onnx.importing.views import along, picked, sliced, transposed

Direction = Literal["forward", "reverse", "bidirectional"]
Activation = Callable[[Tensor], Tensor]
# (the input, the states) -> the new states, of which the first is the output
Cell = Callable[[Tensor, list[Tensor]], list[Tensor]]
# The engine's operator, and for alpha and beta: its attribute, and ONNX's default.
_ACTIVATIONS: dict[str, tuple[str, dict[str, float]]] = {
    "relu": ("relu", {}),
    "tanh": ("tanh", {}),
    "sigmoid": ("sigmoid", {}),
    "softsign": ("softsign", {}),
    "softplus": ("softplus", {}),
    "affine": ("scale", {"scale": 1.0, "bias": 0.0}),
    "leakyrelu": ("leaky_relu", {"alpha": 0.01}),
    "thresholdedrelu": ("thresholded_relu", {"threshold": 1.0}),
    "scaledtanh": ("stanh", {"scale_b": 1.0, "scale_a": 1.0}),
    "hardsigmoid": ("hard_sigmoid", {"slope": 0.2, "offset": 0.5}),
    "elu": ("elu", {"alpha": 1.0}),
}


class Weights(NamedTuple):
    """Those of one direction. The matrices have a column for each gate's unit."""

    of_input: Tensor
    of_state: Tensor
    input_bias: Tensor
    state_bias: Tensor
    position: int

    @property
    def bias(self) -> Tensor:
        return None if self.input_bias is None else self.input_bias + self.state_bias


def unknown_activations(node: Node, opset: int) -> str:
    names = [name for name in node.attrs.get("activations", ()) if name.lower() not in _ACTIVATIONS]
    return f"with the activation {names[0]:.40}" if names else ""


def _activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> list[Activation]:
    """Only those that have an alpha or a beta take one from the lists."""
    numbers = iter(alphas), iter(betas)

    def activation(name: str) -> Activation:
        type, defaults = _ACTIVATIONS[name.lower()]
        attrs = {key: next(numbers[i], defaults[key]) for i, key in enumerate(defaults)}
        return lambda x: x.builder(type, x, **attrs)

    return list(map(activation, names))


def _clipped(x: Tensor, bound: float | None) -> Tensor:
    return x if bound is None else x.builder("clip", x, min=-bound, max=bound)


def _weights(w: Tensor, r: Tensor, b: Tensor, position: int, dtype: Any) -> Weights:
    matrices = [transposed(cast(picked(m, 0, position), dtype), [1, 0]) for m in (w, r)]
    biases = [None, None]
    if b is not None:
        biases = b.builder("split", cast(picked(b, 0, position), dtype), num=2)
    return Weights(matrices[0], matrices[1], biases[0], biases[1], position)


def _layer(
    cell_for: Callable[[Weights], Cell],
    gates: int,
    inputs: Sequence[Tensor],
    initial: Sequence[Tensor],
    direction: str,
    hidden_size: int | None,
    layout: int,
) -> list[Tensor]:
    """The outputs of all steps, and the last of each state."""
    x, w, r, b, lengths = inputs
    build, given_dtype = x.builder, dtype_of(x)
    backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    count, hidden = len(backwards), hidden_size or static(size(r, -1))
    if rank(x) != 3 or [static(n) for n in sizes(r)] != [count, gates * hidden, hidden]:
        raise ValueError(f"expected 3 axes, and weights for {count} x {hidden} units")
    dtype = np.promote_types(given_dtype, np.float32)
    x = cast(transposed(x, [1, 0, 2]) if layout else x, dtype)
    if lengths is not None and are_equal(common_element(lengths), x.shape[0]):
        lengths = None
    if lengths is not None:
        lengths = views.checked_lengths(lengths, size(x, 0))
    zeros = views.filled(build, [size(x, 1), hidden], 0, dtype)
    outputs, finals = [], []
    for position, reverse in enumerate(backwards):
        cell = cell_for(_weights(w, r, b, position, dtype))
        states = [zeros if s is None else cast(picked(s, layout, position), dtype) for s in initial]

        def step(xs: list[Tensor], states: list[Tensor], cell: Cell = cell) -> Any:
            new = cell(xs[0], states)
            return new[:1], new

        (output,), last = scanned(step, [x], states, lengths, reverse)
        outputs.append(output)
        finals.append(last)
    # Side by side, which is how the next layer takes them.
    y = views.joined(outputs, 2)
    lasts = [views.stacked(each, layout) for each in zip(*finals, strict=True)]
    if lengths is not None:
        y, lasts = _without_padding(y, lasts, lengths, layout)
    y = views.reshaped(y, [size(x, 0), size(x, 1), count, hidden])
    y = transposed(y, [1, 0, 2, 3] if layout else [0, 2, 1, 3])
    return [cast(result, given_dtype) for result in (y, *lasts)]


def _without_padding(
    y: Tensor, lasts: list[Tensor], lengths: Tensor, layout: int
) -> tuple[Tensor, list[Tensor]]:
    """As in onnxruntime, outputs past a length are zeros, and so are an empty sequence's states."""
    build = y.builder
    steps, zero = along(views.positions(build, size(y, 0)), 0, 3), build.like(0, y)
    has_steps = along(lengths > 0, 1 - layout, 3)
    return (
        build("select", steps < along(lengths, 1, 3), y, zero),
        [build("select", has_steps, state, zero) for state in lasts],
    )


@converter("RNN", unknown_activations)
def rnn(
    build: Build,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor = None,
    lengths: Tensor = None,
    h: Tensor = None,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    layout: Flag = 0,
) -> list[Tensor]:
    functions = _activations(activations or ["tanh"] * 2, activation_alpha, activation_beta)

    def cell_for(weights: Weights) -> Cell:
        activate, bias = functions[weights.position], weights.bias

        def cell(x: Tensor, states: list[Tensor]) -> list[Tensor]:
            sums = affine(x, weights.of_input, bias) + affine(states[0], weights.of_state)
            return [activate(_clipped(sums, clip))]

        return cell

    return _layer(cell_for, 1, (x, w, r, b, lengths), [h], direction, hidden_size, layout)


@converter("GRU", unknown_activations)
def gru(
    build: Build,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor = None,
    lengths: Tensor = None,
    h: Tensor = None,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    layout: Flag = 0,
    linear_before_reset: int = 0,
) -> list[Tensor]:
    names = activations or ["sigmoid", "tanh"] * 2
    functions = _activations(names, activation_alpha, activation_beta)

    def cell_for(weights: Weights) -> Cell:
        squash, activate = functions[2 * weights.position : 2 * weights.position + 2]
        units = static(size(weights.of_state, 0))
        if linear_before_reset:
            input_bias, of_state, state_bias = weights.input_bias, *weights[1:4:2]
        else:
            input_bias, state_bias = weights.bias, None
            of_state = sliced(weights.of_state, 1, 0, 2 * units)
            of_reset_state = sliced(weights.of_state, 1, 2 * units, 3 * units)

        def cell(x: Tensor, states: list[Tensor]) -> list[Tensor]:
            (h,), from_input = states, affine(x, weights.of_input, input_bias)
            x_keep, x_reset, x_new = build("split", from_input, num=3, axis=1)
            from_state = affine(h, of_state, state_bias)
            h_keep, h_reset, *h_new = build(
                "split", from_state, num=from_state.shape[1] // units, axis=1
            )
            keep = squash(_clipped(x_keep + h_keep, clip))
            reset = squash(_clipped(x_reset + h_reset, clip))
            memory = reset * h_new[0] if h_new else affine(reset * h, of_reset_state)
            return [keep * h + (1 - keep) * activate(_clipped(x_new + memory, clip))]

        return cell

    return _layer(cell_for, 3, (x, w, r, b, lengths), [h], direction, hidden_size, layout)


@converter("LSTM", unknown_activations)
def lstm(
    build: Build,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor = None,
    lengths: Tensor = None,
    h: Tensor = None,
    c: Tensor = None,
    peepholes: Tensor = None,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    input_forget: Flag = 0,
    layout: Flag = 0,
) -> list[Tensor]:
    names = activations or ["sigmoid", "tanh", "tanh"] * 2
    functions = _activations(names, activation_alpha, activation_beta)
    if peepholes is not None and peepholes.constant is not None and not peepholes.constant.any():
        peepholes = None

    def cell_for(weights: Weights) -> Cell:
        squash, activate, activate_cell = functions[3 * weights.position : 3 * weights.position + 3]
        bias, peeps = weights.bias, [None] * 3
        if peepholes is not None:
            own = cast(picked(peepholes, 0, weights.position), dtype_of(weights.of_state))
            peeps = build("split", own, num=3)

        def gate(sums: Tensor, c: Tensor, peep: Tensor) -> Tensor:
            return squash(_clipped(sums if peep is None else sums + c * peep, clip))

        def cell(x: Tensor, states: list[Tensor]) -> list[Tensor]:
            h, c = states
            sums = affine(x, weights.of_input, bias) + affine(h, weights.of_state)
            write, read, forget, candidate = build("split", sums, num=4, axis=1)
            write = gate(write, c, peeps[0])
            forget = 1 - write if input_forget else gate(forget, c, peeps[2])
            c = forget * c + write * activate(_clipped(candidate, clip))
            return [gate(read, c, peeps[1]) * activate_cell(c), c]

        return cell

    return _layer(cell_for, 4, (x, w, r, b, lengths), [h, c], direction, hidden_size, layout)
