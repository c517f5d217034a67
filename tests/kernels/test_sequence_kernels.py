"""The row copies and the arithmetic within sequences, against plain NumPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fluidc.graph_compiler.ops.values import offsets_of
from fluidc.runtime import segments, sequences

pytestmark = pytest.mark.usefixtures("thread_count")


@st.composite
def batches(draw):
    """A strided matrix, its offsets, and a generator for more."""
    offsets = offsets_of(draw(st.lists(st.sampled_from([0, 1, 2, 5, 23]), max_size=6)))
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    x = rng.normal(size=(offsets[-1], 2 * draw(st.sampled_from([1, 3, 8, 17, 70]))))
    return x.astype(draw(st.sampled_from(["float32", "float64"])))[:, ::2], offsets, rng


def split(x, offsets):
    return np.split(x, offsets[1:])[:-1]


def windows(x, offsets, start, length):
    out = np.zeros((len(x), length, x.shape[1]), x.dtype)
    for rows in split(np.arange(len(x)), offsets):
        for t in rows:
            for k in range(length):
                if t + start + k in rows:
                    out[t, k] = x[t + start + k]
    return out


def assert_close(found, expected, dtype):
    assert found.dtype == dtype
    expected = np.reshape(expected, found.shape)
    np.testing.assert_allclose(found, expected, atol=1e-4 if dtype == "float32" else 1e-11)


@given(
    batches(),
    st.sampled_from(["bool", "int32", "float64"]),
    st.sampled_from([None, "zero", "one", "row"]),
)
def test_copy_runs(batch, dtype, kind):
    x, offsets, rng = batch
    x, lengths = (x * 9).astype(dtype), np.diff(offsets)
    steps = rng.integers(-1, 2, len(lengths))
    starts = np.where(steps < 0, offsets[1:] - 1, offsets[:-1])
    targets = offsets[:-1] + np.arange(len(lengths))
    expected = np.ones((len(x) + len(lengths), x.shape[1]), dtype)
    filler = {
        "zero": 0,
        "one": np.array([3], dtype),
        "row": np.arange(x.shape[1]).astype(dtype),
    }.get(kind)
    found = sequences.copy_runs(expected.copy(), targets, x, starts, lengths, steps, filler)
    if filler is not None:
        expected[:] = filler
    for target, start, length, step in zip(targets, starts, lengths, steps, strict=True):
        expected[target : target + length] = x[start + step * np.arange(length)]
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(
    ("target", "source", "length", "step"),
    [(3, 0, 2, 1), (-1, 0, 1, 1), (0, 3, 2, 1), (0, 0, 2, -1), (0, 0, -1, 1), (0, 0, 3, 2**62)],
)
def test_copy_runs_stays_inside_its_arrays(target, source, length, step):
    with pytest.raises(ValueError, match="reaches outside"):
        places, starts, lengths = np.array([[target], [source], [length]])
        sequences.copy_runs(np.zeros(4), places, np.ones(4), starts, lengths, step)


def test_runs_must_follow_one_another():
    with pytest.raises(ValueError, match="reaches outside"):
        sequences.copy_runs(np.zeros(4), np.array([1, 2]), np.ones(4), 0, np.array([2, 2]))


@pytest.mark.parametrize("width", [1, 3, 700])
def test_a_row_is_repeated_over_many_blocks(width):
    row, length = np.arange(1.0, width + 1)[None], np.array([1500])
    found = sequences.copy_runs(np.empty((3001, width)), 0, row, 0, length, 0, filler=-row[0])
    np.testing.assert_array_equal(found, np.repeat([row[0], -row[0]], [1500, 1501], 0))


@pytest.mark.parametrize("lengths", [[2, -1, 3], [4, 0], [1, 2], [3, 2], [2**62] * 4 + [4]])
def test_lengths_are_checked(lengths):
    assert sequences.offsets_of_lengths(np.array([1, 0, 3]), 4, 3).tolist() == [0, 1, 1, 4]
    assert sequences.offsets_of_lengths(np.array(lengths), 4, 3) is None


@pytest.mark.parametrize("offsets", [[], [1, 4], [0, 3], [0, 5, 4], [0, -1, 4]])
def test_offsets_are_checked(offsets):
    with pytest.raises(ValueError, match="rise from 0 to 4"):
        segments.pool(np.ones((4, 2)), np.array(offsets, np.int64))


@given(batches(), st.integers(-7, 7), st.integers(1, 5))
def test_unfold_and_its_transpose(batch, start, length):
    x, offsets, rng = batch
    expected = windows(x, offsets, start, length)
    np.testing.assert_array_equal(sequences.unfold(x, offsets, start, length), expected)
    d_windows = rng.normal(size=expected.shape).astype(x.dtype)
    taps = [windows(d_windows[:, k], offsets, -start - k, 1) for k in range(length)]
    assert_close(segments.fold(d_windows, offsets, start), sum(taps), x.dtype)


@given(batches())
def test_pools(batch):
    x, offsets, rng = batch
    x = x.round()  # For ties.
    assert_close(segments.pool(x, offsets), [s.sum(0) for s in split(x, offsets)], x.dtype)
    for kind, exponent in ("AVERAGE", 1), ("SQRT", 0.5):
        means = [
            s.sum(0) / len(s) ** exponent if len(s) else s.sum(0) + 7 for s in split(x, offsets)
        ]
        assert_close(segments.pool(x, offsets, kind, if_empty=7), means, x.dtype)
    tops = segments.pool(x, offsets, "MAX")
    assert_close(tops, [s.max(0) if len(s) else s.sum(0) for s in split(x, offsets)], x.dtype)
    d_tops, expected = rng.normal(size=tops.shape).astype(x.dtype), np.zeros_like(x)
    for rows, d_rows, d_top in zip(
        *(split(a, offsets) for a in (x, expected)), d_tops, strict=True
    ):
        if len(rows):
            d_rows[rows.argmax(0), np.arange(x.shape[1])] = d_top
    assert_close(segments.max_pool_grad(x, offsets, tops, d_tops), expected, x.dtype)


def test_max_pool_passes_on_nan():
    x = np.array([[1, np.nan, 0], [np.nan, 2, -np.inf], [3, 3, -1]], np.float32)
    found = segments.pool(x, offsets_of([3]), "MAX")
    np.testing.assert_array_equal(found, [[np.nan, np.nan, 0]])


@given(batches())
def test_softmax(batch):
    x, offsets, rng = batch
    x, d_y = x[:, 0] * 3 + 200, rng.normal(size=len(x)).astype(x.dtype)
    y, d_x = np.exp(x - 200.0), np.empty(len(x))
    for rows in split(np.arange(len(x)), offsets):
        y[rows] /= y[rows].sum()
        d_x[rows] = y[rows] * (d_y[rows] - y[rows] @ d_y[rows])
    assert_close(segments.softmax(x, offsets), y, x.dtype)
    assert_close(segments.softmax_grad(y, offsets, d_y), d_x, x.dtype)


@given(batches(), st.integers(1, 7))
def test_row_filters(batch, taps):
    x, offsets, rng = batch
    weights = rng.normal(size=(taps, x.shape[1])).astype(x.dtype)
    d_out = rng.normal(size=x.shape).astype(x.dtype)
    ahead, behind = windows(x, offsets, 0, taps), windows(x, offsets, 1 - taps, taps)[:, ::-1]
    assert_close(segments.filter_rows(x, offsets, weights), (ahead * weights).sum(1), x.dtype)
    assert_close(
        segments.filter_rows(x, offsets, weights, True), (behind * weights).sum(1), x.dtype
    )
    d_weights = segments.filter_weights_grad(x, offsets, d_out, taps)
    assert_close(d_weights, (ahead * d_out[:, None]).sum(0), x.dtype)
