"""Plans, ownership of results, errors, and the tools around a run."""

import json
import signal

import numpy as np
import pytest
from support import Given, tensor_named

import fluidc as fluid
from fluidc import layers
from fluidc.fluid_api.execution.executor import PLANS


def test_new_shapes_need_no_new_plan_and_no_new_loop(compilations):
    outputs, _ = layers.rnn(layers.GRUCell(50), fluid.data("x", [-1, -1, 3]))
    g = Given("float32")
    for batch, steps in [(2, 5), (7, 1), (1, 9), (30, 4)]:
        g.feed["x"] = np.ones((batch, steps, 3), "float32")
        assert g.run(outputs)[0].shape == (batch, steps, 50)
    assert len(PLANS.entries(fluid.default_main_program())) == 1
    assert len(compilations) == 1


def test_packed_weights_follow_set_load_and_updates(tmp_path, kernel_variant):
    x = fluid.data("x", [-1, 3])
    out = layers.fc(x, 2, param_attr="w", bias_attr=False)
    test = fluid.default_main_program().clone(for_test=True)
    fluid.optimizer.Adam(0.1).minimize(layers.mean(out))
    exe, feed = fluid.Executor(), {"x": np.eye(3, dtype="float32")}
    exe.run(fluid.default_startup_program())
    fluid.io.save_params(exe, str(tmp_path))
    for change in (
        lambda: None,
        lambda: tensor_named("w").set(np.arange(6, dtype="float32").reshape(3, 2)),
        lambda: exe.run(feed=feed),
        lambda: np.asarray(tensor_named("w")).fill(9),
        lambda: fluid.io.load_params(exe, str(tmp_path)),
        lambda: exe.run(fluid.default_startup_program()),
    ):
        change()
        np.testing.assert_array_equal(exe.run(test, feed, [out])[0], tensor_named("w"))


def test_results_share_no_memory_with_feeds_parameters_or_each_other():
    x, weight = fluid.data("x", [2, 2]), layers.create_parameter([2, 2], "float32", "w")
    before, flat, out = layers.assign(weight), layers.reshape(weight, [4]), x * weight
    copy = layers.create_global_var([2, 2], 0, "float32", persistable=True, name="copy")
    layers.assign(weight, copy)
    fluid.optimizer.SGD(1.0).minimize(layers.reduce_sum(out))
    exe, fed = fluid.Executor(), np.ones((2, 2), "float32")
    exe.run(fluid.default_startup_program())
    first = np.array(tensor_named("w"))
    fetches = [before, flat, weight, out, out, x, layers.reshape(x, [4])]
    results = exe.run(feed={"x": fed}, fetch_list=fetches)
    np.testing.assert_array_equal(tensor_named("copy"), first)
    exe.run(feed={"x": fed})
    for got, expected in zip(results, [first, first.ravel(), first - 1], strict=False):
        np.testing.assert_array_equal(got, expected)
    arrays = [fed, *results]
    assert not any(np.shares_memory(a, b) for i, a in enumerate(arrays) for b in arrays[:i])


def test_an_error_names_the_variable_its_feed_and_the_line_and_changes_nothing():
    count = layers.create_global_var([1], 0, "float32", persistable=True, name="count")
    layers.increment(count)
    out = layers.fc(layers.tanh(layers.data("pixels", [3])), 2)
    fluid.optimizer.SGD(1.0).minimize(layers.mean(out))
    exe = fluid.Executor()
    exe.run(fluid.default_startup_program())
    with pytest.raises(fluid.core.EnforceNotMet) as caught:
        exe.run(feed={"pixels": np.ones((2, 4), "float32")})
    message = str(caught.value)
    assert all(part in message for part in ("fc", "[2, 4]", "[3, 2]", "'pixels'", __file__))
    assert len(message.splitlines()) <= 6
    assert np.array(tensor_named("count")) == 0


def test_seeded_runs_repeat_from_the_startup_program_on():
    outputs, _ = layers.rnn(layers.GRUCell(40), layers.dropout(fluid.data("x", [-1, 3, 40]), 0.5))
    fluid.default_main_program().random_seed = fluid.default_startup_program().random_seed = 3
    exe, feed = fluid.Executor(), {"x": np.ones((2, 3, 40), "float32")}

    def two_runs():
        exe.run(fluid.default_startup_program())
        return [exe.run(feed=feed, fetch_list=[outputs])[0] for _ in range(2)]

    first = two_runs()
    np.testing.assert_array_equal(first, two_runs())
    assert not np.array_equal(*first)


