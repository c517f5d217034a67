"""The weights that every engine starts from. Each is made from its name, so none is passed around.

Names and layouts are those of the parameters on the fluidc side. The functions below `weight` turn
a Fluid layer's parameters into the form that other frameworks have.
"""

import zlib
from collections import namedtuple

import numpy as np

# The gates of a recurrent layer are x @ of_input + input_bias and h @ of_state + state_bias.
Gates = namedtuple("Gates", "of_input of_state input_bias state_bias", defaults=[None])
AttentionBlock = namedtuple("AttentionBlock", "qkv out up down first_norm second_norm")


def weight(name, *shape):
    """Scaled so that a signal keeps its size, and every layer counts in the result.

    The name's last part tells a weight (`w...`) and a bias (`b...`) from a table.
    """
    role = name.rpartition(".")[2]
    values = np.random.default_rng(zlib.crc32(name.encode())).random(shape, "float32")
    values -= 0.5
    if role.startswith("w") and len(shape) == 1:
        values += 1
    elif role.startswith("w"):
        inputs = shape[0] if len(shape) == 2 else int(np.prod(shape[1:]))
        values *= (12 / inputs) ** 0.5
    else:
        values *= 0.2 if role.startswith("b") else 3
    return values


def dense(name, inputs, outputs):
    return weight(f"{name}.w", inputs, outputs), weight(f"{name}.b", outputs)


def convolution(name, filters, *window):
    return weight(f"{name}.w", filters, *window), weight(f"{name}.b", filters)


def layer_norm(name, width):
    return weight(f"{name}.w", width), weight(f"{name}.b", width)


def attention_block(name, width):
    projections = [dense(f"{name}.{role}", width, width) for role in ("query", "key", "value")]
    return AttentionBlock(
        qkv=(np.hstack([w for w, _ in projections]), np.hstack([b for _, b in projections])),
        out=dense(f"{name}.out", width, width),
        up=dense(f"{name}.up", width, 4 * width),
        down=dense(f"{name}.down", 4 * width, width),
        first_norm=layer_norm(f"{name}.norm.0", width),
        second_norm=layer_norm(f"{name}.norm.1", width),
    )


def _reordered(gates, own, wanted):
    """A letter names a gate: reset, update, candidate; input, forget, candidate, output."""

    def reorder(array):
        parts = np.split(array, len(own), -1)
        return np.concatenate([parts[own.index(gate)] for gate in wanted], -1)

    return Gates(*(None if array is None else reorder(array) for array in gates))


def gru_cell(name, inputs, width, order):
    rows = inputs + width
    w = [weight(f"{name}.w_gate", rows, 2 * width), weight(f"{name}.w_candidate", rows, width)]
    b = [weight(f"{name}.b_gate", 2 * width), weight(f"{name}.b_candidate", width)]
    return _reordered(Gates(*np.vsplit(np.hstack(w), [inputs]), np.hstack(b)), "ruc", order)


def reset_after_gru(name, inputs, width, order):
    of_input, input_bias = dense(f"{name}.input", inputs, 3 * width)
    of_state, state_bias = dense(f"{name}.state", width, 3 * width)
    return _reordered(Gates(of_input, of_state, input_bias, state_bias), "ruc", order)


def dynamic_gru(name, inputs, width, order):
    of_input, input_bias = dense(f"{name}.input", inputs, 3 * width)
    joined, state_bias = dense(f"{name}.state", width, 3 * width)
    # Its two matrices lie one after the other in memory.
    of_state = np.hstack([w.reshape(width, -1) for w in np.split(joined.ravel(), [2 * width**2])])
    gates = Gates(of_input, of_state, input_bias, state_bias)
    # Its update gate weighs the candidate, not the old state, and 1 - sigmoid(x) is sigmoid(-x).
    for array in gates:
        array[..., :width] *= -1
    return _reordered(gates, "urc", order)


def lstm_cell(name, inputs, width, order):
    w, bias = dense(name, inputs + width, 4 * width)
    bias[2 * width : 3 * width] += 1  # LSTMCell adds this to the forget gate in each step.
    return _reordered(Gates(*np.vsplit(w, [inputs]), bias), "icfo", order)


def dynamic_lstm(name, inputs, width, order):
    of_input = weight(f"{name}.input.w", inputs, 4 * width)
    return _reordered(Gates(of_input, *dense(f"{name}.state", width, 4 * width)), "cifo", order)
