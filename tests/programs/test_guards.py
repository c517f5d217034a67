"""A guard holds for its own thread or task, and for threads that the main thread starts in it."""

import asyncio
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fluidc as fluid
from fluidc import layers
from fluidc.fluid_api.execution.scope import private_scope_guard
from fluidc.fluid_api.programs import name_scopes, unique_name

NUMBERS = itertools.count()
# For each guard: what to give it, the guard, and what shows that it holds.
GUARDS = {
    "scope": (fluid.Scope, fluid.scope_guard, fluid.global_scope),
    "main": (fluid.Program, fluid.program_guard, fluid.default_main_program),
    "startup": (
        fluid.Program,
        lambda program: fluid.program_guard(fluid.Program(), program),
        fluid.default_startup_program,
    ),
    "names": (unique_name.UniqueNameGenerator, unique_name.guard, unique_name.current_generator),
    "name scope": (
        lambda: f"/part{next(NUMBERS)}/",
        lambda path: fluid.name_scope(path.strip("/")),
        name_scopes.current_path,
    ),
}
each_guard = pytest.mark.parametrize(("make", "guard", "seen"), GUARDS.values(), ids=GUARDS)


def on_new_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


@pytest.fixture
def older():
    """Calls a function on a thread that is running already."""
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        yield lambda function: pool.submit(function).result()


@each_guard
def test_threads_keep_their_own_guards(make, guard, seen):
    before, values, meeting = seen(), [make(), make()], threading.Barrier(3, timeout=20)

    def inside(value):
        with guard(value):
            meeting.wait()
            found = seen()
            meeting.wait()
        return found, seen()

    with ThreadPoolExecutor(2) as pool:
        results = pool.map(inside, values)
        meeting.wait()
        outside = [seen(), on_new_thread(seen)]
        meeting.wait()
        assert list(results) == [(value, before) for value in values]
    assert outside == [before, before]


@each_guard
def test_only_threads_that_start_inside_the_main_threads_guard_follow_it(make, guard, seen, older):
    before = seen()
    with guard(value := make()):
        assert [on_new_thread(seen), older(seen)] == [value, before]


def test_under_the_alias_older_threads_follow_it_too(older, paddles_quirks):
    with fluid.scope_guard(scope := fluid.Scope()):
        assert older(fluid.global_scope) is scope


@each_guard
def test_tasks_keep_their_own_guards(make, guard, seen):
    before, values = seen(), [make(), make()]

    async def inside(value):
        with guard(value):
            await asyncio.sleep(0)
            return seen(), await asyncio.to_thread(seen)

    async def outside():
        return seen(), on_new_thread(seen)

    async def together():
        return await asyncio.gather(*map(inside, values), outside())

    assert asyncio.run(together()) == [(value, value) for value in (*values, before)]


def test_a_generator_may_leave_its_guard_on_another_thread():
    def reader():
        with fluid.scope_guard(fluid.Scope()):
            yield

    before, batches = fluid.global_scope(), reader()
    next(batches)
    on_new_thread(batches.close)
    assert fluid.global_scope() is before


def test_a_switch_ends_with_the_guard_around_it():
    before = fluid.default_main_program()
    with fluid.program_guard(first := fluid.Program()):
        assert fluid.framework.switch_main_program(second := fluid.Program()) is first
        assert fluid.default_main_program() is on_new_thread(fluid.default_main_program) is second
    assert fluid.default_main_program() is before


def weighted():
    """A function that runs a program whose result is its weight, and one that sets the weight."""
    out, main = layers.create_parameter([1], "float32", "w") * 1, fluid.default_main_program()

    def set_weight(value):
        fluid.global_scope().var("w").get_tensor().set(np.float32([value]))

    return lambda: fluid.Executor().run(main, {}, [out])[0].item(), set_weight


def test_a_thread_of_a_pool_finds_the_weights_or_says_that_it_cannot_tell(older):
    run, set_weight = weighted()
    with fluid.scope_guard(fluid.Scope()):
        set_weight(1)
        assert older(run) == 1
        startup = fluid.default_startup_program()
        with pytest.raises(RuntimeError, match="Enter a scope_guard in this thread"):
            older(lambda: fluid.Executor().run(startup))
    set_weight(2)
    with fluid.scope_guard(fluid.Scope()):
        assert older(run) == 2
        set_weight(3)
        with pytest.raises(RuntimeError, match="unclear which are meant"):
            older(run)


def test_a_private_guard_leaves_other_threads_alone(older):
    run, set_weight = weighted()
    set_weight(1)
    with private_scope_guard(fluid.Scope()):
        set_weight(2)
        assert [run(), older(run), on_new_thread(run)] == [2, 1, 1]


def test_a_workers_helper_finds_the_workers_weights():
    run, set_weight = weighted()

    def work():
        with fluid.scope_guard(fluid.Scope()):
            set_weight(4)
            return on_new_thread(run)

    assert on_new_thread(work) == 4


def test_a_guard_with_a_text_builds_but_does_not_run():
    before = fluid.global_scope()
    with fluid.scope_guard("a label"):
        layers.fc(fluid.data("x", [-1, 3]), 2)
        with pytest.raises(TypeError, match=r"'a label'.*fluid\.Scope\(\)"):
            fluid.Executor().run(fluid.default_startup_program())
    assert fluid.global_scope() is before
    with pytest.raises(TypeError, match="must be a Scope"), fluid.scope_guard(None):
        pass
