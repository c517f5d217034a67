"""The fused projection and cross-entropy against the plain operators."""

import tracemalloc

import numpy as np
import pytest
from support import Given, flags

import fluidc as fluid
from fluidc import layers
from fluidc.graph_compiler.ops.nn import vocabulary
from fluidc.runtime import tables

CLASSES = 515


def fused_and_plain(g, *fetches):
    assert "fc_cross_entropy" in fluid.Executor().explain(None, g.feed, list(fetches))
    fused = g.run(*fetches)
    with flags(disable_passes="fuse_vocabulary"):
        return zip(fused, g.run(*fetches), strict=True)


@pytest.mark.parametrize("rows", [1, 13, 50])
@pytest.mark.parametrize("counted_share", [0, 0.5, 1])
@pytest.mark.parametrize("edge", [0.5, np.nan, np.inf])
def test_blocks_masks_and_ignored_labels(monkeypatch, thread_count, rows, counted_share, edge):
    monkeypatch.setattr(vocabulary, "_BLOCK_BYTES", 0)
    monkeypatch.setattr(vocabulary, "_FEWEST_ROWS", 12)
    g, rng = Given(), np.random.default_rng(rows)
    x = g.floats(rows, 3)
    g.feed[x.name] = np.array(g.feed[x.name])
    g.feed[x.name][-1, 0] = edge
    label = g.values(rng.choice([0, 7, CLASSES - 1], (rows, 1)))
    mask = g.values(rng.random((rows, 1)) < counted_share, "float64")
    loss = layers.softmax_with_cross_entropy(layers.fc(x, CLASSES), label, ignore_index=7)
    sources = [x, *fluid.default_main_program().all_parameters()]
    # The second gradient finds that the first has used the probabilities up.
    totals = layers.reduce_sum(loss * mask), layers.reduce_sum(loss * loss)
    gradients = [d for total in totals for d in fluid.gradients(total, sources)]
    for got, expected in fused_and_plain(g, loss, *gradients):
        np.testing.assert_allclose(got, expected, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("edge", [0.5, np.nan])
@pytest.mark.parametrize(
    ("reshaped", "mask_shape"),
    [
        (lambda loss: loss, (4, 6, 1)),
        (lambda loss: layers.squeeze(loss, [2]), (4, 6)),
        (lambda loss: layers.reshape(loss, [-1, 12]), (2, 12)),
        (lambda loss: layers.reshape(loss, [-1, 1]), (1, 24)),
    ],
)
def test_masked_rows_are_never_computed(monkeypatch, reshaped, mask_shape, edge):
    g, counts, choose_rows = Given(), [], tables.choose_rows

    def watched(flags):
        counts.append((choice := choose_rows(flags)).total)
        return choice

    monkeypatch.setattr(tables, "choose_rows", watched)
    x = g.floats(4, 6, 3)
    g.feed[x.name] = np.array(g.feed[x.name])
    g.feed[x.name][0, 0, 0] = edge
    loss = layers.softmax_with_cross_entropy(
        layers.fc(x, CLASSES, 2), g.ints(4, 6, 1, high=CLASSES)
    )
    masked = reshaped(loss) * g.values((np.arange(24) % 3).reshape(mask_shape), "float64")
    sources = [x, *fluid.default_main_program().all_parameters()]
    for got, expected in fused_and_plain(g, masked, *fluid.gradients(masked, sources)):
        np.testing.assert_allclose(got, expected, rtol=1e-10, atol=1e-12)
    # The last mask broadcasts, so every row counts.
    counts.clear()
    with flags(disable_passes="fuse_steps"):
        g.run(masked)
    assert counts == ([] if mask_shape == (1, 24) else [16 + np.isnan(edge)])


def test_a_mask_that_has_a_gradient_sees_every_loss():
    g = Given()
    loss = layers.softmax_with_cross_entropy(
        layers.fc(g.floats(4, 3), CLASSES), g.ints(4, 1, high=9)
    )
    mask = g.floats(4, 1)
    g.feed[mask.name] = np.array([[0.0], [1], [0], [1]])
    for got, expected in fused_and_plain(g, *fluid.gradients(loss * mask, mask)):
        np.testing.assert_allclose(got, expected)


def test_each_step_of_an_unrolled_model_gets_its_mask():
    g, losses = Given(), []
    labels, mask = g.ints(4, 1, high=9), g.values([[0], [1], [2], [0]], "float64")
    for _ in range(4):
        logits = layers.fc(g.floats(4, 3), CLASSES, param_attr="w", bias_attr="b")
        losses.append(layers.softmax_with_cross_entropy(logits, labels))
    # The last two must not each wait for the other.
    total = losses[0] * mask + losses[1] * mask + losses[2] * losses[3]
    assert fluid.Executor().explain(None, g.feed, [total]).count("Mask=") == 3
    for got, expected in fused_and_plain(g, total):
        np.testing.assert_allclose(got, expected)


def test_a_label_outside_the_classes_is_refused():
    g = Given()
    loss = layers.softmax_with_cross_entropy(layers.fc(g.floats(1, 3), CLASSES), g.values([[515]]))
    with pytest.raises(fluid.core.EnforceNotMet, match=r"label.*515"):
        g.run(loss)


def test_fetched_probabilities_are_not_fused_away():
    g = Given()
    logits, label = layers.fc(g.floats(2, 3), CLASSES), g.ints(2, 1, high=CLASSES)
    loss, softmax = layers.softmax_with_cross_entropy(logits, label, return_softmax=True)
    np.testing.assert_allclose(g.run(loss, softmax)[1].sum(1), 1)


def test_a_large_vocabulary_needs_less_memory_than_its_logits():
    g = Given("float32")
    x = g.floats(2048, 8)
    loss = layers.softmax_with_cross_entropy(layers.fc(x, 32000), g.ints(2048, 1, high=32000))
    fluid.optimizer.SGD(0.1).minimize(mean := layers.mean(loss))
    tracemalloc.start()
    try:
        g.run(mean)
        assert 30e6 < tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()
