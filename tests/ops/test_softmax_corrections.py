"""Classes that are far behind, masked, or very many."""

import numpy as np
import pytest
from support import Given

import fluidc as fluid
from fluidc import layers

LOSSES = {
    "cross_entropy": lambda x, label: layers.cross_entropy(layers.softmax(x), label),
    "soft labels": lambda x, label: layers.cross_entropy(
        layers.softmax(x), layers.one_hot(label, 3), soft_label=True
    ),
    "log": lambda x, label: -layers.log(layers.softmax(x))[:, 1],
    "log_softmax": lambda x, label: -layers.log_softmax(x)[:, 1],
    "from logits": layers.softmax_with_cross_entropy,
    "returned softmax": lambda x, label: layers.cross_entropy(
        layers.softmax_with_cross_entropy(x, label, return_softmax=True)[1], label
    ),
}


def logits(given, values):
    x = given.values(values, given.dtype)
    x.stop_gradient = False
    return x


@pytest.mark.parametrize("behind", [-120, -1e9, -np.inf])
@pytest.mark.parametrize("name", LOSSES)
def test_a_class_far_behind_has_a_finite_loss_and_its_whole_gradient(name, behind):
    given = Given("float32")
    x = logits(given, [[0, behind, 0]])
    loss = LOSSES[name](x, given.values([[1]]))
    cost, gradient = given.run(loss, *fluid.gradients(layers.reduce_sum(loss), x))
    assert 64 < cost.item() < np.inf
    np.testing.assert_allclose(gradient, [[0.5, -1, 0.5]], 1e-6)


@pytest.mark.parametrize("behind", [-120, -1e30, -np.inf])
def test_a_masked_class_adds_nothing_to_the_entropy(behind):
    given = Given("float32")
    x = logits(given, [[0, behind, 0]])
    entropy = -layers.reduce_sum(layers.softmax(x) * layers.log_softmax(x))
    value, gradient = given.run(entropy, *fluid.gradients(entropy, x))
    np.testing.assert_allclose(value, np.log(2), 1e-6)
    np.testing.assert_allclose(gradient, 0, atol=1e-6)


def test_a_million_unlikely_classes_all_count(kernel_variant):
    given, scores = Given("float32"), np.zeros((1, 10**6))
    scores[0, 0] = 17
    x = logits(given, scores)
    loss = layers.softmax_with_cross_entropy(x, given.values([[0]]))
    found = given.run(loss, -layers.log_softmax(x)[:, 0], -layers.log(layers.softmax(x)[:, 0]))
    for cost in found:
        np.testing.assert_allclose(cost.item(), np.log1p((10**6 - 1) * np.exp(-17)), 1e-4)
