"""The fused projection and cross-entropy against the plain operators."""

import tracemalloc

import numpy as np
import pytest
from support import Given, flags

import fluidc as fluid
from fluidc import layers
from fluidc.ops.nn import vocabulary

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
