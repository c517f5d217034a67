"""Seeded runs repeat from the startup program on, and nothing else rewinds them."""

import pickle

import numpy as np
import pytest

import fluidc as fluid
from fluidc import layers


def noisy_model():
    fluid.default_main_program().random_seed = 1
    layers.create_global_var([64], 0.0, "float32", persistable=True, name="state")
    return layers.dropout(layers.ones([64], "float32"), 0.5)


def state_in(program):
    return program.global_block().create_var("state", shape=[64], persistable=True)


def by_a_layer(reset):
    with fluid.program_guard(reset):
        layers.fill_constant([64], "float32", 0.0, out=state_in(reset))


def by_an_initializer(reset):
    fluid.initializer.Constant(0.0)(state_in(reset), reset.global_block())


def by_a_startup_program_of_its_own(reset):
    with fluid.program_guard(fluid.Program(), reset):
        layers.create_global_var([64], 0.0, "float32", persistable=True, name="state")


def by_setting_a_parameter(reset):
    with fluid.program_guard(reset, fluid.Program()):
        layers.assign(np.ones(2, "float32"), layers.create_parameter([2], "float32"))


def by_drawing_noise(reset):
    with fluid.program_guard(reset, fluid.Program()):
        layers.assign(layers.uniform_random([64]), state_in(reset))


@pytest.mark.parametrize(
    "build",
    [
        by_a_layer,
        by_an_initializer,
        by_a_startup_program_of_its_own,
        by_setting_a_parameter,
        by_drawing_noise,
    ],
)
def test_a_program_that_sets_state_does_not_rewind_dropout(build):
    dropped, reset, exe = noisy_model(), fluid.Program(), fluid.Executor()
    build(reset)

    def masks():
        exe.run(fluid.default_startup_program())
        for _ in range(5):
            exe.run(reset)
            yield exe.run(fetch_list=[dropped])[0].tobytes()

    first = list(masks())
    assert len(set(first)) == 5
    assert list(masks()) == first


def test_a_seeded_program_that_stores_noise_draws_anew():
    program, exe, draws = fluid.Program(), fluid.Executor(), set()
    program.random_seed = 1
    by_drawing_noise(program)
    for _ in range(3):
        exe.run(program)
        draws.add(np.array(fluid.global_scope().find_var("state").get_tensor()).tobytes())
    assert len(draws) == 3


def seeded_startup(name=None):
    main, startup = fluid.Program(), fluid.Program()
    with fluid.program_guard(main, startup):
        layers.fc(layers.fc(fluid.data("x", [-1, 4]), 4, name=name), 4)
    startup.random_seed = 1
    return startup, [p.name for p in main.all_parameters() if len(p.shape) == 2]


def first_weights(startup, names):
    fluid.Executor().run(startup)
    return [np.array(fluid.global_scope().find_var(name).get_tensor()) for name in names]


def test_one_seed_gives_a_model_the_same_weights_under_any_names():
    first = first_weights(*seeded_startup())
    assert not np.array_equal(*first)
    np.testing.assert_array_equal(first_weights(*seeded_startup()), first)
    np.testing.assert_array_equal(first_weights(*seeded_startup("named")), first)
    with fluid.unique_name.guard("teacher_"):
        np.testing.assert_array_equal(first_weights(*seeded_startup()), first)


def test_a_startup_program_stays_one_when_fetched_from_copied_or_stored():
    startup, names = seeded_startup()
    first = first_weights(startup, names)
    np.testing.assert_array_equal(fluid.Executor().run(startup, fetch_list=names), first)
    older = pickle.loads(pickle.dumps(startup))
    del older.is_startup
    parsed = fluid.Program.parse_from_string(startup.serialize_to_string())
    parsed.random_seed = 1
    for program in (startup.clone(), older, parsed):
        fluid.global_scope().random_step = 5
        np.testing.assert_array_equal(first_weights(program, names), first)
        assert fluid.global_scope().random_step == 0
