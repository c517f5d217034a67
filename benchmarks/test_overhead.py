"""What a run costs besides its arithmetic."""

import numpy as np
import pytest

import fluidc as fluid


@pytest.mark.benchmark(group="executor")
@pytest.mark.parametrize("operators", [1, 100])
def test_run(measure, operators):
    out = fluid.data("x", [-1, 4])
    for _ in range(operators):
        out = fluid.layers.relu(out)
    exe, feed = fluid.Executor(), {"x": np.ones((1, 4), "float32")}
    (result,) = measure(lambda: exe.run(feed=feed, fetch_list=[out]))
    assert (result == 1).all()


@pytest.mark.benchmark(group="executor")
def test_first_run_of_a_training_program(measure):
    outputs, _ = fluid.layers.rnn(fluid.layers.GRUCell(8), fluid.data("x", [-1, -1, 4]))
    loss = fluid.layers.mean(outputs)
    fluid.optimizer.Adam().minimize(loss)
    exe, feed = fluid.Executor(), {"x": np.ones((2, 3, 4), "float32")}
    exe.run(fluid.default_startup_program())
    main = fluid.default_main_program()
    assert np.isfinite(measure(lambda: exe.run(main.clone(), feed, [loss]))).all()
