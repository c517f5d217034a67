"""Branches: one `if` for each `cond`, and what becomes of those in a loop's step."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import Given, check_gradients, flags

import fluidc as fluid
from fluidc import layers


def optimized(given, *fetches):
    return fluid.Executor().explain(None, given.feed, list(fetches)).partition("After the")[2]


@pytest.mark.parametrize("holds", [True, False])
def test_a_cond_is_one_node_and_its_result_has_a_gradient(holds):
    given = Given()
    x = given.floats(2, 3)
    y = layers.cond(given.values([holds], "bool"), lambda: x * 2, lambda: layers.sin(x))
    d_y, d_x = fluid.gradients(layers.reduce_sum(y * 3), [y, x])
    assert optimized(given, y).count("= if(") == 1
    x, y, d_y, d_x = given.run(x, y, d_y, d_x)
    assert_allclose(y, x * 2 if holds else np.sin(x))
    assert_allclose(d_y, np.full((2, 3), 3))
    assert_allclose(d_x, np.full((2, 3), 6) if holds else 3 * np.cos(x))


@pytest.mark.parametrize("choice", range(3))
def test_the_result_of_any_branch_has_a_gradient(choice):
    given = Given()
    x = given.floats(2)
    y = layers.switch_case(given.values([choice]), [lambda n=n: x * n for n in (2, 3, 4)])
    d_y, d_x = given.run(*fluid.gradients(layers.reduce_sum(y * 5), [y, x]))
    assert d_y.tolist() == [5, 5] and d_x.tolist() == [5 * (choice + 2)] * 2


class Cell(layers.RNNCell):
    def __init__(self, step):
        self.call = lambda x, h: (step(layers.fc([x, h], 3)),) * 2


def assert_as_without_passes(given, *fetches):
    found = given.run(*fetches)
    with flags(disable_passes="all"):
        for got, expected in zip(found, given.run(*fetches), strict=True):
            assert np.isfinite(got).all()
            assert_allclose(got, expected, atol=1e-12)


def verdict(given, *fetches):
    return (
        fluid.Executor()
        .explain(None, given.feed, list(fetches))
        .partition("\nLoop ")[2]
        .partition("After the")[0]
    )


@pytest.mark.parametrize("is_computed", [False, True])
def test_a_cell_is_compiled_with_the_side_that_it_takes(is_computed):
    given = Given()
    fed = given.values([0], "int32" if is_computed else "bool")
    sides = [layers.tanh, lambda x: layers.fc(layers.sin(x), 3), lambda x: layers.sqrt(x - 99)]

    def step(x):
        if is_computed:
            return layers.switch_case(fed * 1, [lambda f=f: f(x) for f in sides])
        return layers.cond(fed, lambda: sides[1](x), lambda: sides[0](x))

    outputs, _ = layers.rnn(Cell(step), given.floats(2, 4, 2), given.floats(2, 3))
    gradients = fluid.gradients(layers.reduce_sum(outputs), given.differentiable)
    assert "backward, in each step" in verdict(given, *gradients)
    results = []
    for choice in (1, 0, 1):
        given.feed[fed.name].set(np.array([choice], np.array(given.feed[fed.name]).dtype))
        assert_as_without_passes(given, outputs, *gradients)
        results.append(given.run(outputs)[0])
    assert not np.allclose(results[0], results[1])
    check_gradients(given, outputs)


def test_a_condition_that_changes_is_compiled_unless_a_nan_could_reach_a_gradient():
    given = Given()

    def step(x):
        first = layers.slice(x, [1], [0], [1])
        return layers.cond(first > 0, lambda: x * layers.sqrt(first), lambda: layers.tanh(x))

    outputs, _ = layers.rnn(Cell(step), given.floats(1, 20, 2, low=-3, high=3), given.floats(1, 3))
    gradients = fluid.gradients(layers.reduce_sum(outputs), given.differentiable)
    assert ": compiled" in verdict(given, outputs)
    assert "a condition that may change" in verdict(given, *gradients)
    assert_as_without_passes(given, outputs)
    assert_as_without_passes(given, *gradients)


@pytest.mark.parametrize("steps", [3, 6])
def test_a_failure_on_the_side_that_a_while_does_not_take_is_none(steps):
    given = Given()
    table = given.floats(4, 3)
    first, three, limit = (layers.fill_constant([1], "int64", n) for n in (0, 3, steps))

    def step(i, x):
        row = layers.cond(
            i < three, lambda: layers.gather(table, i), lambda: layers.log(table[:1] ** 2)
        )
        return [i + 1, layers.tanh(x + row)]

    _, x = layers.while_loop(lambda i, _: i < limit, step, [first, given.floats(2, 3) + 0])
    assert ": compiled" in verdict(given, x)
    assert_as_without_passes(given, x)
