"""Sequence and sampled losses stay finite, with a gradient, when the label is far behind."""

import numpy as np
import pytest
from support import Given

import fluidc as fluid
from fluidc import layers

FINITE = [-95, -120, -1e9]
MASKED = [*FINITE, np.finfo("float32").min, -np.inf]
# The gradient in the logits [0, far behind, 1] of the middle class's cross-entropy.
TOWARDS_THE_MIDDLE = [0.268941, -1, 0.731059]


def logits(g, values, lod=()):
    x = g.values(values, g.dtype, lod)
    x.stop_gradient = False
    return x


def loss_and_gradient(g, loss, x):
    fluid.backward.append_backward(layers.reduce_sum(loss))
    fluid.Executor().run(fluid.default_startup_program())
    fetches = [loss, f"{x.name}@GRAD"]
    value, gradient = fluid.Executor().run(None, g.feed, fetches, return_numpy=False)
    return np.array(value).item(), np.array(gradient).ravel()


def constant(value):
    return fluid.ParamAttr(initializer=fluid.initializer.Constant(value))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("behind", MASKED)
@pytest.mark.parametrize("by_log", [False, True])
def test_sequence_softmax(by_log, behind, dtype):
    g = Given(dtype)
    x = logits(g, [[0], [behind], [1]], [[3]])
    p = layers.reshape(layers.sequence_softmax(x), [1, 3])
    loss = -layers.log(p)[:, 1] if by_log else layers.cross_entropy(p, g.values([[1]]))
    value, gradient = loss_and_gradient(g, loss, x)
    assert 64 < value < 710
    np.testing.assert_allclose(gradient, TOWARDS_THE_MIDDLE, rtol=1e-5)


def test_sequence_softmax_keeps_small_probabilities_and_nan():
    g = Given("float32")
    [p] = g.run(layers.sequence_softmax(logits(g, [[0], [-75], [np.nan], [0]], [[2, 2]])))
    np.testing.assert_allclose(p.ravel(), [1, np.exp(-75), np.nan, np.nan], rtol=1e-6)


@pytest.mark.parametrize("behind", MASKED)
def test_warpctc(behind):
    g = Given("float32")
    x = logits(g, [[0, behind, 1]] * 2, [[2]])
    value, gradient = loss_and_gradient(g, layers.warpctc(x, g.values([[1]], "int32", [[1]])), x)
    assert value == pytest.approx(87.9567, abs=1e-3)
    np.testing.assert_allclose(gradient, [-0.231059, -0.5, 0.731059] * 2, rtol=1e-5)


@pytest.mark.parametrize("behind", [*FINITE, -np.inf])
def test_linear_chain_crf(behind):
    g = Given("float32")
    x = logits(g, [[0, behind, 1]] * 2, [[2]])
    loss = layers.linear_chain_crf(x, g.values([[1], [1]], lod=[[2]]), constant(0))
    value, gradient = loss_and_gradient(g, loss, x)
    assert value == pytest.approx(2 * (np.log1p(np.e) - behind))
    np.testing.assert_allclose(gradient, TOWARDS_THE_MIDDLE * 2, rtol=1e-5)


@pytest.mark.parametrize("behind", MASKED)
def test_sampled_softmax(behind):
    g = Given("float32")
    x = logits(g, [[0, behind, 1]])
    loss = layers.sampled_softmax_with_cross_entropy(
        x,
        g.values([[1]]),
        num_samples=2,
        use_customized_samples=True,
        customized_samples=g.values([[1, 0, 2]]),
        customized_probabilities=g.values([[0.5] * 3], "float32"),
    )
    value, gradient = loss_and_gradient(g, loss, x)
    assert 64 < value < np.inf
    np.testing.assert_allclose(gradient, TOWARDS_THE_MIDDLE, rtol=1e-5)


@pytest.mark.parametrize("behind", MASKED)
def test_hsigmoid(behind):
    g = Given("float32")
    x = logits(g, [[behind]])
    value, gradient = loss_and_gradient(g, layers.hsigmoid(x, g.values([[1]]), 4, constant(1)), x)
    assert (value, gradient.item()) == pytest.approx((40, -1))


@pytest.mark.parametrize("behind", FINITE)
def test_nce(behind):
    g = Given("float32")
    x = logits(g, [[behind]])
    loss = layers.nce(x, g.values([[1]]), 3, None, constant(1), constant(0), num_neg_samples=2)
    value, gradient = loss_and_gradient(g, loss, x)
    assert (value, gradient.item()) == pytest.approx(((np.log(2 / 3) - behind) / 3, -1 / 3))
