"""Accumulating and evaluating give what one large batch gives, however the loss is written."""

from types import SimpleNamespace

import numpy as np
import pytest
from fitting_models import ROWS, batches, weights
from support import fresh_state

import fluidc as fluid
from fluidc import layers
from fluidc.errors import UnsupportedError
from fluidc.fluid_api.distributed.batch_flow import Rows

# Sequences of rows, with a class for each row, and a mask that is all 0 for the first.
SAMPLES = [
    (rows, (rows[:, :1] > 0).astype("int64"), (rows[:, 1:2] > 0) * (len(rows) > 1))
    for rows in np.split(ROWS, [1, 3, 9, 10, 14, 21])
]
LOSSES = {
    "tokens": lambda errors, mask: errors.mean(),
    "sequences": lambda errors, mask: layers.sequence_pool(errors, "sum").mean(),
    "masked": lambda errors, mask: (errors * mask).sum() / mask.sum(),
    "masked means": lambda errors, mask: (errors * mask).mean() / mask.mean(),
    "scheduled": lambda errors, mask: errors.mean() * layers.exponential_decay(1.0, 1, 0.5),
    "sum": lambda errors, mask: errors.sum() / 32,
    "root": lambda errors, mask: layers.sqrt(errors.mean()),
    "two counts": lambda errors, mask: errors.mean() + layers.sequence_pool(errors, "max").mean(),
    "by batch size": lambda errors, mask: errors.sum() / layers.shape(mask)[0].astype("float32"),
    "all errors by the masked count": lambda errors, mask: errors.sum() / mask.sum(),
    "dice": lambda errors, mask: (errors * mask).sum() / (errors + mask).sum(),
    "root and penalty": lambda errors, mask: layers.sqrt(errors.mean() + penalty()),
    "mean and penalty": lambda errors, mask: 2 * errors.mean() + penalty(),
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


def penalty():
    return layers.square(fluid.default_main_program().global_block().var("w")).sum()


def value_of(name):
    return np.array(fluid.global_scope().find_var(name).get_tensor())


@pytest.mark.parametrize("kind", LOSSES)
def test_accumulating(kind):
    def trained(size, accumulate):
        with fresh_state():
            x, label, mask = feeds = inputs()
            loss = LOSSES[kind](layers.softmax_with_cross_entropy(logits_of(x), label), mask)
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
        "sequences": LOSSES["sequences"](errors, mask),
        "masked": LOSSES["masked"](errors, mask),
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
            options = {"accumulate": accumulate, "weight": layers.shape(x)[0]}
            loss = layers.softmax_with_cross_entropy(logits_of(noisy), label).mean()
            trainer = fluid.Trainer(loss, fluid.optimizer.SGD(0.1), feeds, **options)
            trainer.fit(batches(3, SAMPLES), 2, valid=valid, monitor="train_loss")
            return [*weights(), value_of("seen").item()]

    alone = trained(None)
    assert alone == trained(batches(2, SAMPLES)) and alone[-1] == 2 * ROWS.size


def test_both_passes_of_an_update_draw_the_same_dropout():
    def step_and_loss(outer):
        with fresh_state():
            x, label, _ = feeds = inputs()
            fluid.default_main_program().random_seed = 1
            errors = layers.softmax_with_cross_entropy(logits_of(layers.dropout(x, 0.5)), label)
            trainer = fluid.Trainer(
                outer(errors.mean()), fluid.optimizer.SGD(1), feeds, accumulate=7
            )
            before = weights()
            (scores,) = trainer.fit(batches(1, SAMPLES), 1)
            return weights() - before, scores["train_loss"]

    step, loss = step_and_loss(lambda mean: mean)
    squared_step, squared_loss = step_and_loss(layers.square)
    assert squared_loss == pytest.approx(loss**2, rel=1e-5)
    np.testing.assert_allclose(squared_step, 2 * loss * step, rtol=1e-4)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (layers.reduce_max, "maximum over the batch"),
        (lambda errors: layers.batch_norm(errors).mean(), "batch_norm, at .*give the Trainer"),
        (lambda errors: layers.square(errors - errors.mean()).mean(), "elementwise_sub"),
        (lambda errors: layers.matmul(errors, errors, transpose_y=True).mean(), "matmul"),
        (lambda errors: padded(errors)[0].mean(), "whole batch"),
    ],
)
def test_what_batches_cannot_compute_apart_is_not_accumulated(build, message):
    x, label, _ = feeds = inputs()
    loss = build(layers.softmax_with_cross_entropy(logits_of(x), label))
    with pytest.raises(UnsupportedError, match=message):
        fluid.Trainer(loss, fluid.optimizer.SGD(0.1), feeds, accumulate=2)


