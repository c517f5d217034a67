"""Sharing between Python threads, and what a run leaves of the host's settings."""

import linecache
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import threadpoolctl
from serving import PATIENCE, Model, batch, linux_only, load_predictor, predict, run_alone, status

import fluidc as fluid
from fluidc._kernels import backend, cores, runtime, threads
from fluidc.graph_compiler.ops.algebra.axes import softmax
from fluidc.runtime.products import product as multiply

THREADS = 8
BATCHES = [batch(1 + seed % 7, 1 + seed % 11, seed) for seed in range(24)]


@pytest.fixture
def switch_interval():
    previous = sys.getswitchinterval()
    yield sys.setswitchinterval
    sys.setswitchinterval(previous)


@pytest.fixture(params=["packed", "blas"])
def product(request):
    previous = backend.selected()
    backend.select(None, request.param)
    yield request.param
    backend.select(*previous)


def all_at_once(work):
    """What `work` returns on each of eight threads that start together."""
    barrier = threading.Barrier(THREADS, timeout=PATIENCE)

    def start(_):
        barrier.wait()
        return work()

    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(start, range(THREADS)))


def assert_serial_results(infer, twin):
    """`infer` has never run, so the threads also race to compile its plan and pack its weights."""
    serial = [twin.infer(ids) for ids in BATCHES]
    for results in all_at_once(lambda: list(map(infer, BATCHES))):
        np.testing.assert_equal(results, serial)


def test_threads_share_an_executor(product, thread_count, switch_interval):
    switch_interval(1e-5)
    assert_serial_results(Model().infer, Model())


def test_threads_share_a_predictor(product, thread_count, switch_interval, tmp_path):
    predictor = load_predictor(Model().save(tmp_path))
    switch_interval(1e-5)
    assert_serial_results(lambda ids: predict(predictor, ids), Model())


def test_threads_train_one_program_in_their_own_scopes(thread_count, switch_interval):
    shared, alone = Model(), Model()
    scopes = [Model().scope for _ in range(THREADS)]

    def train():
        scope, run = scopes.pop(), shared.executor.run
        return [run(shared.training, {"ids": b}, [shared.loss], scope=scope)[0] for b in BATCHES]

    switch_interval(1e-5)
    np.testing.assert_equal(all_at_once(train), [list(map(alone.train, BATCHES))] * THREADS)


def lets_another_thread_run(kernel, call):
    """Whether this thread ever finds another one on the line that makes this compiled `call`."""
    stop, seen = threading.Event(), False

    def repeat():
        for _ in range(2000):
            if not stop.is_set():
                kernel()

    worker = threading.Thread(target=repeat)
    worker.start()
    while worker.is_alive() and not seen:
        frame = sys._current_frames().get(worker.ident)
        seen = frame is not None and call in linecache.getline(
            frame.f_code.co_filename, frame.f_lineno or 0
        )
        worker.join(1e-4)
    stop.set()
    worker.join()
    return seen


@pytest.mark.parametrize("name", ["product", "softmax", "model"])
def test_kernels_release_the_gil(name, switch_interval):
    x, model, ids = np.ones((900, 900), "float32"), Model(), batch(32, 50)
    kernels = {
        "product": (lambda: multiply(x, x), "launch_now("),
        "softmax": (lambda: softmax(x), "launch_now("),
        "model": (lambda: model.infer(ids), "traced.call("),
    }
    switch_interval(PATIENCE)
    assert lets_another_thread_run(*kernels[name])


@pytest.mark.parametrize("product", ["blas"], indirect=True)
def test_blas_has_one_thread_in_a_run_whichever_thread_set_its_limit(product):
    def counts():
        return {
            lib["num_threads"]
            for lib in threadpoolctl.threadpool_info()
            if lib["user_api"] == "blas"
        }

    with threadpoolctl.threadpool_limits({"blas": 3}), ThreadPoolExecutor(1) as pool:
        assert 1 in pool.submit(runtime.run_isolated, counts).result()
        assert counts() == {3}


def train_on_four_threads(limit=None):
    """Prints how many workers were started, and then the losses."""
    threads.set_smallest_part(1e-6)
    fluid.set_num_threads(4)
    before = status("Threads")
    with threadpoolctl.threadpool_limits(limit, "openmp"):
        model = Model()
        losses = [model.train(ids).item() for ids in BATCHES[:8]]
    print(status("Threads") - before, losses)


@pytest.fixture(scope="module")
def unlimited_losses():
    return run_alone(train_on_four_threads).split(maxsplit=1)[1]


@linux_only
@pytest.mark.parametrize(
    ("limit", "variables", "most"),
    [
        (1, {}, 1),
        (1, {"OMP_NUM_THREADS": "4"}, 1),
        (2, {}, 2),
        (None, {"OMP_THREAD_LIMIT": "1"}, 1),
        (None, {"OMP_THREAD_LIMIT": "2"}, 2),
        (None, {"OMP_MAX_ACTIVE_LEVELS": "0"}, 1),
        (None, {"OMP_NUM_THREADS": "1"}, 4),
    ],
)
def test_openmps_limits_cap_the_threads_and_change_no_bit(limit, variables, most, unlimited_losses):
    printed = run_alone(train_on_four_threads, limit, **{"OMP_NUM_THREADS": "", **variables})
    workers, losses = printed.split(maxsplit=1)
    assert 1 + int(workers) == min(most, len(cores.allowed_cpus()))
    assert losses == unlimited_losses


def test_the_hosts_thread_settings_are_as_it_left_them(product, thread_count):
    model = Model()
    with threadpoolctl.threadpool_limits({"blas": 3, "openmp": 5}):
        before = threadpoolctl.threadpool_info()
        model.train(batch())
        all_at_once(lambda: list(map(model.infer, BATCHES)))
        with pytest.raises(fluid.core.EnforceNotMet):
            model.infer(batch() + 1000)
        assert threadpoolctl.threadpool_info() == before
