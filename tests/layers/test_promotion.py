"""Integers and bools beside floats, and rows beside their labels."""

import operator

import numpy as np
import pytest
from support import Given, check_gradients

import fluidc as fluid
from fluidc import layers

REAL = np.float32([0.5, 1.75, 2.5])
OPERATORS = {
    name: getattr(operator, name)
    for name in ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lt", "ge", "eq", "ne"]
}
LAYERS = {
    "elementwise_add": np.add,
    "elementwise_mul": np.multiply,
    "elementwise_div": np.divide,
    "elementwise_max": np.maximum,
    "elementwise_pow": np.power,
    "less_than": np.less,
    "equal": np.equal,
    "logical_and": np.logical_and,
    "square_error_cost": lambda x, y: (x - y) ** 2,
    "matmul": np.matmul,
}
PAIRS = {name: (f, f) for name, f in OPERATORS.items()}
PAIRS |= {name: (getattr(layers, name), f) for name, f in LAYERS.items()}


@pytest.mark.parametrize("dtype", ["int64", "uint8", "bool"])
@pytest.mark.parametrize("name", PAIRS)
def test_mixed_operands_compute_in_floats_in_either_order(name, dtype):
    (ours, numpys), given = PAIRS[name], Given()
    whole = np.array([1, 2, 2], dtype)
    x, y = given.values(whole, dtype), given.values(REAL, "float32")
    wanted = numpys(whole.astype("float32"), REAL), numpys(REAL, whole.astype("float32"))
    for got, expected in zip(given.run(ours(x, y), ours(y, x)), wanted, strict=True):
        assert got.dtype == expected.dtype
        np.testing.assert_allclose(got, expected, rtol=1e-6)


WITH_NUMBERS = {
    "fraction": (lambda n: n * 0.5, [0, 1.5, 100]),
    "whole float": (lambda n: n / 2.0, [0, 1.5, 100]),
    "python 2": (lambda n: n * 1.0 / 2, [0, 1.5, 100]),
    "reflected": (lambda n: 0.5 - n, [0.5, -2.5, -199.5]),
    "bools": (lambda n: 1 - (n > 0), [1, 0, 0]),
    "bools added": (lambda n: (n > 0) + (n > 2), [0, 2, 2]),
    "share": (lambda n: (n > 0).sum() / 4, [0.5]),
    "share of a sum": (lambda n: (n > 0).sum() / (n >= 0).sum(), [2 / 3]),
    "out of range": (lambda n: n.astype("uint8") * 1000, [0, 3000, 200000]),
    "compared out of range": (lambda n: n.astype("uint8") < 300, [True] * 3),
    "narrow on the left": (lambda n: n.astype("uint8") * n, [0, 9, 40000]),
    "scale": (lambda n: layers.scale(n, 0.5), [0, 1.5, 100]),
    "clip": (lambda n: layers.clip(n, 0.5, 3.5), [0.5, 3, 3.5]),
    "clamp": (lambda n: layers.clamp(n, min=0.5), [0.5, 3, 200]),
    "mean": (lambda n: layers.mean(n > 0), [2 / 3]),
    "reduce_mean": (layers.reduce_mean, [203 / 3]),
    "sums": (lambda n: layers.sums([n, n * 0.5]), [0, 4.5, 300]),
    "where": (lambda n: layers.where(n > 0, n, 0.5), [0.5, 3, 200]),
}


@pytest.mark.parametrize("name", WITH_NUMBERS)
def test_no_fraction_or_high_bit_is_cut_off(name):
    (build, expected), given = WITH_NUMBERS[name], Given()
    (got,) = given.run(build(given.values([0, 3, 200])))
    np.testing.assert_allclose(got, expected, rtol=1e-6)


def test_integers_among_themselves_stay_integers():
    given = Given()
    n = given.values([7, 8])
    for got in given.run(n * 2, n / 2, 9 - n, layers.scale(n, 2.0), layers.clip(n, 0, 7)):
        assert got.dtype == np.int64
    with pytest.raises(TypeError, match="make it a float"):
        layers.increment(n[0], 0.5)


def test_branches_cannot_mix_integers_and_floats():
    n = fluid.data("n", [1], "int64")
    with pytest.raises(TypeError, match="returns int64 where another returns float32; cast"):
        layers.cond(n > 0, lambda: n, lambda: n * 0.5)


def test_a_gradient_passes_a_mask_on_the_left():
    given = Given()
    cost = given.floats(3)
    check_gradients(given, (given.values([1, 0, 2]) > 0) * cost)


def test_the_alias_still_multiplies_by_a_mask_of_bools(paddles_quirks):
    given = Given()
    (got,) = given.run((given.values([1, 0, 2]) > 0) * given.values(REAL, "float32"))
    assert got.tolist() == [0.5, 0, 2.5]


def run(result, **feed):
    return fluid.Executor().run(feed=feed, fetch_list=[result])[0]


