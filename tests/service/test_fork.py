"""A child that is forked after a threaded run computes the same bits, and does not hang."""

import multiprocessing
import os
import signal
import threading

import numpy as np
import pytest
import threadpoolctl
from serving import PATIENCE, Model, batch, each_product, linux_only, run_alone, status

import fluidc as fluid
from fluidc._kernels import threads

pytestmark = linux_only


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


@each_product
def test_forking_while_other_threads_run(product):
    run_alone(fork_during_runs, 25, FLUIDC_GEMM=product)
