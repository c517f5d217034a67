"""Products of small whole numbers are exact, by each kernel."""

import numpy as np
import pytest

from fluidc._kernels import int16


@pytest.mark.parametrize("kernel", int16.choice.usable)
def test_awkward_sizes_and_strides(kernel):
    rng = np.random.default_rng(0)
    for order in "CF" * 20:
        m, k, n = rng.choice([0, 1, 2, 5, 7, 8, 9, 17, 33, 65, 101], 3)
        a, b = rng.integers(-255, 256, (m, k)), rng.integers(-255, 256, (k, n))
        factors = (x.astype(np.float32, order) for x in (a, b))
        addend = rng.normal(size=n).astype(np.float32)
        expected = (a @ b).astype(np.float32) + addend
        np.testing.assert_array_equal(int16.choice.multiply_by(kernel, *factors, addend), expected)


@pytest.mark.parametrize("kernel", int16.choice.usable)
def test_the_deepest_sum_of_the_largest_numbers(kernel):
    a = np.full((7, int16.DEEPEST), -255, np.float32)
    found = int16.choice.multiply_by(kernel, a, a.T * np.float32([1, -1, 1, 1, 1, 1, 1]))
    np.testing.assert_array_equal(found[:, :2], [[255**2 * 8192, -(255**2) * 8192]] * 7)


def test_a_deeper_sum_is_refused():
    a = np.zeros((1, int16.DEEPEST + 1), np.float32)
    with pytest.raises(ValueError, match="a depth of up to 8192, but got 8193"):
        int16.choice.multiply_by("plain", a, a.T)
