"""Recurrent layers over sequences (LoD) whose input an `fc` has already projected."""

from typing import Any

from fluidc.graph.cautions import check_projection
from fluidc.graph.variable import Variable
from fluidc.layers.builder import Layer, check_variable, current_block, emit
from fluidc.layers.cells import renamed
from fluidc.layers.dense import fc
from fluidc.ops.sequence.lod_recurrent import ACTIVATIONS

__all__ = ["dynamic_gru", "dynamic_lstm", "dynamic_lstmp", "gru_unit", "lstm_unit"]


def _check_activations(layer: str, **names: Any) -> dict[str, str]:
    for argument, name in names.items():
        if name not in ACTIVATIONS:
            raise ValueError(f"{layer}: {argument} must be one of {ACTIVATIONS}, but is {name!r}")
    return names


def _hidden_size(layer: str, size: int, gates: int) -> int:
    if not hasattr(size, "__index__") or size < 1 or size % gates:
        raise ValueError(f"{layer}: size must be a positive multiple of {gates}, but is {size!r}")
    return size // gates


def _gru_parameters(
    layer: Layer, input: Variable, size: int, param_attr: Any, bias_attr: Any
) -> dict[str, Variable]:
    dtype = check_variable(input, "input", layer.kind).dtype
    slots: dict[str, Variable] = {"Weight": layer.parameter(param_attr, [size, 3 * size], dtype)}
    if bias_attr is not False:
        slots["Bias"] = layer.parameter(bias_attr, [1, 3 * size], dtype, is_bias=True)
    return slots


def dynamic_gru(
    input: Variable,
    size: int,
    param_attr: Any = None,
    bias_attr: Any = None,
    is_reverse: bool = False,
    gate_activation: str = "sigmoid",
    candidate_activation: str = "tanh",
    h_0: Variable | None = None,
    origin_mode: bool = False,
) -> Variable:
    """A GRU over sequences `[tokens, 3 * size]`; returns `[tokens, size]`.

        u, r = gate_activation(x[:2 * size] + h @ W_gates + b[:2 * size])
        c = candidate_activation(x[2 * size:] + (r * h) @ W_candidate + b[2 * size:])
        h = (1 - u) * h + u * c, or with origin_mode, u * h + (1 - u) * c

    The weight's memory holds W_gates and then W_candidate. `h_0` is `[sequences, size]`.
    """
    layer = Layer("gru")
    attrs = _check_activations(
        "dynamic_gru", gate_activation=gate_activation, activation=candidate_activation
    )
    slots = _gru_parameters(
        layer, input, _hidden_size("dynamic_gru", size, 1), param_attr, bias_attr
    )
    options = {"is_reverse": bool(is_reverse), "origin_mode": bool(origin_mode), **attrs}
    return layer.op("gru", {"Input": input, "H0": h_0, **slots}, options)


def gru_unit(
    input: Variable,
    hidden: Variable,
    size: int,
    param_attr: Any = None,
    bias_attr: Any = None,
    activation: str = "tanh",
    gate_activation: str = "sigmoid",
    origin_mode: bool = False,
) -> tuple[Variable, Variable, Variable]:
    """One step of `dynamic_gru`, where `size` is three times the width of `hidden`.

    Returns the new state, `r * hidden`, and `[u, r, c]`.
    """
    layer = Layer("gru_unit")
    names = _check_activations("gru_unit", gate_activation=gate_activation, activation=activation)
    slots = _gru_parameters(layer, input, _hidden_size("gru_unit", size, 3), param_attr, bias_attr)
    attrs = {argument: ACTIVATIONS.index(name) for argument, name in names.items()}
    inputs = {"Input": input, "HiddenPrev": hidden, **slots}
    return layer.op("gru_unit", inputs, {"origin_mode": bool(origin_mode), **attrs})


