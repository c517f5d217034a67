"""The kernels of `batch_norm`, against NumPy twins."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from fluidc.graph_compiler.ops import OPERATORS
from fluidc.runtime import channels


def in_any_layout(rng, shape, dtype):
    """Small integers, so that every result is exact."""
    order = rng.permutation(3)
    stored = rng.integers(-9, 10, np.take(shape, order)).astype(dtype)
    return stored.transpose(np.argsort(order))[:, :: rng.choice([1, 1, -1])]


@given(st.integers(0, 2**32), st.booleans())
def test_sums_and_maps(thread_count, seed, channels_last):
    rng = np.random.default_rng(seed)
    shape = rng.choice([0, 1, 2, 5]), rng.choice([1, 3, 8, 131]), rng.choice([1, 2, 7, 130])
    dtype = rng.choice(["f", "d"])
    x, d = in_any_layout(rng, shape, dtype), in_any_layout(rng, shape, dtype)
    centre, slope, shift, d_slope = rng.integers(-3, 4, (4, shape[2])).astype(dtype)
    for argument, weights in ((None, x - centre), (d, d)):
        expected = [terms.sum((0, 1), np.float64) for terms in (weights, weights * (x - centre))]
        assert_array_equal(channels.centred_sums(x, centre, argument), expected)
    expected = (x - centre) * slope + shift
    found = channels.affine(x, centre, slope, shift, channels_last)
    assert_array_equal(found, expected, strict=True)
    assert (found if channels_last else found.swapaxes(1, 2)).flags.c_contiguous
    found = channels.affine(x, centre, slope, shift, channels_last, d, d_slope)
    assert_array_equal(found, expected + d * d_slope, strict=True)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_a_large_mean_and_a_long_batch_cost_the_statistics_nothing(thread_count, layout):
    x = np.random.default_rng(0).normal(1000, 0.5, (5, 40_000, 2)).astype(np.float32)
    ones, fed = np.ones(2, np.float32), x if layout == "NHWC" else x.swapaxes(1, 2).copy()
    _, mean, variance, _ = OPERATORS["batch_norm"](
        fed, ones, ones, ones, ones, None, momentum=0.0, data_layout=layout
    )
    assert_allclose(mean, x.mean((0, 1), np.float64), rtol=1e-7)
    assert_allclose(variance, x.var((0, 1), np.float64), rtol=2e-7)


def test_sizes_are_checked():
    x, row = np.ones((2, 3, 4)), np.ones(4)
    with pytest.raises(ValueError, match="expected the shape"):
        channels.centred_sums(x, row[1:])
    with pytest.raises(ValueError, match="expected the shape"):
        channels.centred_sums(x, row, x[1:])
    with pytest.raises(ValueError, match="expected float64"):
        channels.affine(x, row, row.astype(np.float32), row, True)
    with pytest.raises(ValueError, match="together"):
        channels.affine(x, row, row, row, True, x)