def test_two_gradients_through_one_loop():
    g = Given()
    x = g.floats(2, 4, 3)
    outputs, state = layers.rnn(layers.GRUCell(3, dtype="float64"), x)
    separate = [*fluid.gradients(outputs, x), *fluid.gradients(state, x)]
    first, second, both = g.run(*separate, *fluid.gradients([outputs, state], x))
    np.testing.assert_allclose(first + second, both)


def test_the_gradient_of_a_gradient_is_refused():
    g = Given()
    x = g.floats(2, 3)
    (slope,) = fluid.gradients(layers.tanh(x), x)
    with pytest.raises(NotImplementedError, match="gradient of a gradient"):
        g.run(*fluid.gradients(slope * x, x))


@pytest.mark.parametrize("shape", [(0, 4, 3), (2, 0, 3)])
def test_empty_batches_and_zero_steps(shape):
    x = layers.data("x", [-1, -1, 3], stop_gradient=False)
    outputs, state = layers.rnn(layers.GRUCell(5), x)
    pairs = fluid.append_backward(layers.reduce_sum(outputs) + layers.reduce_sum(state))
    g = Given("float32")
    g.feed["x"] = np.ones(shape, "float32")
    outputs, state, d_x, d_weight = g.run(outputs, state, x.grad_name, pairs[0][1])
    assert (outputs.shape, state.shape, d_x.shape) == ((*shape[:2], 5), (shape[0], 5), shape)
    assert not state.any() and not d_weight.any()


def test_a_step_can_overwrite_an_outer_variable():
    g = Given()
    x, total = g.floats(4, 2, 3), layers.zeros([2, 3], "float64")
    rnn = layers.StaticRNN()
    with rnn.step():
        rnn.step_output(layers.assign(total + rnn.step_input(x), total))
    running, last, x = g.run(rnn(), total, x)
    np.testing.assert_allclose(running, x.cumsum(0))
    np.testing.assert_allclose(last, x.sum(0))


def test_ctrl_c_stops_a_loop_that_never_ends():
    count = layers.zeros([1], "int64")
    with layers.While(layers.fill_constant([1], "bool", True)).block():
        layers.increment(count)
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.1)
    try:
        with pytest.raises(KeyboardInterrupt):
            fluid.Executor().run(fetch_list=[count])
    finally:
        signal.signal(signal.SIGALRM, previous)


def test_print_shows_values_and_gradients_the_first_times(capsys):
    g = Given("float32")
    x = g.floats(5, 2, lod=[[2, 3]])
    (gradient,) = fluid.gradients(layers.Print(x, 2, "look", summarize=3) * 4, x)
    for _ in range(3):
        g.run(gradient)
    printed = capsys.readouterr().out
    assert printed.count("look") == 4 and printed.count("data: [4.0, 4.0, 4.0]") == 2
    assert "lod: [[0, 2, 5]]" in printed and "shape: [5, 2]" in printed


def test_profiler_prints_a_table_and_writes_a_trace(tmp_path, capsys):
    g = Given("float32")
    out = layers.argsort(layers.softmax(layers.fc(g.floats(2, 3), 4)))[0]
    g.start()
    with fluid.profiler.profiler("CPU", "calls", tmp_path / "trace.json"):
        g.run(out)
        fluid.profiler.reset_profiler()
        g.run(out)
        g.run(out)
    g.run(out)
    rows = [line.split()[:2] for line in capsys.readouterr().out.splitlines()[1:]]
    assert rows == [["fc", "2"], ["softmax", "2"], ["argsort", "2"]]
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [event["name"] for event in events] == ["fc", "softmax", "argsort"] * 2
    assert all(e["ph"] == "X" and __file__ in e["args"]["built at"] for e in events)


def test_a_program_prints_one_operator_a_line():
    layers.rnn(layers.GRUCell(4), fluid.data("x", [-1, 5, 3]))
    text = str(fluid.default_main_program())
    assert "var x: float32[-1, 5, 3]" in text and "block 1 (in 0):" in text
    assert "sigmoid_0.tmp_0 = sigmoid(X=" in text
