"""The kernels that choose and look up, against plain NumPy."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from kernel_calls import row_kernel
from numpy.testing import assert_array_equal

from fluidc.runtime.keys import uniform

DTYPES = st.sampled_from(["float32", "float64"])
WIDTHS = st.sampled_from([1, 2, 3, 7, 8, 17, 63, 64, 65, 130, 259])
GENERATORS = st.integers(0, 999).map(np.random.default_rng)


def with_ties(rng, shape, dtype):
    x = rng.integers(-9, 9, shape).astype(dtype)
    x[rng.random(shape) < rng.choice([0, 0.01])] = rng.choice([np.nan, np.inf, -np.inf])
    return x


def applied(name, inputs, scalars=(), width=1):
    out = np.full((*inputs[-1].shape[:2], width), 99, inputs[0].dtype)
    row_kernel(name, (out, *inputs), scalars)
    return out


@given(WIDTHS, DTYPES, GENERATORS)
def test_first_best(kernel_variant, cols, dtype, rng):
    x = with_ties(rng, (3, 2, cols), dtype)
    assert_array_equal(applied("first_best", [x], (1,)), x.argmax(2, keepdims=True))
    assert_array_equal(applied("first_best", [x], (-1,)), x.argmin(2, keepdims=True))


@given(st.integers(1, 5), DTYPES, GENERATORS)
def test_outside(kernel_variant, cols, dtype, rng):
    x, before = with_ties(rng, (9, 1, cols), dtype), (rng.random((9, 1, 1)) < 0.2).astype(dtype)
    expected = ~((x >= -8) & (x < 7)).all(2, keepdims=True) | (before != 0)
    assert_array_equal(applied("outside", [x, before], (-8, 7)), expected)


@given(WIDTHS, DTYPES, GENERATORS)
def test_take(kernel_variant, cols, dtype, rng):
    table, ids = with_ties(rng, (5, cols), dtype), rng.integers(-2, 8, (4, 3, 1))
    expected = np.where((ids >= 0) & (ids < 5) & (ids != 2), table[ids[..., 0] % 5], 0)
    assert_array_equal(
        applied("take", [table[None, :1], ids.astype(dtype)], (5, 2), cols), expected
    )


@given(WIDTHS, DTYPES, GENERATORS)
def test_take_codes(kernel_variant, cols, dtype, rng):
    codes, ids = rng.integers(-128, 128, (8, cols), np.int8), rng.integers(-2, 11, (4, 3, 1))
    expected = np.where((ids >= 0) & (ids < 8) & (ids != 2), codes[ids[..., 0] % 8], 0)
    inputs = [codes.ravel().view(dtype)[None, None, :cols], ids.astype(dtype)]
    assert_array_equal(applied("take_codes", inputs, (8, 2), cols), expected)


@given(WIDTHS, DTYPES, GENERATORS)
def test_sample(kernel_variant, cols, dtype, rng):
    x, drawn = rng.dirichlet(np.ones(cols), (4, 3)).astype(dtype), rng.random((4, 3, 1))
    expected = (x[..., :-1].cumsum(2, np.float64) <= drawn).sum(2, keepdims=True)
    assert_array_equal(applied("sample", [x, drawn.view(dtype)[..., :1]]), expected)


@given(st.integers(1, 6), WIDTHS, DTYPES, GENERATORS)
def test_choose_beams(kernel_variant, beams, words, dtype, rng):
    steps, end = with_ties(rng, (3, beams, words), dtype), rng.integers(words)
    totals = rng.choice([0, -1, -2, -1e9], (3, beams, 1)).astype(dtype)
    finished = rng.random((3, beams, 1)) < 0.4
    results = [np.empty((3, beams, 1), dtype) for _ in range(3)]
    row_kernel("choose_beams", (*results, steps, totals, finished.astype(dtype)), (end, -1e9))
    ended = np.where(np.arange(words) == end, 0, -1e9).astype(dtype)
    scores = (totals + np.where(finished, ended, steps)).reshape(3, -1)
    best = np.lexsort([-np.where(np.isnan(scores), 0, scores), ~np.isnan(scores)])[:, :beams]
    expected = np.take_along_axis(scores, best, 1), best % words, best // words
    assert_array_equal(np.array(results)[..., 0], expected)


@given(st.lists(st.integers(0, 2**64 - 1), max_size=4), st.integers(0, 9))
def test_draws_are_those_of_numpy(keys, count):
    found = uniform(np.array(keys, np.uint64), count, 0, 1)
    for row, key in zip(found, keys, strict=True):
        assert_array_equal(row, np.random.Generator(np.random.PCG64(key)).random(count))
