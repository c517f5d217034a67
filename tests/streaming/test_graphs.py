"""Streams of graphs that no program was made for."""

import numpy as np
import pytest
from support import flags

from fluidc.graph_compiler.compiling import compile
from fluidc.graph_compiler.ir.builder import Builder
from fluidc.streaming.expiry import Limits
from fluidc.streaming.model import StepModel
from fluidc.streaming.one_step import with_given_states
from fluidc.streaming.stream import stream_of
from fluidc.streaming.whole_sequences import with_found_states

WEIGHT = np.float32([[0.5, -1], [0.25, 0]])


def test_a_step_with_given_states(tmp_path):
    build = Builder()
    x, old = build.input("x", ["batch", 2]), build.input("old", [1, "batch", 2])
    new = old + x @ build.weight("w", [2, 2])
    stepped = with_given_states(build.finish([new * 2, new]), ["old"], {"old": np.float32([1, 2])})
    stream = stream_of(StepModel(stepped), {"w": WEIGHT}, Limits())
    frame, added = {"x": np.ones((2, 2), "float32")}, WEIGHT.sum(0)
    stream.step(frame, ["a", "b"])
    stream.save(tmp_path / "states")
    with flags(disable_passes="all"):
        (found,) = stream.step(frame, ["c", "a"])
    np.testing.assert_allclose(found[0] / 2, np.add([1, 2], [added, 2 * added]))
    with pytest.raises(ValueError, match=r"feed 'x' must be float32\[-1, 2\]"):
        stream.step({"x": np.ones((1, 3), "float32")}, ["a"])
    with pytest.raises(ValueError, match="other weights"):
        stream_of(StepModel(stepped), {"w": -WEIGHT}, Limits()).restore(tmp_path / "states")


def test_the_pass_finds_states_and_leaves_its_graph_alone():
    build = Builder()
    x, first = build.input("x", [6, "batch", 2]), build.input("first", ["batch", 2])

    def step(inputs, states):
        new = build("tanh", inputs[0] + states[0] @ build.constant(WEIGHT))
        return [new], [new]

    graph = build.finish(build.scan(step, [x], [first])[0])
    text, stepped = str(graph), with_found_states(graph)
    assert str(graph) == text
    assert [value.name for value in stepped.step.params] == ["x", stepped.states[0].feed]
    assert stepped.time.input_axes == {"x": 0} and stepped.batch_axes == {"x": 1, "first": 0}

    values = np.random.default_rng(0).normal(size=(7, 3, 2)).astype("float32")
    stream = stream_of(StepModel(stepped), {}, Limits())
    stream.reset(feed={"first": values[0]})
    parts = [stream.step({"x": chunk})[0] for chunk in (values[1:3], values[3:])]
    (whole,) = compile(graph)(values[1:], values[0])
    np.testing.assert_allclose(np.concatenate(parts), whole, atol=1e-6)
