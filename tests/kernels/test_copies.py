"""Threaded copies against NumPy's."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fluidc.runtime import arrays, lines

SHAPES = st.lists(st.sampled_from([0, 1, 2, 7, 33]), min_size=1, max_size=4)
DTYPES = st.sampled_from(["float32", "float64", "int64", "bool", "float16"])


@given(shape=SHAPES, dtype=DTYPES, step=st.sampled_from([1, 2, -1]), seed=st.integers(0, 99))
def test_a_copy_between_any_two_layouts(thread_count, shape, dtype, step, seed, monkeypatch):
    monkeypatch.setattr(arrays, "THREADED_SIZE", 0)
    rng = np.random.default_rng(seed)
    source = rng.integers(0, 9, shape).astype(dtype).transpose(rng.permutation(len(shape)))
    source = source[..., ::step]
    np.testing.assert_array_equal(arrays.contiguous(source), source, strict=True)
    room = np.ones([size + 2 for size in source.shape], dtype)
    expected, inside = room.copy(), (slice(1, -1),) * room.ndim
    expected[inside] = source
    arrays.copy_into(room[inside], source)
    np.testing.assert_array_equal(room, expected)


def test_zeros(thread_count):
    np.ones((701, 301))
    zeros = arrays.zeros((701, 301), np.dtype("float64"))
    np.testing.assert_array_equal(zeros, np.zeros((701, 301)), strict=True)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_concatenate(thread_count, axis):
    x = np.random.default_rng(0).random((40, 40, 40))
    parts = [x, x.transpose(2, 0, 1), x.take([], axis), x.take([3], axis)]
    np.testing.assert_array_equal(arrays.concatenate(parts, axis), np.concatenate(parts, axis))


@pytest.mark.parametrize("kind", ["sum", "max", "min"])
@pytest.mark.parametrize("shape", [(1, 1031, 37), (1, 40001, 1), (5, 9, 17), (300, 7, 1)])
def test_reductions_over_the_middle_axis(kernel_variant, kind, shape):
    x = np.random.default_rng(0).random(shape)
    if x.size > shape[1]:
        x[0, -2, 0] = np.nan
    np.testing.assert_allclose(lines.reduce_middle(kind, x), getattr(x, kind)(1), rtol=1e-12)
