"""Native decoders against the plain path, on random cells. For any range of seeds:

PYTHONPATH=tests python tests/regions/test_random_decoders.py 0 2000
"""

import contextlib
import random
import sys
import warnings

import pytest
from random_draws import assert_agree, check_seeds, many_threads, time_limit
from random_steps import INTEGER_MOVES, SMOOTH, RandomStep, WideStep, integer_near_a_limit
from support import Given, flags, fresh_state

import fluidc as fluid
from fluidc import layers
from fluidc.fluid_api.layers import utils
from fluidc.graph_compiler.regions.whiles import WhileCompiler


def decoded(seed, dtype, with_integers):
    choose, given = random.Random(seed).choice, Given(dtype, seed)
    kind = ["greedy", "sampling", "beams"][seed % 3]
    step = RandomStep(seed, dtype, SMOOTH + ["do_dropout"] * (kind != "beams"))
    batch, words, beams = choose([1, 2, 7, 19]), choose([3, 9, 70]), choose([1, 2, 4])
    states = [given.floats(batch, choose([1, 6, 17])) for _ in range(choose([1, 2]))]
    step.memory = given.floats(batch, choose([1, 4]), 6)
    step.memory.shape = (-1, -1, 6)

    floats, counter = len(states), WideStep(seed, dtype, INTEGER_MOVES[:3])
    if with_integers:
        width = choose(["int32", "int64"])
        first = [[integer_near_a_limit(choose, width, counter.highest)] for _ in range(batch)]
        states.append(given.values(first, width))

    class Cell(layers.RNNCell):
        def call(self, word, states):
            outputs, new_states = step([word], states[:floats])
            if with_integers:
                counter.integers = states[floats:]
                counter([word], [])
                new_states.append(counter.integers[-1])
            return layers.concat([layers.tanh(x) for x in (*outputs, word)], 1), new_states

    is_one_hot, padding = choose([False, False, dtype == "float32"]), choose([None, 1])

    def embed(ids):
        if is_one_hot:
            return fluid.one_hot(ids, words)
        return fluid.embedding(
            ids, [words, 5], padding_idx=padding, param_attr="table", dtype=dtype
        )

    def project(x):
        return layers.fc(x, words, len(x.shape) - 1) * 3

    end, penalty = choose([0, 2]), choose([0, 0.8])
    if kind == "beams":
        decoder = layers.BeamSearchDecoder(Cell(), 1, end, beams, embed, project, penalty)
        step.memory = decoder.tile_beam_merge_with_batch(step.memory, beams)
    else:
        arguments = embed, given.ints(batch, high=words), end
        if kind == "greedy":
            helper = layers.GreedyEmbeddingHelper(*arguments)
        else:
            helper = layers.SampleEmbeddingHelper(
                *arguments, choose([None, 0.7]), choose([None, 5])
            )
        decoder = layers.BasicDecoder(Cell(), helper, project)
    options = {name: choose([False, True]) for name in ("output_time_major", "impute_finished")}
    options["pad_finished"] = kind != "beams" and choose([False, True])
    outputs, finals, lengths = layers.dynamic_decode(
        decoder, states, choose([0, 3, 12]), return_length=True, **options
    )
    fetches = choose([(outputs, finals, lengths), (outputs, lengths), outputs])
    return given, utils.flatten((outputs, finals) if with_integers else fetches)


@contextlib.contextmanager
def native_runs():
    runs, run = [], WhileCompiler.run
    WhileCompiler.run = lambda *arguments: runs.append(run(*arguments)) or runs[-1]
    try:
        yield runs
    finally:
        WhileCompiler.run = run


def check_draw(seed, dtype="float64", tolerance=1e-7):
    with fresh_state(), time_limit(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        fluid.default_main_program().random_seed = 7
        # Integers that a float cannot hold send a run to the general path.
        with_integers = seed % 5 == 0
        given, fetches = decoded(seed, dtype, with_integers)
        given.start()
        with native_runs() as runs:
            native = given.run(*fetches)
        is_native = runs and None not in runs
        assert is_native or with_integers, fluid.Executor().explain(None, given.feed, fetches)
        fluid.global_scope().random_step = 0
        with flags(disable_passes="all"):
            plain = given.run(*fetches)
        for variable, got, expected in zip(fetches, native, plain, strict=True):
            assert_agree(variable, got, expected, tolerance, False)


@pytest.mark.parametrize("first", range(0, 120, 10))
def test_random_decoders_agree_with_the_plain_path(first):
    with many_threads() if first % 20 else contextlib.nullcontext():
        for seed in range(first, first + 10):
            check_draw(seed)


@pytest.mark.parametrize("seed", range(200, 206))
def test_random_decoders_in_float32_on_each_variant(seed, kernel_variant):
    check_draw(seed, "float32", 3e-4)


if __name__ == "__main__":
    sys.exit(check_seeds(check_draw, range(*map(int, sys.argv[1:]))))
