"""Runs of tasks: refusing data, pausing, reusing memory, and loops that follow one another."""

import random

import numpy as np
import pytest
from support import Given, flags, tensor_named

import fluidc as fluid
from fluidc import layers
from fluidc._kernels import threads, variants
from fluidc.runtime import arrays, lines, linking, products
from fluidc.runtime.traced import Continuation, TracedFunction

MANY_THREADS = pytest.mark.parametrize("count", [8, 32, 64])


@pytest.fixture
def observed():
    """For each run of tasks: the tasks, and the gate that each waited for."""

    class Observer(list):
        in_order = times_each_part = False

        def of(self, variant):
            self.tasks = variant.tasks
            return self

        def record(self, found):
            self.append((self.tasks, [gate for _, _, gate, _, _ in found]))

    variants.observe(observer := Observer())
    yield observer
    variants.observe(None)


def stored_values():
    stored = (v.name for v in fluid.default_main_program().list_vars() if v.persistable)
    return {name: np.array(tensor_named(name)) for name in stored}


BAD_FEEDS = {
    "outside the table": {"ids": [[1], [2], [9]]},
    "each label must be in": {"tags": [[0], [3], [1]]},
    "outside the valid range": {"label": [[0], [2]]},
    "divided by zero": {"divisor": [0]},
}


@pytest.mark.parametrize("count", [1, 8])
@pytest.mark.parametrize("message", BAD_FEEDS)
def test_a_refused_run_leaves_the_scope_untouched(oversubscribed, count, message):
    """The gradient of the second loss is ready whatever the first is fed."""
    ids, tags = (fluid.data(name, [-1, 1], "int64", 1) for name in ("ids", "tags"))
    label, divisor = fluid.data("label", [-1, 1], "int64"), fluid.data("divisor", [1], "int64")
    words = layers.batch_norm(layers.embedding(ids, [9, 3], is_sparse=True))
    first = layers.linear_chain_crf(words, tags)
    first += layers.softmax_with_cross_entropy(layers.fc(first, 2), label)
    second = layers.square(layers.create_parameter([50, 50], "float32"))
    loss = layers.mean(first) + layers.mean(second)
    fetches = [loss, layers.elementwise_floordiv(divisor, divisor)]
    fluid.optimizer.Adam(layers.noam_decay(4, 2)).minimize(loss)
    fluid.optimizer.ModelAverage(0.5, 1, 2)
    fluid.Executor().run(fluid.default_startup_program())
    fluid.set_num_threads(count)

    def step(**changes):
        feed = {
            "ids": [[1], [2], [8]],
            "tags": [[0], [2], [1]],
            "label": [[0], [1]],
            "divisor": [1],
        }
        feed = {name: np.array(rows) for name, rows in (feed | changes).items()}
        for name in ("ids", "tags"):
            feed[name] = fluid.create_lod_tensor(feed[name], [[2, 1]], None)
        fluid.Executor().run(None, feed, fetches)

    step()
    before = stored_values()
    for _ in range(2):
        with pytest.raises(fluid.core.EnforceNotMet, match=f"(?s){message}.*test_traced_functions"):
            step(**BAD_FEEDS[message])
        np.testing.assert_equal(stored_values(), before)
    step()
    assert all(
        (stored_values()[name] != before[name]).any() for name in before if "moment1" in name
    )


class Rest(Continuation):
    """Adds its input to the total so far, and pauses again."""

    def __init__(self, total, scale):
        self.total, self.scale = total, scale

    def held(self):
        return [self.total, self.scale]

    def resume(self, values, lods):
        total = self.total + values[0] * self.scale
        return total * total.shape[0], Rest(total, self.scale)


def test_a_paused_run_can_be_resumed_twice_and_after_other_runs(compilations):
    def start(values, lods):
        return Rest(values[0] + 1, (values[0] * 2)[::-1])

    function = TracedFunction(start)
    inputs = [np.arange(float(size)) for size in (5, 70_000, 3)]
    for x, paused in [(x, function.call([x])) for x in inputs]:
        (once, first), (twice, second) = paused.resume([x]), paused.resume([-x])
        np.testing.assert_array_equal(once, (x + 1 + x * 2 * x[::-1]) * len(x))
        np.testing.assert_array_equal(twice, (x + 1 - x * 2 * x[::-1]) * len(x))
        np.testing.assert_array_equal(first.resume([-x])[0], (x + 1) * len(x))
        np.testing.assert_array_equal(second.resume([x])[0], (x + 1) * len(x))
    assert len(compilations) == 3


