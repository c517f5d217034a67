"""Loops that run side by side give the results of loops that run in turn."""

import numpy as np
import pytest
from support import Given, flags

import fluidc as fluid
from fluidc import layers


def direction(x, lengths, is_reverse):
    cell = layers.LSTMCell(5, dtype="float64")
    return layers.rnn(cell, x, sequence_length=lengths, is_reverse=is_reverse)[0]


def both_ways(x, lengths):
    return layers.concat([direction(x, lengths, False), direction(x, lengths, True)], 2)


def one_after_the_other(x, lengths):
    return direction(direction(x, lengths, False), lengths, True)


def one_without_a_gradient(x, lengths):
    frozen = direction(x, lengths, False)
    frozen.stop_gradient = True
    return frozen * direction(x, lengths, True)


@pytest.mark.parametrize(
    ("build", "pairs"),
    [
        (lambda x, lengths: both_ways(both_ways(x, lengths), lengths), 4),
        (one_after_the_other, 0),
        (one_without_a_gradient, 0),
    ],
)
@pytest.mark.parametrize("count", [1, 2, 3, 12])
@pytest.mark.parametrize("lengths", [[4], [4, 0, 2, 3, 1]])
def test_only_independent_twins_are_paired(thread_count, build, pairs, count, lengths):
    g = Given()
    x = g.floats(len(lengths), 4, 5)
    out = build(x, g.values(lengths))
    sources = [x, *fluid.default_main_program().all_parameters()[-2:]]
    fetches = [out, *fluid.gradients(layers.reduce_sum(layers.sin(out)), sources)]
    assert fluid.Executor().explain(None, g.feed, fetches).count("side by side") == pairs
    fluid.set_num_threads(count)
    paired = g.run(*fetches)
    with flags(disable_passes="pair_loops"):
        for got, expected in zip(paired, g.run(*fetches), strict=True):
            np.testing.assert_allclose(got, expected, rtol=1e-10, atol=1e-12)
