"""Native `While` loops at their edges: limits, errors, signals and what stays in Python."""

import signal
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import Given, check_gradients, flags, tensor_named
from test_random_decoders import native_runs

import fluidc as fluid
from fluidc import layers
from fluidc.graph_compiler.regions import whiles


def on_both_paths(given, *fetches, is_native=True):
    with native_runs() as runs:
        found = given.run(*fetches)
    assert any(run is not None for run in runs) == is_native
    with flags(disable_passes="all"):
        for got, expected in zip(found, given.run(*fetches), strict=True):
            assert got.dtype == expected.dtype
            assert_allclose(got + 0, expected + 0, atol=1e-6)
    return found


def counter(start=0):
    return layers.fill_constant([1], "int64", start)


def countdown(given, first, table_height=50, end_token=0, **options):
    """A greedy decoder that gives each token's predecessor, and stays at 0."""

    class Cell(layers.RNNCell):
        def call(self, word, state):
            return word, state + 1

    def embed(ids):
        return fluid.embedding(ids, [table_height, 50], param_attr="table")

    helper = layers.GreedyEmbeddingHelper(embed, given.values(first), end_token)
    decoder = layers.BasicDecoder(Cell(), helper)
    state = given.values(np.zeros((len(first), 1)), "float32")
    results = layers.dynamic_decode(decoder, state, return_length=True, **options)
    given.start()
    tensor_named("table").set(np.eye(table_height, 50, -1, "float32"))
    return results


@pytest.mark.parametrize("stretch", [1, 4, 256])
def test_rows_that_finish_early_go_on_as_on_the_plain_path(thread_count, monkeypatch, stretch):
    monkeypatch.setattr(whiles, "_FIRST_STEPS", stretch)
    given = Given("float32")
    outputs, state, lengths = countdown(given, [2, 1, 40, 3, 9])
    ids, steps, lengths = on_both_paths(given, outputs.sample_ids, state, lengths)
    assert_array_equal(ids[2], np.arange(40)[::-1])
    assert steps.ravel().tolist() == [40] * 5 and lengths.tolist() == [2, 1, 40, 3, 9]


def test_a_huge_limit_allocates_for_the_steps_taken():
    given = Given("float32")
    outputs, _, _ = countdown(given, [5, 7], max_step_num=10**9)
    assert on_both_paths(given, outputs.cell_outputs)[0].shape == (2, 7, 50)
    tracemalloc.start()
    try:
        given.run(outputs.cell_outputs)
        assert tracemalloc.get_traced_memory()[1] < 2e6
    finally:
        tracemalloc.stop()


def test_an_id_out_of_range_is_the_usual_error(thread_count):
    given = Given("float32")
    outputs, _, _ = countdown(given, [3, 2, 5], table_height=9)
    table = np.eye(9, 50, -1, "float32")
    table[3, 20] = 2
    tensor_named("table").set(table)
    with pytest.raises(
        fluid.core.EnforceNotMet, match=r"(?s)id 20 .*\[0, 9\).*step 0.*test_native"
    ):
        given.run(outputs.sample_ids)


@pytest.fixture
def interrupted():
    """Ctrl-C after a little processor time, and again until it is heard."""

    def interrupt(*_):
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        raise KeyboardInterrupt

    previous = signal.signal(signal.SIGVTALRM, interrupt)
    yield lambda: signal.setitimer(signal.ITIMER_VIRTUAL, 0.1)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    signal.signal(signal.SIGVTALRM, previous)


def test_a_signal_stops_an_endless_decoder(interrupted, thread_count):
    given = Given("float32")
    _, _, lengths = countdown(given, [3, 4], end_token=-1)
    interrupted()
    with pytest.raises(KeyboardInterrupt):
        given.run(lengths)


def test_a_signal_stops_a_recurrence_that_would_take_hours(interrupted, thread_count):
    x = fluid.data("x", [-1, -1, 1])
    _, state = layers.rnn(layers.LSTMCell(1024), x)
    exe = fluid.Executor()
    exe.run(fluid.default_startup_program())
    (short,) = exe.run(None, {"x": np.ones((2, 3, 1), "float32")}, [state[0]])
    interrupted()
    with pytest.raises(KeyboardInterrupt):
        exe.run(None, {"x": np.ones((2, 2_000_000, 1), "float32")}, [state[0]])
    assert_array_equal(exe.run(None, {"x": np.ones((2, 3, 1), "float32")}, [state[0]])[0], short)


@pytest.mark.parametrize("start", [0, 2**24 - 3, 2**40])
def test_integers_stay_exact_beyond_a_float(start):
    given = Given("float32")
    limit = counter(start + 7)
    i, total, x = layers.while_loop(
        lambda i, *_: i < limit,
        lambda i, total, x: [i + 1, total + i % 3 * 2 - 1, x * 0.5],
        [counter(start), counter(), given.floats(3, 4)],
    )
    found = on_both_paths(given, i, total, x, is_native=start == 0)
    assert found[0] == start + 7 and found[1] == sum(k % 3 * 2 - 1 for k in range(start, start + 7))


