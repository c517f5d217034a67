"""Streams that expire, and states that move to another process."""

import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import tensor_named
from test_stream import FIXTURE, Interrupted, add, adder, summed_windows

import fluidc as fluid


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    return now


def test_an_idle_stream_expires_and_says_so(clock):
    stream = adder(idle_timeout=10)
    stream.reset(["a", "b"])
    add(stream, [1, 1], ["a", "b"])
    clock[0] = 9
    add(stream, [1], ["a"])
    clock[0] = 11
    with pytest.raises(fluid.ExpiredStreamError, match=r"\['b', 'c'\] have expired") as error:
        add(stream, [1, 1, 1], ["a", "b", "c"])
    assert pickle.loads(pickle.dumps(error.value)).keys == ["b", "c"]
    assert stream.keys() == ["a"] and add(stream, [1], ["a"]) == [3]
    clock[0] = 22
    for call in (lambda: add(stream, [1], ["a"]), lambda: stream.get_state("a")):
        with pytest.raises(fluid.ExpiredStreamError):
            call()
    stream.close("a")
    stream.reset(["a"])
    assert add(stream, [1], ["a"]) == [1]


def test_rows_without_keys_expire_too(clock):
    stream = adder(idle_timeout=10).clone()
    stream.reset(range(2))
    assert add(stream, [1, 2]) == [1, 2] and add(stream, [1, 2]) == [2, 4]
    clock[0] = 11
    with pytest.raises(fluid.ExpiredStreamError):
        add(stream, [1, 2])


def test_the_stream_that_has_waited_longest_makes_room(tmp_path):
    stream = adder(max_streams=2, restart_expired=True)
    for key in "abac":
        add(stream, [1], [key])
    assert sorted(stream.keys()) == ["a", "c"]
    assert add(stream, [1, 1], ["a", "b"]) == [3, 1]
    for call in (lambda: add(stream, [1] * 3, list("xyz")), lambda: stream.restore(FIXTURE)):
        with pytest.raises(ValueError, match="max_streams is 2, so 3 streams"):
            call()
    assert sorted(stream.keys()) == ["a", "b"]


def test_a_stream_that_expires_during_its_step_does_not_start_afresh():
    adding = Interrupted(max_streams=1)
    adding.stream.reset(["a"])
    adding.action = lambda stream: stream.reset(["b"])
    with pytest.raises(fluid.ExpiredStreamError):
        add(adding.stream, [1], ["a"])
    assert adding.stream.keys() == ["b"]


def test_threads_never_see_a_stream_lose_its_state():
    stream = adder(max_streams=3)

    def client(key):
        total = 0
        for _ in range(100):
            try:
                assert add(stream, [1], [key]) == [total + 1]
                total += 1
            except fluid.ExpiredStreamError:
                stream.reset([key])
                total = 0

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(client, range(4)))
    assert len(stream.keys()) == 3


@pytest.mark.parametrize(
    "limit",
    [{"idle_timeout": bad} for bad in (0, -1, float("nan"), "60", True)]
    + [{"max_streams": bad} for bad in (0, 1.5)]
    + [{"restart_expired": "no"}],
)
def test_a_bad_limit(limit):
    with pytest.raises((ValueError, TypeError), match=f"{next(iter(limit))} must be"):
        adder(**limit)


def test_a_state_moves_under_any_key():
    source, target = adder(), adder().clone()
    add(source, [1, 10], ["a", (1, 2)])
    source.reset(["new"])
    add(target, [5, 7], ["b", "c"])
    for old, new in (((1, 2), "b"), ("new", 3)):
        target.set_state(new, bytearray(source.get_state(old)))
    assert add(target, [1, 1, 1], ["b", "c", 3]) == [11, 8, 1]
    assert add(source, [1], [(1, 2)]) == [11]
    with pytest.raises(KeyError, match="no stream 'b' is open"):
        source.get_state("b")


def test_a_stored_state_opens_and_any_damage_is_refused():
    # It was taken after the frames 1 and 10.
    stream, data = summed_windows(), FIXTURE.with_name("state_version_2").read_bytes()
    stream.set_state("a", data)
    flipped = [data[:i] + bytes([data[i] ^ 1]) + data[i + 1 :] for i in range(len(data))]
    for damaged in [*flipped, *(data[:size] for size in range(len(data))), data + b"\0"]:
        with pytest.raises(ValueError, match="cannot load this state"):
            stream.set_state("a", damaged)
    with pytest.raises(TypeError, match="bytes of get_state"):
        stream.set_state("a", "text")
    assert stream.step({"x": [[[100], [1000]]]}, ["a"])[0].tolist() == [[[123], [1233]]]


def test_a_state_knows_its_model_and_its_weights():
    stream = summed_windows()
    stream.step({"x": [[1]]})
    state, weight = stream.get_state(0), fluid.default_main_program().all_parameters()[0]
    with pytest.raises(ValueError, match=r"the model has the states \['total2'\]"):
        adder().set_state(0, state)
    with pytest.raises(ValueError, match="3 streams, not 1"):
        adder().set_state(0, FIXTURE.read_bytes())
    tensor_named(weight.name).set(np.full(weight.shape, 2, "float32"))
    with pytest.raises(ValueError, match=f"other weights: '{weight.name}'"):
        stream.set_state(0, state)
    stream.set_state(0, state, check_weights=False)
    assert stream.step({"x": [[10]]})[0].tolist() == [[1 + 2 * 11]]


@pytest.mark.parametrize("keys", [None, ["a", "b"]])
def test_steps_that_repeat_notice_every_change(keys):
    x = fluid.data("x", [-1, -1, 3])
    y = fluid.layers.rnn(fluid.layers.GRUCell(4), x)[0]
    executor = fluid.Executor()
    executor.run(fluid.default_startup_program())
    stream = fluid.Stream(fluid.default_main_program(), [y])
    signal = np.random.default_rng(0).normal(size=(2, 12, 3)).astype("float32")

    def in_pieces():
        frames = [stream.step({"x": signal[:, t]}, keys)[0][:, None] for t in range(4)]
        with pytest.raises(ValueError, match="streams"):
            stream.step({"x": signal[:1, 0]}, keys)
        chunks = [stream.step({"x": signal[:, t : t + 2]}, keys)[0] for t in (4, 6, 8)]
        lists = [stream.step({"x": signal[:, t].tolist()}, keys)[0][:, None] for t in (10, 11)]
        return np.concatenate(frames + chunks + lists, 1)

    for _ in range(2):
        (whole,) = executor.run(feed={"x": signal}, fetch_list=[y])
        np.testing.assert_allclose(in_pieces(), whole, atol=1e-6)
        stream.reset()
        name = fluid.default_main_program().all_parameters()[0].name
        tensor = fluid.global_scope().find_var(name).get_tensor()
        tensor.set(np.array(tensor) * 2, fluid.CPUPlace())
