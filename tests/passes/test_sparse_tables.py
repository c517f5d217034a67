"""A large table's gradient stays rows, and trains the table as the dense gradient does."""

import tracemalloc

import numpy as np
import pytest
from support import flags, tensor_named
from trained_table import start

import fluidc as fluid
from fluidc import clip, layers, optimizer, regularizer

OPTIMIZERS = {
    "sgd": lambda **more: optimizer.SGD(0.1, **more),
    "momentum": lambda **more: optimizer.Momentum(0.1, 0.9, **more),
    "lars": lambda **more: optimizer.LarsMomentum(0.1, 0.9, **more),
    "adagrad": lambda **more: optimizer.Adagrad(0.1, **more),
    "decayed_adagrad": lambda **more: optimizer.DecayedAdagrad(0.1, **more),
    "adam": lambda **more: optimizer.Adam(0.1, **more),
    "lazy_adam": lambda **more: optimizer.Adam(0.1, lazy_mode=True, **more),
    "adamax": lambda **more: optimizer.Adamax(0.1, **more),
    "adadelta": lambda **more: optimizer.Adadelta(0.1, **more),
    "rmsprop": lambda **more: optimizer.RMSProp(0.1, momentum=0.5, centered=True, **more),
    "lamb": lambda **more: optimizer.Lamb(0.1, **more),
    "ftrl": lambda **more: optimizer.Ftrl(0.1, **more),
}
CLIPS = {
    "none": None,
    "global norm": clip.GradientClipByGlobalNorm(0.01),
    "norm": clip.GradientClipByNorm(0.01),
    "value": clip.GradientClipByValue(0.01),
}


def three_reads(height=4100, dtype="float64"):
    words = [
        fluid.embedding(fluid.data(ids, [-1], "int64"), [height, 4], False, False, 2, "t", dtype)
        for ids in "abc"
    ]
    out = layers.fc(layers.concat(words, 1), 3, param_attr="w")
    return layers.mean(layers.square(out - 1))


def step(number, *fetches):
    """Ids repeat within a read and between reads, and rows come and go between batches."""
    feed = {ids: np.array([0, 1, 1, 4]) + 3 * number + k for k, ids in enumerate("abc")}
    return fluid.Executor().run(feed=feed, fetch_list=list(fetches))


def check_against_dense(stays_rows, *fetches):
    assert ("sparse=True" in fluid.Executor().explain(None, None, list(fetches))) == stays_rows
    results = []
    for disabled in ("", "sparsify_tables"):
        with flags(disable_passes=disabled):
            start()
            fetched = [value for number in range(3) for value in step(number, *fetches)]
        results.append([*fetched, np.array(tensor_named("t")), np.array(tensor_named("w"))])
    for actual, expected in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-10, atol=1e-13)


def peak_of_a_step():
    start()
    step(0)
    tracemalloc.start()
    try:
        step(1)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_takes_clipped_rows(name):
    OPTIMIZERS[name](grad_clip=CLIPS["global norm"]).minimize(three_reads())
    check_against_dense(True)


@pytest.mark.parametrize("name", CLIPS)
@pytest.mark.parametrize("decay", [None, regularizer.L2Decay(0.1)], ids=["plain", "decayed"])
def test_every_clip_takes_rows(name, decay):
    optimizer.Adagrad(0.1, grad_clip=CLIPS[name], regularization=decay).minimize(three_reads())
    check_against_dense(True)


@pytest.mark.parametrize(
    ("edit", "stays_rows"),
    [
        (lambda g: layers.clip(g * 3, -0.01, 0.02), True),
        (lambda g: layers.clip_by_norm(g, 0.01), True),
        (lambda g: layers.sums([g, layers.tanh(g * 5)]) + g, True),
        (lambda g: g / layers.sqrt(layers.reduce_sum(layers.square(g))), True),
        (lambda g: layers.clip(g, 0.01, 0.02), False),
        (lambda g: g * 3 + 0.5, False),
        (lambda g: g + layers.ones_like(g), False),
        (lambda g: g / layers.reduce_mean(layers.abs(g)), False),
    ],
)
def test_an_edited_gradient_stays_rows_if_zeros_stay_zero(edit, stays_rows):
    adam = optimizer.Adam(0.1, lazy_mode=True)
    adam.apply_gradients([(p, edit(g)) for p, g in adam.backward(three_reads())])
    check_against_dense(stays_rows)


def test_a_fetched_gradient_is_dense():
    optimizer.SGD(0.1, grad_clip=CLIPS["norm"]).minimize(three_reads())
    check_against_dense(False, "t@GRAD")


def test_a_table_that_is_also_read_whole_is_dense():
    loss = three_reads()
    table = fluid.default_main_program().global_block().var("t")
    optimizer.SGD(0.1).minimize(loss + layers.reduce_mean(layers.square(table)))
    check_against_dense(False)


def test_a_table_trained_in_a_branch_stays_rows():
    loss = three_reads()

    def branch():
        optimizer.Adagrad(0.1, grad_clip=CLIPS["global norm"]).minimize(loss)

    layers.cond(layers.fill_constant([1], "bool", True), branch)
    check_against_dense(True)


@pytest.mark.parametrize(
    ("name", "clipping"),
    [
        ("sgd", "none"),
        ("sgd", "value"),
        ("adagrad", "none"),
        ("adagrad", "global norm"),
        ("adam", "global norm"),
        ("lamb", "norm"),
    ],
)
def test_a_step_allocates_nothing_as_tall_as_the_table(name, clipping):
    OPTIMIZERS[name](grad_clip=CLIPS[clipping]).minimize(three_reads(1_000_000, "float32"))
    assert peak_of_a_step() < 100_000


@pytest.mark.parametrize("size", [1e-25, 1.0, 1e25])
def test_clip_by_norm_where_squares_do_not_fit_float32(size):
    out = layers.clip_by_norm(fluid.data("x", [2]), size)
    feed = {"x": np.float32([3 * size, 4 * size])}
    (clipped,) = fluid.Executor().run(feed=feed, fetch_list=[out])
    np.testing.assert_allclose(clipped, [0.6 * size, 0.8 * size], rtol=1e-6)
