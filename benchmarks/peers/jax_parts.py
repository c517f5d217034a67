"""Layers and optimizers on JAX, and the training step, which XLA compiles as a whole."""

import itertools

import jax
import jax.numpy as jnp


def dense(p, x):
    return x @ p[0] + p[1]


def normalise(p, x):
    return jax.nn.standardize(x) * p[0] + p[1]


def lstm(p, x, states=()):
    """Time-major, with gates in the order "icfo"."""

    def cell(state, projected):
        i, j, f, o = jnp.split(projected + state[0] @ p.of_state, 4, 1)
        c = state[1] * jax.nn.sigmoid(f) + jax.nn.sigmoid(i) * jnp.tanh(j)
        h = jnp.tanh(c) * jax.nn.sigmoid(o)
        return (h, c), h

    zeros = jnp.zeros((x.shape[1], len(p.of_state)))
    return jax.lax.scan(cell, states or (zeros, zeros), x @ p.of_input + p.input_bias)[1]


def cross_entropy(logits, labels):
    chosen = jnp.take_along_axis(logits, labels[..., None], -1)[..., 0]
    return (jax.nn.logsumexp(logits, -1) - chosen).mean()


# An optimizer takes the parameters, their gradients, two moments, the step's number from 1 and its
# epsilon. It returns new parameters and moments.
def clipped_sgd(p, g, m, v, number, epsilon):
    norm = sum(jnp.vdot(leaf, leaf) for leaf in jax.tree.leaves(g)) ** 0.5
    return jax.tree.map(lambda p, g: p - 0.1 * 5 / jnp.maximum(norm, 5) * g, p, g), m, v


def scaled_step(p, direction, v, rate, epsilon):
    return jax.tree.map(lambda p, d, v: p - rate * d / (jnp.sqrt(v) + epsilon), p, direction, v)


def rmsprop(p, g, m, v, number, epsilon):
    v = jax.tree.map(lambda v, g: 0.95 * v + 0.05 * g * g, v, g)
    return scaled_step(p, g, v, 1e-3, epsilon), m, v


def adagrad(p, g, m, v, number, epsilon):
    v = jax.tree.map(lambda v, g: v + g * g, v, g)
    return scaled_step(p, g, v, 0.01, epsilon), m, v


def adam(p, g, m, v, number, epsilon):
    m = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, m, g)
    v = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, v, g)
    rate = 1e-3 * jnp.sqrt(1 - 0.999**number) / (1 - 0.9**number)
    return scaled_step(p, m, v, rate, epsilon), m, v


def on_device(arrays):
    return jax.tree.map(jnp.asarray, arrays)


def training_step(loss, params, batches, optimizer, epsilon):
    """`loss` takes the parameters, a random key and a batch's arrays."""

    def train(state, batch):
        p, m, v, number = state
        key = jax.random.fold_in(jax.random.key(0), number)
        value, gradients = jax.value_and_grad(loss)(p, key, *batch)
        return (*optimizer(p, gradients, m, v, number, epsilon), number + 1), value

    update, batches = jax.jit(train, donate_argnums=0), itertools.cycle(on_device(batches))
    moments = (jax.tree.map(jnp.zeros_like, params) for _ in range(2))
    state = (on_device(params), *moments, jnp.int32(1))

    def step():
        nonlocal state
        state, value = update(state, next(batches))
        # All the results of one call become ready together.
        return value.block_until_ready()

    return step
