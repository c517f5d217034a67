"""Streams that come and go, their files, and programs of one step."""

import errno
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support import Given, tensor_named

import fluidc as fluid
from fluidc import layers

FIXTURE = Path(__file__).parents[1] / "fixtures" / "streams" / "version_1"


def adder(width=2, **limits):
    """Each stream's state is the sum of its frames."""
    with fluid.program_guard(program := fluid.Program()):
        total = fluid.data(f"total{width}", [-1, width])
        new = total + fluid.data(f"x{width}", [-1, width])
    return fluid.Stream(program, new, {total: new}, **limits)


def add(stream, amounts, keys=None):
    (totals,) = stream.step({"x2": np.float32(amounts)[:, None].repeat(2, 1)}, keys)
    return totals[:, 0].tolist()


def test_streams_come_and_go():
    stream = adder()
    assert add(stream, [1, 10], ["a", "b"]) == [1, 10]
    assert add(stream, [1, 10], ["a", "b"]) == [2, 20]
    assert add(stream, [100, 1], [(7, 7), "a"]) == [100, 3]
    assert add(stream, [10, 100, 1], ["b", (7, 7), "a"]) == [30, 200, 4]
    stream.close("b")
    stream.reset(["a"])
    assert set(stream.keys()) == {"a", (7, 7)}
    assert add(stream, [1, 10, 100], ["a", "b", (7, 7)]) == [1, 10, 300]
    stream.reset(["b", "c"], {"total2": np.float32([[5, 5], [6, 6]])})
    assert add(stream, [1, 1, 1], ["c", "b", "a"]) == [7, 6, 2]
    stream.reset()
    assert stream.keys() == [] and add(stream, [1], ["a"]) == [1]


def test_rows_without_keys_are_numbered():
    stream = adder()
    add(stream, [1, 2])
    stream.reset([1])
    assert add(stream, [1, 2]) == [2, 2] and add(stream, [5], [0]) == [7]
    with pytest.raises(ValueError, match=r"1 streams without keys, but \[0, 1\] are open"):
        add(stream, [1])


def test_arrays_stay_the_callers_own():
    stream, first = adder(), np.ones((1, 2), "float32")
    stream.reset(feed={"total2": first})
    first[:] = 50
    stream.step({"x2": np.ones((1, 2), "float32")})[0][:] = 100
    assert add(stream, [1]) == [3]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: add(s, [1, 1], ["a"]), "1 keys, but the feed has 2 streams"),
        (lambda s: add(s, [1], ["a", "b"]), "2 keys, but the feed has 1 streams"),
        (lambda s: add(s, [1, 1], ["a", "a"]), "none twice"),
        (lambda s: add(s, [1], "a"), "keys must be a list"),
        (lambda s: add(s, [1, 2], {"a", "b"}), "in the order of the feed's rows"),
        (lambda s: add(s, []), "at least 1 stream"),
        (lambda s: s.step({"x": 1}), r"step takes the feeds \['x2'\], but got \['x'\]"),
        (lambda s: s.step([1]), "feed must be a dict"),
        (lambda s: s.step({"x2": np.ones((1, 3), "f")}, ["b"]), r"'x2' must be float32\[-1, 2\]"),
        (lambda s: s.reset(["a"], {"x2": 1}), r"reset takes the feeds \['total2'\]"),
        (lambda s: s.reset(["a"], {"total2": np.ones((2, 2), "f")}), r"must be float32\[1, 2\]"),
        (lambda s: s.close("b"), "no stream 'b' is open"),
    ],
)
def test_a_bad_call_changes_nothing(call, message):
    stream = adder()
    add(stream, [1], ["a"])
    with pytest.raises((ValueError, TypeError, KeyError), match=message):
        call(stream)
    assert stream.keys() == ["a"] and add(stream, [1], ["a"]) == [2]