def test_the_training_loss_weighs_each_step_by_what_it_is_the_mean_of():
    x, label, _ = feeds = inputs()
    loss = layers.softmax_with_cross_entropy(logits_of(x), label).mean()
    reader = batches(3, SAMPLES)
    (scores,) = fluid.Trainer(loss, fluid.optimizer.SGD(0), feeds).fit(reader, 1, valid=reader)
    assert scores["train_loss"] == pytest.approx(scores["valid_loss"], rel=1e-5)


def padded(rows):
    return layers.sequence_pad(rows, layers.zeros([1], "float32"))


def recurrent(rows, time_major):
    steps, lengths = padded(rows)
    steps = layers.transpose(steps, [1, 0, 2]) if time_major else steps
    return layers.rnn(layers.GRUCell(2), steps, sequence_length=lengths, time_major=time_major)


class Centering(layers.RNNCell):
    state_shape = (1,)

    def call(self, x, state):
        state = state + x - x.mean()
        return state, state


def chunk_scores(m):
    return layers.chunk_eval(layers.topk(m.logits, 1)[1], m.label, "IOB", 1)


def teacher_forced(rows):
    decoder = layers.BasicDecoder(layers.GRUCell(2), layers.TrainingHelper(*padded(rows)))
    first_state = layers.fc(layers.sequence_last_step(rows), 2)
    steps = layers.dynamic_decode(decoder, first_state)[0].cell_outputs.sum(2)
    return steps * layers.sequence_mask(padded(rows)[1], dtype="float32")


def counted_up(m):
    def body(i, rows):
        return i + 1, rows * 0.5 + m.errors

    return layers.while_loop(lambda i, _: i < 3, body, [layers.zeros([1], "int64"), m.errors + 0])[
        1
    ]


def overwritten(m):
    total = m.errors.sum()
    root = layers.sqrt(total)
    layers.assign(m.mask.sum(), total)
    return root + total


