"""What the parity cases leave open about constants, arithmetic and random tensors."""

import numpy as np
import pytest
from gradient_samples.mathematics import SAMPLES
from numpy.testing import assert_allclose, assert_array_equal
from support import Given, check_gradients, fresh_state

import fluidc as fluid
from fluidc import layers
from fluidc.graph_compiler.ops import OPERATORS
from fluidc.graph_compiler.ops.math.elementwise import aligned_shapes
from fluidc.graph_compiler.ops.values import SelectedRows

SPARSE = SelectedRows(np.array([3, 1, 3]), np.array([[1.0, 2], [-3, 4], [5, -6]]), 5)
NEEDS_WIDE_FLOATS = {"addmm", "cast"}


@pytest.mark.parametrize(
    ("x", "y", "axis", "expected"),
    [
        ((2, 3, 4), (4,), -1, ((2, 3, 4), (1, 1, 4))),
        ((2, 3, 4), (3,), 1, ((2, 3, 4), (1, 3, 1))),
        ((2,), (2, 3), 0, ((2, 1), (2, 3))),
        ((2, 3), (3, 1), 1, ((2, 3), (1, 3))),
        ((-1, 3), (5,), 0, ((-1, 3), (5, 1))),
    ],
)
def test_axis_rule(x, y, axis, expected):
    assert aligned_shapes(x, y, axis) == expected


@pytest.mark.parametrize("axis", [0, 2, -2, 2**40])
def test_axis_that_does_not_fit(axis):
    with pytest.raises(ValueError, match="do not broadcast"):
        aligned_shapes((2, 3), (3,), axis)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_results_and_gradients_keep_the_dtype(dtype):
    for name in SAMPLES.keys() - NEEDS_WIDE_FLOATS:
        with fresh_state():
            given = Given(dtype)
            outputs = SAMPLES[name](given)
            outputs = outputs if isinstance(outputs, list) else [outputs]
            results = given.run(*outputs, *fluid.gradients(outputs, given.differentiable))
            assert {str(result.dtype) for result in results} == {dtype}, name


def test_an_empty_batch_goes_through():
    given = Given("float32")
    x, row = given.floats(0, 3), layers.create_parameter([3], "float32")
    hidden = layers.softmax(layers.tanh(x * row + row))
    total = layers.reduce_sum(layers.cumsum(hidden), 1)
    results = given.run(total, layers.topk(x, 2)[0], *fluid.gradients(total, [x, row]))
    assert [result.shape for result in results] == [(0,), (0, 2), (0, 3), (3,)]
    assert_array_equal(results[-1], 0)


def test_large_tensors_give_what_numpy_gives(thread_count):
    given = Given("float32")
    x, y = given.floats(300, 200), given.floats(300, 200)
    a, b, *results = given.run(x, y, x + y, x - y, x * y, layers.reduce_mean(x, 0))
    for result, expected in zip(results, [a + b, a - b, a * b, a.mean(0)], strict=True):
        assert_allclose(result, expected, atol=1e-6)


def test_a_long_sum_stays_accurate():
    (total,) = Given().run(layers.reduce_sum(layers.fill_constant([2_000_000], "float32", 0.1)))
    assert_allclose(total, 200_000, rtol=1e-6)


def test_large_integers_and_doubles_stay_exact():
    given, big = Given(), 2**62 + 1
    x, doubles = given.values([big]), np.array([0.1, 1e-300])
    results = given.run(x + 2, 1 - x, x - big, layers.fill_constant([1], "int64", big))
    assert [result.item() for result in results] == [big + 2, 1 - big, 0, big]
    assert_array_equal(given.run(layers.assign(doubles))[0], doubles)


def test_assign_lets_gradients_through_a_constant_only_once_its_flag_is_cleared():
    given = Given()
    x, total = given.floats(2), layers.zeros([2], "float64")
    assert total.stop_gradient
    layers.assign(x * 3, total)
    assert fluid.gradients(total, x) == [None]
    total.stop_gradient = False
    assert_array_equal(given.run(*fluid.gradients(total, x))[0], [3, 3])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: x / (x - 1), "divided by zero"),
        (lambda x: x // 0, "divided by zero"),
        (lambda x: x % 0, "divided by zero"),
        (lambda x: layers.sigmoid(x), "floating-point"),
        (lambda x: layers.reduce_sum(x > 1), "got bool"),
        (lambda x: layers.reduce_all(x), "expected bool"),
        (lambda x: layers.reduce_sum(x, 1), "no axis 1"),
        (lambda x: layers.increment(x), "one number"),
        (lambda x: layers.fill_constant(-x, "float32", 0), "negative size"),
        (lambda x: layers.fill_constant([1], "int8", 300), "cannot hold 300"),
        (lambda x: layers.range(0, 5, 0, "int64"), "steps of 0"),
        (lambda x: layers.topk(x, layers.reduce_sum(x))[0], "but is 3"),
        (lambda x: layers.clip(x, 1, 0), "below min"),
        (lambda x: layers.sum([x, layers.ones([1], "int64")]), "differ"),
    ],
)
def test_bad_input_is_explained(build, message):
    given = Given()
    with pytest.raises((ValueError, TypeError), match=message):
        given.run(build(given.values([1, 2])))


