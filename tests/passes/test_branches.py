"""Branches: one `if` for each `cond`, and what becomes of those in a loop's step."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import Given

import fluidc as fluid
from fluidc import layers


def optimized(given, *fetches):
    return fluid.Executor().explain(None, given.feed, list(fetches)).partition("After the")[2]


@pytest.mark.parametrize("holds", [True, False])
def test_a_cond_is_one_node_and_its_result_has_a_gradient(holds):
    given = Given()
    x = given.floats(2, 3)
    y = layers.cond(given.values([holds], "bool"), lambda: x * 2, lambda: layers.sin(x))
    d_y, d_x = fluid.gradients(layers.reduce_sum(y * 3), [y, x])
    assert optimized(given, y).count("= if(") == 1
    x, y, d_y, d_x = given.run(x, y, d_y, d_x)
    assert_allclose(y, x * 2 if holds else np.sin(x))
    assert_allclose(d_y, np.full((2, 3), 3))
    assert_allclose(d_x, np.full((2, 3), 6) if holds else 3 * np.cos(x))
