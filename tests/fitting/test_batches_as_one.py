"""Accumulating and evaluating give what one large batch gives, however the loss is written."""

import numpy as np
import pytest
from fitting_models import ROWS, batches, weights
from support import fresh_state

import fluidc as fluid
from fluidc import layers

# Sequences of rows, with a class for each row, and a mask that is all 0 for the first.
SAMPLES = [
    (rows, (rows[:, :1] > 0).astype("int64"), (rows[:, 1:2] > 0) * (len(rows) > 1))
    for rows in np.split(ROWS, [1, 3, 9, 10, 14, 21])
]
MEANS = {
    "tokens": lambda errors, mask: errors.mean(),
    "sequences": lambda errors, mask: layers.sequence_pool(errors, "sum").mean(),
    "masked": lambda errors, mask: (errors * mask).sum() / mask.sum(),
    "masked means": lambda errors, mask: (errors * mask).mean() / mask.mean(),
    "scheduled": lambda errors, mask: errors.mean() * layers.exponential_decay(1.0, 1, 0.5),
}


def inputs():
    fluid.default_startup_program().random_seed = 1
    return [
        fluid.data("x", [-1, 3], lod_level=1),
        fluid.data("label", [-1, 1], "int64", lod_level=1),
        fluid.data("mask", [-1, 1], lod_level=1),
    ]


def logits_of(x):
    return layers.fc(x, 2, param_attr="w", bias_attr="b")


def value_of(name):
    return np.array(fluid.global_scope().find_var(name).get_tensor())


@pytest.mark.parametrize("kind", MEANS)
def test_accumulating(kind):
    def trained(size, accumulate):
        with fresh_state():
            x, label, mask = feeds = inputs()
            loss = MEANS[kind](layers.softmax_with_cross_entropy(logits_of(x), label), mask)
            adam = fluid.optimizer.Adam(
                0.1,
                regularization=fluid.regularizer.L2Decay(0.1),
                grad_clip=fluid.clip.GradientClipByGlobalNorm(0.5),
            )
            trainer = fluid.Trainer(loss, adam, feeds, accumulate=accumulate)
            history = trainer.fit(batches(size, SAMPLES), 2)
            return [*weights(), history[1]["train_loss"]]

    np.testing.assert_allclose(trained(1, 4), trained(4, 1), rtol=1e-4)


@pytest.mark.parametrize("size", [1, 3])
def test_evaluating(size):
    x, label, mask = feeds = inputs()
    errors = layers.softmax_with_cross_entropy(logits := logits_of(x), label)
    loss, accuracy = errors.mean(), layers.accuracy(logits, label)
    metrics = {
        "sequences": MEANS["sequences"](errors, mask),
        "masked": MEANS["masked"](errors, mask),
        "total": errors.sum(),
        "perplexity": layers.exp(loss),
        "percent": accuracy.mean() * 100,
        "rate": layers.exponential_decay(0.25, 1, 1.0),
    }
    trainer = fluid.Trainer(loss, fluid.optimizer.SGD(0.1), feeds, metrics=metrics)

    rows, labels, masks = map(np.concatenate, zip(*SAMPLES, strict=True))
    odds = np.exp(rows @ value_of("w") + value_of("b"))
    costs = -np.log(np.take_along_axis(odds / odds.sum(1, keepdims=True), labels, 1))
    expected = {
        "loss": costs.mean(),
        "sequences": costs.sum() / len(SAMPLES),
        "masked": costs[masks].mean(),
        "total": costs.sum(),
        "perplexity": np.exp(costs.mean()),
        "percent": 100 * np.mean(odds.argmax(1) == labels[:, 0]),
        "rate": 0.25,
    }
    assert trainer.evaluate(batches(size, SAMPLES)) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_state_follows_each_training_batch_and_no_validation_batch(accumulate):
    def trained(valid):
        with fresh_state():
            x, label, _ = feeds = inputs()
            fluid.default_main_program().random_seed = 1
            seen = layers.create_global_var([1], 0, "float32", persistable=True, name="seen")
            layers.assign(seen + layers.ones_like(x).sum(), seen)
            noisy = layers.batch_norm(layers.dropout(x, 0.2)) + layers.uniform_random([3])
            loss = layers.softmax_with_cross_entropy(logits_of(noisy), label).mean()
            trainer = fluid.Trainer(loss, fluid.optimizer.SGD(0.1), feeds, accumulate=accumulate)
            trainer.fit(batches(3, SAMPLES), 2, valid=valid, monitor="train_loss")
            return [*weights(), value_of("seen").item()]

    alone = trained(None)
    assert alone == trained(batches(2, SAMPLES)) and alone[-1] == 2 * ROWS.size
