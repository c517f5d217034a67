"""Readers, the feeder and loaders: errors, early stops and copies."""

import itertools
import multiprocessing
import os
import pickle
import threading

import numpy as np
import pytest

import fluidc as fluid
from fluidc import io, layers

CONCURRENT = {
    "buffered": lambda reader: io.buffered(reader, 1),
    "xmap_readers": lambda reader: io.xmap_readers(int, reader, 2, 2),
    "multiprocess_reader": lambda reader: io.multiprocess_reader([reader]),
}
concurrent = pytest.mark.parametrize("wrap", CONCURRENT.values(), ids=CONCURRENT)
pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")


@concurrent
def test_an_error_in_a_worker_reaches_the_consumer(wrap):
    with pytest.raises(ValueError, match="oops"):
        list(wrap(lambda: map(int, ["1", "2", "oops"]))())


@concurrent
def test_workers_end_when_the_consumer_stops_early(wrap):
    before = set(threading.enumerate())
    samples = wrap(itertools.count)()
    assert [next(samples), next(samples)] == [0, 1]
    samples.close()
    for thread in set(threading.enumerate()) - before:
        thread.join(30)
        assert not thread.is_alive()
    assert not multiprocessing.active_children()


def test_processes_deliver_every_sample():
    reader = io.multiprocess_reader([lambda: range(500), lambda: range(500, 510), list])
    assert sorted(reader()) == list(range(510))


def test_a_process_that_dies_is_an_error():
    with pytest.raises(ValueError, match="reader 1 failed: its process died"):
        list(io.multiprocess_reader([list, lambda: os._exit(3)])())


@pytest.mark.parametrize(
    ("lod_level", "entries", "hint"),
    [(0, [[1, 2], [3]], "lod_level=1"), (1, [1, 2], "1 level"), (0, ["a", "b"], "int64")],
)
def test_the_feeder_names_the_variable_that_does_not_fit(lod_level, entries, hint):
    feeder = fluid.DataFeeder([fluid.data("words", [-1, 1], "int64", lod_level)], fluid.CPUPlace())
    with pytest.raises(ValueError, match=f"'words'.*{hint}"):
        feeder.feed([(entry,) for entry in entries])


def test_an_empty_batch_has_the_declared_rank():
    inputs = [fluid.data("padded", [-1, -1, 3]), fluid.data("ragged", [-1, 2], lod_level=2)]
    feed = fluid.DataFeeder(inputs, fluid.CPUPlace()).feed([])
    assert (feed["padded"].shape(), feed["ragged"].shape()) == ([0, 0, 3], [0, 2])
    assert feed["ragged"].lod() == [[0], [0]]


def test_the_feeder_groups_batches_by_place():
    feeder = fluid.DataFeeder([fluid.data("x", [-1, 1])], fluid.CPUPlace())
    reader = io.batch(lambda: zip(range(5)), 2)
    (feeds,) = feeder.decorate_reader(reader, True, 2)()
    assert [np.array(feed["x"]).tolist() for feed in feeds] == [[[0], [1]], [[2], [3]]]
    with pytest.raises(ValueError, match="2 places, but 1 batches"):
        list(feeder.decorate_reader(reader, True, 2, drop_last=False)())


@pytest.mark.parametrize(("drop_last", "expected"), [(True, [[0, 1]]), (False, [[0, 1], [2]])])
def test_a_loader_yields_one_feed_for_each_place(drop_last, expected):
    def refilled():
        batch = np.zeros(1, "float32")
        for batch[0] in range(3):
            yield [batch]

    loader = io.DataLoader.from_generator([fluid.data("x", [1])], 2, drop_last=drop_last)
    loader.set_batch_generator(refilled, fluid.cpu_places(2))
    assert [[np.array(feed["x"]).item() for feed in feeds] for feeds in loader] == expected


def test_a_program_that_feeds_itself_can_be_cloned_and_pickled():
    reader = layers.py_reader(2, [[-1, 1]], ["float32"])
    x = layers.read_file(layers.double_buffer(reader))
    doubled, program, run = x * 2, fluid.default_main_program(), fluid.Executor().run
    reader.decorate_paddle_reader(lambda: [[(1,)], [(2,)]])
    with pytest.raises(RuntimeError, match="start"):
        run(program, fetch_list=[doubled])
    reader.start()
    copied = pickle.loads(pickle.dumps(program))
    assert run(copied, {x.name: [[5]]}, [doubled.name])[0] == 10
    assert [run(p, fetch_list=[doubled])[0] for p in (program, program.clone(True))] == [2, 4]
    with pytest.raises(fluid.errors.EOFException):
        run(program, fetch_list=[doubled])
