"""A gradient that is added up over a loop's steps keeps its late terms in float32."""

import contextlib

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import Given, flags

import fluidc as fluid
from fluidc import layers

# Added one by one, this many tenths are off by 1e-3 and by 3e-5. The general path is slower.
COMPILED_STEPS, GENERAL_STEPS = 100_000, 5000


@pytest.fixture(params=["compiled", "general"])
def steps(request):
    is_compiled = request.param == "compiled"
    with contextlib.nullcontext() if is_compiled else flags(disable_passes="compile_loops"):
        yield COMPILED_STEPS if is_compiled else GENERAL_STEPS


def gradients_of_tenths(given, result, sources):
    return given.run(*fluid.gradients(layers.reduce_sum(result * 0.1), sources))


def test_contexts_weights_and_a_state_that_is_handed_on(steps):
    given = Given("float32")
    x = given.values(np.ones((2, steps, 3)), "float32")
    context, memory, handed_on = given.floats(2, 3), given.floats(2, 2, 3), given.floats(2, 3)
    weight, bias = (layers.create_parameter(shape, "float32") for shape in ([3, 3], [3]))

    class Cell(layers.RNNCell):
        def call(self, inputs, state):
            read = layers.reduce_sum(layers.unsqueeze(inputs, [1]) * memory, 1)
            return layers.matmul(inputs, weight) + bias + context + read + state, state

    outputs, _ = layers.rnn(Cell(), x, handed_on)
    found = gradients_of_tenths(given, outputs, [context, memory, handed_on, weight, bias])
    for gradient, rows in zip(found, [1, 1, 1, 2, 2], strict=True):
        assert gradient.dtype == np.float32
        assert_allclose(gradient, rows * steps * 0.1, rtol=1e-5)


def test_static_inputs_of_sequences_of_many_lengths(steps):
    given, lengths = Given("float32"), [700, steps, 0, 257, steps // 2, 1]
    x = given.values(np.ones((sum(lengths), 3)), "float32", [lengths])
    context, rnn = given.floats(len(lengths), 3), layers.DynamicRNN()
    with rnn.block():
        rnn.output(rnn.step_input(x) * rnn.static_input(context))
    (gradient,) = gradients_of_tenths(given, rnn(), [context])
    assert_allclose(gradient, np.outer(lengths, [0.1] * 3), rtol=1e-5)


@pytest.mark.parametrize("longest", [256, 257, 512, 513, 770])
def test_every_step_counts_once_around_the_end_of_a_run(steps, thread_count, longest):
    given, lengths = Given("float32"), [longest - 1, 3, longest, 256]
    values = given.rng.integers(-9, 9, (sum(lengths), 2))
    x = given.values(values, "float32", [lengths])
    contexts, rnn = [given.floats(4, 2), given.floats(4, 1)], layers.DynamicRNN()
    with rnn.block():
        step, (wide, narrow) = rnn.step_input(x), map(rnn.static_input, contexts)
        rnn.output(step * wide + step * narrow)
    wide, narrow = given.run(*fluid.gradients(layers.reduce_sum(rnn()), contexts))
    sums = np.stack([part.sum(0) for part in np.split(values, np.cumsum(lengths)[:-1])])
    assert_array_equal(wide, sums)
    assert_array_equal(narrow, sums.sum(1, keepdims=True))


def test_what_a_while_reads_in_each_step():
    given = Given("float32")
    whole, sliced, table, item, handed_on = sources = [given.floats(2, 3) for _ in range(5)]
    first, limit = (layers.fill_constant([1], "int64", n) for n in (0, GENERAL_STEPS))
    array = layers.array_write(item, layers.fill_constant([1], "int64", 0))

    def step(i, total, state):
        # These depend on the step, so that they stay in the loop.
        zero = i * 0
        total += whole
        total += layers.slice(sliced, [0], [layers.cast(zero, "int32")], [2])
        total += layers.gather(table, layers.concat([zero, zero + 1]))
        return i + 1, total + layers.array_read(array, zero) + state, state

    variables = [first, layers.assign(given.floats(2, 3)), layers.assign(handed_on)]
    _, total, _ = layers.while_loop(lambda i, *_: i < limit, step, variables)
    assert_allclose(gradients_of_tenths(given, total, sources), GENERAL_STEPS * 0.1, rtol=1e-5)


@pytest.mark.parametrize("inputs", [1, 7])
def test_a_weights_gradient_over_millions_of_tokens(kernel_variant, inputs):
    given, tokens = Given("float32"), 1_000_003
    x = given.values(np.ones((tokens, inputs), "float32"), "float32")
    weight = layers.create_parameter([inputs, 2], "float32")
    (gradient,) = gradients_of_tenths(given, layers.matmul(x, weight), [weight])
    assert_allclose(gradient, tokens * 0.1, rtol=1e-4 if kernel_variant == "blas" else 1e-5)
