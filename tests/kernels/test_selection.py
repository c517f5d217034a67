import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from fluidc.runtime import selection


def top_k_twin(x, k):
    is_nan = np.isnan(x)
    indices = np.lexsort((-np.where(is_nan, 0, x), ~is_nan))[..., :k]
    return np.take_along_axis(x, indices, -1), indices


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "int64"])
@given(
    rows=st.integers(0, 7),
    columns=st.sampled_from([1, 2, 5, 63, 64, 65, 131, 700]),
    distinct=st.sampled_from([1, 3, 10_000]),
    data=st.data(),
)
def test_top_k_equals_its_twin(thread_count, dtype, rows, columns, distinct, data):
    rng = np.random.default_rng(columns + rows)
    x = rng.integers(-distinct, distinct, (columns, 2, rows)).astype(dtype).T
    if x.dtype.kind == "f":
        for special in data.draw(st.lists(st.sampled_from([np.nan, np.inf, -np.inf]), max_size=3)):
            x[rng.random(x.shape) < 0.02] = special
    k = data.draw(st.integers(1, min(columns, 8)) | st.just(columns))
    for result, expected in zip(selection.top_k(x, k), top_k_twin(x, k), strict=True):
        assert_array_equal(result, expected, strict=True)


@pytest.mark.parametrize(
    ("x", "k"), [(np.ones(3), 0), (np.ones(3), 4), (np.ones((2, 0)), 1), (np.ones(3, "int8"), 1)]
)
def test_top_k_refuses(x, k):
    with pytest.raises(ValueError, match=r"k must be|expected float32"):
        selection.top_k(x, k)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "int64", "bool"])
@pytest.mark.parametrize("columns", [1, 5, 131, 700])
def test_the_first_extreme(thread_count, dtype, columns):
    x = np.random.default_rng(columns).integers(-3, 3, (columns, 2, 5)).astype(dtype).T
    if x.dtype.kind == "f":
        x[0, 0, columns // 2 :], x[1, 0], x[2, 0, -1] = np.nan, -np.inf, np.inf
    if x.dtype.kind == "i":
        x[0, 0, -1], x[1, 0, -1] = np.iinfo(dtype).min, np.iinfo(dtype).max
    assert_array_equal(selection.first_extreme(x, True), x.argmax(-1, keepdims=True), strict=True)
    assert_array_equal(selection.first_extreme(x, False), x.argmin(-1, keepdims=True), strict=True)
