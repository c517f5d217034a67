"""The dense recurrent layers on JAX. A builder returns the parameters and the layer's function."""

import itertools

import jax
import jax.numpy as jnp
import weights
from agreement import batch_major, with_layout
from workloads import CLASSES, dense_batches, initial_states

from peers.jax_parts import adam, cross_entropy, dense, lstm, normalise, on_device, training_step


def scanned(cell, projected, states, width):
    first = states[0] if states else jnp.zeros((projected.shape[1], width))
    return jax.lax.scan(lambda h, row: (cell(h, row),) * 2, first, projected)[1]


def gru(n):
    def layer(p, x, states):
        gate_weight, candidate_weight = p.of_state[:, : 2 * n], p.of_state[:, 2 * n :]

        def cell(h, row):
            r, u = jnp.split(jax.nn.sigmoid(row[:, : 2 * n] + h @ gate_weight), 2, 1)
            return u * h + (1 - u) * jnp.tanh(row[:, 2 * n :] + (r * h) @ candidate_weight)

        return scanned(cell, x @ p.of_input + p.input_bias, states, n)

    return weights.gru_cell("cell", n, n, "ruc"), layer


def normalised_cell(n):
    def layer(p, x, states):
        def cell(h, row):
            gate, candidate = jnp.split(normalise(p["norm"], row + h @ p["state"]), 2, 1)
            u = jax.nn.sigmoid(gate)
            return u * h + (1 - u) * jnp.tanh(candidate)

        return scanned(cell, x @ p["input"] + p["bias"], states, n)

    params = {source: weights.weight(f"mix.w_{source}", n, 2 * n) for source in ("input", "state")}
    params.update(bias=weights.weight("mix.b", 2 * n), norm=weights.layer_norm("norm", 2 * n))
    return params, layer


LAYERS = {
    "gru": gru,
    "lstm": lambda n: (weights.lstm_cell("cell", n, n, "icfo"), lstm),
    "custom": normalised_cell,
}


def jax_step(w, threads):
    if w.model not in LAYERS:
        return None
    params, layer = LAYERS[w.model](w.width)
    # The states are arguments, like the sequences, or XLA would compute with them beforehand.
    states = tuple(initial_states(w).values())
    batches = [(x.swapaxes(0, 1), states, y) for x, y in dense_batches(w)]

    def loss(p, key, x, states, y):
        return cross_entropy(dense(p[1], layer(p[0], x, states).mean(0)), y)

    if w.train:
        head = weights.dense("head", w.width, CLASSES)
        return training_step(loss, (params, head), batches, adam, w.epsilon)
    infer, params = jax.jit(layer), on_device(params)
    inputs = itertools.cycle(on_device([(x, states) for x, states, _ in batches]))
    return with_layout(lambda: infer(params, *next(inputs)).block_until_ready(), batch_major)
