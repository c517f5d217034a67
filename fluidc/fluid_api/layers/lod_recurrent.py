"""Recurrent layers over sequences (LoD) whose input an `fc` has already projected."""

from typing import Any

from fluidc.fluid_api.layers.builder import Layer, check_variable, emit
from fluidc.fluid_api.layers.cells import renamed
from fluidc.fluid_api.layers.dense import fc
from fluidc.fluid_api.programs import quirks
from fluidc.fluid_api.programs.variable import Variable
from fluidc.graph_compiler.ops.sequence.lod_recurrent import ACTIVATIONS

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
    """A GRU over sequences (LoD) whose rows an `fc` has already projected to `3 * size`.

    With `x` a row of the input, and H for `size`::

        u, r = gate_activation(x[:2 * H] + h @ W_gates + b[:2 * H])
        c = candidate_activation(x[2 * H:] + (r * h) @ W_candidate + b[2 * H:])
        h = (1 - u) * h + u * c

    Args:
        input: `[N, 3 * H]` floats with a LoD.
        size: H, the width of the state.
        param_attr: For the weight, `[H, 3 * H]`. Its memory holds all of `W_gates`, `[H, 2 * H]`,
            and then `W_candidate`, `[H, H]`: they are not ranges of its columns.
        bias_attr: For `b`, `[1, 3 * H]`. False leaves it out.
        is_reverse: Go from each sequence's last row to its first. The result keeps the input's
            order.
        gate_activation, candidate_activation: `"sigmoid"`, `"tanh"`, `"relu"` or `"identity"`.
        h_0: The first state, `[sequences, H]`. By default zeros.
        origin_mode: Use `h = u * h + (1 - u) * c`, as `GRUCell` does.

    Returns:
        `h` after each row, `[N, H]`, with the input's LoD.

    Example:
        >>> x = fluid.data("x", [-1, 8], lod_level=1)
        >>> h = layers.dynamic_gru(layers.fc(x, 3 * 16), 16)
        >>> batch = fluid.create_lod_tensor(np.ones((5, 8), "float32"), [[2, 3]], fluid.CPUPlace())
        >>> run(h, x=batch).shape
        (5, 16)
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
    """One step of `dynamic_gru`, with the same equations and parameters.

    Args:
        input: `[batch, 3 * H]` floats, already projected.
        hidden: The state, `[batch, H]`.
        size: `3 * H`, where `dynamic_gru` takes H.
        param_attr: For the weight, `[H, 3 * H]`.
        bias_attr: For the bias, `[1, 3 * H]`. False leaves it out.
        activation, gate_activation: For the candidate and for the gates: `"sigmoid"`, `"tanh"`,
            `"relu"` or `"identity"`.
        origin_mode: Use `h = u * h + (1 - u) * c` in place of `h = (1 - u) * h + u * c`.

    Returns:
        The new state and `r * hidden`, each `[batch, H]`, and `[u, r, c]`, `[batch, 3 * H]`.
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
    """An LSTM over sequences (LoD) whose rows an `fc` has already projected to `size`.

    With `x` a row of the input, and `H = size / 4`::

        j, i, f, o = x + h @ W + b
        i, f = gate_activation(i + c * p_i), gate_activation(f + c * p_f)
        c = f * c + i * candidate_activation(j)
        h = gate_activation(o + c * p_o) * cell_activation(c)

    Args:
        input: `[N, 4 * H]` floats with a LoD.
        size: `4 * H`, four times the width of the states.
        h_0, c_0: The first states, each `[sequences, H]`. Give both, or neither for zeros.
        param_attr: For `W`, `[H, 4 * H]`.
        bias_attr: For `[b, p_i, p_f, p_o]`, `[1, 7 * H]`, or without peepholes for `b`,
            `[1, 4 * H]`. False is refused.
        use_peepholes: Whether there are the terms with `p_i`, `p_f` and `p_o`, which PyTorch's LSTM
            lacks.
        is_reverse: Go from each sequence's last row to its first. The results keep the input's
            order.
        gate_activation, cell_activation, candidate_activation: `"sigmoid"`, `"tanh"`, `"relu"` or
            `"identity"`.
        dtype: That of the parameters, which must be the input's.

    Returns:
        `(h, c)` after each row, each `[N, H]` with the input's LoD.

    Example:
        >>> x = fluid.data("x", [-1, 8], lod_level=1)
        >>> h, c = layers.dynamic_lstm(layers.fc(x, 4 * 16), 4 * 16)
        >>> batch = fluid.create_lod_tensor(np.ones((5, 8), "float32"), [[2, 3]], fluid.CPUPlace())
        >>> run(layers.sequence_last_step(h), x=batch).shape
        (2, 16)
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
    """`dynamic_lstm` that feeds back `proj_activation(h @ W_proj)` in place of `h`.

    Under the `paddle` alias it applies `cell_activation` in place of any `proj_activation` but
    identity, as Paddle does.

    Args:
        input: `[N, 4 * H]` floats with a LoD, already projected.
        size: `4 * H`, four times the width of `c`.
        proj_size: P, the width of the projection.
        param_attr: For `W`, `[P, 4 * H]`, and `W_proj`, `[H, P]`, which takes a name with the
            suffix `_proj`.
        bias_attr, use_peepholes, is_reverse, dtype: As for `dynamic_lstm`.
        gate_activation, cell_activation, candidate_activation, proj_activation: `"sigmoid"`,
            `"tanh"`, `"relu"` or `"identity"`.
        h_0, c_0: The first states, `[sequences, P]` and `[sequences, H]`. Give both, or neither for
            zeros.
        cell_clip, proj_clip: Limits on the magnitude of `c` and of the projection, applied in each
            step. None or 0 sets no limit.

    Returns:
        The projection, `[N, P]`, and `c`, `[N, H]`, both with the input's LoD.
    """
    layer, hidden = Layer("lstmp", name), _hidden_size("dynamic_lstmp", size, 4)
    attrs: dict[str, Any] = _check_activations(
        "dynamic_lstmp",
        gate_activation=gate_activation,
        cell_activation=cell_activation,
        candidate_activation=candidate_activation,
        proj_activation=proj_activation,
    )
    if quirks.active.lstmp_projects_with_cell_activation:
        attrs["proj_activation"] = quirks.paddles_projection(attrs)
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
    return layer.op("lstmp", inputs, options)


def lstm_unit(
    x_t: Variable,
    hidden_t_prev: Variable,
    cell_t_prev: Variable,
    forget_bias: float = 0.0,
    param_attr: Any = None,
    bias_attr: Any = None,
    name: str | None = None,
) -> tuple[Variable, Variable]:
    """One LSTM step, which includes the projection of its input.

    Each call makes new parameters, unless they are named::

        i, f, o, j = [x, h] @ W + b
        c = sigmoid(f + forget_bias) * c + sigmoid(i) * tanh(j)
        h = sigmoid(o) * tanh(c)

    Args:
        x_t: `[batch, D]` floats.
        hidden_t_prev, cell_t_prev: `h` and `c`, each `[batch, H]`.
        forget_bias: A constant added to `f`.
        param_attr: For `W`, `[D + H, 4 * H]`.
        bias_attr: For `b`, `[4 * H]`. False leaves it out.

    Returns:
        The new `(h, c)`, each `[batch, H]`.
    """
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
