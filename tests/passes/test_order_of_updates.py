"""No pass lets an operator see parameters from after an update that the program puts later."""

import numpy as np
import pytest
from support import Given, flags

import fluidc as fluid
from fluidc import layers


def activated_late(x, minimize):
    total = layers.fc(x, 9, param_attr="w", bias_attr="b")
    minimize()
    return layers.sigmoid(total)


def recurrent_late(x, minimize):
    gates = layers.fc(x, 9, param_attr="w", bias_attr="b")
    minimize()
    return layers.dynamic_gru(gates, 3)


def chained_late(x, minimize):
    shifted = layers.fc(x, 9) + fluid.default_main_program().global_block().var("b")
    minimize()
    return layers.elu(shifted)


def differentiated_late(x, minimize):
    out = layers.tanh(layers.fc(x, 9) * 2 + fluid.default_main_program().global_block().var("b"))
    minimize()
    return fluid.gradients(layers.reduce_sum(out), x)[0]


def differentiated_twice(x, minimize):
    out = layers.dynamic_gru(layers.fc(x, 9, param_attr="w", bias_attr="b"), 3)
    fluid.gradients(layers.reduce_sum(out), x)
    minimize()
    return fluid.gradients(layers.reduce_sum(out * out), x)[0]


@pytest.mark.parametrize(
    "build",
    [activated_late, recurrent_late, chained_late, differentiated_late, differentiated_twice],
)
def test_each_pass_keeps_the_programs_order(build):
    given = Given()
    x = given.floats(5, 4, lod=[[2, 3]])
    loss = layers.mean(layers.fc(given.floats(2, 4), 9, param_attr="w", bias_attr="b"))
    out = build(x, lambda: fluid.optimizer.SGD(9.0).minimize(loss))
    results = []
    for disabled in ("all", ""):
        given.rng, given.started = np.random.default_rng(0), False
        with flags(disable_passes=disabled):
            results += given.run(out)
    np.testing.assert_allclose(*results, rtol=1e-10)
