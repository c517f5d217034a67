"""A child that is forked after a threaded run computes the same bits, and does not hang."""

import ctypes.util
import glob
import multiprocessing
import os
import signal
import threading

import numpy as np
import pytest
import threadpoolctl
from serving import PATIENCE, Model, batch, each_product, linux_only, run_alone, run_python, status

import fluidc as fluid
from fluidc._kernels import threads

pytestmark = linux_only
LIBOMP = glob.glob("/usr/lib/llvm-*/lib/libomp.so*")


def after_a_threaded_run():
    threads.set_smallest_part(1e-6)
    fluid.set_num_threads(2)
    model, before = Model(), status("Threads")
    expected = model.infer(batch())
    assert status("Threads") > before
    return model, expected


def in_a_child(check):
    child = os.fork()
    if child == 0:
        signal.alarm(PATIENCE // 5)
        try:
            os._exit(0 if check() else 1)
        finally:
            os._exit(2)
    return os.waitpid(child, 0)[1] == 0


def fork_twice():
    model, expected = after_a_threaded_run()

    def is_same():
        return np.array_equal(model.infer(batch()), expected)

    assert in_a_child(lambda: is_same() and in_a_child(is_same) and is_same())
    assert is_same()


def train_in_processes():
    model, _ = after_a_threaded_run()
    context = multiprocessing.get_context("fork")
    losses = context.Queue()

    def train():
        return [model.train(batch(seed=seed)).item() for seed in range(3)]

    for _ in range(2):
        context.Process(target=lambda: losses.put(train()), daemon=True).start()
    assert losses.get(timeout=PATIENCE // 5) == losses.get(timeout=PATIENCE // 5) == train()


def fork_during_runs(forks):
    model, expected = after_a_threaded_run()
    stop, results = threading.Event(), set()
    settings = threadpoolctl.threadpool_info()

    def serve():
        while not stop.is_set():
            results.add(model.infer(batch(64, 50)).tobytes())

    def is_sound():
        is_same = np.array_equal(model.infer(batch()), expected)
        return is_same and threadpoolctl.threadpool_info() == settings

    servers = [threading.Thread(target=serve, daemon=True) for _ in range(2)]
    for server in servers:
        server.start()
    for _ in range(forks):
        assert np.array_equal(model.infer(batch()), expected)
        assert in_a_child(is_sound)
    stop.set()
    for server in servers:
        server.join()
    assert len(results) == 1


@each_product
@pytest.mark.parametrize("job", [fork_twice, train_in_processes])
def test_a_child_gets_the_parents_results(job, product):
    run_alone(job, FLUIDC_GEMM=product)


# Another library in the parent, which shares libgomp with fluidc as PyTorch does.
NEIGHBOUR = """
import ctypes, os, signal

openmp = ctypes.CDLL("libgomp.so.1", ctypes.RTLD_GLOBAL)
region = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda data: None)
{before_fork}
openmp.GOMP_parallel(region, None, 2, 0)

def print_result():
    import zlib
    from serving import Model, batch, fluid
    fluid._kernels.threads.set_smallest_part(1e-6)
    fluid.set_num_threads(2)
    print(zlib.crc32(Model().infer(batch())), flush=True)

def in_a_child(*actions):
    if (child := os.fork()) == 0:
        signal.alarm(30)
        for action in actions:
            action()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0

def on_a_thread(action):
    from concurrent.futures import ThreadPoolExecutor
    ThreadPoolExecutor(1).submit(action).result()

in_a_child(print_result, lambda: in_a_child(print_result), lambda: on_a_thread(print_result))
in_a_child(lambda: on_a_thread(print_result), print_result)
print_result()
"""


@pytest.mark.skipif(not ctypes.util.find_library("gomp"), reason="needs the system's libgomp")
@pytest.mark.parametrize("before_fork", ["", "import fluidc"])
def test_a_child_works_when_only_another_library_used_openmp(before_fork):
    results = run_python(NEIGHBOUR.format(before_fork=before_fork)).split()
    assert results == [results[-1]] * 6


def test_a_child_that_is_first_to_load_openmp_has_workers():
    run_python("""
        import os
        if (child := os.fork()) == 0:
            import test_fork
            test_fork.after_a_threaded_run()
        else:
            assert os.waitpid(child, 0)[1] == 0
    """)


@each_product
def test_forking_while_other_threads_run(product):
    run_alone(fork_during_runs, 25, FLUIDC_GEMM=product)


def children_start_threads():
    fluid.set_num_threads(2)
    threads.set_oversubscribed(True)
    model = Model(256)

    def has_workers():
        before = status("Threads")
        model.infer(batch(64))
        return status("Threads") > before

    assert [in_a_child(has_workers) for _ in range(3)] == [True] * 3


@pytest.mark.skipif(not LIBOMP, reason="needs LLVM's libomp")
def test_every_child_has_workers_where_libomp_stands_in_for_libgomp():
    run_alone(children_start_threads, LD_PRELOAD=LIBOMP[0], KMP_INIT_AT_FORK="")


@pytest.mark.skipif(not LIBOMP, reason="needs LLVM's libomp")
def test_a_child_works_where_libomp_is_told_to_ignore_forks():
    run_alone(fork_twice, LD_PRELOAD=LIBOMP[0], KMP_INIT_AT_FORK="FALSE")