def test_sorting_keeps_ties_in_order():
    given = Given()
    x = given.values([1, 2, 1, 2])
    orders = given.run(layers.argsort(x)[1], layers.argsort(x, descending=True)[1])
    assert_array_equal(orders, [[0, 2, 1, 3], [1, 3, 0, 2]])


@pytest.mark.parametrize(
    "compute",
    [
        lambda x: OPERATORS["scale"](x, None, scale=2.0),
        lambda x: OPERATORS["sum"]([x, x]),
        lambda x: OPERATORS["clip"](x, min=-2.0, max=4.0),
        lambda x: OPERATORS["clip_by_norm"](x, max_norm=1.0),
        lambda x: OPERATORS["elementwise_mul"](x, np.array([3.0])),
        lambda x: OPERATORS["assign"](x),
    ],
)
def test_sparse_gradients_stay_sparse(compute):
    assert_allclose(compute(SPARSE).to_dense(), compute(SPARSE.to_dense()))


@pytest.mark.parametrize(
    "compute",
    [
        lambda x: OPERATORS["scale"](x, None, bias=1.0),
        lambda x: OPERATORS["sum"]([x, np.ones((5, 2))]),
        lambda x: OPERATORS["elementwise_add"](x, x),
        lambda x: OPERATORS["square"](x, False)[0],
        lambda x: OPERATORS["sigmoid"](x),
        lambda x: OPERATORS["reduce_max"](x, ())[0],
    ],
)
def test_other_operators_take_the_dense_form(compute):
    assert_array_equal(compute(SPARSE), compute(SPARSE.to_dense()))


def test_random_tensors_have_their_shapes_and_distributions():
    given = Given()
    x = given.floats(5000, 2)
    uniform, normal, integers, order = given.run(
        layers.uniform_random_batch_size_like(x, [-1, 3], min=1, max=3),
        layers.gaussian_random_batch_size_like(x, [3, -1], 0, 1, mean=2, std=0.5),
        layers.randint(-1, 2, layers.shape(x), dtype="int32"),
        layers.randperm(50),
    )
    assert (uniform.shape, normal.shape, integers.shape) == ((5000, 3), (3, 5000), (5000, 2))
    assert_allclose([uniform.min(), uniform.mean(), uniform.max()], [1, 2, 3], atol=0.05)
    assert_allclose([normal.mean(), normal.std()], [2, 0.5], atol=0.05)
    assert_array_equal(np.unique(integers), [-1, 0, 1])
    assert_array_equal(np.sort(order), np.arange(50))


def test_only_a_layer_with_its_own_seed_repeats():
    given, draws = Given(), [layers.uniform_random([8], seed=3), layers.randn([8])]
    first, second = given.run(*draws), given.run(*draws)
    assert_array_equal(first[0], second[0])
    assert not np.array_equal(first[1], second[1])


def test_sampling_id_follows_the_probabilities():
    given, probabilities = Given(), [0, 0.2, 0, 0.8, 0]
    (ids,) = given.run(layers.sampling_id(given.values([probabilities] * 4000, "float32"), seed=1))
    assert_allclose(np.bincount(ids, minlength=5) / 4000, probabilities, rtol=0.15)


def test_sign_of_an_array():
    signs = layers.sign(np.array([0.5, 0, -7], "float32"))
    assert fluid.Executor().run(fetch_list=[signs])[0].tolist() == [1, 0, -1]


def test_a_padding_id_past_the_table_reads_zeros():
    given = Given()
    ids = given.values([1, 7, 3])
    vectors = fluid.embedding(ids, [4, 3], padding_idx=7, dtype="float64")
    assert given.run(vectors)[0].any(1).tolist() == [True, False, True]
    check_gradients(given, vectors)


@pytest.mark.parametrize("value", [2**24 + 1, -(2**53) - 1])
def test_full_like_keeps_every_digit_of_an_integer(value):
    given = Given()
    full = layers.full_like(given.values([[1, 2]], "int64"), value)
    saved = fluid.Program.parse_from_string(full.block.program.desc.serialize_to_string())
    assert fluid.Executor().run(saved, given.feed, [full.name])[0].tolist() == [[value, value]]


def test_addmm_declares_the_shape_of_a_broadcast_product():
    out = layers.addmm(*(layers.ones([rows, 2], "float32") for rows in (3, 1, 2)))
    assert out.shape == Given().run(out)[0].shape == (3, 2)