def language_model():
    words = fluid.embedding(fluid.data("ids", [-1, -1], "int64"), [9, 4])
    words = layers.conv1d(words, 4, 3, padding="causal", data_format="NLC")
    out, ids = layers.rnn(layers.LSTMCell(5), words)[0], np.arange(40).reshape(4, 10) % 9
    Given().start()
    (whole,) = fluid.Executor().run(feed={"ids": ids}, fetch_list=[out])
    return fluid.Stream(fluid.default_main_program(), out), ids, whole


def test_streams_of_a_real_model_survive_shuffling_failures_and_a_file(tmp_path):
    (stream, ids, whole), random = language_model(), np.random.default_rng(0)
    positions = np.zeros(4, int)
    for _ in range(10):
        rows = random.permutation(4)[: random.integers(1, 5)]
        with pytest.raises(ValueError, match="lookup_table_v2"):
            stream.step({"ids": np.full(len(rows), 9)}, rows)
        (found,) = stream.step({"ids": ids[rows, positions[rows]].tolist()}, rows)
        np.testing.assert_allclose(found, whole[rows, positions[rows]], atol=1e-6)
        positions[rows] += 1
        stream.save(tmp_path / "state")
        stream = stream.clone()
        stream.restore(tmp_path / "state")


def test_clones_serve_threads():
    stream, ids, whole = language_model()
    stream.step({"ids": ids})

    def serve(row):
        own = stream.clone()
        return [own.step({"ids": ids[row, t : t + 1]})[0][0] for t in range(10)]

    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_allclose(list(pool.map(serve, range(4))), whole, atol=1e-6)


def test_a_saved_model_of_one_step(tmp_path):
    x, old = fluid.data("x", [-1, 3]), fluid.data("h", [-1, 4])
    out, new = layers.GRUCell(4)(x, old)
    fetches, executor = [layers.fc(out, 2), new], fluid.Executor()
    Given().start()
    fluid.io.save_inference_model(tmp_path, ["x", "h"], fetches, executor)
    stream, state = fluid.Stream.from_model(tmp_path, {"h": 1}), np.zeros((2, 4), "float32")
    for frame in np.random.default_rng(0).normal(size=(3, 2, 3)).astype("float32"):
        expected, state = executor.run(feed={"x": frame, "h": state}, fetch_list=fetches)
        np.testing.assert_allclose(stream.step({"x": frame}), [expected], atol=1e-6)
    with pytest.raises(ValueError, match="2 targets, so none at position 2"):
        fluid.Stream.from_model(tmp_path, {"h": 2})


@pytest.mark.parametrize("batch", [-1, 1])
def test_a_state_whose_batch_is_not_first(batch):
    old = fluid.data("old", [2, batch, 1])
    new = old + fluid.data("x", [batch, 1])
    stream = fluid.Stream(fluid.default_main_program(), new, {"old": new.name})
    for key, amount, total in (("a", 1, 1), ("b", 5, 5), ("a", 1, 2)):
        assert stream.step({"x": [[amount]]}, [key])[0].tolist() == [[[total]]] * 2
    if batch == 1:
        with pytest.raises(ValueError, match="'old' has a fixed shape, so a step serves 1 stream"):
            stream.step({"x": [[1]]}, ["a", "b"])
    else:
        assert stream.step({"x": [[1], [1]]}, ["b", "a"])[0].tolist() == [[[6], [3]]] * 2