@pytest.mark.parametrize(
    ("guess", "label"),
    [([-1, 1], [-1]), ([-1], [-1, 1]), ([4, 1], [4]), ([-1, 1], [4]), ([-1, -1, 1], [-1, -1])],
    ids=str,
)
def test_a_squared_error_pairs_its_rows(guess, label):
    def counting(shape):
        shape = [4 if size < 0 else size for size in shape]
        return np.arange(np.prod(shape), dtype="float32").reshape(shape)

    loss = layers.mse_loss(fluid.data("p", guess), fluid.data("y", label))
    assert run(loss, p=counting(guess) + 2, y=counting(label)).item() == 4


def test_a_squared_error_pairs_its_rows_whatever_layers_data_is_fed():
    loss, y = layers.mse_loss(layers.data("p", [1]), layers.data("y", [1])), np.float32([1, 5, 9])
    assert run(loss, p=y[:, None] + 2, y=y).item() == run(loss, p=y + 2, y=y[:, None]).item() == 4


def test_a_squared_error_still_takes_one_label_for_all_rows():
    loss = layers.mse_loss(fluid.data("p", [-1, 2]), fluid.data("y", [2]))
    assert run(loss, p=np.float32([[1, 5], [1, 5]]), y=np.float32([1, 5])).item() == 0


CROSSINGS = {
    "operator": (operator.sub, [4, 1], [4]),
    "layer": (layers.elementwise_mul, [-1, 1], [-1]),
    "comparison": (layers.equal, [-1], [-1, 1]),
    "distance": (layers.dist, [-1, 1], [-1]),
    "logic": (layers.logical_and, [-1, 1], [-1]),
    "a row of labels": (layers.mse_loss, [4, 1], [1, 4]),
}


@pytest.mark.parametrize("name", CROSSINGS)
def test_what_would_cross_rows_is_refused(name):
    combine, left, right = CROSSINGS[name]
    with pytest.raises(ValueError, match=r"(?s)'p' is.*'y' is.*layers.reshape.*test_promotion"):
        combine(fluid.data("p", left), fluid.data("y", right))


def test_the_alias_crosses_rows_as_paddle_does(paddles_quirks):
    table = layers.elementwise_mul(fluid.data("p", [-1, 1]), fluid.data("y", [-1]))
    assert table.shape == (-1, -1)


def test_deliberate_broadcasts_are_built():
    column, flat = fluid.data("column", [-1, 1]), fluid.data("flat", [-1])
    steps = layers.range(0, fluid.data("count", [1]), 1, "float32")
    four = layers.assign(np.arange(4, dtype="float32"))
    assert (column - flat).shape == layers.elementwise_mul(column, flat, axis=0).shape == (-1, 1)
    assert (column * four).shape == (-1, 4)
    assert (four < fluid.data("lengths", [4, 1])).shape == (4, 4)
    assert layers.elementwise_mul(column, flat, axis=1).shape == (-1, -1)
    assert layers.elementwise_mul(column, layers.exp(steps * -0.5)).shape == (-1, -1)
    assert layers.elementwise_sub(layers.unsqueeze(flat, [1]), flat).shape == (-1, -1)
    assert layers.elementwise_add(column, layers.create_parameter([4], "float32")).shape == (-1, 4)
    assert layers.less_than(steps, column).shape == (-1, -1)


def test_a_flat_feed_is_refused_only_where_it_would_cross_rows():
    cost, weight = layers.data("cost", [1]), layers.data("weight", [1])
    weighted, flat = layers.elementwise_mul(cost, layers.sqrt(weight)), np.float32([1, 4, 9])
    assert run(weighted, cost=flat[:1, None], weight=flat[:1]).tolist() == [[1]]
    assert run(weighted, cost=flat, weight=flat).tolist() == [1, 8, 27]
    assert run(cost * weight, cost=flat[:, None], weight=flat).shape == (3, 1)
    with pytest.raises(ValueError, match=r"(?s)elementwise_mul.*cross.*'weight'.*test_promotion"):
        run(weighted, cost=flat[:, None], weight=flat)


@pytest.mark.parametrize("build", [lambda x: x / 2, lambda x: layers.mean(x + 1)])
def test_integers_fed_for_floats_are_refused_only_where_they_would_be_cut_off(build):
    x, whole = layers.data("x", [2]), np.array([[1, 2]])
    spoilt = build(x)
    assert run(x * 2, x=whole).tolist() == [[2, 4]]
    with pytest.raises(ValueError, match=r"cut off the fraction, since feed 'x' is int64"):
        run(spoilt, x=whole)


def test_labels_that_are_declared_as_floats_may_be_fed_as_integers():
    hits = layers.equal(fluid.data("guess", [-1, 1], "int64"), layers.data("label", [1]))
    assert run(hits, guess=np.array([[1], [2]]), label=np.array([[1], [3]])).tolist() == [[1], [0]]
