"""`gru`, `lstm` and their single steps, written as ordinary operators around a `scan`.

So they share the engine of `rnn`, and differ from its cells in weight layout and gate order alone.
"""

from typing import Any

from fluidc.graph_compiler.ops.axis_rules import by_samples, element_wise, row_by_row
from fluidc.graph_compiler.ops.registry import Spec, operator
from fluidc.graph_compiler.ops.values import Array, Shape
from fluidc.runtime import arrays

# `gru_unit` numbers its activations in this order.
ACTIVATIONS = ("identity", "sigmoid", "tanh", "relu")
Symbol = Any


def _activate(build: Any, name: str, x: Symbol) -> Symbol:
    if name not in ACTIVATIONS:
        raise ValueError(f"an activation must be one of {ACTIVATIONS}, but is {name!r}")
    return x if name == "identity" else build(name, x)


def _check_width(x: Spec | None, width: int, what: str) -> None:
    if x is not None and (len(x.shape) != 2 or x.shape[1] not in (width, -1)):
        raise ValueError(f"{what} must be [rows, {width}], but is {list(x.shape)}")


def _gru_size(input: Spec, weight: Spec, bias: Spec | None, state: Spec | None) -> int:
    size = weight.shape[0]
    _check_width(weight, 3 * size, "the weight")
    _check_width(input, 3 * size, "the input, projected by an fc to three times the size,")
    _check_width(bias, 3 * size, "the bias")
    _check_width(state, size, "the state")
    return size


def _gru_weight_specs(x: Spec) -> tuple[Spec, Spec]:
    size = x.shape[0]
    return Spec((size, 2 * size)), Spec((size, size))


@operator(
    "gru_weights", outputs="Gates Candidate", infer=_gru_weight_specs, internal=True, native=True
)
def gru_weights(x: Array) -> tuple[Array, Array]:
    """The memory of a `[D, 3D]` weight holds a `[D, 2D]` matrix and then a `[D, D]` one."""
    size, flat = x.shape[0], x.ravel()
    gates, candidate = flat[: 2 * size * size], flat[2 * size * size :]
    return gates.reshape((size, 2 * size)), candidate.reshape((size, size))


@gru_weights.gradient("X")
def gru_weights_grad(x_shape: Shape, d_gates: Array | None, d_candidate: Array | None) -> Array:
    known = d_candidate if d_gates is None else d_gates
    assert known is not None
    d_x = arrays.empty(x_shape, known.dtype)
    for part, gradient in zip(gru_weights(d_x), (d_gates, d_candidate), strict=True):
        arrays.fill_gap(part, 0 if gradient is None else gradient)
    return d_x


def _gru_step(
    build: Any,
    x: Symbol,
    h: Symbol,
    weights: tuple[Symbol, Symbol],
    bias: Symbol,
    activations: tuple[str, str],
    origin_mode: bool,
) -> tuple[Symbol, Symbol, list[Symbol]]:
    """The new state, `reset * h`, and the update gate, reset gate and candidate."""
    size = weights[1].shape[0]
    x = x if bias is None else build("elementwise_add", x, bias)
    x_gates, x_candidate = build("split", x, axis=1, sections=[2 * size, size])
    gates = build("elementwise_add", x_gates, build("mul", h, weights[0]))
    update, reset = build("split", _activate(build, activations[0], gates), axis=1, num=2)
    reset_h = build("elementwise_mul", reset, h)
    candidate = build("elementwise_add", x_candidate, build("mul", reset_h, weights[1]))
    candidate = _activate(build, activations[1], candidate)
    first, second = (h, candidate) if origin_mode else (candidate, h)
    rest = build("elementwise_mul", build("scale", update, scale=-1.0, bias=1.0), second)
    new = build("elementwise_add", build("elementwise_mul", update, first), rest)
    return new, reset_h, [update, reset, candidate]


def _initial(build: Any, given: Symbol, input: Symbol, size: int) -> Symbol:
    if given is not None:
        return given
    return build("sequence_state", input, shape=[size], dtype=int(input.dtype))


