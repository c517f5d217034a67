"""Cells and chains that a compiler can get wrong, with their right values."""

import signal

import numpy as np
import pytest
from random_steps import BLENDS
from support import Given, check_gradients, flags, tensor_named

import fluidc as fluid
from fluidc import layers
from fluidc.graph_compiler.ops import OPERATORS

BOTH_PATHS = pytest.mark.parametrize("disabled", ["", "compile_loops", "all"])


def last_state(step, x, start, **options):
    class Cell(layers.RNNCell):
        def call(self, x, h):
            return (step(x, h),) * 2

    return layers.rnn(Cell(), x, start, **options)[1]


def test_a_value_that_gates_itself():
    given = Given()
    step = lambda x, h: layers.fc([x, h], 4, act="swish")  # noqa: E731
    check_gradients(given, last_state(step, given.floats(2, 5, 3), given.floats(2, 4)))


@pytest.mark.parametrize("blend", BLENDS)
def test_a_gate_is_found_in_any_spelling(blend):
    def step(x, h):
        return blend(layers.fc([x, h], 4, act="sigmoid"), h, layers.fc([x, h], 4, act="tanh"))

    given = Given()
    out = last_state(step, given.floats(2, 5, 3), given.floats(2, 4))
    assert "gru_update" in fluid.Executor().explain()
    check_gradients(given, out)


def test_a_sum_of_many_terms():
    given = Given()
    x, start = given.values(np.ones((1, 2, 2)), "float64"), given.values([[0, 0]], "float64")
    out = last_state(lambda x, h: layers.sums([h] + [x] * 1200), x, start)
    assert given.run(out)[0].tolist() == [[2400, 2400]]


@BOTH_PATHS
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("padding", [np.nan, np.inf, 0])
def test_padding_that_nothing_reads_leaves_the_gradient_alone(disabled, reverse, padding):
    given = Given()
    x, lengths = given.floats(4, 4, 3, low=0.5), np.array([3, 1, 0, 2])
    step = lambda x, h: layers.fc([layers.log(x), h], 2, act="tanh")  # noqa: E731
    options = {"sequence_length": given.values(lengths), "is_reverse": reverse}
    out = last_state(step, x, given.floats(4, 2), **options)
    sources = given.differentiable + fluid.default_main_program().all_parameters()
    gradients = fluid.gradients(layers.reduce_sum(out), sources)
    expected = given.run(*gradients)
    spoilt = np.array(given.feed[x.name])
    spoilt[np.arange(4) >= lengths[:, None]] = padding
    given.feed[x.name].set(spoilt)
    with flags(disable_passes=disabled):
        for found, wanted in zip(given.run(*gradients), expected, strict=True):
            np.testing.assert_allclose(found, wanted, rtol=1e-10, equal_nan=False)


@BOTH_PATHS
def test_an_output_that_is_only_watched_leaves_the_gradient_alone(disabled):
    class Cell(layers.RNNCell):
        def call(self, x, h):
            return layers.log(h), h + x

    given = Given()
    x = given.floats(2, 3, 4)
    logarithms, last = layers.rnn(Cell(), x, given.values(np.zeros((2, 4)), "float64"))
    (gradient,) = fluid.gradients(layers.reduce_sum(last), x)
    with flags(disable_passes=disabled):
        assert (given.run(logarithms, gradient)[1] == 1).all()


def test_a_new_length_of_a_source_compiles_nothing(compilations):
    source, mask = fluid.data("source", [-1, -1, 4]), fluid.data("mask", [-1, -1])

    def step(x, h):
        scores = layers.fc(layers.tanh(source + layers.unsqueeze(x + h, [1])), 1, 2)
        weights = layers.softmax(layers.squeeze(scores, [2]) + mask)
        return layers.reduce_sum(layers.elementwise_mul(source, weights, axis=0), 1)

    given = Given("float32")
    source.stop_gradient = False
    out = last_state(step, given.floats(3, 2, 4), given.floats(3, 4))
    sources = [source, *fluid.default_main_program().all_parameters()]
    fetches = [out, *fluid.gradients(layers.reduce_sum(out), sources)]
    for length in (7, 2, 3, 4, 300, 9):
        given.feed["source"] = given.rng.normal(size=(3, length, 4)).astype("float32")
        given.feed["mask"] = given.rng.normal(size=(3, length)).astype("float32")
        with flags(disable_passes="all"):
            expected = given.run(*fetches)
        for found, wanted in zip(given.run(*fetches), expected, strict=True):
            np.testing.assert_allclose(found, wanted, atol=2e-5)
    assert len(compilations) == 1


