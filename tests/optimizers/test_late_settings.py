"""What trains: freezing and clipping, before `minimize` and after it."""

import numpy as np
import pytest
from support import fresh_state, tensor_named

import fluidc as fluid
from fluidc import layers
from fluidc.clip import GradientClipByGlobalNorm, GradientClipByValue, set_gradient_clip
from fluidc.optimizer import SGD, Adam, AdamW, LookaheadOptimizer
from fluidc.regularizer import L2Decay


def one(name, **options):
    attr = fluid.ParamAttr(name, fluid.initializer.Constant(1.0), **options)
    return layers.create_parameter([1], "float32", attr=attr)


def values(*names):
    return [np.array(tensor_named(name)).item() for name in names]


def started():
    exe = fluid.Executor()
    exe.run(fluid.default_startup_program())
    return exe


FREEZES = {
    "trainable": lambda w, hidden: setattr(w, "trainable", False),
    "requires_grad": lambda w, hidden: setattr(w, "requires_grad", False),
    "stop_gradient": lambda w, hidden: setattr(w, "stop_gradient", True),
    "a result's stop_gradient": lambda w, hidden: setattr(hidden, "stop_gradient", True),
    "a result's requires_grad": lambda w, hidden: setattr(hidden, "requires_grad", False),
}
OPTIMIZERS = {
    "clipped": lambda: SGD(0.1, regularization=L2Decay(1), grad_clip=GradientClipByGlobalNorm(1)),
    "AdamW": lambda: AdamW(0.1, weight_decay=0.5),
    "Lookahead": lambda: LookaheadOptimizer(Adam(0.1), k=2),
}


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("freeze", FREEZES)
def test_freezing_late_is_as_freezing_early(freeze, optimizer):
    def trained(is_late):
        with fresh_state():
            w, other = one("w"), one("other")
            hidden = w * other * 30.0
            loss = hidden + other * 2.0
            if not is_late:
                FREEZES[freeze](w, hidden)
            OPTIMIZERS[optimizer]().minimize(loss)
            FREEZES[freeze](w, hidden)
            exe = started()
            for _ in range(3):
                exe.run()
            return values("w", "other")

    assert trained(is_late=True) == trained(is_late=False)
    assert trained(is_late=True)[0] == 1 != trained(is_late=True)[1]


@pytest.mark.parametrize("places", [1, 2])
def test_a_parameter_can_be_frozen_and_thawed_between_steps(places):
    w = one("w")
    loss = layers.mean(fluid.data("x", [-1, 1]) * (w + one("other")))
    SGD(0.25).minimize(loss)
    program = fluid.CompiledProgram(fluid.default_main_program())
    program.with_data_parallel(loss.name, places=fluid.cpu_places(places))
    exe, seen = started(), []
    for w.trainable in (True, False, True):
        exe.run(program, {"x": np.ones((2, 1), "float32")})
        seen += values("w")
    assert seen == [0.75, 0.75, 0.5] and values("other") == [0.25]


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_trainer_follows_late_settings(accumulate):
    w, x = one("w"), fluid.data("x", [-1, 1])
    trainer = fluid.Trainer(layers.mean(x * (w + one("b"))), SGD(1), [x], accumulate=accumulate)
    w.trainable = False
    set_gradient_clip(GradientClipByValue(0.25))
    trainer.fit(lambda: [[([9],)]] * accumulate, 1, verbose=False)
    assert values("w", "b") == [1, 0.75]


def test_settings_between_two_optimizers_are_for_the_second():
    critic, actor = one("critic"), one("actor")
    actor.trainable = False
    SGD(0.25).minimize(critic * actor)
    critic.trainable, actor.trainable = False, True
    SGD(0.5).minimize(actor * 1.0)
    started().run()
    assert values("critic", "actor") == [0.75, 0.5]


def test_stopping_the_loss_or_a_score_late_does_not_end_the_training():
    loss = one("w") * 1.0
    score = loss * 2.0
    SGD(0.25).minimize(loss)
    loss.stop_gradient = score.stop_gradient = True
    started().run()
    assert values("w") == [0.75]


LATE = [
    ("w", "regularizer", L2Decay(1.0)),
    ("w", "optimize_attr", {"learning_rate": 0.0}),
    ("frozen", "trainable", True),
]