def _scan(
    build: Any, step: Any, input: Symbol, states: list[Symbol], reverse: bool
) -> list[Symbol]:
    """Each state after each `step(x, *states)` along the innermost LoD level."""

    def with_outputs(inputs: list[Symbol], old: list[Symbol]) -> tuple[list[Symbol], list[Symbol]]:
        new = step(*inputs, *old)
        return new, new

    settings = {"layout": "sequences", "level": -1, "reverse": reverse}
    return build.scan(with_outputs, [input], states, **settings)[0]


def _gru_spec(input: Spec, weight: Spec, bias: Spec | None, h0: Spec | None) -> Spec:
    return Spec((input.shape[0], _gru_size(input, weight, bias, h0)))


@operator(
    "gru",
    "Input H0? Weight Bias?",
    "Hidden",
    infer=_gru_spec,
    lod="Input",
    axes=by_samples("Input H0"),
    spare="BatchGate BatchResetHiddenPrev BatchHidden",
    composite=True,
)
def gru(
    build: Any,
    input: Symbol,
    h0: Symbol,
    weight: Symbol,
    bias: Symbol,
    *,
    is_reverse: bool = False,
    gate_activation: str = "sigmoid",
    activation: str = "tanh",
    origin_mode: bool = False,
) -> Symbol:
    weights, activations = build("gru_weights", weight), (gate_activation, activation)

    def step(x: Symbol, h: Symbol) -> list[Symbol]:
        return [_gru_step(build, x, h, weights, bias, activations, origin_mode)[0]]

    return _scan(build, step, input, [_initial(build, h0, input, weight.shape[0])], is_reverse)[0]


def _gru_unit_specs(
    input: Spec, hidden_prev: Spec, weight: Spec, bias: Spec | None
) -> tuple[Spec, Spec, Spec]:
    hidden = Spec((input.shape[0], _gru_size(input, weight, bias, hidden_prev)))
    return hidden, hidden, Spec((input.shape[0], weight.shape[1]))


@operator(
    "gru_unit",
    "Input HiddenPrev Weight Bias?",
    "Hidden ResetHiddenPrev Gate",
    infer=_gru_unit_specs,
    axes=row_by_row("Input HiddenPrev"),
    composite=True,
)
def gru_unit(
    build: Any,
    input: Symbol,
    hidden_prev: Symbol,
    weight: Symbol,
    bias: Symbol,
    *,
    gate_activation: int = 1,
    activation: int = 2,
    origin_mode: bool = False,
) -> tuple[Symbol, Symbol, Symbol]:
    activations = ACTIVATIONS[gate_activation], ACTIVATIONS[activation]
    weights, input, hidden_prev = (
        build("gru_weights", weight),
        build("without_lod", input),
        build("without_lod", hidden_prev),
    )
    new, reset_h, gates = _gru_step(
        build, input, hidden_prev, weights, bias, activations, origin_mode
    )
    return new, reset_h, build("concat", gates, axis=1)


@operator("without_lod", axes=element_wise(), internal=True, native=True)
def without_lod(x: Array) -> Array:
    return x


@without_lod.gradient("X")
def without_lod_grad(d_out: Array) -> Array:
    return d_out


without_lod.row_rule()(without_lod.compute)


def _lstm_specs(
    input: Spec, weight: Spec, bias: Spec, h0: Spec | None, c0: Spec | None, *, use_peepholes: bool
) -> tuple[Spec, Spec]:
    output_size, size = weight.shape[0], weight.shape[1] // 4
    _check_width(weight, 4 * size, "the weight")
    _check_width(input, 4 * size, "the input, projected by an fc to four times the hidden size,")
    _check_width(bias, (7 if use_peepholes else 4) * size, "the bias")
    _check_width(h0, output_size, "h_0")
    _check_width(c0, size, "c_0")
    if (h0 is None) != (c0 is None):
        raise ValueError("h_0 and c_0 must be given together")
    return Spec((input.shape[0], output_size)), Spec((input.shape[0], size))


def _clipped(build: Any, x: Symbol, limit: float) -> Symbol:
    return build("clip", x, min=-limit, max=limit) if limit > 0 else x


