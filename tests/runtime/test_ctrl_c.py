"""Ctrl-C stops every native loop that can run long, whichever thread still has work."""

import signal

import numpy as np
import pytest

import fluidc as fluid
from fluidc import layers
from fluidc._kernels import threads


@pytest.fixture(autouse=True)
def two_real_threads():
    previous = threads.set_oversubscribed(True)
    fluid.set_num_threads(2)
    yield
    fluid.set_num_threads(None)
    threads.set_oversubscribed(previous)


def assert_can_be_stopped(feed, fetches, meanwhile=lambda: None):
    """A signal that waits for a native call to end is handled once. So this handler raises only
    when it has run twice during one call."""
    executor, places = fluid.Executor(), []
    executor.run(fluid.default_startup_program())

    def handler(number, frame):
        if frame.f_code.co_filename == __file__:
            return
        places.append((frame, frame.f_lasti))
        if places[-2:] == [places[-1]] * 2:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            meanwhile()
            raise KeyboardInterrupt

    previous = signal.signal(signal.SIGVTALRM, handler)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.05, 0.05)
    try:
        with pytest.raises(KeyboardInterrupt):
            executor.run(feed=feed, fetch_list=fetches)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)


def fed(feed, array, lengths=None):
    name = f"input{len(feed)}"
    feed[name] = array if lengths is None else fluid.create_lod_tensor(array, [lengths], None)
    return fluid.data(name, [-1, *array.shape[1:]], array.dtype, int(lengths is not None))


def ones(*shape):
    return np.ones(shape, "float32")


def two_directions(feed):
    """The calling thread takes the first, which ends at once."""
    x, steps = fed(feed, ones(1, 300_000, 1)), {False: 5, True: 300_000}
    return [
        layers.rnn(layers.GRUCell(512), x, None, fed(feed, np.array([n])), is_reverse=reverse)[1]
        for reverse, n in steps.items()
    ]


def slow_steps_of_a_while(feed):
    """A remainder of such numbers takes far longer than a step is thought to."""
    limit, divisor = layers.fill_constant([1], "int64", 10**9), fed(feed, np.full((1, 1), 3e-300))

    def step(i, x):
        return i + 1, x + layers.elementwise_mod(x, divisor)

    first = [layers.fill_constant([1], "int64", 0), fed(feed, np.full((1, 3000), 1e300))]
    return layers.while_loop(lambda i, _: i < limit, step, first)


def chain_with_slow_last_rows(feed):
    x = np.ones((2000, 1000))
    x[1000:] = 1e300
    x, divisor = fed(feed, x), fed(feed, np.full((1, 1), 3e-300))
    total = x
    for _ in range(20):
        total += layers.elementwise_mod(total, layers.elementwise_min(divisor, divisor))
    return total


def product(feed):
    x = fed(feed, ones(6000, 6000))
    return layers.matmul(x, x)


def edit_distance(feed):
    """The calling thread takes the first pair, which is quick."""
    guesses = fed(feed, np.zeros((400_000, 1), "int64"), [200_000, 200_000])
    references = fed(feed, np.ones((200_001, 1), "int64"), [1, 200_000])
    return layers.edit_distance(guesses, references)[0]


def ctc(feed):
    logits = fed(feed, ones(2_000_000, 3), [2000] * 1000)
    return layers.warpctc(logits, fed(feed, np.ones((500_000, 1), "int32"), [500] * 1000))


def crf(feed):
    emissions = fed(feed, ones(8000, 2000), [8000])
    labels = fed(feed, np.zeros((8000, 1), "int64"), [8000])
    return layers.linear_chain_crf(emissions, labels, fluid.ParamAttr("moves"))


def viterbi(feed):
    layers.create_parameter([2002, 2000], "float32", "moves")
    return layers.crf_decoding(fed(feed, ones(8000, 2000), [8000]), fluid.ParamAttr("moves"))


def pool(feed):
    return layers.pool2d(fed(feed, ones(1, 1, 1000, 1000)), 500, "avg")


def lookahead(feed):
    return layers.row_conv(fed(feed, ones(200_000, 1), [200_000]), 100_000)


@pytest.mark.parametrize(
    "build",
    [
        two_directions,
        slow_steps_of_a_while,
        chain_with_slow_last_rows,
        product,
        edit_distance,
        ctc,
        crf,
        viterbi,
        pool,
        lookahead,
    ],
)
def test_a_long_job_is_stopped(build):
    feed = {}
    assert_can_be_stopped(feed, build(feed))


def test_a_handler_may_run_a_model_and_so_may_the_caller_afterwards():
    program, feed, found = fluid.Program(), {}, []
    with fluid.program_guard(program, fluid.Program()):
        x = fluid.data("x", [500, 500])
        square = layers.matmul(x, x)

    def run_another():
        found.extend(fluid.Executor().run(program, {"x": ones(500, 500)}, [square]))

    assert_can_be_stopped(feed, two_directions(feed), run_another)
    run_another()
    np.testing.assert_array_equal(found, np.full((2, 500, 500), 500))
