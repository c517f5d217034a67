"""The compiled optimizer steps, against their equations in NumPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fluidc._kernels import updates
from fluidc.ops.values import SelectedRows

DTYPES = st.sampled_from(["float32", "float64"])
SHAPES = st.lists(st.tuples(st.integers(0, 40), st.integers(0, 70)), min_size=1, max_size=4)


def sgd(p, g, rate):
    return (p - rate * g,)


def momentum(p, v, g, rate, mu, nesterov):
    v = mu * v + g
    return p - rate * (g + mu * v if nesterov else v), v


def adagrad(p, s, g, rate, epsilon):
    return p - rate * g / (np.sqrt(s + g * g) + epsilon), s + g * g


def adam(p, m, v, g, rate, beta1, beta2, epsilon):
    m, v = beta1 * m + (1 - beta1) * g, beta2 * v + (1 - beta2) * g * g
    return p - rate * m / (np.sqrt(v) + epsilon), m, v


RULES = [
    (sgd, 1, ()),
    (momentum, 2, (0.8, False)),
    (momentum, 2, (0.8, True)),
    (adagrad, 2, (0.01,)),
    (adam, 3, (0.7, 0.9, 0.01)),
]


def random_rows(rng, shape, dtype):
    rows = rng.integers(0, max(shape[0], 1), rng.integers(0, 50) if shape[0] else 0)
    return SelectedRows(rows, rng.normal(size=(len(rows), shape[1])).astype(dtype), shape[0])


def assert_close(actual, expected):
    tolerance = 1e-5 if actual.dtype == np.float32 else 1e-12
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


@given(st.sampled_from(RULES), SHAPES, DTYPES, st.booleans(), st.integers(0, 99))
def test_updates_equal_their_equations(kernel_variant, rule, shapes, dtype, lazy, seed):
    (twin, count, settings), rng = rule, np.random.default_rng(seed)
    states = tuple([rng.random(shape).astype(dtype) for shape in shapes] for _ in range(count))
    gradients = [
        random_rows(rng, shape, dtype) if seed + k & 1 else rng.random(shape[::-1]).astype(dtype).T
        for k, shape in enumerate(shapes)
    ]
    rates = [rng.random(1).astype("float32") for _ in shapes]
    betas = settings[:2] if twin is adam else ()
    powers = tuple([np.array([beta**3], dtype) for _ in shapes] for beta in betas)
    correction = np.sqrt(1 - betas[1] ** 3) / (1 - betas[0] ** 3) if betas else 1
    expected = []
    for gradient, rate, *old in zip(gradients, rates, *states, strict=True):
        is_sparse = isinstance(gradient, SelectedRows)
        dense = gradient.to_dense() if is_sparse else gradient
        new = twin(*old, dense, rate.item() * correction, *settings)
        moves = np.isin(np.arange(len(dense)), gradient.rows)[:, None] if is_sparse and lazy else 1
        expected.append([np.where(moves, n, o) for n, o in zip(new, old, strict=True)])

    updates.update(twin.__name__, states, gradients, rates, settings, lazy, powers)

    for wanted, *actual in zip(expected, *states, strict=True):
        for pair in zip(actual, wanted, strict=True):
            assert_close(*pair)
    for beta, listed in zip(betas, powers, strict=True):
        assert_close(np.concatenate(listed), beta**4)


@given(SHAPES, DTYPES, st.integers(0, 99))
def test_merged_rows_are_distinct_and_add_up(kernel_variant, shapes, dtype, seed):
    gradient = random_rows(np.random.default_rng(seed), shapes[0], dtype)
    rows, values = updates.merge_rows(*gradient)
    np.testing.assert_array_equal(rows, np.unique(gradient.rows))
    assert_close(values, gradient.to_dense()[rows])


@given(st.lists(st.tuples(st.integers(0, 20000), DTYPES), max_size=4))
def test_norm_of_many_arrays(kernel_variant, layouts):
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=size).astype(dtype)[::-1] for size, dtype in layouts]
    expected = np.sqrt(sum(np.sum(np.square(array, dtype="float64")) for array in arrays))
    assert updates.norm(arrays) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(
    ("spoiled", "value"),
    [
        ("gradient", np.ones((3, 3))),
        ("gradient", np.ones((3, 2), "float32")),
        ("gradient", SelectedRows(np.array([3]), np.ones((1, 2)), 3)),
        ("gradient", SelectedRows(np.array([-1]), np.ones((1, 2)), 3)),
        ("gradient", SelectedRows(np.array([0, 1]), np.ones((1, 2)), 3)),
        ("gradient", SelectedRows(np.array([0]), np.ones((1, 5)), 3)),
        ("moment", np.ones((2, 2))),
        ("moment", np.ones((2, 3)).T),
        ("rate", np.ones(2)),
        ("power", np.ones(0)),
    ],
)
def test_a_refused_update_changes_nothing(spoiled, value):
    def pair(kind, shape):
        return [np.full(shape, 0.5), value if kind == spoiled else np.full(shape, 0.5)]

    states = pair("parameter", (3, 2)), pair("moment", (3, 2)), pair("square", (3, 2))
    powers = pair("power", 1), pair("second power", 1)
    with pytest.raises(ValueError):
        updates.update("adam", states, pair("gradient", (3, 2)), pair("rate", 1), (), True, powers)
    assert all((listed[0] == 0.5).all() for listed in states + powers)