def test_states_that_cannot_be_carried():
    program, old = fluid.default_main_program(), fluid.data("old", [-1, 2])
    growing, x = fluid.data("growing", [-1, -1]), fluid.data("x", [-1, 2])
    counted = old + layers.cast(layers.autoincreased_step_counter(), "float32")
    for states, message in (
        ({old: layers.fc(old, 3)}, r"'old', float32\[-1, 2\] cannot be followed by"),
        ({growing: growing}, "only unknown size is the batch"),
        ({old: "absent"}, "no variable 'absent'"),
        ({old: x}, "nothing reads the state 'old'"),
        ({old: counted}, "cannot stream increment: it changes '@STEP_COUNTER@' in the scope"),
        ([old], "states must map"),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            fluid.Stream(program, x, states)
    with pytest.raises(ValueError, match=r"'old' went from float32\[1, 2\] to float32\[2, 2\]"):
        fluid.Stream(program, x, {old: layers.concat([old, x])}).step({"x": [[1, 1]]})


def test_version_1_opens():
    stream = adder()
    add(stream, [1], ["dropped"])
    stream.restore(FIXTURE)
    assert stream.keys() == ["Zoë", 7, "new"]
    assert add(stream, [1, 1, 1], ["new", 7, "Zoë"]) == [1, 21, 11]


class Summing(layers.RNNCell):
    state_shape = (1,)

    def call(self, x, total):
        return total + x, total + x


def summed_windows():
    ones = fluid.ParamAttr(initializer=fluid.initializer.Constant(1))
    x = fluid.data("x", [-1, -1, 1])
    windows = layers.conv1d(x, 1, 3, padding="causal", param_attr=ones, data_format="NLC")
    totals, _ = layers.rnn(Summing(), windows)
    fluid.Executor().run(fluid.default_startup_program())
    return fluid.Stream(fluid.default_main_program(), totals)


def test_version_1_opens_with_states_that_were_found():
    stream = summed_windows()
    # It was saved after the frames 1 and 10.
    stream.restore(FIXTURE.with_name("version_1_found"))
    assert stream.step({"x": [[[100], [1000]]]})[0].tolist() == [[[123], [1233]]]


def test_version_1_opens_with_a_memory_that_no_fetch_needs():
    # Paddle saved the model. The stream was saved after a frame of ones.
    folder, frame = FIXTURE.with_name("unused_memory"), {"x": np.ones((1, 4), "float32")}
    stream = fluid.Stream.from_model(folder, params_filename="params")
    first, second = (stream.step(frame)[0] for _ in range(2))
    stream.restore(folder / "version_1")
    assert not np.allclose(first, second)
    np.testing.assert_allclose(stream.step(frame)[0], second, atol=1e-6)


def test_a_file_that_does_not_fit_changes_nothing(tmp_path):
    stream, data, path = adder(), FIXTURE.read_bytes(), tmp_path / "state"
    add(stream, [1])
    damaged = {
        b"hello": "not a file that Stream.save wrote",
        data[:14] + b"\3" + data[15:]: "version 3, and this release reads up to version 2",
        data + b"\0": "bytes follow",
        data.replace(b'"new"', b"7    "): "list of streams is damaged",
        data.replace(b"total2", b"total3"): r"\['total2'\], but the file has \['total3'\]",
        **{data[:size]: "" for size in range(6, len(data))},
    }
    for contents, message in damaged.items():
        path.write_bytes(contents)
        with pytest.raises(ValueError, match=f"cannot load '{path}': .*{message}"):
            stream.restore(path)
    assert add(stream, [1]) == [2]
    with fluid.program_guard(fluid.Program()):
        wide = fluid.data("total2", [-1, 3])
        other = fluid.Stream(fluid.default_main_program(), [], {wide: wide + 1})
    with pytest.raises(ValueError, match=r"must be float32\[2, 1, 3\], but is float32\[2, 1, 2\]"):
        other.restore(FIXTURE)


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.chdir(tmp_path)
    stream = adder()
    stream.save("state")
    add(stream, [1])
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "fsync", full)
        stream.save("state")
    add(stream, [1], [(1, 2)])
    with pytest.raises(TypeError, match=r"strings or integers can be saved, not \(1, 2\)"):
        stream.save("state")
    stream.restore("state")
    assert stream.keys() == []


