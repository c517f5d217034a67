"""When a user's function fails, the reader around it neither ends silently nor hangs."""

import os
import signal

import numpy as np
import pytest

import fluidc as fluid
from fluidc.fluid_api.data import readers


def numbers():
    return iter(range(5))


def stop(*arguments):
    raise StopIteration


class Exhausted:
    __iter__ = __array__ = __len__ = staticmethod(lambda *arguments, **named: stop())


READERS = {
    "map_readers": readers.map_readers(stop, numbers),
    "batched map_readers": readers.batch(readers.map_readers(stop, numbers), 2),
    "xmap_readers": readers.xmap_readers(stop, numbers, 2, 2),
    "buffered": readers.buffered(stop, 2),
    "buffered iterable": readers.buffered(Exhausted, 2),
    "chain": readers.chain(numbers, stop),
    "chained iterable": readers.chain(Exhausted, numbers),
    "compose": readers.compose(numbers, stop, check_alignment=False),
    "shuffle": readers.shuffle(Exhausted, 2),
    "multiprocess_reader": readers.multiprocess_reader([readers.map_readers(stop, numbers)]),
}


@pytest.mark.parametrize("name", READERS)
def test_stop_iteration_is_not_the_end_of_the_data(name):
    with pytest.raises((RuntimeError, ValueError), match="StopIteration"):
        list(READERS[name]())


def test_map_readers_goes_on_after_a_handled_error():
    samples = readers.map_readers(lambda n: 12 // n, numbers)()
    with pytest.raises(ZeroDivisionError):
        next(samples)
    assert list(samples) == [12, 6, 4, 3]


@pytest.mark.parametrize("method", ["set_sample_list_generator", "set_batch_generator"])
def test_a_loader_reports_stop_iteration_from_a_batch(method):
    loader = fluid.io.DataLoader.from_generator([fluid.data("x", [-1, 1])])
    getattr(loader, method)(lambda: [Exhausted()], fluid.CPUPlace())
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(loader)


def test_a_feeder_reports_stop_iteration_from_a_batch():
    feeder = fluid.DataFeeder([fluid.data("x", [-1, 1])], fluid.CPUPlace())
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(feeder.decorate_reader(lambda: [Exhausted()], False)())
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(feeder.feed_parallel([Exhausted()]))


def test_stop_iteration_in_py_func_does_not_end_a_loop_over_runs():
    fluid.layers.py_func(stop, fluid.data("x", [1]), None)
    feeds = [{"x": np.ones(1, "float32")}]
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(map(fluid.Executor().run, [None], feeds))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_dead_worker_is_noticed_while_its_child_holds_the_pipe():
    release, keep = os.pipe()

    def dies():
        if os.fork() == 0:
            os.close(keep)
            os.read(release, 1)
            os._exit(0)
        yield 1
        os.kill(os.getpid(), signal.SIGKILL)

    samples = readers.multiprocess_reader([dies])()
    try:
        assert next(samples) == 1
        with pytest.raises(ValueError, match="reader 0 failed: its process died"):
            next(samples)
    finally:
        os.close(keep)
        os.close(release)
