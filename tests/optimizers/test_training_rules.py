"""Where a step differs from Paddle's on purpose, or warns. parity/ has what is the same."""

import numpy as np
import pytest

import fluidc as fluid
from fluidc import layers


def started():
    exe = fluid.Executor()
    exe.run(fluid.default_startup_program())
    return exe


def ones(name, shape=(1,), **options):
    attr = fluid.ParamAttr(name, fluid.initializer.Constant(1.0), **options)
    return layers.create_parameter(shape, "float32", attr=attr)


def counted_by_hand():
    return 0.1 / layers.cast(layers.autoincreased_step_counter("steps"), "float32")


@pytest.mark.parametrize(
    ("schedule", "is_cloned_first"),
    [
        (lambda: layers.exponential_decay(0.1, 1, 0.5), True),
        (lambda: layers.exponential_decay(0.1, 1, 0.5), False),
        (lambda: layers.piecewise_decay([1, 2], [0.1, 0.05, 0.0]), True),
        (lambda: layers.linear_lr_warmup(layers.noam_decay(4, 2), 2, 0.1, 0.0), True),
        (counted_by_hand, False),
    ],
)
def test_a_test_clone_does_not_advance_a_schedule(schedule, is_cloned_first):
    loss, rate, main = layers.mean(ones("w")), schedule(), fluid.default_main_program()
    before = main.clone(for_test=True)
    fluid.optimizer.SGD(rate).minimize(loss)
    test = before if is_cloned_first else main.clone(for_test=True)

    def rates(evaluations):
        exe = started()
        for _ in range(3):
            for _ in range(evaluations):
                exe.run(test, fetch_list=[loss])
            yield exe.run(fetch_list=[rate])[0].item()

    assert list(rates(2)) == list(rates(0))
    assert len(set(rates(0))) > 1


def test_a_test_clone_gives_the_rate_of_the_latest_step_or_else_of_step_zero():
    rate = layers.linear_lr_warmup(layers.inverse_time_decay(0.1, 1, 1.0), 2, 0.2, 0.4)
    test, exe = fluid.default_main_program().clone(for_test=True), started()
    assert exe.run(test, fetch_list=[rate])[0] == pytest.approx(0.2)
    for expected in (0.2, 0.3):
        exe.run()
        assert exe.run(test, fetch_list=[rate])[0] == pytest.approx(expected)


def test_a_test_clone_still_advances_other_counters():
    steps = layers.autoincreased_step_counter()
    test, exe = fluid.default_main_program().clone(for_test=True), started()
    assert [exe.run(test, fetch_list=[steps])[0].item() for _ in range(2)] == [1, 2]


@pytest.mark.parametrize("places", [1, 2])
def test_a_fetched_optimizer_runs_alone_with_its_clip_and_decay(places):
    a, b, x = ones("a"), ones("b"), fluid.data("x", [-1, 1])
    clip, decay = fluid.clip.GradientClipByValue(1.0), fluid.regularizer.L2Decay(1.0)
    loss, other = layers.mean(x * a), layers.mean(fluid.data("unfed", [-1, 1]) * b)
    step = fluid.optimizer.SGD(0.1, grad_clip=clip, regularization=decay).minimize(loss)
    fluid.optimizer.SGD(0.1).minimize(other)
    program = fluid.CompiledProgram(fluid.default_main_program())
    program.with_data_parallel(loss.name, places=fluid.cpu_places(places))
    started().run(program, {"x": np.full((2, 1), 5, "float32")}, [step])
    values = [np.array(fluid.global_scope().find_var(name).get_tensor()).item() for name in "ab"]
    assert values == pytest.approx([0.8, 1.0])


@pytest.mark.parametrize("kind", ["reshape", "batch_norm", "batch_norm of a feed"])
def test_in_place_layers_have_the_gradients_of_plain_ones(kind):
    def gradients(in_place):
        with fluid.program_guard(fluid.Program(), fluid.Program()):
            fluid.default_startup_program().random_seed = 1
            x = fluid.data("x", [-1, 2])
            hidden = x if kind.endswith("feed") else layers.fc(x, 4, act="tanh")
            early = layers.mean(layers.fc(hidden, 3))
            if kind == "reshape":
                hidden = layers.reshape(hidden, [-1, 2, 2], inplace=in_place)
            else:
                hidden = layers.batch_norm(hidden, in_place=in_place)
            pairs = fluid.append_backward(early + layers.mean(layers.exp(hidden)))
            feed = {"x": np.array([[1, 0], [2, 1], [-1, 3]], "float32")}
            return np.concatenate(started().run(None, feed, [g for _, g in pairs]), axis=None)

    np.testing.assert_allclose(gradients(True), gradients(False), atol=1e-6)


def test_a_cell_can_reshape_its_arguments_in_place():
    class Cell(layers.RNNCell):
        def call(self, x, state):
            layers.reshape(x, [-1, 2, 2], inplace=True)
            layers.reshape(state, [-1, 1, 2], inplace=True)
            new = layers.reduce_sum(x, 1) + layers.reduce_sum(state, 1)
            return new, new

    x = layers.ones([3, 5, 4], "float32")
    _, state = layers.rnn(Cell(), x, layers.zeros([3, 2], "float32"))
    np.testing.assert_array_equal(started().run(fetch_list=[state])[0], np.full((3, 2), 10))


@pytest.mark.parametrize("make", [lambda: ones("w", [2, 2]), lambda: fluid.data("x", [2, 2])])
def test_reshape_warns_when_it_cannot_work_in_place(make):
    x = make()
    with pytest.warns(UserWarning, match="leaves .* as it is"):
        flat = layers.reshape(x, [4], inplace=True)
    assert (x.shape, flat.shape) == ((2, 2), (4,))