def test_a_file_knows_its_weights(tmp_path):
    stream = summed_windows()
    stream.step({"x": [[[1], [10]]]})
    stream.save(path := tmp_path / "state")
    (weight, _) = fluid.default_main_program().all_parameters()
    tensor_named(weight.name).set(np.full(weight.shape, 2, "float32"))
    other = stream.clone()
    with pytest.raises(ValueError, match=f"{path}.*other weights: '{weight.name}'"):
        other.restore(path)
    assert other.keys() == []
    other.restore(path, check_weights=False)
    assert other.step({"x": [[100]]})[0].tolist() == [[12 + 2 * 111]]


def test_a_file_suits_a_stream_of_the_same_weights_that_fetches_more(tmp_path):
    hidden, _ = layers.rnn(layers.GRUCell(2), fluid.data("x", [-1, -1, 1]))
    head, main = layers.fc(hidden, 1, 2), fluid.default_main_program()
    fluid.Executor().run(fluid.default_startup_program())
    fluid.io.save_inference_model(tmp_path / "model", ["x"], [hidden, head], None)
    small, large = fluid.Stream(main, hidden), fluid.Stream.from_model(tmp_path / "model")
    small.step({"x": [[1]]})
    small.save(tmp_path / "state")
    large.restore(tmp_path / "state")
    np.testing.assert_allclose(large.step({"x": [[2]]})[0], small.step({"x": [[2]]})[0], 1e-6)


class Interrupted:
    """An adder, in the middle of whose next step another thread runs `action` to its end."""

    def __init__(self, **limits):
        self.action = None
        total, x = fluid.data("total2", [-1, 2]), fluid.data("x2", [-1, 2])
        passed = x.block.create_var("passed", shape=[-1, 2])
        layers.py_func(self.pass_on, x, passed)
        self.stream = fluid.Stream(x.block.program, new := total + passed, {total: new}, **limits)

    def pass_on(self, x):
        action, self.action = self.action, None
        if action is not None:
            pool = ThreadPoolExecutor(1)
            pool.submit(action, self.stream).result(timeout=20)
            pool.shutdown()
        return np.array(x)


@pytest.mark.parametrize(
    ("action", "totals"),
    [
        (lambda stream: add(stream, [100], ["c"]), [3, 30, 100]),
        (lambda stream: add(stream, [100, 100], ["a", "b"]), [103, 130, 0]),
        (lambda stream: add(stream, [100, 100], ["c", "b"]), [3, 130, 100]),
        (lambda stream: stream.close("a"), [2, 30, 0]),
        (lambda stream: stream.reset(["b"], {"total2": np.float32([[5, 5]])}), [3, 25, 0]),
        (lambda stream: stream.reset(), [2, 20, 0]),
    ],
    ids=["other key", "same keys", "one in common", "close", "reset one", "reset all"],
)
def test_another_thread_neither_waits_for_a_step_nor_is_undone_by_it(action, totals):
    adding = Interrupted()
    add(adding.stream, [1, 10], ["a", "b"])
    adding.action = action
    assert add(adding.stream, [2, 20], ["a", "b"]) == totals[:2]
    assert add(adding.stream, [0, 0, 0], ["a", "b", "c"]) == totals


def test_threads_that_step_without_keys_at_once_are_told_to_give_some():
    adding = Interrupted()
    adding.action = lambda stream: add(stream, [100])
    with pytest.raises(RuntimeError, match="a key of its own"):
        add(adding.stream, [1])
    assert add(adding.stream, [0]) == [100]


def test_many_threads_share_a_stream(tmp_path):
    stream = adder()

    def client(key):
        for count in range(1, 101):
            assert add(stream, [key, 1], [key, "all"])[0] == key * count
            if count == 50:
                stream.save(tmp_path / f"state{key}")

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(client, range(1, 5)))
    finally:
        sys.setswitchinterval(interval)
    assert add(stream, [0], ["all"]) == [400]
    stream.restore(tmp_path / "state3")
    assert add(stream, [0], [3]) == [150]