@pytest.mark.parametrize(("name", "field", "value"), LATE)
def test_what_would_take_a_new_optimizer_is_refused_by_the_run(name, field, value):
    loss = one("w") + one("frozen", trainable=False)
    SGD(0.25).minimize(loss)
    setattr(fluid.default_main_program().global_block().var(name), field, value)
    exe = started()
    exe.run(fluid.default_main_program().clone(for_test=True), fetch_list=[loss])
    with pytest.raises(ValueError, match=rf"'{name}' was .* after minimize \(at {__file__}"):
        exe.run()


def test_under_the_alias_late_settings_do_nothing(paddles_quirks):
    w, frozen = one("w"), one("frozen", trainable=False)
    SGD(0.25).minimize(w + frozen)
    w.trainable, frozen.trainable = False, True
    set_gradient_clip(GradientClipByValue(0.1))
    started().run()
    assert values("w", "frozen") == [0.75, 1]


@pytest.mark.parametrize("listed", [None, ["b"]])
def test_clipping_late_is_as_clipping_early(listed):
    def trained(is_late):
        with fresh_state():
            loss = one("a") * 3.0 + one("b", regularizer=L2Decay(0.5)) * 4.0
            steps = [lambda: set_gradient_clip(GradientClipByGlobalNorm(1), listed)]
            steps.insert(int(not is_late), lambda: SGD(1).minimize(loss))
            for step in steps:
                step()
            started().run()
            return values("a", "b")

    assert trained(True) == trained(False) == pytest.approx([-2, -0.5] if listed else [0.4, -0.3])


def test_a_late_clip_cannot_replace_an_earlier_one():
    SGD(1, grad_clip=GradientClipByValue(0.5)).minimize(one("w") * 1.0)
    set_gradient_clip(GradientClipByValue(0.1))
    with pytest.raises(ValueError, match="gradient_clip_attr of 'w' was changed after minimize"):
        started().run()


def test_a_name_alone_leaves_a_parameter_frozen():
    frozen = one("w", trainable=False)
    layers.create_parameter([1], "float32", attr="w")
    assert not frozen.trainable and not frozen.requires_grad


def test_a_rate_that_is_a_variable_is_a_setting_like_any_other():
    rate = layers.fill_constant([1], "float32", 0.5)
    w = layers.create_parameter([1], "float32", attr=fluid.ParamAttr("w", learning_rate=rate))
    SGD(0.25).minimize(w * 1.0)
    w.optimize_attr = {"learning_rate": 1.0}
    w.optimize_attr = {"learning_rate": rate}
    exe = started()
    (before,) = values("w")
    exe.run()
    assert values("w") == pytest.approx([before - 0.5])


def test_a_result_cannot_be_frozen_by_trainable():
    with pytest.raises(AttributeError, match="stop_gradient"):
        layers.fc(fluid.data("x", [-1, 2]), 2).trainable = False


@pytest.mark.parametrize("is_stopped", [False, True])
def test_a_gradient_passes_the_state_of_a_while_unless_it_is_stopped(is_stopped):
    w, state, i = one("w"), layers.ones([1], "float32"), layers.zeros([1], "int64")
    if is_stopped:
        state.stop_gradient = True
    running = i < 2
    with layers.While(running).block():
        layers.assign(state * w, state)
        layers.assign(layers.increment(i) < 2, running)
    SGD(0.25).minimize(state + w)
    started().run()
    assert values("w") == [0.75 if is_stopped else 0.25]


@pytest.mark.parametrize(
    "select", [lambda x: layers.topk(x, 1)[0], lambda x: layers.argsort(x)[0], layers.diag_embed]
)
def test_a_gradient_passes_a_selection(select):
    SGD(0.25).minimize(layers.mean(select(one("w"))))
    started().run()
    assert values("w") == [0.75]


@pytest.mark.parametrize("is_variable", [False, True])
def test_adamw_decays_by_the_rate_of_each_step_and_parameter(is_variable):
    loss = (one("w") + one("slow", learning_rate=0.5)) * 0.0
    decay = layers.fill_constant([1], "float32", 0.5) if is_variable else 0.5
    AdamW(layers.piecewise_decay([1], [0.5, 0.25]), weight_decay=decay).minimize(loss)
    exe = started()
    exe.run(), exe.run()
    assert values("w", "slow") == [0.75 * 0.875, 0.875 * 0.9375]
