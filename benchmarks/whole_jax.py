"""The training models of fixed shape on JAX, each step compiled as a whole by XLA."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from whole_sizes import CYCLE, reals, words


def weight(*shape):
    return jnp.asarray(reals(0, *shape) / 20)


def new_dense(inputs, outputs):
    return weight(inputs, outputs), weight(outputs)


def dense(p, x):
    return x @ p[0] + p[1]


def new_lstm(inputs, width):
    return new_dense(inputs, 4 * width), weight(width, 4 * width)


def lstm(p, x):
    def cell(state, projected):
        i, j, f, o = jnp.split(projected + state[0] @ p[1], 4, 1)
        c = state[1] * jax.nn.sigmoid(f + 1) + jax.nn.sigmoid(i) * jnp.tanh(j)
        h = jnp.tanh(c) * jax.nn.sigmoid(o)
        return (h, c), h

    zeros = jnp.zeros((x.shape[1], len(p[1])))
    return jax.lax.scan(cell, (zeros, zeros), dense(p[0], x))[1]


def dropout(key, x, rate):
    return jnp.where(jax.random.bernoulli(key, rate, x.shape), 0, x / (1 - rate))


def cross_entropy(logits, labels):
    chosen = jnp.take_along_axis(logits, labels[..., None], -1)[..., 0]
    return (jax.nn.logsumexp(logits, -1) - chosen).mean()


# An optimizer takes the parameters, their gradients and two moments, and returns new parameters
# and moments.
def clipped_sgd(p, g, m, v):
    norm = sum(jnp.vdot(leaf, leaf) for leaf in jax.tree.leaves(g)) ** 0.5
    return jax.tree.map(lambda p, g: p - 0.1 * 5 / jnp.maximum(norm, 5) * g, p, g), m, v


def scaled_step(p, direction, v, rate):
    return jax.tree.map(lambda p, d, v: p - rate * d / (v**0.5 + 1e-6), p, direction, v)


def rmsprop(p, g, m, v):
    v = jax.tree.map(lambda v, g: 0.95 * v + 0.05 * g * g, v, g)
    return scaled_step(p, g, v, 1e-3), m, v


def adagrad(p, g, m, v):
    v = jax.tree.map(lambda v, g: v + g * g, v, g)
    return scaled_step(p, g, v, 0.01), m, v


def adam(p, g, m, v):
    m = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, m, g)
    v = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, v, g)
    return scaled_step(p, m, v, 1e-3), m, v


def word_lm_train(s):
    n, shape = s.width, (s.steps, s.batch)
    layers = [new_lstm(n, n), new_lstm(n, n)]
    params = {
        "table": weight(s.vocabulary, n),
        "layers": layers,
        "head": new_dense(n, s.vocabulary),
    }

    def loss(p, key, x, y):
        h = p["table"][x]
        for layer, own_key in zip(p["layers"], jax.random.split(key), strict=True):
            h = lstm(layer, dropout(own_key, h, 0.2))
        return cross_entropy(dense(p["head"], h.reshape(-1, n)), y.ravel())

    return params, loss, lambda i: (words(s, i, *shape), words(s, i + 50, *shape)), clipped_sgd


def forecast_train(s):
    n = s.width
    params = [new_lstm(s.features, n), new_lstm(n, n), new_dense(n, s.horizon)]

    def loss(p, key, x, y):
        return ((dense(p[2], lstm(p[1], lstm(p[0], x))[-1]) - y) ** 2).mean()

    def batch(i):
        return reals(i, s.steps, s.batch, s.features), reals(i, s.batch, s.horizon)

    return params, loss, batch, rmsprop


def labelled_texts(s):
    return lambda i: (words(s, i, s.batch, s.steps), words(s, i, s.batch) % 4)


def text_cnn_train(s):
    params = {
        "table": weight(s.vocabulary, s.width),
        "filters": {size: new_dense(size * s.width, s.filters) for size in (3, 4, 5)},
        "head": new_dense(3 * s.filters, 4),
    }

    def loss(p, key, x, y):
        h, pooled = p["table"][x], []
        for size, filters in p["filters"].items():
            windows = jnp.concatenate([h[:, i : s.steps - size + 1 + i] for i in range(size)], 2)
            pooled.append(jax.nn.relu(dense(filters, windows)).max(1))
        return cross_entropy(dense(p["head"], dropout(key, jnp.concatenate(pooled, 1), 0.5)), y)

    return params, loss, labelled_texts(s), adagrad


def attention_train(s):
    n = s.width

    def new_block():
        shapes = {"qkv": (n, 3 * n), "out": (n, n), "up": (n, 4 * n), "down": (4 * n, n)}
        norms = [(jnp.ones(n), jnp.zeros(n)) for _ in range(2)]
        return {"norms": norms, **{name: new_dense(*shape) for name, shape in shapes.items()}}

    def normalise(p, x):
        return jax.nn.standardize(x) * p[0] + p[1]

    def loss(p, key, x, y):
        h = p["table"][x.ravel()]
        for block in p["blocks"]:
            heads = dense(block["qkv"], h).reshape(s.batch, s.steps, 3 * s.heads, -1)
            mixed = jax.nn.dot_product_attention(*jnp.split(heads, 3, 2)).reshape(h.shape)
            h = normalise(block["norms"][0], h + dense(block["out"], mixed))
            wide = jax.nn.gelu(dense(block["up"], h), approximate=False)
            h = normalise(block["norms"][1], h + dense(block["down"], wide))
        return cross_entropy(dense(p["head"], h.reshape(s.batch, s.steps, n).mean(1)), y)

    blocks = [new_block(), new_block()]
    params = {"table": weight(s.vocabulary, n), "blocks": blocks, "head": new_dense(n, 4)}
    return params, loss, labelled_texts(s), adam


MODELS = {f.__name__: f for f in (word_lm_train, forecast_train, text_cnn_train, attention_train)}


def jax_step(s, threads):
    if s.model not in MODELS:
        return None
    params, loss, batch, optimizer = MODELS[s.model](s)
    batches = itertools.cycle([tuple(map(jnp.asarray, batch(i))) for i in range(CYCLE)])

    def train(state, x, y):
        p, m, v, key = state
        key, drawn = jax.random.split(key)
        value, gradients = jax.value_and_grad(loss)(p, drawn, x, y)
        return (*optimizer(p, gradients, m, v), key), value

    update = jax.jit(train, donate_argnums=0)
    state = (params, *(jax.tree.map(jnp.zeros_like, params) for _ in range(2)), jax.random.key(0))

    def step():
        nonlocal state
        state, value = jax.block_until_ready(update(state, *next(batches)))
        return np.asarray(value)

    return step
