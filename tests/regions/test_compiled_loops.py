"""How a compiled loop divides its work, and what that leaves unchanged."""

import os

import numpy as np
import pytest
from support import Given, tensor_named

import fluidc as fluid
from fluidc import layers
from fluidc._kernels import ceiling, formats, threads, token_order
from fluidc.graph_compiler.regions.batches import Batch, TokenOrder
from fluidc.graph_compiler.regions.launching import Division
from fluidc.runtime.dimensions import computed


@pytest.mark.parametrize("count", [8, 32, 64])
def test_many_threads_get_equal_shares_of_a_ragged_batch(count):
    lengths = np.clip(np.random.default_rng(0).gamma(1.9, 8.6, 512).astype("int64") + 1, 1, 100)
    starts = np.concatenate([[0], np.cumsum(lengths)])
    batch = Batch(token_order.END_TO_END, 512, int(starts[-1]), ends=starts)
    table = TokenOrder(batch, Division(count), is_reversed=False).table
    first_steps = table[count + 2 : 2 * count + 3]
    steps, tokens = (
        np.diff(first_steps),
        np.diff(table[2 * count + 3 + 2 * starts[-1] :][first_steps]),
    )
    assert tokens.sum() == lengths.sum()
    shares = tokens + steps
    assert max(shares) <= 1.03 * np.mean(shares)


def divide(width, sequences, loops=1):
    """For 32 steps of an LSTM."""
    work = 4, formats.FULL, 8 * width * width, 30 * width, 4 * width * width, 2, 4 * width * width
    question = *work, sequences, 32 * sequences, 32, loops, False
    return computed("parts_of_loop", *question), computed("sharers_of_loop", *question)


@pytest.mark.parametrize("count", [8, 32, 64])
def test_work_is_divided_by_sequence_or_by_column(count):
    fluid.set_num_threads(count)
    try:
        assert divide(64, 512) == (count, 1)
        assert divide(64, 512, loops=2) == (count // 2, 1)
        parts, sharers = divide(1024, 2)
        assert parts <= 2 and 0.75 * count < parts * sharers <= count
        assert divide(16, 1) == (1, 1)
    finally:
        fluid.set_num_threads(None)


def test_threads_beyond_the_cores_start_only_when_tests_ask(oversubscribed):
    count = os.cpu_count() + 1
    fluid.set_num_threads(count)
    ceiling.multiply_adds(1, count)
    assert threads.take_most_threads_run() == count
    threads.set_oversubscribed(False)
    ceiling.multiply_adds(1, count)
    assert threads.take_most_threads_run() < count


@pytest.mark.parametrize("count", [8, 32, 64])
@pytest.mark.parametrize("batch", [1, 3, 70])
def test_many_threads_give_the_results_of_one(oversubscribed, count, batch):
    given = Given("float32")
    x, lengths = given.floats(batch, 5, 40), given.ints(batch, high=6)
    outputs, _ = layers.rnn(layers.LSTMCell(100), x, sequence_length=lengths)
    _, state = layers.rnn(layers.GRUCell(70), outputs, sequence_length=lengths, is_reverse=True)
    pairs = fluid.append_backward(layers.reduce_sum(layers.fc(state, 200, act="tanh")))
    fetches = [state, x.grad_name, *(gradient for _, gradient in pairs)]
    fluid.set_num_threads(1)
    expected = given.run(*fetches)
    assert threads.take_most_threads_run() == 1
    fluid.set_num_threads(count)
    first, second = given.run(*fetches), given.run(*fetches)
    # Three sequences get equal crews, which leaves up to two threads out.
    assert count - 2 <= threads.take_most_threads_run() <= count
    for got, again, wanted in zip(first, second, expected, strict=True):
        np.testing.assert_array_equal(got, again)
        np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-5 * np.abs(wanted).max(initial=1))


@pytest.mark.parametrize("lengths", [[50], [50, 7, 33]])
@pytest.mark.parametrize("depth", [1, 2])
def test_staggered_threads_give_the_results_of_one(oversubscribed, lengths, depth):
    # Steps this short are not cut, and their inputs are wide enough to keep a second thread busy.
    given = Given("float32")
    x = h = given.floats(len(lengths), 50, 300)
    sizes, given.feed["sizes"] = fluid.data("sizes", [len(lengths)], "int64"), np.array(lengths)
    start = given.floats(len(lengths), 64)
    for _ in range(depth):
        h, _ = layers.rnn(layers.GRUCell(64), h, start, sequence_length=sizes)
    pairs = fluid.append_backward(layers.reduce_sum(layers.sin(h)))
    fetches = [h, x.grad_name, *(gradient for _, gradient in pairs)]
    fluid.set_num_threads(1)
    expected = given.run(*fetches)
    fluid.set_num_threads(2 * len(lengths) * depth)
    first, second = given.run(*fetches), given.run(*fetches)
    for got, again, wanted in zip(first, second, expected, strict=True):
        np.testing.assert_array_equal(got, again)
        np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-5 * np.abs(wanted).max(initial=1))


@pytest.mark.parametrize("count", [8, 32, 64])
def test_many_threads_that_help_one_leader_change_no_bit(oversubscribed, count):
    given = Given("float32")
    # All threads but one finish at once, and enlist with that one while it posts its errands.
    x, lengths = given.floats(16, 10, 24), fluid.data("lengths", [16], "int64")
    given.feed["lengths"] = np.array([10] + [1] * 15)
    outputs, _ = layers.rnn(layers.LSTMCell(72), x, sequence_length=lengths)
    pairs = fluid.append_backward(layers.reduce_sum(layers.sin(outputs)))
    fetches = [outputs, *(gradient for _, gradient in pairs)]
    fluid.set_num_threads(count)
    helped = given.run(*fetches)
    assert threads.take_most_threads_run() == count
    threads.set_oversubscribed(False)
    for got, expected in zip(helped, given.run(*fetches), strict=True):
        np.testing.assert_array_equal(got, expected)


def test_help_from_a_finished_thread_changes_no_bit(kernel_variant):
    given = Given("float32")
    # One thread's share is far longer than the others', so they are soon free to help it.
    x, lengths = given.floats(13, 60, 24), fluid.data("lengths", [13], "int64")
    given.feed["lengths"] = np.array([60] * 5 + [9] * 8)
    outputs, _ = layers.rnn(layers.LSTMCell(72), x, sequence_length=lengths)
    pairs = fluid.append_backward(layers.reduce_sum(layers.sin(outputs)))
    fetches = [outputs, *(gradient for _, gradient in pairs)]
    first = given.run(*fetches)
    for _ in range(10):
        for got, expected in zip(given.run(*fetches), first, strict=True):
            np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize("cell", [layers.GRUCell, layers.LSTMCell])
def test_a_nan_weight_shows_in_the_first_step_from_a_state_of_zeros(kernel_variant, cell):
    given = Given("float32")
    outputs, _ = layers.rnn(cell(19), given.floats(5, 1, 3))
    given.start()
    for parameter in fluid.default_main_program().all_parameters():
        if len(parameter.shape) == 2:
            weight = np.array(tensor_named(parameter.name))
            weight[3:] = np.nan
            tensor_named(parameter.name).set(weight)
    assert np.isnan(given.run(outputs)[0]).all()
