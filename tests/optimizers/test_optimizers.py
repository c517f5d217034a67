"""What the parity cases leave open about optimizers, clips and schedules."""

import tracemalloc

import numpy as np
import pytest
from support import flags, tensor_named
from trained_table import parameters, start, step, table_loss, trained

import fluidc as fluid
from fluidc import clip, layers, optimizer
from fluidc.errors import EnforceNotMet
from fluidc.fluid_api.execution.executor import PLANS


def updates_run():
    """For each update node of the latest plan, how many parameters it steps."""
    *_, plan = PLANS.entries(fluid.default_main_program()).values()
    nodes = [node for graph in plan.graph.walk() for node in graph.nodes]
    return [len(node.inputs["Param"]) for node in nodes if "Param" in node.inputs]


@pytest.mark.parametrize("kind", [optimizer.SGD, optimizer.Adam, optimizer.RMSProp])
def test_grouping_updates_fires_and_keeps_values(kind):
    kind(0.1, grad_clip=clip.GradientClipByNorm(0.5)).minimize(table_loss())
    results = []
    for disabled, expected in (("", [3]), ("group_updates", [1, 1, 1])):
        with flags(disable_passes=disabled):
            start()
            for number in range(3):
                step(number)
        assert updates_run() == expected
        results.append(parameters())
    np.testing.assert_array_equal(*results)


def test_an_update_is_not_put_off_past_a_reader_of_its_result():
    sgd = optimizer.SGD(0.1)
    first, *rest = sgd.backward(table_loss())
    sgd.apply_gradients([first])
    seen = first[0] * 1.0
    sgd.apply_gradients(rest)
    start()
    np.testing.assert_array_equal(*step(0, seen, first[0]))
    assert updates_run() == [1, 2]


def test_two_updates_of_one_parameter_both_apply():
    def twice(loss):
        pairs = fluid.append_backward(loss)
        for _ in range(2):
            optimizer.SGD(0.1).apply_gradients(pairs)

    np.testing.assert_allclose(trained(twice), trained(optimizer.SGD(0.2).minimize), atol=1e-6)


@pytest.mark.parametrize(
    ("kind", "state"), [(optimizer.Adam, "w_moment2_0"), (optimizer.RMSProp, "w_mean_square_0")]
)
def test_a_failed_step_changes_no_parameter(kind, state):
    kind(0.1).minimize(table_loss())
    start()
    before = parameters()
    tensor_named(state).set(np.zeros(2, "float32"))
    with pytest.raises(EnforceNotMet, match=r"its state is float32\[2\]"):
        step()
    np.testing.assert_array_equal(parameters(), before)


@pytest.mark.parametrize(
    "make",
    [
        lambda: optimizer.SGD(0.1, grad_clip=clip.GradientClipByValue(0.01)),
        lambda: optimizer.Adagrad(0.1, grad_clip=clip.GradientClipByNorm(0.01)),
        lambda: optimizer.Adam(grad_clip=clip.GradientClipByGlobalNorm(0.01), lazy_mode=True),
        optimizer.Adam,
    ],
)
def test_a_sparse_step_allocates_nothing_as_tall_as_the_table(make):
    make().minimize(table_loss(height=1_000_000))
    start()
    step()
    tracemalloc.start()
    try:
        step(1)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 200_000


@pytest.mark.parametrize(
    ("edit", "stays_sparse"),
    [
        (lambda g: layers.tanh(g * 5), True),
        (lambda g: layers.clip(g, -0.01, 0.02), True),
        (lambda g: layers.clip_by_norm(g, 0.05), True),
        (lambda g: g / layers.sqrt(layers.reduce_sum(layers.square(g))), True),
        (lambda g: g + 0.5, False),
        (lambda g: g * g + g, False),
    ],
)
def test_layers_apply_to_a_sparse_gradient(edit, stays_sparse):
    def edited(chosen):
        return lambda loss: chosen.apply_gradients([(p, edit(g)) for p, g in chosen.backward(loss)])

    sparse, dense = (trained(edited(optimizer.SGD(0.1)), sparse) for sparse in (True, False))
    np.testing.assert_allclose(sparse, dense, atol=1e-6)
    # Only the first batch reads row 0, and lazy Adam moves it again only if the gradient is dense.
    once, later = (trained(edited(optimizer.Adam(lazy_mode=True)), steps=n)[:4] for n in (1, 3))
    assert np.array_equal(once, later) == stays_sparse


def test_minimize_in_a_branch_steps_only_when_it_is_taken():
    loss = table_loss()

    def branch():
        optimizer.Adam(0.1, grad_clip=clip.GradientClipByGlobalNorm(0.1)).minimize(loss)

    layers.cond(fluid.data("learn", [1], "bool"), branch)
    start()
    for number in range(4):
        step(number, learn=np.array([True]))
        step(number, learn=np.array([False]))
    plain = optimizer.Adam(0.1, grad_clip=clip.GradientClipByGlobalNorm(0.1))
    np.testing.assert_allclose(parameters(), trained(plain.minimize), atol=1e-6)


def test_a_nan_gradient_is_not_clipped_away():
    weight = layers.create_parameter([2], "float32")
    loss = layers.mean(weight * fluid.data("x", [2]))
    optimizer.SGD(0.1, grad_clip=clip.GradientClipByGlobalNorm(1)).minimize(loss)
    start()
    feed = {"x": np.array([1, np.nan], "float32")}
    assert np.isnan(fluid.Executor().run(feed=feed, fetch_list=[weight])[0]).all()


def test_a_test_clone_of_a_training_program_leaves_the_schedule_alone():
    loss = table_loss()
    optimizer.SGD(layers.exponential_decay(0.1, 1, 0.5)).minimize(loss)
    start()
    fluid.Executor().run(fluid.default_main_program().clone(True), {"ids": [1]}, [loss])
    assert np.array(tensor_named("@LR_DECAY_COUNTER@")) == -1


def test_two_schedules_of_one_kind_stay_apart():
    rates = [layers.piecewise_decay([1], [first, 0]) for first in (1, 2)]
    start()
    assert np.concatenate(fluid.Executor().run(fetch_list=rates)).tolist() == [1, 2]


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: optimizer.SGD("fast"), TypeError, "learning_rate"),
        (lambda: optimizer.SGD(0.1, grad_clip=5), TypeError, "grad_clip"),
        (lambda: optimizer.Adam(beta1=1), ValueError, "beta1"),
        (lambda: optimizer.Momentum(0.1, None), TypeError, "must be a number"),
        (lambda: optimizer.SGD(0.1).minimize(fluid.data("x", [-1, 1])), ValueError, "layers.mean"),
        (lambda: optimizer.SGD(1, regularization=1).minimize(table_loss()), TypeError, "L2Decay"),
        (lambda: clip.GradientClipByValue(-1), ValueError, "less than max"),
        (lambda: clip.ErrorClipByValue(1, 2), ValueError, "less than max"),
        (lambda: layers.exponential_decay(0.1, 0, 0.5), ValueError, "decay_steps"),
    ],
)
def test_bad_arguments_are_named(build, error, message):
    with pytest.raises(error, match=message):
        build()