def test_an_integer_division_by_zero_is_the_usual_error():
    limit = counter(5)
    _, total = layers.while_loop(
        lambda i, _: i < limit,
        lambda i, total: [i + 1, total + limit // (i - 3)],
        [counter(), counter()],
    )
    with pytest.raises(fluid.core.EnforceNotMet, match="divided by zero"):
        Given().run(total)


CONDITIONS = {
    "any row": (lambda x, bound: layers.reduce_any(x < bound), False),
    "not all rows": (lambda x, bound: layers.logical_not(layers.reduce_all(x >= bound)), False),
    "all rows": (lambda x, bound: layers.reduce_all(x < bound), True),
    "the mean": (lambda x, bound: layers.reduce_mean(x) < bound, True),
    "two verdicts": (
        lambda x, bound: layers.logical_and(
            layers.reduce_any(x < bound), layers.reduce_any(x > -bound)
        ),
        True,
    ),
}


@pytest.mark.parametrize(("condition", "is_one_row"), CONDITIONS.values(), ids=CONDITIONS)
def test_conditions_on_the_batch(thread_count, condition, is_one_row):
    given, bound = Given(), layers.fill_constant([1], "float64", 9)
    (x,) = layers.while_loop(
        lambda x: condition(x, bound),
        lambda x: [x + 0.5 + layers.sigmoid(layers.fc(x, 3))],
        [given.floats(5, 3, low=-7, high=7)],
    )
    on_both_paths(given, x)
    assert ("as one row" in fluid.Executor().explain(None, given.feed, [x])) == is_one_row


def test_a_row_may_start_running_again(thread_count):
    given, zero = Given(), layers.fill_constant([1], "float64", 0.5)
    periods = given.values([[2], [3], [5]], "float64")
    (time,) = layers.while_loop(
        lambda time: layers.reduce_any(layers.elementwise_mod(time, periods) > zero),
        lambda time: [time + 1],
        [given.values(np.ones((3, 1)), "float64")],
    )
    assert on_both_paths(given, time)[0].ravel().tolist() == [30] * 3


def test_arrays_that_were_written_before_and_after():
    given, i, limit = Given(), counter(), counter(4)
    x = layers.assign(given.floats(3, 2))
    array, going = layers.array_write(x, i), layers.less_than(i, limit)
    with layers.While(going).block():
        layers.assign(layers.sin(x), x)
        layers.array_write(x, layers.increment(i), array)
        layers.less_than(i, limit, cond=going)
    layers.array_write(x * 2, i + 1, array)
    stacked, _ = layers.tensor_array_to_tensor(array, 0, use_stack=True)
    assert on_both_paths(given, stacked, going)[0].shape == (6, 3, 2)


@pytest.mark.parametrize("steps", [0, 3])
def test_invariants_run_once_and_only_if_the_loop_does(steps):
    given, limit = Given(), counter(steps)
    ids, context = given.values([4 if steps else 99] * 2), given.floats(2, 3)

    def step(i, x):
        word = fluid.embedding(ids, [5, 3], dtype="float64")
        return [i + 1, layers.tanh(x * word + layers.fc(context, 3))]

    _, x = layers.while_loop(lambda i, _: i < limit, step, [counter(), given.floats(2, 3)])
    after = fluid.Executor().explain(None, given.feed, [x]).partition("After the passes")[2]
    assert after.index("= if(") < after.index("lookup_table") < after.index("= while_loop(")
    on_both_paths(given, x, is_native=steps > 0)
    check_gradients(given, x)


def test_explain_says_why_a_loop_stays_in_python():
    given, limit = Given(), counter(3)
    _, x = layers.while_loop(
        lambda i, _: i < limit,
        lambda i, x: [i + 1, layers.argsort(layers.GRUCell(3, dtype="float64")(x, x)[0])[0]],
        [counter(), given.floats(2, 3)],
    )
    report = fluid.Executor().explain(None, given.feed, [x])
    assert "general path, because argsort at " in report
    on_both_paths(given, x, is_native=False)


@pytest.mark.parametrize("reads_states", [False, True])
def test_examples_whose_beams_have_finished_rest_if_nothing_shows_it(thread_count, reads_states):
    given = Given()

    def logits(state):
        # The end is likely once an example's first feature has counted up to 0.
        return layers.concat([state[:, :, :1] * 9, layers.fc(layers.sin(state), 6, 2)], 2)

    class Cell(layers.RNNCell):
        def call(self, word, state):
            return (state + 1 + 0.1 * layers.tanh(layers.fc(word, 3)),) * 2

    def embed(ids):
        return fluid.embedding(ids, [7, 4], param_attr="table", dtype="float64")

    decoder = layers.BeamSearchDecoder(Cell(), 1, 0, 3, embed, logits)
    first = given.values(np.outer([-1, -20, -3, -2, -9, -1], [1, 1, 1]), "float64")
    ids, final, lengths = layers.dynamic_decode(decoder, first, 50, return_length=True)
    fetches = [ids, lengths, final.log_probs, *[final.cell_states] * reads_states]
    lengths = on_both_paths(given, *fetches)[1]
    assert lengths[0].max() < 5 < 15 < lengths[1].min()
    report = fluid.Executor().explain(None, given.feed, fetches)
    assert "skips" in report and "as one row" not in report


@pytest.mark.parametrize("stretch", [3, 256])
def test_padded_rows_rest_and_keep_what_they_had(thread_count, monkeypatch, stretch):
    monkeypatch.setattr(whiles, "_FIRST_STEPS", stretch)
    given = Given()

    def embed(ids):
        return fluid.embedding(ids, [6, 4], param_attr="table", dtype="float64")

    helper = layers.SampleEmbeddingHelper(embed, given.ints(29, high=6), 2, seed=3)
    cell, state = layers.GRUCell(5, dtype="float64"), given.floats(29, 5)
    decoder = layers.BasicDecoder(cell, helper, lambda h: layers.fc(h, 6))
    padded, plain = (
        layers.utils.flatten(
            layers.dynamic_decode(decoder, state, 30, return_length=True, **option)
        )
        for option in ({"pad_finished": True}, {"impute_finished": True})
    )
    assert "skips" in fluid.Executor().explain(None, given.feed, padded)
    assert "skips" not in fluid.Executor().explain(None, given.feed, plain)
    logits, ids, final, lengths = on_both_paths(given, *padded)
    expected = given.run(*plain)
    is_running = np.arange(ids.shape[1]) < lengths[:, None]
    assert 0.1 < is_running.mean() < 0.5
    assert_allclose(logits, expected[0] * is_running[..., None], atol=1e-12)
    assert_array_equal(ids, np.where(is_running, expected[1], 2))
    assert_allclose(final, expected[2], atol=1e-12)
    assert_array_equal(lengths, expected[3])


def test_a_decoder_leaves_only_its_loop_to_python():
    given = Given("float32")
    outputs, state, lengths = countdown(given, [2, 5], max_step_num=9)
    report = fluid.Executor().explain(None, given.feed, [*outputs, state, lengths])
    (line,) = report.partition("In Python:\n")[2].partition("After the")[0].splitlines()
    assert "Python starts its native loop" in line


def test_a_helper_of_ones_own_that_reads_by_the_time():
    given = Given("float32")
    noise = given.floats(6, 9)

    class Noisy(layers.GreedyEmbeddingHelper):
        def sample(self, time, outputs, states):
            return layers.argmax(outputs + layers.gather(noise, time), -1)

    def embed(ids):
        return fluid.embedding(ids, [9, 4], param_attr="table")

    helper = Noisy(embed, given.ints(3, high=9), -1)
    decoder = layers.BasicDecoder(layers.GRUCell(5), helper, lambda h: layers.fc(h, 9))
    outputs, _ = layers.dynamic_decode(decoder, given.floats(3, 5), 5)
    on_both_paths(given, outputs.sample_ids, outputs.cell_outputs)


def repeated(function, first, steps):
    limit = counter(steps)
    variables = [counter(), *map(layers.assign, first)]
    return layers.while_loop(
        lambda i, *_: i < limit, lambda i, *x: [i + 1, *function(*x)], variables
    )[1:]


def test_an_int32_hash_wraps_around_as_it_does_outside_a_loop():
    given = Given()
    factor, modulus = (layers.fill_constant([1], "int32", n) for n in (65599, 1000003))
    (found,) = repeated(
        lambda h: [h * factor % modulus], [given.values([[1], [99999]], "int32")], 3
    )
    expected = np.int32([[1], [99999]])
    for _ in range(3):
        expected = expected * np.int32(65599) % np.int32(1000003)
    assert_array_equal(given.run(found)[0], expected)


def test_a_quotient_of_an_integer_that_was_a_large_float():
    given, divisor = Given("float32"), layers.fill_constant([1], "int64", 3001)
    large = np.float32(given.rng.uniform(2**35, 2**35.4, (2, 100)))

    def step(x, _):
        return x + 0.0, layers.cast(x, "int64") // divisor

    first = [given.values(large, "float32"), given.values(np.zeros((2, 100)))]
    _, found = repeated(lambda x, whole: step(layers.abs(x), whole), first, 1)
    assert_array_equal(given.run(found)[0], large.astype("int64") // 3001)
