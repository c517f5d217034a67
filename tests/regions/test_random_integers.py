"""Compiled rows hold integers as floats, and must give the plain path's at every limit.

The tests take a share of the seeds. For any range of them:

    PYTHONPATH=tests python tests/rows/test_random_integers.py 0 5000
"""

import random
import sys

import numpy as np
import pytest
from random_draws import assert_agree, check_seeds, time_limit
from random_steps import INTEGER_MOVES, INTEGERS, UNCHECKED_MOVES, WideStep, integer_near_a_limit
from support import Given, flags, fresh_state

from fluidc import layers


def computed(step, floats, whole, moves):
    """The last of a few integer results."""
    step.pool, step.integers = [floats], [whole]
    for _ in range(step.choose([1, 1, 2, 3])):
        getattr(step, step.choose(moves))()
    return step.integers[-1]


def in_a_while(step, floats, whole):
    i, limit = (layers.fill_constant([1], "int64", n) for n in (0, step.choose([1, 1, 3])))
    floats, whole, going = layers.assign(floats), layers.assign(whole), i < limit
    array = layers.create_array("int64")
    with layers.While(going).block():
        last = computed(step, floats, whole, INTEGER_MOVES + 2 * INTEGER_MOVES[:3])
        layers.array_write(last, i, array)
        if (last.shape, last.dtype) == (whole.shape, whole.dtype):
            layers.assign(last, whole)
        else:
            layers.assign(layers.reverse(whole, [1]), whole)
        layers.assign(floats * 0.5, floats)
        layers.less_than(layers.increment(i), limit, cond=going)
    return [layers.tensor_array_to_tensor(array, 0, use_stack=True)[0], floats]


def in_a_recurrence(step, floats, whole):
    class Cell(layers.RNNCell):
        def call(self, inputs, state):
            return computed(step, state, inputs, UNCHECKED_MOVES), state * 0.5

    return layers.rnn(Cell(), layers.stack([whole, whole], 1), floats)


def beside_a_product(step, floats, whole):
    last = computed(step, floats, whole, INTEGER_MOVES)
    is_positive = step.kept(last)
    return [last, layers.fc(layers.tanh(is_positive), 2)]


BUILDERS = [in_a_while, in_a_while, in_a_while, in_a_recurrence, beside_a_product]


def check_draw(seed):
    choose = random.Random(seed).choice
    dtype, width = choose(["float32", "float64"]), choose(INTEGERS)
    rows, columns = choose([(1, 1), (2, 1), (2, 2), (3, 9)])
    with fresh_state(), time_limit():
        given, step = Given(dtype, seed), WideStep(seed, dtype)
        numbers = [integer_near_a_limit(choose, width, step.highest) for _ in range(rows * columns)]
        whole = given.values(np.array(numbers, width).reshape(rows, columns), width)
        fetches = BUILDERS[seed % len(BUILDERS)](step, given.floats(rows, columns), whole)
        compiled = given.run(*fetches)
        with flags(disable_passes="all"):
            plain = given.run(*fetches)
        for variable, got, expected in zip(fetches, compiled, plain, strict=True):
            assert_agree(variable, got, expected, 1e-5, False)


@pytest.mark.parametrize("first", range(0, 300, 100))
def test_random_integers_agree_with_the_plain_path(first):
    for seed in range(first, first + 100):
        check_draw(seed)


if __name__ == "__main__":
    sys.exit(check_seeds(check_draw, range(*map(int, sys.argv[1:]))))