def tangle(values, lods):
    """Branches that cross, so that many tasks are ready at once and many values die early."""
    chance, (x, weight) = random.Random(0), values
    live = [x * (branch + 1.0) for branch in range(6)]
    for turn in range(150):
        place, other = chance.randrange(6), chance.choice(live)
        if turn % 15 == 0:
            new = products.product(other[:, :16], weight)
        elif turn % 5 == 0:
            new = arrays.concatenate([other[7:], live[place][:7]], 0)
        elif turn % 7 == 0:
            new = other - lines.sum_middle(live[place][None]) / x.shape[0]
        else:
            new = live[place] * 0.7 - other[::-1] * 0.6
        live[place] = new
    return live


@MANY_THREADS
def test_many_threads_that_reuse_an_arena_change_no_bit(
    oversubscribed, observed, monkeypatch, count
):
    rng = np.random.default_rng(0)
    weight = rng.normal(0, 0.2, (16, 512)).astype("float32")
    # Some memory rests before it is reused: 28 MB on 8 threads, and 128 MB on more.
    inputs = [
        [rng.normal(size=(rows, 512)).astype("float32"), weight]
        for rows in (40, 60 if count == 8 else 250)
    ]
    fluid.set_num_threads(count)
    monkeypatch.setattr(linking, "uses_arenas", True)
    function = TracedFunction(tangle)
    found = [function.call(list(values)) for values in inputs]
    assert threads.take_most_threads_run() == count
    assert max(observed[-1][1]) >= 0

    threads.set_oversubscribed(False)
    monkeypatch.setattr(linking, "uses_arenas", False)
    function = TracedFunction(tangle)
    np.testing.assert_equal(found, [function.call(list(values)) for values in inputs])
    assert all(np.isfinite(x).all() and x.std() > 1e-6 for x in found[1])


@MANY_THREADS
@pytest.mark.parametrize("batch", [1, 9])
def test_many_threads_run_stacked_loops_as_a_wavefront(oversubscribed, observed, count, batch):
    given = Given("float32")
    h = x = given.floats(batch, 24, 8)
    lengths = given.values([24, *given.rng.integers(0, 25, batch - 1)])
    for cell in (layers.LSTMCell(24), layers.GRUCell(40), layers.LSTMCell(16)):
        h, _ = layers.rnn(cell, h, sequence_length=lengths)
    pairs = fluid.append_backward(layers.reduce_sum(layers.sin(h)))
    fetches = [h, x.grad_name, *(gradient for _, gradient in pairs)]
    fluid.set_num_threads(count)
    found = given.run(*fetches)
    # Two loops follow another forwards, and two backwards.
    assert sum(len(task.followers) for task in observed[-1][0]) == 4
    np.testing.assert_equal(given.run(*fetches), found)
    threads.set_oversubscribed(False)
    np.testing.assert_equal(given.run(*fetches), found)
    fluid.set_num_threads(1)
    with flags(disable_passes="all"):
        for got, wanted in zip(found, given.run(*fetches), strict=True):
            np.testing.assert_allclose(got, wanted, atol=2e-5 * np.abs(wanted).max(initial=1))


@MANY_THREADS
def test_many_threads_on_the_kernels_of_sequences_change_no_bit(oversubscribed, count):
    given, lengths = Given("float32"), [30, 0, 3, 1, 17, 9, 22, 5, 12, 2, 8]
    x, tags = given.floats(109, 70, lod=[lengths]), given.ints(109, 1, high=20, lod=[lengths])
    h = layers.batch_norm(layers.row_conv(layers.sequence_conv(x, 70), 2))
    h += layers.sequence_expand_as(layers.sequence_pool(h, "max"), x)
    scores = layers.fc(layers.sequence_reverse(h) * layers.sequence_softmax(h[:, :1]), 20)
    targets = given.ints(16, 1, high=19, lod=[[4, 0, 1, 2, 2, 1, 3, 0, 1, 1, 1]])
    image, _ = layers.sequence_pad(h, layers.zeros([1], "float32"), 30)
    losses = [
        layers.linear_chain_crf(scores, tags, fluid.ParamAttr("moves")),
        layers.warpctc(scores, targets, blank=19),
        layers.sequence_pool(layers.topk(scores, 3)[0], "average"),
        *(layers.pool2d(layers.unsqueeze(image, [1]), 3, kind, 2) for kind in ("max", "avg")),
    ]
    path = layers.crf_decoding(scores, fluid.ParamAttr("moves"))
    pairs = fluid.append_backward(layers.sums(list(map(layers.mean, losses))))
    fetches = [*losses, path, layers.edit_distance(path, tags, False)[0], *(g for _, g in pairs)]
    fluid.set_num_threads(count)
    found = given.run(*fetches)
    assert threads.take_most_threads_run() == count
    threads.set_oversubscribed(False)
    np.testing.assert_equal(given.run(*fetches), found)
    fluid.set_num_threads(1)
    for got, wanted in zip(found, given.run(*fetches), strict=True):
        np.testing.assert_allclose(got, wanted, atol=2e-5 * np.abs(wanted).max(initial=1))