def test_half_of_an_unknown_size_stays_unknown(compilations):
    given = Given("float32")
    source = fluid.data("source", [-1, -1])
    step = lambda x, h: layers.reduce_sum((source + h)[:, ::2], 1, keep_dim=True) + x  # noqa: E731
    out = last_state(step, given.floats(2, 3, 1), given.floats(2, 1))
    for length in range(4, 103):
        given.feed["source"] = np.ones((2, length), "float32")
        given.run(out)
    assert len(compilations) == 1


def test_integers_that_a_float_cannot_hold_are_still_told_apart():
    given = Given("float32")
    wanted = given.values([[2**24 + 1]])

    class Cell(layers.RNNCell):
        def call(self, ids, h):
            return (h + layers.cast(layers.equal(ids, wanted), "float32"),) * 2

    ids = given.values([[[2**24], [2**24 + 1], [5]]])
    assert given.run(layers.rnn(Cell(), ids, given.values([[0]], "float32"))[1])[0].item() == 1


def test_check_nan_inf_names_the_step():
    given, values = Given(), np.full((2, 50, 1), 3.0)
    values[1, 37] = -99
    step = lambda x, h: layers.log(h + x)  # noqa: E731
    out = last_state(step, given.values(values, "float64"), given.floats(2, 1))
    with flags(check_nan_inf=True), pytest.raises(fluid.core.EnforceNotMet) as caught:
        given.run(out)
    assert "NaN, first at [1, 0]" in str(caught.value) and "in step 37" in str(caught.value)


@pytest.mark.parametrize("shape", [(1,), (3,)])
def test_a_shared_operands_gradient_keeps_a_million_small_terms(kernel_variant, shape):
    given = Given("float32")
    bias = layers.create_parameter(shape, "float32")
    x = given.values(np.zeros((10**6, *shape)), "float32")
    (gradient,) = fluid.gradients(layers.reduce_sum((x + bias) * 0.1), bias)
    np.testing.assert_allclose(given.run(gradient)[0], 1e5, rtol=1e-5)


def test_an_interrupted_update_leaves_no_stale_packed_weight(monkeypatch):
    given = Given("float32")
    x = given.values(np.eye(3), "float32")
    out = layers.fc(x, 2, param_attr="w", bias_attr=False)
    test = fluid.default_main_program().clone(for_test=True)
    fluid.optimizer.SGD(1.0).minimize(layers.reduce_sum(out))
    update = OPERATORS["sgd"].compute

    def interrupted(*arguments):
        update(*arguments)
        signal.raise_signal(signal.SIGINT)

    interrupted.__wrapped__ = update
    monkeypatch.setattr(OPERATORS["sgd"], "compute", interrupted)
    given.start()
    before = np.array(tensor_named("w"))
    with flags(disable_passes="fuse_steps"), pytest.raises(KeyboardInterrupt):
        given.run()
    np.testing.assert_allclose(fluid.Executor().run(test, given.feed, [out])[0], before - 1)


@BOTH_PATHS
def test_a_floored_quotient_of_zero_has_the_quotients_sign(disabled):
    given = Given()
    x = given.values([[[-1, 1, 0, -0.0]]], "float64")
    start = given.values([[-3, 3, -3, -3]], "float64")
    with flags(disable_passes=disabled):
        (found,) = given.run(last_state(layers.elementwise_floordiv, x, start))
    assert np.signbit(found).tolist() == [[False, False, True, False]]


@BOTH_PATHS
@pytest.mark.parametrize("reduce", [layers.reduce_max, layers.reduce_min])
def test_a_single_nan_is_no_extreme_and_gets_no_gradient(disabled, reduce):
    given = Given()
    x, start = given.floats(2, 1, 1), given.floats(2, 1)
    given.feed[x.name].set(np.array([[[np.nan]], [[2.0]]]))
    out = last_state(lambda x, h: reduce(x + h, 1, keep_dim=True), x, start)
    with flags(disable_passes=disabled):
        assert given.run(*fluid.gradients(out, x))[0].ravel().tolist() == [0, 1]
