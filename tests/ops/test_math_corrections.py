"""Arithmetic that Fluid 1.8 gets wrong or refuses."""

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal
from support import Given

import fluidc as fluid
from fluidc import layers


def test_log_softmax_does_not_saturate():
    given = Given()
    (out,) = given.run(layers.log_softmax(given.values([[0, -200]], "float32")))
    assert_array_equal(out, [[0, -200]])


def test_logsumexp_does_not_overflow():
    given = Given()
    x = given.values([[1000, 1000], [-np.inf, -np.inf], [np.inf, 0]], "float32")
    assert_allclose(given.run(layers.logsumexp(x, 1))[0], [1000 + np.log(2), -np.inf, np.inf])


def test_broadcast_power_has_the_true_gradients():
    given = Given()
    x, y = given.floats(2, 3, low=0.5, high=2), given.floats(3)
    a, b, d_a, d_b = given.run(x, y, *fluid.gradients(layers.elementwise_pow(x, y), [x, y]))
    assert_allclose(d_a, b * a ** (b - 1))
    assert_allclose(d_b, (a**b * np.log(a)).sum(0))


def test_row_minus_batch_broadcasts_as_in_numpy():
    given, row = Given(), np.array([1.0, 2.0, 3.0])
    x = given.floats(3, 3)
    difference = layers.assign(row) - x
    values, out = given.run(x, difference)
    assert difference.shape == (-1, 3)
    assert_array_equal(out, row - values)


def test_integer_floor_division_and_remainder_are_numpys():
    given, a, b = Given(), np.array([7, -7, 7, -7]), np.array([2, 2, -2, -2])
    x, y = given.values(a), given.values(b)
    assert_array_equal(given.run(x // y, x % y, x // 2, 9 // y), [a // b, a % b, a // 2, 9 // b])


def test_integers_compare_exactly_with_fractions():
    given = Given()
    x = given.values([2, 3])
    assert_array_equal(given.run(x < 2.5, x == 2.5), [[True, False], [False, False]])


def test_gradient_of_a_product_with_zeros_is_finite():
    given = Given()
    x = given.values([[2, 3, 4], [2, 0, 4], [0, 0, 4]], "float32")
    x.stop_gradient = False
    (gradient,) = given.run(*fluid.gradients(layers.reduce_prod(x, 1), x))
    assert_array_equal(gradient, [[12, 8, 6], [0, 8, 0], [0, 0, 0]])


def test_number_on_the_left_keeps_the_lod():
    given = Given()
    x = given.values([[1], [2], [4]], "float32", lod=[[2, 1]])
    (out,) = fluid.Executor().run(feed=given.feed, fetch_list=[4 / x], return_numpy=False)
    assert out.recursive_sequence_lengths() == [[2, 1]]
    assert_array_equal(out, [[4], [2], [1]])
