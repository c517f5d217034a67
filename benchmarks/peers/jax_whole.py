"""The training models of fixed shape on JAX. A builder returns the step."""

import jax
import jax.numpy as jnp
import weights
from whole_sizes import FILTER_SIZES, TEXT_CLASSES, batches

from peers.jax_parts import (
    adagrad,
    adam,
    clipped_sgd,
    cross_entropy,
    dense,
    lstm,
    normalise,
    rmsprop,
    training_step,
)


def dropout(key, x, rate):
    return jnp.where(jax.random.bernoulli(key, rate, x.shape), 0, x / (1 - rate))


def word_lm_train(s):
    n = s.width
    params = {
        "table": weights.weight("table", s.vocabulary, n),
        "layers": [weights.lstm_cell(f"lstm.{i}", n, n, "icfo") for i in range(2)],
        "head": weights.dense("head", n, s.vocabulary),
    }

    def loss(p, key, x, y):
        h = p["table"][x]
        for layer, own_key in zip(p["layers"], jax.random.split(key), strict=True):
            h = lstm(layer, dropout(own_key, h, s.dropout))
        return cross_entropy(dense(p["head"], h.reshape(-1, n)), y.ravel())

    data = [(batch["x"].T, batch["y"].T) for batch in batches(s)]
    return training_step(loss, params, data, clipped_sgd, s.epsilon)


def forecast_train(s):
    params = [
        weights.lstm_cell("lstm.0", s.features, s.width, "icfo"),
        weights.lstm_cell("lstm.1", s.width, s.width, "icfo"),
        weights.dense("head", s.width, s.horizon),
    ]

    def loss(p, key, x, y):
        return ((dense(p[2], lstm(p[1], lstm(p[0], x))[-1]) - y) ** 2).mean()

    data = [(batch["x"].swapaxes(0, 1), batch["y"]) for batch in batches(s)]
    return training_step(loss, params, data, rmsprop, s.epsilon)


def labelled_texts(s):
    return [(batch["x"], batch["y"][:, 0]) for batch in batches(s)]


def text_cnn_train(s):
    def new_filters(size):
        w, b = weights.convolution(f"filters.{size}", s.filters, size, s.width)
        return w.reshape(s.filters, -1).T, b

    params = {
        "table": weights.weight("table", s.vocabulary, s.width),
        "filters": {size: new_filters(size) for size in FILTER_SIZES},
        "head": weights.dense("head", len(FILTER_SIZES) * s.filters, TEXT_CLASSES),
    }

    def loss(p, key, x, y):
        h, pooled = p["table"][x], []
        for size, filters in p["filters"].items():
            windows = jnp.concatenate([h[:, i : s.steps - size + 1 + i] for i in range(size)], 2)
            pooled.append(jax.nn.relu(dense(filters, windows)).max(1))
        features = dropout(key, jnp.concatenate(pooled, 1), s.dropout)
        return cross_entropy(dense(p["head"], features), y)

    return training_step(loss, params, labelled_texts(s), adagrad, s.epsilon)


def attention_train(s):
    n = s.width

    def loss(p, key, x, y):
        h = p["table"][x.ravel()]
        for block in p["blocks"]:
            heads = dense(block.qkv, h).reshape(s.batch, s.steps, 3 * s.heads, -1)
            mixed = jax.nn.dot_product_attention(*jnp.split(heads, 3, 2)).reshape(h.shape)
            h = normalise(block.first_norm, h + dense(block.out, mixed))
            wide = jax.nn.gelu(dense(block.up, h), approximate=False)
            h = normalise(block.second_norm, h + dense(block.down, wide))
        return cross_entropy(dense(p["head"], h.reshape(s.batch, s.steps, n).mean(1)), y)

    params = {
        "table": weights.weight("table", s.vocabulary, n),
        "blocks": [weights.attention_block(f"block.{i}", n) for i in range(2)],
        "head": weights.dense("head", n, TEXT_CLASSES),
    }
    return training_step(loss, params, labelled_texts(s), adam, s.epsilon)


MODELS = {f.__name__: f for f in (word_lm_train, forecast_train, text_cnn_train, attention_train)}


def jax_step(s, threads):
    return MODELS[s.model](s) if s.model in MODELS else None
