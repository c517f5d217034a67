"""The table kernels against NumPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fluidc.runtime.tables import (
    add_up_rows,
    checked_ids,
    choose_rows,
    gather_rows,
    sum_rows,
    with_rows,
)

problems = given(
    height=st.sampled_from([1, 2, 17, 700]),
    row=st.sampled_from([(), (0,), (1,), (3,), (2, 5), (129,), (600,)]),
    ids_shape=st.sampled_from([(0,), (1,), (50,), (7, 9)]),
    dtype=st.sampled_from(["float32", "float64", "float16", "int32"]),
    padding=st.sampled_from([-1, 0]),
    seed=st.integers(0, 99),
)


def strided(rng, shape, dtype):
    return rng.uniform(-9, 9, (*shape, 2)).astype(dtype)[..., 0]


@problems
def test_gather_rows(thread_count, height, row, ids_shape, dtype, padding, seed):
    rng = np.random.default_rng(seed)
    table, ids = strided(rng, (height, *row), dtype), rng.integers(height, size=ids_shape)[::-1]
    expected = table[ids]
    expected[ids == padding] = 0
    np.testing.assert_array_equal(gather_rows(table, ids, padding), expected, strict=True)


@problems
def test_sum_rows_adds_in_order(thread_count, height, row, ids_shape, dtype, padding, seed):
    rng = np.random.default_rng(seed)
    values, ids = strided(rng, ids_shape + row, dtype), rng.integers(height, size=ids_shape)
    expected = np.zeros((height, *row), dtype)
    np.add.at(expected, ids[ids != padding], values[ids != padding])
    summed = add_up_rows(checked_ids(ids.astype("int32"), height, padding), values, height)
    np.testing.assert_array_equal(summed, expected, strict=True)


@pytest.mark.parametrize("bad", [-1, 3, 2**40])
def test_an_id_outside_the_table_is_named(bad):
    ids, message = np.array([[0, 1], [bad, 2]]), rf"id {bad} at position \[1, 0\].*\[0, 3\)"
    with pytest.raises(ValueError, match=message):
        gather_rows(np.ones((3, 2)), ids)
    with pytest.raises(ValueError, match=message):
        sum_rows(ids, np.ones((2, 2, 5)), 3)


@pytest.mark.parametrize(
    ("flags", "chosen", "places"),
    [([0, 1, 0, 1], [1, 3, -1, -1], [-1, 0, -1, 1]), ([0, 0], [0, 1], [0, 1]), ([], [], [])],
)
def test_choosing_rows(flags, chosen, places):
    found = [part.tolist() for part in choose_rows(np.array(flags, bool))]
    assert found == [chosen, places, [sum(row >= 0 for row in chosen)]]


def test_ids_must_be_integers_and_match_the_rows():
    with pytest.raises(ValueError, match="integers"):
        gather_rows(np.ones((3, 2)), np.ones(2))
    with pytest.raises(ValueError, match="do not match"):
        sum_rows(np.arange(3), np.ones((2, 5)), 3)


@pytest.mark.parametrize("combine", ["", "add", "mul", "max", "min"])
@pytest.mark.parametrize("dtype", ["float32", "float64", "int16"])
@pytest.mark.parametrize("row", [(), (0,), (2, 19)])
def test_rows_are_put_in_turn(combine, dtype, row):
    rng = np.random.default_rng(0)
    table, rows = (rng.integers(-3, 4, (count, *row)).astype(dtype)[::-1] for count in (5, 9))
    ids, wanted = rng.integers(0, 4, 9), table.copy()
    functions = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}
    for position, new in zip(ids, rows, strict=True):
        wanted[position] = functions[combine](wanted[position], new) if combine else new
    np.testing.assert_array_equal(with_rows(table, ids, rows, combine), wanted)
