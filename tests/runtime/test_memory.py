"""Resident memory, each time in a new process. FLUIDC_SOAK=1 runs the long versions."""

import contextlib
import gc
import resource

import numpy as np
import pytest
from serving import IS_SOAK, Model, batch, linux_only, load_predictor, predict, run_alone, status

import fluidc as fluid
from fluidc._kernels import threads

pytestmark = linux_only

CALLS, RELOADS = (100_000, 500) if IS_SOAK else (3000, 60)


def megabytes(field="VmRSS"):
    return status(field) / 1024


def assert_levels_off(step, count, slack):
    """After the first quarter, memory gets no higher than in it."""
    sizes = []
    for index in range(count):
        step()
        if index % max(count // 200, 1) == 0:
            sizes.append(megabytes())
    peaks = [round(quarter.max(), 1) for quarter in np.array_split(np.array(sizes), 4)]
    print("MB in each quarter of", count, "calls:", *peaks)
    assert max(peaks) < peaks[0] + slack, peaks


def call_with_random_shapes():
    model, rng = Model(), np.random.default_rng(0)

    def call():
        run = model.train if rng.random() < 0.1 else model.infer
        run(batch(*rng.integers(1, [33, 65])))

    assert_levels_off(call, CALLS, slack=8)


def reload(folder):
    Model(256).save(folder)

    def load_both_ways():
        predict(load_predictor(folder), batch())
        with fluid.scope_guard(fluid.Scope()):
            program, _, targets = fluid.io.load_inference_model(folder, fluid.Executor())
            fluid.Executor().run(program, {"ids": batch()}, targets)

    assert_levels_off(load_both_ways, RELOADS, slack=8)


def serve_one_huge_request():
    model = Model()
    for _ in range(5):
        model.infer(batch())
    before = megabytes()
    gc.disable()
    model.infer(batch(2000, 500))
    print(f"MB before, during and after: {before:.0f} {megabytes('VmHWM'):.0f} {megabytes():.0f}")
    assert megabytes("VmHWM") > before + 200
    assert megabytes() < before + 40


def infer_then_train():
    model, ids = Model(128), batch(200, 500)
    layer = ids.size * 128 * 4 / 2**20
    before = megabytes()
    model.infer(ids)
    inference = (megabytes("VmHWM") - before) / layer
    model.train(ids)
    training = (megabytes("VmHWM") - before) / layer
    # At most the embeddings and the states; the three gates would each take as much again.
    assert inference < 3 < training, (inference, training)


@contextlib.contextmanager
def address_space(most_megabytes):
    previous = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (int(most_megabytes * 2**20), previous[1]))
    yield
    resource.setrlimit(resource.RLIMIT_AS, previous)


def run_out_of_memory():
    fluid.set_num_threads(2)
    model, twin, huge = Model(), Model(), batch(2000, 1000)
    assert model.train(batch()) == twin.train(batch())
    size = megabytes("VmSize")
    # Each limit stops the run at another allocation.
    for spare in (20, 60, 150, 300, 450):
        with address_space(size + spare):
            for run in (model.infer, model.train):
                with pytest.raises(MemoryError):
                    run(huge)
            assert model.train(batch()) == twin.train(batch())
            assert np.array_equal(model.infer(batch()), twin.infer(batch()))


def run_without_room_for_thread_stacks(count, spare):
    fluid.set_num_threads(1)
    model = Model()
    expected = model.infer(batch())
    threads.set_smallest_part(1e-6)
    fluid.set_num_threads(count)
    with address_space(megabytes("VmSize") + spare):
        result = model.infer(batch())
    np.testing.assert_allclose(result, expected, rtol=1e-5)


def test_memory_levels_off_over_random_shapes():
    print(run_alone(call_with_random_shapes))


def test_memory_levels_off_over_reloads(tmp_path):
    print(run_alone(reload, str(tmp_path)))


def test_memory_comes_back_after_a_huge_request():
    print(run_alone(serve_one_huge_request))


def test_inference_keeps_nothing_for_backward():
    run_alone(infer_then_train)


def test_a_failed_allocation_leaves_the_executor_and_the_parameters_sound():
    run_alone(run_out_of_memory, FLUIDC_GEMM="packed")


@pytest.mark.parametrize(("count", "spare"), [(2, 2), (200, 40)])
def test_threads_that_cannot_start_do_not_end_the_process(count, spare):
    run_alone(run_without_room_for_thread_stacks, count, spare, FLUIDC_GEMM="packed")


def test_an_impossible_size_is_a_memory_error():
    ones = fluid.layers.fill_constant([2**28, 2**28], "float32", 1.0)
    with pytest.raises(MemoryError):
        fluid.Executor().run(fetch_list=[ones])
