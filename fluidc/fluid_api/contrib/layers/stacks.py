"""Stacked and bidirectional GRUs and LSTMs over padded batches."""

from collections.abc import Callable, Sequence
from typing import Any

from fluidc.fluid_api import layers
from fluidc.fluid_api.layers.builder import check_variable
from fluidc.fluid_api.layers.cells import Activation, BasicGRUUnit, BasicLSTMUnit, renamed
from fluidc.fluid_api.layers.recurrence import Recurrence, unroll
from fluidc.fluid_api.programs.variable import Variable

__all__ = ["BasicGRUUnit", "BasicLSTMUnit", "basic_gru", "basic_lstm"]

# From a name, a weight's attribute and a bias's attribute.
_MakeCell = Callable[[str, Any, Any], Any]


def _stack(
    make_cell: _MakeCell,
    input: Variable,
    initial: Sequence[Variable | None],
    num_layers: int,
    sequence_length: Variable | None,
    dropout: Callable[[Variable], Variable],
    bidirectional: bool,
    batch_first: bool,
    attrs: tuple[Any, Any],
    name: str,
) -> tuple[Variable, ...]:
    """Each direction is a stack of its own. States are ordered by layer, then by direction."""
    if len(check_variable(input, "input", name).shape) != 3 or num_layers < 1:
        raise ValueError(f"{name} needs an input of rank 3 and at least one layer, but got {input}")
    directions = 2 if bidirectional else 1
    outputs, finals = [], {}
    for direction, (scope, tag) in enumerate([("", "fw"), ("_reverse", "bw")][:directions]):
        hidden = input
        for depth in range(num_layers):
            own = (
                renamed(a, f"_{tag}_{kind}_{depth}") for a, kind in zip(attrs, "wb", strict=True)
            )
            cell = make_cell(f"{name}{scope}_layers_{depth}", *own)
            position, shape = depth * directions + direction, [cell.hidden_size]
            states = [
                cell.get_initial_states(input, shape, batch_dim_idx=int(not batch_first))
                if given is None
                else layers.reshape(given, [num_layers * directions, -1, *shape])[position]
                for given in initial
            ]
            loop = Recurrence(name, "batch_major" if batch_first else "time_major")
            loop.lengths = sequence_length
            loop.attrs.update(reverse=bool(direction), hold_outputs=True)
            hidden, final = unroll(loop, cell, hidden, states if len(states) > 1 else states[0], {})
            hidden, finals[position] = dropout(hidden), layers.utils.flatten(final)
        outputs.append(hidden)
    by_state = zip(*(finals[position] for position in sorted(finals)), strict=True)
    joined = layers.concat(outputs, axis=2) if bidirectional else outputs[0]
    return joined, *(layers.stack(list(states)) for states in by_state)


def _dropout(probability: float | None, implementation: str) -> Callable[[Variable], Variable]:
    if not probability:
        return lambda x: x
    return lambda x: layers.dropout(x, probability, dropout_implementation=implementation)


def basic_gru(
    input: Variable,
    init_hidden: Variable | None,
    hidden_size: int,
    num_layers: int = 1,
    sequence_length: Variable | None = None,
    dropout_prob: float = 0.0,
    bidirectional: bool = False,
    batch_first: bool = True,
    param_attr: Any = None,
    bias_attr: Any = None,
    gate_activation: Activation | None = None,
    activation: Activation | None = None,
    dtype: Any = "float32",
    name: str = "basic_gru",
) -> tuple[Variable, ...]:
    """Stacked `GRUCell` layers over a padded batch.

    Each direction is a stack of its own, and the two meet only in the result. PyTorch joins them
    after every layer.

    Args:
        input: `[batch, time, D]` floats.
        init_hidden: `[num_layers * directions, batch, hidden_size]`, ordered by layer and then by
            direction, or None for zeros.
        hidden_size: The width of each state.
        num_layers: The height of a stack.
        sequence_length: `[batch]` integers. Past its length a row's state stands still, and is its
            output.
        dropout_prob: For `dropout` of every layer's outputs, the last one's too. It scales down in
            testing.
        bidirectional: Add a stack that runs backwards.
        batch_first: If False, the input and the outputs are `[time, batch, ...]`.
        param_attr, bias_attr: For all the cells. A name gains a suffix for each, such as `_fw_w_0`
            or `_bw_b_1`.
        gate_activation, activation, dtype: As for `GRUCell`.

    Returns:
        The outputs, `[batch, time, directions * hidden_size]`, and the last states, shaped like
        `init_hidden`.

    Example:
        >>> x = fluid.data("x", [-1, 5, 8])
        >>> outputs, last = fluid.contrib.basic_gru(x, None, 16, num_layers=3, bidirectional=True)
        >>> outputs.shape, last.shape
        ((-1, 5, 32), (6, -1, 16))
    """

    def make_cell(scope: str, weight: Any, bias: Any) -> Any:
        return layers.GRUCell(hidden_size, weight, bias, gate_activation, activation, dtype, scope)

    dropout = _dropout(dropout_prob, "downgrade_in_infer")
    options = (sequence_length, dropout, bidirectional, batch_first, (param_attr, bias_attr), name)
    return _stack(make_cell, input, [init_hidden], num_layers, *options)


def basic_lstm(
    input: Variable,
    init_hidden: Variable | None,
    init_cell: Variable | None,
    hidden_size: int,
    num_layers: int = 1,
    sequence_length: Variable | None = None,
    dropout_prob: float = 0.0,
    bidirectional: bool = False,
    batch_first: bool = True,
    param_attr: Any = None,
    bias_attr: Any = None,
    gate_activation: Activation | None = None,
    activation: Activation | None = None,
    forget_bias: float = 1.0,
    dtype: Any = "float32",
    name: str = "basic_lstm",
) -> tuple[Variable, ...]:
    """Stacked `LSTMCell` layers over a padded batch, arranged as in `basic_gru`.

    Args:
        input: `[batch, time, D]` floats.
        init_hidden, init_cell: Each `[num_layers * directions, batch, hidden_size]`, ordered by
            layer and then by direction, or None for zeros.
        hidden_size: The width of each state.
        num_layers, sequence_length, bidirectional, batch_first: As for `basic_gru`.
        dropout_prob: For `dropout` of every layer's outputs, the last one's too. Unlike in
            `basic_gru`, it scales up in training.
        param_attr, bias_attr: For all the cells. A name gains a suffix for each, such as `_fw_w_0`
            or `_bw_b_1`.
        gate_activation, activation, forget_bias, dtype: As for `LSTMCell`.

    Returns:
        The outputs, `[batch, time, directions * hidden_size]`, and the last h and the last c,
        shaped like `init_hidden`.
    """

    def make_cell(scope: str, weight: Any, bias: Any) -> Any:
        return layers.LSTMCell(
            hidden_size, weight, bias, gate_activation, activation, forget_bias, dtype, scope
        )

    dropout = _dropout(dropout_prob, "upscale_in_train")
    options = (sequence_length, dropout, bidirectional, batch_first, (param_attr, bias_attr), name)
    return _stack(make_cell, input, [init_hidden, init_cell], num_layers, *options)
