"""The compiled optimizer steps, against their equations in NumPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fluidc.graph_compiler.ops.optim import updates
from fluidc.graph_compiler.ops.values import SelectedRows
from fluidc.runtime import lines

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


def blend(old, new, keep):
    return keep * old + (1 - keep) * new


def adamax(p, m, u, g, rate, beta1, beta2, epsilon):
    m, u = blend(m, g, beta1), np.maximum(np.abs(g), beta2 * u + epsilon)
    return p - rate * m / u, m, u


def adadelta(p, squares, moves, g, rate, rho, epsilon):
    squares = blend(squares, g * g, rho)
    scaled = g / np.sqrt(squares + epsilon)
    moves = blend(moves, (moves + epsilon) * scaled * scaled, rho)
    return p - np.sqrt(moves + epsilon) * scaled, squares, moves


def decayed_adagrad(p, squares, g, rate, decay, epsilon):
    squares = blend(squares, g * g, decay)
    return p - rate * g / (np.sqrt(squares) + epsilon), squares


def rmsprop(p, move, squares, mean, g, rate, decay, epsilon, momentum):
    squares = blend(squares, g * g, decay)
    move = momentum * move + rate * g / np.sqrt(squares + epsilon)
    return p - move, move, squares, mean


def centered_rmsprop(p, move, squares, mean, g, rate, decay, epsilon, momentum):
    squares, mean = blend(squares, g * g, decay), blend(mean, g, decay)
    move = momentum * move + rate * g / np.sqrt(squares - mean * mean + epsilon)
    return p - move, move, squares, mean


def ftrl(p, old, linear, g, rate, l1, l2, power):
    squares = old + g * g
    inertia = squares**-power
    linear = linear + g - (inertia - old**-power) / rate * p
    shrunk = (l1 * np.sign(linear) - linear) / (inertia / rate + 2 * l2)
    return np.where(np.abs(linear) <= l1, 0, shrunk), squares, linear


def length(x):
    return np.sqrt(np.square(x).sum())


def lamb(p, m, v, g, rate, beta1, beta2, epsilon, weight_decay):
    m, v = blend(m, g, beta1), blend(v, g * g, beta2)
    move = m / (np.sqrt(v) + epsilon) + weight_decay * p
    if length(p) > 0 and length(move) > 0:
        rate *= length(p) / length(move)
    return p - rate * move, m, v


def lars_momentum(p, v, g, rate, mu, coefficient, weight_decay):
    if length(p) > 0 and length(g) > 0:
        rate *= coefficient * length(p) / (length(g) + weight_decay * length(p))
    v = mu * v + rate * (g + weight_decay * p)
    return p - v, v


# These move every row, whichever rows the gradient has.
EAGER_RULES = [
    (adamax, 3, (0.7, 0.9, 0.01)),
    (adadelta, 3, (0.8, 0.01)),
    (decayed_adagrad, 2, (0.8, 0.01)),
    (rmsprop, 4, (0.8, 0.01, 0.6)),
    (centered_rmsprop, 4, (0.8, 1.5, 0.6)),
    (ftrl, 3, (0.3, 0.2, -0.5)),
    (ftrl, 3, (0.3, 0.2, -0.7)),
    (lamb, 3, (0.7, 0.9, 0.01, 0.1)),
    (lars_momentum, 2, (0.8, 0.3, 0.1)),
]
# Empty, within a vector, with a tail, and of several blocks that end within a row.
AWKWARD_SHAPES = [(0, 3), (1, 1), (3, 0), (5, 7), (131, 67), (2, 4099), (64, 64), (9, 2)]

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


def step_eagerly(twin, states, gradients, rates, settings, powers=()):
    if twin in (lamb, lars_momentum):
        operator = getattr(updates, twin.__name__)
        with np.errstate(invalid="ignore", divide="ignore"):
            operator(
                *states, gradients, rates, **dict(zip(operator.attributes, settings, strict=True))
            )
    else:
        updates.update(twin.__name__, states, gradients, rates, settings, False, powers)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("is_sparse", [False, True])
def test_eager_updates_equal_their_equations(kernel_variant, dtype, is_sparse):
    rng = np.random.default_rng(0)
    for twin, count, settings in EAGER_RULES:
        states = tuple([rng.random(s).astype(dtype) for s in AWKWARD_SHAPES] for _ in range(count))
        gradients = [random_rows(rng, shape, dtype) for shape in AWKWARD_SHAPES]
        # A norm of zero leaves the rate as it is.
        states[0][-1].fill(0)
        gradients[-2].values.fill(0)
        dense = [gradient.to_dense() for gradient in gradients]
        rates = [0.5 + rng.random(1).astype("float32") for _ in dense]
        powers = ([np.array([0.25], dtype) for _ in dense],) if twin is adamax else ()
        correction = 1 / 0.75 if powers else 1
        expected = [
            twin(
                *(array.astype("float64") for array in arrays), rate.item() * correction, *settings
            )
            for rate, *arrays in zip(rates, *states, dense, strict=True)
        ]

        step_eagerly(twin, states, gradients if is_sparse else dense, rates, settings, powers)

        for wanted, *actual in zip(expected, *states, strict=True):
            for pair in zip(actual, wanted, strict=True):
                assert_close(*pair)
        for listed in powers:
            assert_close(np.concatenate(listed), 0.25 * settings[0])


@pytest.mark.parametrize(("twin", "count", "settings"), EAGER_RULES)
def test_a_refused_eager_update_changes_nothing(twin, count, settings):
    states = tuple([np.full((3, 2), 0.5), np.full((3, 2), 0.5)] for _ in range(count))
    gradients = [np.ones((3, 2)), SelectedRows(np.array([3]), np.ones((1, 2)), 3)]
    with pytest.raises(ValueError, match=r"id 3 .* outside"):
        step_eagerly(twin, states, gradients, [np.ones(1)] * 2, settings)
    assert (np.array(states) == 0.5).all()


@given(SHAPES, DTYPES, st.integers(0, 99))
def test_merged_rows_are_distinct_and_add_up(kernel_variant, shapes, dtype, seed):
    gradient = random_rows(np.random.default_rng(seed), shapes[0], dtype)
    rows, values, *_ = gradient.merged()
    np.testing.assert_array_equal(rows, np.unique(gradient.rows))
    assert_close(values, gradient.to_dense()[rows])


@given(st.lists(st.tuples(st.integers(0, 20000), DTYPES), max_size=4))
def test_norm_of_many_arrays(kernel_variant, layouts):
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=size).astype(dtype)[::-1] for size, dtype in layouts]
    expected = np.sqrt(sum(np.sum(np.square(array, dtype="float64")) for array in arrays))
    assert lines.norm(arrays).item() == pytest.approx(expected, rel=1e-6)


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
