"""Compiled loops and maps against the plain path, on random cells and at their edges.

The tests take a share of the seeds. For any range of them:

    PYTHONPATH=tests python tests/rows/test_random_cells.py 0 5000
"""

import random
import sys
import warnings

import numpy as np
import pytest
from random_draws import assert_agree, check_seeds, many_threads, time_limit
from random_steps import RandomStep
from support import Given, flags, fresh_state

import fluidc as fluid
from fluidc import layers
from fluidc.graph_compiler.ops import OPERATORS
from fluidc.graph_compiler.ops.registry import Reach

EDGES = {
    "none": [],
    "zeros and ties": [0, 0, 0, -1, 1, 0.5, -2],
    "infinities": [np.inf, -np.inf, 0],
    "NaN": [np.nan, np.inf, -np.inf, 0],
}


class GivenWithEdges(Given):
    def __init__(self, dtype, seed, edges):
        super().__init__(dtype, seed)
        self.edges = EDGES[edges]
        self.share = 0.5 if np.isfinite(self.edges).all() else self.rng.choice([0.01, 0.1])

    def floats(self, *shape, lod=(), unknown_axes=()):
        variable = super().floats(*shape, low=-2, high=2, lod=lod)
        variable.shape = tuple(-1 if i in unknown_axes else n for i, n in enumerate(variable.shape))
        if self.edges:
            values = np.array(self.feed[variable.name])
            at_edge = self.rng.random(shape) < self.share
            values[at_edge] = self.rng.choice(self.edges, at_edge.sum())
            self.feed[variable.name].set(values)
        return variable


def padded_loop(given, step, choose):
    batch, steps, time_major = choose([1, 3, 6, 17]), choose([1, 2, 4, 13]), choose([False, True])
    leading = (steps, batch) if time_major else (batch, steps)
    x, ids = given.floats(*leading, 5), given.ints(*leading, high=7)
    states = [given.floats(batch, choose([1, 6, 17])) for _ in range(choose([1, 2]))]
    # A row of no steps has none to repeat in its padding, so on the plain path a NaN can reach it.
    shortest = int(not np.isfinite(given.edges).all())
    lengths = choose([None, given.values(given.rng.integers(shortest, steps + 1, batch))])
    step.memory = given.floats(batch, choose([1, 4, batch]), 6, unknown_axes=[1])

    class Cell(layers.RNNCell):
        def call(self, inputs, states):
            word = fluid.embedding(inputs[1], [7, 3], dtype=given.dtype)
            return step([word, inputs[0]], states)

    reverse = choose([False, True])
    outputs, finals = layers.rnn(Cell(), [x, ids], states, lengths, time_major, reverse)
    # Some results are only fetched, and get no gradient.
    return choose([(outputs + finals, []), (outputs[:1], outputs[1:]), (finals, [])])


def ragged_loop(given, step, choose):
    lengths = [choose([0, 1, 2, 5, 14]) for _ in range(choose([0, 4, 9]))] + [3]
    x = given.floats(sum(lengths), 5, lod=[lengths])
    memory = given.floats(len(lengths), choose([1, 4]), 6, unknown_axes=[1])
    row, initial = given.floats(len(lengths), 2), given.floats(len(lengths), 6)
    rnn = layers.DynamicRNN()
    with rnn.block():
        inputs = [rnn.step_input(x), rnn.static_input(row)]
        step.memory = rnn.static_input(memory)
        states = [
            rnn.memory(initial, need_reorder=choose([False, True])),
            rnn.memory(shape=[3], value=0.5, dtype=given.dtype),
        ]
        outputs, new_states = step(inputs, states)
        for old, new in zip(states, new_states, strict=True):
            rnn.update_memory(old, new)
        rnn.output(*outputs)
    outputs = rnn()
    return choose([(outputs, []), (outputs[:1], outputs[1:])])


def no_loop(given, step, choose):
    batch = choose([1, 3, 6, 17, 300])
    step.memory = given.floats(batch, choose([1, 4]), 6, unknown_axes=[1])
    inputs = [given.floats(batch, choose([1, 5, 6])) for _ in range(2)]
    outputs, states = step(inputs, [given.floats(batch, 6)])
    return choose([(outputs + states, []), (outputs[:1], states)])


BUILDERS = [padded_loop, ragged_loop, no_loop]


def built(seed, dtype="float64"):
    """A draw in the default program: its inputs, the results with a gradient, and the others."""
    choose = random.Random(seed).choice
    given = GivenWithEdges(dtype, seed, choose(list(EDGES)))
    fluid.default_main_program().random_seed = 7
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return given, *BUILDERS[seed % len(BUILDERS)](given, RandomStep(seed, dtype), choose)


def on_both_paths(given, fetches):
    compiled = given.tensors(*fetches)
    with flags(disable_passes="all"):
        fluid.global_scope().random_step -= bool(fluid.global_scope().random_step)
        plain = given.tensors(*fetches)
    assert [tensor.lod() for tensor in compiled] == [tensor.lod() for tensor in plain]
    return zip(fetches, map(np.array, compiled), map(np.array, plain), strict=True)


def check_draw(seed, dtype="float64", tolerance=1e-6):
    with fresh_state(), time_limit():
        given, trained, watched = built(seed, dtype)
        seeds = []
        for variable, got, expected in on_both_paths(given, trained):
            assert_agree(variable, got, expected, tolerance, False)
            seeds.append(given.values(given.rng.uniform(-1, 1, got.shape), dtype))
        sources = given.differentiable + fluid.default_main_program().all_parameters()
        gradients = [g for g in fluid.gradients(trained, sources, seeds) if g is not None]
        fetches = trained + watched + gradients
        for variable, got, expected in on_both_paths(given, fetches):
            assert_agree(variable, got, expected, tolerance, variable.name.endswith("@GRAD"))
        report = (
            fluid.Executor().explain(None, given.feed, fetches).partition("After the passes")[0]
        )
        assert "general path" not in report, report


@pytest.mark.parametrize("first", range(0, 300, 10))
def test_random_cells_agree_with_the_plain_path(first):
    for seed in range(first, first + 10):
        check_draw(seed)


@pytest.mark.parametrize("first", range(300, 390, 10))
def test_random_cells_on_several_threads(first):
    with many_threads():
        for seed in range(first, first + 10):
            check_draw(seed)


@pytest.mark.parametrize("seed", range(400, 412))
def test_random_cells_in_float32_on_each_variant(seed, kernel_variant):
    check_draw(seed, "float32", 3e-4)


def test_the_draws_have_every_operator_that_compiles():
    drawn = set()
    for seed in range(390):
        with fresh_state():
            built(seed)
            drawn.update(
                op.type for block in fluid.default_main_program().blocks for op in block.ops
            )
    # Passes make the first two, and the others are older names of operators that are drawn.
    others = {"fc", "without_lod", "reshape", "squeeze", "unsqueeze", "flatten", "transpose"}
    # This one is of quantized models, and test_quantization.py compiles it.
    others |= {"coded_fc"}
    # Only Paddle writes this one, for a `cond`.
    others |= {"select_input"}
    # These take their sizes as tensors.
    others |= {"reshape_to", "broadcast_to"}
    # Rules of a narrower reach are drawn in test_random_decoders.py and test_steps.py.
    ruled = {name for name, op in OPERATORS.items() if op.rows and op.rows.reach is Reach.ANY}
    assert ruled - drawn == others


if __name__ == "__main__":
    sys.exit(check_seeds(check_draw, range(*map(int, sys.argv[1:]))))