def dynamic_lstm(
    input: Variable,
    size: int,
    h_0: Variable | None = None,
    c_0: Variable | None = None,
    param_attr: Any = None,
    bias_attr: Any = None,
    use_peepholes: bool = True,
    is_reverse: bool = False,
    gate_activation: str = "sigmoid",
    cell_activation: str = "tanh",
    candidate_activation: str = "tanh",
    dtype: Any = "float32",
    name: str | None = None,
) -> tuple[Variable, Variable]:
    """An LSTM over sequences `[tokens, size]`; returns h and c, each `[tokens, size / 4]`.

        j, i, f, o = x + h @ W + b
        c = gate(f + c * p_f) * c + gate(i + c * p_i) * candidate_activation(j)
        h = gate(o + c * p_o) * cell_activation(c)

    The peepholes p_i, p_f and p_o are the end of the bias.
    """
    layer, hidden = Layer("lstm", name), _hidden_size("dynamic_lstm", size, 4)
    attrs = _check_activations(
        "dynamic_lstm",
        gate_activation=gate_activation,
        cell_activation=cell_activation,
        candidate_activation=candidate_activation,
    )
    weight = layer.parameter(param_attr, [hidden, size], dtype)
    bias = layer.parameter(bias_attr, [1, hidden * (7 if use_peepholes else 4)], dtype, True)
    inputs = {"Input": input, "H0": h_0, "C0": c_0, "Weight": weight, "Bias": bias}
    options = {"use_peepholes": bool(use_peepholes), "is_reverse": bool(is_reverse), **attrs}
    return layer.op("lstm", inputs, options)


def dynamic_lstmp(
    input: Variable,
    size: int,
    proj_size: int,
    param_attr: Any = None,
    bias_attr: Any = None,
    use_peepholes: bool = True,
    is_reverse: bool = False,
    gate_activation: str = "sigmoid",
    cell_activation: str = "tanh",
    candidate_activation: str = "tanh",
    proj_activation: str = "tanh",
    dtype: Any = "float32",
    name: str | None = None,
    h_0: Variable | None = None,
    c_0: Variable | None = None,
    cell_clip: float | None = None,
    proj_clip: float | None = None,
) -> tuple[Variable, Variable]:
    """`dynamic_lstm` whose state is `proj_activation(h @ W_proj)`, `[tokens, proj_size]`.

    Returns that projection and c, each clipped to its limit if one is given. If `param_attr` has
    a name, W_proj takes it with the suffix `_proj`. Paddle applies `cell_activation` in place of
    any `proj_activation` but identity, so it warns if the two differ.
    """
    layer, hidden = Layer("lstmp", name), _hidden_size("dynamic_lstmp", size, 4)
    attrs: dict[str, Any] = _check_activations(
        "dynamic_lstmp",
        gate_activation=gate_activation,
        cell_activation=cell_activation,
        candidate_activation=candidate_activation,
        proj_activation=proj_activation,
    )
    for argument, limit in (("cell_clip", cell_clip), ("proj_clip", proj_clip)):
        if limit is not None and limit < 0:
            raise ValueError(f"dynamic_lstmp: {argument} cannot be negative, but is {limit}")
        attrs[argument] = float(limit or 0)
    inputs = {
        "Input": input,
        "H0": h_0,
        "C0": c_0,
        "Weight": layer.parameter(param_attr, [proj_size, size], dtype),
        "ProjWeight": layer.parameter(renamed(param_attr, "_proj"), [hidden, proj_size], dtype),
        "Bias": layer.parameter(bias_attr, [1, hidden * (7 if use_peepholes else 4)], dtype, True),
    }
    options = {"use_peepholes": bool(use_peepholes), "is_reverse": bool(is_reverse), **attrs}
    results = layer.op("lstmp", inputs, options)
    op = current_block().ops[-1]
    check_projection(op)
    op.is_checked = True
    return results


def lstm_unit(
    x_t: Variable,
    hidden_t_prev: Variable,
    cell_t_prev: Variable,
    forget_bias: float = 0.0,
    param_attr: Any = None,
    bias_attr: Any = None,
    name: str | None = None,
) -> tuple[Variable, Variable]:
    """One LSTM step on matrices, with `i, f, o, j = fc([x, h])`; returns h and c."""
    given = {"x_t": x_t, "hidden_t_prev": hidden_t_prev, "cell_t_prev": cell_t_prev}
    for argument, value in given.items():
        if len(check_variable(value, argument, "lstm_unit").shape) != 2:
            raise ValueError(f"lstm_unit: {argument} must be a matrix, but is {value}")
    if hidden_t_prev.shape[1] != cell_t_prev.shape[1]:
        raise ValueError(
            f"lstm_unit: hidden_t_prev and cell_t_prev must be equally wide, "
            f"but are {hidden_t_prev} and {cell_t_prev}"
        )
    joined = emit("concat", {"X": [x_t, hidden_t_prev]}, axis=1)
    gates = fc(joined, 4 * cell_t_prev.shape[1], param_attr=param_attr, bias_attr=bias_attr)
    inputs = {"X": gates, "C_prev": cell_t_prev}
    return emit("lstm_unit", inputs, name, forget_bias=float(forget_bias))