@operator(
    "lstmp",
    "Input H0? C0? Weight ProjWeight Bias",
    "Projection Cell",
    infer=_lstm_specs,
    lod="Input",
    axes=by_samples("Input H0 C0"),
    spare="BatchGate BatchCellPreAct BatchHidden",
    composite=True,
)
def lstmp(
    build: Any,
    input: Symbol,
    h0: Symbol,
    c0: Symbol,
    weight: Symbol,
    proj_weight: Symbol,
    bias: Symbol,
    *,
    use_peepholes: bool = True,
    is_reverse: bool = False,
    gate_activation: str = "sigmoid",
    cell_activation: str = "tanh",
    candidate_activation: str = "tanh",
    proj_activation: str = "tanh",
    cell_clip: float = 0.0,
    proj_clip: float = 0.0,
) -> tuple[Symbol, Symbol]:
    size, peepholes = weight.shape[1] // 4, [None] * 3
    if use_peepholes:
        bias, *peepholes = build("split", bias, axis=1, sections=[4 * size, size, size, size])

    def step(x: Symbol, h: Symbol, c: Symbol) -> list[Symbol]:
        def gate(total: Symbol, peephole: Symbol, cell: Symbol) -> Symbol:
            if peephole is not None:
                total = build("elementwise_add", total, build("elementwise_mul", cell, peephole))
            return _activate(build, gate_activation, total)

        sums = build("elementwise_add", build("elementwise_add", x, bias), build("mul", h, weight))
        candidate, write, forget, read = build("split", sums, axis=1, num=4)
        candidate = _activate(build, candidate_activation, candidate)
        written = build("elementwise_mul", gate(write, peepholes[0], c), candidate)
        kept = build("elementwise_mul", gate(forget, peepholes[1], c), c)
        c = _clipped(build, build("elementwise_add", kept, written), cell_clip)
        squashed = _activate(build, cell_activation, c)
        h = build("elementwise_mul", gate(read, peepholes[2], c), squashed)
        if proj_weight is not None:
            h = _activate(build, proj_activation, build("mul", h, proj_weight))
        return [_clipped(build, h, proj_clip), c]

    states = [_initial(build, h0, input, weight.shape[0]), _initial(build, c0, input, size)]
    return tuple(_scan(build, step, input, states, is_reverse))


@operator(
    "lstm",
    "Input H0? C0? Weight Bias",
    "Hidden Cell",
    infer=_lstm_specs,
    lod="Input",
    axes=by_samples("Input H0 C0"),
    spare="BatchGate BatchCellPreAct",
    composite=True,
)
def lstm(
    build: Any,
    input: Symbol,
    h0: Symbol,
    c0: Symbol,
    weight: Symbol,
    bias: Symbol,
    *,
    use_peepholes: bool = True,
    is_reverse: bool = False,
    gate_activation: str = "sigmoid",
    cell_activation: str = "tanh",
    candidate_activation: str = "tanh",
) -> tuple[Symbol, Symbol]:
    return lstmp(
        build,
        input,
        h0,
        c0,
        weight,
        None,
        bias,
        use_peepholes=use_peepholes,
        is_reverse=is_reverse,
        gate_activation=gate_activation,
        cell_activation=cell_activation,
        candidate_activation=candidate_activation,
    )


def _lstm_unit_specs(x: Spec, c_prev: Spec) -> tuple[Spec, Spec]:
    _check_width(x, 4 * c_prev.shape[-1], "the sum of the gates")
    return Spec(c_prev.shape), Spec(c_prev.shape)


@operator(
    "lstm_unit",
    "X C_prev",
    "H C",
    infer=_lstm_unit_specs,
    axes=row_by_row("X C_prev"),
    composite=True,
)
def lstm_unit(
    build: Any, x: Symbol, c_prev: Symbol, *, forget_bias: float = 0.0
) -> tuple[Symbol, Symbol]:
    write, forget, read, candidate = build("split", build("without_lod", x), axis=1, num=4)
    forget = build("sigmoid", build("scale", forget, bias=forget_bias))
    written = build("elementwise_mul", build("sigmoid", write), build("tanh", candidate))
    c = build("elementwise_add", build("elementwise_mul", forget, c_prev), written)
    return build("elementwise_mul", build("sigmoid", read), build("tanh", c)), c