# Each batch gives a few numbers for these.
REDUCED = {
    "maximum": lambda m: layers.reduce_max(m.errors),
    "range": lambda m: layers.reduce_max(m.errors) - layers.reduce_min(m.errors),
    "product": lambda m: layers.reduce_prod(1 + m.errors / 10),
    "any": lambda m: layers.reduce_any(m.errors > 2).astype("float32"),
    "all": lambda m: layers.reduce_all(m.errors > 0.2).astype("float32"),
    "root of a mean": lambda m: layers.sqrt(m.errors.mean()),
    "worst column": lambda m: layers.reduce_max(m.logits.mean(0)),
    "worst in each sequence": lambda m: layers.sequence_pool(m.errors, "max").mean(),
    "transposed": lambda m: layers.transpose(m.logits, [1, 0]).mean(1).sum(),
    "in one row": lambda m: layers.reshape(m.errors, [1, -1]).sum(1).mean(),
    "mean of integers": lambda m: layers.reduce_mean(m.label * 7),
    "count": lambda m: layers.shape(m.errors)[0].astype("float32"),
    "by its width": lambda m: m.logits.sum() / layers.shape(m.logits)[1].astype("float32"),
    "chunk precision": lambda m: chunk_scores(m)[0],
    "chunk recall": lambda m: chunk_scores(m)[1],
    "chunk F1": lambda m: chunk_scores(m)[2],
    "true chunks": lambda m: chunk_scores(m)[4],
    "divergence": lambda m: layers.kldiv_loss(m.logits, layers.softmax(m.logits), "batchmean"),
    "last states": lambda m: recurrent(m.errors, time_major=False)[1].mean(),
    "time first": lambda m: recurrent(m.errors, time_major=True)[1].mean(0).sum(),
    "padding summed": lambda m: padded(m.errors)[0].sum(1).mean(),
    "teacher forcing": lambda m: teacher_forced(m.errors).mean(0).sum(),
    "loop": lambda m: counted_up(m).mean(),
    "branch on a sum": lambda m: layers.cond(m.mask.sum() > 3, lambda: m.one, lambda: -m.one),
    "overwritten": overwritten,
}
# These need rows of all batches at once.
GATHERED = {
    "auc": lambda m: layers.auc(layers.softmax(m.logits), m.label)[0],
    "recent auc": lambda m: layers.auc(layers.softmax(m.logits), m.label)[1],
    "variance": lambda m: layers.square(m.errors - m.errors.mean()).mean(),
    "median": lambda m: layers.argsort(m.errors, 0)[0][11],
    "first": lambda m: m.errors[0],
    "shares": lambda m: layers.reduce_max(layers.softmax(m.errors, axis=0)),
    "pairs": lambda m: layers.matmul(m.logits, m.logits, transpose_y=True).mean(),
    "divided first": lambda m: (m.errors / m.mask.sum()).sum(),
    "normalized": lambda m: layers.sigmoid_cross_entropy_with_logits(
        m.errors, m.mask, normalize=True
    ).sum(),
    "centered sequences": lambda m: layers.reduce_max(
        layers.sequence_pool(m.errors - m.errors.mean(), "sum")
    ),
    "padding averaged": lambda m: padded(m.errors)[0].mean(),
    "run through padding": lambda m: layers.rnn(layers.GRUCell(2), padded(m.errors)[0])[1].mean(),
    "longest": lambda m: layers.shape(padded(m.errors)[0])[1],
    "mixing cell": lambda m: layers.reduce_max(layers.rnn(Centering(), padded(m.errors)[0])[1]),
    "branches of means": lambda m: layers.cond(m.one > 0, m.errors.mean, m.errors.sum),
}


@pytest.mark.parametrize("kind", [*REDUCED, *GATHERED])
def test_any_score_is_that_of_one_large_batch(kind):
    x, label, mask = feeds = inputs()
    errors = layers.softmax_with_cross_entropy(logits := logits_of(x), label)
    one = layers.ones([1], "float32")
    model = SimpleNamespace(logits=logits, errors=errors, label=label, mask=mask, one=one)
    score = (REDUCED | GATHERED)[kind](model)
    trainer = fluid.Trainer(errors.mean(), fluid.optimizer.SGD(0), feeds, metrics={"it": score})
    feed = fluid.DataFeeder(feeds, None).feed(SAMPLES)
    (expected,) = fluid.Executor().run(trainer.test_program, feed, [score], return_numpy=False)
    if "auc" in kind:
        trainer.fit(batches(2, SAMPLES[3:]), 1)
    for size in (1, 3):
        found = trainer.evaluate(batches(size, SAMPLES))["it"]
        assert found == pytest.approx(np.array(expected).item(), rel=1e-5)
    holds_rows = any(isinstance(cut.role, Rows) for cut in trainer._steps.scorer._cuts)
    assert holds_rows == (kind in GATHERED)


def test_batches_of_different_widths_are_reduced_but_cannot_be_laid_together():
    parts = [ROWS[:4], ROWS[4:10, :2]]

    def evaluate(build):
        with fresh_state():
            x = fluid.data("x", [-1, -1])
            loss = (x * layers.create_parameter([1], "float32")).mean()
            trainer = fluid.Trainer(loss, fluid.optimizer.SGD(0), [x], metrics={"it": build(x)})
            return trainer.evaluate(lambda: [[(row,) for row in part] for part in parts])["it"]

    total = sum(part.sum() for part in parts)
    assert evaluate(lambda x: x.mean(0).sum()) == pytest.approx(total / 10, rel=1e-5)
    assert evaluate(layers.reduce_max) == max(part.max() for part in parts)
    with pytest.raises(ValueError, match=r"needs 'x' for all batches as one.*`score` function"):
        evaluate(lambda x: (x - x.mean()).sum())
