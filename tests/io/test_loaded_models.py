"""A loaded model keeps its weights, and takes nobody else's."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import fresh_state, tensor_named

import fluidc as fluid
from fluidc import layers
from fluidc.fluid_api.execution import loaded_models

FEED = {"x": np.ones((2, 1), "float32")}


def build(value, width=1):
    """A started model whose result is `value`. Every one calls its weight `w`."""
    attr = fluid.ParamAttr("w", fluid.initializer.Constant(value))
    out = layers.fc(fluid.data("x", [-1, 1]), width, param_attr=attr, bias_attr=False)
    fluid.Executor().run(fluid.default_startup_program())
    return out


def training(value):
    """The result of a program in which each run first adds 1 to the weight."""
    out = build(value)
    fluid.optimizer.SGD(1.0).minimize(-layers.mean(out))
    fluid.Executor().run(fluid.default_startup_program())
    return out


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for value, width in ((10, 1), (20, 1), (30, 2)):
        with fresh_state():
            fluid.io.save_inference_model(root / str(value), ["x"], [build(value, width)], None)
    return root


@pytest.fixture
def load(saved):
    return lambda value: fluid.io.load_inference_model(saved / str(value), None)[2][0]


def answer(out, program=None, **options):
    return fluid.Executor().run(program or out.block.program, FEED, [out], **options)[0].flat[0]


def in_scope():
    return np.array(tensor_named("w")).flat[0]


def test_each_model_gives_its_own_answers_and_the_scope_has_the_last(load):
    first = load(10)
    twin, copied = first.block.program.clone(), copy.deepcopy(first.block.program)
    others = [load(20), load(30), load(20)]
    assert list(map(answer, [first, *others])) == [10, 20, 30, 20] and in_scope() == 20
    spread = fluid.CompiledProgram(twin).with_data_parallel(places=fluid.cpu_places(2))
    for program in (twin, copied, spread, pickle.loads(pickle.dumps(twin))):
        assert answer(first.name, program) == 10
    assert answer(first, scope=fluid.global_scope().new_scope()) == 10


def test_models_in_children_of_one_scope_stay_apart(load):
    first = load(10)
    with fluid.scope_guard(fluid.global_scope().new_scope()):
        assert [answer(load(20)), answer(first)] == [20, 10]
    assert answer(first) == 10


def test_a_stream_keeps_its_model(load):
    out = load(10)
    with fluid.program_guard(out.block.program):
        total = fluid.data("total", [-1, 1])
        stream = fluid.Stream(out.block.program, new := total + out, {total: new})
    load(20)
    assert stream.step(FEED)[0].flat[0] == 10


@pytest.mark.parametrize("how", ["trained", "run", "set", "loaded", "other shape"])
def test_weights_that_are_in_use_stay(load, saved, how):
    out = training(1) if how == "trained" else build(2, 3 if how == "other shape" else 1)
    if how in ("trained", "run"):
        answer(out)
    elif how == "set":
        tensor_named("w").set(np.float32([[2]]))
    elif how == "loaded":
        fluid.io.load_params(None, saved / "20")
    assert answer(load(10)) == 10
    assert answer(out) == (20 if how == "loaded" else 2)


def test_a_model_takes_the_place_of_first_values_and_is_not_trained_along(load):
    out, handle = training(1), tensor_named("w")
    baseline = load(10)
    assert [answer(out), answer(out), np.array(handle).item()] == [10, 11, 12]
    assert [answer(baseline), answer(load(20)), in_scope()] == [10, 20, 12]


def test_a_built_program_can_try_one_model_after_another(load):
    out = build(1)
    assert [(load(value), answer(out))[1] for value in (10, 20, 30, 10)] == [10, 20, 20, 10]


def test_a_later_startup_or_load_leaves_a_model_alone(load, saved):
    first = load(10)
    out = build(1)
    assert [answer(first), in_scope()] == [10, 1]
    second = load(10)
    fluid.io.load_params(None, saved / "20")
    assert [answer(second), answer(out)] == [10, 20]


def test_a_trainer_that_starts_afresh_leaves_a_model_alone(load):
    teacher = load(10)
    with fluid.scope_guard(fluid.Scope()):
        out = build(1)
    x = out.block.var("x")
    fluid.Trainer(layers.mean(out), fluid.optimizer.SGD(0.1), [x], warm_start=False)
    assert [answer(teacher), answer(load(20)), in_scope()] == [10, 20, 1]


def test_a_snapshot_of_training_stays_what_it_was(tmp_path, saved):
    answer(out := training(1))
    fluid.io.save_inference_model(tmp_path, ["x"], [out], None)
    first, second = (fluid.io.load_inference_model(tmp_path, None)[2][0] for _ in range(2))
    fluid.io.load_persistables(None, saved / "20", second.block.program)
    assert [answer(out), answer(out), answer(first), answer(second)] == [2, 3, 2, 20]


def test_a_model_can_be_edited_through_the_scope_and_loaded_afresh(load):
    for value in (3, 4):
        out = load(10)
        assert in_scope() == 10
        tensor_named("w").set(np.float32([[value]]))
        assert answer(out) == value
    out.persistable = True
    answer(out)
    assert np.array(tensor_named(out.name)).flat[0] == 4


@pytest.mark.parametrize("is_displaced", [False, True])
def test_a_model_is_tuned_saved_and_loaded_in_its_own_weights(load, saved, tmp_path, is_displaced):
    out = load(10)
    program, other = out.block.program, load(20) if is_displaced else None
    with fluid.program_guard(tuning := program.clone()):
        layers.increment(tuning.global_block().var("w"), 5.0)
    answer(out.name, tuning)
    assert [answer(out), in_scope()] == [15, 20 if is_displaced else 15]
    fluid.io.save_inference_model(tmp_path / "model", ["x"], [out], None, program)
    fluid.io.save_vars(None, tmp_path / "vars", vars=[program.global_block().var("w")])
    fluid.save(program, tmp_path / "pickled")
    for name in ("model", "vars", "pickled"):
        assert fluid.load_program_state(tmp_path / name)["w"].item() == 15
    fluid.set_program_state(program, {"w": np.float32([[7]])})
    assert answer(out) == 7 and (other is None or answer(other) == 20)


def test_one_program_runs_on_the_scope_that_it_is_given(load):
    scopes = [fluid.Scope(), fluid.Scope()]
    for scope, value in zip(scopes, (10, 20), strict=True):
        with fluid.scope_guard(scope):
            out = load(value)
    assert [answer(out, scope=scope) for scope in scopes] == [10, 20]


def test_a_thread_without_a_guard_runs_a_model_where_it_was_loaded(load):
    served = load(10)
    with fluid.scope_guard(fluid.Scope()), ThreadPoolExecutor(1) as pool:
        newer = load(20)
        assert list(pool.map(answer, [served, newer])) == [10, 20]


def test_under_the_alias_built_programs_share_the_weights(load, paddles_quirks):
    answer(out := training(1))
    first = load(10)
    assert [answer(out), answer(first)] == [10, 11]
    assert [answer(load(20)), answer(first), answer(out)] == [20, 11, 20]


def test_models_that_were_dropped_do_not_pile_up(load, monkeypatch):
    monkeypatch.setattr(loaded_models, "_MOST_BYTES_UNCOLLECTED", 0)
    gc.disable()
    try:
        load(10)
        array = weakref.ref(tensor_named("w").array)
        load(20)
        assert array() is None
    finally:
        gc.enable()
