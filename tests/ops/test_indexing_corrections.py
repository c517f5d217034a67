"""Where indexing deliberately differs from Fluid 1.8."""

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices
from support import Given, fresh_state

import fluidc as fluid
from fluidc import layers

SHAPE = (3, 5, 4)
bounds = st.none() | st.integers(-7, 7)
slices = st.builds(slice, bounds, bounds, st.sampled_from([None, 1, 2, -1, -3]))


@given(item=basic_indices(SHAPE, allow_newaxis=True) | st.tuples(slices, slices, slices))
@example(item=np.s_[:, ::2])
@example(item=np.s_[::-2, 3:-1:-1])
@example(item=np.s_[0, ::-1, -1])
@example(item=np.s_[:, 4:0:-2])
@example(item=np.s_[..., 0])
@example(item=np.s_[:, 3:1])
@example(item=np.s_[1, None, 2, 3])
def test_subscripts_read_what_numpy_reads(item):
    values = np.arange(60.0).reshape(SHAPE)
    with fresh_state():
        x = fluid.data("x", SHAPE, "float64")
        x.stop_gradient = False
        part = x[item]
        fetches = [part, *fluid.gradients(part, x)]
        result, gradient = fluid.Executor().run(feed={"x": values}, fetch_list=fetches)
    np.testing.assert_array_equal(result, np.atleast_1d(values[item]), strict=True)
    assert part.shape == result.shape
    np.testing.assert_array_equal(gradient, np.isin(values, result))


def test_unstack_along_an_unknown_axis():
    g = Given()
    x = g.values([[1, 2], [3, 4], [5, 6]])
    assert [row.tolist() for row in g.run(*layers.unstack(x, num=3))] == [[1, 2], [3, 4], [5, 6]]
    with pytest.raises(ValueError, match="into 2 tensors"):
        g.run(*layers.unstack(x, num=2))


def test_gather_sums_the_gradients_of_repeated_ids():
    g = Given()
    x = g.floats(3, 1)
    (gradient,) = g.run(*fluid.gradients(layers.gather(x, g.values([2, 0, 2, 2])), x))
    assert gradient.tolist() == [[1], [0], [3]]


@pytest.mark.parametrize("bad", [-1, 3])
def test_gather_refuses_ids_out_of_range(bad):
    g = Given()
    with pytest.raises(ValueError, match=rf"index {bad} at position \[1\].*\[0, 3\)"):
        g.run(layers.gather(g.floats(3, 2), g.values([0, bad])))


@pytest.mark.parametrize(("overwrite", "expected"), [(True, [0, 1, 1]), (False, [1, 1, 1])])
def test_scatter_gives_gradients_only_to_what_reaches_its_result(overwrite, expected):
    g = Given()
    x, updates = g.floats(4), g.floats(3)
    out = layers.scatter(x, g.values([3, 0, 3]), updates, overwrite=overwrite)
    d_x, d_updates = g.run(*fluid.gradients(out, [x, updates]))
    assert (d_x.tolist(), d_updates.tolist()) == ([0, 1, 1, 0], expected)
